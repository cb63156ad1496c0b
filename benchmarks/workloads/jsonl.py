"""Each document of a JSONL file, parsed: plain, gzipped and with zstd."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import ckptds
from benchmarks import data
from benchmarks.settings import Settings
from benchmarks.workloads.base import Workload, alone

_BUFFER = 2**18


class Documents(NamedTuple):
    path: str
    number: int
    checksum: int


def _zstd(content: bytes) -> bytes:
    import zstandard

    return zstandard.compress(content)


def prepare(suffix: str, compress: Callable[[bytes], bytes], settings: Settings, count: int) -> Documents:
    texts = list(map(str.__add__, data.documents(count), data.documents(count, seed=1)))
    data.write_jsonl(path := settings.folder / f"documents{suffix}", texts)
    path.write_bytes(compress(path.read_bytes()))
    return Documents(str(path), count, sum(zlib.crc32(text.encode()) for text in texts))


def _open_plain(path: str) -> BinaryIO:
    return open(path, "rb", _BUFFER)


def _open_gzip(path: str) -> BinaryIO:
    from isal import igzip

    return io.BufferedReader(igzip.open(path, "rb"), _BUFFER)


def _open_zstd(path: str) -> BinaryIO:
    import zstandard

    return io.BufferedReader(zstandard.open(path, "rb"), _BUFFER)


def limit(open_content: Callable[[str], BinaryIO], documents: Documents, seed: int) -> Iterator[Any]:
    import orjson

    with open_content(documents.path) as file:
        yield from map(orjson.loads, file)


def ours(documents: Documents, seed: int) -> Iterable[Any]:
    return ckptds.read_jsonl(documents.path)


def _workload(name: str, suffix: str, compress: Any, open_content: Any, notes: str) -> Workload:
    return Workload(
        name=name,
        size=50_000,
        prepare=partial(prepare, suffix, compress),
        limit=partial(limit, open_content),
        contenders=alone(ours),
        unit="documents",
        tally=lambda document: (1, zlib.crc32(document["text"].encode())),
        expected=lambda documents: (documents.number, documents.checksum),
        target=0.75,
        notes=f"{notes} No peer is run.",
    )


WORKLOADS = [
    _workload("JSONL", ".jsonl", bytes, _open_plain, "The limit's orjson turns large integers into floats."),
    _workload("Gzip", ".jsonl.gz", partial(gzip.compress, compresslevel=1), _open_gzip, "The limit uses isal."),
    _workload("Zstd", ".jsonl.zst", _zstd, _open_zstd, "The limit would not notice a truncated file."),
]

"""Made-up documents, and files of them in each format."""

import csv
import functools
import gzip
import json
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

SHARDS = 8
_LETTERS = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz      ", np.uint8)


def documents(count: int, seed: int = 0) -> Iterator[str]:
    """Letters and spaces, 500 to 1,500 of them. They need no escaping in JSON, and no token of theirs is 0."""
    rng = np.random.default_rng(seed)
    for length in rng.integers(500, 1501, count):
        yield _LETTERS.take(rng.integers(0, len(_LETTERS), length)).tobytes().decode()


def _json_lines(texts: Iterable[str]) -> Iterator[str]:
    return (json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(texts))


def write_jsonl(path: Path, texts: Iterable[str]) -> None:
    with path.open("w") as file:
        file.writelines(_json_lines(texts))


def write_gzipped_jsonl(path: Path, texts: Iterable[str]) -> None:
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.writelines(_json_lines(texts))


def write_csv(path: Path, texts: Iterable[str]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        writer.writerows(enumerate(texts))


def write_parquet(path: Path, texts: Iterable[str], group_rows: int) -> None:
    import pyarrow.parquet

    column = list(texts)
    table = pyarrow.table({"id": range(len(column)), "text": column})
    pyarrow.parquet.write_table(table, path, row_group_size=group_rows)


def write_tfrecord(path: Path, texts: Iterable[str]) -> None:
    import google_crc32c

    def checked(field: bytes) -> bytes:
        crc = google_crc32c.value(field)
        return field + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    with path.open("wb") as file:
        file.writelines(checked(struct.pack("<Q", len(text))) + checked(text.encode()) for text in texts)


@functools.cache
def shards(folder: Path, count: int, each: int, write: Callable[[Path, Iterable[str]], None]) -> list[str]:
    """`count` files of `each` documents, written once for all the sections that read them."""
    suffix = write.__name__.removeprefix("write_")
    paths = [folder / f"{each}-{number:04}-of-{count}.{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        write(path, documents(each, seed=number))
    return [str(path) for path in paths]

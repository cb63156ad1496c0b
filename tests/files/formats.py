"""Small files of every format, written by that format's own library, with the elements that they hold."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import tarfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import google_crc32c
import numpy as np
import pyarrow
import pyarrow.parquet
import zstandard

import ckptds
from ckptds import Dataset


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def tfrecord_bytes(records):
    """Checked against TensorFlow's own bytes in test_tfrecord.py."""
    lengths = [struct.pack("<Q", len(record)) for record in records]
    return b"".join(n + masked_crc(n) + record + masked_crc(record) for n, record in zip(lengths, records, strict=True))


def tar_bytes(members, tar_format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name) if isinstance(name, str) else name
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _samples_bytes(samples):
    return tar_bytes([(f"{each['__key__']}.{kind}", each[kind]) for each in samples for kind in ("txt", "cls")])


def _csv_bytes(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["id", "text"])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def parquet_bytes(rows, row_group_size=3, **options):
    buffer = io.BytesIO()
    table = pyarrow.Table.from_pylist(rows, pyarrow.schema({"id": "int64", "text": "string"}))
    pyarrow.parquet.write_table(table, buffer, row_group_size=row_group_size, **options)
    return buffer.getvalue()


def _in_two(compress, data):
    """As two members or frames, which meet in the middle of a record."""
    return compress(data[: len(data) // 2]) + compress(data[len(data) // 2 :])


COMPRESSIONS = {
    "": bytes,
    ".gz": partial(_in_two, partial(gzip.compress, compresslevel=1, mtime=0)),
    ".zst": partial(_in_two, zstandard.compress),
    ".bz2": partial(_in_two, bz2.compress),
    ".xz": partial(_in_two, partial(lzma.compress, preset=0)),
}


class Format(NamedTuple):
    suffix: str
    read: Callable
    element: Callable
    """From a number and a text."""
    encode: Callable | None

    def write(self, path, numbers, text="é"):
        """Returns the elements. `text` may be a function of the number."""
        elements = [self.element(number, text(number) if callable(text) else text) for number in numbers]
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.encode is None:
            Dataset.from_sequence(elements).save(path)
        else:
            path.write_bytes(COMPRESSIONS.get(path.suffix, bytes)(self.encode(elements)))
        return elements

    def shards(self, folder, sizes=(4, 0, 7, 1)):
        """Returns a glob and the elements."""
        elements = []
        for shard, size in enumerate(sizes):
            elements += self.write(folder / f"{shard:04}{self.suffix}", range(len(elements), len(elements) + size))
        return str(folder / f"*{self.suffix}"), elements


def parse_sized(file, offset):
    """Texts that each follow their length."""
    while header := file.read(4):
        offset += 4 + (size := struct.unpack("<I", header)[0])
        text = file.read(size)
        yield ckptds.DataError("it is marked as bad") if text.startswith(b"BAD") else text.decode(), offset


def sized_bytes(texts):
    return b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in texts)


STREAMS = [
    Format(".txt", ckptds.read_lines, "{} {}".format, lambda lines: "".join(f"{x}\n" for x in lines).encode()),
    Format(
        ".jsonl",
        ckptds.read_jsonl,
        lambda number, text: {"id": number, "text": text},
        lambda values: "".join(json.dumps(value) + "\n\n" for value in values).encode(),
    ),
    Format(".csv", ckptds.read_csv, lambda number, text: {"id": str(number), "text": f'a,\n"{text}'}, _csv_bytes),
    Format(".tfrecord", ckptds.read_tfrecord, lambda number, text: f"{number} {text}".encode(), tfrecord_bytes),
    Format(
        ".tar",
        ckptds.read_tar,
        lambda number, text: {"__key__": f"a/{number}", "txt": text.encode(), "cls": b"%d" % number},
        _samples_bytes,
    ),
    Format(
        ".json",
        ckptds.read_json,
        lambda number, text: {"id": number, "text": text},
        lambda values: json.dumps(values, indent=1, ensure_ascii=False).encode(),
    ),
    Format(".sized", partial(ckptds.read_records, parse=parse_sized), "{} {}".format, sized_bytes),
]
COMPRESSED = [each._replace(suffix=each.suffix + suffix) for each in STREAMS for suffix in (".gz", ".zst")]
COMPRESSED += [STREAMS[1]._replace(suffix=f".jsonl{suffix}") for suffix in (".bz2", ".xz")]
PARQUET = Format(".parquet", ckptds.read_parquet, lambda number, text: {"id": number, "text": text}, parquet_bytes)
TOKENS = Format(
    ".bin",
    partial(ckptds.read_tokens, length=256, dtype="uint32"),
    lambda number, text: np.arange(256, dtype="uint32") + number + ord(text[0]),
    lambda rows: b"".join(row.tobytes() for row in rows),
)
SAVED = Format(".records", Dataset.load, lambda number, text: (number, text), None)
UNCOMPRESSED = [*STREAMS, PARQUET, TOKENS, SAVED]
ALL = [*UNCOMPRESSED, *COMPRESSED]


def suffix_of(form):
    return form.suffix


def plain(elements):
    """A list that can be compared with ==."""
    return [(each.dtype.name, each.tolist()) if isinstance(each, np.ndarray) else each for each in elements]


def noise(number, size=500):
    """Text of twice `size` that does not compress much."""
    return np.random.default_rng(number).bytes(size).hex()


def state_at(dataset, position):
    with iter(dataset) as iterator:
        assert iterator.advance(position) == position
        return iterator.save_state()


def llmc_bytes(tokens, magic=20240520, version=1):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    return header.tobytes() + tokens.tobytes()


def megatron_bytes(documents, dtype="uint16"):
    """The .bin and the .idx of documents that are each a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    bounds = np.cumsum([0, *map(len, documents)], dtype="<i8")
    offsets = np.cumsum([0, *(each.nbytes for each in sequences)], dtype="<i8")[:-1]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"uint16": 8, "int32": 4}[dtype], len(sequences), len(bounds))
    tables = np.array(list(map(len, sequences)), "<i4"), offsets, bounds
    return b"".join(each.tobytes() for each in sequences), header + b"".join(table.tobytes() for table in tables)

"""Folders of files for the histories in which files are damaged, repaired, excluded, deleted and added."""

import gzip
import json
import os
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

import ckptds
from tests.files.formats import parquet_bytes, tar_bytes, tfrecord_bytes


def jsonl(numbers):
    return "".join(json.dumps({"id": number}) + "\n" for number in numbers).encode()


class Kind(NamedTuple):
    suffix: str
    encode: Callable
    reader: str
    """A call, with a place for the paths and the options."""
    to_number: str
    damage: Callable | None = None
    """Gives a file in which the records `after` those `before` cannot all be read."""
    random_access: bool = False


KINDS = [
    Kind(".txt", lambda n: "".join(f"{x}\n" for x in n).encode(), "read_lines({})", "int"),
    Kind(".jsonl", jsonl, "read_jsonl({})", "by_id", lambda before, after: jsonl(before) + b"{\n" + jsonl(after[1:])),
    Kind(
        ".jsonl.gz",
        lambda numbers: gzip.compress(jsonl(numbers), mtime=0),
        "read_jsonl({})",
        "by_id",
        lambda before, after: gzip.compress(jsonl(before + after[:1]), 0, mtime=0)[:-11],
    ),
    Kind(".csv", lambda n: "".join(f"{x},a\n" for x in ["id", *n]).encode(), "read_csv({})", "by_id"),
    Kind(
        ".tfrecord",
        lambda numbers: tfrecord_bytes([b"%d" % x for x in numbers]),
        "read_tfrecord({})",
        "int",
        lambda before, after: tfrecord_bytes([b"%d" % x for x in before + after[:1]])[:-2],
    ),
    Kind(".tar", lambda n: tar_bytes([(f"{x}.id", b"%d" % x) for x in n]), "read_tar({})", "by_id"),
    Kind(".parquet", lambda n: parquet_bytes([{"id": x, "text": ""} for x in n]), "read_parquet({})", "by_id"),
    Kind(
        ".bin",
        lambda n: np.array(n, "uint32").tobytes(),
        "read_tokens({}, length=1, dtype='uint32')",
        "only",
        None,
        True,
    ),
    Kind(".jsonl", jsonl, "read_jsonl({}, index=INDEX)", "by_id", None, True),
    Kind(".jsonl.gz", lambda n: gzip.compress(jsonl(n), mtime=0), "read_jsonl({}, index=INDEX)", "by_id"),
    Kind(
        ".parquet",
        lambda numbers: parquet_bytes([{"id": x, "text": ""} for x in numbers]),
        "read_parquet({}, index=True)",
        "by_id",
        None,
        True,
    ),
]


def by_id(row):
    return int(row["id"])


def only(row):
    return int(row[0])


class Corpus:
    """`files` has the records that each file is meant to have, whatever has happened to it."""

    def __init__(self, folder, kind, choose, first):
        self.folder, self.kind, self.choose = folder, kind, choose
        self.records, self.clock = count(first), count(10**9)
        self.is_numbered = choose.random() < 0.5
        self.files, self.excluded, self.skips = {}, [], False
        self.index = folder.with_suffix(".index")
        folder.mkdir()
        for number in range(choose.randint(6, 8)):
            self.add(f"{10 + number:03}" if self.is_numbered else None)

    @property
    def pattern(self):
        return str(self.folder / "*")

    @property
    def listed(self):
        return [name for name in sorted(os.listdir(self.folder)) if name not in self.excluded]

    def write(self, name, data):
        (self.folder / name).write_bytes(data)
        os.utime(self.folder / name, (time := next(self.clock), time))

    def add(self, stem=None):
        name = (stem or f"{self.choose.getrandbits(40):010x}") + self.kind.suffix
        self.files[name] = [next(self.records) for _ in range(self.choose.randint(6, 12))]
        self.repair(name)
        return name

    def repair(self, name):
        self.write(name, self.kind.encode(self.files[name]))

    def damage(self, name):
        place = self.choose.randrange(1, len(self.files[name]))
        self.write(name, self.kind.damage(self.files[name][:place], self.files[name][place:]))

    def reader(self, paths, options=""):
        call = self.kind.reader.format(paths + options + ", on_error='skip'" * self.skips)
        return f"ckptds.{call.replace('INDEX', repr(str(self.index)))}"

    def index_again(self):
        if "INDEX" in self.kind.reader and self.index.exists():
            ckptds.build_index(ckptds.read_jsonl(self.pattern), self.index)

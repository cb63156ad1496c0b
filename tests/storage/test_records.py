import io
import os
import random
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import numpy as np
import pytest

from ckptds.codec import decode, encode
from ckptds.errors import CorruptBlobError, NotSerializableError
from ckptds.storage.records import RecordFile, RecordWriter
from tests.codec.forging import forge_records
from tests.codec.samples import EVERYTHING, assert_same


def save(path, elements, header=None):
    writer = RecordWriter(path, header)
    for element in elements:
        writer.append(element)
    writer.commit()
    return path.read_bytes()


class CountingFile(io.BytesIO):
    bytes_read = reads = 0

    def read(self, size):
        self.reads += 1
        self.bytes_read += size
        return super().read(size)


def read_all(data):
    records = RecordFile(io.BytesIO(data), "my.data")
    return [records.header, *map(records.read, range(len(records)))]


def run(code, path):
    prelude = "import os, sys\nfrom ckptds.storage.records import RecordWriter\n"
    prelude += "writer = RecordWriter(sys.argv[1], None)\n"
    command = [sys.executable, "-c", prelude + code, path]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.parametrize("elements", [[], [*EVERYTHING, np.arange(10**5)]], ids=["empty", "everything"])
def test_the_header_and_elements_come_back(elements, tmp_path):
    assert_same(read_all(save(tmp_path / "a", elements, {"k": (1, 2)})), [{"k": (1, 2)}, *elements])


def test_the_bytes_are_the_documented_ones(tmp_path):
    assert save(tmp_path / "a", [1, "b"], {"h": 0}) == forge_records(list(map(msgpack.packb, [{"h": 0}, 1, "b"])))


def test_threads_read_in_any_order_across_index_pages(tmp_path):
    save(tmp_path / "a", map(str, range(40_000)))
    records = RecordFile((tmp_path / "a").open("rb", buffering=0), "a")
    indices = [0, 8190, 8191, 8192, 39_999, *random.Random(0).choices(range(40_000), k=8000)]
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda start: [records.read(index) for index in indices[start::4]], range(4)))
    assert runs == [list(map(str, indices[start::4])) for start in range(4)]
    for index in (-1, 40_000):
        with pytest.raises(IndexError, match="40000 records"):
            records.read(index)
    records.close()


def test_an_fsspec_file_reads_like_a_local_one(tmp_path):
    fsspec = pytest.importorskip("fsspec")
    save(tmp_path / "a", range(100), "header")
    system = fsspec.filesystem("file")
    records = RecordFile(fsspec.spec.AbstractBufferedFile(system, str(tmp_path / "a"), block_size=64), "a")
    assert (records.header, [records.read(index) for index in (99, 0, 50)]) == ("header", [99, 0, 50])


def test_opening_costs_the_same_whatever_the_count(tmp_path):
    files = [CountingFile(save(tmp_path / "a", range(count))) for count in (10, 50_000)]
    for file in files:
        RecordFile(file, "a")
    assert (files[0].reads, files[0].bytes_read) == (files[1].reads, files[1].bytes_read)
    assert files[1].bytes_read < 1000


def test_reading_in_order_takes_about_one_read_an_element(tmp_path):
    file = CountingFile(save(tmp_path / "a", range(10_000)))
    records = RecordFile(file, "a")
    assert [records.read(index) for index in range(10_000)] == list(range(10_000))
    assert file.reads < 10_020


def test_the_writers_memory_does_not_grow_with_the_count(tmp_path):
    writer = RecordWriter(tmp_path / "a", None)
    tracemalloc.start()
    try:
        for _ in range(100_000):
            writer.append(None)
        assert tracemalloc.get_traced_memory()[0] < 100_000 * 8 / 2
    finally:
        tracemalloc.stop()
    writer.commit()
    assert RecordFile(io.BytesIO((tmp_path / "a").read_bytes()), "a").read(99_999) is None


def test_the_digest_follows_content_and_order_but_not_the_name(tmp_path):
    def digest(name, elements, header=None):
        return RecordFile(io.BytesIO(save(tmp_path / name, elements, header)), name).digest

    assert digest("a", [1, 2]) == digest("b", [1, 2])
    assert len({digest("a", [1, 2]), digest("a", [2, 1]), digest("a", [1, 3]), digest("a", [1, 2], 0)}) == 4


def test_every_bit_flip_and_truncation_is_refused_naming_the_file(tmp_path):
    data = save(tmp_path / "a", ["ab", "cd", "ef"], "header")
    number = int.from_bytes(data)
    flips = [(number ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    for damaged in [*flips, *(data[:end] for end in range(len(data))), data + b"\0", data + data]:
        with pytest.raises(CorruptBlobError, match=r"my\.data"):
            read_all(damaged)


def test_damage_names_the_record_and_spares_the_others(tmp_path):
    data = save(tmp_path / "a", ["first", "second", "third"])
    records = RecordFile(io.BytesIO(data.replace(b"second", b"secoNd")), "my.data")
    with pytest.raises(CorruptBlobError, match=r"record 1 of my\.data"):
        records.read(1)
    assert (records.read(0), records.read(2)) == ("first", "third")


def test_other_files_are_told_apart():
    file = io.BytesIO(encode(1))
    with pytest.raises(CorruptBlobError, match=r"codec\.decode"):
        RecordFile(file, "a")
    assert file.closed
    with pytest.raises(CorruptBlobError, match="upgrade ckptds"):
        read_all(forge_records([b"\1"], version=3))
    with pytest.raises(CorruptBlobError, match=r"Dataset\.load"):
        decode(forge_records([b"\1"]))


def test_an_element_that_cannot_be_encoded_leaves_the_writer_usable(tmp_path):
    writer = RecordWriter(tmp_path / "a", None)
    with pytest.raises(NotSerializableError):
        writer.append(len)
    writer.append(1)
    writer.commit()
    assert read_all((tmp_path / "a").read_bytes()) == [None, 1]


def test_a_discarded_writer_leaves_nothing_and_cannot_commit(tmp_path):
    writer = RecordWriter(tmp_path / "a", None)
    writer.discard()
    with pytest.raises(ValueError, match="discarded"):
        writer.commit()
    assert os.listdir(tmp_path) == []


def test_a_killed_writer_leaves_nothing_that_looks_whole(tmp_path):
    assert (
        run("for _ in range(1000): writer.append(bytes(1000))\nos.kill(os.getpid(), 9)", tmp_path / "a").returncode
        == -9
    )
    [leftover] = tmp_path.iterdir()
    assert leftover.name != "a"
    with pytest.raises(CorruptBlobError, match="cut short"):
        read_all(leftover.read_bytes())
    save(tmp_path / "a", [1])
    assert os.listdir(tmp_path) == ["a"]


def test_after_a_failed_write_nothing_can_be_committed(tmp_path):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    writer.append(bytes(10**6))
except OSError:
    writer.commit()
"""
    assert "ValueError: cannot write" in run(code, tmp_path / "a").stderr
    assert os.listdir(tmp_path) == []

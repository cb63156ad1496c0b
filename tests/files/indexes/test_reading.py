"""Readers with an index give what they give without one, in any order."""

import gzip
import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest

import ckptds
from ckptds import DataError, Dataset
from ckptds.testing import run_core_tests
from tests.files.formats import COMPRESSED, PARQUET, STREAMS, noise, state_at, suffix_of, tar_bytes
from tests.helpers import restored

PLAIN = [form for form in STREAMS if form.suffix != ".json"]
PACKED = [form for form in COMPRESSED if not form.suffix.startswith(".json.")]
JSONL = STREAMS[1]


def each_of(formats):
    return pytest.mark.parametrize("form", formats, ids=suffix_of)


def indexed(form, pattern, folder, **options):
    return form.read(pattern, index=True if form is PARQUET else folder / "data.index", **options)


def shuffled(elements, seed=0):
    return [elements[index] for index in Dataset.range(len(elements)).shuffle(seed=seed)]


@each_of([*PLAIN, PARQUET])
def test_length_items_shuffle_and_split(form, tmp_path):
    pattern, elements = form.shards(tmp_path / "data", (4, 0, 90, 1, 0))
    ds = indexed(form, pattern, tmp_path)
    assert len(ds) == len(elements) and list(ds) == elements
    assert [ds[index] for index in (0, 3, 4, 94, -1, 50)] == [elements[index] for index in (0, 3, 4, 94, -1, 50)]
    assert list(ds.shuffle(seed=3)) == shuffled(elements, 3)
    assert list(ds.shard(3, 1)) == elements[1::3]
    for part, numbers in zip(ds.split([0.8, 0.2]), Dataset.range(95).split([0.8, 0.2]), strict=True):
        assert list(part) == [elements[number] for number in numbers]


@each_of([*PLAIN, PARQUET, *PACKED[::2]])
def test_passes_the_core_checks(form, tmp_path):
    pattern, elements = form.shards(tmp_path / "a", (3, 0, 4))
    other, _ = form.shards(tmp_path / "b", (3, 0, 5))

    def make(pattern, folder):
        ds = indexed(form, pattern, tmp_path / folder)
        return ds if form in PACKED else ds.shuffle()

    run_core_tests(lambda: make(pattern, "a"), lambda: make(other, "b"), len(elements))


@each_of(PACKED)
def test_compressed_files_have_a_length_and_are_skipped_whole(form, tmp_path, monkeypatch):
    pattern, elements = form.shards(tmp_path / "data", (4, 0, 17, 3))
    ds = indexed(form, pattern, tmp_path)
    assert len(ds) == 24 and list(ds) == elements and list(ds.shard(5, 2)) == elements[2::5]
    assert list(restored(ds, state_at(ds, 9))) == elements[9:]
    with pytest.raises(ValueError, match=r"0000.* is compressed.*decompress the files.*Give a buffer size"):
        ds.shuffle()
    opened, open_file = [], type(ds._stage).open_file
    monkeypatch.setattr(type(ds._stage), "open_file", lambda stage, n: opened.append(n) or open_file(stage, n))
    assert list(ds.skip(22)) == elements[22:] and opened == [3]


def test_plain_and_compressed_files_mix(write, tmp_path):
    paths = [write("a\nb\n", "0.txt"), write(gzip.compress(b"c\nd\n"), "1.txt.gz"), write("e", "2.txt")]
    assert list(ckptds.read_lines(paths, index=tmp_path / "index")) == list("abcde")


@pytest.mark.parametrize(
    ("read", "data", "options"),
    [
        (ckptds.read_lines, b"\xef\xbb\xbfone\r\n\r\n\n two \nlast", {}),
        (ckptds.read_lines, "\ufeffo\u0a0ane\n\ntwo\r\n".encode("utf-16-le"), {"encoding": "utf-16"}),
        (ckptds.read_lines, "a\nb\nc".encode("utf-16-be"), {"encoding": "utf-16-be"}),
        (ckptds.read_lines, "é\nè\n".encode("cp1252"), {"encoding": "cp1252"}),
        (ckptds.read_jsonl, b'\n \n null\r\n\x0c\nNaN\n"\\ud800"\n\xef\xbb\xbf[1]\n1e400\n\t\n7\n \n ', {}),
        (ckptds.read_jsonl, '\ufeff"é"\n\n2\n'.encode("utf-32-le"), {"encoding": "utf-32"}),
        (ckptds.read_csv, b'title\na;b\n1;"x\ny"\n\n2;z', {"skip_rows": 1, "types": {"a": np.int8}}),
        (ckptds.read_csv, b'a,b\r1,"x\ry"\r2,z\r3,w\r', {}),
        (ckptds.read_csv, b'1\t"x\n2\ty"\n', {"column_names": ["a", "b"], "quoting": False}),
        (ckptds.read_csv, b"a,b\n", {}),
    ],
)
def test_awkward_text_gives_what_it_gives_without_an_index(read, data, options, write, tmp_path):
    expected = list(read(path := write(data), **options))
    ds = read(path, index=tmp_path / "index", **options)
    assert repr(list(ds)) == repr(expected) and repr(list(ds.shuffle())) == repr(shuffled(expected))


@pytest.mark.parametrize("block", [1, 2, 3, 7])
def test_lines_and_blank_lines_may_span_the_blocks_of_a_scan(block, write, tmp_path, monkeypatch):
    monkeypatch.setattr("ckptds.files.indexes.scanning._BLOCK", block)
    text = "1\n\n     \n    22\n333     \n \n\n4\n   "
    assert list(ckptds.read_jsonl(write(text), index=tmp_path / "a").shuffle()) == shuffled([1, 22, 333, 4])
    assert list(ckptds.read_lines(write(text), index=tmp_path / "b").shuffle()) == shuffled(text.split("\n"))


def test_the_files_of_a_sample_may_lie_anywhere_in_an_archive(write, tmp_path):
    members = [("b.jpg", b"B"), ("a.jpg", b"A" * 9000), ("c.cls", b"3"), ("c.jpg", b"C"), ("a.cls", b"1")]
    members += [("n" * 120 + ".jpg", b"N"), ("b.cls", b"2"), ("a.txt", b"")]
    paths = [write(tar_bytes(members), "0.tar"), write(tar_bytes([("d.jpg", b"D")]), "1.tar")]
    expected = [
        {"__key__": "b", "jpg": b"B", "cls": b"2"},
        {"__key__": "a", "jpg": b"A" * 9000, "cls": b"1", "txt": b""},
        {"__key__": "c", "cls": b"3", "jpg": b"C"},
        {"__key__": "n" * 120, "jpg": b"N"},
        {"__key__": "d", "jpg": b"D"},
    ]
    with pytest.raises(DataError, match="pass index="):
        list(ckptds.read_tar(paths))
    ds = ckptds.read_tar(paths, index=tmp_path / "index")
    assert list(ds) == expected and list(ds.shuffle()) == shuffled(expected)
    with pytest.raises(DataError, match="decompress it"):
        ckptds.read_tar(write(gzip.compress(paths[0].read_bytes())), index=tmp_path / "other")


def test_a_state_is_small_and_a_restore_reads_no_record(tmp_path, reads):
    elements = JSONL.write(tmp_path / "a.jsonl", range(3000), noise)
    ds = indexed(JSONL, tmp_path / "a.jsonl", tmp_path).shuffle()
    state = state_at(ds, 2000)
    assert len(state) < 500 and (tmp_path / "data.index").stat().st_size < 8 * 3000 + 400
    reads.clear()
    assert next(restored(ds, state)) == shuffled(elements)[2000]
    assert sum(reads) < 30_000


def test_a_rank_reads_only_its_own_records(tmp_path, reads):
    elements = JSONL.write(tmp_path / "a.jsonl", range(800), noise)
    ds = indexed(JSONL, tmp_path / "a.jsonl", tmp_path).shuffle().batch(16, collate=list).distribute(4, 1)
    reads.clear()
    order = shuffled(elements)
    assert list(ds) == [order[start + 4 : start + 8] for start in range(0, 800, 16)]
    assert sum(reads) < 0.45 * (tmp_path / "a.jsonl").stat().st_size


def test_a_worker_reads_only_its_own_records(tmp_path, reads):
    elements = JSONL.write(tmp_path / "a.jsonl", range(800), noise)
    ds = indexed(JSONL, tmp_path / "a.jsonl", tmp_path).shuffle()
    reads.clear()
    shares = Dataset.range(4).interleave(lambda worker: ds.shard(4, worker), 4, num_parallel_calls=4)
    assert list(shares) == shuffled(elements)
    assert 1 <= sum(reads) / (tmp_path / "a.jsonl").stat().st_size < 1.5


@pytest.mark.parametrize("limit", ["storage.stored._MOST_DESCRIPTORS", "files.indexes.fetching._MOST_OPEN"])
def test_a_shuffle_takes_more_files_than_may_stay_open(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(f"ckptds.{limit}", 8)
    pattern, elements = JSONL.shards(tmp_path / "data", [5] * 30)
    assert list(indexed(JSONL, pattern, tmp_path).shuffle()) == shuffled(elements)


def test_a_file_that_is_cut_short_in_mid_run_is_named(tmp_path):
    JSONL.write(path := tmp_path / "a.jsonl", range(800), noise)
    running = iter(indexed(JSONL, path, tmp_path).shuffle())
    next(running)
    os.truncate(path, 20_000)
    with pytest.raises(OSError, match=r"a\.jsonl.*cut short"):
        list(running)


def test_the_index_is_never_loaded_whole(write, tmp_path):
    path = write(b"1234567\n" * 2_000_000)
    tracemalloc.start()
    try:
        assert list(ckptds.read_lines(path, index=tmp_path / "index").shuffle().take(5000)) == ["1234567"] * 5000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "index").stat().st_size / 2


def test_workers_wrapped_datasets_and_pickles_read_through_the_index(tmp_path):
    pattern, elements = JSONL.shards(tmp_path / "data", (9, 11))
    ds = indexed(JSONL, pattern, tmp_path).shuffle()
    assert list(pickle.loads(pickle.dumps(ds))) == shuffled(elements)
    assert list(ckptds.resume(iter(ds).save_state(standalone=True))) == shuffled(elements)
    parts = Dataset.range(2).interleave(lambda part: ds.shard(2, part), 2, num_parallel_calls=2, executor="process")
    assert sorted(map(json.dumps, parts)) == sorted(map(json.dumps, elements))


def test_a_blob_never_builds_an_index(tmp_path):
    pattern, _ = JSONL.shards(tmp_path / "data")
    blob = ckptds.wrap_dataset(indexed(JSONL, pattern, tmp_path))
    (tmp_path / "data.index").unlink()
    with pytest.raises(FileNotFoundError):
        list(ckptds.unwrap_dataset(blob))
    assert not (tmp_path / "data.index").exists()


@each_of([JSONL, PARQUET, PACKED[2]])
def test_a_trace_names_the_file_and_the_record(form, tmp_path):
    pattern, _ = form.shards(tmp_path / "data", (4, 0, 7))
    ds = indexed(form, pattern, tmp_path)
    ds = ds.skip(2) if form in PACKED else ds.shuffle()
    for position, element in enumerate(ds):
        file, record = (0, element["id"]) if element["id"] < 4 else (2, element["id"] - 4)
        assert ckptds.trace(ds, position) == [(None, str(tmp_path / f"data/000{file}{form.suffix}"), record, None)]


def test_parquet_rows_may_repeat_and_keep_their_folder_columns(tmp_path):
    rows = [
        row | {"year": year} for year in (1, 2) for row in PARQUET.write(tmp_path / f"year={year}/a.parquet", range(9))
    ]
    ds = ckptds.read_parquet(tmp_path, index=True)
    assert list(ds.repeat(3).shuffle()) == shuffled(rows * 3)
    with pytest.raises(TypeError, match="index must be True or False"):
        ckptds.read_parquet(tmp_path, index="a.index")
    with pytest.raises(TypeError, match="read_lines: index must be the path of a file"):
        ckptds.read_lines(tmp_path, index=True)

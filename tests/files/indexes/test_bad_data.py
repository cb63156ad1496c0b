"""Bad records and damaged files behind an index."""

import gzip
import struct

import pytest

import ckptds
from ckptds import DataError, Dataset, build_index, read_jsonl
from tests.files.formats import PARQUET, STREAMS, noise, parquet_bytes, sized_bytes, tar_bytes, tfrecord_bytes
from tests.helpers import state_at

_RECORDS = tfrecord_bytes([b"a", b"bad", b"c", b"d" * 60, b"e", b"f"])
_MEMBERS = [("a.x", b"1"), ("b.x", b"2"), ("b.x", b"3"), ("c.x", b"4" * 60), ("d.x", b"5"), ("e.x", b"6" * 9)]
DIRTY = {
    "lines": (ckptds.read_lines, b"a\n\xff\nb\n" + b"c" * 60 + b"\nd\n\xc3"),
    "jsonl": (read_jsonl, b'1\n\n{oops\n2\n"' + b"x" * 60 + b'"\n3\n{"cut'),
    "csv": (ckptds.read_csv, b"a,b\n1,2\n3\n4,5\n6," + b"7" * 60 + b'\n8,9\n0,"open\n'),
    "tfrecord": (ckptds.read_tfrecord, _RECORDS.replace(b"bad", b"bed")[:-2]),
    "tar": (ckptds.read_tar, tar_bytes(_MEMBERS)[: 11 * 512 + 4]),
    "records": (STREAMS[6].read, sized_bytes(["a", "BAD", "c"]) + struct.pack("<I", 9) + b"cut"),
}


def shuffled(elements):
    return [elements[index] for index in Dataset.range(len(elements)).shuffle()]


@pytest.mark.parametrize("name", DIRTY)
@pytest.mark.parametrize("packed", [False, True])
def test_skipping_leaves_out_what_it_does_without_an_index(name, packed, write, tmp_path, caplog):
    read, data = DIRTY[name]
    paths = [write(gzip.compress(data) if packed else data, each) for each in "ab"]
    options = {"on_error": "skip", "max_record_bytes": 50}
    expected = list(read(paths, **options))
    caplog.clear()
    ds = read(paths, index=tmp_path / "index", **options)
    assert len(ds) == len(expected) >= 4 and list(ds) == expected and list(ds.shard(2, 1)) == expected[1::2]
    assert packed or list(ds.shuffle()) == shuffled(expected)
    assert f"skipped bad records in {paths[1]}" in caplog.text


def test_one_index_serves_readers_that_skip_and_readers_that_do_not(write, tmp_path):
    path, index = write("1\n{oops\n22222\n3\n"), tmp_path / "index"
    strict = read_jsonl(path, index=index)
    assert list(read_jsonl(path, index=index, on_error="skip")) == [1, 22222, 3]
    assert list(read_jsonl(path, index=index, on_error="skip", max_record_bytes=4)) == [1, 3]
    assert (len(strict), strict[2], len(read_jsonl(path, index=index))) == (4, 22222, 4)
    assert ckptds.trace(read_jsonl(path, index=index, on_error="skip"), 1)[0].index == 2


def test_a_restore_that_no_longer_skips_is_told_so_and_not_that_the_file_has_changed(write, tmp_path):
    path, index = write("1\n{oops\n2\n3\n"), tmp_path / "index"
    blob = state_at(read_jsonl(path, index=index, on_error="skip"), 2)
    with pytest.raises(ckptds.MismatchError, match=r'counts the bad records .* Pass on_error="skip" as that run did'):
        iter(read_jsonl(path, index=index)).restore_state(blob)

    write("1\n{oops\n2\n4\n")
    build_index(read_jsonl(path), index)
    with pytest.raises(ckptds.MismatchError, match="whose content has changed"):
        iter(read_jsonl(path, index=index)).restore_state(blob)


@pytest.mark.parametrize(("text", "place"), [("1\n{oops\n3\n", "line 2"), ("\n1\n{oops\n3\n", "record 1 at offset 3")])
def test_a_bad_record_names_its_place_and_can_be_passed_or_ignored(text, place, write, tmp_path):
    ds = read_jsonl(write(text), index=tmp_path / "index")
    iterator = iter(ds)
    assert next(iterator) == 1
    with pytest.raises(DataError, match=f"data, {place}: not valid JSON"):
        next(iterator)
    assert iterator.advance(1) == 1 and list(iterator) == [3]
    assert list(ds.ignore_errors()) == [1, 3]
    assert list(ds.shuffle().map(abs).ignore_errors()) == [x for x in shuffled([1, None, 3]) if x]


def test_a_damaged_file_is_refused_at_once_and_can_be_excluded(write, tmp_path):
    write(tfrecord_bytes([b"a"]), "data/a"), write(_RECORDS[:-2], "data/b")
    with pytest.raises(DataError, match=r"data/b, record 5 at offset \d+: the file is truncated.*on_error"):
        ckptds.read_tfrecord(tmp_path / "data/*", index=tmp_path / "index")
    assert list(ckptds.read_tfrecord(tmp_path / "data/*", index=tmp_path / "index", exclude="b")) == [b"a"]


def test_a_file_for_another_reader_is_refused_and_nothing_is_written(write, tmp_path):
    for read, text in ((read_jsonl, '[\n{"a": 1}\n]'), (ckptds.read_lines, "a\rb\rc")):
        with pytest.raises(DataError, match=r"read_json\b|carriage return"):
            read(write(text), index=tmp_path / "index", on_error="skip")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_a_check_reports_each_bad_record_with_its_line_every_time(write, tmp_path):
    write("1\n", "data/a"), write("1\n\n{oops\n2\n]\n", "data/b")
    assert build_index(read_jsonl(tmp_path / "data/*"), tmp_path / "index").problems == []
    for scanned in (2, 1):
        report = build_index(read_jsonl(tmp_path / "data/*"), tmp_path / "index", check=True)
        assert report[:4] == (2, scanned, 5, 2)
        assert [text.split(": ")[1] for text in report.problems] == [f"{tmp_path}/data/b, line {n}" for n in (3, 5)]


def test_an_unsorted_archive_has_bad_samples_and_a_truncated_one_has_none_that_is_whole(write, tmp_path):
    data = tar_bytes([("a.x", b"1"), ("b.x", b"2" * 99), ("a.y", b"3"), ("b.y", b"4")])
    paths = [write(data, "a"), write(data[: 6 * 512], "b")]
    ds = ckptds.read_tar(paths, index=tmp_path / "index", on_error="skip", max_record_bytes=50)
    assert list(ds) == [{"__key__": "a", "x": b"1", "y": b"3"}]


def test_parquet_skips_a_file_without_a_footer_and_can_ignore_a_damaged_row_group(write, tmp_path):
    rows = [PARQUET.element(number, noise(number, 20)) for number in range(9)]
    data = parquet_bytes(rows, compression="none", write_page_checksum=True, write_statistics=False)
    paths = [write(data[:-9], "a"), write(data.replace(rows[4]["text"].encode(), b"x" * 40), "b")]
    with pytest.raises(DataError, match='on_error="skip"'):
        len(ckptds.read_parquet(paths, index=True))
    ds = ckptds.read_parquet(paths, index=True, on_error="skip")
    with pytest.raises(DataError, match=r"row group 1.*ignore_errors"):
        list(ds.shuffle())
    assert list(ds.ignore_errors()) == rows[:3] + rows[6:]
    assert list(ds.shuffle().ignore_errors()) == [row for row in shuffled(rows) if row["id"] // 3 != 1]

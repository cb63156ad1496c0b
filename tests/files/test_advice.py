"""An error that names an argument or a repair goes away once that is done. test_skipping.py has the other advice."""

import gzip
import io
import os
import zipfile
from functools import partial

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import ckptds
from ckptds import read_csv, read_jsonl, read_lines, read_parquet, read_tar, read_tokens
from tests.files.formats import llmc_bytes, megatron_bytes, parquet_bytes, plain, tar_bytes
from tests.helpers import restored

ROWS = [{"id": "1", "name": "a"}]
TOKENS = np.arange(2, dtype="uint16")
ONE_ROW = {"length": 2}


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def twice_named():
    pyarrow.parquet.write_table(pyarrow.table([[1], [2], [3]], ["a", "a", "b"]), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("read", "data", "before", "advice", "after", "expected"),
    [
        (read_lines, "a\n".encode("utf-16-le"), {}, "encoding='utf-16-le'", {"encoding": "utf-16-le"}, ["a"]),
        (read_jsonl, b'"\xe9"\n', {}, "encoding='cp1252'", {"encoding": "cp1252"}, ["é"]),
        (
            read_csv,
            "Report\nid;name\n1;a\n",
            {},
            "delimiter=';', and skip_rows",
            {"delimiter": ";", "skip_rows": 1},
            ROWS,
        ),
        (read_csv, "Report\nid,name\n1,a\n", {}, "pass skip_rows", {"skip_rows": 1}, ROWS),
        (read_csv, "a;b,c\n1;2,3\n", {}, "delimiter=';'", {"delimiter": ";"}, [{"a": "1", "b,c": "2,3"}]),
        (read_csv, "a;b,c\n1;2,3\n", {}, "delimiter=','", {"delimiter": ","}, [{"a;b": "1;2", "c": "3"}]),
        (
            read_csv,
            "x,x\n1,a\n",
            {},
            "column_names=.*skip_rows=1",
            {"column_names": ["id", "name"], "skip_rows": 1},
            ROWS,
        ),
        (
            read_csv,
            "7,8\n1,2\n",
            {},
            "skip_rows=1 too",
            {"column_names": ["7", "8"], "skip_rows": 1},
            [{"7": "1", "8": "2"}],
        ),
        (read_csv, 'a,b\n1,"x\n', {}, "quoting=False", {"quoting": False}, [{"a": "1", "b": '"x'}]),
        (read_csv, 'a,b\n1,"x" y\n', {}, "quoting=False", {"quoting": False}, [{"a": "1", "b": '"x" y'}]),
        (read_csv, "id,name\n1,a\n", {"types": {"name": int}}, "leave the column out of types", {}, ROWS),
        (read_parquet, twice_named(), {}, "Choose columns=", {"columns": ["b"]}, [{"b": 3}]),
        (read_tokens, TOKENS.tobytes(), ONE_ROW, "Pass dtype", ONE_ROW | {"dtype": "uint16"}, [TOKENS]),
        (read_tokens, npy(TOKENS), ONE_ROW | {"dtype": "int8"}, "Leave dtype out", ONE_ROW, [TOKENS]),
        (read_tokens, llmc_bytes(TOKENS), {"length": None}, "Pass a length", ONE_ROW, [TOKENS]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_argument_that_an_error_names_reads_the_file(read, data, before, advice, after, expected, write):
    with pytest.raises(ckptds.DataError, match=advice):
        list(read(write(data), **before))
    assert plain(read(write(data), **after)) == plain(expected)


@pytest.mark.parametrize(
    ("read", "data", "options", "advice", "repaired", "expected"),
    [
        (read_lines, "a\rb\r", {}, "Convert the line ends", "a\nb\n", ["a", "b"]),
        (read_jsonl, "[{}]", {}, "name the file .jsonl and end the line", "[{}]\n", [[{}]]),
        (read_csv, 'a\n"x"y"\n', {}, "written twice", 'a\n"x""y"\n', [{"a": 'x"y'}]),
        (
            read_tar,
            tar_bytes([("a.x", b"")] * 2),
            {},
            "Rename one",
            tar_bytes([("a.x", b""), ("a.y", b"")]),
            [{"__key__": "a", "x": b"", "y": b""}],
        ),
        (read_tokens, npy(TOKENS[None]), ONE_ROW, "ravel", npy(TOKENS), [TOKENS]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_repair_that_an_error_names_makes_the_file_readable(read, data, options, advice, repaired, expected, write):
    with pytest.raises(ckptds.DataError, match=advice):
        list(read(write(data, "a.jsonl"), **options))
    assert plain(read(write(repaired, "a.jsonl"), **options)) == plain(expected)


def test_a_run_goes_on_past_a_large_row_group_with_a_higher_limit_or_by_skipping(write):
    rows = [{"id": number, "text": "x" * (5000 if number == 1 else 1)} for number in range(3)]
    iterator = iter(read_parquet(path := write(parquet_bytes(rows, 1)), max_record_bytes=1000))
    with pytest.raises(ckptds.DataError, match=r'raise the limit.*on_error="skip"'):
        list(iterator)
    state = iterator.save_state()
    assert list(restored(read_parquet(path), state)) == rows[1:]
    assert list(restored(read_parquet(path, max_record_bytes=1000, on_error="skip"), state)) == rows[2:]


def test_a_damaged_megatron_index_is_skipped_with_its_tokens(write):
    data, index = megatron_bytes([[[1, 2]]])
    write(index[:-4], "a.idx"), write(index, "b.idx")
    paths = [write(data, "a.bin"), write(data, "b.bin")]
    with pytest.raises(ckptds.DataError, match=r'a\.idx: it is truncated.*on_error="skip"'):
        list(read_tokens(paths, None))
    assert [each.tolist() for each in read_tokens(paths, None, on_error="skip")] == [[1, 2]]


def test_tokens_on_a_server_are_read_with_their_index_or_without(web, write):
    data, index = megatron_bytes([[[1, 2]], [[3]]])
    write(index, "a.idx"), write(data, "a.bin"), write(data, "b.bin")
    assert [each.tolist() for each in read_tokens(f"{web.url}/a.bin", None)] == [[1, 2], [3]]
    with pytest.raises(ckptds.DataError, match="holds uint16"):
        list(read_tokens(f"{web.url}/a.bin", 1, "uint8"))
    assert [each.tolist() for each in read_tokens(f"{web.url}/b.bin", 3, "uint16")] == [[1, 2, 3]]


def test_tokens_of_two_types_are_read_as_two_datasets(write):
    paths = [write(npy(TOKENS), "a.npy"), write(npy(TOKENS.astype("int32")), "b.npy")]
    with pytest.raises(ckptds.DataError, match="Read them as two datasets, and convert one in a map"):
        list(read_tokens(paths, 2))
    both = read_tokens(paths[0], 2).concatenate(read_tokens(paths[1], 2).map(np.uint16))
    assert plain(both) == plain([TOKENS, TOKENS])


def test_a_file_that_grows_under_a_run_is_taken_by_a_new_dataset(write):
    paths = [write(TOKENS.tobytes(), name) for name in ("a.bin", "b.bin")]
    iterator = iter(read_tokens(paths, 2, "uint16"))
    next(iterator)
    write(2 * TOKENS.tobytes(), "b.bin")
    with pytest.raises(ckptds.DataError, match="build the dataset again and restore with adapt=True"):
        next(iterator)
    later = iter(read_tokens(paths, 2, "uint16"))
    later.restore_state(iterator.save_state(), adapt=True)
    assert plain(later) == plain([TOKENS])


def test_an_object_that_is_overwritten_under_a_run_is_taken_by_a_new_dataset(s3):
    s3.put("a.txt", b"a\nb\n"), s3.put("b.txt", b"c\n")
    read = partial(read_lines, f"{s3.bucket}/*", storage_options=s3.options)
    iterator = iter(read())
    assert next(iterator) == "a"
    s3.put("b.txt", b"d\n")
    with pytest.raises(OSError, match="build the dataset again and restore the last checkpoint with adapt=True"):
        list(iterator)
    later = iter(read())
    later.restore_state(iterator.save_state(), adapt=True)
    assert list(later) == ["d"]


def test_a_folder_is_named_by_a_glob(write, tmp_path):
    write("a\n", "folder/a.txt")
    with pytest.raises(FileNotFoundError, match="with a glob, such as") as caught:
        read_lines(tmp_path / "folder")
    assert list(read_lines(str(caught.value).rpartition("such as ")[2])) == ["a"]


def test_a_file_that_cannot_be_entered_is_unpacked(write):
    with zipfile.ZipFile(path := write(b"", "a.zip"), "w") as archive:
        archive.writestr("a.txt", "a\n")
    with pytest.raises(ckptds.DataError, match="Unpack it"):
        list(read_lines(path))
    with zipfile.ZipFile(path) as archive:
        assert list(read_lines(archive.extract("a.txt", os.path.dirname(path)))) == ["a"]
    with pytest.raises(ValueError, match="Unpack it"):
        list(read_tokens(write(packed := gzip.compress(TOKENS.tobytes()), "a.bin.gz"), 2, "uint16"))
    assert plain(read_tokens(write(gzip.decompress(packed), "a.bin"), 2, "uint16")) == plain([TOKENS])


def test_a_pipe_is_saved_to_a_file(write, tmp_path):
    os.mkfifo(path := tmp_path / "a.txt")
    with pytest.raises(FileNotFoundError, match="Save its data to a file"):
        read_lines(path)
    path.unlink()
    assert list(read_lines(write("a\n", "a.txt"))) == ["a"]

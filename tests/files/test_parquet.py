import datetime

import pyarrow
import pyarrow.parquet
import pytest

import ckptds
from tests.files.formats import PARQUET, noise, parquet_bytes, restored, state_at


def test_rows_are_python_values_of_the_chosen_columns(tmp_path):
    rows = [{"id": n, "tags": [n, None], "meta": {"on": datetime.date(2020, 1, n + 1)}, "raw": b"x"} for n in range(3)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    assert list(ckptds.read_parquet(path)) == rows
    chosen = list(ckptds.read_parquet(path, columns=["meta", "id"]))
    assert [list(row.items()) for row in chosen] == [[("meta", row["meta"]), ("id", row["id"])] for row in rows]
    with pytest.raises(ValueError, match=r"a.parquet.*no column named 'nope'.*'tags'"):
        list(ckptds.read_parquet(path, columns=["id", "nope"]))


@pytest.mark.parametrize("columns", ["id", [], ["id", "id"], [1], {"id", "text"}, 3])
def test_bad_columns_are_refused_at_once(columns, write):
    with pytest.raises((TypeError, ValueError), match="read_parquet: columns"):
        ckptds.read_parquet(write(""), columns=columns)


def test_the_length_is_known_and_a_file_that_no_longer_has_it_is_an_error(tmp_path):
    pattern, rows = PARQUET.shards(tmp_path)
    dataset = ckptds.read_parquet(pattern)
    assert len(dataset) == len(rows)
    PARQUET.write(tmp_path / "0002.parquet", range(3))
    with pytest.raises(ValueError, match=r"0002\.parquet has 3 elements, but had 7"):
        list(dataset)


def test_resumes_and_advances_inside_a_large_row_group(write):
    rows = [{"id": number, "text": str(number)} for number in range(6000)]
    dataset = ckptds.read_parquet(write(parquet_bytes(rows, 3500)))
    for position in (1023, 1024, 3499, 3500):
        iterator = restored(dataset, state_at(dataset, position))
        assert next(iterator) == rows[position]
        iterator.advance(1500)
        assert list(iterator) == rows[position + 1501 :]


def test_a_damaged_page_names_its_row_group(write):
    rows = [{"id": number, "text": noise(number, 8)} for number in range(6)]
    data = parquet_bytes(rows, compression="none", write_page_checksum=True, write_statistics=False)
    iterator = iter(ckptds.read_parquet(write(data.replace(rows[4]["text"].encode(), b"?" * 16), "a.parquet")))
    assert [next(iterator) for _ in range(3)] == rows[:3]
    with pytest.raises(ValueError, match=r"a.parquet, row 3 in row group 1: .*damaged"):
        next(iterator)


def test_the_limit_applies_to_the_chosen_columns(write):
    path = write(parquet_bytes([{"id": 1, "text": "x" * 100_000}]))
    with pytest.raises(ValueError, match="max_record_bytes=1000"):
        list(ckptds.read_parquet(path, max_record_bytes=1000))
    assert list(ckptds.read_parquet(path, columns=["id"], max_record_bytes=1000)) == [{"id": 1}]

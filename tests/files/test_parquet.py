import datetime
import subprocess
import sys
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import pytest

import ckptds
from tests.files.formats import PARQUET, noise, parquet_bytes, state_at
from tests.helpers import restored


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


@pytest.fixture
def table_folder(tmp_path):
    """As Spark and Dask leave one. The folder's own name is no column."""
    folder, footers = tmp_path / "_run=1", []
    rows = [{"id": n, "label": [0, -1, None][n % 3], "lang": ["a b/c", "7"][n % 2]} for n in range(12)]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_to_dataset(table, folder, ["label", "lang"], metadata_collector=footers)
    pyarrow.parquet.write_metadata(table.select(["id"]).schema, folder / "_metadata", footers)
    (folder / "_temporary" / "0").mkdir(parents=True)
    pyarrow.parquet.write_table(table, folder / "_temporary" / "0" / "part.parquet")
    for name in ("_SUCCESS", "label=0/.part.crc"):
        (folder / name).touch()
    return folder


@pytest.mark.parametrize("columns", [None, ["lang", "id"], ["label"]])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_folder_reads_as_pyarrow_reads_it(table_folder, columns, scheme):
    expected = pyarrow.dataset.dataset(table_folder, partitioning="hive").to_table(columns=columns).to_pylist()
    dataset = ckptds.read_parquet(f"{scheme}{table_folder}", columns=columns)
    assert (len(dataset), repr(list(dataset))) == (12, repr(expected))
    assert list(restored(ckptds.unwrap_dataset(ckptds.wrap_dataset(dataset)), state_at(dataset, 5))) == expected[5:]


@pytest.mark.parametrize("pattern", ["_m*", "_S*", "**/*.parquet"])
def test_a_glob_that_takes_in_what_the_writer_left_says_to_give_the_folder(table_folder, pattern):
    with pytest.raises(ValueError, match="Give the table's folder"):
        ckptds.read_parquet(table_folder / pattern)
    assert list(ckptds.read_parquet(table_folder / "label=0" / "lang=7" / "*")) == [{"id": 3}, {"id": 9}]


@pytest.mark.parametrize("index", [None, True])
def test_a_new_partition_changes_the_folders_columns_only_from_the_next_pass(tmp_path, index):
    def put(folder, number):
        (tmp_path / folder).mkdir(parents=True)
        pyarrow.parquet.write_table(pyarrow.table({"id": [number]}), tmp_path / folder / "part.parquet")

    def table():
        return ckptds.read_parquet(tmp_path, **{"index": True} if index else {}).repeat(2)

    put("v=1", 1), put("v=2", 2)
    blob = state_at(table(), 1)
    put("v=x/lang=en", 3)
    today = pyarrow.dataset.dataset(tmp_path, partitioning="hive").to_table().to_pylist()
    assert list(restored(table(), blob, adapt=True)) == [{"id": 2, "v": 2}, *today]


def written(tmp_path, columns, **options):
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "a.parquet", **options)
    return path


def test_a_name_with_a_dot_is_that_column_alone(tmp_path):
    path = written(tmp_path, {"a": [{"b": 2, "c": 3}], "a.b": [1]})
    assert list(ckptds.read_parquet(path, columns=["a.b"])) == [{"a.b": 1}]
    assert list(ckptds.read_parquet(path, columns=["a.b", "a"])) == [{"a.b": 1, "a": {"b": 2, "c": 3}}]


def nanoseconds(tmp_path):
    times = pyarrow.array([1_000_000_001, 2000], pyarrow.timestamp("ns"))
    nested = pyarrow.StructArray.from_arrays([pyarrow.ListArray.from_arrays([0, 1, 2], times)], ["all"])
    zoned = times.cast(pyarrow.timestamp("ns", "Europe/Paris"))
    spans = pyarrow.array([1, 1000], pyarrow.duration("ns"))
    return written(tmp_path, {"time": times, "nested": nested, "zoned": zoned, "span": spans})


def test_nanoseconds_are_those_of_pandas_and_can_be_cached(tmp_path):
    pytest.importorskip("pandas")
    expected = pyarrow.parquet.read_table(path := nanoseconds(tmp_path)).to_pylist()
    assert list(ckptds.read_parquet(path).cache(tmp_path / "cache")) == expected
    assert repr(list(ckptds.Dataset.load(tmp_path / "cache"))) == repr(expected)


def test_without_pandas_nanoseconds_are_those_of_numpy(tmp_path):
    program = """
import sys, ckptds
class NoPandas:
    def find_spec(name, *_):
        if name == "pandas": raise ImportError
sys.meta_path.insert(0, NoPandas)
sys.stdout.buffer.write(ckptds.codec.encode(list(ckptds.read_parquet(sys.argv[1]))))
"""
    output = subprocess.check_output([sys.executable, "-c", program, nanoseconds(tmp_path)])
    first, second = ckptds.codec.decode(output)
    time = np.datetime64(1_000_000_001, "ns")
    assert first == {"time": time, "nested": {"all": [time]}, "zoned": time, "span": np.timedelta64(1, "ns")}
    assert second["time"] == datetime.datetime(1970, 1, 1, microsecond=2)


def test_int96_times_do_not_wrap_around(tmp_path):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(2020, 1, 2, microsecond=5), None, datetime.datetime.min]
    columns = {"id": range(4), "time": times, "nested": [[{"at": time}] for time in times]}
    dataset = ckptds.read_parquet(written(tmp_path, columns, use_deprecated_int96_timestamps=True, store_schema=False))
    rows = [{"id": n, "time": time, "nested": [{"at": time}]} for n, time in enumerate(times)]
    assert ckptds.codec.decode(ckptds.codec.encode(list(dataset))) == rows


@pytest.mark.parametrize("store_schema", [True, False])
@pytest.mark.parametrize("small_rows", [0, 400])
def test_rows_that_are_far_larger_than_they_are_stored_take_bounded_memory(store_schema, small_rows, tmp_path):
    texts = pyarrow.DictionaryArray.from_arrays([0] * small_rows + [1] * 2000, ["", "x" * 900_000])
    iterator = iter(ckptds.read_parquet(written(tmp_path, {"text": texts}, store_schema=store_schema)))
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    assert [len(next(iterator)["text"]) for _ in range(small_rows + 100)] == [0] * small_rows + [900_000] * 100
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + pyarrow.total_allocated_bytes() - before < (130_000_000 if small_rows else 10_000_000)


def test_skipping_keeps_every_row_before_a_damaged_page(write):
    rows = [{"id": number, "text": noise(number, 8)} for number in range(300)]
    options = {"use_dictionary": False, "data_page_size": 1, "write_batch_size": 100, "write_statistics": False}
    data = parquet_bytes(rows, 300, compression="none", write_page_checksum=True, **options)
    dataset = ckptds.read_parquet(write(data.replace(rows[250]["text"].encode(), b"?" * 16)), on_error="skip")
    for position in (0, 150, 200):
        assert list(restored(dataset, state_at(dataset, position))) == rows[position:200]

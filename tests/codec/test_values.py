import collections
import datetime as dt
import decimal
import enum
import itertools
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from ckptds import Dataset
from ckptds.codec import decode, encode, packing
from ckptds.codec.values import pack_value, unpack_value
from ckptds.errors import CorruptBlobError, NotSerializableError
from tests.codec.samples import ARRAYS, EVERYTHING, RECORDS, Point, assert_same, noise, objects
from tests.helpers import restored, state_at


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(packing, "INLINE_SIZE", 3)
    monkeypatch.setattr(packing, "CHUNK_SIZE", 7)


@pytest.mark.parametrize("value", EVERYTHING, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_with_the_same_type_and_bits(value):
    blob = encode(value)
    assert_same(decode(blob), value)
    assert encode(decode(blob)) == blob
    assert msgpack.unpackb(blob)["ckptds"] == "value"


def test_a_rare_leaf_does_not_change_how_the_others_are_packed():
    for value in EVERYTHING:
        assert pack_value([value, 2**64]) == b"\x92" + pack_value(value) + pack_value(2**64)


def test_arrays_split_into_chunks_come_back_and_open_in_stock_msgpack(tiny_chunks):
    blob = encode(EVERYTHING)
    assert_same(decode(blob), EVERYTHING)
    chunks = msgpack.unpackb(blob)["body"][1:-1]
    assert len(chunks) > 100
    assert max(len(chunk.data) for chunk in chunks) == 7


def test_packed_values_can_be_spliced_into_a_larger_one(tiny_chunks):
    parts = [np.arange(5), (1, 2), {"a": np.ones(3), "b": np.arange(2)}]
    assert_same(unpack_value(b"\x93" + b"".join(map(pack_value, parts))), parts)


def test_json_like_values_are_plain_msgpack():
    value = {"a": [1, -2.5, None, True, "é", b"\0", {"b": 2**64 - 1}]}
    assert pack_value(value) == msgpack.packb(value)


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**70), 2**70),
    st.text(st.characters()),
    st.binary(),
    st.dates(),
    st.datetimes(),
    st.timedeltas(),
)
KEYS = st.recursive(LEAVES, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3), max_leaves=4)
DTYPES = npst.nested_dtypes(max_leaves=4) | npst.unicode_string_dtypes() | npst.array_dtypes(allow_subarrays=True)
VALUES = st.recursive(
    KEYS
    | st.floats()
    | st.complex_numbers()
    | npst.arrays(DTYPES, npst.array_shapes(min_dims=0, min_side=0, max_side=2)),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner) | st.sets(KEYS),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(VALUES)
def test_random_values_come_back(value):
    assert_same(decode(encode(value)), value)


@pytest.mark.parametrize("chunked", [False, True])
def test_decoded_arrays_are_writable_aligned_and_apart_from_the_blob(chunked, request):
    if chunked:
        request.getfixturevalue("tiny_chunks")
    blob = bytearray(encode(ARRAYS))
    found = decode(blob)
    blob[:] = bytes(len(blob))
    blob.clear()  # BufferError if anything still looks into it
    assert_same(found, ARRAYS)
    assert all(array.flags.writeable and array.flags.aligned and array.flags.c_contiguous for array in found)


def test_a_large_array_is_copied_once_each_way():
    value = {"w": np.ones(2**21), "v": np.ones((2, 2**20))}
    size = 2**25
    tracemalloc.start()
    try:
        blob = encode(value)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * size
        found = decode(blob)
        assert tracemalloc.get_traced_memory()[1] < 2.1 * size
    finally:
        tracemalloc.stop()
    assert_same(found, value)


@pytest.mark.parametrize("dtype", [*RECORDS, np.dtype("g"), np.dtype("G")], ids=str)
def test_padding_leaves_no_trace(dtype):
    def fill(target, source):
        for name in source.dtype.names or ():
            fill(target[name], source[name])
        if source.dtype.names is None:
            if source.dtype.type in (np.longdouble, np.clongdouble):
                np.multiply(source, 1, out=target)  # Arithmetic leaves the target's padding as it was.
            else:
                target[...] = source

    source = np.ones(3, dtype)
    dirty, clean = noise(dtype, (3,)), np.zeros(3, dtype)
    fill(dirty, source)
    fill(clean, source)
    assert encode(dirty) == encode(clean)


def test_a_memory_map_comes_back_as_an_array(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6).reshape(2, 3))
    assert_same(decode(encode(np.load(tmp_path / "a.npy", mmap_mode="r"))), np.arange(6).reshape(2, 3))


def test_sets_pack_alike_under_every_hash_seed():
    code = (
        "from ckptds.codec.values import pack_value\n"
        "print(pack_value({*'abcdefgh', b'x', None, ('k', frozenset('uvwxyz'))}).hex())"
    )
    value = {*"abcdefgh", b"x", None, ("k", frozenset("uvwxyz"))}
    for seed in "12":
        found = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed})
        assert found.decode().strip() == pack_value(value).hex()


def test_named_tuples_of_one_shape_share_a_class():
    assert type(decode(encode(Point(1, 2)))) is type(decode(encode(Point(3, 4))))


def test_decimals_ignore_the_threads_context():
    value = decimal.Decimal("1.23456789E+30")
    expected = encode(value)
    with decimal.localcontext(prec=2, capitals=0):
        assert encode(value) == expected
        assert decode(expected).as_tuple() == value.as_tuple()


def test_a_parquet_row_comes_back():
    pa = pytest.importorskip("pyarrow")
    table = pa.table(
        {
            "at": pa.array([0], pa.timestamp("us", "America/New_York")),
            "utc": pa.array([0], pa.timestamp("s", "UTC")),
            "price": pa.array([decimal.Decimal("1.50")]),
            "pairs": pa.array([[("a", dt.date(2020, 1, 1))]], pa.map_(pa.string(), pa.date32())),
        }
    )
    assert_same(decode(encode(table.to_pylist())), table.to_pylist())


class Colour(enum.IntEnum):
    RED = 1


class Zone(dt.tzinfo):
    pass


class Annotated(Point):
    def __init__(self, *fields):
        self.note = "more"


def subclass(base, *arguments):
    return type("Mine", (base,), {})(*arguments)


@pytest.mark.parametrize(
    ("leaf", "reason"),
    [
        (object(), "object is not a plain value"),
        (len, "not a plain value"),
        (memoryview(b"a"), "memoryview is not a plain value"),
        (msgpack.Timestamp(1), "not a plain value"),
        (Colour.RED, "Colour would come back as int"),
        (collections.defaultdict(list), "defaultdict would come back as dict"),
        *(
            (subclass(base), f"Mine would come back as {base.__name__}")
            for base in (str, bytes, float, list, tuple, set)
        ),
        (subclass(np.float64, 1), "Mine would come back as numpy.float64"),
        (subclass(np.str_, "a"), "Mine would come back as numpy.str_"),
        (subclass(dt.date, 2000, 1, 1), "Mine would come back as datetime.date"),
        (np.zeros(2, "i4,i4").view(np.recarray), "recarray would come back as numpy.ndarray"),
        (np.ma.array([1, 2], mask=[0, 1]), "would lose its mask"),
        (np.ma.masked, "would lose its mask"),
        (Annotated(1, 2), "holds more than its fields"),
        (dt.time(1, tzinfo=Zone()), "time zone"),
        (np.zeros(1, np.dtype("f4", metadata={"unit": "m"})), "metadata"),
        (np.zeros(1, ("i4", [("a", "i2"), ("b", "i2")])), "lays fields over"),
        (np.array([0x110000], "u4").view("U1"), "not in Unicode"),
        (np.zeros(1, {"names": ["o"], "formats": ["O"], "itemsize": 4096}), "repack_fields"),
        (np.zeros(2**30, "V0"), "items of no width"),
        (set(itertools.product([-1, -2], repeat=11)), "have the same hash"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_what_would_not_come_back_is_refused_with_its_path(leaf, reason):
    with pytest.raises(NotSerializableError, match=re.escape("value['a'][1].y: ") + f".*{reason}"):
        encode({"z": 0, "a": [0, Point(1, leaf)]})


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (len, "value:"),
        ({1: 2, (3, 4): [len]}, "value[(3, 4)][0]:"),
        ({(1, len): 2}, "value{key (1, <built-in function len>)}[1]:"),
        ({len}, "value{a member}:"),
        (objects(1, 2, len, 3).reshape(2, 2), "value[1, 0]:"),
        (np.array([(1, 2), (3, len)], "i4,O"), "value['f1'][1]:"),
        (["\ud800", 2**99, collections.OrderedDict(a=len)], "value[2]['a']:"),
    ],
)
def test_the_path_leads_through_every_kind_of_container(value, path):
    with pytest.raises(NotSerializableError, match=re.escape(path)):
        encode(value)


def test_a_cycle_is_named():
    value = {"a": [1]}
    value["a"].append(value)
    with pytest.raises(NotSerializableError, match=re.escape("value['a'][1]: it contains itself")):
        encode(value)


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {"k": v}, lambda v: {0: v}, objects])
def test_nesting_is_limited_alike_in_both_directions(wrap):
    value = 1
    for _ in range(200):
        value = wrap(value)
    packed = pack_value(value)
    assert pack_value(unpack_value(packed)) == packed
    with pytest.raises(NotSerializableError, match="nested more than 200 deep"):
        pack_value(wrap(value))
    with pytest.raises(CorruptBlobError, match="nested more than 200 deep"):
        unpack_value(b"\x91" + packed)


def test_too_many_types_of_named_tuple_are_refused():
    values = [collections.namedtuple(f"T{number}", "a")(1) for number in range(257)]
    assert decode(encode(values[:256])) == values[:256]
    with pytest.raises(NotSerializableError, match="256 types"):
        encode(values)
    with pytest.raises(CorruptBlobError, match="256 types"):
        unpack_value(b"\xdc\x01\x01" + b"".join(map(pack_value, values)))


def colliding(count):
    """Integers with one hash."""
    return [number * (2**61 - 1) for number in range(count)]


@pytest.mark.parametrize(
    "keys",
    [
        [frozenset([*colliding(50), number]) for number in colliding(100)[50:]],
        [(frozenset([*colliding(50), number]),) for number in colliding(100)[50:]],
        [decimal.Decimal(0), (2**61 - 1) << 10_000],
    ],
)
def test_keys_that_share_a_hash_and_are_slow_to_compare_are_limited_in_both_directions(keys):
    with pytest.raises(NotSerializableError, match="more than 1024 parts"):
        encode(set(keys))
    with pytest.raises(CorruptBlobError, match="more than 1024 parts"):
        unpack_value(b"\xdc" + (len(keys) + 1).to_bytes(2) + b"\xc7\x00\x04" + b"".join(map(pack_value, keys)))


def test_keys_that_share_a_hash_by_chance_are_taken():
    value = {frozenset({-1, "a"}): 1, frozenset({-2, "a"}): 2, frozenset(range(5000)): 3}
    assert decode(encode(value)) == value


def test_a_bucketed_element_may_hold_a_path():
    def make():
        rows = Dataset.range(9).map(lambda x: {"path": Path(f"{x}.wav"), "length": x % 3})
        return rows.bucket_by_sequence_length(lambda row: row["length"], [1, 2], [2, 2, 2]).map(repr)

    assert list(restored(make(), state_at(make(), 1))) == list(make())[1:]

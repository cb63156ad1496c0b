import os

import ml_dtypes
import msgpack
import numpy as np
import pytest

from ckptds.codec import decode, encode
from ckptds.codec.tensors import parse_tensor, serialize_tensor
from ckptds.errors import CorruptBlobError, NotSerializableError
from tests.codec.forging import forge
from tests.codec.samples import ARRAYS, assert_same, noise, objects

COMMON = [
    *(noise("f2", (10,)), noise("f4", (1, 10)), noise("f8", (5, 5)), noise("i8", (2, 3, 4)), noise("i4", (4, 2))),
    *(noise("i2", (8,)), noise("i1", (2,)), noise("u2", (1, 3)), noise("u1", (2, 1, 1)), noise("c8", ())),
    *(noise("c16", (3,)), np.array([True]), np.array(list("abcdefghij")), noise("f4", (300, 700))),
]


@pytest.mark.parametrize("array", COMMON + ARRAYS, ids=lambda array: str(array.dtype)[:20])
def test_a_tensor_comes_back_bit_for_bit_by_either_door(array):
    for _ in range(2):  # The second time, heads are cached.
        blob = serialize_tensor(array)
        for found in (parse_tensor(blob), parse_tensor(blob, array.dtype), parse_tensor(encode(array)), decode(blob)):
            assert_same(found, array)
            assert found.flags.writeable
            assert found.flags.aligned
    assert repr(msgpack.unpackb(blob)["body"]) == repr(msgpack.unpackb(encode(array))["body"])


def test_tensors_whose_blobs_have_one_length_are_not_confused():
    arrays = [noise("f4", (2, 3)), noise("f4", (3, 2)), noise("i4", (2, 3)), noise(">i4", (2, 3))]
    assert len({len(serialize_tensor(array)) for array in arrays}) == 1
    for array in arrays * 2:
        assert_same(parse_tensor(serialize_tensor(array)), array)


def test_a_tensor_does_not_alias_its_blob():
    for _ in range(2):
        blob = bytearray(serialize_tensor(np.arange(5)))
        found = parse_tensor(blob)
        blob[:] = bytes(len(blob))
        assert found.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("side", [4, 300])
def test_equal_tensors_give_equal_bytes_whatever_their_layout(side):
    array = np.arange(side * side).reshape(side, side)
    layouts = [np.asfortranarray(array), np.repeat(array, 2, 1)[:, ::2], array[::-1].copy()[::-1], array.astype("q")]
    assert {serialize_tensor(layout) for layout in layouts} == {serialize_tensor(array)}


@pytest.mark.parametrize(
    ("array", "right", "wrong"),
    [
        (np.zeros(1, "f4"), [np.float32, "float32", np.dtype("f4")], [float, np.int32, str, bytes, ">f4", object]),
        (np.zeros(1, ">f4"), [np.float32, ">f4"], ["<f4"]),
        (np.zeros(1, "M8[s]"), [np.datetime64, "M8[s]"], ["M8[ms]", np.int64]),
        (np.zeros(1, ml_dtypes.bfloat16), [ml_dtypes.bfloat16], [np.float16, "V2"]),
        (np.array(["abc"]), [str, np.str_, "U3"], [bytes, "U4", object]),
        (np.array([b"abc"]), [bytes, np.bytes_], [str]),
        (objects("a", "bc"), [str, object], [bytes]),
        (objects(b"a"), [bytes], [str]),
        (objects("a", 1), [object], [str]),
    ],
)
def test_out_type_is_checked_and_never_converts(array, right, wrong):
    blob = serialize_tensor(array)
    for out_type in right:
        assert_same(parse_tensor(blob, out_type), array)
    for out_type in wrong:
        with pytest.raises(TypeError, match="the tensor has dtype"):
            parse_tensor(blob, out_type)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([[1, 2]], np.array([[1, 2]])),
        (np.float32(2), np.array(2, "f4")),
        (["a", "bc"], np.array(["a", "bc"])),
        ([b"a\0", b"b"], objects(b"a\0", b"b")),
        ([1, "a"], objects(1, "a")),
    ],
)
def test_lists_and_scalars_become_arrays_without_loss(given, expected):
    assert_same(parse_tensor(serialize_tensor(given)), expected)


def test_what_is_not_a_plain_array_is_refused():
    serialize_tensor(np.zeros(1, "f4"))  # A cached head must not let the next two through.
    for array in (np.ma.zeros(1, "f4"), np.zeros(1, np.dtype("f4", metadata={"a": 1}))):
        with pytest.raises(NotSerializableError):
            serialize_tensor(array)
    with pytest.raises(TypeError, match=r"not dict. Use ckptds\.codec\.encode"):
        serialize_tensor({"a": np.zeros(1)})
    with pytest.raises(CorruptBlobError, match=r"type list. Open it with ckptds\.codec\.decode"):
        parse_tensor(encode([1, 2]))


def test_numbers_of_an_unknown_ml_type_say_what_to_install():
    body = msgpack.packb([msgpack.ExtType(11, b""), "|ml_dtypes.float3", [1], b"\0"])
    with pytest.raises(CorruptBlobError, match="pip install --upgrade ml_dtypes"):
        parse_tensor(forge("tensor", body))


@pytest.mark.skipif("CKPTDS_BIG_TESTS" not in os.environ, reason="needs 13 GiB of memory; set CKPTDS_BIG_TESTS=1")
def test_an_array_over_4_gib_comes_back_and_opens_in_stock_msgpack():
    array = np.arange(2**29 + 1000, dtype=np.uint64)
    blob = serialize_tensor(array)
    assert sum(len(chunk.data) for chunk in msgpack.unpackb(blob)["body"][1:-1]) == array.nbytes > 2**32
    assert np.array_equal(parse_tensor(blob), array)

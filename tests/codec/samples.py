"""Values of every kind that the codec takes, and a strict comparison that owes nothing to the codec."""

import collections
import datetime as dt
import pathlib
import struct
import typing
import zoneinfo
from decimal import Decimal

import ml_dtypes
import numpy as np

Point = collections.namedtuple("Point", "x y")


class Pair(typing.NamedTuple):
    left: object
    right: object = None


def nan(bits):
    return struct.unpack(">d", bits.to_bytes(8, "big"))[0]


def objects(*items):
    return np.fromiter(items, object, len(items))


def noise(dtype, shape=(2, 3)):
    """An array of random bits: NaN payloads, denormals and dirty padding included."""
    dtype = np.dtype(dtype)
    data = np.random.default_rng(0).bytes(dtype.itemsize * int(np.prod(shape)))
    return np.ndarray(shape, dtype, bytearray(data))


def state_dict():
    value = collections.OrderedDict([("w", np.ones(2)), ("b", np.zeros(1)), (3, None)])
    value.move_to_end("w")
    value._metadata = collections.OrderedDict([("", {"version": 1})])
    return value


PLAIN = [
    *(None, True, False, 0, 1, -1, 2**63 - 1, 2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 2**100, -(2**1000)),
    *(0.0, -0.0, 1.0, 5e-324, float("inf"), nan(0x7FF8000000000123), nan(0xFFF0000000000001)),
    *(complex(-0.0, nan(0x7FF8000000000007)), "", "é\0😀", "\ud800", "\ud83d\ude00", b"", b"\xff\0", bytearray(b"a")),
    *([], (), {}, set(), frozenset(), [()], ([],), (-1, -1), [True, 1, 1.0], {"b": 1, "a": [2, (3,)]}),
    *({"\udc80": 1, "a": 2**70}, {(1, "a"): 1, None: 2, b"k": 3, 2.5: 4, frozenset({1}): 5, np.int8(7): 6}),
    *({"a", 1, (2, frozenset({b"x", 2**80})), "\ud800"}, state_dict(), collections.OrderedDict(a=1)),
    *(pathlib.Path("a/b\udcff.txt"), pathlib.PurePosixPath("/"), {pathlib.PureWindowsPath("C:/a")}, pathlib.Path()),
    *(Point(1, [Point(2, 3)]), Pair("a"), {Point(1, 2): 3}, collections.namedtuple("Row", "a def", rename=True)(1, 2)),
    *(dt.date(1, 1, 1), dt.time(1, 2, 3, 4, fold=1), dt.timedelta.min, dt.timedelta(1, 2, 3), dt.datetime.max),
    dt.datetime(2020, 1, 2, tzinfo=dt.UTC),
    dt.time(1, tzinfo=dt.timezone(dt.timedelta(hours=-3, microseconds=1), "Elsewhere")),
    *(Decimal("1.10"), Decimal("-0"), Decimal("1E+400"), Decimal("-sNaN12"), Decimal("1" * 60)),
    np.random.default_rng(1).bit_generator.state,
    np.random.MT19937(1).state,
    *(np.dtype("f4"), np.dtype(("i2", (2,))), np.dtype("i1,f8", align=True)),
]
if "Europe/Oslo" in zoneinfo.available_timezones():
    PLAIN.append(dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")))

ML_TYPES = [kind for kind in vars(ml_dtypes).values() if isinstance(kind, type) and issubclass(kind, np.generic)]
RECORDS = [
    np.dtype("i1,>f8"),
    np.dtype("i1,f8,i2", align=True),
    np.dtype({"names": ["b", "a"], "formats": ["u2", "u1"], "offsets": [5, 1], "itemsize": 11}),
    np.dtype({"names": ["all", "low"], "formats": ["u4", "u2"], "offsets": [0, 0]}),
    np.dtype([(("A title", "a"), "f4"), ("b", "S3")]),
    np.dtype([("in", np.dtype("i1,i4", align=True), (2, 2)), ("t", "M8[ms]"), ("g", "g"), ("none", "f4", (0,))]),
    np.dtype([("x", np.dtype(("i2", (2,))), (3,)), ("h", ml_dtypes.bfloat16)]),
    np.dtype((np.record, [("a", "i4")])),
]
NUMBERS = [*"bBhHiIlLqQefdgFDG", ">i4", ">f8", ">c8", "M8[ns]", ">m8[25s]", "M8[Y]", "m8", "S4", "V5"]

ARRAYS = [
    *(noise(dtype) for dtype in NUMBERS + RECORDS + ML_TYPES),
    *(np.array(1.5), np.zeros((0, 3)), np.zeros((2, 0), "i1,f4"), np.array([True, False]), np.zeros((1,) * 20)),
    *(noise("f4", (4, 6))[::-2, 1::2], noise("i2", (2, 3, 4)).T, np.broadcast_to(np.arange(3), (2, 3))),
    *(noise(RECORDS[1], (4, 3)).T[::2], noise("u1", (17,))[1:].view("f8"), noise(np.dtype("g").newbyteorder())),
    *(np.array(["a", "", "é😀\ud800"]), np.array(["ab"], ">U5"), np.array([b"a\0b", b""]), np.array(["NaT"], "M8")),
    *(np.ndarray((3,), "S0"), np.ndarray((2,), "U0"), np.zeros(3, "V0"), np.zeros((2, 2), [])),
    *(objects("a", b"b\0", None, (1, 2), [3], np.arange(2), {"k": 2**70}), objects([1, 2], [3, 4])),
    *(objects(1, 2, 3, 4).reshape(2, 2).T, objects([1]).reshape(()), np.empty((0, 2), object)),
    np.array([(1, [2], "x"), (3, None, "yz")], "i1,O,U2"),
    np.array([((1, ("a", (2,))), 5.0)], np.dtype([("in", [("n", "i2"), ("o", "O", (2,))]), ("f", "f8")], align=True)),
    np.zeros(0, "O,i4"),
]
if hasattr(np.dtypes, "StringDType"):
    ARRAYS += [
        np.array([["a\0", "é" * 40], ["", "b"]], "T").T,
        np.array(["a", None], np.dtypes.StringDType(na_object=None)),
        np.array(["nan", np.nan], np.dtypes.StringDType(na_object=np.nan, coerce=False)),
        np.array(["a", "?"], np.dtypes.StringDType(na_object="?")),
    ]

SCALARS = [
    *(noise(dtype)[0, 1] for dtype in NUMBERS + RECORDS + ML_TYPES),
    *(np.True_, np.float64(-0.0), np.str_("a\0"), np.str_(""), np.str_("\ud800"), np.bytes_(b"a\0"), np.bytes_(b"")),
    *(np.void(b""), np.datetime64("NaT", "s"), np.timedelta64("NaT", "D"), np.array([(1, [2])], "i1,O")[0]),
]

EVERYTHING = PLAIN + ARRAYS + SCALARS


def assert_same(found, expected):
    if hasattr(expected, "_fields"):
        assert (type(found).__name__, found._fields) == (type(expected).__name__, expected._fields)
        assert_same(tuple(found), tuple(expected))
        return
    assert type(found) is type(expected)
    if isinstance(expected, np.str_ | np.bytes_):
        assert len(found) == len(expected)
        assert found == expected
    elif isinstance(expected, np.ndarray | np.generic):
        _assert_same_array(np.asarray(found), np.asarray(expected))
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
        if type(expected) is not dict:
            assert_same(vars(found), vars(expected))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, set | frozenset):
        assert found == expected
        for member in expected:
            assert_same(next(other for other in found if other == member), member)
    elif isinstance(expected, float | complex):
        assert struct.pack("dd", found.real, found.imag) == struct.pack("dd", expected.real, expected.imag)
    else:
        assert repr(found) == repr(expected)


def _assert_same_array(found, expected):
    assert (found.dtype, repr(found.dtype), found.shape) == (expected.dtype, repr(expected.dtype), expected.shape)
    if expected.dtype.names is not None:
        for name in expected.dtype.names:
            _assert_same_array(found[name], expected[name])
    elif expected.dtype.hasobject:
        assert_same(list(found.flat), list(expected.flat))
    elif expected.dtype.type in (np.longdouble, np.clongdouble) and np.finfo("g").nmant == 63:
        size = np.dtype("g").itemsize
        value = slice(10) if expected.dtype.isnative else slice(-10, None)
        left, right = (np.frombuffer(array.tobytes(), "u1").reshape(-1, size)[:, value] for array in (found, expected))
        assert left.tobytes() == right.tobytes()
    else:
        assert found.tobytes() == expected.tobytes()

import collections
import re
import tracemalloc

import numpy as np
import pytest

from ckptds.codec import streaming
from ckptds.codec.streaming import LazyBytes, Stream
from ckptds.codec.values import pack_value, unpack_value
from ckptds.errors import NotSerializableError
from tests.codec.samples import EVERYTHING, Point, assert_same


def joined(stream):
    return b"".join(piece if isinstance(piece, bytes) else piece.view() for piece in stream)


def test_the_bytes_are_those_of_packing_at_once():
    long = [bytes(70_000), bytearray(70_000), [*range(9000), 2**99, "a"], tuple(range(5000)), {1: [b"a"]}, (), []]
    for value in [*EVERYTHING, *long, EVERYTHING + long]:
        stream = Stream(value)
        assert joined(stream) == joined(stream) == pack_value(value)


@pytest.mark.parametrize("shape", [(70_000,), (3, 30_000), (300, 250), (2, 3, 1, 20_000)])
def test_an_array_is_written_in_slabs_whatever_its_layout(shape, monkeypatch):
    monkeypatch.setattr(streaming, "SLAB_SIZE", 50_000)
    array = np.arange(np.prod(shape), dtype=">i4").reshape(shape)
    value = [array, array.T, array[..., ::-1], np.array(b"a" * 70_000)]
    assert_same(unpack_value(joined(Stream(value))), value)
    lazy = LazyBytes(array.T.shape, 4, lambda index: array.T[index])
    assert unpack_value(joined(Stream(lazy))).tobytes() == array.T.tobytes()
    assert max(len(piece.view()) for piece in Stream(value[:3]) if not isinstance(piece, bytes)) <= 50_000


def test_other_types_are_converted_or_refused_with_their_path_before_any_piece():
    def convert(value):
        return list(value) if type(value) is collections.deque else NotImplemented

    assert unpack_value(joined(Stream({"a": Point(1, collections.deque([2]))}, convert))) == {"a": (1, [2])}
    with pytest.raises(NotSerializableError, match=re.escape("run['a'][1].y: builtin_function")):
        Stream({"a": [0, Point(1, len)]}, convert, "run")
    cycle = []
    cycle.append(cycle)
    with pytest.raises(NotSerializableError, match="contains itself"):
        Stream(cycle)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(2**25),
        lambda: {"a": bytearray(2**25)},
        lambda: [bytes(2**12)] * 2**13,
        lambda: {str(number): np.zeros(2**9) for number in range(2**13)},
        lambda: [0.5] * 2**20,
    ],
)
def test_no_memory_in_proportion_is_needed(make):
    value = make()
    tracemalloc.start()
    try:
        size = sum(len(piece if isinstance(piece, bytes) else piece.view()) for piece in Stream(value))
        assert tracemalloc.get_traced_memory()[1] < 2**21 < size / 4
    finally:
        tracemalloc.stop()

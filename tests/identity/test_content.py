import numpy as np
import pytest

from ckptds.identity.content import MAX_BYTES, content_digest


def test_values_that_differ_have_different_digests():
    values = [1, 1.0, True, "1", b"1", None, [1], (1,), {1}, {1: 1}, [[1], 2], [[1, 2]], 2**80, [2**80], ["\ud800"]]
    values += [np.ones(2), np.ones((2, 1)), np.ones(2, int), np.array(["a"], object), np.array(["b"], object)]
    assert len(set(map(content_digest, values))) == len(values)


def test_every_byte_counts_up_to_the_limit():
    array = np.zeros(MAX_BYTES, np.uint8)
    before = content_digest(array)
    array[5_000_001] = 1
    assert content_digest(array) != before


@pytest.mark.parametrize("where", [slice(1), slice(-1, None), slice(9_000_000, 9_200_000)])
def test_a_sample_sees_both_ends_and_any_long_stretch(where):
    array = np.zeros(2 * MAX_BYTES, np.uint8)
    before = content_digest(array)
    array[where] = 1
    assert content_digest(array) != before


def test_layout_and_padding_do_not_count():
    large = np.arange(3_000_000).reshape(1000, -1)
    assert content_digest(large) == content_digest(np.asfortranarray(large))
    padded = [np.frombuffer(bytes([1, filler, 2, 0]), np.dtype("u1,u2", align=True)) for filler in (0, 9)]
    assert content_digest(padded[0]) == content_digest(padded[1])


def test_a_cyclic_container_has_a_digest():
    first, second = [1], [2]
    first += [first, first]
    second += [second, second]
    assert content_digest(first, 100) != content_digest(second, 100)

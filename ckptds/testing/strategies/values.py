"""Strategies for plain values: restore points, tensors and nested elements."""

from collections import namedtuple
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.typing import DTypeLike, NDArray

from ckptds.common import checks

Pair = namedtuple("Pair", ["first", "second"])


def restore_points(num_outputs: int, *, max_size: int = 8) -> st.SearchStrategy[list[int]]:
    """Sorted lists of positions, for `verify_run_with_breaks`. Edges and repeats are frequent.

    Args:
        num_outputs: The greatest position.
        max_size: The most positions in a list.

    >>> from hypothesis import find
    >>> find(restore_points(10), lambda points: len(points) == 2)
    [0, 0]
    """
    last = checks.natural("restore_points: num_outputs", num_outputs)
    point = st.integers(0, last) | st.sampled_from([0, min(1, last), max(last - 1, 0), last])
    return st.lists(point, min_size=1, max_size=checks.positive("restore_points: max_size", max_size)).map(sorted)


def tensors(
    dtype: DTypeLike | st.SearchStrategy[Any] | None = None,
    shape: int | tuple[int, ...] | st.SearchStrategy[Any] | None = None,
) -> st.SearchStrategy[NDArray[Any]]:
    """Arrays in any memory layout.

    Args:
        dtype: A dtype, or a strategy for one. By default it is any, in either byte order.
        shape: A shape, or a strategy for one. By default an array may be 0-d or empty.

    >>> from hypothesis import find
    >>> find(tensors("int8", 2), lambda array: True)
    array([0, 0], dtype=int8)
    """
    if dtype is None:
        text = npst.byte_string_dtypes(max_len=4) | npst.unicode_string_dtypes(max_len=4)
        dtype = npst.scalar_dtypes() | text | npst.array_dtypes(max_size=3)
    if shape is None:
        shape = npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
    arrays = npst.arrays(dtype if isinstance(dtype, st.SearchStrategy) else np.dtype(dtype), shape)
    return st.builds(_laid_out, arrays, st.sampled_from(["contiguous", "fortran", "strided", "reversed"]))


def _laid_out(array: NDArray[Any], layout: str) -> NDArray[Any]:
    if layout == "contiguous" or not array.ndim:
        return array
    if layout == "fortran":
        return np.asfortranarray(array)
    return np.repeat(array, 2, axis=-1)[..., ::2] if layout == "strided" else array[::-1].copy()[::-1]


def elements(leaves: st.SearchStrategy[Any] | None = None, *, max_leaves: int = 8) -> st.SearchStrategy[Any]:
    """Tuples, named tuples and dicts, nested around leaves.

    Args:
        leaves: A strategy for the leaves. By default they are tensors, scalars, text, lists and None.
        max_leaves: The most leaves in an element.

    >>> from hypothesis import find, strategies as st
    >>> find(elements(st.just(1)), lambda element: True)
    1
    """
    if leaves is None:
        plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.binary(max_size=8)
        leaves = plain | tensors() | npst.scalar_dtypes().flatmap(npst.from_dtype) | st.lists(plain, max_size=3)

    def around(inner: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        dicts = st.dictionaries(st.text(max_size=4), inner, max_size=3)
        return st.lists(inner, max_size=3).map(tuple) | st.builds(Pair, inner, inner) | dicts

    return st.recursive(leaves, around, max_leaves=max_leaves)

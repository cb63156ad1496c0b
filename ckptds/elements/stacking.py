"""Leaves as arrays: converting, stacking and cutting them."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptds.common.extras import require_extra
from ckptds.elements.nest import (
    children_of,
    copied,
    is_structure,
    is_torch_tensor,
    leaf_name,
    leaves_of,
    like,
    map_columns,
    map_leaves,
)

Array = NDArray[Any]

_TEXT_KINDS = "SUT"
_NUMBERS = frozenset({bool, int, float, complex})


def as_array(leaf: Any) -> Array:
    """A leaf as an array, not always a new one. Text and unknown objects become arrays of objects."""
    kind = type(leaf)
    if kind is not np.ndarray and is_torch_tensor(leaf):
        return _from_torch(leaf.detach())
    if kind.__name__ == "MaskedArray":  # By name, since importing numpy.ma is slow.
        raise TypeError("a masked array would lose its mask; give its data and its mask as two leaves")
    if kind is np.ndarray or isinstance(leaf, np.generic) or hasattr(kind, "__array__") or _has_interface(kind):
        array = np.asarray(leaf)
        return array.astype(object) if array.dtype.kind in _TEXT_KINDS else array
    if isinstance(leaf, list | tuple | range):
        return stack_leaves((), leaf) if len(leaf) else np.empty(0)
    return stack_leaves((), [leaf]).reshape(()) if kind in _NUMBERS else _objects([leaf]).reshape(())


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype is not torch.bfloat16:
        return np.asarray(tensor)
    bfloat16 = require_extra("ml_dtypes", "torch", "a bfloat16 tensor as an array").bfloat16
    array: Array = np.asarray(tensor.view(torch.int16)).view(bfloat16)
    return array


def _has_interface(kind: type) -> bool:
    return hasattr(kind, "__array_interface__")


def _objects(items: Sequence[Any]) -> Array:
    return np.fromiter(items, dtype=object, count=len(items))


def _integers(items: Sequence[int]) -> Array:
    """Left to itself, numpy turns some mixes of large integers into floats."""
    try:
        return np.array(items, dtype=np.int64)
    except OverflowError:
        return np.array(items, dtype=np.uint64) if min(items) >= 0 and max(items) < 2**64 else _objects(items)


def common_dtype(path: tuple[Any, ...], arrays: Sequence[Array]) -> np.dtype[Any]:
    """The dtype that holds all of `arrays`. Empty ones have no say, since an empty list looks like floats."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return np.result_type(*dtypes)
    dtypes = {array.dtype for array in arrays if array.size} or dtypes
    try:
        dtype = np.result_type(*dtypes)
        if dtype.kind == "f" and all(other.kind in "biu" for other in dtypes):
            raise TypeError("no integer type holds them all")
    except TypeError:
        raise ValueError(f"{leaf_name(path)} mixes the dtypes {' and '.join(sorted(map(str, dtypes)))}") from None
    return dtype


def stack_leaves(path: tuple[Any, ...], leaves: Sequence[Any]) -> Array:
    """A new, writable array with one row for each leaf."""
    kinds = set(map(type, leaves))
    if kinds == {int}:
        return _integers(leaves)
    if kinds <= _NUMBERS or (len(kinds) == 1 and isinstance(leaves[0], np.number | np.bool_)):
        return np.array(leaves)
    if kinds <= {str, bytes, type(None)}:
        return _objects(leaves)
    arrays = leaves if kinds == {np.ndarray} else [as_array(leaf) for leaf in leaves]
    shape = arrays[0].shape
    for array in arrays:
        if array.shape != shape:
            raise ValueError(f"{leaf_name(path)} has shape {shape} in one element and {array.shape} in another")
    if any(array.dtype.kind in _TEXT_KINDS for array in arrays):
        arrays = [as_array(array) for array in arrays]
    dtype = common_dtype(path, arrays)
    if not dtype.hasobject:
        return np.array(arrays, dtype=dtype)
    stacked = np.empty((len(arrays), *shape), dtype)
    for row, array in enumerate(arrays):  # `np.array` would keep 0-d arrays as objects.
        stacked[row, ...] = array
    return stacked


def stack(elements: Sequence[Any]) -> Any:
    return map_columns(stack_leaves, elements)


def join_leaves(path: tuple[Any, ...], leaves: Sequence[Any]) -> Array:
    """A new array with the rows of all the leaves."""
    arrays = [as_array(leaf) for leaf in leaves]
    for array in arrays:
        if not array.ndim or array.shape[1:] != arrays[0].shape[1:]:
            raise ValueError(
                f"cannot join the rows of {leaf_name(path)}, of shapes {arrays[0].shape} and {array.shape}"
            )
    return np.concatenate(arrays, dtype=common_dtype(path, arrays), casting="unsafe")


def is_numeric(leaf: Any) -> bool:
    """Whether taking rows of this leaf at once gives exactly what stacking them one by one would."""
    return type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" and leaf.dtype.isnative


def row_count(batch: Any) -> int:
    """The size of the first axis, which all leaves must share."""
    sizes: dict[int, tuple[Any, ...]] = {}
    for path, leaf in leaves_of(batch):
        if not isinstance(leaf, list) and not getattr(leaf, "ndim", 0):
            raise ValueError(f"{leaf_name(path)} is a scalar {type(leaf).__name__}, so it has no rows")
        sizes.setdefault(len(leaf), path)
    if len(sizes) != 1:
        found = " and ".join(f"{leaf_name(path)} has {size}" for size, path in sizes.items()) or "there is no leaf"
        raise ValueError(f"every leaf must have the same number of rows, but {found}")
    return min(sizes)


def rows_of(batch: Any, indices: Sequence[int]) -> Iterator[Any]:
    """Copies of some rows of a batch, one element each."""
    if is_structure(batch):
        if not batch:
            return (like(batch, ()) for _ in indices)
        rows = zip(*[rows_of(child, indices) for child in children_of(batch)], strict=True)
        return rows if type(batch) is tuple else (like(batch, row) for row in rows)
    if is_numeric(batch):
        return map(batch.__getitem__, indices) if batch.ndim == 1 else (batch[index].copy() for index in indices)
    return (copied(batch[index]) for index in indices)


def cut(batch: Any, rows: slice) -> Any:
    """A copy of some rows of a batch, as a batch."""
    return map_leaves(lambda leaf: copied(leaf[rows], objects=False), batch)


def fill_value(value: Any, dtype: np.dtype[Any], name: str) -> Array:
    """`value` as a scalar of `dtype`, refused if that would change it."""
    if dtype.hasobject:
        return _objects([value]).reshape(())
    try:
        with np.errstate(invalid="raise", over="raise"):
            scalar = np.asarray(value).astype(dtype)
        if (
            not scalar.ndim
            and not isinstance(value, str | bytes)
            and (dtype.kind not in "biu" or scalar.item() == value)
        ):
            return scalar
    except (TypeError, ValueError, ArithmeticError):
        pass
    raise ValueError(f"{name}={value!r} is not a scalar that {dtype} can hold")

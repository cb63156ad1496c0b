"""Stacking leaves of different shapes."""

import operator
import reprlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ckptds.common import checks
from ckptds.elements.nest import children_of, is_structure, leaf_name, leaves_of, like, map_columns
from ckptds.elements.stacking import Array, as_array, common_dtype, fill_value


def shapes_check(name: str, value: Any) -> Any:
    """A shape, or a structure of them. A size that is None or -1 is open."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        return [shapes_check(name, size) for size in value]
    if is_structure(value):
        return like(value, [shapes_check(name, child) for child in children_of(value)])
    return None if value is None or checks.integer(-1)(f"a size in {name}", value) == -1 else operator.index(value)


def values_check(name: str, value: Any) -> Any:
    """A scalar, or a structure of them."""
    for _, leaf in leaves_of(checks.plain(name, value)):
        if isinstance(leaf, list) or getattr(leaf, "ndim", None):
            raise TypeError(f"{name} must be a scalar, or a tuple or dict of scalars, but got {reprlib.repr(value)}")
    return value


def refuse_mapping(path: tuple[Any, ...], leaf: Array) -> None:
    """Tokenizers return mappings that are no dicts. As leaves they would go unpadded, without a word."""
    if leaf.dtype.hasobject and not leaf.ndim and isinstance(found := leaf.item(), Mapping):
        raise ValueError(f"{leaf_name(path)} is a {type(found).__name__}, which is no dict. Wrap it in dict(...)")


def setting_at(settings: Any, path: tuple[Any, ...], name: str) -> Any:
    """The part of `settings` for the leaf at `path`. A setting without structure applies to every leaf below it."""
    for key in path:
        if not is_structure(settings):
            break
        try:
            settings = settings[key]
        except (LookupError, TypeError):
            raise ValueError(f"{name} has nothing for {leaf_name(path)}") from None
    return settings


class Padding(NamedTuple):
    shapes: Any = None
    values: Any = None
    open_size: int | None = None
    """What to pad to where `shapes` is open, if not to the longest."""
    side: str = "right"
    multiple_of: int = 1


def padded(op: str, elements: Sequence[Any], padding: Padding) -> Any:
    try:
        return map_columns(partial(_pad_leaves, padding), elements)
    except ValueError as error:
        raise ValueError(f"{op}: {error}") from None


def _dtype(path: tuple[Any, ...], leaves: Sequence[Any], arrays: list[Array], value: Any) -> np.dtype[Any]:
    """An empty list has no dtype, so a batch of nothing else must be told one."""
    if any(array.size for array in arrays):
        return common_dtype(path, arrays)
    if typed := [array for leaf, array in zip(leaves, arrays, strict=True) if not isinstance(leaf, list | range)]:
        return common_dtype(path, typed)
    if isinstance(value, np.generic | str | bytes):
        return as_array(value).dtype
    raise ValueError(
        f"{leaf_name(path)} is an empty list in every element of this batch, so its dtype is unknown. Make it an array "
        "in a map before this stage, as with np.asarray(labels, np.int64). In mid-run, restore with adapt=True."
    )


def _pad_leaves(padding: Padding, path: tuple[Any, ...], leaves: Sequence[Any]) -> Array:
    shapes, values, open_size, side, multiple_of = padding
    arrays = [as_array(leaf) for leaf in leaves]
    refuse_mapping(path, arrays[0])
    rank = arrays[0].ndim
    shape = setting_at(shapes, path, "padded_shapes")
    shape = [None] * rank if shape is None else [shape] if isinstance(shape, int) else shape
    for array in arrays:
        if array.ndim != rank:
            raise ValueError(
                f"{leaf_name(path)} has shape {arrays[0].shape} in one element and {array.shape} in another"
            )
    if len(shape) != rank or not all(size is None or isinstance(size, int) for size in shape):
        raise ValueError(f"{leaf_name(path)} has shape {arrays[0].shape}, which does not fit the padded shape {shape}")
    longest = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    wanted = [open_size if size is None else size for size in shape]
    if any(size is not None and size < most for size, most in zip(wanted, longest, strict=True)):
        raise ValueError(
            f"{leaf_name(path)} reaches shape {tuple(longest)}, which is larger than the padded shape {wanted}"
        )
    value = setting_at(values, path, "padding_values")
    dtype = _dtype(path, leaves, arrays, value)
    if value is None and dtype.hasobject:
        first = next((array.flat[0] for array in arrays if array.size), "")
        value = first[:0] if isinstance(first, str | bytes) else None
    sizes = [most if size is None else size for size, most in zip(wanted, longest, strict=True)]
    if rank and wanted[0] is None:
        sizes[0] += -sizes[0] % multiple_of
    batch = np.zeros([len(arrays), *sizes], dtype)
    if value is not None or dtype.hasobject:
        batch[...] = fill_value(value, dtype, "padding_values")
    for row, array in enumerate(arrays):
        corner: list[Any] = list(map(slice, array.shape))
        if rank and side == "left":
            corner[0] = slice(sizes[0] - len(array), None)
        batch[row, *corner, ...] = array
    return batch

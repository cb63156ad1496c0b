"""The shape and dtype of each leaf of an element."""

from typing import Any

import numpy as np

from ckptds.elements.nest import map_leaves
from ckptds.elements.stacking import as_array


class TensorSpec:
    """One leaf of `Dataset.element_spec`.

    Attributes:
        shape: The leaf's shape, as a tuple.
        dtype: Its numpy dtype. Text and other objects have the dtype `object`, as they do in a batch.

    >>> spec = Dataset.range(8).batch(2).element_spec
    >>> isinstance(spec, ckptds.TensorSpec), spec.shape, spec.dtype
    (True, (2,), dtype('int64'))
    """

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape = shape
        self.dtype = dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype})"


def _leaf_spec(leaf: Any) -> TensorSpec:
    try:
        array = as_array(leaf)
    except ValueError:  # A ragged list.
        return TensorSpec((len(leaf),), np.dtype(object))
    return TensorSpec(array.shape, array.dtype)


def spec_of(element: Any) -> Any:
    return map_leaves(_leaf_spec, element)

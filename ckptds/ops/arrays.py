"""Sources over arrays in memory, or mapped into it."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ckptds.core.content import content_digest
from ckptds.core.context import Context
from ckptds.core.indexing import Indexed
from ckptds.core.nest import children_of, copied, is_structure, leaf_name, leaves_of, like, map_leaves
from ckptds.core.stacking import as_array, is_numeric, row_count, rows_of
from ckptds.core.stage import Indices, Role, arg


def _leaf(leaf: Any) -> Any:
    """Lists become arrays, as in tf.data. An array is kept as it is, and a memory map is not read."""
    if type(leaf) in (np.ndarray, np.memmap, np.recarray):
        return np.asarray(leaf)
    try:
        return as_array(leaf) if isinstance(leaf, list | range) or getattr(leaf, "ndim", None) else leaf
    except ValueError as error:
        raise ValueError(f"a list does not make one array ({error}). Use from_sequence for ragged data") from None


def _tensors(name: str, tensors: Any) -> Any:
    return map_leaves(_leaf, tensors)


def _outline(tensors: Any) -> str:
    """Each leaf's dtype and shape, such as `x: float32[8, 3], y: int64[8]`."""
    shown = []
    for path, leaf in leaves_of(tensors):
        text = f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, np.ndarray) else type(leaf).__name__
        shown.append(f"{leaf_name(path).removeprefix('element')}: {text}" if path else text)
    return ", ".join(sorted(shown)[:8]) + (", ..." if len(shown) > 8 else "")


class _Arrays(Indexed):
    tensors: Any = arg(_tensors, Role.DATA)

    def identify(self) -> dict[str, Any]:
        return {"arrays": _outline(self.tensors), "content": content_digest(self.tensors)}

    def summary(self) -> list[str]:
        return [_outline(self.tensors)]


class FromTensors(_Arrays):
    op = "from_tensors"

    def measure(self) -> int:
        return 1

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        return (copied(self.tensors) for _ in range(len(indices)))


class FromTensorSlices(_Arrays):
    op = "from_tensor_slices"

    def validate(self) -> None:
        _ = self.cardinality

    def measure(self) -> int:
        return row_count(self.tensors)

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        return rows_of(self.tensors, indices.tolist())

    @cached_property
    def gathers(self) -> bool:
        return all(is_numeric(leaf) for _, leaf in leaves_of(self.tensors))

    def gather(self, ctx: Context, indices: Indices) -> Any:
        return self._gatherer(indices)

    @cached_property
    def _gatherer(self) -> Callable[[Indices], Any]:
        return _gatherer(self.tensors)


def _gatherer(tensors: Any) -> Callable[[Indices], Any]:
    """A function from indices to a batch, with all decisions about structure and layout made beforehand."""
    if is_structure(tensors):
        parts = [_gatherer(child) for child in children_of(tensors)]
        if type(tensors) is dict:
            named = list(zip(tensors, parts, strict=True))
            return lambda indices: {key: part(indices) for key, part in named}
        return lambda indices: like(tensors, [part(indices) for part in parts])
    if tensors.flags.c_contiguous and tensors.flags.aligned:  # `take` would first copy the whole of any other array.
        return lambda indices: tensors.take(indices, 0)
    return lambda indices: np.ascontiguousarray(tensors[indices])

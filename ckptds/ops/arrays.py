"""Sources over arrays in memory, or mapped into it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ckptds.common.lazy import lazy
from ckptds.elements.nest import children_of, copied, is_structure, leaf_name, leaves_of, like, map_leaves
from ckptds.elements.stacking import as_array, is_numeric, row_count, rows_of
from ckptds.identity.data import identify_content
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.data import Arguments, Data
from ckptds.kernel.indexing import Indexed
from ckptds.kernel.stage import Indices, Role, arg
from ckptds.ops.stored_arrays import StoredArray, stored_array

_BLOCK_BYTES = 2**22
_BLOCK_ROWS = 256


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


def _sliceable(name: str, tensors: Any) -> Any:
    def leaf_of(leaf: Any) -> Any:
        stored = leaf if isinstance(leaf, StoredArray) else stored_array(leaf)
        return _leaf(leaf) if stored is None else stored

    return map_leaves(leaf_of, tensors)


def _outline(tensors: Any) -> str:
    """Each leaf's dtype and shape, such as `x: float32[8, 3], y: int64[8]`."""
    shown = []
    for path, leaf in leaves_of(tensors):
        text = f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, np.ndarray | StoredArray) else type(leaf).__name__
        shown.append(f"{leaf_name(path).removeprefix('element')}: {text}" if path else text)
    return ", ".join(sorted(shown)[:8]) + (", ..." if len(shown) > 8 else "")


class _Tensors(Data):
    def identify(self, stage: "_Arrays") -> Arguments:
        return {"arrays": _outline(stage.tensors)} | identify_content(stage.tensors)

    def summary(self, stage: "_Arrays") -> list[str]:
        return [_outline(stage.tensors)]

    def takes_io(self, stage: "_Arrays") -> bool:
        return isinstance(stage, FromTensorSlices) and bool(stage._stored)


class _Arrays(Indexed):
    data = _Tensors()
    tensors: Any = arg(_tensors, Role.DATA)


class FromTensors(_Arrays):
    op = "from_tensors"

    def count_elements(self) -> int:
        return 1

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        return Chunk(len(indices), lambda: (copied(self.tensors) for _ in range(len(indices))))


class FromTensorSlices(_Arrays):
    op = "from_tensor_slices"
    tensors: Any = arg(_sliceable, Role.DATA)

    def validate(self) -> None:
        _ = self.facts.cardinality

    def count_elements(self) -> int:
        return row_count(self.tensors)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        gather = self._gather
        return Chunk(len(indices), partial(self._rows, indices), gather and partial(gather, indices))

    def portable(self) -> dict[str, Any]:
        return {"tensors": map_leaves(lambda x: x.read(slice(None)) if isinstance(x, StoredArray) else x, self.tensors)}

    @lazy
    def _stored(self) -> list[StoredArray]:
        return [leaf for _, leaf in leaves_of(self.tensors) if isinstance(leaf, StoredArray)]

    def _rows(self, indices: Indices) -> Iterator[Any]:
        return self._stored_rows(indices) if self._stored else rows_of(self.tensors, indices.tolist())

    def _stored_rows(self, indices: Indices) -> Iterator[Any]:
        """A block at a time, since one request costs as much as many rows."""
        size = min(max(_BLOCK_BYTES * self.facts.cardinality // sum(x.nbytes for x in self._stored), 1), _BLOCK_ROWS)
        for start in range(0, len(indices), size):
            block = indices[start : start + size]
            yield from rows_of(map_leaves(partial(_take, block), self.tensors), range(len(block)))

    @lazy
    def _gather(self) -> Callable[[Indices], Any] | None:
        samples = [np.empty(0, x.dtype) if isinstance(x, StoredArray) else x for _, x in leaves_of(self.tensors)]
        return _gatherer(self.tensors) if all(map(is_numeric, samples)) else None


def _take(indices: Indices, leaf: Any) -> Any:
    return leaf.take(indices) if isinstance(leaf, StoredArray) else leaf[indices]


def _gatherer(tensors: Any) -> Callable[[Indices], Any]:
    """A function from indices to a batch, with all decisions about structure and layout made beforehand."""
    if is_structure(tensors):
        parts = [_gatherer(child) for child in children_of(tensors)]
        if type(tensors) is dict:
            named = list(zip(tensors, parts, strict=True))
            return lambda indices: {key: part(indices) for key, part in named}
        if type(tensors) is tuple:
            return lambda indices: tuple([part(indices) for part in parts])
        return lambda indices: like(tensors, [part(indices) for part in parts])
    if isinstance(tensors, StoredArray):
        return tensors.take
    if tensors.flags.c_contiguous and tensors.flags.aligned:  # `take` would first copy the whole of any other array.
        return lambda indices: tensors.take(indices, 0)
    return lambda indices: np.ascontiguousarray(tensors[indices])

"""HDF5 and zarr arrays, read by rows. Neither library is imported until one of its arrays has to be opened again."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np

from ckptds.common.extras import is_a
from ckptds.elements.stacking import Array, as_array
from ckptds.identity.content import LazyArray
from ckptds.kernel.stage import Indices

_SMALL_BYTES = 2**20
"""An array up to this size is simply read whole."""
_BLOCK_BYTES = 2**16


def stored_array(leaf: Any) -> StoredArray | None:
    if is_a(leaf, "h5py", "Dataset"):
        on_disk = leaf.name and leaf.file.driver not in ("core", "fileobj") and os.path.isfile(leaf.file.filename)
        source = _Hdf5(os.path.abspath(leaf.file.filename), leaf.name, leaf) if on_disk else None
    else:
        source = leaf if is_a(leaf, "zarr", "Array") else None
    return (
        StoredArray(source, leaf.shape[0]) if source is not None and leaf.ndim and leaf.nbytes > _SMALL_BYTES else None
    )


class _Hdf5:
    """A dataset that outlives the `with` block that opened its file, and reaches workers by its name."""

    def __init__(self, path: str, name: str, dataset: Any = None) -> None:
        self.path, self.name, self.dataset = path, name, dataset

    def __getitem__(self, rows: Any) -> Any:
        if not self.dataset:  # It is false once its file is closed.
            import h5py

            try:
                self.dataset = h5py.File(self.path, "r")[self.name]
            except OSError:  # The parent process may have the file open for writing.
                self.dataset = h5py.File(self.path, "r", locking=False)[self.name]
        return self.dataset[rows]

    def __reduce__(self) -> tuple[Any, ...]:
        if self.dataset:
            self.dataset.file.flush()
        return _Hdf5, (self.path, self.name)


class StoredArray(LazyArray):
    """What it reads is what the same rows of the whole array, made with `as_array`, would be."""

    def __init__(self, source: Any, length: int, fields: tuple[str, ...] = ()) -> None:
        self._source, self._fields = source, fields
        first = self.read(slice(0, 1))
        self.dtype, self.shape, self.ndim = first.dtype, (length, *first.shape[1:]), first.ndim
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, field: str) -> StoredArray:
        return StoredArray(self._source, len(self), (*self._fields, field))

    @property
    def flat(self) -> _Flat:
        return _Flat(self)

    def read(self, rows: slice | Indices) -> Array:
        array = as_array(self._source[rows])
        for field in self._fields:
            array = array[field]
        return array

    def take(self, indices: Indices) -> Array:
        """In one request. HDF5 wants its rows in ascending order, and each only once."""
        rows, places = np.unique(indices, return_inverse=True)
        if not len(rows):
            return np.empty((0, *self.shape[1:]), self.dtype)
        first, stop = int(rows[0]), int(rows[-1]) + 1
        return self.read(slice(first, stop) if stop - first == len(rows) else rows).take(places, 0)


class _Flat:
    """The items in C order, for a digest, which asks for them from first to last."""

    def __init__(self, array: StoredArray) -> None:
        self._array = array
        self._start, self._items = 0, np.empty(0, array.dtype)

    def __len__(self) -> int:
        return self._array.size

    def __getitem__(self, key: int | slice) -> Any:
        start, stop = key.indices(len(self))[:2] if isinstance(key, slice) else (key, key + 1)
        if not self._start <= start <= stop <= self._start + len(self._items):
            width = len(self) // len(self._array)
            ahead = max(stop, start + _BLOCK_BYTES // self._array.dtype.itemsize)
            self._items = self._array.read(slice(start // width, -(-ahead // width))).reshape(-1)
            self._start = start // width * width
        items = self._items[start - self._start : stop - self._start]
        return items if isinstance(key, slice) else items[0]

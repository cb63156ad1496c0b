"""How arrays and tensors are pickled for a worker or its parent: as one bare buffer, or as a place in a mapped file."""

from __future__ import annotations

import mmap
import os
import pickle
import sys
import weakref
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ckptds.common.tensors import numpy_view
from ckptds.parallel.segments import SMALLEST

_WORTH_MAPPING = 1 << 18


def reduce_array(array: np.ndarray[Any, Any]) -> Any:
    """Where numpy's own pickle would copy twice, swap the byte order or forget that an array is read-only."""
    writable = array.flags.writeable
    if array.dtype.hasobject:
        return NotImplemented if writable else (_flagged, (array.copy(), False))
    if (array.flags.forc and array.dtype.kind not in "mMV") or not array.itemsize:
        return NotImplemented
    axes = _outermost_first(array.strides)
    turned = array.transpose(axes)
    data = np.ascontiguousarray(turned).reshape(-1).view(np.uint8)
    return _array, (pickle.PickleBuffer(data), array.dtype, turned.shape, axes, writable)  # type: ignore[arg-type]


def _outermost_first(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _undone(axes: list[int]) -> list[int]:
    return [*map(axes.index, range(len(axes)))]


def _array(data: Any, dtype: np.dtype[Any], shape: tuple[int, ...], axes: list[int], writable: bool) -> Any:
    return _flagged(np.ndarray(shape, dtype, data).transpose(_undone(axes)), writable)


def _flagged(array: np.ndarray[Any, Any], writable: bool) -> Any:
    array.flags.writeable = writable
    return array


def is_tensor(kind: type) -> bool:
    return kind.__name__ == "Tensor" and kind is getattr(sys.modules.get("torch"), "Tensor", None)


def reduce_tensor(tensor: Any) -> Any:
    """Torch's own pickle copies several times, and sends the whole of a storage for one row of it."""
    torch = sys.modules["torch"]
    dense = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not dense or tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or vars(tensor):
        return NotImplemented
    if not tensor.numel():
        return partial(torch.empty, tuple(tensor.shape), dtype=tensor.dtype, device="cpu"), ()
    axes = list(range(tensor.ndim)) if tensor.is_contiguous() else _outermost_first(tensor.stride())
    turned = tensor.permute(axes).contiguous()
    data = numpy_view(turned.as_strided([turned.numel()], [1]).view(torch.uint8))
    return _tensor, (pickle.PickleBuffer(data), tensor.dtype, tuple(turned.shape), axes)


def _tensor(data: Any, dtype: Any, shape: tuple[int, ...], axes: list[int]) -> Any:
    import torch

    # A memoryview keeps the memory's owner from being closed or resized for as long as the tensor lives.
    tensor = torch.frombuffer(memoryview(data), dtype=dtype).view(shape).permute(_undone(axes))
    return tensor.clone() if len(data) < SMALLEST else tensor.detach()


class _File(NamedTuple):
    path: str
    inode: int


_origins: weakref.WeakKeyDictionary[mmap.mmap, tuple[_File, int] | None] = weakref.WeakKeyDictionary()
_maps: weakref.WeakValueDictionary[tuple[_File, int, bool], mmap.mmap] = weakref.WeakValueDictionary()


def reduce_mapped(array: np.ndarray[Any, Any]) -> Any:
    """For a view of a mapped file that a worker on this machine can map too. None for any other array."""
    base: Any = array.base if array.nbytes >= _WORTH_MAPPING else None
    while isinstance(base, np.ndarray | memoryview):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    if not isinstance(base, mmap.mmap):
        return None
    if base not in _origins:
        _origins[base] = _origin(array.ctypes.data)
    if origin := _origins[base]:
        file, start = origin
        with suppress(OSError):
            if os.stat(file.path).st_ino == file.inode:
                layout = array.shape, array.dtype, array.ctypes.data - start, array.strides
                return _mapped, (file, array.flags.writeable, type(array), layout)
    return None


def _origin(address: int) -> tuple[_File, int] | None:
    """The file that is mapped at `address`, and the address that its first byte would have.

    Only the kernel knows: since it was mapped, the name that numpy remembers may have been given to another file.
    """
    with suppress(OSError, ValueError), open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in lines:
            low, high = (int(each, 16) for each in line[: line.index(" ")].split("-"))
            if low <= address < high:
                _, mode, offset, _, _, path = line.rstrip("\n").split(maxsplit=5)
                if mode.endswith("s") and not path.endswith(" (deleted)") and os.path.isfile(path):
                    return _File(path, os.stat(path).st_ino), low - int(offset, 16)
                break
    return None


def _mapped(file: _File, writable: bool, kind: type, layout: tuple[Any, ...]) -> Any:
    with open(file.path, "r+b" if writable else "rb") as opened:
        status = os.fstat(opened.fileno())
        if status.st_ino != file.inode:
            raise OSError(f"{file.path} has been replaced since it was mapped")
        key = file, status.st_size, writable
        if (memory := _maps.get(key)) is None:
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            memory = _maps[key] = mmap.mmap(opened.fileno(), 0, access=access)
    shape, dtype, offset, strides = layout
    return np.ndarray(shape, dtype, memory, offset, strides).view(kind)

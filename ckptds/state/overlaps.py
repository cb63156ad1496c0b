"""Arrays that a restore fills in place may share memory, as `best = model.state_dict()` does with its model.

If the saved run had given one of them memory of its own since, their saved values disagree, and only one can be filled.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from ckptds.elements.tensors import frozen_tensor


class _Region(NamedTuple):
    """Where an array's items lie, in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def bounds(self) -> tuple[int, int]:
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
        return self.address + low, self.address + high + self.itemsize

    def view(self, memory: Any, start: int) -> Any:
        """Its bytes in `memory`, which stands for the addresses from `start` on."""
        return np.ndarray((*self.shape, self.itemsize), np.uint8, memory, self.address - start, (*self.strides, 1))


class Claims:
    def __init__(self) -> None:
        self._by_buffer: defaultdict[Any, list[tuple[tuple[int, int], _Region, Any]]] = defaultdict(list)

    def add(self, array: Any, value: Any) -> bool:
        """Note that `array` is to get `value`, of its shape and dtype. False if that would undo an earlier claim."""
        if (found := _locate(array)) is None:
            return True
        buffer, region = found
        if any(stride == 0 and length > 1 for length, stride in zip(region.shape, region.strides, strict=True)):
            return False  # Its items share memory with each other.
        low, high = region.bounds()
        for (start, stop), other, other_value in self._by_buffer[buffer]:
            if start < high and low < stop and not _agree(other, other_value, region, value):
                return False
        self._by_buffer[buffer].append(((low, high), region, value))
        return True


def _locate(array: Any) -> tuple[Any, _Region] | None:
    if 0 in array.shape:
        return None
    if isinstance(array, np.ndarray):
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        region = _Region(array.ctypes.data, array.shape, array.strides, array.itemsize)
        return None if array.dtype.hasobject or array.dtype.kind == "T" else (("cpu", owner.ctypes.data), region)
    if str(array.layout) != "torch.strided" or array.is_meta:
        return None
    size = array.element_size()
    region = _Region(array.data_ptr(), tuple(array.shape), tuple(size * step for step in array.stride()), size)
    return (str(array.device), array.untyped_storage().data_ptr()), region


def _agree(first: _Region, first_value: Any, second: _Region, second_value: Any) -> bool:
    """Try both writes on scratch memory."""
    bounds = *first.bounds(), *second.bounds()
    memory = np.empty(max(bounds) - min(bounds), np.uint8)
    one, other = first.view(memory, min(bounds)), second.view(memory, min(bounds))
    one[...] = wanted = _bytes_of(first_value).reshape(one.shape)
    other[...] = _bytes_of(second_value).reshape(other.shape)
    return bool(np.array_equal(one, wanted))


def _bytes_of(value: Any) -> Any:
    return np.frombuffer(value.tobytes(), np.uint8) if isinstance(value, np.ndarray) else frozen_tensor(value).data

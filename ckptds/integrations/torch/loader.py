"""A loader that yields PyTorch tensors, and gathers states through `torch.distributed`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import warnings
from collections import UserDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ckptds.common import checks
from ckptds.common.generics import T
from ckptds.dataset import Dataset
from ckptds.elements.nest import map_leaves
from ckptds.errors import CheckpointError
from ckptds.integrations.torch.ranks import compare_listings
from ckptds.loader import Loader, Pass
from ckptds.restoring.runner import Place

_PLACEHOLDERS = frozenset({"int1", "int2", "int4", "uint1", "uint2", "uint4"})
"""torch names these dtypes, but has no operations on them."""


class TorchLoader(Loader[T]):
    """A `ckptds.Loader` whose batches hold tensors. It is a `Stateful` for `torch.distributed.checkpoint`.

    Arrays and numpy scalars become tensors of the same dtype, except that uint16 and uint32 become int64, since torch
    can neither index nor add with them. Arrays of text or objects become lists. What torch has no dtype for stays as
    it is. Dataclasses and `UserDict`s, such as a tokenizer's output, keep their class.

    Type checkers cannot follow these conversions, so batches are `Any` unless you annotate `TorchLoader[YourBatch]`.

    Args:
        ds: The batches of one epoch.
        pin_memory: Put the tensors in page-locked memory, from which the copy to `device` does not block.
        device: Where the tensors go.
        process_group: The ranks over which a `partitioned` pipeline is distributed, if not all. Each of them must
            call `state_dict()`.
        steps_per_epoch, adapt, verify, profile: As for `Loader`.

    >>> list(TorchLoader(Dataset.range(4).batch(2)))
    [tensor([0, 1]), tensor([2, 3])]
    """

    def __init__(
        self,
        ds: Dataset,
        *,
        pin_memory: bool = False,
        device: torch.device | str | int | None = None,
        process_group: torch.distributed.ProcessGroup | None = None,
        steps_per_epoch: int | None = None,
        adapt: bool = False,
        verify: bool = True,
        profile: bool = False,
    ) -> None:
        gather = functools.partial(_all_gather, process_group)
        super().__init__(
            ds, steps_per_epoch=steps_per_epoch, gather=gather, adapt=adapt, verify=verify, profile=profile
        )
        self._device = None if device is None else torch.device(device)
        self._pin_memory = checks.flag("TorchLoader: pin_memory", pin_memory)
        if self._pin_memory and not torch.accelerator.is_available():
            warnings.warn("TorchLoader: pin_memory=True has no effect, since there is no accelerator.", stacklevel=2)
            self._pin_memory = False
        self._has_compared_listings = compare_listings(self._stage)

    def _begin_pass(self, on_batch: Callable[[Place], None] | None = None) -> Pass:
        self._has_compared_listings = self._has_compared_listings or compare_listings(self._stage)
        return super()._begin_pass(on_batch)

    def _convert(self, batch: Any) -> Any:
        return map_leaves(self._leaf, batch)

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUT":
            return self._convert(leaf.tolist())
        if type(leaf) is list:
            return [self._convert(item) for item in leaf]
        if isinstance(leaf, UserDict):
            leaf = copy.copy(leaf)
            leaf.data = self._convert(leaf.data)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)  # Not `replace`, which would run `__post_init__` a second time.
            for field in dataclasses.fields(leaf):
                if hasattr(leaf, field.name):
                    object.__setattr__(leaf, field.name, self._convert(getattr(leaf, field.name)))
        elif isinstance(leaf, np.ndarray | np.generic):
            leaf = _as_tensor(leaf)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if self._pin_memory and leaf.is_cpu:
            leaf = leaf.pin_memory()
        return leaf if self._device is None else leaf.to(self._device, non_blocking=self._pin_memory and leaf.is_cpu)


def _as_tensor(leaf: Any) -> Any:
    """A tensor that shares the array's memory where it can, or the leaf itself if torch has no such dtype."""
    name = leaf.dtype.name
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype) or name in _PLACEHOLDERS:
        return leaf
    native = np.dtype(np.int64) if name in ("uint16", "uint32") else leaf.dtype.newbyteorder("=")
    array = np.require(np.asarray(leaf), native, ["C_CONTIGUOUS", "ALIGNED", "WRITEABLE"])
    if min(array.strides, default=0) < 0:  # To numpy, a reversed axis of one element is still contiguous.
        array = array.copy()
    if leaf.dtype.type.__module__.startswith("ml_dtypes"):  # torch has the same bits, but cannot take them from numpy.
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array.view(array.dtype.str))  # torch knows only one of the two 64-bit C types.


def _all_gather(group: torch.distributed.ProcessGroup | None, blob: bytes) -> list[bytes]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        raise CheckpointError(
            "cannot save: this rank knows only its own parts of partitioned, and there is no process group to gather "
            "the others' from. Call torch.distributed.init_process_group first."
        )
    blobs = [b""] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(blobs, blob, group=group)
    return blobs

"""Noticing, in the first run, that a sampler carries something from epoch to epoch that no state can hold."""

import sys
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ckptds.errors import CheckpointWarning
from ckptds.identity.content import SCALARS, content_digest
from ckptds.integrations.torch.dataloader.attributes import DATA, frozen, is_data
from ckptds.integrations.torch.dataloader.generators import is_generator
from ckptds.integrations.torch.dataloader.memory import Memory
from ckptds.integrations.torch.dataloader.reachable import is_the_users, reachable

_ITEMS = 64
"""How many of a container's first items are compared."""
_DOUBT = "so a restore may not continue the same stream"


class Unsaved:
    def __init__(self, sampler: Any, memory: Memory) -> None:
        self._sampler, self._memory = sampler, memory
        self._has_drawn = False

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Around the drawing of an epoch's order. Only the first time does it look beyond the sampler's attributes."""
        iterators = self._memory.iterators()
        is_torchs = type(self._sampler).__module__.startswith("torch.")
        found = () if self._has_drawn or is_torchs else reachable(self._sampler, stops_at=self._is_a_librarys)
        marked = [(path, value, mark) for path, value in found if (mark := _mark(value))]
        yield
        self._has_drawn = True
        if kept := [name for name, value in self._memory.iterators().items() if iterators.get(name) is value]:
            _warn(
                f"keeps the iterator {kept[0]} from epoch to epoch, and its position cannot be saved, {_DOUBT}. Keep a "
                "list and an index in its place."
            )
        changed = [(path, value) for path, value, mark in marked if _has_changed(value, mark)]
        held = self._memory.held() if changed else ()
        for path, value in changed:
            if id(value) not in held:
                _warn(
                    f"changes the {type(value).__name__} at sampler{path[1:]} as it draws. A state cannot hold that, "
                    f"{_DOUBT}. Shuffle a copy, or keep such things as numbers, arrays or containers of those in "
                    "the sampler's own attributes."
                )
                return

    def _is_a_librarys(self, value: Any) -> bool:
        """Models, progress bars and transforms change inside, whoever calls them."""
        kind = type(value)
        if value is self._sampler or issubclass(kind, (*DATA, SimpleNamespace, torch.utils.data.Dataset)):
            return False
        module = value.__module__ if kind is FunctionType else kind.__module__
        return issubclass(kind, torch.nn.Module) or not is_the_users(sys.modules.get(module))


def _mark(value: Any) -> tuple[int, Any] | None:
    """The length of something that can be shuffled, taken from or drawn from, and a trace of its content."""
    if is_generator(value):
        return 0, content_digest(frozen(value))
    if type(value) in (np.ndarray, torch.Tensor) and is_data(value) and value.ndim == 1:
        return 0, repr(value[:_ITEMS].tolist())
    if issubclass(type(value), list | deque | dict) and value:
        return len(value), _first_items(value, _ITEMS)
    return None


def _has_changed(value: Any, mark: tuple[int, Any]) -> bool:
    """A container that has only grown is a log or a cache."""
    length, content = mark
    if length:
        return len(value) < length or _first_items(value, len(content)) != content
    return _mark(value) != mark


def _first_items(items: Any, count: int) -> list[Any]:
    return [
        repr(item) if type(item) in SCALARS else id(item)
        for item in islice(items.values() if isinstance(items, dict) else items, count)
    ]


def _warn(text: str) -> None:
    warnings.warn(f"DataLoader: the sampler {text}", CheckpointWarning, stacklevel=1)

"""Sources over the user's own sequences and generators."""

import sys
from collections.abc import Callable, Generator, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from ckptds.core import checks
from ckptds.core.content import content_digest
from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Run
from ckptds.core.indexing import Indexed
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.nest import copied, map_leaves
from ckptds.core.stacking import stack
from ckptds.core.stage import Indices, Role, Stage, arg
from ckptds.errors import MismatchError

_TRANSPARENT = (list, tuple, range, str, bytes, np.ndarray)
_FETCH = 32


def _sequence(name: str, value: Any) -> Any:
    if not hasattr(type(value), "__len__") or not hasattr(type(value), "__getitem__"):
        raise TypeError(
            f"{name} must have len() and [i], but got a {type(value).__name__}; for a stream use from_generator"
        )
    if isinstance(value, dict) and value and 0 not in value:
        raise TypeError(f"{name} is a dict, which has no item 0; for the rows of its columns use from_tensor_slices")
    return value


class FromSequence(Indexed):
    op = "from_sequence"
    obj: Any = arg(_sequence, Role.DATA)
    identity: Any = arg(checks.plain)

    def measure(self) -> int:
        return len(self.obj)

    def identify(self) -> dict[str, Any]:
        looks_inside = self.identity is None and isinstance(self.obj, _TRANSPARENT)
        return {"length": self.cardinality} | ({"content": content_digest(self.obj)} if looks_inside else {})

    def summary(self) -> list[str]:
        return [f"{type(self.obj).__name__} of {self.cardinality}"]

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        objects = isinstance(self.obj, _TRANSPARENT)
        listed = indices.tolist()
        for element in self._in_blocks(listed) if self.gathers else (self.obj[index] for index in listed):
            yield copied(element, objects=objects)

    @cached_property
    def gathers(self) -> bool:
        """PyTorch and Hugging Face datasets may fetch many items in one call."""
        return callable(getattr(self.obj, "__getitems__", None))

    def gather(self, ctx: Context, indices: Indices) -> Any:
        batch = stack(self._many(indices.tolist()))
        return map_leaves(lambda leaf: copied(leaf) if leaf.dtype.hasobject else leaf, batch)

    def _many(self, indices: list[int]) -> list[Any]:
        items = self.obj.__getitems__(indices)
        if not isinstance(items, list) or len(items) != len(indices):
            raise TypeError(
                f"from_sequence: __getitems__ must return a list of {len(indices)} items, one for each index"
            )
        return items

    def _in_blocks(self, indices: list[int]) -> Iterator[Any]:
        for start in range(0, len(indices), _FETCH):
            block = indices[start : start + _FETCH]
            try:
                items: Any = self._many(block)
            except Exception:
                if len(block) == 1:
                    raise
                items = (self._many([index])[0] for index in block)  # So that the error comes at its own element.
            yield from items


def own_elements(elements: list[Any]) -> Stage:
    """A dataset of elements that an operator has collected. Their content is no part of its identity."""
    return FromSequence(elements, "window")


def _arguments(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must be a tuple, but got a {type(value).__name__}")
    return tuple(value)


class FromGenerator(Stage):
    op = "from_generator"
    layout = {"index": Kind.COUNT}
    generator: Callable[..., Any] = arg(checks.function, Role.FUNCTION)
    args: tuple[Any, ...] = arg(checks.optional(_arguments, ()), Role.DATA)
    identity: Any = arg(checks.plain)

    def identify(self) -> dict[str, Any]:
        return {"content": content_digest(self.args)} if self.args and self.identity is None else {}

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _GeneratorCursor(self, ctx, state)


class _GeneratorCursor(Cursor[FromGenerator]):
    source: Iterator[Any] = iter(())

    def start(self, state: Snapshot) -> None:
        self.index = 0
        self.source = iter(self.stage.generator(*self.stage.args))
        if state and self.skip(state) < state:
            raise MismatchError(
                f"cannot restore: from_generator ended after {self.index} elements, but the checkpoint had read "
                f"{state}. The function must make the same elements each time it is called."
            )

    def run(self) -> Run:
        for element in self.source:
            self.index += 1
            yield copied(element, objects=False)  # Generators often refill one buffer.

    def snapshot(self) -> Snapshot:
        return self.index

    def skip(self, count: int) -> int:
        passed = sum(1 for _ in islice(self.source, min(count, sys.maxsize)))
        self.index += passed
        return passed

    def release(self) -> None:
        if isinstance(self.source, Generator):
            self.source.close()

"""`cache` in memory."""

import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ckptds.core.context import Context
from ckptds.core.cursor import END, Cursor, Run, UnaryCursor
from ckptds.core.indexing import MAX_INDEX
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.nest import copied
from ckptds.core.stage import Indices, Unary
from ckptds.errors import MismatchError


def first_epoch(ctx: Context) -> Context:
    """The context of a cache's input, which is the same whoever fills the cache, and whenever."""
    return ctx._replace(epoch=(0,), place=(), switches={}, path=())


class _Memory:
    """What has been cached so far. Every cursor over the stage shares it, on any thread, and may add to it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.elements: list[Any] = []
        self.frontier: tuple[int, Snapshot] = (0, None)
        """Where in the input to go on filling."""
        self.whole = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memory, ()


class Cache(Unary):
    op = "cache"
    layout = {"index": Kind.COUNT}

    @cached_property
    def memory(self) -> _Memory:
        return _Memory()

    def measure(self) -> int:
        return self.input.cardinality

    @property
    def reshuffles(self) -> bool:
        return False

    @property
    def varies(self) -> bool:
        return False

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _MemoryCursor(self, ctx, state)

    @property
    def indexable(self) -> bool:
        return self.input.indexable and self.cardinality >= 0

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        if not self.memory.whole:
            cursor = self.open(ctx, None)
            try:
                cursor.advance(MAX_INDEX)
            finally:
                cursor.close()
        for index in indices.tolist():
            yield copied(self.memory.elements[index])


class _MemoryCursor(UnaryCursor[Cache]):
    read = -1
    """Where this cursor's own input stands; -1 until it needs one."""

    def start(self, state: Snapshot) -> None:
        self.memory = self.stage.memory
        self.index = 0
        if state and self.skip(state) < state:
            raise MismatchError(
                f"cannot restore: cache has {self.index} elements, but the checkpoint had read {state}."
            )

    def _fill(self, length: int) -> int:
        """Cache up to `length` elements, and say how many there are."""
        memory = self.memory
        while len(memory.elements) < length and not memory.whole:
            if self.read < memory.frontier[0]:
                self.input.close()
                self.read, state = memory.frontier
                self.input = self.stage.input.open(first_epoch(self.ctx), state)
            if (element := next(self.input.elements, END)) is END:
                memory.whole = True
                break
            self.read += 1
            element, frontier = copied(element), (self.read, self.input.snapshot())
            with memory.lock:
                if len(memory.elements) < self.read:
                    memory.elements.append(element)
                    memory.frontier = frontier
        return len(memory.elements)

    def run(self) -> Run:
        elements = self.memory.elements
        while self.index < len(elements) or self.index < self._fill(self.index + 1):
            self.index += 1
            yield copied(elements[self.index - 1])

    def snapshot(self) -> Snapshot:
        return self.index

    def skip(self, count: int) -> int:
        count = min(count, self._fill(self.index + count) - self.index)
        self.index += count
        return count

"""`cache` in memory."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ckptds.common.lazy import lazy
from ckptds.common.progress import Progress
from ckptds.elements.nest import copied
from ckptds.errors import MismatchError
from ckptds.kernel.changes import (
    Accepted,
    Effect,
    Refusal,
    by_index,
)
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, UnaryCursor
from ckptds.kernel.facts import Facts, one_to_one
from ckptds.kernel.indexing import MAX_INDEX
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.stage import Indices, Unary
from ckptds.kernel.stations import Station


def first_epoch(ctx: Context) -> Context:
    """The context of a cache's input, which is the same whoever fills the cache, and whenever."""
    return ctx.in_first_epoch()._replace(inner_path=())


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

    @lazy
    def memory(self) -> _Memory:
        return _Memory()

    @lazy
    def facts(self) -> Facts:
        upstream = self.input.facts
        return one_to_one(
            self, indexable=lambda: upstream.indexable and upstream.cardinality >= 0, reshuffles=False, varies=False
        )

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _MemoryCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        def rows() -> Iterator[Any]:
            if not self.memory.whole:
                with closing(ctx.open(self)) as cursor:
                    cursor.advance(MAX_INDEX)
            for index in indices.tolist():
                yield copied(self.memory.elements[index])

        return Chunk(len(indices), rows)

    @classmethod
    def bear(cls, effect: Effect, saved: Station) -> Accepted | Refusal:
        return by_index(effect, saved, exact=(Effect.VALUES,), risky=(Effect.DOUBT,))


class _MemoryCursor(UnaryCursor[Cache]):
    filled = -1
    """Where this cursor's own input stands; -1 until it needs one."""
    progress: Progress | None = None

    def start(self, state: Snapshot) -> None:
        self.memory = self.stage.memory
        self.index = 0
        if state and self.skip(state) < state:
            raise MismatchError(
                f"cannot restore: cache has {self.index} elements, but the checkpoint had read {state}. "
                "Bring back the data that the run was reading, and build the dataset again."
            )

    def _fill(self, length: int) -> int:
        """Cache up to `length` elements, and say how many there are."""
        memory = self.memory
        while len(memory.elements) < length and not memory.whole:
            if self.filled < memory.frontier[0]:
                self.input.close()
                self.filled, state = memory.frontier
                self.input = first_epoch(self.ctx).open(self.stage.input, state)
            progress = self.progress = self.progress or self._new_progress()
            began = time.monotonic()
            if (element := next(self.input.elements, END)) is END:
                memory.whole = True
                progress.close()
                break
            self.filled += 1
            element, frontier = copied(element), (self.filled, self.input.snapshot())
            with memory.lock:
                if len(memory.elements) < self.filled:
                    memory.elements.append(element)
                    memory.frontier = frontier
            progress.advance_since(began)
        return len(memory.elements)

    def _new_progress(self) -> Progress:
        facts, filled = self.stage.facts, self.filled
        return Progress("filling a cache", lambda: facts.cardinality - filled, "elements")

    def release(self) -> None:
        super().release()
        if self.progress:
            self.progress.close()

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

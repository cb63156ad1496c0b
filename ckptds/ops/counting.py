"""Operators that go by an element's index: `enumerate`, `take`, `skip` and `shard`."""

import math
from collections.abc import Iterator
from typing import Any

from ckptds.core import checks
from ckptds.core.cardinality import INFINITE, UNKNOWN
from ckptds.core.context import Context
from ckptds.core.cursor import END, Cursor, Hole, Run, U, UnaryCursor, saved_or
from ckptds.core.indexing import Reindexing, scaled
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.stage import Indices, Lineage, Stage, Unary, arg

count_or_all = checks.integer(-1)


class _CountingCursor(UnaryCursor[U]):
    """Its snapshot is how many elements of the input have passed, and the input's snapshot."""

    def start(self, state: Snapshot) -> None:
        self.passed, inner = saved_or(state, 0, None)
        self.input = self.stage.input.open(self.ctx.into() if self.stage.adaptable else self.ctx, inner)

    def snapshot(self) -> Snapshot:
        return self.passed, self.input.snapshot()

    def skip(self, count: int) -> int:
        count = self.input.advance(count)
        self.passed += count
        return count

    def stack(self, count: int, stride: int) -> Any:
        self.passed += (count - 1) * stride + 1
        return self.input.stack(count, stride)


class Enumerate(Unary):
    op = "enumerate"
    layout = {"index": Kind.COUNT, "input": Kind.INPUT}
    start: int = arg(checks.whole)

    def measure(self) -> int:
        return self.input.cardinality

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _EnumerateCursor(self, ctx, state)

    @property
    def indexable(self) -> bool:
        return self.input.indexable

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        return zip([self.start + index for index in indices.tolist()], self.input.rows(ctx, indices), strict=True)


class _EnumerateCursor(_CountingCursor[Enumerate]):
    def run(self) -> Run:
        before = self.stage.start - 1
        for element in self.input.elements:
            self.passed += 1
            yield element if type(element) is Hole else (before + self.passed, element)


class Take(Reindexing):
    op = "take"
    layout = {"taken": Kind.COUNT, "input": Kind.INPUT}
    adaptable = ("count", "taken")
    follows_distribute = True
    count: int = arg(count_or_all)

    def measure(self) -> int:
        length = self.input.cardinality
        if self.count < 0 or length == UNKNOWN:
            return length
        return self.count if length == INFINITE else min(length, self.count)

    @property
    def endless(self) -> bool:
        return self.count < 0 and self.input.endless

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _TakeCursor(self, ctx, state)

    def for_rank(self, world_size: int, rank: int) -> Stage | None:
        return (view := self.input.for_rank(world_size, rank)) and self.twin(input=view)


class _TakeCursor(_CountingCursor[Take]):
    def start(self, state: Snapshot) -> None:
        self.limit = self.ctx.schedule(self.stage.count).limit()
        super().start(state)

    def run(self) -> Run:
        while self.passed < self.limit and (element := next(self.input.elements, END)) is not END:
            self.passed += 1
            yield element

    def _allowed(self, count: int) -> int:
        return count if self.limit == math.inf else max(min(count, int(self.limit) - self.passed), 0)

    def skip(self, count: int) -> int:
        return super().skip(self._allowed(count))

    def stackable(self) -> int:
        return self._allowed(self.input.stackable())


class _Striding(Reindexing):
    """Keeps element `first` of its input, and every `step`-th one after it."""

    layout = {"read": Kind.COUNT, "input": Kind.INPUT}

    @property
    def grid(self) -> tuple[int, int]:
        """`(first, step)`."""
        raise NotImplementedError

    def measure(self) -> int:
        length, (first, step) = self.input.cardinality, self.grid
        return length if length < 0 else max(-((first - length) // step), 0)

    def locate(self, ctx: Context, indices: Indices) -> Indices:
        first, step = self.grid
        return scaled(indices, step, first)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _StridingCursor(self, ctx, state)


class _StridingCursor(_CountingCursor[_Striding]):
    def start(self, state: Snapshot) -> None:
        self.first, self.step = self.stage.grid
        super().start(state)

    def _gap(self) -> int:
        """How many elements lie before the next one to keep."""
        ahead: int = self.first - self.passed
        return ahead if ahead > 0 else ahead % self.step

    def run(self) -> Run:
        while not (gap := self._gap()) or super().skip(gap) == gap:
            if (element := next(self.input.elements, END)) is END:
                return
            self.passed += 1
            yield element

    def skip(self, count: int) -> int:
        gap = self._gap()
        return max(-((gap - super().skip(gap + (count - 1) * self.step + 1)) // self.step), 0)

    def stackable(self) -> int:
        return max(-((self._gap() - self.input.stackable()) // self.step), 0)

    def stack(self, count: int, stride: int) -> Any:
        super().skip(self._gap())
        return super().stack(count, stride * self.step)


class Skip(_Striding):
    op = "skip"
    count: int = arg(count_or_all)

    @property
    def grid(self) -> tuple[int, int]:
        return self.count, 1

    def measure(self) -> int:
        return 0 if self.count < 0 else super().measure()

    @property
    def endless(self) -> bool:
        return self.count >= 0 and self.input.endless

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return Take(self.input, 0).open(ctx, state) if self.count < 0 else super().open(ctx, state)


class Shard(_Striding):
    op = "shard"
    advice = (
        "A shard's position means nothing to another shard. To resume on other ranks use distribute in place of shard"
    )
    num_shards: int = arg(checks.positive)
    index: int = arg(checks.natural)

    def validate(self) -> None:
        if self.index >= self.num_shards:
            raise ValueError(f"index must be less than num_shards={self.num_shards}, but got {self.index}")

    @property
    def grid(self) -> tuple[int, int]:
        return self.index, self.num_shards

    @property
    def lineage(self) -> Lineage:
        upstream = self.input.lineage
        return upstream._replace(shards=(*upstream.shards, (self.num_shards, self.index)))

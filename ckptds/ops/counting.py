"""Operators that go by an element's index: `enumerate`, `take`, `skip`, `shard` and `assert_cardinality`."""

import math
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.errors import DataError
from ckptds.kernel.changes import IN_STEP, Accepted, Change, Effect, Refusal, Schedule, by_index
from ckptds.kernel.chunk import Chunk, Keep, kept_within
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, U, UnaryCursor, saved_or
from ckptds.kernel.facts import INFINITE, UNKNOWN, Facts, one_to_one
from ckptds.kernel.indexing import scaled
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.stage import Indices, Role, Unary, arg
from ckptds.kernel.stations import Station
from ckptds.ops.pitfalls import note_cut, warn_of_leak

count_or_all = checks.integer(-1)


def accept_count(change: Change) -> Accepted:
    """The rule for a `count` that caps the stage's clock."""
    old, clock = change.old, (change.saved.clock or (0,))[-1]  # Empty when only two blobs are compared.
    ran_out = bool(change.saved.progress) and type(old) is int and 0 <= old <= clock
    # If an earlier change put the count below the clock, the stage ended at the clock, and a replay must get that far.
    return Accepted(Effect.LENGTH, remember={"count": clock if ran_out else old}, lengthens=True, ran_out=ran_out)


class CountingCursor(UnaryCursor[U]):
    """Its snapshot is how many elements of the input have passed, and the input's snapshot."""

    def start(self, state: Snapshot) -> None:
        self.passed, inner = saved_or(state, 0, None)
        self.input = self.ctx.open(self.stage.input, inner)

    def snapshot(self) -> Snapshot:
        return self.passed, self.input.snapshot()

    def skip(self, count: int) -> int:
        count = self.input.advance(count)
        self.passed += count
        return count

    def read_input(self, count: int, keep: Keep) -> Chunk:
        chunk = self.input.read(count, keep) if count else Chunk.of([])
        self.passed += chunk.span
        return chunk


class Enumerate(Unary):
    op = "enumerate"
    layout = {"index": Kind.COUNT, "input": Kind.INPUT}
    bears = IN_STEP
    start: int = arg(checks.whole)

    def first(self, ctx: Context) -> int:
        return self.start

    @lazy
    def facts(self) -> Facts:
        return one_to_one(self)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _EnumerateCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        first, elements = self.first(ctx), ctx.fetch(self.input, indices)
        return Chunk(elements.size, lambda: zip([first + index for index in indices.tolist()], elements, strict=True))


class _EnumerateCursor(CountingCursor[Enumerate]):
    def start(self, state: Snapshot) -> None:
        self.first = self.stage.first(self.ctx)
        super().start(state)

    def run(self) -> Run:
        before = self.first - 1
        for element in self.input.elements:
            self.passed += 1
            yield before + self.passed, element

    def read(self, count: int, keep: Keep = None) -> Chunk:
        if keep is None:
            return super().read(count)
        first, chunk = self.first + self.passed, self.read_input(count, keep)
        return Chunk.of([(first + offset, element) for element, offset in zip(chunk, keep, strict=False)], chunk.span)


class Take(Unary):
    op = "take"
    layout = {"taken": Kind.COUNT, "input": Kind.INPUT}
    bears = IN_STEP
    clock = "taken"
    count: int = arg(count_or_all)

    def validate(self) -> None:
        note_cut(self, self.count)

    @lazy
    def facts(self) -> Facts:
        upstream, count = self.input.facts, self.count

        def cardinality() -> int:
            if count < 0 or upstream.cardinality == UNKNOWN:
                return upstream.cardinality
            return count if upstream.cardinality == INFINITE else min(upstream.cardinality, count)

        return one_to_one(self, cardinality=cardinality, endless=lambda: count < 0 and upstream.endless)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        warn_of_leak(self, self.count, ctx)
        return _TakeCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        warn_of_leak(self, self.count, ctx)
        return ctx.fetch(self.input, indices)

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        accepted = accept_count(change)
        # The new count may stop a replay just short of where the saved run met the end of the input.
        stops_here = 0 <= change.new.argument("count") <= change.saved.progress.get("taken", -1)
        return accepted._replace(ran_out=accepted.ran_out or stops_here)


class _TakeCursor(CountingCursor[Take]):
    def start(self, state: Snapshot) -> None:
        self.limit = Schedule(self.stage, "count", self.ctx.epoch).limit()
        super().start(state)

    def run(self) -> Run:
        while self.passed < self.limit and (element := next(self.input.elements, END)) is not END:
            self.passed += 1
            yield element

    def _allowed(self, count: int) -> int:
        return count if self.limit == math.inf else max(min(count, int(self.limit) - self.passed), 0)

    def skip(self, count: int) -> int:
        return super().skip(self._allowed(count))

    def read(self, count: int, keep: Keep = None) -> Chunk:
        count = self._allowed(count)
        return self.read_input(count, keep and kept_within(keep, 0, count))


class _Striding(Unary):
    """Keeps element `first` of its input, and every `step`-th one after it."""

    layout = {"read": Kind.COUNT, "input": Kind.INPUT}

    @property
    def grid(self) -> tuple[int, int]:
        """`(first, step)`."""
        raise NotImplementedError

    def count_elements(self) -> int:
        length, (first, step) = self.input.facts.cardinality, self.grid
        return length if length < 0 else max(-((first - length) // step), 0)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _StridingCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        first, step = self.grid
        return ctx.fetch(self.input, scaled(indices, step, first))


class _StridingCursor(CountingCursor[_Striding]):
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

    def read(self, count: int, keep: Keep = None) -> Chunk:
        gap, step = self._gap(), self.step
        if gap and super().skip(gap) < gap:
            return Chunk.of([])
        if step > 1:
            keep = range(count) if keep is None else keep
            if isinstance(keep, range):
                keep = range(keep.start * step, keep.stop * step, keep.step * step)
            else:
                keep = [offset * step for offset in keep]
        chunk = self.read_input((count - 1) * step + 1, keep)
        chunk.span = -(-chunk.span // step)
        return chunk


class Skip(_Striding):
    op = "skip"
    bears = IN_STEP
    count: int = arg(count_or_all)

    def validate(self) -> None:
        note_cut(self, self.count)

    @property
    def grid(self) -> tuple[int, int]:
        return self.count, 1

    @lazy
    def facts(self) -> Facts:
        if self.count < 0:
            return one_to_one(self, cardinality=0, endless=False)
        return one_to_one(self, cardinality=self.count_elements)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        warn_of_leak(self, self.count, ctx)
        return _TakeCursor(Take(self.input, 0), ctx, state) if self.count < 0 else super().open(ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        warn_of_leak(self, self.count, ctx)
        return super().fetch(ctx, indices)


_USE_DISTRIBUTE = (
    "A shard's position means nothing to another shard. To resume on other ranks use distribute in place of shard"
)


class Shard(_Striding):
    op = "shard"
    divides = True
    num_shards: int = arg(checks.positive)
    index: int = arg(checks.natural)

    def validate(self) -> None:
        if self.index >= self.num_shards:
            raise ValueError(f"index must be less than num_shards={self.num_shards}, but got {self.index}")

    @property
    def grid(self) -> tuple[int, int]:
        return self.index, self.num_shards

    @lazy
    def facts(self) -> Facts:
        upstream = self.input.facts.lineage
        lineage = upstream._replace(shards=(*upstream.shards, (self.num_shards, self.index)))
        return one_to_one(self, cardinality=self.count_elements, lineage=lineage)

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        return Refusal(_USE_DISTRIBUTE)

    @classmethod
    def bear(cls, effect: Effect, saved: Station) -> Accepted | Refusal:
        """Each shard stands at another place in the input, so a change that moves elements makes them overlap."""
        if saved.status != "running" or saved.node.argument("num_shards") == 1:
            return Accepted(effect)
        return by_index(effect, saved, (Effect.VALUES, Effect.LENGTH), (Effect.DOUBT, Effect.TAIL), _USE_DISTRIBUTE)


class AssertCardinality(Unary):
    op = "assert_cardinality"
    layout = {"read": Kind.COUNT, "input": Kind.INPUT}
    clock = "read"
    expected_cardinality: int = arg(count_or_all, Role.RUNNING)

    @lazy
    def facts(self) -> Facts:
        expected = INFINITE if self.expected_cardinality < 0 else self.expected_cardinality
        return one_to_one(self, cardinality=expected, endless=expected == INFINITE)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _AssertingCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        if (length := self.input.facts.cardinality) != self.expected_cardinality:
            raise self.wrong(length)
        return ctx.fetch(self.input, indices)

    @classmethod
    def bear(cls, effect: Effect, saved: Station) -> Accepted | Refusal:
        """A pass that began before a change has neither the old length nor the new one."""
        in_between = saved.status == "running" and effect is not Effect.VALUES
        return Accepted(effect, suspends=((saved, "expected_cardinality"),) * in_between)

    def wrong(self, found: object) -> DataError:
        return DataError(
            f"assert_cardinality: the dataset should have {self.facts.cardinality} elements, but has {found}. "
            "Correct the number and restore: it is no part of a state."
        )


class _AssertingCursor(CountingCursor[AssertCardinality]):
    def _check(self, ended: bool) -> None:
        expected = self.stage.expected_cardinality
        is_wrong = self.passed != expected if ended else 0 <= expected < self.passed
        if is_wrong and self.stage.facts.last_switch <= self.ctx.epoch:
            raise self.stage.wrong(self.passed if ended else "more")

    def run(self) -> Run:
        for element in self.input.elements:
            self.passed += 1
            self._check(False)
            yield element
        self._check(True)

    def skip(self, count: int) -> int:
        passed = super().skip(count)
        self._check(passed < count)
        return passed

    def read(self, count: int, keep: Keep = None) -> Chunk:
        chunk = self.read_input(count, keep)
        self._check(chunk.span < count)
        return chunk

"""`distribute`. The pipeline before it is rewritten to make one rank's rows of each batch, and no more if possible."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.elements.stacking import cut, row_count
from ckptds.errors import NotSerializableError
from ckptds.kernel.changes import Schedule
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Relay, Run, UnaryCursor, saved_or
from ckptds.kernel.facts import Facts, one_to_one
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Role, Stage, Unary, arg
from ckptds.kernel.witness import ROWS, Recorder, Rows, first_rows
from ckptds.ops.batching import Batch, BatchCursor
from ckptds.ops.budgets import BatchBySize
from ckptds.ops.counting import AssertCardinality, Take
from ckptds.ops.mapping import Map
from ckptds.ops.parts import Partitioned
from ckptds.ops.prefetch import Prefetch
from ckptds.ops.repeating import Repeat
from ckptds.plans.maps import MapChain
from ckptds.plans.own_parts import OwnParts
from ckptds.plans.shares import Share

PASSING_ON = (Take, Repeat, Prefetch, AssertCardinality)
"""These hand batches on without looking at them."""


class Distribute(Unary):
    op = "distribute"
    transparent = True
    world_size: int = arg(checks.positive, Role.RUNNING)
    rank: int = arg(checks.natural, Role.RUNNING)

    def validate(self) -> None:
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be less than world_size={self.world_size}, but got {self.rank}")
        if not self.input.facts.batched:
            raise ValueError("it gives each rank some rows of every batch, so call batch(global_size) before it")
        if _check_follower not in self.input.facts.checks:
            _ = self.view

    @lazy
    def view(self) -> Stage:
        share = Share(self.world_size, self.rank)
        return _own_rows(self.input, share) or Cut(self.input, share)

    @lazy
    def facts(self) -> Facts:
        facts = Facts(self, cardinality=lambda: self.view.facts.cardinality)
        facts.checks.append(_check_follower)
        return facts

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return ctx.open(self.view, state)

    def portable(self) -> dict[str, Any]:
        raise NotSerializableError("a rank's view belongs to one process. Wrap the dataset before distribute.")


class RepeatOnEachRank(Repeat):
    """A `repeat` that may follow `distribute`: all ranks come to the end at the same step."""


def _check_follower(stage: Stage) -> None:
    if not isinstance(stage, Map | Take | Prefetch | AssertCardinality | RepeatOnEachRank):
        op = "a map with a seed" if stage.op == "map" else stage.op
        raise ValueError(
            f"{op} cannot follow distribute: ranks see different rows, so the stream would depend on the "
            f"world size. Only map, take and prefetch may follow; move {op} before distribute."
        )


def knows_only_some_parts(stage: Stage) -> bool:
    """Whether the pipeline's states must be merged with those of other ranks."""
    views = [each.view for each in stage.walk() if isinstance(each, Distribute) and each.world_size > 1]
    return any(isinstance(each, OwnParts) for view in views for each in view.walk())


def _own_rows(stage: Stage, share: Share) -> Stage | None:
    """A stage that yields the rank's rows of `stage`, if there is a cheaper way than to cut them out afterwards."""
    if isinstance(stage, PASSING_ON):
        return (view := _own_rows(stage.input, share)) and stage.with_inputs({None: view})
    if isinstance(stage, Partitioned):
        return OwnParts.of(stage, share)
    if isinstance(stage, BatchBySize) and stage.collate:
        return OwnBudget(**stage.fields(*Role), share=share).replace(switches=stage.switches)
    if isinstance(stage, Batch):
        return OwnBatch.of(stage, share)
    return None


class Cut(Unary):
    """Makes each whole batch, and cuts the rank's rows out of it."""

    op = "distribute"
    tag = ""
    share: Share = arg()

    @lazy
    def facts(self) -> Facts:
        return one_to_one(self, indexable=False)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _CutCursor(self, ctx, state)


class _CutCursor(Relay[Cut]):
    def run(self) -> Run:
        for batch in self.input.elements:
            try:
                rows = self.stage.share.of(row_count(batch))
            except ValueError as error:
                raise ValueError(f"distribute: {error}. Its input must be batches.") from None
            if Recorder.of(self.ctx).wants(self.stage.input.token):
                Recorder.of(self.ctx).take(first_rows([batch]))
            yield cut(batch, slice(rows.start, rows.stop))

    def skip(self, count: int) -> int:
        return self.input.advance(count)


class OwnBatch(Batch):
    """A `batch` that assembles the rank's rows alone. The maps directly before it run on those rows alone, too."""

    share: Share = arg()

    @classmethod
    def of(cls, batch: Batch, share: Share) -> Stage | None:
        if not (MapChain(batch.input).stages or batch.input.facts.indexable or batch.collate):
            return None
        return cls(**batch.fields(*Role), share=share).replace(switches=batch.switches)

    @lazy
    def mapped(self) -> Stage | None:
        chain = MapChain(self.input)
        return chain.over(_Rows(chain.source, self)) if chain.stages else None

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return (_MappedCursor if self.mapped else _ShareCursor)(self, ctx, state)

    def kept(self, ctx: Context, before: int) -> Callable[[int], Sequence[int]]:
        """Which rows the rank makes of a batch of some size, after `before` rows."""
        return self._with_witness if self.is_witnessed(ctx, before) else self.share.kept

    def _with_witness(self, size: int) -> list[int]:
        """Every rank makes the rows of the witness, so that all have the same state."""
        return sorted({*range(min(size, ROWS)), *self.share.kept(size)})

    def witnessed(self, chunk: Chunk) -> tuple[Any, Rows]:
        kept = self.share.kept(chunk.span)
        start = self._with_witness(chunk.span).index(kept[0])
        own = slice(start, start + len(kept))
        if chunk.columns and not self.collate:
            columns = cut(chunk.columns(), own)
            part = Chunk(len(kept), list, lambda: columns)
            part.span, first = chunk.span, first_rows(chunk)
        else:
            rows = list(chunk)
            part, first = Chunk.of(rows[own], chunk.span), first_rows(rows)
        return self.assemble(part), first

    def assemble(self, chunk: Chunk) -> Any:
        """The rank's batch, from the rows that it has kept of `chunk.span`."""
        return _or_no_rows(super().assemble(chunk), self.share, chunk.span)


class OwnBudget(BatchBySize):
    """A `batch_by_size` whose `collate` gets the rank's rows alone."""

    share: Share = arg()

    def assemble(self, elements: list[Any]) -> Any:
        own = [elements[row] for row in self.share.kept(len(elements))]
        return _or_no_rows(super().assemble(own), self.share, len(elements))


def _or_no_rows(batch: Any, share: Share, rows: int) -> Any:
    """A rank that has no share of the `rows` has made a batch of one, which is cut to none."""
    if share.of(rows):
        return batch
    with suppress(ValueError):
        if row_count(batch) == 1:
            return cut(batch, slice(0))
    raise ValueError(
        f"distribute: a batch of {rows} leaves rank {share.rank} no rows, and what collate returns cannot be cut to "
        "none. Have it return arrays with a row for each element, or give batch drop_remainder=True."
    )


def _read_share(cursor: UnaryCursor[Any], source: Stage, kept: Callable[[int], Sequence[int]], size: int) -> Chunk:
    """From the next batch of `cursor.input`, the rows that the rank keeps. The chunk's span is the batch's size."""
    if not source.facts.indexable:
        elements = list(cursor.input.read(size))
        return Chunk.of([elements[row] for row in kept(len(elements))], len(elements))
    # Skip the other ranks' rows, and go back in the rare case of a short batch.
    before = cursor.input.snapshot()
    chunk = cursor.input.read(size, kept(size))
    if chunk.span in (0, size):
        return chunk
    cursor.input.close()
    cursor.input = cursor.ctx.open(source, before)
    return cursor.input.read(size, kept(chunk.span))


class _ShareCursor(BatchCursor[OwnBatch]):
    def run(self) -> Run:
        stage = self.stage
        while True:
            size = self.sizes.at(self.rows)[1]
            chunk = _read_share(self, stage.input, stage.kept(self.ctx, self.rows), size)
            self.rows += chunk.span
            if not stage.batches_in(chunk.span, size):
                return
            yield self.finish(chunk)


class _Rows(Unary):
    """The rows that a rank keeps of each batch, one by one, for the maps.

    Its snapshot is `(rows, input, left)`. Between batches `left` is 0, and the rest is the snapshot of `batch`. Inside
    one, it is the snapshot before that batch, of which `left` rows are still to come.
    """

    op = "distribute"
    tag = ""
    batch: OwnBatch = arg()

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _RowsCursor(self, ctx, state)


class _RowsCursor(UnaryCursor[_Rows]):
    def start(self, state: Snapshot) -> None:
        self.batch = self.stage.batch
        self.sizes = Schedule(self.batch, "batch_size", self.ctx.epoch)
        self.rows, inner, left = saved_or(state, 0, None, 0)
        self.input = self.ctx.open(self.stage.input, inner)
        self.left: deque[Any] = deque()
        if left and self._read_batch():
            self.skip(len(self.left) - left)

    def _read_batch(self) -> bool:
        self.before = self.rows, self.input.snapshot()
        size = self.sizes.at(self.rows)[1]
        chunk = _read_share(self, self.stage.input, self.batch.kept(self.ctx, self.rows), size)
        self.rows += chunk.span
        if self.batch.batches_in(chunk.span, size):
            self.left.extend(chunk)
        return bool(self.left)

    def run(self) -> Run:
        while self.left or self._read_batch():
            yield self.left.popleft()

    def snapshot(self) -> Snapshot:
        return (*self.before, len(self.left)) if self.left else (self.rows, self.input.snapshot(), 0)

    def skip(self, count: int) -> int:
        left, kept = count, self.batch.share.kept
        while left:
            until, size = self.sizes.at(self.rows)
            whole = left // len(kept(size)) if self.batch.kept(self.ctx, self.rows) == kept else 0
            if self.left or not whole:
                if not (self.left or self._read_batch()):
                    break
                self.left.popleft()
                left -= 1
                continue
            whole = whole if until == math.inf else min(whole, -((self.rows - int(until)) // size))
            passed = self.input.advance(whole * size)
            self.rows += passed
            left -= passed // size * len(kept(size)) + (0 if self.batch.drop_remainder else len(kept(passed % size)))
            if passed < whole * size:
                break
        return count - left


class _MappedCursor(BatchCursor[OwnBatch]):
    """Its input is the maps over `_Rows`, whose snapshots they hand on."""

    def start(self, state: Snapshot) -> None:
        assert self.stage.mapped
        self.rows, inner = saved_or(state, 0, None)
        self.sizes = Schedule(self.stage, "batch_size", self.ctx.epoch)
        self.input = self.ctx.open(self.stage.mapped, (self.rows, inner, 0))

    def _passed(self) -> int:
        """How many rows of the global stream have passed since the last call."""
        before, self.rows = self.rows, self.input.snapshot()[0]
        return int(self.rows - before)

    def run(self) -> Run:
        while (first := next(self.input.elements, END)) is not END:
            elements = [first, *islice(self.input.elements, self.input.snapshot()[2])]
            yield self.finish(Chunk.of(elements, self._passed()))
        self._passed()

    def snapshot(self) -> Snapshot:
        return self.input.snapshot()[:2]

    def pass_batches(self, count: int, size: int) -> int:
        first, later = self.stage.kept(self.ctx, self.rows)(size), self.stage.share.kept(size)
        self.input.advance(len(first) + (count - 1) * len(later))
        return self._passed()

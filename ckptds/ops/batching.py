"""`batch` and `padded_batch`."""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import numpy as np

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.elements.stacking import stack
from ckptds.kernel.changes import REGROUPS, Accepted, Change, Effect, Refusal, Schedule
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Run, UnaryCursor, saved_or
from ckptds.kernel.facts import Facts
from ckptds.kernel.indexing import MAX_INDEX, scaled
from ckptds.kernel.layout import Kind, Layout, Snapshot
from ckptds.kernel.stage import Indices, Role, Stage, Unary, arg, runs_user_code
from ckptds.kernel.stations import Station
from ckptds.kernel.witness import Recorder, Rows, first_rows
from ckptds.ops.padding import Padding, padded, shapes_check, values_check
from ckptds.ops.watching import watching_collate


class Batching(Unary):
    """Makes one element of every `batch_size` elements of `source`."""

    layout: ClassVar[Layout] = {"rows": Kind.COUNT, "input": Kind.INPUT}
    bears = REGROUPS
    clock = "rows"
    batch_size: int = arg(checks.positive)
    drop_remainder: bool = arg(checks.flag)

    @lazy
    def source(self) -> Stage:
        return self.input

    def assemble(self, chunk: Chunk) -> Any:
        if chunk.columns:
            return chunk.columns()
        elements = list(chunk)
        try:
            return stack(elements)
        except ValueError as error:
            raise ValueError(f"{self.op}: {error}. For leaves of different lengths, use padded_batch.") from None

    def is_witnessed(self, ctx: Context, before: int) -> bool:
        """Whether the witness is taken from the batch that follows `before` rows."""
        return not before and Recorder.of(ctx).wants(self.input.token)

    def witnessed(self, chunk: Chunk) -> tuple[Any, Rows | None]:
        """`assemble`, and the first rows as they were before a function could change them."""
        if chunk.columns and not runs_user_code(self):
            return self.assemble(chunk), first_rows(chunk)
        first = first_rows(rows := list(chunk))
        return self.assemble(Chunk.of(rows)), first

    def batches_in(self, rows: int, size: int) -> int:
        return rows // size if self.drop_remainder else -(-rows // size)

    @lazy
    def facts(self) -> Facts:
        source = self.source.facts

        def cardinality() -> int:
            return (
                source.cardinality if source.cardinality < 0 else self.batches_in(source.cardinality, self.batch_size)
            )

        return Facts(self, cardinality=cardinality, indexable=lambda: source.indexable, batched=True)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return BatchCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        def batches() -> Iterator[Any]:
            length, assemble = self.source.facts.cardinality, watching_collate(self, ctx).assemble
            for start in scaled(indices, self.batch_size, 0).tolist():
                stop = min(start + self.batch_size, length if length >= 0 else MAX_INDEX)
                yield assemble(ctx.fetch(self.source, np.arange(start, stop, dtype=np.int64)))

        return Chunk(len(indices), batches)

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        if change.name == "batch_size":
            return Accepted(Effect.ORDER, remember={"batch_size": change.old})
        return super().accept(change)


class Batch(Batching):
    op = "batch"
    collate: Callable[[list[Any]], Any] | None = arg(checks.optional(checks.function), Role.FUNCTION, default=None)

    def assemble(self, chunk: Chunk) -> Any:
        if self.collate:
            return self.collate(list(chunk))
        return chunk.columns() if chunk.columns else super().assemble(chunk)

    @classmethod
    def bear(cls, effect: Effect, saved: Station) -> Accepted | Refusal:
        if effect is Effect.SHAPES and "collate" not in saved.node.functions:
            return Refusal(
                f"Elements of the old shape still wait in a buffer, and {saved.node.name} could not stack them with "
                "the new. Give it a collate that pads, and restore once before you make the change"
            )
        return super().bear(Effect.SHAPE if effect is Effect.SHAPES else effect, saved)


class PaddedBatch(Batching):
    op = "padded_batch"
    open_size = None
    """What to pad to where `padded_shapes` is open, if not to the longest."""
    padded_shapes: Any = arg(shapes_check)
    padding_values: Any = arg(values_check)
    side: str = arg(checks.one_of("right", "left"), default="right")
    multiple_of: int = arg(checks.positive, default=1)

    def assemble(self, chunk: Chunk) -> Any:
        padding = Padding(self.padded_shapes, self.padding_values, self.open_size, self.side, self.multiple_of)
        return padded(self.op, list(chunk), padding)


B = TypeVar("B", bound=Batching)


class BatchCursor(UnaryCursor[B]):
    """Its snapshot is how many rows of the source have passed, and the source's snapshot."""

    def start(self, state: Snapshot) -> None:
        self.rows, inner = saved_or(state, 0, None)
        self.sizes = Schedule(self.stage, "batch_size", self.ctx.epoch)
        self.input = self.ctx.open(self.stage.source, inner)

    @lazy
    def assembler(self) -> B:
        return watching_collate(self.stage, self.ctx)

    def run(self) -> Run:
        stage, read = self.stage, self.input.read
        until, size = self.sizes.at(self.rows)
        assemble = self.finish
        while True:
            if self.rows >= until:
                until, size = self.sizes.at(self.rows)
            chunk = read(size)
            self.rows += chunk.size
            if chunk.size < size and not stage.batches_in(chunk.size, size):
                return
            yield assemble(chunk)
            assemble = self.assembler.assemble

    def finish(self, chunk: Chunk) -> Any:
        """The batch of the rows that have just passed."""
        if not self.stage.is_witnessed(self.ctx, self.rows - chunk.span):
            return self.assembler.assemble(chunk)
        batch, first = self.assembler.witnessed(chunk)
        if first:
            Recorder.of(self.ctx).take(first)
        return batch

    def snapshot(self) -> Snapshot:
        return self.rows, self.input.snapshot()

    def skip(self, count: int) -> int:
        left = count
        while left:
            until, size = self.sizes.at(self.rows)
            wanted = left if until == math.inf else min(left, -((self.rows - int(until)) // size))
            passed = self.pass_batches(wanted, size)
            left -= self.stage.batches_in(passed, size)
            if passed < wanted * size:
                break
        return count - left

    def pass_batches(self, count: int, size: int) -> int:
        """Pass over up to `count` batches of one size, and say how many rows that was."""
        passed = self.input.advance(count * size)
        self.rows += passed
        return passed

"""`batch` and `padded_batch`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ckptds.core import checks
from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Run
from ckptds.core.indexing import MAX_INDEX, scaled
from ckptds.core.layout import Kind, Layout, Snapshot
from ckptds.core.nest import map_columns
from ckptds.core.stacking import stack
from ckptds.core.stage import Indices, Stage, Unary, arg
from ckptds.ops.padding import pad_leaves, shapes_check, values_check
from ckptds.ops.ranks import RankBatch
from ckptds.ops.rows import RowCursor


class Batching(Unary):
    """Makes one element of every `batch_size`, through `collate`."""

    layout: ClassVar[Layout] = {"rows": Kind.COUNT, "input": Kind.INPUT}
    adaptable = ("batch_size", "rows")
    stacks = True
    """`collate` is plain stacking, so an input that can stack its own elements may do so."""
    batch_size: int = arg(checks.positive)
    drop_remainder: bool = arg(checks.flag)

    @property
    def source(self) -> Stage:
        return self.input

    def collate(self, elements: Sequence[Any]) -> Any:
        try:
            return stack(elements)
        except ValueError as error:
            raise ValueError(f"{self.op}: {error}. For leaves of different lengths, use padded_batch.") from None

    def measure(self) -> int:
        length = self.source.cardinality
        if length < 0:
            return length
        return length // self.batch_size if self.drop_remainder else -(-length // self.batch_size)

    @property
    def batched(self) -> bool:
        return True

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _BatchCursor(self, ctx, state)

    @property
    def indexable(self) -> bool:
        return self.source.indexable

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        length = self.input.cardinality
        for start in scaled(indices, self.batch_size, 0).tolist():
            own = np.arange(start, min(start + self.batch_size, length if length >= 0 else MAX_INDEX), dtype=np.int64)
            yield (
                self.input.gather(ctx, own)
                if self.stacks and self.input.gathers
                else self.collate(list(self.input.rows(ctx, own)))
            )


class Batch(Batching):
    op = "batch"

    def for_rank(self, world_size: int, rank: int) -> Stage:
        return RankBatch(self, world_size, rank)


class PaddedBatch(Batching):
    op = "padded_batch"
    stacks = False
    open_size = None
    """What to pad to where `padded_shapes` is open, if not to the longest."""
    padded_shapes: Any = arg(shapes_check)
    padding_values: Any = arg(values_check)

    def collate(self, elements: Sequence[Any]) -> Any:
        try:
            return map_columns(partial(pad_leaves, self.padded_shapes, self.padding_values, self.open_size), elements)
        except ValueError as error:
            raise ValueError(f"{self.op}: {error}") from None


class _BatchCursor(RowCursor[Batching]):
    def start(self, state: Snapshot) -> None:
        inner = self.count_from(state, self.stage.batch_size, self.stage.drop_remainder)
        self.input = self.stage.source.open(self.ctx.into(), inner)

    def run(self) -> Run:
        stage, source, stacks = self.stage, self.input, self.stage.stacks
        until, size = self.sizes.at(self.rows)
        while True:
            if self.rows >= until:
                until, size = self.sizes.at(self.rows)
            if stacks and source.stackable() >= size:
                self.rows += size
                yield source.stack(size, 1)
                continue
            elements = source.take(size)
            self.rows += (rows := len(elements))
            if rows < size and not self.is_batch(rows, size):
                return
            yield elements if stacks and type(elements) is np.ndarray else stage.collate(list(elements))

"""One rank's rows of each batch. These stages only run: they stand in for a pipeline, and make its snapshots."""

from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any, Protocol

from ckptds.core.context import Context, Schedule
from ckptds.core.cursor import Cursor, Hole, Relay, Run, UnaryCursor
from ckptds.core.layout import Snapshot
from ckptds.core.stacking import cut, row_count
from ckptds.core.stage import Stage, Unary, arg
from ckptds.ops.mapping import Mapping
from ckptds.ops.rows import RowCursor

_HOLE = Hole()


def share(rows: int, world_size: int, rank: int) -> tuple[int, int]:
    """Where a rank's rows start and stop. The first ranks get one more if they do not divide evenly."""
    each, extra = divmod(rows, world_size)
    return rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra)


class RankRows(Unary):
    """Makes each whole batch, and cuts the rank's rows out of it."""

    world_size: int = arg()
    rank: int = arg()

    def measure(self) -> int:
        return self.input.cardinality

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _CutCursor(self, ctx, state)


class _CutCursor(Relay[RankRows]):
    def run(self) -> Run:
        for batch in self.input.elements:
            try:
                rows = row_count(batch)
            except ValueError as error:
                raise ValueError(f"distribute: {error}. Its input must be batches.") from None
            yield cut(batch, slice(*share(rows, self.stage.world_size, self.stage.rank)))

    def skip(self, count: int) -> int:
        return self.input.advance(count)


class _Batch(Protocol):
    input: Stage
    batch_size: int
    drop_remainder: bool

    def collate(self, elements: list[Any]) -> Any: ...


class RankBatch(RankRows):
    """Its input is a `batch`, of which it makes only the rank's rows: the others are holes that the maps hand on."""

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _RankBatchCursor(self, ctx, state)


class _RankBatchCursor(RowCursor[RankBatch]):
    def start(self, state: Snapshot) -> None:
        batch: Any = self.stage.input
        self.batch: _Batch = batch
        inner = self.count_from(state, self.batch.batch_size, self.batch.drop_remainder)
        source = self.batch.input
        self.masks = _ends_in_maps(source) or (source.indexable and not source.gathers)
        self.input = (self._masked(source) if self.masks else source).open(self.ctx.into(), inner)

    def _masked(self, stage: Stage) -> Stage:
        if isinstance(stage, Mapping):
            return stage.over_holes(self._masked(stage.input))
        if _ends_in_maps(stage):
            return stage.twin(input=self._masked(stage.inputs[None]))
        return _Mask(stage, self.stage.world_size, self.stage.rank, self.sizes, self.rows)

    def run(self) -> Run:
        source = self.input
        while True:
            size = self.sizes.at(self.rows)[1]
            start, stop = share(size, self.stage.world_size, self.stage.rank)
            if start < stop and source.stackable() >= size:
                source.advance(start)
                own = source.stack(stop - start, 1)
                source.advance(size - stop)
                self.rows += size
                yield own
                continue
            elements = list(islice(source.elements, size))
            self.rows += len(elements)
            if not self.is_batch(len(elements), size):
                return
            start, stop = share(len(elements), self.stage.world_size, self.stage.rank)
            if self.masks and start < stop:
                yield self.batch.collate(elements[start:stop])
            else:
                yield cut(self.batch.collate(elements[:1] if self.masks else elements), slice(start, stop))

    def skip(self, count: int) -> int:
        state = self.snapshot()
        try:
            return super().skip(count)
        except _ReopenedError:  # Rare, so go around the mask with the whole batch's cursor.
            self.restart()
            self.input.close()
            self.input = self.stage.input.open(self.ctx, state)
            passed, state = self.input.advance(count), self.input.snapshot()
            self.input.close()
            self.start(state)
            return passed


class _ReopenedError(Exception):
    """Read-ahead has tried to open a mask again, after an error. A mask's snapshots are right only between batches."""


def _ends_in_maps(stage: Stage) -> bool:
    return isinstance(stage, Mapping) or (stage.transparent and _ends_in_maps(stage.inputs[None]))


class _Mask(RankRows):
    """Puts holes in place of other ranks' rows. A rank without rows keeps the first, to learn shapes and dtypes."""

    sizes: Schedule = arg()
    rows_before: int = arg()

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        if "opened" in vars(self):
            raise _ReopenedError
        vars(self)["opened"] = True
        return _MaskCursor(self, ctx, state)

    def kept(self, rows: int) -> tuple[int, int]:
        start, stop = share(rows, self.world_size, self.rank)
        return (start, stop) if start < stop else (0, min(rows, 1))


class _MaskCursor(UnaryCursor[_Mask]):
    def start(self, state: Snapshot) -> None:
        self.input = self.stage.input.open(self.ctx, state)
        self.rows = self.stage.rows_before
        self.batch: Iterator[Any] = iter(())
        """What is left of the batch that was read last."""

    def _read(self, size: int) -> tuple[list[Any], int]:
        """The rows to keep from the next batch, and how many it has in all."""
        if self.stage.input.indexable:  # Skip the other ranks' rows, and go back in the rare case of a short batch.
            before = self.input.snapshot()
            kept, rows = self.input.pick(list(range(*self.stage.kept(size))), size)
            if rows in (0, size):
                return kept, rows
            self.input.close()
            self.input = self.stage.input.open(self.ctx, before)
            return self.input.pick(list(range(*self.stage.kept(rows))), size)
        elements = list(islice(self.input.elements, size))
        return elements[slice(*self.stage.kept(len(elements)))], len(elements)

    def run(self) -> Run:
        while True:
            yield from self.batch
            kept, rows = self._read(self.stage.sizes.at(self.rows)[1])
            if not rows:
                return
            self.rows += rows
            start, stop = self.stage.kept(rows)
            self.batch = chain(repeat(_HOLE, start), kept, repeat(_HOLE, rows - stop))

    def skip(self, count: int) -> int:
        """It is only ever asked to skip to the end of a batch."""
        left_over = len(list(self.batch))
        passed = self.input.advance(count - left_over)
        self.rows += passed
        return left_over + passed

    def snapshot(self) -> Snapshot:
        return self.input.snapshot()

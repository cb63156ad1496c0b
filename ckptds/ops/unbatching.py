"""`unbatch` and `rebatch`."""

from functools import partial
from typing import Any

from ckptds.common.lazy import lazy
from ckptds.elements.nest import leaves_of
from ckptds.elements.stacking import cut, is_numeric, row_count, rows_of
from ckptds.kernel.changes import (
    BY_VALUE,
    REGROUPS_BY_VALUE,
    RESHAPES,
)
from ckptds.kernel.chunk import Chunk, Keep, kept_within
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, require, saved_or
from ckptds.kernel.facts import Facts
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.replay import Holder
from ckptds.kernel.stage import Stage, Unary
from ckptds.ops.batching import Batching

_LAYOUT = {"row": Kind.COUNT, "input": Kind.HELD}


class Unbatch(Unary):
    op = "unbatch"
    layout = _LAYOUT
    bears = BY_VALUE | RESHAPES

    @lazy
    def facts(self) -> Facts:
        return Facts(self, batched=False)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _UnbatchCursor(self, ctx, state)


class Rebatch(Batching):
    op = "rebatch"
    layout = {"rows": Kind.COUNT, "unbatch": _LAYOUT}
    bears = REGROUPS_BY_VALUE | RESHAPES

    @lazy
    def source(self) -> Stage:
        return Unbatch(self.input)


class _UnbatchCursor(Holder[Unbatch]):
    batch: Any = None
    row = size = 0

    def start(self, state: Snapshot) -> None:
        row, saved = saved_or(state, 0, None)
        if self.resume(saved, lambda: self._hold(self.reread(saved.count - 1)), reach=1):
            require(0 < row < self.size, self.stage)
            self.row = row
        else:
            self.size = 0

    def _hold(self, batch: Any) -> int:
        try:
            self.batch, self.row, self.size = batch, 0, row_count(batch)
        except ValueError as error:
            raise ValueError(f"unbatch: {error}") from None
        return self.size

    def _refill(self) -> bool:
        while self.row == self.size:
            if (batch := self.pull()) is END:
                return False
            self._hold(batch)
        return True

    def run(self) -> Run:
        while self._refill():
            for element in rows_of(self.batch, range(self.row, self.size)):
                self.row += 1
                yield element

    def snapshot(self) -> Snapshot:
        return (self.row, self.held((self.mark,), self.size)) if self.row < self.size else (0, self.held(()))

    def skip(self, count: int) -> int:
        self.restart()
        left = count
        while left and self._refill():
            passed = min(left, self.size - self.row)
            self.row += passed
            left -= passed
        return count - left

    def read(self, count: int, keep: Keep = None) -> Chunk:
        batch, first = self.batch, self.row
        kept = kept_within(keep, 0, count)
        if first + count > self.size or not isinstance(kept, range) or not kept:
            return super().read(count, keep)
        self.restart()
        self.row += count
        rows = range(first + kept.start, first + kept.stop, kept.step)
        chunk = Chunk(len(rows), partial(rows_of, batch, rows))
        if all(is_numeric(leaf) for _, leaf in leaves_of(batch)):
            chunk.columns = partial(cut, batch, slice(rows.start, rows.stop, rows.step))
        chunk.span = count
        return chunk

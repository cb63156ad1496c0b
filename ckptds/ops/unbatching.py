"""`unbatch` and `rebatch`."""

from functools import cached_property
from itertools import count as count_from
from typing import Any

from ckptds.core.context import Context
from ckptds.core.cursor import END, Cursor, Run, require, saved_or
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.nest import leaves_of
from ckptds.core.replay import Holder
from ckptds.core.stacking import cut, is_numeric, row_count, rows_of
from ckptds.core.stage import Stage, Unary
from ckptds.ops.batching import Batching

_LAYOUT = {"row": Kind.COUNT, "input": Kind.HELD}


class Unbatch(Unary):
    op = "unbatch"
    layout = _LAYOUT

    @property
    def batched(self) -> bool:
        return False

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _UnbatchCursor(self, ctx, state)


class Rebatch(Batching):
    op = "rebatch"
    layout = {"rows": Kind.COUNT, "unbatch": _LAYOUT}

    @cached_property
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
            if (batch := self.read()) is END:
                return False
            self._hold(batch)
        return True

    def run(self) -> Run:
        while self._refill():
            rows = rows_of(self.batch, range(self.row, self.size))
            for element, self.row in zip(rows, count_from(self.row + 1)):  # noqa: B020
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

    def stackable(self) -> int:
        left = self.size - self.row
        return left if left and all(is_numeric(leaf) for _, leaf in leaves_of(self.batch)) else 0

    def stack(self, count: int, stride: int) -> Any:
        self.restart()
        start = self.row
        self.row += (count - 1) * stride + 1
        return cut(self.batch, slice(start, self.row, stride))

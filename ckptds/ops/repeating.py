"""`repeat`, which is where epochs come from."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from ckptds.core import checks
from ckptds.core.cardinality import INFINITE
from ckptds.core.context import Context, log
from ckptds.core.cursor import END, Cursor, Run, UnaryCursor, saved_or
from ckptds.core.indexing import MAX_INDEX, routed
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.stage import Indices, Stage, Unary, arg
from ckptds.ops.counting import count_or_all

MAX_EMPTY_PASSES = 100
"""An input that changes with the epoch may be empty by chance. After this many empty passes in a row, it is empty."""


class Repeat(Unary):
    op = "repeat"
    layout = {"passes": Kind.PASSES, "input": Kind.INPUT}
    adaptable = ("count", "passes")
    count: int = arg(checks.optional(count_or_all, -1))

    def measure(self) -> int:
        length = self.input.cardinality
        if self.count == 0 or length == 0:
            return 0
        return INFINITE if self.count < 0 else length if length < 0 else length * self.count

    @property
    def endless(self) -> bool:
        return self.count != 0 and super().endless

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _RepeatCursor(self, ctx, state)

    @property
    def indexable(self) -> bool:
        return self.input.indexable

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        length = self.input.cardinality
        if not 0 < length <= MAX_INDEX:
            return self.input.rows(ctx.in_pass(0), indices)
        return routed(
            indices // length, indices % length, lambda number, own: self.input.rows(ctx.in_pass(number), own)
        )

    def for_rank(self, world_size: int, rank: int) -> Stage | None:
        return (view := self.input.for_rank(world_size, rank)) and self.twin(input=view)


class _RepeatCursor(UnaryCursor[Repeat]):
    """A pass begins when its first element does, so the position after an epoch's last element is in that epoch."""

    def start(self, state: Snapshot) -> None:
        self.passes, inner = saved_or(state, 0, None)
        self.limit = self.ctx.schedule(self.stage.count).limit()
        if self.passes:
            self.input = self.stage.input.open(self._context(self.passes - 1), inner)

    def _context(self, number: int) -> Context:
        return self.ctx.into().in_pass(number)

    def _next_pass(self, first: int, begin: Callable[[Cursor[Any]], Any]) -> Any:
        """Move to the first pass, from number `first` on, for which `begin` gives something other than END."""
        patience = MAX_EMPTY_PASSES if self.stage.input.varies else 1
        for number in range(first, first + patience):
            if number >= self.limit:
                return END
            cursor = self.stage.input.open(self._context(number), None)
            try:
                if (begun := begin(cursor)) is not END:
                    cursor, self.input, self.passes = self.input, cursor, number + 1
                    return begun
            finally:
                cursor.close()
        if first:
            log.warning("repeat ends early: %r has become empty after %d passes", self.stage.input, first)
        return END

    def run(self) -> Run:
        yield from self.input.elements
        while (element := self._next_pass(self.passes, lambda cursor: next(cursor.elements, END))) is not END:
            yield element
            yield from self.input.elements

    def snapshot(self) -> Snapshot:
        return self.passes, self.input.snapshot()

    def skip(self, count: int) -> int:
        self.restart()
        left = count - self.input.advance(count)
        while left:
            length, whole = self.stage.input.cardinality, 0
            if self.passes and length > 0 and self._context(self.passes).settled:
                whole = (left - 1) // length
                if self.limit != math.inf:
                    whole = max(min(whole, int(self.limit) - self.passes - 1), 0)
            rest = left - whole * length
            passed = self._next_pass(self.passes + whole, lambda cursor: cursor.advance(rest) or END)  # noqa: B023
            if passed is END:
                break
            left = rest - passed
        return count - left

    def stackable(self) -> int:
        return self.input.stackable()

    def stack(self, count: int, stride: int) -> Any:
        return self.input.stack(count, stride)

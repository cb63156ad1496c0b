"""`repeat`, which is where epochs come from."""

import math
from collections.abc import Callable
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.common.messages import log
from ckptds.kernel.changes import (
    IN_STEP,
    Accepted,
    Change,
    Effect,
    Refusal,
    Schedule,
)
from ckptds.kernel.chunk import Chunk, Keep, read_across
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, UnaryCursor, saved_or
from ckptds.kernel.facts import INFINITE, Facts, one_to_one
from ckptds.kernel.indexing import MAX_INDEX, routed
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.stage import Indices, Unary, arg
from ckptds.ops.counting import accept_count, count_or_all
from ckptds.ops.epochs import ByEpoch

MAX_EMPTY_PASSES = 100
"""An input that changes with the epoch may be empty by chance. After this many empty passes in a row, it is empty."""


class Repeat(Unary):
    op = "repeat"
    layout = {"passes": Kind.PASSES, "input": Kind.INPUT}
    bears = {**IN_STEP, Effect.LENGTH: Effect.ORDER, Effect.TAIL: Effect.ORDER}  # Every later pass moves.
    clock = "passes"
    count: int = arg(checks.optional(count_or_all, -1))

    @lazy
    def facts(self) -> Facts:
        upstream, count = self.input.facts, self.count

        def cardinality() -> int:
            length = upstream.cardinality
            if count == 0 or length == 0:
                return 0
            return INFINITE if count < 0 else length if length < 0 else length * count

        def endless() -> bool:
            return count != 0 and (upstream.endless or cardinality() == INFINITE)

        return one_to_one(self, cardinality=cardinality, endless=endless)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _RepeatCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        def fetch_in_pass(number: int, own: Indices) -> Chunk:
            return ctx.in_pass(number, self.count).fetch(self.input, own)

        length = self.input.facts.cardinality
        if not 0 < length <= MAX_INDEX:
            return fetch_in_pass(0, indices)
        return routed(indices // length, indices % length, fetch_in_pass)

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        accepted = accept_count(change)
        if any(change.saved.epoch) and any(node.operator is ByEpoch for node in change.new.walk()):
            return accepted._replace(risk="by_epoch numbers its epochs by that count, so some may repeat or be missed")
        return accepted


class _RepeatCursor(UnaryCursor[Repeat]):
    """A pass begins when its first element does, so the position after an epoch's last element is in that epoch."""

    def start(self, state: Snapshot) -> None:
        self.passes, inner = saved_or(state, 0, None)
        self.counts = Schedule(self.stage, "count", self.ctx.epoch)
        self.limit = self.counts.limit()
        if self.passes:
            self.input = self._context(self.passes - 1).open(self.stage.input, inner)

    def _context(self, number: int) -> Context:
        return self.ctx.in_pass(number, self.counts.at(number)[1])

    def _next_pass(self, first: int, begin: Callable[[Cursor[Any]], Any]) -> Any:
        """Move to the first pass, from number `first` on, for which `begin` gives something other than END."""
        patience = MAX_EMPTY_PASSES if self.stage.input.facts.varies else 1
        for number in range(first, first + patience):
            if number >= self.limit:
                return END
            cursor = self._context(number).open(self.stage.input, None)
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
            length, whole = self.stage.input.facts.cardinality, 0
            if self.passes and length > 0 and self.stage.input.facts.last_switch <= (*self.ctx.epoch, self.passes):
                whole = (left - 1) // length
                if self.limit != math.inf:
                    whole = max(min(whole, int(self.limit) - self.passes - 1), 0)
            rest = left - whole * length
            passed = self._next_pass(self.passes + whole, lambda cursor: cursor.advance(rest) or END)  # noqa: B023
            if passed is END:
                break
            left = rest - passed
        return count - left

    def read(self, count: int, keep: Keep = None) -> Chunk:
        chunk = self.input.read(count, keep)
        return chunk if chunk.span == count else read_across(chunk, count, keep, super().read)

"""`batch_by_size`: batches under a budget of tokens or seconds."""

import math
from collections.abc import Callable
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.kernel.changes import REGROUPS_BY_VALUE, RESHAPES, Accepted, Change, Effect, Refusal, Schedule
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, require, saved_or
from ckptds.kernel.facts import Facts
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.randomness import derive, permutation
from ckptds.kernel.replay import Holder
from ckptds.kernel.stage import Role, Unary, arg, spread
from ckptds.ops.padding import Padding, padded
from ckptds.ops.watching import watching_collate


def _budget(name: str, value: Any) -> int | float:
    if not (budget := checks.amount(name, value)):
        raise ValueError(f"{name} must be more than 0")
    return int(budget) if budget == int(budget) else budget


class BatchBySize(Unary):
    op = "batch_by_size"
    layout = {"offset": Kind.COUNT, "input": Kind.HELD}
    bears = REGROUPS_BY_VALUE | RESHAPES
    clock = "read"
    size_func: Callable[..., Any] = arg(checks.function, Role.FUNCTION)
    max_size: int | float = arg(_budget)
    buffer_size: int = arg(checks.positive)
    padded: bool = arg(checks.flag)
    seed: int = arg(checks.seed)
    collate: Callable[[list[Any]], Any] | None = arg(checks.optional(checks.function), Role.FUNCTION, default=None)

    @lazy
    def facts(self) -> Facts:
        return Facts(self, batched=True, reshuffles=True)

    def assemble(self, elements: list[Any]) -> Any:
        return self.collate(elements) if self.collate else padded(self.op, elements, Padding())

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _BudgetCursor(self, ctx, state)

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        if change.name == "max_size":
            return Accepted(Effect.ORDER, remember={"max_size": change.old})
        return Accepted(Effect.VALUES) if change.name == "collate" else super().accept(change)

    @classmethod
    def check_old(cls, name: str, value: Any) -> Any:
        return _budget(name, value) if type(value) is float else super().check_old(name, value)


class _BudgetCursor(Holder[BatchBySize]):
    """Reads a block, cuts it into batches, and emits those. Its `offset` counts the block's batches."""

    stride = math.inf

    def start(self, state: Snapshot) -> None:
        offset, saved = saved_or(state, 0, None)
        self.budgets = Schedule(self.stage, "max_size", self.ctx.epoch)
        self.block: list[Any] = []
        self.batches: list[list[int]] = []
        """Each as the places of its elements in the block."""
        self.offset = 0
        if self.resume(saved, lambda: self._replay(saved.count), reach=self.stage.buffer_size):
            require(0 < offset < len(self.batches), self.stage)
            self.offset = offset
        else:
            self.batches = []

    def _replay(self, count: int) -> int:
        self._next_block()
        if self.count != count:
            raise self.astray()
        return self.summary

    def _next_block(self) -> None:
        stage, first = self.stage, self.leave_mark()[0]
        self.block = []
        sizes: list[float] = []
        while len(sizes) < stage.buffer_size and (element := self.pull()) is not END:
            self.block.append(element)
            sizes.append(checks.amount(f"{stage.op}: the result of size_func", spread(stage.size_func, element)))
        self.summary = derive(*sizes)
        batches = _cut(sizes, self.budgets.at(first)[1], stage.padded)
        order = permutation(derive("batch_by_size", stage.seed, self.ctx.epoch_key, first), len(batches))
        self.batches, self.offset = [batches[number] for number in order.tolist()], 0

    def _has_batch(self) -> bool:
        if self.offset == len(self.batches) and not self.ended:
            self._next_block()
        return self.offset < len(self.batches)

    def run(self) -> Run:
        assemble = watching_collate(self.stage, self.ctx).assemble
        while self._has_batch():
            self.offset += 1
            yield assemble([self.block[place] for place in self.batches[self.offset - 1]])

    def skip(self, count: int) -> int:
        left = count
        while left and self._has_batch():
            passed = min(left, len(self.batches) - self.offset)
            self.offset += passed
            left -= passed
        return count - left

    def snapshot(self) -> Snapshot:
        holds = self.offset < len(self.batches)
        return (self.offset, self.held((self.mark,), self.summary)) if holds else (0, self.held(()))


def _cut(sizes: list[int | float], budget: float, padded: bool) -> list[list[int]]:
    """From the smallest element up, each batch as large as the budget allows."""
    batches: list[list[int]] = []
    total: float = 0
    for place in sorted(range(len(sizes)), key=sizes.__getitem__):
        size = sizes[place]
        if not batches or (size * (len(batches[-1]) + 1) if padded else total + size) > budget:
            batches.append([])
            total = 0
        batches[-1].append(place)
        total += size
    return batches

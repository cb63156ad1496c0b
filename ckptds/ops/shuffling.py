"""The two shuffles: a permutation of indices, and a buffer over a stream."""

import math
from itertools import islice
from typing import Any

import numpy as np

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.kernel.changes import (
    REGROUPS,
    Accepted,
    Effect,
    Refusal,
    by_index,
)
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, require, saved_or
from ckptds.kernel.facts import Facts, one_to_one, why_not_indexable
from ckptds.kernel.indexing import MAX_INDEX, IndexCursor
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.randomness import derive, permutation, permute
from ckptds.kernel.replay import Holder
from ckptds.kernel.snapshot import Held, Mark
from ckptds.kernel.stage import Indices, Unary, arg
from ckptds.kernel.stations import Station


class _Shuffling(Unary):
    is_full = False
    seed: int = arg(checks.seed)
    reshuffle_each_iteration: bool = arg(checks.optional(checks.flag, True))

    @lazy
    def facts(self) -> Facts:
        return one_to_one(
            self, indexable=self.is_full, reshuffles=self.reshuffle_each_iteration or self.input.facts.reshuffles
        )

    def key(self, ctx: Context, *parts: Any) -> int:
        return derive("shuffle", self.seed, ctx.epoch_key if self.reshuffle_each_iteration else (), *parts)


class FullShuffle(_Shuffling):
    op = "shuffle"
    tag = "full_shuffle"
    is_full = True
    layout = {"index": Kind.COUNT}

    def validate(self) -> None:
        way_out = "Give a buffer size, as in shuffle(10_000), or shuffle earlier in the pipeline."
        if not self.input.facts.indexable:
            raise ValueError(f"a full shuffle needs random access, but {why_not_indexable(self.input)}. {way_out}")
        if not 0 <= self.facts.cardinality <= MAX_INDEX:
            raise ValueError(
                f"a full shuffle takes up to {MAX_INDEX} elements, but got {self.facts.cardinality}. {way_out}"
            )

    def locate(self, ctx: Context, indices: Indices) -> Indices:
        return permute(self.key(ctx), self.facts.cardinality, indices)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _FullShuffleCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        return ctx.fetch(self.input, self.locate(ctx, indices))

    @classmethod
    def bear(cls, effect: Effect, saved: Station) -> Accepted | Refusal:
        return by_index(effect, saved, exact=(Effect.VALUES,), risky=(Effect.DOUBT,))


class _FullShuffleCursor(IndexCursor[FullShuffle]):
    """Works out a stretch of the order at a time, which is cheaper than doing so for each batch."""

    first = 0
    order: Indices = np.empty(0, np.int64)

    def fetch(self, start: int, stop: int, stride: int = 1) -> Chunk:
        if stride > 8:
            return super().fetch(start, stop, stride)
        if stop > self.first + len(self.order) or start < self.first:
            ahead = min(max(stop, start + 16_384), self.length)
            self.first, self.order = start, self.stage.locate(self.ctx, np.arange(start, ahead, dtype=np.int64))
        return self.ctx.fetch(self.stage.input, self.order[start - self.first : stop - self.first : stride])


class BufferShuffle(_Shuffling):
    op = "shuffle"
    layout = {"before": Kind.COUNT, "emitted": Kind.COUNT, "input": Kind.HELD}
    bears = REGROUPS
    buffer_size: int = arg(checks.positive)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _BufferCursor(self, ctx, state)

    @classmethod
    def bear(cls, effect: Effect, saved: Station) -> Accepted | Refusal:
        return super().bear(Effect.SHAPES if effect is Effect.SHAPE and saved.holds else effect, saved)


class _BufferCursor(Holder[BufferShuffle]):
    """Emits one of B slots at each step, and refills it before the next. At the end, it drains in a random order.

    Each round of 2B steps visits every slot exactly twice, in a keyed random order. So the slots' content is a function
    of the step, and was all read since the start of the previous round: a replay covers fewer than 4B inputs.

    Indices here count from `before`, which is 0 unless the input went on after a drain (see `adapt=True`). Input
    `B + t` is the one that refills the slot of step `t`.
    """

    stride = math.inf

    def start(self, state: Snapshot) -> None:
        before, emitted, saved = saved_or(state, 0, 0, None)
        self.size = self.stage.buffer_size
        self._begin(before)
        if not self.resume(saved, lambda: self._replay(emitted, saved), reach=4 * self.size):
            self._begin(self.count)

    def _begin(self, before: int) -> None:
        self.before = before
        self.emitted = 0
        self.buffer: list[Any] = []
        self.marks: dict[int, Mark] = {}
        """By round, each from just before the round's first refill. Round -1 is the first filling."""
        self.drain: list[int] | None = None
        self.orders: dict[int, Indices] = {}

    # The plan, which is a function of the step alone.

    def _order(self, number: int) -> Indices:
        if number not in self.orders:
            self.orders = {kept: order for kept, order in self.orders.items() if abs(kept - number) == 1}
            self.orders[number] = permutation(self.stage.key(self.ctx, self.before, number), 2 * self.size) >> 1
        return self.orders[number]

    def _slots(self, start: int, stop: int) -> Indices:
        """The slots of steps `start` to `stop`."""
        span = 2 * self.size
        rounds = range(start // span, (stop - 1) // span + 1)
        return np.concatenate([self._order(r)[max(start - r * span, 0) : stop - r * span] for r in rounds])

    def _first_input(self, number: int) -> int:
        return max(self.size * (2 * number + 1), 0)

    def _oldest_round(self, steps: int) -> int:
        return steps // (2 * self.size) - 1

    def _last_step(self, total: int) -> int:
        """How many steps an input of `total` elements allows before the drain."""
        return max(total - self.size + 1, 0)

    def _occupants(self, steps: int, total: int | None) -> Indices:
        """Each slot's input after `steps` steps, counted from the oldest round's first. The emptied slot has -1."""
        if not steps:
            return np.arange(total or 0)
        oldest = self._oldest_round(steps)
        start = max(oldest, 0) * 2 * self.size
        slots = self._slots(start, steps)
        occupants = np.arange(self.size) if oldest < 0 else np.zeros(self.size, np.int64)
        np.maximum.at(occupants, slots, np.arange(len(slots)) + (self.size if oldest < 0 else 0))
        occupants[slots[-1]] = -1
        return occupants

    def _drain_order(self, total: int) -> list[int]:
        """The slots still to be emitted, last first."""
        steps = self._last_step(total)
        full = np.flatnonzero(self._occupants(steps, total) >= 0)
        order = full[permutation(self.stage.key(self.ctx, self.before, "drain"), len(full))]
        slots: list[int] = order[max(self.emitted - steps, 0) :][::-1].tolist()
        return slots

    # Stepping.

    def _mark(self, number: int) -> None:
        self.marks[number] = self.leave_mark()
        self.marks.pop(number - 2, None)

    def run(self) -> Run:
        if not self.emitted and not self.ended:
            self._mark(-1)
            self.buffer = list(islice(self.input.elements, min(self.size, MAX_INDEX)))
            self.count += len(self.buffer)
            self.ended = len(self.buffer) < self.size
            if not self.ended:
                self.emitted = 1
                yield self.buffer[self._order(0)[0]]
        buffer, span = self.buffer, 2 * self.size
        while not self.ended:
            number, offset = divmod(self.emitted - 1, span)
            if not offset:
                self._mark(number)
            stop = min((number + 1) * span + 1, self.emitted + 4096)
            hole, *slots = self._slots(self.emitted - 1, stop).tolist()
            for slot, element in zip(slots, self.input.elements, strict=False):
                buffer[hole], hole = element, slot
                self.count += 1
                self.emitted += 1
                yield buffer[slot]
            self.ended = self.emitted < stop
        if self.drain is None:
            self.drain = self._drain_order(self.count - self.before)
        while self.drain:
            slot = self.drain.pop()
            element, buffer[slot] = buffer[slot], None
            self.emitted += 1
            yield element

    def snapshot(self) -> Snapshot:
        if self.emitted and not self.ended:  # The usual case, with no calls to spare.
            mark = self.marks[self.emitted // (2 * self.size) - 1]
            return self.before, self.emitted, Held(self.count, False, None, (mark,), self.input.snapshot())
        total = self.count - self.before
        if self.emitted in (0, total):
            return self.count, 0, self.held(())
        steps = min(self.emitted, self._last_step(total))
        return self.before, self.emitted, self.held((self.marks[self._oldest_round(steps)],))

    # Jumping, for `advance` and for restores. Only the inputs that are still in the buffer afterwards are read.

    def skip(self, count: int) -> int:
        if self.ended or count <= self.size:
            return super().skip(count)
        self.restart()
        first, target = self.emitted, self.emitted + count
        if not first:
            self._mark(-1)
        marks = dict(self.marks)
        if not self._jump(target, None):
            total = self.count - self.before
            if target >= total:
                self.emitted, self.drain, self.buffer = total, [], []
            else:  # The input ended sooner than planned, so other elements are left over.
                self.marks = marks
                self.rewind(marks[min(marks)])
                if not self._jump(target, total) or self.pull() is not END:
                    raise self.astray()
        return self.emitted - first

    def _jump(self, emitted: int, total: int | None) -> bool:
        """Stand after `emitted` outputs of an input with `total` elements (None: enough). False if it has fewer."""
        steps = emitted if total is None else min(emitted, self._last_step(total))
        oldest = self._oldest_round(steps)
        origin = self.before + self._first_input(oldest)
        until = self.before + (self.size + steps - 1 if total is None else total)
        if not self.seek(origin):
            return False
        occupants = self._occupants(steps, total)
        self.buffer += [None] * (len(occupants) - len(self.buffer))
        self.emitted = emitted
        if total is not None:
            self.drain = self._drain_order(total)
        slots = np.flatnonzero(occupants >= 0) if self.drain is None else np.array(self.drain, np.int64)
        slots = slots[np.argsort(occupants[slots])]
        for number in (oldest, oldest + 1):
            start, stop = (self.before + self._first_input(r) for r in (number, number + 1))
            # A round's mark is left when its first refill is tried, even if that finds the end.
            if self.count == start and (start < until or total is not None):
                self._mark(number)
            stop = min(stop, until)
            if self.count < stop:
                offsets = occupants[slots] - (self.count - origin)
                chosen = (offsets >= 0) & (offsets < stop - self.count)
                elements = self.input.read(stop - self.count, offsets[chosen].tolist())
                self.count += elements.span
                if self.count < stop:
                    self.ended = True
                    return False
                for slot, element in zip(slots[chosen].tolist(), elements, strict=True):
                    self.buffer[slot] = element
        return True

    def _replay(self, emitted: int, saved: Held) -> None:
        total = saved.count - self.before
        steps = min(emitted, self._last_step(total)) if saved.ended else emitted
        require(
            steps < emitted < total if saved.ended else total == self.size + emitted - 1 and emitted > 0, self.stage
        )
        require(self.count == self.before + self._first_input(self._oldest_round(steps)), self.stage)
        if not self._jump(emitted, total if saved.ended else None):
            raise self.astray()

"""`flat_map` and `interleave`: a dataset for each element, read in turn."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.kernel.changes import (
    REGROUPS_BY_VALUE,
)
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, require, saved_or
from ckptds.kernel.description import Scope
from ckptds.kernel.facts import Facts
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.replay import Holder
from ckptds.kernel.snapshot import Held, Mark, Sparse
from ckptds.kernel.stage import Role, Unary, arg, spread, stage_of
from ckptds.ops.ranges import Counter
from ckptds.ops.repeating import Repeat
from ckptds.parallel.calls import run_init
from ckptds.parallel.inner import Started, inner_opener, start_early
from ckptds.parallel.stopping import stoppable
from ckptds.parallel.workers import Workers, own_executor, workers_of
from ckptds.restoring.reopening import keyed_apart, open_inner

DEFAULT_CYCLE_LENGTH = 8
"""tf.data takes the number of CPUs, but a stream must not depend on the machine."""
ENDINGS = "endings"
"""The name of the switches that end the datasets of files that are gone. plans/old_files carries them out."""
_LONG_ADVANCE = 1024
"""While more elements than this are skipped, new inner datasets do not read ahead."""


def _cycle_length(name: str, value: Any) -> int:
    length = checks.AUTOTUNE if value is None else checks.tunable(name, value)
    return DEFAULT_CYCLE_LENGTH if length == checks.AUTOTUNE else length


class Nesting(Unary):
    layout = {"turn": Kind.COUNT, "taken": Kind.COUNT, "datasets": Kind.INNERS, "input": Kind.HELD}
    bears = REGROUPS_BY_VALUE
    map_func: Callable[..., Any] = arg(checks.function, Role.FUNCTION)
    init: Callable[[], Any] | None = arg(checks.optional(checks.function), Role.FUNCTION, default=None)

    @property
    def cycle(self) -> tuple[int, float]:
        """How many inner datasets are open at once, and how many elements each gives in its turn."""
        return 1, math.inf

    @property
    def workers(self) -> Workers | None:
        return None

    @lazy
    def facts(self) -> Facts:
        return Facts(self, batched=True, varies=True)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return CycleCursor(self, ctx, state)

    @classmethod
    def check_old(cls, name: str, value: Any) -> Any:
        match name, value:
            case (str(), (list(names), dict(places), int())) if name == ENDINGS:
                if set(map(type, names)) <= {str} and set(map(type, places.values())) <= {bytes}:
                    return value
        raise TypeError(f"{name} is malformed")


class FlatMap(Nesting):
    op = "flat_map"


class Interleave(Nesting):
    op = "interleave"
    cycle_length: int = arg(_cycle_length)
    block_length: int = arg(checks.optional(checks.positive, 1))
    num_parallel_calls: int | None = arg(checks.optional(checks.tunable), Role.RUNNING)
    executor: str = arg(own_executor, Role.RUNNING)

    @property
    def cycle(self) -> tuple[int, float]:
        return self.cycle_length, self.block_length

    @property
    def workers(self) -> Workers | None:
        return workers_of(self)


class _Slot:
    """An open inner dataset, made from element `number`."""

    __slots__ = ("cursor", "elements", "mark", "number", "scope")

    def __init__(self, cursor: Cursor[Any], number: int, scope: Scope, mark: Mark | None) -> None:
        self.cursor, self.elements = cursor, cursor.elements
        self.number, self.scope, self.mark = number, scope, mark


class CycleCursor(Holder[Nesting]):
    """Follows tf.data's order: a slot whose dataset has ended loses its turn, and is refilled at its next one."""

    slots: list[_Slot | None] = []
    turn: int
    taken: int
    early = False
    """The input yields inner datasets that have been started, in place of the elements to make them from."""
    eager = False
    outer: Held | None = None
    """The input's part of the snapshot, kept until a slot changes hands."""

    def start(self, state: Snapshot) -> None:
        self.slots = []  # It grows to `width`, which may be far more than there are datasets.
        self.turn, self.taken, listed, saved = saved_or(state, 0, 0, (), None)
        listed = tuple(listed)
        self.width, self.block = self.stage.cycle
        self.stride = self.width
        self.workers = self.stage.workers
        if self.workers:
            self.ctx = stoppable(self.ctx)
        require(
            self.turn <= len(listed) <= self.width and self.turn < self.width and self.taken < self.block, self.stage
        )
        require(any(listed) == bool(saved and saved.marks), self.stage)
        self.slots = [None] * len(listed)
        self.filled = [turn for turn, slot in enumerate(listed) if slot]
        """The slots that hold a dataset, in order."""
        self.listed: list[Snapshot] = []
        """Their parts of the snapshot. While most slots are filled, it has a None for each of the others."""
        self.moved: set[int] = set()
        """The slots whose part of the snapshot, in `listed`, is out of date."""

        def replay() -> None:
            for number, turn in sorted((slot[0], turn) for turn, slot in enumerate(listed) if slot):
                self.slots[turn] = self._open(self.reread(number), number, tuple(listed[turn][1:]))

        # Adapting may cost a buffer's worth, but never the rest of a file or of an endless dataset.
        nodes = (node for slot in listed if slot for node in slot[1].node.walk())
        droppable = self.ctx.restore.lossy and not any(
            node.operator.data.in_files or node.operator in (Repeat, Counter) for node in nodes
        )
        if not self.resume(saved, replay, reach=self.width, droppable=droppable) and any(listed):
            self._close_slots()
            self.slots, self.filled, self.turn, self.taken = [], [], 0, 0

    def _start(self, element: Any, number: int, saved: tuple[Scope, Snapshot] | None = None) -> Started:
        stage = self.stage
        run_init(stage.init)
        ctx, opener = keyed_apart(self.ctx, stage, number), inner_opener(self.workers, stage.init, eager=self.eager)
        with self.ctx.sharing(stage, ctx.epoch, number // self.width):  # A later cycle may expect to find new files.
            inner = stage_of(f"{stage.op}: the result of map_func", spread(stage.map_func, element))
            return Started(*open_inner(stage, number, Scope(inner), ctx, saved, opener))

    def _open(self, element: Any, number: int, saved: tuple[Scope, Snapshot] | None) -> _Slot:
        scope, cursor = element if self.early else self._start(element, number, saved)
        return _Slot(cursor, number, scope, self.mark)

    def _fill(self) -> _Slot | None:
        """The slot whose turn it is, passing the turn on while it is empty and cannot be refilled. None at the end."""
        slots = self.slots
        while True:
            if self.turn < len(slots) and (slot := slots[self.turn]):
                return slot
            if not self.ended:
                self.outer = None
            if (element := self.pull()) is not END:
                slots[self.turn : self.turn + 1] = [self._open(element, self.count - 1, None)]
                insort(self.filled, self.turn)
            elif self.filled:
                self.turn = self.filled[bisect_left(self.filled, self.turn) % len(self.filled)]
            else:
                slots.clear()
                self.outer = None
                self.turn = 0
                return None

    def _pass_turn(self) -> None:
        self.turn, self.taken = (self.turn + 1) % self.width, 0

    def _finish(self, slot: _Slot) -> None:
        self.slots[self.turn] = self.outer = None
        del self.filled[bisect_left(self.filled, self.turn)]
        slot.cursor.close()
        self._pass_turn()

    def run(self) -> Run:
        if self.workers and not self.early:
            self.input = start_early(
                self.stage.input, self.ctx, self.input, self.count, self._start, self.workers.count
            )
            self.early = self.eager = True
        slots, moved = self.slots, self.moved
        last_turn, last_taken = self.width - 1, self.block - 1
        while True:
            turn = self.turn
            if turn >= len(slots) or (slot := slots[turn]) is None:
                if self._fill() is None:
                    return
            elif (element := next(slot.elements, END)) is END:
                self._finish(slot)
            else:
                moved.add(turn)
                if self.taken < last_taken:
                    self.taken += 1
                else:
                    self.turn = turn + 1 if turn < last_turn else 0
                    self.taken = 0
                yield element

    def skip(self, count: int) -> int:
        left = count
        self.eager = self.early and count <= _LONG_ADVANCE
        while left and (slot := self._fill()):
            wanted = left if self.block == math.inf else min(left, int(self.block) - self.taken)
            passed = slot.cursor.advance(wanted)
            self.moved.add(self.turn)
            left -= passed
            self.taken += passed
            if passed < wanted:
                self._finish(slot)
            elif self.taken == self.block:
                self._pass_turn()
        self.eager = self.early
        return count - left

    def snapshot(self) -> Snapshot:
        slots, filled, moved = self.slots, self.filled, self.moved
        sparse = 16 * len(filled) < len(slots)
        if self.outer is None:
            marks = {slot.mark[0]: slot.mark for turn in filled if (slot := slots[turn]) and slot.mark}
            if marks and self.mark:
                marks[self.mark[0]] = self.mark  # One old, long dataset must not make the way to the present long.
            self.outer = self.held(tuple(marks[index] for index in sorted(marks)))
            self.listed = [None] * len(filled if sparse else slots)
            moved.clear()
            moved.update(filled)
        listed = self.listed
        for turn in moved:
            if slot := slots[turn]:
                listed[bisect_left(filled, turn) if sparse else turn] = slot.number, slot.scope, slot.cursor.snapshot()
        moved.clear()
        datasets = Sparse(len(slots), dict(zip(filled, listed, strict=True))) if sparse else tuple(listed)
        return self.turn, self.taken, datasets, self.outer

    def _close_slots(self) -> None:
        for slot in self.slots:
            if slot:
                slot.cursor.close()

    def release(self) -> None:
        self._close_slots()
        super().release()

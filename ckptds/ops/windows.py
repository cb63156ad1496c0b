"""`window`."""

from collections import deque
from itertools import islice
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.elements.nest import map_columns
from ckptds.kernel.changes import (
    REGROUPS,
)
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, require, saved_or
from ckptds.kernel.facts import Facts
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.replay import Holder
from ckptds.kernel.snapshot import Mark
from ckptds.kernel.stage import Unary, arg
from ckptds.ops.sequences import own_elements


class Window(Unary):
    op = "window"
    layout = {"first": Kind.COUNT, "input": Kind.HELD}
    bears = REGROUPS
    size: int = arg(checks.positive)
    shift: int = arg(checks.positive)
    stride: int = arg(checks.positive)
    drop_remainder: bool = arg(checks.flag)

    @property
    def span(self) -> int:
        """How many elements of the input a whole window covers."""
        return (self.size - 1) * self.stride + 1

    def windows_in(self, length: int) -> int:
        return max((length - (self.span if self.drop_remainder else 1)) // self.shift + 1, 0)

    @lazy
    def facts(self) -> Facts:
        def cardinality() -> int:
            length = self.input.facts.cardinality
            return length if length < 0 else self.windows_in(length)

        return Facts(self, cardinality=cardinality, batched=False)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _WindowCursor(self, ctx, state)


class _WindowCursor(Holder[Window]):
    """Holds the elements from `first`, where the next window starts, to the last one read."""

    def start(self, state: Snapshot) -> None:
        self.first, saved = saved_or(state, 0, None)
        self.stride = span = self.stage.span
        self.buffer: deque[tuple[Any, Mark | None]] = deque()

        def replay() -> None:
            require(self.first < saved.count <= self.first + span, self.stage)
            self.buffer.extend((self.reread(index), self.mark) for index in range(self.first, saved.count))

        if not self.resume(saved, replay, reach=2 * span):
            self.buffer.clear()
            self.first = max(self.first, self.count)

    def _read_until(self, stop: int) -> None:
        while self.count < stop and (element := self.pull()) is not END:
            self.buffer.append((element, self.mark))

    def _move_to(self, first: int) -> None:
        for _ in range(min(first - self.first, len(self.buffer))):
            self.buffer.popleft()
        self.first = first

    def _settle(self) -> None:
        if not self.buffer:
            self.mark = None
            if self.ended:  # If the input goes on after all, under `adapt=True`, the next window starts here.
                self.first = self.count

    def run(self) -> Run:
        stage = self.stage
        while True:
            self.pass_over(self.first - self.count)
            self._read_until(self.first + stage.span)
            if len(self.buffer) < (stage.span if stage.drop_remainder else 1):
                self.buffer.clear()
                self._settle()
                return
            elements = [element for element, _ in islice(self.buffer, 0, None, stage.stride)]
            self._move_to(self.first + stage.shift)
            self._settle()
            yield map_columns(lambda _, leaves: self.ctx.as_dataset(own_elements(list(leaves))), elements)

    def snapshot(self) -> Snapshot:
        return self.first, self.held((self.buffer[0][1],) if self.buffer else ())

    def skip(self, count: int) -> int:
        stage, first = self.stage, self.first
        stop = first + (count - 1) * stage.shift + stage.span
        self._move_to(first + count * stage.shift)
        self.seek(min(self.first, stop))
        self._read_until(stop)
        passed = min(count, stage.windows_in(self.count - first))
        if passed < count:
            self.buffer.clear()
        self._settle()
        return passed

"""Starting inner datasets before their turn, so that short, expensive ones overlap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ckptds.core.context import Context
from ckptds.core.cursor import END, Cursor
from ckptds.core.description import Scope
from ckptds.core.layout import Snapshot
from ckptds.core.stage import Stage
from ckptds.parallel.ahead import AheadCursor, LocalFeed


class Started(NamedTuple):
    scope: Scope
    cursor: Cursor[Any]


Start = Callable[[Any, int], Started]


def scout(stage: Stage, ctx: Context, source: Cursor[Any], index: int, start: Start, lead: int) -> Cursor[Any]:
    """Take over `source`, an open cursor of `stage` before its element `index`, and stay `lead` elements ahead.

    The new cursor has the same snapshots and yields `start(element, index)`, which is then the reader's to close. It
    can only be read, not advanced.
    """
    return AheadCursor(_ScoutFeed(stage, ctx, source, index, start, lead), None)


class _ScoutFeed(LocalFeed):
    def __init__(self, stage: Stage, ctx: Context, source: Cursor[Any], index: int, start: Start, lead: int) -> None:
        super().__init__(stage, ctx)
        self.source = source
        self.capacity = lead
        self._index = index
        self._start = start

    def open(self, state: Snapshot) -> Snapshot:
        return self.source.snapshot()

    def step(self) -> None:
        element = next(self.source.elements, END)
        state = self.source.snapshot()
        self.finished = element is END
        self.queue.put((END if self.finished else self._start(element, self._index), state))
        self._index += 1

    def discard(self, queued: Any) -> None:
        if type(queued[0]) is Started:
            queued[0].cursor.close()

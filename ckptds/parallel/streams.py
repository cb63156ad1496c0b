"""Whole inner datasets, run ahead by workers that any number of them share."""

from __future__ import annotations

from typing import Any

from ckptds.core.context import Context
from ckptds.core.cursor import Cursor
from ckptds.core.layout import Snapshot
from ckptds.core.restoring import Opener
from ckptds.core.stage import Stage
from ckptds.parallel.ahead import AheadCursor, LocalFeed
from ckptds.parallel.threads import Pool
from ckptds.parallel.weight import capacity_for, weigh
from ckptds.parallel.workers import Workers


def stream_opener(stage: Stage, workers: Workers, *, eager: bool = True) -> Opener:
    """Opens `stage` on a worker. It gets to work when it is first read, or at once if `eager` and at its start."""

    def opener(ctx: Context, state: Snapshot) -> Cursor[Any]:
        if workers.executor == "thread":
            cursor = AheadCursor(_ThreadFeed(stage, ctx, workers), state)
        else:
            from ckptds.parallel.lanes import ProcessCursor, ProcessFeed

            cursor = ProcessCursor(ProcessFeed(stage, ctx, workers), state)
        if eager and state is None:
            cursor.feed.resume()
        return cursor

    return opener


class _ThreadFeed(LocalFeed):
    capacity = 2
    _count = 0

    def __init__(self, stage: Stage, ctx: Context, workers: Workers) -> None:
        super().__init__(stage, ctx)
        self._workers = workers

    def find_pool(self) -> Pool:
        return self.crew.shared((Pool, self._workers.key(self.ctx)), lambda: Pool(self.crew, self._workers.count))

    def step(self) -> None:
        element = self.read()
        self._count += 1
        if self._count % (self.capacity // 8 + 1) == 0:
            self.capacity = capacity_for(weigh(element), most=32)

    def wake(self) -> None:
        if 2 * self.queue.qsize() <= self.capacity:  # Refilling in bursts spares a thread switch for each element.
            super().wake()

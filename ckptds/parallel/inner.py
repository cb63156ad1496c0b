"""Whole inner datasets, run ahead by workers that any number of them share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor
from ckptds.kernel.description import Scope
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.profiling import on_workers, working
from ckptds.kernel.stage import Stage, Unary, arg
from ckptds.parallel.ahead import AheadCursor, Producer
from ckptds.parallel.calls import Once
from ckptds.parallel.pool import Pool, Pools
from ckptds.parallel.stopping import stoppable
from ckptds.parallel.weight import capacity_for, weigh
from ckptds.parallel.workers import Workers
from ckptds.restoring.reopening import Opener


def inner_opener(workers: Workers | None, init: Callable[[], Any] | None, *, eager: bool = True) -> Opener:
    """Opens a stage on a worker, if there are any, which runs `init` first.

    The worker starts when the stage is first read, or at once if `eager` and the stage is at its start.
    """
    if workers is None:
        return Context.open

    def opener(ctx: Context, stage: Stage, state: Snapshot) -> Cursor[Any]:
        ctx = on_workers(ctx._replace(nesting=ctx.nesting + 1), workers.count)
        if workers.executor == "thread":
            producer: Producer = _ThreadProducer(stage, ctx, workers)
        else:
            from ckptds.parallel.hosting import ProcessProducer

            producer = ProcessProducer(_AfterInit(stage, Once(init)) if init else stage, ctx, workers)
        cursor = AheadCursor(producer, state)
        if eager and state is None:
            producer.resume(awaited=False)
        return cursor

    return opener


class _AfterInit(Unary):
    op = "init"
    tag = ""
    once: Once = arg()

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        self.once()
        return ctx.open(self.input, state)

    def __repr__(self) -> str:
        return repr(self.input)


class _ThreadProducer(Producer):
    """Shares its threads with its siblings, and sizes its queue by the weight of its elements."""

    _count = 0

    def __init__(self, stage: Stage, ctx: Context, workers: Workers) -> None:
        pools = Pools.of(ctx)
        pool = pools.shared((_ThreadProducer, workers.key(ctx)), lambda: Pool(pools, workers.count))
        super().__init__(stage, stoppable(ctx), 2, pool)

    def step(self) -> None:
        element = super().step()
        self._count += 1
        if self._count % (self.capacity // 8 + 1) == 0:
            self.capacity = capacity_for(weigh(element), most=32)

    def wake(self) -> None:
        if 2 * self.queue.qsize() <= self.capacity:  # Refilling in bursts spares a thread switch for each element.
            super().wake()


class Started(NamedTuple):
    """An inner dataset that has been opened."""

    scope: Scope
    cursor: Cursor[Any]


Start = Callable[[Any, int], Started]


def start_early(stage: Stage, ctx: Context, source: Cursor[Any], index: int, start: Start, lead: int) -> Cursor[Any]:
    """Start up to `lead` inner datasets before their turn, so that short, expensive ones overlap.

    It takes over `source`, an open cursor of `stage` before its element `index`. The new cursor has the same snapshots
    and yields `start(element, index)`, which is then the reader's to close. It can only be read, not advanced.
    `source` was opened in `ctx`, which comes from `stoppable`.
    """
    return AheadCursor(_EarlyProducer(stage, ctx, source, index, start, lead), None)


class _EarlyProducer(Producer):
    def __init__(self, stage: Stage, ctx: Context, source: Cursor[Any], index: int, start: Start, lead: int) -> None:
        super().__init__(stage, ctx, lead)
        self.source = source
        self._index = index
        self._start = working(ctx, start)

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

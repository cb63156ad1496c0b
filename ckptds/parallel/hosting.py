"""Inner datasets in worker processes. Each stays with one worker, where its cursor lives between requests."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from ckptds.kernel.context import Context, Resources, Restore
from ckptds.kernel.cursor import END, Cursor
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.profiling import Profiler, waiting
from ckptds.kernel.snapshot import Log
from ckptds.kernel.stage import Role, Stage
from ckptds.parallel.ahead import Entry, Producer
from ckptds.parallel.failures import Failure, TransportError, WorkerDied, retrying
from ckptds.parallel.pickling import KnownLogs
from ckptds.parallel.pool import Pools, T
from ckptds.parallel.processes import ProcessPool
from ckptds.parallel.requests import Program
from ckptds.parallel.stopping import without_stops
from ckptds.parallel.weight import capacity_for, weigh
from ckptds.parallel.workers import Workers

_READ_SECONDS = 0.02
_READ_BYTES = 2 << 20

_numbers = itertools.count()


class ProcessProducer(Producer):
    """The parent's side. Each worker is a pool of one, and only that pool's thread talks to it.

    `_tail` is the snapshot after the last entry queued. Whenever the worker's cursor may be lost or elsewhere, it is
    opened there again.
    """

    pool: ProcessPool
    awaited = False
    """It is being read, and not just waiting for its turn."""
    _tail: Snapshot = None
    _opened_at: int | None = None
    """The pool's `deaths` when the cursor was opened, or None if it does not stand at `_tail`."""
    _singly = 0
    """How many elements to ask for one at a time, to find the one that made a request fail."""
    _count = 0
    _fresh = False
    _first: tuple[Snapshot, ...] = ()

    def __init__(self, stage: Stage, ctx: Context, workers: Workers) -> None:
        pools = Pools.of(ctx)

        def make() -> dict[ProcessPool, set[ProcessProducer]]:
            program = Program(local=True)
            return {ProcessPool(pools, 1, program): set() for _ in range(workers.count)}

        self._hosted = pools.shared((ProcessProducer, workers.key(ctx)), make)
        """What each of the stage's workers is running."""
        self._number = next(_numbers)
        self._name = workers.name
        self._logs: dict[bytes, Log] = {}
        super().__init__(stage, ctx, 2, min(self._hosted, key=self._load))
        self._hosted[self.pool].add(self)

    def _load(self, pool: ProcessPool) -> tuple[int, int]:
        producers = list(self._hosted[pool])
        return sum(not each.finished for each in producers), len(producers)

    def _awaited_on(self, pool: ProcessPool) -> int:
        return sum(each.awaited and not each.finished for each in list(self._hosted[pool]))

    def resume(self, *, awaited: bool = True) -> None:
        """When the turn of a dataset that was started early comes, it moves to another worker if that is less busy."""
        if awaited and not self.awaited and self._first and not self.finished and self._scheduled.acquire(False):
            pool = min(self._hosted, key=self._awaited_on)
            if self._awaited_on(pool) < self._awaited_on(self.pool):
                self._leave()
                self.pool, self._opened_at = pool, None
                self._hosted[pool].add(self)
            self._scheduled.release()
        self.awaited |= awaited
        super().resume()

    def open(self, state: Snapshot) -> Snapshot:
        """At the start, it does not wait for its worker until something is asked of it."""
        self._tail, self._opened_at, self._fresh = state, None, state is None
        if state is None:
            return None
        restore = self.ctx.restore
        restore.absorb(self._wait_for(partial(self._open, restore.for_worker())))
        return self._tail

    def first_snapshot(self) -> Snapshot:
        if self._fresh and not self._first:
            self._wait_for(self._keep_open)
        return self._first[0] if self._fresh else None

    def advance(self, count: int) -> tuple[int, Snapshot]:
        def advance() -> int:
            self._keep_open()
            (passed, self._tail), _ = self._ask(_advance_cursor, count)
            return passed

        passed = self._wait_for(advance)
        self._count += passed
        return passed, self._tail

    def hungry(self) -> bool:
        return 2 * self.queue.qsize() <= self.capacity

    def step(self) -> None:
        count = 1 if self._singly else self.capacity // 2
        if count == 1:
            self._retrying(partial(self._read, 1))
            self._singly = max(0, self._singly - 1)
            return
        try:
            self._read(count)
        except (WorkerDied, TransportError):
            self._opened_at, self._singly = None, count

    def _read(self, count: int) -> None:
        self._keep_open()
        (entries, ended), size = self._ask(_read_cursor, count)
        element, state = entries[-1]
        if ended:
            entries[-1] = END, state
        if type(element) is not Failure:
            self._tail = state
        self.finished = ended or type(element) is Failure
        self._count += len(entries) - self.finished
        self.capacity = capacity_for(size // len(entries) + 1, most=min(max(4 * len(entries), 16), 256))
        for entry in entries:
            self.queue.put(entry)

    def _keep_open(self) -> None:
        if self._opened_at != self.pool.deaths:
            self._open(Restore())

    def _open(self, restore: Restore) -> Restore:
        ctx = without_stops(self.ctx)._replace(resources=None, restore=restore)  # type: ignore[arg-type]
        functions = [each for stage in self.stage.walk() for each in stage.fields(Role.FUNCTION).values()]
        shared = [each for each in functions if each is not None]
        fresh = self._tail is None
        (self._tail, reported), _ = self._ask(_open_cursor, self.stage, ctx, self._tail, shared=shared)
        self._opened_at = self.pool.deaths
        if fresh:
            self._first = (self._tail,)
        return reported

    def _ask(self, function: Callable[..., T], *arguments: Any, shared: Sequence[Any] = ()) -> tuple[T, int]:
        """The result of one of the worker's functions for this cursor, and how many bytes travelled."""
        known = {name: len(log) for name, log in self._logs.items()}
        reply: Any = self.pool.call(self._name, _answer, known, function, self._number, *arguments, shared=shared)
        (self._logs, news, result), size = reply
        if profiler := Profiler.find(self.ctx):
            profiler.profile.absorb(news)
        return result, size

    def _retrying(self, action: Callable[[], T]) -> T:
        def element() -> str:
            return f"one element of {self.stage!r}, {self._count} after it was opened"

        return retrying(action, self._name, element, "filter the element out")

    def _wait_for(self, action: Callable[[], T]) -> T:
        """Run `action` on the pool's thread."""
        done: SimpleQueue[T | Failure] = SimpleQueue()

        def job() -> None:
            try:
                done.put(self._retrying(action))
            except BaseException as error:
                done.put(Failure(error))

        self.pool.submit(job)
        result: T | Failure = waiting(self.ctx, self.pools.take)(done)
        if isinstance(result, Failure):
            raise result.release()
        return result

    def close(self) -> None:
        self.closed = self.paused = True
        self.drain()
        self._leave()

    def _leave(self) -> None:
        pool, name, number = self.pool, self._name, self._number

        def forget() -> None:
            if pool.workers:
                with suppress(Exception):  # The worker is gone, or the iterator closed.
                    pool.call(name, _close_cursor, number)

        self._hosted[pool].discard(self)
        if not (self.pools.closed.is_set() or self.pools.inherited):
            pool.submit(forget)


# The worker's side.

_resources = Resources()
_cursors: dict[int, Cursor[Any]] = {}
_profilers: dict[int, Profiler | None] = {}


def _answer(known: dict[bytes, int], function: Callable[..., T], number: int, *arguments: Any) -> tuple[Any, Any, T]:
    result, profiler = function(number, *arguments), _profilers.get(number)
    return KnownLogs(known), profiler and profiler.profile.news(), result


def _open_cursor(number: int, stage: Stage, ctx: Context, state: Snapshot) -> tuple[Snapshot, Restore]:
    """The snapshot at `state`, and what the restore has to report."""
    _close_cursor(number)
    cursor = _cursors[number] = ctx._replace(resources=_resources).open(stage, state)
    _profilers[number] = Profiler.find(ctx)
    report = ctx.restore.for_worker()
    report.absorb(ctx.restore)
    ctx.restore.finish()
    return cursor.snapshot(), report


def _read_cursor(number: int, count: int) -> tuple[list[Entry], bool]:
    """Up to `count` entries, fewer if they are slow or large; and whether the last is the end, without an element."""
    cursor = _cursors[number]
    entries: list[Entry] = []
    deadline = time.perf_counter() + _READ_SECONDS
    try:
        for element in cursor.elements:
            entries.append((element, cursor.snapshot()))
            if len(entries) == 1:
                count = min(count, _READ_BYTES // weigh(element))
            if len(entries) >= count or time.perf_counter() > deadline:
                return entries, False
        entries.append((None, cursor.snapshot()))
        return entries, True
    except BaseException as error:
        return [*entries, (Failure(error), None)], False


def _advance_cursor(number: int, count: int) -> tuple[int, Snapshot]:
    cursor = _cursors[number]
    return cursor.advance(count), cursor.snapshot()


def _close_cursor(number: int) -> None:
    _profilers.pop(number, None)
    if number in _cursors:
        _cursors.pop(number).close()

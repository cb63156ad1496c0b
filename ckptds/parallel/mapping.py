"""A function over elements, computed ahead by workers and handed on in order."""

from __future__ import annotations

import reprlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from ckptds.errors import WorkerError
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.profiling import Profiler, waiting
from ckptds.kernel.stage import Stage
from ckptds.parallel.ahead import AheadCursor, Entry, Producer
from ckptds.parallel.calls import Call
from ckptds.parallel.failures import Failure, TransportError, WorkerDied, retrying
from ckptds.parallel.pool import Pool, Pools, current
from ckptds.parallel.stopping import stoppable
from ckptds.parallel.weight import weigh
from ckptds.parallel.workers import Workers

_TASK_BYTES = 2 << 20
_LINGER = 0.005
"""How long, in seconds, an idle consumer waits for a task to fill before it sends off what there is."""
_WAY_OUT = "step over the element with advance(1) on the iterator or the loader"


def map_ahead(source: Stage, call: Call, workers: Workers, ctx: Context, state: Snapshot) -> Cursor[Any]:
    """A cursor that yields `call(element)` for the elements of `source`, and has the snapshots of `source`."""
    return AheadCursor(_MapProducer(source, stoppable(ctx), Mapper(call, workers, ctx)), state)


def map_rows(elements: Iterator[Any], call: Call, workers: Workers, ctx: Context) -> Iterator[Any]:
    """`call(element)` for each of `elements`, which are read in the caller's thread."""
    mapper = Mapper(call, workers, ctx)
    tasks: deque[_Task] = deque()
    more, take = True, waiting(ctx, _Task.take)
    try:
        while more or tasks:
            while more and len(tasks) < mapper.window:
                entries: list[Entry] = []
                try:
                    for element in islice(elements, mapper.size):
                        entries.append((element, None))
                    more = len(entries) == mapper.size
                except Exception as error:
                    entries.append((Failure(error), None))
                    more = False
                tasks.append(_Task(mapper, entries))
            task = tasks[0]
            while task.left:
                result, _ = take(task)
                if type(result) is Failure:
                    raise result.release()
                yield result
            tasks.popleft()
    finally:
        for task in tasks:
            task.closed = True


def _compute(call: Call, inputs: list[Any]) -> tuple[list[Any], float]:
    """What a worker does for a task: the results, up to and including the first `Failure`, and the seconds taken."""
    job = current.job
    results = []
    started = time.perf_counter()
    try:
        for result in call.each(inputs):
            results.append(result)
            if job is not None and job.closed:
                break
    except BaseException as error:
        results.append(Failure(error))
    return results, time.perf_counter() - started


class Mapper:
    """One cursor's use of a pool: it has inputs computed there, and learns how many make a good task."""

    def __init__(self, call: Call, workers: Workers, ctx: Context) -> None:
        self.call = call
        self.size = call.batch_size or 1
        """How many elements the next task should have."""
        self.window = 2 * workers.count + 1
        """How many tasks the consumer may be behind."""
        self.workers = workers
        self._ctx = ctx
        self._profiler = Profiler.find(ctx)
        self._pool: Pool | None = None
        # A task should take long enough to dwarf the cost of handing it over.
        self._seconds, self._most = (0.001, 32) if workers.executor == "thread" else (0.02, 128)

    @property
    def pool(self) -> Pool:
        if self._pool is None:
            self._pool = self._shared_pool()
        return self._pool

    def _shared_pool(self) -> Pool:
        pools, count, executor = Pools.of(self._ctx), self.workers.count, self.workers.executor

        def make() -> Pool:
            if executor == "thread":
                return Pool(pools, count)
            if isinstance(executor, str):
                from ckptds.parallel.processes import ProcessPool

                return ProcessPool(pools, count)
            from ckptds.parallel.executors import ExecutorPool

            return ExecutorPool(pools, count, executor)

        return pools.shared((Mapper, self.workers.key(self._ctx)), make)

    def compute(self, inputs: list[Any]) -> tuple[list[Any], float, int]:
        """The results, the seconds that they took and the bytes that travelled.

        If they do not come back as a whole, the inputs are sent singly, to find the one that is to blame.
        """
        if len(inputs) > 1:
            try:
                return self._send(inputs)
            except (WorkerDied, TransportError):
                pass
        results: list[Any] = []
        seconds, size = 0.0, 0
        try:
            for element in inputs:
                shown = partial(_show, element)
                [result], took, sent = retrying(partial(self._send, [element]), self.workers.name, shown, _WAY_OUT)
                results.append(result)
                seconds, size = seconds + took, size + sent
                if type(result) is Failure:
                    break
        except WorkerError as error:
            results.append(Failure(error))
        return results, seconds, size

    def _send(self, inputs: list[Any]) -> tuple[list[Any], float, int]:
        (results, seconds), size = self.pool.call(
            self.workers.name, _compute, self.call, inputs, shared=[self.call.kept]
        )
        if self._profiler:
            self._profiler.worked(self.workers.name, self.workers.count, seconds)
        return results, seconds, size

    def learn(self, element: Any, results: list[Any], seconds: float, size: int) -> None:
        """Size tasks by what this one cost. They grow only as they are used up, so a short read wastes little."""
        weight = max(weigh(element) + weigh(results[-1]), size // len(results))
        by_time = self._seconds * len(results) / max(seconds, 1e-9)
        size = int(min(self.size + len(results), self._most, by_time, _TASK_BYTES / weight))
        batch = self.call.batch_size or 1
        self.size = max(size // batch, 1) * batch


def _show(element: Any) -> str:
    return f"the element {reprlib.repr(element)}"


class _Task:
    """A run of entries whose elements one worker computes in one go. The last entry may hold END or a `Failure`."""

    closed = False

    def __init__(self, mapper: Mapper, entries: list[Entry]) -> None:
        self.left = deque(entries)
        """The entries that have not been taken."""
        self._mapper = mapper
        self._submit()

    def _submit(self) -> None:
        self._results: deque[Any] | None = None
        self._dropped = 0
        """How many entries were dropped before the results arrived."""
        self._done: SimpleQueue[tuple[list[Any], float, int]] = SimpleQueue()
        if inputs := [each for each, _ in self.left if each is not END and type(each) is not Failure]:
            self._mapper.pool.submit(partial(self._work, inputs))

    def take(self) -> Entry:
        """The next entry with its result, which may be a `Failure`, in place of its element."""
        element, state = self.left[0]
        if element is END or type(element) is Failure:
            return self.left.popleft()
        while not self._results:
            if self._results is not None:  # The work stopped at a failure, which has been dropped.
                self._submit()
            results, seconds, size = self._mapper.pool.pools.take(self._done)
            if self.closed:
                raise ValueError("the iterator is closed")
            self._mapper.learn(element, results, seconds, size)
            self._results = deque(results[self._dropped :])
        self.left.popleft()
        return self._results.popleft(), state

    def drop(self) -> Entry:
        """The next entry as it is, without waiting for its result."""
        if self._results:
            self._results.popleft()
        self._dropped += 1
        return self.left.popleft()

    def _work(self, inputs: list[Any]) -> None:
        if self.closed:
            return
        current.job = self
        try:
            done = self._mapper.compute(inputs)
        except BaseException as error:
            done = [Failure(error)], 0.0, 0
        current.job = None
        self._done.put(done)


class _MapProducer(Producer):
    """Its thread reads the source into `_loose`, and queues that as a task whenever there is enough for one.

    A source may block with a task half full, so the consumer sends it off too when it has nothing else to wait for.
    """

    def __init__(self, source: Stage, ctx: Context, mapper: Mapper) -> None:
        super().__init__(source, ctx, mapper.window - 1)  # The consumer has one more task in hand.
        self._mapper = mapper
        self._task = _Task(mapper, [])
        self._loose: deque[Entry] = deque()
        self._sending = threading.Lock()

    def step(self) -> None:
        size, snapshot, loose = self._mapper.size, self.source.snapshot, self._loose
        for element in self.source.elements:
            loose.append((element, snapshot()))
            size -= 1
            if not size or self.paused:
                break
        else:
            loose.append((END, snapshot()))
            self.finished = True
        self._send()

    def resume(self, *, awaited: bool = True) -> None:
        _ = self._mapper.pool  # Found here, since `fail` must not raise once the iterator has closed.
        super().resume()

    def fail(self, error: BaseException) -> None:
        self._loose.append((Failure(error), None))
        self._send()

    def _send(self) -> None:
        with self._sending:
            entries = [self._loose.popleft() for _ in range(len(self._loose))]
            if entries and not self.closed:
                self.queue.put(_Task(self._mapper, entries))

    def empty(self) -> bool:
        return not self._task.left and self.queue.empty()

    def near(self, count: int) -> bool:
        return count <= self.capacity * self._mapper.size

    def take(self) -> Entry:
        return (self._task if self._task.left else self._next_task()).take()

    def drop(self) -> Entry:
        return (self._task if self._task.left else self._next_task()).drop()

    def _next_task(self) -> _Task:
        self._task.closed = True
        while True:
            try:
                task: _Task = self.queue.get(timeout=_LINGER)
                break
            except Empty:
                self.pools.check_wait()
                self._send()
        self._task = task
        self.wake()
        return task

    def discard(self, queued: Any) -> None:
        queued.closed = True

    def close(self) -> None:
        self.closed = self.paused = self._task.closed = True
        self.drain()  # At once, so that workers take up no more of it while the source is waited for.
        super().close()

"""A loader's worker processes. As in torch, each has a number, and is given whole batches in turn."""

import math
import time
from queue import Empty, SimpleQueue
from typing import Any

from ckptds.errors import WorkerError
from ckptds.integrations.torch.dataloader.fetching import Cost, Fetch, Fetcher, Read
from ckptds.kernel.context import Context
from ckptds.kernel.profiling import Profiler, waiting
from ckptds.parallel.failures import Failure, TransportError, retrying
from ckptds.parallel.pool import POLL, Pools, current
from ckptds.parallel.processes import ProcessPool
from ckptds.parallel.requests import Program

_NAME = "DataLoader"
_WAY_OUT = "step over the batch with the loader's advance(1)"


class Job:
    """A batch that has been asked for."""

    closed = False
    started = math.inf
    """When its worker, having started and imported what it needs, took it up."""

    def __init__(self, worker: int, task: Fetch | Read) -> None:
        self.worker, self.task = worker, task
        self.done: SimpleQueue[Any] = SimpleQueue()


class Workers:
    """One cursor's use of the processes, which last as long as the loader. Without any, `result` does the work."""

    def __init__(self, fetcher: Fetcher, timeout: float, ctx: Context) -> None:
        self._fetcher, self._timeout = fetcher, timeout
        self._pools = Pools.of(ctx)
        self._profiler = Profiler.find(ctx)
        self._wait = waiting(ctx, Workers._result_from_worker)
        self._jobs: set[Job] = set()
        self._warm: dict[int, int] = {}
        """For each worker that has the fetcher: how many processes its pool had lost by then."""
        self._processes = [self._pool(number) for number in range(fetcher.num_workers)]
        program = Program(local=True)  # So that they see what has been changed in the dataset since the last pass.
        for pool in self._processes:
            pool.program = program

    def _pool(self, number: int) -> ProcessPool:
        return self._pools.shared((Workers, self._fetcher.num_workers, number), lambda: ProcessPool(self._pools, 1))

    def submit(self, worker: int, task: Fetch | Read) -> Job:
        job = Job(worker, task)
        if self._processes:
            self._jobs.add(job)
            self._processes[worker].submit(lambda: self._work(job))
        return job

    def result(self, job: Job) -> Any:
        if self._processes:
            return self._wait(self, job)
        if not self._profiler:
            return self._fetcher.make(job.task)
        return self._noted(*self._fetcher.make_timed(job.task))

    def _result_from_worker(self, job: Job) -> Any:
        asked = time.monotonic()
        while True:
            try:
                result = job.done.get(timeout=POLL)
                break
            except Empty:
                self._pools.check()
            if self._timeout and time.monotonic() > max(asked, job.started) + self._timeout:
                raise WorkerError(
                    f"DataLoader timed out after {self._timeout} seconds. Raise timeout, read on to try the batch "
                    f"again, or {_WAY_OUT}."
                )
        self._jobs.discard(job)
        if type(result) is Failure:
            raise result.release()
        return result

    def close(self) -> None:
        while self._jobs:
            self._jobs.pop().closed = True

    def _work(self, job: Job) -> None:
        if job.closed:
            return
        current.job = job
        try:
            job.done.put(retrying(lambda: self._send(job), _NAME, lambda: "one batch", _WAY_OUT))
        except TransportError as error:
            job.done.put(Failure(_explained(error)))
        except BaseException as error:
            job.done.put(Failure(error))
        current.job = None

    def _send(self, job: Job) -> Any:
        pool, fetcher = self._processes[job.worker], self._fetcher
        if self._timeout and self._warm.get(job.worker) != pool.deaths:
            job.started = math.inf
            pool.call(_NAME, bool, fetcher, shared=[fetcher])
            self._warm[job.worker] = pool.deaths
        job.started = time.monotonic()
        make: Any = Fetcher.make_timed if self._profiler else Fetcher.make
        result = pool.call(_NAME, make, fetcher, job.task, job.worker, shared=[fetcher])[0]
        return self._noted(*result) if self._profiler else result

    def _noted(self, batch: Any, cost: Cost) -> Any:
        assert self._profiler
        workers = len(self._processes)
        self._profiler.worked("dataset", workers, cost.loading, cost.samples)
        self._profiler.worked("collate_fn", workers, cost.collating, cost.batches)
        return batch


def _explained(error: TransportError) -> WorkerError:
    cause = error.__cause__ or error
    explained = WorkerError(
        f"DataLoader cannot send something to or from a worker: {type(cause).__name__}: {cause}. Workers are new "
        "processes, so the dataset, collate_fn, worker_init_fn and the batches are pickled. Open files, locks and "
        "connections in worker_init_fn or on first use in __getitem__, or pass num_workers=0."
    )
    explained.__cause__ = cause
    return explained

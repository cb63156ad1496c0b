"""Pools of threads, and how all those of one iterator stop.

`Pools.close` may run in a signal handler or a finalizer, and so between any two lines of any thread here. It therefore
takes no lock, and wakes threads through `SimpleQueue.put`, which is reentrant. Threads are daemons and are waited for
only for `GRACE`, because a user's function may never return.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from ckptds.kernel.context import CALLED_BACK, Context, Resources

T = TypeVar("T")

POLL = 0.05
"""How often, in seconds, a wait asks whether it is still wanted."""
GRACE = 0.5
"""How long, in seconds, closing waits for a thread."""


class Abandoned(BaseException):
    """Unwinds a thread whose results nobody wants any more."""


class _Current(threading.local):
    job: Any = None
    """The producer or task that this thread works for. Its waits end once `job.closed` is true."""


current = _Current()


class Pool:
    """Up to `count` threads, started on demand, that run jobs in order of arrival. A job must not raise.

    A job has the user's code run through `call`, which subclasses send elsewhere.
    """

    def __init__(self, pools: Pools, count: int) -> None:
        self.pools = pools
        self.threads: list[threading.Thread] = []
        self._serving: set[threading.Thread] = set()
        self._count = count
        self._closed = pools.closed
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.RLock()
        self._unfinished = 0
        self._resting = self._retired = False
        pools.add(self)

    @property
    def contended(self) -> bool:
        return self._unfinished > self._count

    def submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            if self._resting and not self._retired and threading.current_thread() not in self._serving:
                self._resting = False
            self._unfinished += 1
            self._jobs.put(job)
            if len(self._serving) < min(self._count, self._unfinished):
                thread = threading.Thread(target=self._serve, name="ckptds", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # The system's limit, or the interpreter is exiting.
                    if self._serving:
                        return
                    raise
                self._serving.add(thread)
                self.threads = [*filter(threading.Thread.is_alive, self.threads), thread]

    def call(self, name: str, function: Callable[..., T], *arguments: Any, shared: Sequence[Any] = ()) -> tuple[T, int]:
        """`function(*arguments)` for the stage `name`, and how many bytes travelled for it. Only a job may call this.

        `shared` are the user's functions among the arguments, which a worker is sent once and keeps.
        """
        return function(*arguments), 0

    def kill(self) -> None:
        """End the worker processes, if there are any, without waiting."""

    def reap(self) -> None:
        """Wait for the killed workers that no thread is talking to."""

    def rest(self) -> None:
        """Let each thread go once there is no job for it."""
        self._resting = True
        for _ in range(len(self._serving) + 1):  # One may be starting.
            self._jobs.put(None)

    def retire(self) -> None:
        """`rest` for good."""
        self._retired = True
        self.rest()

    def _serve(self) -> None:
        self.pools.resources.threads.add(threading.get_ident())
        try:
            self._run_jobs()
        finally:
            self.pools.resources.threads.discard(threading.get_ident())

    def _run_jobs(self) -> None:
        me = threading.current_thread()
        with self._lock:  # Ctrl-C may have kept `submit` from doing this.
            self._serving.add(me)
        while not self._closed.is_set():
            job = self._jobs.get()
            worked = job is not None and not self._closed.is_set()
            if job is not None and worked:
                job()
            del job
            with self._lock:
                self._unfinished -= worked
                if self._resting and self._unfinished < len(self._serving):
                    self._serving.discard(me)
                    return


class Pools:
    """Every pool of one iterator."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.closed = resources.closed
        self._pools: set[weakref.ref[Pool]] = set()
        self._pid = os.getpid()
        self._shared: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, ctx: Context) -> Pools:
        resources = ctx.resources
        return resources.get(("pools", os.getpid()), lambda: cls(resources))

    @property
    def inherited(self) -> bool:
        """This process is a fork of the one that has the threads."""
        return self._pid != os.getpid()

    def add(self, pool: Pool) -> None:
        self._pools.add(weakref.ref(pool, self._pools.discard))

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What all who name `key` use together. `make` must start nothing, since a race may discard its result."""
        return cast(T, self._shared.get(key) or self._shared.setdefault(key, make()))

    def check(self) -> None:
        """Raise if going on has become pointless."""
        if self.closed.is_set():
            raise ValueError("the iterator is closed")
        if current.job is not None and current.job.closed:
            raise Abandoned
        if self.inherited:
            raise RuntimeError("this iterator's workers stayed behind when the process forked. Make a new iterator.")

    def check_wait(self) -> None:
        """`check`, for a thread that has waited a while for a queue, which it may be the one to fill."""
        self.check()
        if current.job is not None and self.resources.is_reading():
            raise RuntimeError(CALLED_BACK)

    def take(self, queue: SimpleQueue[T]) -> T:
        while True:
            try:
                return queue.get(timeout=POLL)
            except Empty:
                self.check_wait()

    def rest(self) -> None:
        self._dismiss(POLL)

    def close(self) -> None:
        if not self.inherited:
            pools = self._all()
            for pool in pools:
                pool.kill()
            self._dismiss(GRACE)
            for pool in pools:
                pool.reap()
            self._shared.clear()

    def _all(self) -> list[Pool]:
        return [pool for ref in list(self._pools) if (pool := ref())]

    def _dismiss(self, patience: float) -> None:
        if self.inherited:
            return
        pools = self._all()
        threads = [thread for pool in pools for thread in pool.threads]
        for pool in pools:
            pool.rest()
        deadline = time.monotonic() + patience
        for thread in threads:
            if thread is not threading.current_thread() and not sys.is_finalizing():
                thread.join(max(0, deadline - time.monotonic()))

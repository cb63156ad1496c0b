"""One thread for the whole process, which looks at each busy iterator once a second."""

import _thread
import os
import threading
import weakref
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol

from ckptds.common.messages import log

PERIOD = 1.0


class Watcher(Protocol):
    def tick(self) -> bool:
        """Take a look, and say whether another will be needed."""


class _Ticker:
    """The thread ends when no watcher is left. Nothing here waits for a lock, since a signal handler may call it."""

    def __init__(self) -> None:
        self.watchers: dict[weakref.ref[Watcher], object] = {}
        self._running = threading.Lock()
        self._stops: SimpleQueue[None] = SimpleQueue()
        self._paused = False

    def add(self, watcher: Watcher) -> None:
        self.watchers[weakref.ref(watcher)] = object()
        self._start()

    def pause(self) -> None:
        """Python warns of a fork in a process that has threads."""
        self._paused = True
        if self._running.locked():
            self._stops.put(None)
            if self._running.acquire(timeout=PERIOD):
                self._running.release()

    def resume(self) -> None:
        self._paused = False
        self._start()

    def _start(self) -> None:
        if self.watchers and not self._paused and self._running.acquire(blocking=False):
            try:  # `threading.Thread` would make the caller wait for it to start, which costs more than a short run.
                _thread.start_new_thread(self._run, ())
            except RuntimeError:  # The system's limit, or the interpreter is exiting.
                self._running.release()

    def _run(self) -> None:
        try:
            while self.watchers and not self._paused:
                with suppress(Empty):
                    self._stops.get(timeout=PERIOD)
                    continue
                for reference, added in self.watchers.copy().items():
                    if not _tick(reference()) and self.watchers.get(reference) is added:
                        self.watchers.pop(reference, None)
        finally:
            self._running.release()
        self._start()


def _tick(watcher: Watcher | None) -> bool:
    try:
        return watcher is not None and watcher.tick()
    except Exception:
        log.debug("looking at an iterator failed", exc_info=True)
        return False


def _start_afresh() -> None:
    global _ticker
    _ticker = _Ticker()


def add(watcher: Watcher) -> None:
    """Call its `tick` now and then, for as long as it lives and asks for more."""
    _ticker.add(watcher)


_ticker = _Ticker()
os.register_at_fork(
    before=lambda: _ticker.pause(), after_in_parent=lambda: _ticker.resume(), after_in_child=_start_afresh
)

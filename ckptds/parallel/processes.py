"""A worker process as its parent sees it: started when first needed, and again whenever it has died.

A worker is a new interpreter, so it shares no lock with the parent's threads and never runs the main script. It leads
its own process group, which the terminal's Ctrl-C and a launcher's SIGTERM to the parent's group do not reach.
"""

from __future__ import annotations

import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import ExitStack, suppress

from ckptds.core.context import log
from ckptds.parallel.channel import Channel, new_block
from ckptds.parallel.pickling import Packet
from ckptds.parallel.requests import Request, WorkerError
from ckptds.parallel.threads import GRACE, POLL, Abandoned, Crew, current

STRIKES = 3
"""How many workers one element may kill, when it is all that they work on, before it is blamed."""
_FAILED_STARTS = 5
UNWANTED = 5.0
"""How long, in seconds, a worker may go on with work that nobody wants any more, before it is taken to be stuck."""
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from ckptds.parallel.child import main; main{}"


class WorkerDied(WorkerError):
    """The worker died before it had answered. The message says how."""


class _Child:
    """One life of a worker."""

    wanted_at = math.inf
    """When the request in progress was last known to be wanted."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        with _starting, ExitStack() as theirs, ExitStack() as ours:
            link, their_link = socket.socketpair()
            ours.enter_context(link).settimeout(POLL)
            theirs.enter_context(their_link)
            their_lifeline, lifeline = os.pipe()
            theirs.callback(os.close, their_lifeline)
            self._lifeline = ours.enter_context(open(lifeline, "wb", buffering=0))
            block = new_block()
            if block is not None:
                theirs.callback(os.close, block)
            self.channel = Channel(link, block, self._waiting)
            _children.add(self)
            descriptors = their_link.fileno(), their_lifeline, block
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT.format(descriptors), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[each for each in descriptors if each is not None],
                process_group=0,
            )
            ours.pop_all()

    def _waiting(self) -> None:
        if self._crew.closed.is_set() or self.process.poll() is not None:  # Its own children may hold the socket open.
            raise EOFError
        if current.task is not None and current.task.closed:
            if time.monotonic() > self.wanted_at + UNWANTED:
                raise Abandoned
        elif self.wanted_at != math.inf:
            self.wanted_at = time.monotonic()

    def kill(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def reap(self) -> str:
        """Wait a little for the process to end, and say how it did."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE)
        code = self.process.returncode
        if code is None:
            return "closed its connection"
        if code >= 0:
            return f"exited with status {code}"
        return f"was killed by {next((each.name for each in signal.Signals if each == -code), f'signal {-code}')}"

    def disconnect(self) -> None:
        self.channel.close()
        self._lifeline.close()


_children: weakref.WeakSet[_Child] = weakref.WeakSet()
_starting = threading.RLock()
"""Keeps a fork from inheriting descriptors that `_disown` does not know yet."""


def _disown() -> None:
    """A fork must not keep its parent's workers alive."""
    for child in list(_children):
        child.disconnect()
    _children.clear()
    _starting._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_disown)


class WorkerProcess:
    """`exchange` is for one thread at a time. `kill` and `close` are for any, once the crew is closed."""

    deaths = 0
    _child: _Child | None = None

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._talking = threading.Lock()
        crew.processes.append(self)

    @property
    def running(self) -> bool:
        return self._child is not None

    def exchange(self, request: Request) -> Packet:
        packet = request.pack()
        try:
            return self._exchange(packet, request.name)
        finally:
            if self._crew.closed.is_set():
                self.close()

    def _exchange(self, packet: Packet, name: str) -> Packet:
        with self._talking:
            child = self._child or self._start(name)
            child.wanted_at = time.monotonic()
            try:
                child.channel.send(packet)
                return child.channel.receive()
            except (EOFError, ConnectionError):
                how = self._bury(child)
            except BaseException:  # It may be in the middle of a packet.
                child.kill()
                self._bury(child)
                raise
        log.warning("worker %d of %s %s; replacing it and redoing its work", child.process.pid, name, how)
        raise WorkerDied(how)

    def _start(self, name: str) -> _Child:
        for _ in range(_FAILED_STARTS):
            self._crew.check()
            try:
                child = self._child = _Child(self._crew)
            except OSError as error:
                raise WorkerError(
                    f"{name} cannot start a worker: {error}. Ask for fewer workers, or use executor='thread'."
                ) from error
            try:
                child.channel.receive()
                return child
            except (EOFError, ConnectionError):
                how = self._bury(child)
            log.warning("worker %d of %s %s while starting; replacing it", child.process.pid, name, how)
        raise WorkerError(
            f"{name} cannot start a worker: {_FAILED_STARTS} in a row ended at once, and the last {how}. "
            f"Check that {sys.executable} can import ckptds, or use executor='thread'."
        )

    def _bury(self, child: _Child) -> str:
        self._child = None
        self.deaths += 1
        if self._crew.closed.is_set():
            child.kill()
        how = child.reap()
        child.kill()
        child.reap()
        child.disconnect()
        if self._crew.closed.is_set():
            raise ValueError("the iterator is closed") from None
        return how

    def kill(self) -> None:
        if child := self._child:
            child.kill()

    def close(self) -> None:
        if self._talking.acquire(False):  # Otherwise the thread that is talking finds the worker dead.
            try:
                child, self._child = self._child, None
                if child:
                    child.kill()
                    child.reap()
                    child.disconnect()
            finally:
                self._talking.release()

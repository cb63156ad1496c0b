"""A pool whose threads drive worker processes, which are started when first needed and replaced when they die.

A worker is a new interpreter, so it shares no lock with the parent's threads and never runs the main script. It leads
its own process group, which the terminal's Ctrl-C and a launcher's SIGTERM to the parent's group do not reach.
"""

from __future__ import annotations

import faulthandler
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from ckptds.common.messages import log
from ckptds.errors import WorkerError
from ckptds.parallel import channel
from ckptds.parallel.failures import WorkerDied
from ckptds.parallel.pickling import Packet
from ckptds.parallel.pool import GRACE, POLL, Abandoned, Pool, Pools, T, current
from ckptds.parallel.requests import Program, Request
from ckptds.parallel.segments import new_memory

_FAILED_STARTS = 5
UNWANTED = 5.0
"""How long, in seconds, a worker may go on with work that nobody wants any more, before it is taken to be stuck."""
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from ckptds.parallel.child import main; main{}"
_FLAGS = {
    "optimize": "O",
    "dont_write_bytecode": "B",
    "no_site": "S",
    "no_user_site": "s",
    "ignore_environment": "E",
    "isolated": "I",
    "safe_path": "P",
    "bytes_warning": "b",
}


class ProcessPool(Pool):
    """`call` takes an idle worker or starts one, so there are never more workers than threads."""

    deaths = 0
    """How many workers have been lost, with whatever they held."""

    def __init__(self, pools: Pools, count: int, program: Program | None = None) -> None:
        super().__init__(pools, count)
        self.program = program or Program(local=True)
        self.workers: set[_Worker] = set()
        self._idle: list[_Worker] = []

    def call(self, name: str, function: Callable[..., T], *arguments: Any, shared: Sequence[Any] = ()) -> tuple[T, int]:
        self.pools.check()
        return Request(name, function, arguments, shared, self.program).send(self._exchange)

    def _exchange(self, request: Request) -> Packet:
        packet = request.pack()
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = self._start(request.name)
        worker.wanted_at = time.monotonic()
        try:
            worker.channel.send(packet)
            reply = worker.channel.receive()
        except (EOFError, ConnectionError):
            how = self._bury(worker)
            log.warning("worker %d of %s %s; replacing it and redoing its work", worker.process.pid, request.name, how)
            raise WorkerDied(how) from None
        except BaseException:  # It may be in the middle of a packet.
            worker.kill()
            self._bury(worker)
            raise
        self._idle.append(worker)
        if self.pools.closed.is_set():
            self.reap()
        return reply

    def _start(self, name: str) -> _Worker:
        for _ in range(_FAILED_STARTS):
            self.pools.check()
            try:
                worker = _Worker(self.pools)
            except OSError as error:
                raise WorkerError(
                    f"{name} cannot start a worker: {error}. Ask for fewer workers, or use executor='thread'."
                ) from error
            self.workers.add(worker)
            try:
                worker.channel.receive()
                return worker
            except (EOFError, ConnectionError):
                how = self._bury(worker)
            log.warning("worker %d of %s %s while starting; replacing it", worker.process.pid, name, how)
        raise WorkerError(
            f"{name} cannot start a worker: {_FAILED_STARTS} in a row ended at once, and the last {how}. "
            f"Check that {sys.executable} can import ckptds, or use executor='thread'."
        )

    def _bury(self, worker: _Worker) -> str:
        """Clear up after a worker that has stopped answering, and say how it ended."""
        self.deaths += 1
        if self.pools.closed.is_set():
            worker.kill()
        how = worker.reap()
        self._end(worker)
        if self.pools.closed.is_set():
            raise ValueError("the iterator is closed") from None
        return how

    def _end(self, worker: _Worker) -> None:
        worker.kill()
        worker.reap()
        worker.disconnect()
        self.workers.discard(worker)

    def rest(self) -> None:
        self.program.refresh()
        super().rest()

    def kill(self) -> None:
        for worker in list(self.workers):
            worker.kill()

    def reap(self) -> None:
        with suppress(IndexError):  # A thread that is talking to a worker finds it dead, and buries it.
            while True:
                self._end(self._idle.pop())


class _Worker:
    """One worker process, as its parent sees it."""

    wanted_at = math.inf
    """When the request in progress was last known to be wanted."""

    def __init__(self, pools: Pools) -> None:
        self._pools = pools
        with _starting, ExitStack() as theirs, ExitStack() as ours:
            link, their_link = socket.socketpair()
            ours.enter_context(link).settimeout(POLL)
            theirs.enter_context(their_link)
            their_lifeline, lifeline = os.pipe()
            theirs.callback(os.close, their_lifeline)
            self._lifeline = ours.enter_context(open(lifeline, "wb", buffering=0))
            block = new_memory(channel.BLOCK_BYTES)
            if block is not None:
                theirs.callback(os.close, block)
            self.channel = channel.Channel(link, block, self._waiting, parent=True)
            _workers.add(self)
            descriptors = their_link.fileno(), their_lifeline, block
            self.process = subprocess.Popen(
                [sys.executable, *_interpreter_options(), "-c", _BOOT.format(descriptors), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[each for each in descriptors if each is not None],
                process_group=0,
            )
            ours.pop_all()

    def _waiting(self) -> None:
        if self._pools.closed.is_set() or self.process.poll() is not None:  # Its own children may hold the socket open.
            raise EOFError
        if current.job is not None and current.job.closed:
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


def _interpreter_options() -> list[str]:
    """Those of this interpreter that change what a function does or shows."""
    flags = sys.flags
    options = [f"-{letter * count}" for name, letter in _FLAGS.items() if (count := int(getattr(flags, name)))]
    options += [f"-W{each}" for each in sys.warnoptions]
    options += [f"-Xutf8={flags.utf8_mode}", f"-Xint_max_str_digits={sys.get_int_max_str_digits()}"]
    return options + ["-Xdev"] * flags.dev_mode + ["-Xfaulthandler"] * faulthandler.is_enabled()


_workers: weakref.WeakSet[_Worker] = weakref.WeakSet()
_starting = threading.RLock()
"""Keeps a fork from inheriting descriptors that `_disown` does not know yet."""


def _disown() -> None:
    """A fork must not keep its parent's workers alive."""
    global _starting
    _starting = threading.RLock()
    for worker in list(_workers):
        worker.disconnect()
    _workers.clear()


os.register_at_fork(
    before=lambda: _starting.acquire(), after_in_parent=lambda: _starting.release(), after_in_child=_disown
)

"""The whole life of a worker process: answer requests until the parent goes."""

import ctypes
import fcntl
import logging
import os
import signal
import socket
import sys
import threading
import warnings
from collections import deque
from contextlib import suppress
from typing import Any

from ckptds.common import progress
from ckptds.common.messages import log
from ckptds.errors import CheckpointWarning
from ckptds.parallel import workers
from ckptds.parallel.channel import Channel
from ckptds.parallel.pickling import Packet
from ckptds.parallel.requests import WARNING, answer

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _LogLines(logging.Handler):
    """Keeps a worker's log lines and our warnings for its parent."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[tuple[int, str]] = deque()
        self._show = warnings.showwarning

    def showwarning(self, message: Any, category: type[Warning], *where: Any, **options: Any) -> None:
        if issubclass(category, CheckpointWarning):
            self._lines.append((WARNING, str(message)))
        else:
            self._show(message, category, *where, **options)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, self.format(record)))

    def take(self) -> list[tuple[int, str]]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


def main(link: int, lifeline: int, block: int | None) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the parent's to handle.
    workers.in_worker = progress.quiet = True
    _die_with_parent(lifeline)
    for descriptor in (link, lifeline):
        os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=link)
    connection.setblocking(True)
    channel = Channel(connection, block, parent=False)
    if block is not None:
        os.close(block)
    _keep_freed_memory()
    lines = _LogLines()
    log.addHandler(lines)
    log.propagate = False
    warnings.showwarning = lines.showwarning
    with suppress(EOFError, ConnectionError):
        channel.send(Packet(b"", []))
        while True:
            reply = answer(channel.receive(), lines.take)
            for stream in (sys.stdout, sys.stderr):  # A worker ends by SIGKILL, which flushes nothing.
                with suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            channel.send(reply)
            del reply
    _die()


def _keep_freed_memory() -> None:
    """glibc would hand each task's results back to the kernel, and faulting those pages in again costs several times as
    much as sending them. What it keeps is memory that the next task needs anyway.
    """
    with suppress(AttributeError):  # Other C libraries have no such call.
        mallopt = ctypes.CDLL(None).mallopt
        for size in (32 << 20, 256 << 20):  # Older versions refuse the second.
            mallopt(_M_MMAP_THRESHOLD, size)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def _die() -> None:
    os.killpg(0, signal.SIGKILL)


def _die_with_parent(lifeline: int) -> None:
    """Only the parent holds the other end of this pipe, and it never writes."""
    if hasattr(fcntl, "F_SETSIG"):  # The kernel does it, even while a function holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return

    def watch() -> None:
        os.read(lifeline, 1)
        _die()

    threading.Thread(target=watch, daemon=True).start()

"""The whole life of a worker process: answer requests until the parent goes."""

import fcntl
import os
import signal
import socket
import sys
import threading
from contextlib import suppress

from ckptds.core.context import log
from ckptds.parallel.channel import Channel
from ckptds.parallel.pickling import Packet
from ckptds.parallel.requests import Logbook, answer


def main(link: int, lifeline: int, block: int | None) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the parent's to handle.
    _die_with_parent(lifeline)
    for descriptor in (link, lifeline):
        os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=link)
    connection.setblocking(True)
    channel = Channel(connection, block)
    if block is not None:
        os.close(block)
    # Freeing one large block teaches glibc to keep freed memory. It would otherwise hand each chunk's results back to
    # the kernel, and faulting those pages in again costs several times as much as sending them.
    bytes(16 << 20)
    logbook = Logbook()
    log.addHandler(logbook)
    log.propagate = False
    with suppress(EOFError, ConnectionError):
        channel.send(Packet(b"", []))
        while True:
            reply = answer(channel.receive(), logbook.take)
            for stream in (sys.stdout, sys.stderr):  # A worker ends by SIGKILL, which flushes nothing.
                with suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            channel.send(reply)
            del reply
    _die()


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

"""Packets between a parent and one worker process, which take turns.

Large buffers go through a block of shared memory that belongs to the parent. It has no name and is not in /dev/shm, so
the kernel frees it with the last process that maps it. The receiver copies buffers out at once: elements own private
memory however long they are held, and the block is free for the next packet. What does not fit goes by the socket.
"""

from __future__ import annotations

import mmap
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from ckptds.parallel.pickling import Packet

BLOCK_BYTES = 64 << 20
"""Only the pages that have been written take up memory."""
_HEAD = struct.Struct("qq")


def new_block() -> int | None:
    """The descriptor of a block, where the system has such memory."""
    with suppress(AttributeError, OSError):
        descriptor = os.memfd_create("ckptds")
        try:
            os.ftruncate(descriptor, BLOCK_BYTES)
            return descriptor
        except OSError:
            os.close(descriptor)
    return None


class Channel:
    """Raises `EOFError` or `ConnectionError` once the other side is gone. Each socket timeout calls `waiting`."""

    def __init__(self, link: socket.socket, block: int | None, waiting: Callable[[], None] = lambda: None) -> None:
        self._link = link
        self._waiting = waiting
        self._block = memoryview(bytearray() if block is None else mmap.mmap(block, 0))

    def send(self, packet: Packet) -> None:
        parts = [memoryview(packet.body), *packet.buffers]
        head = _HEAD.pack(len(parts), len(parts[0]))
        head += struct.pack(f"{len(packet.buffers)}q", *map(len, packet.buffers))
        used, rest = 0, []
        for part in parts:
            if used + len(part) <= len(self._block):
                self._block[used : used + len(part)] = part
                used += len(part)
            else:
                rest.append(part)
        for part in [memoryview(head), *rest]:
            while part:
                try:
                    part = part[self._link.send(part, getattr(socket, "MSG_NOSIGNAL", 0)) :]
                except TimeoutError:
                    self._waiting()

    def receive(self) -> Packet:
        count, first = _HEAD.unpack(self._read(_HEAD.size))
        used, parts = 0, []
        for size in (first, *struct.unpack(f"{count - 1}q", self._read(8 * (count - 1)))):
            if used + size <= len(self._block):
                parts.append(bytearray(self._block[used : used + size]))
                used += size
            else:
                parts.append(self._read(size))
        return Packet(parts[0], parts[1:])

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            try:
                count = self._link.recv_into(rest)
            except TimeoutError:
                self._waiting()
                continue
            if not count:
                raise EOFError
            rest = rest[count:]
        return data

    def close(self) -> None:
        self._link.close()
        self._block = memoryview(bytearray())

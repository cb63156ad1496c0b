"""Packets between a parent and one worker process, which take turns.

A packet's parts go by one of three ways. A worker lends the largest as segments. Others go through one block of shared
memory, out of which the receiver copies them at once, so that it is free for the next packet. What does not fit there
goes by the socket.
"""

from __future__ import annotations

import errno
import mmap
import os
import socket
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from ckptds.parallel import segments
from ckptds.parallel.pickling import Packet

BLOCK_BYTES = 64 << 20
"""Only the pages that have been written take up memory."""
_HEAD = struct.Struct("qqq")
"""The number of parts, of segments that are given back, and of segments that the reply may lend."""
_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """Raises `EOFError` or `ConnectionError` once the other side is gone. Each socket timeout calls `waiting`."""

    def __init__(
        self, link: socket.socket, block: int | None, waiting: Callable[[], None] = lambda: None, *, parent: bool
    ) -> None:
        self._link = link
        self._waiting = waiting
        self._block = memoryview(bytearray() if block is None else mmap.mmap(block, 0))
        self._parent = parent
        self._borrower = segments.Borrower()
        self._lender = segments.Lender()
        self._may_lend = 0

    def send(self, packet: Packet) -> None:
        parts = [memoryview(packet.body), *packet.buffers]
        table = array("q")  # For each part its size and its segment's number, or 0. Then the segments that come back.
        descriptors: list[int] = []
        used, rest = 0, []
        for index, part in enumerate(parts):
            large = index and len(part) >= segments.SMALLEST and len(descriptors) < self._may_lend
            segment = self._lender.lend(part) if large else None
            table.extend((len(part), segment.number if segment else 0))
            if segment:
                descriptors.append(segment.descriptor)
            elif used + len(part) <= len(self._block):
                self._block[used : used + len(part)] = part
                used += len(part)
            else:
                rest.append(part)
        self._lender.trim(2 + len(descriptors))
        released = self._borrower.released()
        table.extend(released)
        head = _HEAD.pack(len(parts), len(released), segments.room() if self._parent else 0)
        self._write(memoryview(head + table.tobytes()), descriptors)
        for part in rest:
            self._write(part)

    def receive(self) -> Packet:
        descriptors = array("i")
        try:
            count, released, self._may_lend = _HEAD.unpack(self._read_head(descriptors))
            table = array("q", self._read(8 * (2 * count + released)))
            for number in table[2 * count :]:
                self._lender.take_back(number)
            return self._read_parts(table[: 2 * count : 2], table[1 : 2 * count : 2], descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _read_parts(self, sizes: Sequence[int], numbers: Sequence[int], descriptors: Sequence[int]) -> Packet:
        if sum(map(bool, numbers)) > len(descriptors):  # The kernel drops those for which there is no room.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        lent = iter(descriptors)
        parts: list[Any] = []
        used = 0
        for size, number in zip(sizes, numbers, strict=True):
            if number:
                parts.append(self._borrower.map(number, next(lent), size))
            elif used + size <= len(self._block):
                parts.append(bytearray(self._block[used : used + size]))
                used += size
            else:
                parts.append(self._read(size))
        return Packet(parts[0], parts[1:])

    def _write(self, data: memoryview, descriptors: Sequence[int] = ()) -> None:
        enclosed = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
        while data:
            try:
                data = data[self._link.sendmsg([data], enclosed, _QUIETLY) :]
                enclosed = []
            except TimeoutError:
                self._waiting()

    def _read_head(self, descriptors: array[int]) -> bytes:
        space = socket.CMSG_SPACE(descriptors.itemsize * segments.MOST_AT_ONCE)
        while True:
            try:
                head, enclosed, _, _ = self._link.recvmsg(_HEAD.size, space, getattr(socket, "MSG_CMSG_CLOEXEC", 0))
                break
            except TimeoutError:
                self._waiting()
        for _, _, data in enclosed:
            descriptors.frombytes(data)
        return head + self._read(_HEAD.size - len(head))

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

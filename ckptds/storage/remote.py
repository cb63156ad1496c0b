"""A file behind a URL."""

import io
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from ckptds.storage import clients
from ckptds.storage.ahead import ReadAhead
from ckptds.storage.clients import Client, Entry, Piece, changed
from ckptds.storage.stored import HEAD_SIZE, Stored, StoredStream
from ckptds.storage.tasks import Task, side_by_side

_LONGEST_STRIDE = 16
"""Reads count as a sequence if each lies at most this many of its own lengths after the last."""


class Range:
    """A request whose first try may be made in the background. Retries are left to the thread that wants the bytes."""

    def __init__(self, client: Client, offset: int, count: int, *, early: bool = False) -> None:
        self.client, self.offset, self.end = client, offset, offset + count
        self._first = Task(lambda: self._try(clients.STALL_SECONDS)) if early and client.parallel else None

    def _try(self, patience: float) -> Piece:
        return self.client.try_piece(self.offset, self.end - self.offset, patience)

    def piece(self) -> Piece:
        def attempt(patience: float) -> Piece:
            first, self._first = self._first, None
            return first.result() if first else self._try(patience)

        return self.client.patiently("read", attempt)

    def cancel(self) -> None:
        if self._first:
            self._first.cancel()


class Remote(Stored):
    """Asks for each range in a request of its own, so that no connection has to outlive a pause or an error.

    Every reply must be of the object that the first was of, or of `entry` if that is given.
    """

    longest_step = 2**22
    read_before = 0
    """How many bytes of the files before this one were read in sequence."""

    def __init__(self, client: Client, start: Piece, entry: Entry | None = None) -> None:
        super().__init__(client.url)
        self.client, self.remote = client, client.parallel
        self.entry = entry or start.entry
        self.size, self.version = self.entry.size or 0, self.entry.version
        self.start = self.checked(start).data
        """The first bytes of the file: at least its head."""
        self._lock = threading.Lock()
        self._ahead: ReadAhead | None = None
        self._last_end = self._streak = 0

    def checked(self, piece: Piece) -> Piece:
        versions = {piece.entry.version, self.entry.version} - {""}
        if piece.entry.size != self.size or len(versions) > 1:
            raise changed(self.path)
        return piece

    def range(self, offset: int, count: int, early: bool) -> Range:
        return Range(self.client, offset, count, early=early)

    def fetch(self, offset: int, count: int) -> bytes:
        if offset + count > len(self.start) and self._lock.acquire(blocking=False):
            try:
                if ahead := self._in_sequence(offset, count):
                    return bytes(ahead.read(offset, count))
            finally:
                self._lock.release()
        return self.exactly(offset, count)

    def exactly(self, offset: int, count: int) -> bytes:
        """Those bytes, in one request for no others."""
        if min(offset + count, self.size) <= len(self.start):
            return self.start[offset : offset + count]
        piece = self.checked(Range(self.client, offset, count).piece())
        return piece.data[offset - piece.offset :][:count]

    def _in_sequence(self, offset: int, count: int) -> ReadAhead | None:
        if self._ahead and self._ahead.reaches(offset):
            return self._ahead
        self._streak = self._streak + 1 if 0 <= offset - self._last_end <= _LONGEST_STRIDE * count else 0
        self._last_end = offset + count
        if self._streak < 3:
            return None
        self._ahead = self._ahead or ReadAhead(self)
        return self._ahead

    def read_each(self, offsets: Iterable[int], count: int) -> Iterator[bytes]:
        if not self.remote:
            return (self.exactly(offset, count) for offset in offsets)
        return side_by_side(lambda offset: self.exactly(offset, count), offsets)

    def buffered(self) -> io.BufferedReader:
        return io.BufferedReader(_RemoteStream(self), 8 * HEAD_SIZE)

    def close(self) -> None:
        if ahead := self._ahead:
            ahead.close()
        self._ahead = None
        self.client.close()


class _RemoteStream(StoredStream):
    def __init__(self, remote: Remote) -> None:
        super().__init__(remote)
        self._ahead = ReadAhead(remote, remote.prepare_next, remote.read_before)

    def readinto(self, buffer: Any) -> int:
        data = self._ahead.read(self.position, len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def close(self) -> None:
        self._ahead.close()
        super().close()

"""Fetching the ranges of a remote file that a reader is about to want."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Protocol

from ckptds.storage.clients import Piece

FIRST_WINDOW = 2**20
"""How far ahead a reader starts out. That grows with what it has read in sequence, so little is ever wasted."""
LONGEST_WINDOW = 32 * 2**20
ALL_WINDOWS = 512 * 2**20
"""The readers of a process share this."""
_AFTER_A_JUMP = 2**16

_readers: "weakref.WeakSet[ReadAhead]" = weakref.WeakSet()


class Pending(Protocol):
    offset: int
    end: int

    def piece(self) -> Piece: ...

    def cancel(self) -> None: ...


class Source(Protocol):
    size: int
    start: bytes

    def range(self, offset: int, count: int, early: bool) -> Pending: ...

    def checked(self, piece: Piece) -> Piece: ...


def window_after(passed: int) -> int:
    """How many bytes to have on their way, for a reader that has read `passed` in sequence."""
    share = max(ALL_WINDOWS // max(len(_readers), 1), 2 * _AFTER_A_JUMP)
    return min(max(FIRST_WINDOW, 8 * passed), LONGEST_WINDOW, share)


def range_size(window: int) -> int:
    return max(window // 4, min(window, FIRST_WINDOW) // 2)


class ReadAhead:
    """For one thread at a time. `beyond(passed)` is called whenever the window has reached the end of the file."""

    def __init__(self, source: Source, beyond: Callable[[int], None] | None = None, read_before: int = 0) -> None:
        self._source, self._beyond = source, beyond
        self._offset, self._data = 0, memoryview(source.start)
        self._pending: deque[Pending] = deque()
        self._passed = read_before + len(source.start)
        if read_before or len(source.start) == source.size:
            self._fill(len(source.start))

    def reaches(self, offset: int) -> bool:
        """Whether `offset` is fetched, is on its way, or is not far beyond that."""
        end = self._pending[-1].end if self._pending else self._offset + len(self._data)
        return self._offset <= offset <= end + _AFTER_A_JUMP

    def read(self, offset: int, count: int) -> memoryview:
        """Up to `count` bytes, and none only at the end of the file."""
        if not 0 <= offset - self._offset < len(self._data):
            if offset < len(self._source.start) or offset >= self._source.size:
                return memoryview(self._source.start)[offset : offset + count]
            self._move(offset, count)
        return self._data[offset - self._offset :][:count]

    def _move(self, offset: int, count: int) -> None:
        in_sequence, pending = self.reaches(offset), self._pending
        while pending and not pending[0].offset <= offset < pending[0].end:
            pending.popleft().cancel()
        if not in_sequence:
            self._passed = 0
        if pending:
            wanted = pending.popleft()
        else:
            size = max(count + _AFTER_A_JUMP, range_size(window_after(self._passed)) * in_sequence)
            wanted = self._source.range(offset, min(size, self._source.size - offset), in_sequence)
        if in_sequence:
            self._fill(wanted.end)
        piece = self._source.checked(wanted.piece())
        self._offset, self._data = piece.offset, memoryview(piece.data)
        self._passed += len(piece.data)

    def _fill(self, start: int) -> None:
        _readers.add(self)
        window, size = window_after(self._passed), self._source.size
        end = self._pending[-1].end if self._pending else start
        while end < min(start + window, size):
            self._pending.append(self._source.range(end, min(range_size(window), size - end), True))
            end = self._pending[-1].end
        if end >= size and self._beyond:
            self._beyond(self._passed + size - start)

    def close(self) -> None:
        _readers.discard(self)
        while self._pending:
            self._pending.pop().cancel()

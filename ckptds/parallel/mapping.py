"""A function over elements, computed ahead by workers and handed on in order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from queue import Empty
from typing import Any, NamedTuple

from ckptds.core.context import Context
from ckptds.core.cursor import END, Cursor, Hole
from ckptds.core.layout import Snapshot
from ckptds.core.stage import Stage
from ckptds.parallel.ahead import AheadCursor, Entry, Failure, LocalFeed
from ckptds.parallel.chunks import Call, Chunk, Sender
from ckptds.parallel.threads import Pool
from ckptds.parallel.workers import Workers

_MOST_HOLES = 4096
"""How many holes may go with one chunk, so that an input of nothing else cannot fill the memory."""
_LINGER = 0.005
"""How long, in seconds, an idle consumer waits for a chunk to fill before it sends off what there is."""
_NO_INPUT = (Hole, Failure)


def map_ahead(source: Stage, call: Call, workers: Workers, ctx: Context, state: Snapshot) -> Cursor[Any]:
    """A cursor that yields `call(element)` for the elements of `source`, and has the snapshots of `source`."""
    return AheadCursor(_MapFeed(source, ctx, call, workers), state)


def map_rows(elements: Iterator[Any], call: Call, workers: Workers, ctx: Context) -> Iterator[Any]:
    """`call(element)` for each of `elements`, which are read in the caller's thread."""
    sender = Sender(call, workers, ctx)
    ahead: deque[tuple[list[Any], Chunk]] = deque()
    more = True
    try:
        while more or ahead:
            while more and len(ahead) < sender.team.window:
                read, more = _read_chunk(elements, sender.size)
                ahead.append((read, Chunk(sender, [each for each in read if type(each) not in _NO_INPUT])))
            read, chunk = ahead[0]
            for element in read:
                result = element if type(element) in _NO_INPUT else chunk.take()
                if type(result) is Failure:
                    raise result.release()
                yield result
            ahead.popleft()
    finally:
        for _, chunk in ahead:
            chunk.close()


def _read_chunk(elements: Iterator[Any], size: int) -> tuple[list[Any], bool]:
    """Enough elements for a chunk, and whether more may follow."""
    read = []
    try:
        for element in elements:
            read.append(element)
            size -= type(element) is not Hole
            if not size or len(read) >= _MOST_HOLES:
                return read, True
    except Exception as error:
        read.append(Failure(error))
    return read, False


class _Sent(NamedTuple):
    entries: deque[Entry]
    chunk: Chunk


class _MapFeed(LocalFeed):
    """Its thread reads the source into `_loose`, and sends that off to the team whenever it makes a chunk.

    A source may block with a chunk half full, so the consumer sends it off too when it has nothing else to wait for.
    """

    _sender: Sender
    _chunk: Chunk | None = None

    def __init__(self, source: Stage, ctx: Context, call: Call, workers: Workers) -> None:
        super().__init__(source, ctx)
        self._call = call
        self._workers = workers
        self._loose: deque[Entry] = deque()
        self._entries: deque[Entry] = deque()
        self._sending = threading.Lock()

    def find_pool(self) -> Pool:
        self._sender = Sender(self._call, self._workers, self.ctx)
        self.capacity = self._sender.team.window - 1  # The consumer has one more chunk in hand.
        return super().find_pool()

    def step(self) -> None:
        size, snapshot, loose = self._sender.size, self.source.snapshot, self._loose
        for count, element in enumerate(self.source.elements, 1):
            loose.append((element, snapshot()))
            size -= type(element) is not Hole
            if not size or count >= _MOST_HOLES or self.paused:
                break
        else:
            loose.append((END, snapshot()))
            self.finished = True
        self._send()

    def fail(self, error: BaseException) -> None:
        self._loose.append((Failure(error), None))
        self._send()

    def _send(self) -> None:
        with self._sending:
            entries = deque(self._loose.popleft() for _ in range(len(self._loose)))
            if entries and not self.closed:
                inputs = [each for each, _ in entries if type(each) not in _NO_INPUT and each is not END]
                self.queue.put(_Sent(entries, Chunk(self._sender, inputs)))

    def empty(self) -> bool:
        return not self._entries and self.queue.empty()

    def near(self, count: int) -> bool:
        return count <= self.capacity * self._sender.size

    def take(self) -> Entry:
        if not self._entries:
            self._next_chunk()
        element, state = entry = self._entries.popleft()
        if type(element) in _NO_INPUT or element is END:
            return entry
        assert self._chunk is not None
        return self._chunk.take(), state

    def drop(self) -> Entry:
        if not self._entries:
            self._next_chunk()
        element, _ = entry = self._entries.popleft()
        if type(element) not in _NO_INPUT and element is not END:
            assert self._chunk is not None
            self._chunk.drop()
        return entry

    def _next_chunk(self) -> None:
        if self._chunk is not None:
            self._chunk.close()
        while True:
            try:
                self._entries, self._chunk = self.queue.get(timeout=_LINGER)
                break
            except Empty:
                self.crew.check()
                self._send()
        self.wake()

    def discard(self, queued: Any) -> None:
        queued.chunk.close()

    def close(self) -> None:
        self.closed = self.paused = True
        if self._chunk is not None:
            self._chunk.close()
        self.drain()  # At once, so that workers take up no more of it while the source is waited for.
        super().close()

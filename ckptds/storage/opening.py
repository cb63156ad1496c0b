"""Opening a path or a URL: from the disk, from the cache or by requests, and with the next files on their way."""

import fcntl
import io
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from ckptds.storage.access import DEFAULT_ACCESS, Access
from ckptds.storage.ahead import LONGEST_WINDOW, range_size, window_after
from ckptds.storage.clients import Client, Entry, Piece
from ckptds.storage.connecting import client_for
from ckptds.storage.remote import Range, Remote
from ckptds.storage.shard_cache import ShardCache
from ckptds.storage.stored import HEAD_SIZE, Local, Stored
from ckptds.storage.tasks import Task, side_by_side
from ckptds.storage.urls import is_url, unsigned

_MOST_FILES_AHEAD = 16
_DOWNLOADS_AT_ONCE = 4


def open_stored(path: str, access: Access = DEFAULT_ACCESS) -> Stored:
    return Opener([path], access).open(0)


class _HeadStart(NamedTuple):
    """The first bytes of a file that is not open yet, and how much was read in sequence before it."""

    start: Range | Piece | None
    files: int = 0
    bytes: int = 0


class Opener:
    """Opens the files of one list. A remote file must stay as it was when it was first opened."""

    def __init__(self, paths: Sequence[str], access: Access) -> None:
        self._paths, self._access = paths, access
        self._cache = ShardCache(access.cache_dir, access.cache_size) if access.cache_dir else None
        self._entries: dict[int, Entry] = {}
        self._copied: set[int] = set()
        self._pid = -1

    def _enter_this_process(self) -> None:
        """A fork inherits neither the threads that hold locks nor the requests on their way."""
        self._head_starts: dict[int, _HeadStart] = {}
        self._lock, self._downloads = threading.Lock(), threading.Semaphore(_DOWNLOADS_AT_ONCE)
        self._pid = os.getpid()

    def open(self, number: int, *, briefly: bool = False, first: int = HEAD_SIZE) -> Stored:
        """`briefly` fetches nothing ahead and copies nothing to the cache. `first` bytes come in the first request."""
        path = self._paths[number]
        if not is_url(path):
            return Local(path)
        if self._pid != os.getpid():
            self._enter_this_process()
        client = client_for(path, self._access)
        ahead = (None if briefly else self._head_starts.pop(number, None)) or _HeadStart(None)
        stored = self._copy(number, client, fill=not briefly) or self._remote(number, client, ahead.start, first)
        if isinstance(stored, Remote):
            stored.read_before = ahead.bytes
        else:
            self._copied.add(number)
        if client.parallel and not briefly:
            stored.prepare_next = partial(self._prepare, number + 1, stored.size, ahead.files + 1)
        return stored

    def is_copied(self, number: int) -> bool:
        """Whether the file has been found in the cache."""
        return number in self._copied

    def hand_on(self, number: int, stored: Stored) -> None:
        """Let the next `open` start from the bytes that `stored` has."""
        if isinstance(stored, Remote):
            self._head_starts[number] = _HeadStart(Piece(stored.entry, 0, stored.start))

    def noted(self, number: int, what: Hashable, size: int, find: Callable[[], bytes]) -> bytes:
        """`find()`, which reads a little of a file, unless the cache has its result for the file as it is now."""
        path = self._paths[number]
        key = self._cache and is_url(path) and self._key(number, client_for(path, self._access))
        return self._cache.note((key, what), size, find) if self._cache and key else find()

    def _remote(
        self, number: int, client: Client, start: Range | Piece | None = None, first: int = HEAD_SIZE
    ) -> Remote:
        piece = start if isinstance(start, Piece) else (start or Range(client, 0, max(first, HEAD_SIZE))).piece()
        entry = self._entries.setdefault(number, piece.entry)
        return Remote(client, piece, piece.entry if entry.size is None else entry)

    def _prepare(self, first: int, likely_size: int, files: int, passed: int) -> None:
        """Start to fetch the next files: twice as many as were read in sequence, if they fit in the window."""
        window = window_after(passed)
        fitting = 1 + (LONGEST_WINDOW if self._cache else window) // max(likely_size, 1)
        with self._lock:
            for number in range(first, len(self._paths))[: min(2 * files, fitting, _MOST_FILES_AHEAD)]:
                if is_url(path := self._paths[number]):
                    start = self._head_starts.get(number) or _HeadStart(self._begin(number, path, window // 2))
                    self._head_starts[number] = start._replace(files=files, bytes=passed)

    def _begin(self, number: int, url: str, count: int) -> Range | None:
        with suppress(Exception):  # It will happen again, in that file's turn.
            client = client_for(url, self._access)
            if not self._cache:
                return Range(client, 0, count, early=True)
            Task(partial(self._download, number, client))
        return None

    def _download(self, number: int, client: Client) -> None:
        if copy := self._copy(number, client, fill=True):
            copy.close()

    def _key(self, number: int, client: Client) -> tuple[str, int, str] | None:
        """What tells this version of the file from all else in the cache, if the store says enough for that."""
        if not client.parallel:
            return None
        if number not in self._entries and (found := client.entry()):
            self._entries.setdefault(number, found)
        if (entry := self._entries.get(number)) is None or entry.size is None:
            return None
        return unsigned(client.url), entry.size, entry.version or self._remote(number, client).stamp.hex()

    def _copy(self, number: int, client: Client, *, fill: bool) -> Stored | None:
        if self._cache is None or (key := self._key(number, client)) is None:
            return None
        remote, size = partial(self._remote, number, client), key[1]
        for _ in range(2):
            if (path := self._cache.find(key)) is None and fill:
                with self._downloads:
                    path = self._cache.keep(key, size, partial(_blocks, remote, size))
            if path is None:
                break
            with suppress(OSError):  # It has been evicted already.
                if (copy := _Copy(client.url, path, remote)).size == size:
                    copy.version = self._entries[number].version
                    return copy
                copy.close()
                os.remove(path)
        return None


def _blocks(open_remote: Callable[..., Remote], size: int) -> Iterator[bytes]:
    step = range_size(LONGEST_WINDOW)
    with closing(open_remote(first=min(size, step))) as remote:
        yield remote.start
        yield from side_by_side(lambda offset: remote.exactly(offset, step), range(len(remote.start), size, step), 4)


class _Copy(Local):
    """A file in the cache. If that is lost or fails, the rest comes from the original."""

    def __init__(self, url: str, source: str, open_remote: Callable[[], Stored]) -> None:
        super().__init__(url, source=source)
        self._open_remote = open_remote
        self._original: Stored | None = None
        if self._file.number >= 0:
            with suppress(OSError):
                fcntl.flock(self._file.number, fcntl.LOCK_SH)

    def fetch(self, offset: int, count: int) -> bytes:
        if self._original is None:
            with suppress(OSError):
                if data := super().fetch(offset, count):
                    return data
            self._original = self._open_remote()
        return self._original.fetch(offset, count)

    def _was_replaced(self, now: os.stat_result) -> bool:
        return False  # Its name stands for its content.

    def buffered(self) -> io.BufferedReader:
        if self.prepare_next:
            self.prepare_next(self.size)
        return super().buffered()

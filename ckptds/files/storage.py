"""The bytes of one file as they are stored, on this machine or behind a URL."""

import errno
import io
import os
import weakref
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any

from xxhash import xxh3_64_digest

from ckptds.files.paths import WEB, file_system, is_url, shown

HEAD_SIZE = 8192
MOST_WITHOUT_RANGES = 64 * 2**20
"""A web server that ignores ranges sends a whole file at once. Larger ones than this are refused."""


class Stored(AbstractContextManager["Stored"]):
    """An open file, readable at any offset from any thread. It ends where it ended when it was opened."""

    size: int
    first_step: int
    """How much to read ahead after a jump. Each read in sequence doubles it, up to `longest_step`."""
    longest_step: int

    def __init__(self, path: str) -> None:
        self.path = path
        self.where = shown(path)

    def fetch(self, offset: int, count: int) -> bytes:
        raise NotImplementedError

    def read(self, offset: int, count: int) -> bytes:
        """`count` bytes, or all up to the end of the file."""
        count = min(count, self.size - offset)
        data = self.fetch(offset, count) if count > 0 else b""
        while len(data) < count:
            if not (more := self.fetch(offset + len(data), count - len(data))):
                raise OSError(
                    f"cannot read {self.where}: it had {self.size} bytes when it was opened, and now ends at "
                    f"{offset + len(data)}. It was cut short while it was being read."
                )
            data += more
        return data

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill the start of `buffer`, and say how far. That is 0 only at the end of the file."""
        data = self.read(offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    @cached_property
    def head(self) -> bytes:
        return self.read(0, HEAD_SIZE)

    @property
    def stamp(self) -> bytes:
        """Tells this file from most others, at no cost beyond opening it."""
        return xxh3_64_digest(self.head, self.size)

    def buffered(self) -> io.BufferedReader:
        return io.BufferedReader(_StoredStream(self), min(self.longest_step, max(self.size, HEAD_SIZE)))

    def close(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self.close()


class Local(Stored):
    first_step = HEAD_SIZE
    longest_step = 2**18

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe must fail later, not hang now.
        self._close = weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size

    def fetch(self, offset: int, count: int) -> bytes:
        try:
            return os.pread(self.descriptor, count, offset)
        except OSError as error:
            error.filename = self.path
            raise

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Without a copy. If that brings nothing, `read` finds out why."""
        with suppress(OSError):
            if count := os.preadv(self.descriptor, [buffer[: self.size - offset]], offset):
                return count
        return super().read_into(offset, buffer)

    def close(self) -> None:
        self.descriptor = -1  # The number may soon be another file's.
        self._close()


class Remote(Stored):
    """Asks for each range in a request of its own, so that no connection has to outlive a pause or an error."""

    first_step = 2**16
    longest_step = 2**22

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._system, self._key = file_system(path)
        self._system.invalidate_cache(self._key)
        self._whole: bytes | None = None
        size = self._ask(self._system.size)
        if size is None:
            raise OSError(f"cannot read {self.where}: the server does not say how large it is. Download it first.")
        self.size = size
        if size > MOST_WITHOUT_RANGES and path.startswith(WEB):
            self._ask(self._probe_ranges)

    def _probe_ranges(self, key: str) -> None:
        """Unlike `cat_file`, a file object raises before it has taken in a reply that ignores its range."""
        with self._system.open(key, cache_type="none", size=self.size) as file:
            file.seek(1)
            file.read(1)

    def fetch(self, offset: int, count: int) -> bytes:
        if self._whole is None:
            data: bytes = self._ask(self._system.cat_file, start=offset, end=offset + count)
            if len(data) == count:
                return data
            if len(data) != self.size:
                raise OSError(
                    f"cannot read {self.where}: asked for {count} bytes at offset {offset}, and got {len(data)}. "
                    "The connection was dropped, or the file has changed."
                )
            self._whole = data  # The server ignores ranges, and would send all of it again.
        return self._whole[offset : offset + count]

    def _ask(self, request: Any, **arguments: int) -> Any:
        try:
            return request(self._key, **arguments)
        except MemoryError:
            raise
        except Exception as error:  # Each backend has its own classes, and few of them are OSErrors.
            if isinstance(error, FileNotFoundError) and error.__cause__ is None:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.where) from error
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
            reason = f"{type(cause).__name__}: {getattr(cause, 'status', None) or cause}"
            raise OSError(f"cannot read {self.where}: {reason}") from error


def open_stored(path: str) -> Stored:
    return Remote(path) if is_url(path) else Local(path)


class RawStream(io.RawIOBase):
    """What `io.BufferedReader` needs of a file, apart from `readinto` and `seek`."""

    position = 0
    closed = False
    """A plain attribute in place of the base's property, which `BufferedReader` would call for every line."""

    def close(self) -> None:
        self.closed = True

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position


class _StoredStream(RawStream):
    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._step = stored.first_step

    def readinto(self, buffer: Any) -> int:
        if self.position < HEAD_SIZE:
            data = self._stored.head[self.position : self.position + len(buffer)]
            count = len(data)
            buffer[:count] = data
        else:
            count = self._stored.read_into(self.position, memoryview(buffer)[: self._step])
            self._step = min(2 * self._step, self._stored.longest_step)
        self.position += count
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Stops at the end of the file, so that a caller can tell if the offset lies beyond it."""
        offset = max(0, min(offset + (0, self.position, self._stored.size)[whence], self._stored.size))
        if not 0 <= offset - self.position <= self._step:
            self._step = self._stored.first_step
        self.position = offset
        return offset

    def close(self) -> None:
        self._stored.close()
        super().close()

"""The bytes of one file as they are stored: what every kind of file offers, and files on this machine."""

import io
import mmap
import os
import resource
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from functools import cached_property
from typing import Any

from xxhash import xxh3_64_digest

from ckptds.storage.urls import shown

HEAD_SIZE = 8192
_MOST_DESCRIPTORS = 16384
"""However high the limit on open files is, since the one on memory maps is usually 65,530."""


class Stored(AbstractContextManager["Stored"]):
    """An open file, readable at any offset from any thread. It ends where it ended when it was opened."""

    size: int
    first_step = HEAD_SIZE
    """How much a stream reads after a jump. Each read in sequence doubles it, up to `longest_step`."""
    longest_step = 2**18
    version = ""
    """Changes whenever the file is written. Empty if its store does not say."""
    remote = False
    """Reads wait for a network, so it pays to make several at once."""
    prepare_next: Callable[[int], None] | None = None
    """Starts to fetch the files that follow this one in its list, given how many bytes have been read in sequence."""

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
                    f"{offset + len(data)}. It was cut short while it was being read. Bring it back, or exclude it and "
                    "restore with adapt=True."
                )
            data += more
        return data

    def read_each(self, offsets: Iterable[int], count: int) -> Iterator[bytes]:
        return (self.read(offset, count) for offset in offsets)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill the start of `buffer`, and say how far. That is 0 only at the end of the file."""
        data = self.read(offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def descriptor(self) -> int:
        """For `os.pread`, until the file is closed or dropped. It is -1 if the file keeps none."""
        return -1

    def mapped(self) -> mmap.mmap | None:
        """A memory map of the file, if it can have one. That outlives `close`."""
        return None

    @cached_property
    def head(self) -> bytes:
        return self.read(0, HEAD_SIZE)

    @property
    def stamp(self) -> bytes:
        """Tells this file from most others, at no cost beyond opening it."""
        return xxh3_64_digest(self.head, self.size)

    def buffered(self) -> io.BufferedReader:
        return io.BufferedReader(_SteppingStream(self), min(self.longest_step, max(self.size, HEAD_SIZE)))

    def close(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self.close()


_holders: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The files and memory maps that keep a descriptor."""


def _descriptors_are_scarce() -> bool:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return len(_holders) >= (_MOST_DESCRIPTORS if limit < 0 else min(limit // 4, _MOST_DESCRIPTORS))


class _Descriptor:
    """A file that is open for reading, and is closed in the end wherever Ctrl-C strikes."""

    number = -1

    def __init__(self, path: str) -> None:
        # Python may raise an interrupt straight after any call, which would lose the number. Unpacking is no call.
        [self.number] = map(os.open, [path], [os.O_RDONLY | os.O_NONBLOCK])  # A pipe must fail later, not hang now.

    def close(self, close: Callable[[int], None] = os.close) -> None:
        number, self.number = self.number, -1  # The number may soon be another file's.
        if number >= 0:
            close(number)

    __del__ = close


def local_version(status: os.stat_result) -> str:
    return str(status.st_mtime_ns)


class Local(Stored):
    """Any number may be open. Beyond a quarter of the process's descriptors, a file is opened anew for each read."""

    def __init__(self, path: str, *, source: str | None = None) -> None:
        super().__init__(path)
        self._source = source or path
        self._closed = False
        self._file = _Descriptor(self._source)
        self._status = os.fstat(self._file.number)
        self.size, self.version = self._status.st_size, local_version(self._status)
        if _descriptors_are_scarce():
            self._file.close()
        else:
            _holders.add(self)

    def fetch(self, offset: int, count: int) -> bytes:
        if self._file.number < 0 and not self._closed:
            return self._fetch_anew(offset, count)
        return self._pread(self._file.number, offset, count)

    def _fetch_anew(self, offset: int, count: int) -> bytes:
        with closing(_Descriptor(self._source)) as file:
            if self._was_replaced(os.fstat(file.number)):
                raise OSError(
                    f"cannot read {self.where}: it was replaced while it was being read. Bring it back, or restore "
                    "with adapt=True to go on in the new file."
                )
            return self._pread(file.number, offset, count)

    def _was_replaced(self, now: os.stat_result) -> bool:
        then = self._status  # A file may grow, as it may under a descriptor that is kept.
        return now.st_ino != then.st_ino or (now.st_mtime_ns != then.st_mtime_ns and now.st_size <= then.st_size)

    def _pread(self, descriptor: int, offset: int, count: int) -> bytes:
        try:
            return os.pread(descriptor, count, offset)
        except OSError as error:
            error.filename = self._source
            raise

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Without a copy. If that brings nothing, `read` finds out why."""
        with suppress(OSError):
            if count := os.preadv(self._file.number, [buffer[: self.size - offset]], offset):
                return count
        return super().read_into(offset, buffer)

    def descriptor(self) -> int:
        return self._file.number

    def mapped(self) -> mmap.mmap | None:
        if self._file.number < 0 or not self.size:
            return None
        memory = mmap.mmap(self._file.number, self.size, access=mmap.ACCESS_READ)  # Which copies the descriptor.
        _holders.add(memory)
        return memory

    def close(self) -> None:
        self._closed = True
        self._file.close()
        _holders.discard(self)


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


class StoredStream(RawStream):
    def __init__(self, stored: Stored) -> None:
        self._stored = stored

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Stops at the end of the file, so that a caller can tell if the offset lies beyond it."""
        self.position = max(0, min(offset + (0, self.position, self._stored.size)[whence], self._stored.size))
        return self.position

    def close(self) -> None:
        self._stored.close()
        super().close()


class _SteppingStream(StoredStream):
    _step = _end = 0

    def readinto(self, buffer: Any) -> int:
        stored = self._stored
        if self.position < HEAD_SIZE:
            data = stored.head[self.position : self.position + len(buffer)]
            count, self._step = len(data), 0
            buffer[:count] = data
        else:
            in_sequence = self._step and 0 <= self.position - self._end <= 2 * self._step
            self._step = min(2 * self._step, stored.longest_step) if in_sequence else stored.first_step
            count = stored.read_into(self.position, memoryview(buffer)[: self._step])
        self._end = self.position = self.position + count
        return count

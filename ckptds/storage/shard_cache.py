"""`cache_dir`: copies of remote files in a local folder, which the processes of a node share.

A copy is written under a temporary name, at its full size from the start, and renamed when it is whole. Its writer
holds an exclusive lock on it and each reader a shared one, so a file that can be locked is in nobody's use: it may be
evicted, or is what a killed writer left. Room is made under one lock on the whole folder.
"""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress

from xxhash import xxh3_128_hexdigest

from ckptds.common.messages import log

_OURS = re.compile(r"[0-9a-f]{32}\.ckptds-(copy|part)")
_LEFT_FREE = 2**30
"""Without `cache_size`, the cache grows until only this much of the disk is free."""
_PATIENCE = 60.0
"""Seconds to wait for another process's download that makes no progress."""

_warned: set[tuple[str, int | None]] = set()


class _DownloadError(Exception):
    """Carries an error of the source past the handler for errors of the disk."""


class ShardCache:
    def __init__(self, folder: str, limit: int | None) -> None:
        self.folder, self.limit = folder, limit

    def find(self, key: Hashable) -> str | None:
        """The path of the copy, if there is one. `key` must name the file and its version."""
        path = self._path(key, "copy")
        with suppress(OSError):  # Another user's copy will do as well.
            os.utime(path)
        return path if os.path.isfile(path) else None

    def keep(self, key: Hashable, size: int, blocks: Callable[[], Iterable[bytes]]) -> str | None:
        """The path of the copy, which is made from `blocks()` unless it is there. None if there is no room for it."""
        part = self._path(key, "part")
        try:
            while (path := self.find(key)) is None:
                with self._whole_folder():
                    with suppress(FileNotFoundError):
                        _remove_if_unused(part)
                    is_ours = not self.find(key) and not os.path.exists(part)
                    if is_ours and not self._make_room(size):
                        return None
                    descriptor = _reserve(part, size) if is_ours else None
                if descriptor is not None:
                    self._write(descriptor, key, blocks)
                elif not _wait_for(part):
                    return None
            return path
        except _DownloadError as carrier:
            failure: BaseException = carrier.args[0]
        except OSError as error:
            if (self.folder, error.errno) not in _warned:
                _warned.add((self.folder, error.errno))
                log.warning("cannot write to cache_dir %s: %s. Files are read without it.", self.folder, error)
            return None
        raise failure

    def note(self, key: Hashable, size: int, make: Callable[[], bytes]) -> bytes:
        """`make()`, kept in the cache. It is for a small result of `size` bytes that takes a download to work out."""
        if path := self.find(key):
            with suppress(OSError), open(path, "rb") as file:
                if len(data := file.read()) == size:
                    return data
                os.remove(path)
        data = make()
        self.keep(key, size, lambda: [data])
        return data

    def _path(self, key: Hashable, kind: str) -> str:
        return os.path.join(self.folder, f"{xxh3_128_hexdigest(ascii(key).encode())}.ckptds-{kind}")

    @contextmanager
    def _whole_folder(self) -> Iterator[None]:
        os.makedirs(self.folder, exist_ok=True)
        descriptor = os.open(os.path.join(self.folder, "ckptds.lock"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            unlock_and_close(descriptor)

    def _make_room(self, size: int) -> bool:
        copies, used = [], 0
        for entry in list(os.scandir(self.folder)):
            with suppress(FileNotFoundError):
                if not _OURS.fullmatch(entry.name) or (entry.name.endswith("part") and _remove_if_unused(entry.path)):
                    continue
                status = entry.stat()
                used += status.st_size
                copies.append((status.st_mtime_ns, entry.path, status.st_size))
        free = shutil.disk_usage(self.folder).free
        limit = used + free - _LEFT_FREE if self.limit is None else min(self.limit, used + free)
        if size > limit:
            raise OSError(f"a file of {size} bytes does not fit in the {max(limit, 0)} that it has")
        for _, path, taken in sorted(copies):
            if used + size <= limit:
                break
            with suppress(FileNotFoundError):
                used -= taken * _remove_if_unused(path)
        return used + size <= limit

    def _write(self, descriptor: int, key: Hashable, blocks: Callable[[], Iterable[bytes]]) -> None:
        part = self._path(key, "part")
        try:
            with open(descriptor, "wb", closefd=False) as file:
                file.writelines(_carrying_errors(blocks))
            os.fsync(descriptor)
            with self._whole_folder():  # Or a count of the folder could miss it under both names.
                os.rename(part, self._path(key, "copy"))
        except BaseException:
            with suppress(OSError):
                os.remove(part)
            raise
        finally:
            unlock_and_close(descriptor)


def _carrying_errors(blocks: Callable[[], Iterable[bytes]]) -> Iterator[bytes]:
    try:
        yield from blocks()
    except OSError as error:
        raise _DownloadError(error) from None


def _reserve(part: str, size: int) -> int:
    descriptor = os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.ftruncate(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def unlock_and_close(descriptor: int) -> None:
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing alone would leave the lock to a child that was forked.
    os.close(descriptor)


def _remove_if_unused(path: str) -> bool:
    try:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.remove(path)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _wait_for(part: str) -> bool:
    """Until its writer has finished, failed or died. False if it seems stuck."""
    written, deadline = None, 0.0
    with suppress(FileNotFoundError), open(part, "rb") as file:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return os.access(part, os.W_OK) or not os.path.exists(part)  # Else nobody here can clear it away.
            if (now := os.fstat(file.fileno()).st_mtime_ns) != written:
                written, deadline = now, time.monotonic() + _PATIENCE
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True

"""Writing a file so that it appears whole or not at all, and stays after a power cut."""

import contextlib
import errno
import fcntl
import functools
import os
import re
import time
import weakref
from pathlib import Path
from types import TracebackType
from typing import Self

from xxhash import xxh3_64_hexdigest

_TEMPORARY_NAME = re.compile(r"\.ckptds-(?:(?P<machine>[0-9a-f]{16})-(?P<process>[0-9]{1,9})-)?[0-9a-f]{16}\.tmp")
_ABANDONED_AFTER = 7 * 24 * 3600
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV)
_OUR_NAMES: set[str] = set()
_BUFFER_SIZE = 256 * 1024


class AtomicFile:
    """A file that takes the place of `path` on `commit`, and leaves no trace on `discard`.

    The bytes go to a temporary file in the same folder, named after its writer's machine and process, and locked for as
    long as that lives. Each new writer clears those whose writers have died. A lock may not reach other machines, so
    their files must also have lain untouched for a week.

    Any number of writers may share a path; the last to commit wins. As a context manager it commits unless the block
    raises. A writer that fails to write, or is dropped, discards itself. Missing folders are made.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.realpath(path))  # Through symbolic links, and safe from a later chdir.
        if self.path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "expected the name of a file, but this is a folder", str(path))
        _make_folder(self.path.parent)
        _clear_leftovers(self.path.parent)
        self._descriptor, self._temporary = _create_locked(self.path.parent)
        self._owner = os.getpid()
        # Buffered here, not by a file object, which a forked child would flush into our file when it exits.
        self._buffer = bytearray()
        self._release = weakref.finalize(self, _release, self._descriptor, self._temporary, self._owner)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._check_open()
        try:
            if len(self._buffer) + len(data) < _BUFFER_SIZE:
                self._buffer += data
            else:
                self._flush()
                self._write_through(data)
        except BaseException:
            self.discard()  # How much was written is unknown.
            raise

    def commit(self) -> None:
        self._check_open()
        try:
            self._flush()
            os.fsync(self._descriptor)
            _rename(self._temporary, self.path)
            _sync_folder(self.path.parent)
        finally:
            self._release()

    def discard(self) -> None:
        """Drop what was written. After `commit` or `discard` this does nothing."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None and self._release.alive:
            self.commit()
        self.discard()

    def _check_open(self) -> None:
        if not self._release.alive:
            raise ValueError(f"cannot write {self.path}: its writer has been committed or discarded, or has failed.")
        if os.getpid() != self._owner:
            raise ValueError(f"cannot write {self.path}: its writer belongs to the process that this one forked from.")

    def _flush(self) -> None:
        pending, self._buffer = self._buffer, bytearray()
        self._write_through(pending)

    def _write_through(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        try:
            while view:
                view = view[os.write(self._descriptor, view) :]
        except OSError as error:
            error.filename = str(self.path)
            raise


def _create_locked(folder: Path) -> tuple[int, Path]:
    while True:
        path = folder / f".ckptds-{_machine()}-{os.getpid()}-{os.urandom(8).hex()}.tmp"
        _OUR_NAMES.add(path.name)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        # On a file system without locks nobody can lock the file, so nobody clears it either.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if path.exists():  # Until it was locked, a writer in another container could take it for a leftover.
            return descriptor, path
        os.close(descriptor)


def _release(descriptor: int, temporary: Path, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):  # Gone if committed. If it will not go, the next writer tries.
            temporary.unlink()
    _OUR_NAMES.discard(temporary.name)
    os.close(descriptor)


def _clear_leftovers(folder: Path) -> None:
    for found in filter(None, map(_TEMPORARY_NAME.fullmatch, os.listdir(folder))):
        name = found[0]
        with contextlib.suppress(OSError):  # In use, just committed, or another user's.
            has_died = found["machine"] == _machine() and not _is_running(int(found["process"]))
            if name in _OUR_NAMES or not (
                has_died or time.time() - os.lstat(folder / name).st_mtime > _ABANDONED_AFTER
            ):
                continue
            descriptor = os.open(folder / name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(folder / name)
            finally:
                os.close(descriptor)


@functools.cache
def _machine() -> str:
    """Containers may share a host name. Linux gives each start of a kernel an id as well."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return xxh3_64_hexdigest(os.fsencode(os.uname().nodename) + (boot.read_bytes() if boot.exists() else b""))


def _is_running(process: int) -> bool:
    """Our own number does not count: a restarted container gives out the same ones."""
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return process != os.getpid()


def _rename(temporary: Path, path: Path) -> None:
    try:
        os.replace(temporary, path)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        reason = (
            "this file system cannot rename files, as some mounted buckets cannot, so no write would be atomic. "
            "Give the bucket's URL, such as s3://bucket/folder, or use a local folder"
        )
        raise OSError(error.errno, reason, str(path)) from None


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network and FUSE file systems have no such call.
            raise
    finally:
        os.close(descriptor)

"""Writing a file so that it appears whole or not at all, and stays after a power cut."""

import contextlib
import errno
import fcntl
import os
import re
import weakref
from pathlib import Path
from types import TracebackType
from typing import Self

_TEMPORARY_NAME = re.compile(r"\.ckptds-[0-9a-f]{16}\.tmp")
_BUFFER_SIZE = 256 * 1024


class AtomicFile:
    """A file that takes the place of `path` on `commit`, and leaves no trace on `discard`.

    The bytes go to a temporary file in the same folder, locked for as long as its writer lives. The kernel drops the
    lock when a process dies, which is how each new writer tells leftovers, which it clears, from files in progress.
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
            os.replace(self._temporary, self.path)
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
        path = folder / f".ckptds-{os.urandom(8).hex()}.tmp"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        # On a file system without locks nobody can lock the file, so nobody clears it either.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if path.exists():  # Until it was locked, another writer could take it for a leftover.
            return descriptor, path
        os.close(descriptor)


def _release(descriptor: int, temporary: Path, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):  # Gone if committed. If it will not go, the next writer tries.
            temporary.unlink()
    os.close(descriptor)


def _clear_leftovers(folder: Path) -> None:
    for name in filter(_TEMPORARY_NAME.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):  # In use, just committed, or another user's.
            descriptor = os.open(folder / name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(folder / name)
            finally:
                os.close(descriptor)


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

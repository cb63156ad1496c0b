"""A folder of files that appear whole or not at all, on a local disk or in a bucket."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from ckptds.storage.access import Access
from ckptds.storage.atomic import AtomicFile
from ckptds.storage.clients import entry_of
from ckptds.storage.filesystem import FileSystem
from ckptds.storage.urls import WEB, is_url, shown

Write: TypeAlias = Callable[[bytes | memoryview], object]
Folder: TypeAlias = "LocalFolder | RemoteFolder"

_BLOCK_SIZE = 8 * 2**20


def folder_at(path: str, access: Access) -> Folder:
    if path.startswith(WEB):
        raise ValueError(f"directory must be a folder or a bucket's URL, but {shown(path)} is a web address.")
    if path.startswith("file://"):
        return LocalFolder(Path(FileSystem(path).path))
    return RemoteFolder(path, access) if is_url(path) else LocalFolder(Path(path).absolute())


class LocalFolder:
    def __init__(self, location: Path) -> None:
        self.location = location

    def path(self, name: str) -> Path:
        return self.location / name

    def names(self) -> list[str]:
        """A missing folder has none."""
        try:
            return os.listdir(self.location)
        except FileNotFoundError:
            return []

    def signature(self, name: str) -> tuple[Any, ...]:
        """A file's size, and then whatever else changes when it is written again."""
        status = self.path(name).stat()
        return status.st_size, status.st_ino, status.st_mtime_ns

    def head(self, name: str, size: int) -> bytes:
        with self.open(name) as file:
            return file.read(size)

    def open(self, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
        return self.path(name).open("rb")

    def write(self, name: str, produce: Callable[[Write], object]) -> None:
        """Make a file of what `produce` passes to its argument. It may be called again, to start over."""
        with AtomicFile(self.path(name)) as file:
            produce(file.write)

    def delete(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)


class RemoteFolder:
    """The same, through fsspec. `location` and `path` leave out any password."""

    def __init__(self, url: str, access: Access) -> None:
        self._url, self._access = url.rstrip("/"), access
        self.location = shown(self._url)

    def path(self, name: str) -> str:
        return f"{self.location}/{name}"

    def names(self) -> list[str]:
        remote = FileSystem(self._url, self._access)
        try:
            paths = [path.rstrip("/") for path in remote.call("list", "ls", remote.path, detail=False)]
        except FileNotFoundError:
            return []
        return [path.rpartition("/")[2] for path in paths if path != remote.path]  # A file's listing is the file.

    def signature(self, name: str) -> tuple[Any, ...]:
        remote = self._file(name)
        return entry_of(remote.call("examine", "info", remote.path))

    def head(self, name: str, size: int) -> bytes:
        remote = self._file(name)
        return (
            bytes(remote.call("read", "cat_file", remote.path, start=0, end=size)) if self.signature(name)[0] else b""
        )

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """A nameless local copy, since the file is read twice: to verify it, and to decode it."""
        import tempfile  # Slow to import.

        remote = self._file(name)
        with tempfile.TemporaryFile() as copy:

            def go_on() -> None:
                remote.system.invalidate_cache()
                with remote.system.open(remote.path, "rb", cache_type="none") as source:
                    source.seek(copy.tell())
                    shutil.copyfileobj(source, copy, 4 * _BLOCK_SIZE)
                    if copy.tell() < source.seek(0, os.SEEK_END):  # It must not pass for a damaged file.
                        raise ConnectionError("the download was cut short")

            remote.retried("read", go_on)
            yield copy

    def write(self, name: str, produce: Callable[[Write], object]) -> None:
        remote = self._file(name)

        def upload() -> None:
            remote.make_parent()
            # Left to commit by itself, a file would publish what it has got when an error closes it.
            file = remote.system.open(remote.path, "wb", autocommit=False)
            try:
                produce(lambda data: _write_blocks(file, data))
                file.close()
                file.commit()
            except BaseException:
                with contextlib.suppress(Exception):
                    file.discard()
                with contextlib.suppress(AttributeError):
                    file.closed = True  # Or it would upload its buffer when it is collected.
                raise

        try:
            remote.retried("write", upload)
        except FileNotFoundError as error:
            raise FileNotFoundError(error.errno, "cannot write: there is no such bucket", self.location) from None

    def delete(self, name: str) -> None:
        remote = self._file(name)
        with contextlib.suppress(FileNotFoundError):
            remote.call("delete", "rm_file", remote.path)

    def _file(self, name: str) -> FileSystem:
        return FileSystem(f"{self._url}/{name}", self._access)


def _write_blocks(file: Any, data: bytes | memoryview) -> None:
    """fsspec copies all that it is given into its buffer."""
    for start in range(0, len(data), _BLOCK_SIZE):
        file.write(data[start : start + _BLOCK_SIZE])

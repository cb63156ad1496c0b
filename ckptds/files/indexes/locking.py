"""One builder at a time for an index. This only saves work: two that overlap would each write a whole, sound file."""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count

from ckptds.common.progress import Progress
from ckptds.storage.access import Access
from ckptds.storage.filesystem import FileSystem
from ckptds.storage.shard_cache import unlock_and_close
from ckptds.storage.urls import WEB, is_url, shown

HEARTBEAT = 5.0
"""Seconds between a builder's signs of life in a bucket. After `_MISSED` are missing, another takes over."""
_MISSED = 12


def only_builder(index: str, access: Access) -> AbstractContextManager[None]:
    if index.startswith(WEB):
        raise ValueError(f"cannot write the index {shown(index)} to a web server. Build it on a disk, and upload it.")
    if index.startswith("file://"):
        index = FileSystem(index).path
    folder, _, name = index.rpartition("/")
    lock = f"{folder}/.{name}.lock"
    return _lease(lock, index, access) if is_url(index) else _lock(lock, index)


@contextmanager
def _lock(path: str, index: str) -> Iterator[None]:
    """The kernel lets go of it for a builder that is killed."""
    with Progress(f"waiting for another process to build {index}") as progress:
        while (descriptor := _try_lock(path, index)) is None:
            time.sleep(0.02)
            progress.advance(0)
    try:
        yield
    finally:
        with suppress(OSError):
            os.remove(path)
        unlock_and_close(descriptor)


def _try_lock(path: str, index: str) -> int | None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        problem = f"cannot write the index ({error.strerror}). It may lie apart from the data, in any writable folder"
        raise OSError(error.errno, problem, index) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # Or else its last holder has removed it.
            return descriptor
    except (BlockingIOError, FileNotFoundError):
        pass
    except OSError:  # The file system has no locks.
        return descriptor
    os.close(descriptor)
    return None


@contextmanager
def _lease(url: str, index: str, access: Access) -> Iterator[None]:
    """An object that only one process can create, and that it keeps rewriting while it lives."""
    remote, token, done = FileSystem(url, access), os.urandom(8).hex().encode(), threading.Event()
    with Progress(f"waiting for another process to build {shown(index)}") as progress:
        seen, since = b"", time.monotonic()
        while not (holder := _try_lease(remote, token)).startswith(token):
            if holder != seen:
                seen, since = holder, time.monotonic()
            elif time.monotonic() - since > _MISSED * HEARTBEAT:
                _remove(remote)
            time.sleep(HEARTBEAT / 10)
            progress.advance(0)

    def beat() -> None:
        for number in count():
            if done.wait(HEARTBEAT):
                return
            with suppress(OSError):
                remote.call("write", "pipe_file", remote.path, token + b" %d" % number)

    thread = threading.Thread(target=beat, name="ckptds-index", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _remove(remote)


def _try_lease(remote: FileSystem, token: bytes) -> bytes:
    """What the lease holds afterwards."""

    def create() -> None:
        remote.make_parent()
        with suppress(FileExistsError):
            remote.system.pipe_file(remote.path, token, mode="create")

    with suppress(FileNotFoundError):
        return bytes(remote.call("read", "cat_file", remote.path))
    remote.retried("write", create)
    with suppress(FileNotFoundError):
        return bytes(remote.call("read", "cat_file", remote.path))
    return b""


def _remove(remote: FileSystem) -> None:
    with suppress(OSError):
        remote.call("delete", "rm_file", remote.path)

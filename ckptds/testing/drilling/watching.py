"""Following a program's writes one at a time, with Linux's inotify.

A small checkpoint is written in less time than it takes to notice. So the kernel is asked to send SIGSTOP at each
change, which the writer gets before its system call returns. The drill then lets it go on, or kills it right there.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ckptds.testing.drilling.events import Write

_MODIFY, _CLOSE_WRITE, _MOVED_TO, _CREATE, _IS_FOLDER = 0x2, 0x8, 0x80, 0x100, 0x4000_0000
_HEADER = struct.Struct("iIII")
_MOST_GROUPS = 16  # A user may have only 128 inotify queues. The launcher and the ranks come before their workers.


class Watcher:
    def __init__(self, folder: Path) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._root = folder
        self._folders: dict[int, Path] = {}
        self._sizes: dict[Path, int] = {}
        self._begun: set[Path] = set()
        self._stop_queues: dict[int, int] = {}
        """A queue can signal only one process group, so each group has one, whose events are thrown away."""
        self._queue = self._new_queue()
        self._watch(folder)

    def fileno(self) -> int:
        return self._queue

    def set_groups(self, groups: Iterable[int]) -> None:
        """Name the process groups to stop at each change."""
        wanted = list(dict.fromkeys(groups))[:_MOST_GROUPS]
        for group in self._stop_queues.keys() - wanted:
            os.close(self._stop_queues.pop(group))
        for group in wanted:
            if group not in self._stop_queues:
                self._stop_queues[group] = queue = self._new_queue()
                with contextlib.suppress(ProcessLookupError):
                    fcntl.fcntl(queue, fcntl.F_SETOWN, -group)
                    fcntl.fcntl(queue, fcntl.F_SETSIG, signal.SIGSTOP)
                    fcntl.fcntl(queue, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
                for folder in self._folders.values():
                    self._add(queue, folder)

    def release(self) -> None:
        """Let the program go on. Call it again soon, since an event can be read before its signal is sent."""
        for queue in self._stop_queues.values():
            _read(queue)  # An event that repeats an unread one sends no signal.
        for group in self._stop_queues:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGCONT)

    def writes(self) -> Iterator[Write]:
        """The changes since the last call."""
        data, offset = _read(self._queue), 0
        while offset < len(data):
            watch, mask, _, length = _HEADER.unpack_from(data, offset)
            offset += _HEADER.size + length
            if length and watch in self._folders:
                path = self._folders[watch] / os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                if kind := self._classify(path, mask):
                    yield Write(kind, str(path.relative_to(self._root)), time.monotonic())

    def close(self) -> None:
        self.set_groups([])
        os.close(self._queue)

    def _classify(self, path: Path, mask: int) -> str | None:
        if mask & _IS_FOLDER:
            self._watch(path)
        before, size = self._sizes.get(path, 0), self._measure(path)
        if mask & _MOVED_TO:
            return "rename"
        if mask & _CLOSE_WRITE and path in self._begun:
            self._begun.remove(path)
            return "close"
        # A file that has not grown was emptied, or is being overwritten in place.
        if mask & _CREATE or (mask & _MODIFY and path not in self._begun and size <= before):
            self._begun.add(path)
            return "begin"
        return None

    def _measure(self, path: Path) -> int:
        with contextlib.suppress(OSError):
            self._sizes[path] = path.stat().st_size
        return self._sizes.get(path, 0)

    def _watch(self, top: Path) -> None:
        for parent, _, names in os.walk(top):
            self._folders[self._add(self._queue, Path(parent))] = Path(parent)
            for queue in self._stop_queues.values():
                self._add(queue, Path(parent))
            for name in names:
                self._measure(Path(parent, name))

    def _add(self, queue: int, folder: Path) -> int:
        mask = _MODIFY | _CLOSE_WRITE | _MOVED_TO | _CREATE
        watch = int(self._libc.inotify_add_watch(queue, os.fsencode(folder), mask))
        if watch < 0 and folder.is_dir():
            raise _failure("fs.inotify.max_user_watches")
        return watch

    def _new_queue(self) -> int:
        queue = int(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        if queue < 0:
            raise _failure("fs.inotify.max_user_instances")
        return queue


def _failure(limit: str) -> OSError:
    return OSError(f"cannot watch the trial's folder ({os.strerror(ctypes.get_errno())}). Raise the sysctl {limit}")


def _read(queue: int) -> bytes:
    try:
        return os.read(queue, 2**16)
    except BlockingIOError:
        return b""

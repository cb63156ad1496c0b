"""A small parent for the drilled command, which no descendant can leave and none outlives.

It is run as a script, on the standard library alone. It prints the command's process id, then its exit status, then
ends when no descendant is left. A byte on its input, or the end of that input, makes it kill them all: so they go even
if the drill itself is killed.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

_PR_SET_CHILD_SUBREAPER = 36


def descendants(ancestor: int) -> dict[int, int]:
    """The process group of each descendant, by process id, with the nearest generations first."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            _, parent, group, *_ = file.read().rpartition(b")")[2].split()
            children.setdefault(int(parent), []).append((int(name), int(group)))
    found = children.pop(ancestor, [])
    for pid, _group in found:
        found += children.pop(pid, [])
    return dict(found)


def _kill_on_request() -> None:
    os.read(0, 1)
    while True:
        for pid in descendants(os.getpid()):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _say(value: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, f"{value}\n".encode(errors="replace"))


def main(command: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become this process's children.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # A handler, unlike the SIG_IGN of a background job, is not inherited.
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)
    except OSError as error:
        _say(error.strerror)
        return
    _say(process.pid)
    threading.Thread(target=_kill_on_request, daemon=True).start()
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == process.pid:
                _say(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main(sys.argv[1:])

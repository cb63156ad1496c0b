"""What the tests of workers share: watching threads and processes, and running scripts."""

import contextlib
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]

RUNNERS = {
    "prefetch": lambda ds, f: ds.map(f).prefetch(4),
    "map-threads": lambda ds, f: ds.map(f, 2),
    "map-processes": lambda ds, f: ds.map(f, 2, executor="process"),
    "interleave-threads": lambda ds, f: _inside(ds, f, "thread"),
    "interleave-processes": lambda ds, f: _inside(ds, f, "process"),
}
"""Each way to compute `ds.map(f)` ahead."""


def _inside(ds, f, executor):
    return type(ds).range(1).interleave(lambda _: ds.map(f), 1, 1, 2, executor=executor)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "still not true"
        time.sleep(0.01)


def settled(measure):
    """The value of `measure()` once it has stopped changing."""
    while True:
        before = measure()
        time.sleep(0.25)
        if measure() == before:
            return before


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name == "ckptds"}


def workers(parent=None):
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any("ckptds.parallel.child" in word for word in child.cmdline()):
                found.append(child)
    return found


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Tally:
    """A count that every process can add to."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def add(self):
        with open(self.path, "ab") as file:
            file.write(b".")

    def __call__(self):
        return self.path.stat().st_size


class Tokenizer:
    """Counts how often it is unpickled, and returns the process that it runs in."""

    def __init__(self, tally):
        self.tally = tally

    def __setstate__(self, state):
        vars(self).update(state)
        self.tally.add()

    def __call__(self, x):
        return os.getpid()


@contextlib.contextmanager
def script(folder, source):
    """Run `source`, which has no main guard, as the leader of a process group."""
    path = folder / "job.py"
    path.write_text("import os, signal, sys, threading, time\nfrom ckptds import Dataset\n" + textwrap.dedent(source))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-u", path], text=True, process_group=0, env=environment, **pipes) as job:
        try:
            yield job
        finally:
            job.kill()


def output(folder, source):
    """What a script prints. It must succeed without a word on stderr."""
    with script(folder, source) as job:
        out, err = job.communicate(timeout=60)
    assert (job.returncode, err) == (0, "")
    return out

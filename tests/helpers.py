"""Small things that many tests need."""

import os
import subprocess
import sys
import textwrap
from itertools import islice
from pathlib import Path

import numpy as np

from ckptds import CheckpointStore
from ckptds.state.blob import read_state, write_state

ROOT = Path(__file__).parent.parent


def plain(value):
    """Arrays as lists, so that elements compare with `==`."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(plain(item) for item in value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def read(source, count=None):
    """Up to `count` elements of a dataset or an iterator, as plain values."""
    return [plain(element) for element in islice(source.iterator() if hasattr(source, "iterator") else source, count)]


def state_at(ds, position, **options):
    with ds.iterator() as it:
        assert len(list(islice(it, position))) == position
        return it.save_state(**options)


def restored(ds, blob, **options):
    it = ds.iterator()
    it.restore_state(blob, **options)
    return it


def carried(folder, saved, fresh):
    """The objects `fresh`, restored from a checkpoint of the objects `saved`."""
    CheckpointStore(folder).save(1, saved)
    CheckpointStore(folder).restore(fresh)
    return fresh


def without_witness(blob):
    """A run that skips some of its first elements has a shorter witness, or none."""
    return write_state(read_state(blob)._replace(witness=None))


class Counting:
    """A function that counts its calls."""

    def __init__(self, function):
        self.function = function
        self.calls = 0

    def __call__(self, *arguments):
        self.calls += 1
        return self.function(*arguments)


def run_python(code, *arguments, hash_seed=0, cwd=None):
    """Run a program in a new process, with warnings as errors, and return what it prints."""
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout

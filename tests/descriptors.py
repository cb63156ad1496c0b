"""Which files this process has open. No test counts them all, since what earlier tests left may close at any time."""

import os
from contextlib import suppress

import psutil


def descriptors():
    """Each open descriptor, with the file behind it."""
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            status = os.fstat(number)
            found.add((number, status.st_dev, status.st_ino))
    return found


def open_below(folder):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]

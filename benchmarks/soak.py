"""Kill a worker every few seconds, and check that nothing is lost or repeated and that memory stays flat.

    python benchmarks/soak.py --seconds 300

It runs a parallel map for half of the time and a parallel interleave for the other half, with a save and a restore now
and then. It exits with status 1 if an element is wrong or if memory or descriptors grow.
"""

import argparse
import contextlib
import logging
import random
import statistics
import sys
import threading
import time

import numpy as np
import psutil

from ckptds import Dataset

BATCH, CYCLE, PER_DATASET, EPOCH = 32, 4, 500, 20_000
ALLOWED_GROWTH = 1.15


def image(index):
    sum(range(20_000))
    return index, np.full((3, 224, 224), index % 251, np.uint8)


def mapped():
    ds = Dataset.range(EPOCH).map(image, 2, executor="process").repeat()
    return ds, lambda position: position % EPOCH


def interleaved():
    def inner(number):
        return Dataset.range(number * PER_DATASET, (number + 1) * PER_DATASET).map(image)

    def expected(position):
        cycle, offset = np.divmod(position, CYCLE * PER_DATASET)
        return (cycle * CYCLE + offset % CYCLE) * PER_DATASET + offset // CYCLE

    return Dataset.counter().interleave(inner, CYCLE, 1, 2, executor="process"), expected


def harass(stop, interval, samples):
    """Just before each kill, note the memory and the descriptors of this process and its workers."""
    me, chance = psutil.Process(), random.Random(0)
    while not stop.wait(interval):
        with contextlib.suppress(psutil.Error, IndexError):
            children = me.children()
            sample = sum(each.memory_info().rss for each in [me, *children]) / 2**20, me.num_fds()
            chance.choice(children).kill()
            samples.append(sample)


def soak(make, seconds, interval):
    ds, expected = make()
    stop, samples, position = threading.Event(), [], 0
    killer = threading.Thread(target=harass, args=(stop, interval, samples), daemon=True)
    deadline = time.monotonic() + seconds
    with iter(ds.batch(BATCH).prefetch(2)) as it:
        killer.start()
        while time.monotonic() < deadline:
            indices, images = next(it)
            wanted = expected(np.arange(position, position + BATCH))
            shades = np.uint8(wanted % 251).reshape(-1, 1, 1, 1)
            if not (np.array_equal(indices, wanted) and (images == shades).all()):
                sys.exit(f"{make.__name__}: the batch at element {position} is wrong")
            position += BATCH
            if position % (100 * BATCH) == 0:
                it.restore_state(it.save_state())
        stop.set()
        killer.join()
    if len(samples) < 4:
        sys.exit("too few kills to judge: give more --seconds or a shorter --interval")
    quarter = len(samples) // 4
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    print(
        f"{make.__name__}: {position} elements right across {len(samples)} kills; from the second quarter to the last, "
        f"{early[0]:.0f} to {late[0]:.0f} MiB and {early[1]:.0f} to {late[1]:.0f} descriptors"
    )
    return late[0] <= early[0] * ALLOWED_GROWTH and late[1] <= early[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--interval", type=float, default=3, help="seconds between kills")
    options = parser.parse_args()
    logging.getLogger("ckptds").setLevel(logging.ERROR)
    flat = [soak(make, options.seconds / 2, options.interval) for make in (mapped, interleaved)]
    sys.exit(0 if all(flat) else "memory or descriptors grew")

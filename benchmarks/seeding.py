"""What `map(seed=)` adds to each element in a worker."""

import importlib
import importlib.util
import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial

from benchmarks import report
from benchmarks.settings import Settings
from ckptds import Dataset

TARGET, ELEMENTS = 30e-6, 10_000


def _cpu_so_far(_: int) -> float:
    return time.process_time()


def _each(clock: Iterator[float], count: int) -> float:
    """The worker's CPU seconds for one of the next `count` elements."""
    first, *_, last = itertools.islice(clock, count + 1)
    return (last - first) / count


def _row(name: str, module: str, settings: Settings) -> list[str]:
    count, init = settings.scaled(ELEMENTS), partial(importlib.import_module, module)
    plain, seeded = (Dataset.counter().map(_cpu_so_far, 1, executor="process", seed=s, init=init) for s in (None, 0))
    with iter(plain) as without, iter(seeded) as with_seed:
        costs = [_each(with_seed, count) - _each(without, count) for _ in range(settings.pairs + 1)]
    added = statistics.median(costs[1:])
    return [name, report.duration(added), report.target(f"at most {report.duration(TARGET)}", added <= TARGET)]


def measure(settings: Settings) -> str:
    rows = [_row("`random` and `np.random`", "numpy", settings)]
    if "torchdata" in settings.peers and importlib.util.find_spec("torch"):
        rows.append(_row("Those and torch's", "torch", settings))
    return report.table(["Generators", "CPU added to an element", "Target"], rows)

"""Clocks, and the checks that keep a figure honest."""

import gc
import itertools
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_seeds = itertools.count(1)


class WrongOutput(Exception):
    """A contender did not do the job, so its time means nothing."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise WrongOutput(problem)


def new_seed() -> int:
    """A seed that no run has had, so that none finds its order in a cache."""
    return next(_seeds)


def settle() -> None:
    """Collect what the last run left, and spare the next the cost of scanning the peers' millions of objects."""
    gc.collect()
    gc.freeze()


def timed(job: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """The seconds that `job(*args)` takes, and its result."""
    settle()
    start = time.perf_counter()
    result = job(*args)
    return time.perf_counter() - start, result


def peak_memory() -> int:
    """This process's peak resident bytes. Unlike getrusage's, they do not start from the parent's peak."""
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def median_ratio(pairs: list[tuple[float, float]]) -> float:
    return statistics.median(above / below for above, below in pairs)


def medians(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    return statistics.median(first for first, _ in pairs), statistics.median(second for _, second in pairs)

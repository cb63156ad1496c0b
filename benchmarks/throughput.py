"""Racing each library against a workload's limit."""

import collections
import itertools
import math
import operator
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks import report
from benchmarks.settings import NAMES, OURS, Settings
from benchmarks.timing import median_ratio, new_seed, require, settle
from benchmarks.workloads.base import Pipeline, Workload

_FEWEST_PAIRS = 3
_PATIENCE = 3.0
"""A peer that has had its fewest pairs gets no more once they have taken this many seconds."""
_BRIEF = 1.0
"""Short passes are noisy, so pairs go on, up to five times as many as asked, until they fill this many seconds."""


class Result(NamedTuple):
    workload: Workload
    items: float
    """How many of the workload's unit one timing covers."""
    pairs: dict[str, list[tuple[float, float]]]
    """For each library that ran: the limit's seconds and its own, pair by pair."""
    absent: dict[str, str]

    def share(self, name: str) -> float:
        return median_ratio(self.pairs[name])

    def cell(self, name: str) -> str:
        if name in self.absent:
            return self.absent[name]
        return f"{self.share(name):.{2 if self.share(name) >= 0.01 else 4}f}"


class _Entrant:
    """A pipeline and its input. Making one checks all that it yields, which also warms it up."""

    def __init__(self, name: str, workload: Workload, pipeline: Pipeline, source: Any) -> None:
        self.name, self.workload, self.pipeline, self.source = f"{workload.name}: {name}", workload, pipeline, source
        self.length = items = checksum = 0
        for element in pipeline(source, new_seed()):
            count, value = workload.tally(element)
            if not self.length:
                first = value
            self.length, items, checksum = self.length + 1, items + count, checksum + value
        found, expected = (items, checksum), workload.expected(source)
        require(found == expected, f"{self.name} gave the count and checksum {found}, not {expected}")
        if workload.shuffles:
            _, other = workload.tally(next(iter(pipeline(source, new_seed()))))
            require(other != first, f"{self.name} began the same way under two seeds, so it does not shuffle")
        self.timed_length = self.length - 2 * workload.margin
        self.timed_items = items * self.timed_length / self.length

    def seconds(self) -> float:
        """Time one pass. Elements are counted in C, so that the consumer adds almost nothing to either side."""
        margin, seed = self.workload.margin, new_seed()
        tickets = itertools.repeat(None, sys.maxsize)
        settle()
        start = time.perf_counter()
        counted = zip(self.pipeline(self.source, seed), tickets, strict=False)
        if margin:
            collections.deque(itertools.islice(counted, margin), 0)
            start = time.perf_counter()
        collections.deque(itertools.islice(counted, self.timed_length) if margin else counted, 0)
        seconds = time.perf_counter() - start
        collections.deque(counted, 0)
        length, allowed = sys.maxsize - operator.length_hint(tickets), math.ceil(self.workload.slack * self.length)
        require(abs(length - self.length) <= allowed, f"{self.name} gave {length} elements")
        return seconds


def race(workload: Workload, settings: Settings) -> Result:
    limits: dict[int, _Entrant] = {}
    entrants: dict[str, tuple[_Entrant, _Entrant]] = {}
    absent = {}
    for name in NAMES:
        pipeline, divisor = workload.contenders[name]
        if absence := settings.absence(name) if pipeline else "n/a":
            absent[name] = absence
        elif pipeline:
            if divisor not in limits:
                source = workload.prepare(settings, settings.scaled(workload.size // divisor))
                limits[divisor] = _Entrant("the limit", workload, workload.limit, source)
            entrants[name] = limits[divisor], _Entrant(name, workload, pipeline, limits[divisor].source)
    pairs: dict[str, list[tuple[float, float]]] = {name: [] for name in entrants}
    for turn in range(5 * settings.pairs):
        for name, (limit, entrant) in entrants.items():
            spent = sum(map(sum, pairs[name]))
            slow = name not in (OURS, workload.rival) and turn >= _FEWEST_PAIRS and spent > _PATIENCE
            if slow or (turn >= settings.pairs and spent > _BRIEF * settings.scale):
                continue
            times = {each: each.seconds() for each in ([entrant, limit] if turn % 2 else [limit, entrant])}
            pairs[name].append((times[limit] / workload.cores, times[entrant]))
    return Result(workload, limits[1].timed_items, pairs, absent)


def _verdict(result: Result) -> str:
    workload, share = result.workload, result.share(OURS)
    if workload.target is None:
        return "none"
    verdict = report.target(f"{workload.target:.2f}", share >= workload.target)
    if workload.rival in result.pairs:
        verdict += "; " + report.target(f"no slower than {workload.rival}", share >= result.share(workload.rival))
    return verdict


def _details(result: Result) -> str:
    workload, pairs = result.workload, result.pairs[OURS]
    shares = [limit / own for limit, own in pairs]
    rate = result.items / statistics.median(own for _, own in pairs)
    text = f"- **{workload.name}**: ckptds yields {report.figure(rate)} {workload.unit} a second"
    if workload.cores > 1:
        text += f", {workload.cores * result.share(OURS):.2f} times the serial rate"
    counts = ", ".join(f"{name} {len(each)}" for name, each in result.pairs.items())
    return f"{text}; its pairs range from {min(shares):.2f} to {max(shares):.2f}. Pairs: {counts}. {workload.notes}"


def summary(results: Sequence[Result]) -> str:
    rows = [[result.workload.name, *map(result.cell, NAMES), _verdict(result)] for result in results]
    shares = report.table(["Share of the limit", *NAMES, "Target for ckptds"], rows)
    return "\n".join([shares, "", *map(_details, results)])

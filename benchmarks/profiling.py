"""What `profile=True` adds to the time of a pass."""

import time
from typing import Any

from benchmarks import report
from benchmarks.settings import OURS, Settings
from benchmarks.timing import median_ratio, medians, new_seed, require, settle
from benchmarks.workloads import arrays, elements, text
from benchmarks.workloads.base import Workload

_TEXTS = (text.WORKLOAD, text.LINES)
_TEXT_TARGET = 0.1


def _seconds(ds: Any, profile: bool) -> float:
    settle()
    start = time.process_time()
    with ds.iterator(profile=profile) as it:
        count = sum(1 for _ in it)
    seconds, stats = time.process_time() - start, it.stats()
    require([stage.elements for stage in stats[-1:]] == [count] * profile, "the profile has missed some elements")
    return seconds


def _row(workload: Workload, settings: Settings) -> list[str]:
    source, pipeline = workload.prepare(settings, settings.scaled(workload.size)), workload.contenders[OURS].pipeline
    assert pipeline
    _seconds(pipeline(source, new_seed()), True)
    pairs = []
    for number in range(settings.pairs):
        order = (True, False) if number % 2 else (False, True)
        took = {profile: _seconds(pipeline(source, new_seed()), profile) for profile in order}
        pairs.append((took[True], took[False]))
    (on, off), added = medians(pairs), median_ratio(pairs) - 1
    target = report.target(f"under {_TEXT_TARGET:.0%}", added < _TEXT_TARGET) if workload in _TEXTS else ""
    return [workload.name, report.duration(off), report.duration(on), f"{added:.0%}", target]


def measure(settings: Settings) -> str:
    rows = [_row(each, settings) for each in (*_TEXTS, arrays.WORKLOAD, elements.WORKLOAD)]
    return report.table(["Workload", "Without", "With", "Added", "Target"], rows)

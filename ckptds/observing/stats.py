"""What `stats()` returns."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptds.common.messages import escaped, table
from ckptds.kernel.profiling import Path, Profile
from ckptds.kernel.stations import locate
from ckptds.restoring.runner import Place
from ckptds.state.sources import SourceStats, source_lines, sources_at

_MOST_STAGES = 60


class StageStats(NamedTuple):
    """What one stage has done since the iterator was made. Sibling inner datasets and parts are added up.

    Attributes:
        op: The operator's name.
        name: The operator with its functions, such as `map(tokenize)`.
        branch: The inputs of mixtures and the like that the stage lies in, with "inner" for an inner dataset.
        elements: How many it has made, counting those that were read ahead or read again, but not those skipped.
        seconds: Spent in this stage alone, added up over its workers.
        waited: Seconds for which it was asked for an element, and had to wait for its threads or processes.
        workers: How many workers shared those `seconds`.
    """

    op: str
    name: str
    branch: tuple[str | int, ...]
    elements: int
    seconds: float
    waited: float
    workers: int


class Stats(tuple[StageStats, ...]):
    """A `StageStats` for each stage of a profiled iterator, inputs first. It prints as a table.

    Attributes:
        sources: By name, what each source of a mixture has given. It needs no profiling, and holds across restores.
        waited: Seconds that the program has spent waiting for the iterator.
        elapsed: Seconds since the iterator was first used.

    >>> it = Dataset.range(100).map(str).batch(10).iterator(profile=True)
    >>> _ = list(it)
    >>> [(stage.op, stage.elements) for stage in it.stats()]
    [('range', 100), ('map', 100), ('batch', 10)]
    """

    sources: Mapping[str | int, SourceStats] = {}
    waited: float = 0.0
    elapsed: float = 0.0

    @property
    def slowest(self) -> StageStats | None:
        """The stage with the most seconds for each of its workers, or None if nothing has been timed."""
        return max((each for each in self if each.seconds), key=_pace, default=None)

    def __repr__(self) -> str:
        stages = self._stage_lines() if self else ["To time the stages, make the iterator or loader with profile=True."]
        return "\n".join([*stages, *(["", *source_lines(self.sources)] if self.sources else [])])

    def _stage_lines(self) -> list[str]:
        total = sum(each.seconds for each in self) or 1
        cut = sorted((each.seconds for each in self), reverse=True)[:_MOST_STAGES][-1]
        shown = sorted(self, key=lambda each: each.seconds <= cut) if len(self) > _MOST_STAGES else self
        rows = [["stage", "elements", "seconds", "share", "workers", "waited"]]
        for each in shown:
            figures = [f"{each.elements:,}", f"{each.seconds:,.3f}", f"{each.seconds / total:.0%}"]
            workers, waited = str(each.workers) * (each.workers > 1), f"{each.waited:,.3f}" * (each.waited > 0)
            rows.append([_label(each), *figures, workers, waited])
        lines = table(rows, _MOST_STAGES)
        if slowest := self.slowest:
            lines.append(
                f"The slowest stage is {escaped(_label(slowest))}. "
                f"The program has waited for data for {self.waited:,.2f} of {self.elapsed:,.2f} seconds."
            )
        return lines


def _pace(stage: StageStats) -> float:
    return stage.seconds / stage.workers


def _label(stage: StageStats) -> str:
    return f"{'/'.join(map(str, stage.branch))}: {stage.name}" if stage.branch else stage.name


def stats_at(place: Place, profile: Profile | None) -> Stats:
    _, snapshot, stream = place
    stats = Stats(_stages(profile) if profile else ())
    station, stages = locate(stream.scope.node, snapshot, (stream.epoch,)), stream.scope.stages()
    # A stage that is read by index knows its length already, so asking for it takes no I/O.
    read = (each for each in station.walk() if "index" in each.progress and stages[each.node.number].facts.indexable)
    nodes = (node for each in read for node in each.node.walk() if all(n.op != "repeat" for n in node.walk()))
    stats.sources = sources_at(station, {node.number: max(stages[node.number].facts.cardinality, 0) for node in nodes})
    if profile and profile.began:
        stats.waited = sum(meter.total for path, meter in profile.meters.copy().items() if len(path) == 1)
        stats.elapsed = time.perf_counter() - profile.began
    return stats


def _stages(profile: Profile) -> Iterator[StageStats]:
    readings = profile.readings()
    inputs: defaultdict[Path, list[Path]] = defaultdict(list)
    for path in filter(None, readings):
        inputs[path[:-1]].append(path)

    def before(after: Path) -> Iterator[StageStats]:
        for path in inputs[after]:
            yield from before(path)
            name, (elements, seconds, waited, workers) = path[-1].name, readings[path]
            keys = ("inner" if link.is_inner else link.key for link in path)
            branch = tuple(key for key in keys if key is not None)
            yield StageStats(name.partition("(")[0], name, branch, elements, max(seconds, 0.0), waited, workers)

    return before(())

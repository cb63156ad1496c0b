"""Following one rank's batches through a broken trial, along those of the unbroken run."""

import itertools
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptds.testing.drilling.events import Call, Event, Run, Write


class Restart(NamedTuple):
    number: int
    resumed: int
    """How many batches of the unbroken run come before its first."""
    restored: bool
    """Whether it restored an iterator."""
    saved: int
    """The step of the last checkpoint that was surely whole by then, or 0."""


class Departure(NamedTuple):
    """The first batch that is not the unbroken run's."""

    restart: int
    step: int
    found: Call
    expected: Call | None
    same_as: int | None
    """The step at which the unbroken run has that batch."""


@dataclass
class Course:
    restarts: list[Restart] = field(default_factory=list)
    """Those that drew a batch."""
    departure: Departure | None = None
    end: int = 0
    """The step that the trial ended at."""


class Track:
    """One rank's training batches in the unbroken run."""

    def __init__(self, unbroken: Run, rank: int) -> None:
        self.rank = rank
        self._side = unbroken.side_pipelines(rank)
        self._events = self._own(unbroken)
        self._saves_states = any(event.kind == "save" for event in self._events)
        self._recurring = unbroken.recurring()
        self.batches = _batches(self._events)
        self._indices = defaultdict(list)
        for index, batch in enumerate(self.batches):
            self._indices[batch.digest].append(index)
        starts = [index for index, batch in enumerate(self.batches) if index and batch.position == 1]
        self.epoch_length = starts[0] if starts else None
        self._checkpoints = self._saved_steps(self._events, 0)

    def follow(self, runs: list[Run]) -> Course:
        course, reached, saved = Course(), 0, 0
        stretches = [(number, each) for number, run in enumerate(runs) for each in _stretches(self._own(run))]
        for index, (number, events) in enumerate(stretches):
            batches = _batches(events)
            start = self._locate(batches, reached, index == len(stretches) - 1)
            if start is None:
                course.departure = self._departure(number, saved, batches[0])
                break
            saves = self._saved_steps(events, start)
            if number and (not index or stretches[index - 1][0] != number):
                restored = any(event.kind == "restore" for event in events)
                # A program may resume by drawing batches and dropping them. It saves nothing meanwhile.
                dropped = saved in self._checkpoints and start + len(batches) > saved < min(saves, default=saved + 1)
                course.restarts.append(Restart(number, max(start, saved) if dropped else start, restored, saved))
            agreed = self._agreement(batches, start)
            if agreed < len(batches) and start + agreed < len(self.batches):
                course.departure = self._departure(number, start + agreed, batches[agreed])
                break
            course.end = start + len(batches)
            reached, saved = max(reached, course.end), max(saves, default=saved)
        return course

    def saves_before_the_step(self) -> bool:
        """Whether saves follow the drawing of a batch much sooner than the next drawing does."""
        pauses = defaultdict(list)
        for event, following in itertools.pairwise(self._events):
            if event.kind == "batch" and isinstance(event, Call) and isinstance(following, Call):
                pauses[following.kind].append(following.began - event.ended)
        if not pauses["save"] or not pauses["batch"]:
            return False
        return statistics.median(pauses["save"]) < statistics.median(pauses["batch"]) / 4

    def _own(self, run: Run) -> list[Event]:
        return [e for e in run.events if isinstance(e, Write) or (e.rank == self.rank and e.pipeline not in self._side)]

    def _saved_steps(self, events: list[Event], step: int) -> list[int]:
        """The steps of the saves that were written, and that a batch followed."""
        steps, taken, written = [], None, None
        for event in events:
            if event.kind == "save":
                taken = step
            elif isinstance(event, Write) and event.kind != "begin" and self._saves_states:
                written = taken
            elif isinstance(event, Write) and event.pattern in self._recurring:
                written = step
            elif event.kind == "batch":
                if written:
                    steps.append(written)
                    taken = written = None
                step += 1
        return steps

    def _locate(self, batches: list[Call], reached: int, is_last: bool) -> int | None:
        """Where these batches fit best, without skipping any. Equal batches may come at many steps."""
        first = batches[0]
        if first.digest not in self._indices:
            return reached if reached >= len(self.batches) else None
        starts = [index for index in self._indices[first.digest] if index <= reached]
        starts = [index for index in starts if _place(self.batches[index]) == _place(first)] or starts

        def fit(start: int) -> tuple[int, bool, int]:
            return self._agreement(batches, start), is_last and start + len(batches) == len(self.batches), start

        return max(starts, key=fit, default=None)

    def _agreement(self, batches: list[Call], start: int) -> int:
        count = min(len(batches), len(self.batches) - start)
        return next((i for i in range(count) if batches[i].digest != self.batches[start + i].digest), max(count, 0))

    def _departure(self, restart: int, index: int, found: Call) -> Departure:
        # If the batch is unknown, its position may still say which one it should have been.
        places = [i for i, batch in enumerate(self.batches) if _place(batch) == _place(found)]
        same = min(self._indices.get(found.digest, []), key=lambda i: abs(i - index), default=None)
        if same is None and len(places) == 1 and places[0] > index:
            index = places[0]
        expected = self.batches[index] if index < len(self.batches) else None
        return Departure(restart, index + 1, found, expected, None if same is None else same + 1)


def differing_side_batch(unbroken: Run, runs: list[Run]) -> tuple[int, Call] | None:
    """The first batch of a pipeline such as validation that differs from the unbroken run's there, and its restart."""
    side = {rank: unbroken.side_pipelines(rank) for rank in unbroken.ranks()}
    digests = defaultdict(set)
    for call in unbroken.calls("batch"):
        if call.pipeline in side[call.rank]:
            digests[call.rank, call.pipeline, _place(call)].add(call.digest)
    for number, run in enumerate(runs):
        for call in run.calls("batch"):
            if call.digest not in digests.get((call.rank, call.pipeline, _place(call)), [call.digest]):
                return number, call
    return None


def _place(call: Call) -> tuple[int, int]:
    return call.epoch, call.position


def _batches(events: list[Event]) -> list[Call]:
    return [event for event in events if isinstance(event, Call) and event.kind == "batch"]


def _stretches(events: list[Event]) -> list[list[Event]]:
    """A run's events, cut wherever a restore follows a batch. Those without a batch are left out."""
    stretches: list[list[Event]] = [[]]
    for event in events:
        if event.kind == "restore" and _batches(stretches[-1]):
            stretches.append([])
        stretches[-1].append(event)
    return [stretch for stretch in stretches if _batches(stretch)]

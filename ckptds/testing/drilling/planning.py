"""Choosing the moments to kill at. They count the program's progress, so load and start-up time do not move them."""

import itertools
import random
from collections import defaultdict
from typing import NamedTuple

from ckptds.testing.drilling.events import Call, Event, Run, Write


class Clock(NamedTuple):
    """What counts as a tick: a training batch of one rank or, without ckptds, the write that ends a save."""

    rank: int | None = None
    uncounted: frozenset[str] = frozenset()
    pattern: tuple[str, str] | None = None

    def ticks(self, event: Event) -> bool:
        if isinstance(event, Write):
            return event.pattern == self.pattern
        return event.kind == "batch" and event.rank == self.rank and event.pipeline not in self.uncounted

    def count(self, run: Run) -> int:
        return sum(map(self.ticks, run.events))


class Moment(NamedTuple):
    """After so many ticks of this run, then so many writes, and not before so many seconds."""

    ticks: int = 0
    writes: int = 0
    seconds: float = 0.0


def clock_of(unbroken: Run) -> Clock:
    if ranks := unbroken.ranks():
        return Clock(ranks[0], frozenset(unbroken.side_pipelines(ranks[0])))
    pauses = defaultdict(list)  # A save ends with the write that training follows.
    for write, following in itertools.pairwise(unbroken.writes()):
        if write.kind != "begin":
            pauses[write.pattern].append(following.time - write.time)
    repeated = [pattern for pattern in pauses if len(pauses[pattern]) > 1] or list(pauses)
    # Leaving out the longest pause keeps one hiccup of the machine from deciding.
    scores = {each: (sum(sorted(pauses[each])[:-1]), max(pauses[each])) for each in repeated}
    return Clock(pattern=max(scores, key=scores.__getitem__, default=None))


def plan(unbroken: Run, clock: Clock, kills: int, seed: int) -> list[Moment]:
    """Each kill follows a later save than the one before. Every second one, back from the last, is inside a save."""
    rng = random.Random(seed)
    total = clock.count(unbroken)
    if not total:
        return [Moment(seconds=unbroken.seconds * rng.uniform(0.4, 0.8)) for _ in range(kills)]
    writes, saves, epoch_ends = _landmarks(unbroken, clock)
    if clock.pattern:
        saves = list(range(1, total + 1))
    starts = [tick for tick in saves if 0 < tick < total]
    if not starts:  # It may save when it is signalled.
        targets = sorted(rng.sample(range(1, total + 1), min(kills, total)))
        return [Moment(target - before) for before, target in itertools.pairwise([0, *targets])]

    chosen = rng.sample(starts, min(kills, len(starts)))
    if (at_ends := sorted(epoch_ends.intersection(starts))) and kills > 1 and not epoch_ends.intersection(chosen):
        chosen[0] = rng.choice(at_ends)  # Programs go wrong there more than anywhere.
    chosen = sorted(chosen + rng.choices(starts, k=kills - len(chosen)))
    moments = []
    for number, (resumed, start) in enumerate(itertools.pairwise([0, *chosen])):
        end = next((tick for tick in saves if tick > start), total)
        last = start if clock.pattern else end  # The tick that the next save's writes follow.
        if number and (kills - number) % 2 and len(writes[last]) > 1:
            if last == total and len(writes[start]) > 1:  # What is written at the end may be no checkpoint.
                last = start
            moments.append(Moment(last - resumed, rng.choice(_weak_points(writes[last], (kills - number) % 4 == 1))))
        else:
            moments.append(Moment(max(1, rng.randint(min(start + 1, last), last) - resumed)))
    return moments


def _weak_points(save: list[Write], in_a_file: bool) -> list[int]:
    """After how many of a save's writes a file is empty, or else one file is new and another still old."""
    kinds = ["begin"] if in_a_file else ["rename", "close"]
    found = ([count for count, write in enumerate(save[:-1], 1) if write.kind == kind] for kind in kinds)
    return next(filter(None, found), list(range(1, len(save))))


def between_saves(moments: list[Moment]) -> list[Moment]:
    """The same kills, each moved to just before the save that it was in."""
    return [Moment(max(1, moment.ticks)) if moment.writes else moment for moment in moments]


def _landmarks(run: Run, clock: Clock) -> tuple[dict[int, list[Write]], list[int], set[int]]:
    """The writes that follow each tick, the ticks that a save follows, and those that end an epoch."""
    writes: dict[int, list[Write]] = defaultdict(list)
    saved, epoch_ends, tick = set(), set(), 0
    for event in run.events:
        if isinstance(event, Write):
            writes[tick].append(event)
        elif event.kind == "save" and event.rank == clock.rank:
            saved.add(tick)
        if clock.ticks(event):
            if isinstance(event, Call) and event.position == 1:
                epoch_ends.add(tick)
            tick += 1
    recurring = run.recurring()
    written = {tick for tick, each in writes.items() if any(write.pattern in recurring for write in each)}
    return writes, sorted(saved & written or saved or written), epoch_ends

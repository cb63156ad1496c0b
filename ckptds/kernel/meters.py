"""Meters: how many elements each stage has made, and how long it took over them alone.

A call into a stage is timed, and what the calls inside it took on the same thread is subtracted. A **step** is a call
that lies inside no other, such as a `next` of the last stage, or of the stage that a read-ahead thread reads.

Reading the clock for each element of each stage would slow a quick pipeline down. So a thread that has done much of
that lately times only a random sample of its steps in full. Of the others it takes the total, which is shared out
among the stages as the sample's time was.
"""

from __future__ import annotations

import random
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, repeat
from operator import length_hint
from time import perf_counter
from typing import Any, TypeVar

from ckptds.kernel.cursor import END

T = TypeVar("T")

_SPACING = 500e-6
"""A thread times every step while it has timed no more than one call for each this many seconds of the run."""
_ALLOWANCE = 5000
"""And this many more."""
_SAMPLED = 1 / 100


class _Thread:
    """What one thread is timing."""

    def __init__(self) -> None:
        self.in_step = False
        self.untimed = False
        """It is in a step of which only the total is taken."""
        self.book: defaultdict[Meter, float] = defaultdict(float)
        """Where the seconds of this step go."""
        self.counted = 0.0
        """All the seconds that have been put down to some stage."""
        self.due = perf_counter() - _ALLOWANCE * _SPACING
        """When the calls that have been timed will have been paid for."""


class _Spell:
    """The time between two timed steps, on whatever threads. A meter that has been in an untimed step only counts for
    the rest of it, without finding out for each element which thread it is on."""

    def __init__(self) -> None:
        self.lasts = [True]
        """Emptied when the spell ends."""

    def end(self) -> None:
        lasts, self.lasts = self.lasts, [True]
        lasts.clear()


class Threads(threading.local):
    """The meters of one iterator share this."""

    def __init__(self, spell: _Spell) -> None:
        self.own = _Thread()
        self.spell = spell

    @classmethod
    def new(cls) -> Threads:
        return cls(_Spell())


class Meter:
    def __init__(self, threads: Threads) -> None:
        self.in_bulk = 0
        """Elements that have not come through `each`."""
        self._countdown = repeat(True, sys.maxsize)
        """It goes one step for each that has."""
        self.waited = 0.0
        """Seconds for which the stage had to wait for other threads or processes."""
        self.direct = 0.0
        """Seconds that are known without sampling: in workers, and to open."""
        self.total = 0.0
        """The seconds of the steps that began here, with all that they called."""
        self.threads = threads
        self._timed: defaultdict[Meter, float] = defaultdict(float)
        self._sampled: defaultdict[Meter, float] = defaultdict(float)
        self._untimed = 0.0
        """These three divide the same steps."""

    @property
    def elements(self) -> int:
        return self.in_bulk + sys.maxsize - length_hint(self._countdown)

    def timed(self, function: Callable[..., T], *arguments: Any) -> T:
        """Make a call on behalf of the stage."""
        thread = self.threads.own
        if thread.untimed:
            return function(*arguments)
        return self._time(thread, thread.book if thread.in_step else self._timed, function, *arguments)

    def _time(self, thread: _Thread, book: defaultdict[Meter, float], function: Callable[..., T], *arguments: Any) -> T:
        began, counted, is_step = perf_counter(), thread.counted, not thread.in_step
        try:
            thread.in_step, thread.book = True, book
            if is_step:
                self.threads.spell.end()
            return function(*arguments)
        finally:
            thread.in_step = not is_step
            took = perf_counter() - began
            book[self] += took - (thread.counted - counted)
            thread.counted = counted + took
            thread.due += _SPACING
            if is_step:
                self.total += took

    def each(self, elements: Iterator[Any]) -> Iterator[Any]:
        """The stage's elements, counted and timed. It is no generator, which a `yield from` could close."""
        return compress(self._timed_elements(elements), self._countdown)

    def _timed_elements(self, elements: Iterator[Any]) -> Iterator[Any]:
        """The frequent cases are written out, since a call would show."""
        threads = self.threads
        while True:
            thread = threads.own
            if thread.untimed:
                lasts = threads.spell.lasts
                for element in elements:
                    yield element
                    if not lasts:
                        break
                else:
                    return
                continue
            began, counted = perf_counter(), thread.counted
            if thread.in_step:
                try:
                    element = next(elements, END)
                finally:
                    took = perf_counter() - began
                    thread.book[self] += took - (thread.counted - counted)
                    thread.counted = counted + took
                    thread.due += _SPACING
            elif began < thread.due and _chance() > _SAMPLED:
                try:
                    thread.untimed = True
                    element = next(elements, END)
                finally:
                    thread.untimed = False
                    took = perf_counter() - began
                    self._untimed += took - (thread.counted - counted)
                    self.total += took
            else:
                element = self._time(thread, self._sampled if began < thread.due else self._timed, next, elements, END)
            if element is END:
                return
            yield element

    def wait(self, function: Callable[..., T], *arguments: Any) -> T:
        """Make a call that only waits for others."""
        thread, began = self.threads.own, perf_counter()
        try:
            return function(*arguments)
        finally:
            took = perf_counter() - began
            self.waited += took
            thread.counted += took

    def add(self, seconds: float, elements: int, *, here: bool) -> None:
        """Work that was timed by whoever did it. If that was `here`, on this thread, no other stage is charged."""
        self.direct += seconds
        self.in_bulk += elements
        if here:
            self.threads.own.counted += seconds

    def work_aside(self, function: Callable[..., T], *arguments: Any) -> T:
        """Make a call for the stage on a thread of its own, for which nobody need be waiting."""
        end = self.begin(awaited=False)
        try:
            return function(*arguments)
        finally:
            end()

    def begin(self, *, awaited: bool = True) -> Callable[[], None]:
        """Time the stage from now until the result is called, if it ever is."""
        thread, began = self.threads.own, perf_counter()
        counted = thread.counted

        def end() -> None:
            took = perf_counter() - began
            self.direct += took - (thread.counted - counted)
            self.total += took if awaited and not thread.in_step else 0
            thread.counted = counted + took

        return _nothing if thread.untimed else end

    def _shares(self) -> Iterator[tuple[Meter, float]]:
        timed, sampled = self._timed.copy(), self._sampled.copy()
        sample = sampled or timed
        if not (whole := sum(sample.values())):
            sample, whole = defaultdict(float, {self: 1.0}), 1.0
        yield self, self.direct
        yield from (*timed.items(), *sampled.items())
        yield from ((meter, self._untimed * seconds / whole) for meter, seconds in sample.items())


def seconds_of(meters: Iterable[Meter]) -> dict[Meter, float]:
    """How long each of an iterator's stages has worked."""
    seconds: defaultdict[Meter, float] = defaultdict(float)
    for meter in meters:
        for other, share in meter._shares():
            seconds[other] += share
    return seconds


def _nothing() -> None:
    pass


_chance = random.Random().random
"""Not the global generator, whose draws belong to the program."""

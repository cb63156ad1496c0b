"""What a cursor is told about its surroundings when it opens."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast

log = logging.getLogger("ckptds")

Key: TypeAlias = str | int | None
"""Names one input of a stage: None for an only input."""
Path: TypeAlias = tuple[Key, ...]
"""Leads from a pipeline's last stage to another, with a step for each adaptable or many-input stage on the way."""


class Closeable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closeable)


class Resources:
    """What one iterator keeps across epochs and restores, such as worker pools, and closes when it closes."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        """Anything that waits for another thread or process must give up soon after this is set."""
        self._lock = threading.RLock()
        self._items: dict[Hashable, Closeable] = {}

    def get(self, key: Hashable, make: Callable[[], C]) -> C:
        with self._lock:
            item = self._items.get(key)
            if item is None and not self.closed.is_set():
                item = self._items[key] = make()
        if self.closed.is_set():
            self.close()
            raise ValueError("the iterator is closed")
        return cast(C, item)

    def rest(self) -> None:
        """The stream has ended. Items with a `rest()` method let go of what is cheap to get back."""
        for item in list(self._items.values()):
            if hasattr(item, "rest"):
                item.rest()

    def close(self) -> None:
        self.closed.set()
        while self._items:  # Without the lock, which another thread may have held when this process was forked.
            with suppress(KeyError):
                self._items.popitem()[1].close()


class Restore:
    """What the restore in progress may accept, and what it has to tell the user. Strict again once it is over."""

    def __init__(self, *, adapt: bool = False) -> None:
        self.adapt = adapt
        self.edited = False
        """A function of an enclosing pipeline has changed, which may explain a replay that goes astray."""
        self.lossy = False
        """A stage whose replay goes astray may drop what it held."""
        self.changes: list[str] = []
        self.warnings: list[str] = []

    def finish(self) -> None:
        self.adapt = self.edited = self.lossy = False


class Switch(NamedTuple):
    """An adapted argument keeps its `old` value before `boundary`, which is `(*epoch, clock)` or a prefix of that."""

    boundary: tuple[int, ...]
    old: Any
    deferred: bool = False
    """The old value lasts one step longer, until buffers that have already seen the end under it have drained."""


class Schedule(NamedTuple):
    """The values of one adaptable argument during one epoch, as `(until, value)` stretches of the stage's clock."""

    stretches: list[tuple[float, Any]]

    def at(self, clock: int) -> tuple[float, Any]:
        for stretch in self.stretches:
            if clock < stretch[0]:
                break
        return stretch

    def limit(self) -> float:
        """For an argument that caps the clock, where -1 is no cap: the point at which the clock stops."""
        reached: float = 0
        for until, cap in self.stretches:
            if 0 <= cap < until:
                return max(reached, int(cap))
            reached = max(reached, until)
        return math.inf


class Context(NamedTuple):
    resources: Resources
    as_dataset: Callable[[Any], Any]
    """Puts the facade around a stage, for operators that hand datasets to the user."""
    restore: Restore
    epoch: tuple[int, ...] = (0,)
    """The iterator's epoch, then the pass of each enclosing `repeat`."""
    place: tuple[Any, ...] = ()
    """One item for each inner dataset or part that this one lies in."""
    switches: Mapping[Path, tuple[Switch, ...]] = {}
    path: Path = ()

    @property
    def epoch_key(self) -> tuple[int, ...]:
        """The epoch without leading zeros, so that a dataset has the same first epoch in any number of repeats."""
        first = next((i for i, number in enumerate(self.epoch) if number), len(self.epoch))
        return self.epoch[first:]

    def in_pass(self, number: int) -> Context:
        return self._replace(epoch=(*self.epoch, number))

    def into(self, key: Key = None) -> Context:
        """The context for an input of an adaptable or many-input stage."""
        return self._replace(path=(*self.path, key)) if self.switches else self

    def schedule(self, value: Any) -> Schedule:
        """The schedule of this stage's adaptable argument, which now has `value`."""
        stretches: list[tuple[float, Any]] = []
        for boundary, old, deferred in self.switches.get(self.path, ()):
            if boundary[:-1] == self.epoch:
                stretches.append((boundary[-1] + deferred, old))
            elif boundary > self.epoch:
                stretches.append((math.inf, old))
        return Schedule([*stretches, (math.inf, value)])

    @property
    def settled(self) -> bool:
        """No old value applies in this epoch, here or upstream, so cardinalities and indices can be trusted."""
        return not any(
            switch.boundary > self.epoch
            for path, switches in self.switches.items()
            if path[: len(self.path)] == self.path
            for switch in switches
        )

"""The words in which an operator states its rules for `adapt=True`.

A changed argument goes to its stage's `accept`, which says what effect the change has on that stage's stream. Each
stage downstream is then asked in turn, through `bear`, what that effect becomes in its own stream. Any of them may
refuse, and one that has no rule does.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from ckptds.kernel.description import Node
    from ckptds.kernel.stage import Stage
    from ckptds.kernel.stations import Station


class Effect(Enum):
    """How a stream differs, from the saved position on, from what it would have been."""

    VALUES = auto()
    """Each element keeps its index, but may have another value."""
    LENGTH = auto()
    """It ends sooner or later, and is the same up to there."""
    TAIL = auto()
    """It ends sooner or later, and elements near the old or the new end may get other indices."""
    DOUBT = auto()
    """Elements may get other indices. That depends on what a user's function does."""
    ORDER = auto()
    """Elements get other indices."""
    SHAPE = auto()
    """That, and all elements from here on have another shape."""
    SHAPES = auto()
    """That, and elements of the old shape and the new come mixed."""


Bears: TypeAlias = dict[Effect, Effect]

IN_STEP: Bears = {effect: effect for effect in Effect}
"""For a stage that never looks at values to decide what it yields, and that does nothing special at the end."""
BY_VALUE: Bears = {**IN_STEP, Effect.VALUES: Effect.DOUBT}
"""For a stage in which values decide what gets through."""
REGROUPS: Bears = {**IN_STEP, Effect.LENGTH: Effect.TAIL}
"""For a stage that acts on its input's end: it makes a short batch, drains a buffer or turns to another input."""
REGROUPS_BY_VALUE: Bears = {**REGROUPS, Effect.VALUES: Effect.DOUBT}
RESHAPES: Bears = {Effect.SHAPE: Effect.ORDER, Effect.SHAPES: Effect.ORDER}
"""Added to those, for a stage whose elements have a shape of their own."""


class Change(NamedTuple):
    """One argument or function of a stage differs from the checkpoint's."""

    name: str
    """The field. For a source's data it is the DATA field, however many of the values of its identity differ."""
    saved: Station
    new: Node
    stage: Stage | None
    """The stage that `new` describes. It is None when two blobs are compared."""
    downstream: tuple[Station, ...] = ()
    """The stages after it, the nearest first."""

    @property
    def old(self) -> Any:
        return self.saved.node.argument(self.name)


class Accepted(NamedTuple):
    effect: Effect
    remember: Mapping[str, Any] = {}
    """Old values, by name, that replays must still see. Each becomes a `Switch` at the stage's `clock`."""
    for_good: Mapping[str, Any] = {}
    """Values, by name, that every later state must carry. Each becomes a `Switch` with an empty boundary."""
    lengthens: bool = False
    """The stream may now have more elements, which a stage that has ended can no longer give in this epoch."""
    ran_out: bool = False
    """The stage may have ended under the old value, and a buffer downstream may have seen that."""
    lies_ahead: bool = False
    """It changes nothing that the stage has yielded in this epoch, so it may not need `adapt=True`."""
    risk: str = ""
    """What the user must be warned of."""
    suspends: tuple[tuple[Station, str], ...] = ()
    """From `bear`: integer fields that do not hold for the rest of this pass. Each gets a `Switch` at its end."""
    switches: tuple[tuple[Station, str, Switch], ...] = ()
    """Switches that the rule has timed itself, for its own stage or for one downstream."""
    spares: int = 0
    """This many stages downstream notice nothing, so the effect is first borne by the one after them."""
    words: str = ""
    """What has changed, if the rule has found out more than the two descriptions show."""
    way_out: str = ""
    """With `words`: how to do without the change."""


class Refusal(NamedTuple):
    way_out: str = ""
    words: str = ""


def by_index(
    effect: Effect, saved: Station, exact: tuple[Effect, ...], risky: tuple[Effect, ...], way_out: str = ""
) -> Accepted | Refusal:
    """`bear` for a stage that picks elements by their index, and so needs each to keep the index that it had."""
    node = saved.node
    if effect in exact:
        return Accepted(effect)
    if effect in risky:
        cause = "other elements get through" if effect is Effect.DOUBT else "its input is near the old or the new end"
        return Accepted(effect, risk=f"{node.name} goes by index, so if {cause}, some may repeat or be missed")
    return Refusal(way_out or f"That would change which element is which for {node.name}. {REBUILD}")


REBUILD = "Rebuild the pipeline as it was"


class Switch(NamedTuple):
    """An adapted argument keeps its `old` value before `boundary`, which is `(*epoch, clock)` or a prefix of that."""

    boundary: tuple[int, ...]
    old: Any
    deferred: bool = False
    """Buffers downstream have already seen the end under the old value. It holds until they have drained."""


class Schedule:
    """The values of one argument of a stage during one epoch, as `(until, value)` stretches of the stage's clock."""

    def __init__(self, stage: Stage, name: str, epoch: tuple[int, ...]) -> None:
        self.stretches: list[tuple[float, Any]] = []
        for boundary, old, deferred in stage.switches.get(name, ()):
            if boundary[:-1] == epoch:
                self.stretches.append((boundary[-1] + deferred, old))
            elif boundary > epoch:
                self.stretches.append((math.inf, old))
        self.stretches.append((math.inf, getattr(stage, name)))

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

"""What follows from a stage's fields and inputs, without running anything."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

if TYPE_CHECKING:
    from ckptds.kernel.stage import Stage

T = TypeVar("T")


class _Marker(int):
    """An int, equal to tf.data's constant, that prints by name."""

    def __repr__(self) -> str:
        return "INFINITE" if self == -1 else "UNKNOWN"

    __str__ = __repr__


INFINITE: int = _Marker(-1)
UNKNOWN: int = _Marker(-2)


def shortest(lengths: list[int]) -> int:
    """The length of datasets that are read side by side until one ends."""
    if UNKNOWN in lengths:
        return UNKNOWN
    return min((length for length in lengths if length != INFINITE), default=INFINITE)


def total(lengths: list[int]) -> int:
    """The length of datasets that are each read to their end."""
    if INFINITE in lengths:
        return INFINITE
    return UNKNOWN if UNKNOWN in lengths else sum(lengths)


class Lineage(NamedTuple):
    """What upstream stages add to the key of random draws, so that two stages with one seed draw differently."""

    random_maps: int = 0
    shards: tuple[tuple[int, int], ...] = ()

    @classmethod
    def joining(cls, lineages: list[Lineage]) -> Lineage:
        shards = sorted({shard for lineage in lineages for shard in lineage.shards})
        return cls(max((lineage.random_maps for lineage in lineages), default=0), tuple(shards))


class _Fact(Generic[T]):
    """One field of `Facts`. The decorated function gives its value where the stage states none."""

    def __init__(self, default: Callable[[Facts], T]) -> None:
        self._default = default
        self._name = default.__name__

    def __get__(self, facts: Facts, owner: type) -> T:
        if self._name not in facts._stated:
            value = self._default(facts)
        else:
            stated = facts._stated[self._name]
            value = stated() if callable(stated) else stated
        vars(facts)[self._name] = value
        return value


class Facts:
    """A stage states the facts in which it differs from these defaults, as values or as functions that give them.

    Each fact is worked out when it is first asked for, since a length may take I/O.
    """

    def __init__(self, stage: Stage, **stated: Any) -> None:
        self._inputs = [each.facts for each in stage.inputs.values()]
        self._is_unary = None in stage.inputs
        self._stated = stated
        self.depth: int = 1 + max([each.depth for each in self._inputs], default=0)
        self.checks: list[Callable[[Stage], None]] = [check for each in self._inputs for check in each.checks]
        """Each raises a `ValueError` for a stage that may not come after this one."""
        boundaries = [switch.boundary for switches in stage.switches.values() for switch in switches]
        self.last_switch: tuple[int, ...] = max(boundaries + [each.last_switch for each in self._inputs], default=())
        """In epochs before this an adapted argument, here or upstream, has an old value, and lengths may be wrong."""

    @_Fact
    def cardinality(self) -> int:
        return UNKNOWN

    @_Fact
    def indexable(self) -> bool:
        """It has `fetch`."""
        return False

    @_Fact
    def why_stream(self) -> str:
        """For messages, where there is more to say about its lack of random access."""
        return ""

    @_Fact
    def endless(self) -> bool:
        """It goes on for ever, as long as its filters keep letting elements through."""
        return (bool(self._inputs) and all(each.endless for each in self._inputs)) or self.cardinality == INFINITE

    @_Fact
    def batched(self) -> bool:
        """Its elements may be batches that an operator made."""
        return any(each.batched for each in self._inputs)

    @_Fact
    def reshuffles(self) -> bool:
        """Its order is known to differ from epoch to epoch."""
        return any(each.reshuffles for each in self._inputs)

    @_Fact
    def varies(self) -> bool:
        """Its elements may differ from epoch to epoch."""
        return self.reshuffles or any(each.varies for each in self._inputs)

    @_Fact
    def lineage(self) -> Lineage:
        lineages = [each.lineage for each in self._inputs]
        return lineages[0] if self._is_unary else Lineage.joining(lineages)


def one_to_one(stage: Stage, **stated: Any) -> Facts:
    """The facts of a stage that has its only input's length and random access, but for those `stated`."""
    [upstream] = [each.facts for each in stage.inputs.values()]
    inherited = {"cardinality": lambda: upstream.cardinality, "indexable": lambda: upstream.indexable}
    return Facts(stage, **inherited | stated)


def why_not_indexable(stage: Stage) -> str:
    first = next(each for each in stage.walk() if not each.facts.indexable)
    return first.facts.why_stream or f"{first.op} makes this dataset a stream"

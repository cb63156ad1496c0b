"""Where each stage of a pipeline stands in a snapshot, found from the layouts alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptds.kernel.context import Key
from ckptds.kernel.description import Node, Scope
from ckptds.kernel.inputs import Given
from ckptds.kernel.layout import FINISHED, Kind, Layout, Snapshot

AFTER_ALL = 2**63
"""A reading of a clock that no stage reaches."""


class Station(NamedTuple):
    """Where one stage stands in a snapshot."""

    node: Node
    epoch: tuple[int, ...]
    """Shorter than the stage's own epoch if a stage downstream that makes passes is not running."""
    status: str
    """One of "waiting" (not started), "running", "finished", and "indexed" (read by index, with no position)."""
    progress: dict[str, Any]
    """The snapshot's counts and texts, by their names in the layout."""
    holds: bool
    """It holds elements that a restore reads again."""
    inputs: dict[Key, Station]
    inners: Mapping[int, tuple[Scope, Snapshot]]
    given: Mapping[Key, Given] = {}
    """What each input that has started has given, if the stage counts that."""
    state: Snapshot = None

    @property
    def clock(self) -> tuple[int, ...]:
        """The boundary of a `Switch` that takes effect here and now."""
        if self.status == "running" and self.node.operator.clock:
            clock = self.node.operator.clock
            return (*self.epoch, self.progress[clock] if isinstance(clock, str) else clock(self))
        return self.epoch if self.status == "waiting" else (*self.epoch, AFTER_ALL)

    def has(self, *kinds: Kind) -> bool:
        """Whether the stage's layout has a field of one of these kinds."""
        return any(kind in kinds for kind in (self.node.operator.layout or {}).values())

    def walk(self) -> Iterator[Station]:
        for station in self.inputs.values():
            yield from station.walk()
        yield self


def locate(node: Node, state: Snapshot, epoch: tuple[int, ...], *, oldest: bool = False, status: str = "") -> Station:
    """Where each stage stands: now or, with `oldest`, as far back as a restore would go."""
    status = status or ("waiting" if state is None else "finished" if state is FINISHED else "running")
    layout = node.operator.layout
    states: dict[Key, Snapshot] = {}
    progress: dict[str, Any] = {}
    inners: Mapping[int, tuple[Scope, Snapshot]] = {}
    given: dict[Key, Given] = {}
    holds, input_epoch = False, epoch
    if layout is None:
        states[None] = state
    for name, kind, item in _items(layout, state) if layout and status == "running" else ():
        if kind in (Kind.COUNT, Kind.PASSES, Kind.TEXT):
            progress[name] = item
            if kind is Kind.PASSES:
                input_epoch = (*epoch, max(item - 1, 0))
        elif kind is Kind.INPUT:
            states[None] = item
        elif kind is Kind.HELD:
            holds = bool(item.marks)
            progress["read"] = item.marks[0][0] if oldest and holds else item.count
            states[None] = item.marks[0][1] if oldest and item.marks else item.now
        elif kind is Kind.INPUTS:
            states = dict(item)
        elif kind is Kind.COUNTED_INPUTS:
            states, given = dict(item), {entry[0]: Given.of(entry) for entry in item.entries()}
        elif kind is Kind.CURRENT:
            keys = list(node.inputs)
            states = dict.fromkeys(keys[: keys.index(item[0])], FINISHED) | dict([item])
        elif kind is Kind.INNERS:
            inners = {slot[0]: slot[1:] for slot in item if slot is not None}
        elif kind is Kind.PARTS:
            inners = item.known
    inherited = "indexed" if layout and not _follows_inputs(layout) else "" if status == "running" else status
    inputs = {
        key: locate(child, states.get(key), input_epoch, oldest=oldest, status=inherited)
        for key, child in node.inputs.items()
    }
    return Station(node, epoch, status, progress, holds, inputs, inners, given, state)


def _items(layout: Layout, state: Snapshot) -> Iterator[tuple[str, Kind, Any]]:
    for (name, kind), item in zip(layout.items(), (state,) if len(layout) == 1 else state, strict=True):
        if isinstance(kind, Kind):
            yield name, kind, item
        else:
            yield from _items(kind, item)


def _follows_inputs(layout: Layout) -> bool:
    kinds = (Kind.INPUT, Kind.HELD, Kind.INPUTS, Kind.COUNTED_INPUTS, Kind.CURRENT)
    return any(kind in kinds if isinstance(kind, Kind) else _follows_inputs(kind) for kind in layout.values())

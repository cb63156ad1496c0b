"""The old values of adapted arguments: taking them from a state, adding to them, and letting them go."""

from collections.abc import Iterator
from typing import Any

from ckptds.errors import CorruptBlobError
from ckptds.kernel.changes import Switch
from ckptds.kernel.description import Node, Scope, Switches
from ckptds.kernel.stations import AFTER_ALL, Station
from ckptds.restoring.diff import Difference, Pair

_FORMAT_1_ARGUMENTS = {
    **dict.fromkeys(["take", "repeat"], "count"),
    **dict.fromkeys(["batch", "padded_batch", "rebatch"], "batch_size"),
    "sample_from_datasets": "weights",
}
"""Format 1 names an adapted stage by a path, which has a step for each of these and for each named input."""


def saved_switches(saved: Scope) -> Switches:
    """The switches of a state, with each old value checked as the argument itself would be."""
    if not saved.switches:
        return {}
    nodes = {node.number: node for node in saved.node.walk()}
    migrated = dict(_format_1_targets(saved.node, ()))
    checked = {}
    for target, found in saved.switches.items():
        number, name = migrated.get(target, target)
        if found:
            checked[number, name] = tuple(s._replace(old=_checked(nodes.get(number), name, s.old)) for s in found)
    return checked


def _format_1_targets(node: Node, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, str], tuple[int, str]]]:
    name = _FORMAT_1_ARGUMENTS.get(node.operator.tag)
    if name:
        yield (path, ""), (node.number, name)
    for key, each in node.inputs.items():
        yield from _format_1_targets(each, (*path, key) if name or key is not None else path)


def _checked(node: Node | None, name: str, old: Any) -> Any:
    try:
        if node is None:
            raise KeyError
        return node.operator.check_old(name, old)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise CorruptBlobError("the state's record of an adapted argument is malformed.") from None


def still_needed(switches: Switches, oldest: Station) -> Switches:
    """Without the switches that no replay can reach any more."""
    clocks = {station.node.number: station.clock for station in oldest.walk()}
    for station in oldest.walk():
        if station.status == "waiting":  # Then so is what it reads by index.
            clocks |= {each.node.number: station.clock for each in station.walk()}
    kept = {
        target: tuple(s for s in found if s.deferred or not s.boundary or s.boundary > clocks[target[0]])
        for target, found in switches.items()
    }
    return {target: found for target, found in kept.items() if found}


def has_run_out(difference: Difference) -> bool:
    return difference.accepted.ran_out and difference.station.status == "running" and difference.downstream.buffered


def extended(switches: Switches, found: list[Difference], *, defer: bool) -> Switches:
    """With a switch for each changed argument, so that replays up to the saved position use the old value."""
    result = dict(switches)
    for each in found:
        node, accepted = each.station.node, each.accepted
        for name, old in accepted.remember.items() if each.downstream.buffered or each.station.holds else ():
            switch = Switch(each.station.clock, _checked(node, name, old), defer and has_run_out(each))
            result[node.number, name] = (*result.get((node.number, name), ()), switch)
        for name, old in accepted.for_good.items():
            result[node.number, name] = (*result.get((node.number, name), ()), Switch((), _checked(node, name, old)))
        for station, name, switch in accepted.switches:
            result[station.node.number, name] = (*result.get((station.node.number, name), ()), switch)
        for station, name in accepted.suspends:
            result[station.node.number, name] = (Switch((*station.epoch, AFTER_ALL), 0),)
    return result


def renumbered(switches: Switches, pairs: list[Pair]) -> Switches:
    """For the new pipeline, in which stages may have been added or removed."""
    numbers = {pair.saved.node.number: pair.node.number for pair in pairs}
    return {(numbers[number], name): found for (number, name), found in switches.items() if number in numbers}


def undeferred(scope: Scope) -> Scope | None:
    """The scope with its deferred switches in force, if it has any. For use once the stream has ended."""
    if not any(switch.deferred for found in scope.switches.values() for switch in found):
        return None
    return scope.switched(
        {target: tuple(s._replace(deferred=False) for s in found) for target, found in scope.switches.items()}
    )

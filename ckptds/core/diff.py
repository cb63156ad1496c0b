"""How a pipeline differs from the one that a state was saved from."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from ckptds.core.content import content_digest
from ckptds.core.context import Key, Path
from ckptds.core.description import Node, show
from ckptds.core.layout import Kind
from ckptds.core.reading import Station


class Severity(Enum):
    FUNCTION = auto()
    """A function was edited. A restore warns and goes on."""
    STAGES = auto()
    """A map, filter or ignore_errors was added or removed. It needs `adapt=True`."""
    SOURCES = auto()
    """A mixture has a new named source. It needs `adapt=True`."""
    ARGUMENT = auto()
    """An adaptable argument has another value. It needs `adapt=True`."""
    FATAL = auto()


class Downstream(NamedTuple):
    """What lies between a stage and the end of the saved pipeline."""

    path: Path = ()
    buffered: bool = False
    """A stage holds elements."""
    goes_on: bool = False
    """A stage goes on when this input ends, so it will not come back for more."""
    pinned_by: Node | None = None
    """A stage that goes by its input's indices, so that nothing may change which element has which."""

    def through(self, station: Station, key: Key) -> "Downstream":
        node, operator = station.node, station.node.operator
        by_index = station.inputs[key].status == "indexed" != station.status
        pins = by_index or (station.status == "running" and node.arguments.get("num_shards", 1) != 1)
        return Downstream(
            (*self.path, key) if key is not None or operator.adaptable else self.path,
            self.buffered or station.holds,
            self.goes_on or key is not None or Kind.PASSES in (operator.layout or {}).values(),
            node if pins else self.pinned_by,
        )


class Difference(NamedTuple):
    severity: Severity
    text: str
    way_out: str
    station: Station
    """The stage in the saved pipeline."""
    downstream: Downstream


_REBUILD = "Rebuild the pipeline as it was"
_NOTHING_DOWNSTREAM = Downstream()
_DIGESTS = ("content", "names")
"""Arguments that are shown only if nothing more readable differs."""


def differences(saved: Station, node: Node, downstream: Downstream = _NOTHING_DOWNSTREAM) -> Iterator[Difference]:
    """Every difference between the saved pipeline and `node`, sources first."""
    old_run, saved = _peel_saved(saved)
    new_run, node = _peel(node)
    old = saved.node
    if old.operator is not node.operator:
        text = f"stage {node.number} is {node.call}, but the checkpoint has {old.call} there"
        text += f". The pipeline so far is {node}, and the checkpoint's is {old}"
        yield Difference(Severity.FATAL, text, _REBUILD, saved, downstream)
        return
    for key, station in saved.inputs.items():
        if key in node.inputs:
            yield from differences(station, node.inputs[key], downstream.through(saved, key))
    yield from _of_stage(saved, node, downstream)
    was, now = [station.node.op for station in old_run], [each.op for each in new_run]
    if was == now:
        for station, each in zip(old_run, new_run, strict=True):
            yield from _of_stage(station, each, downstream)
        return
    text = f"after {node.name} the pipeline has {', '.join(now) or 'nothing'}, "
    text += f"but the checkpoint has {', '.join(was) or 'nothing'}"
    if downstream.pinned_by and _dropping(each.node for each in old_run) != _dropping(new_run):
        yield Difference(Severity.FATAL, text, _unpinning(downstream.pinned_by), saved, downstream)
    else:
        yield Difference(Severity.STAGES, text, _REBUILD, saved, downstream)


def _dropping(run: Iterable[Node]) -> list[Any]:
    """The stages that decide which elements get through."""
    return [(node.op, [found[:2] for found in node.functions.values()]) for node in run if node.op != "map"]


def _unpinning(node: Node) -> str:
    return node.operator.advice or f"That would change which element is which for {node.name}. {_REBUILD}"


def _peel(node: Node) -> tuple[list[Node], Node]:
    """The optional stages at the end of a pipeline, in order, and the stage before them."""
    run: list[Node] = []
    while node.operator.optional:
        run.insert(0, node)
        node = node.inputs[None]
    return run, node


def _peel_saved(station: Station) -> tuple[list[Station], Station]:
    run: list[Station] = []
    for _ in _peel(station.node)[0]:
        run.insert(0, station)
        station = station.inputs[None]
    return run, station


def _of_stage(saved: Station, node: Node, downstream: Downstream) -> Iterator[Difference]:
    old, operator = saved.node, node.operator
    adaptable, advice = operator.adaptable[0] if operator.adaptable else None, operator.advice
    # A new count keeps the elements before it in their places, which is all that a shard needs.
    if adaptable and downstream.pinned_by and (adaptable != "count" or saved.status == "indexed"):
        adaptable, advice = None, _unpinning(downstream.pinned_by)
    found: list[tuple[Severity, str, str]] = []
    if old.inputs.keys() != node.inputs.keys():
        added = node.inputs.keys() - old.inputs.keys()
        grown = adaptable and old.inputs.keys() < node.inputs.keys() and all(isinstance(key, str) for key in added)
        text = f"{node.name} has the inputs {show(list(node.inputs))}, but the checkpoint has {show(list(old.inputs))}"
        way_out = (
            "Keep every source, with weight 0 to pause it" if adaptable and not grown else "Restore the old inputs"
        )
        found.append((Severity.SOURCES if grown else Severity.FATAL, text, advice or way_out))
    changed = [name for name in old.arguments | node.arguments if not _same(old.arguments, node.arguments, name)]
    for severity, names in (
        (Severity.FATAL, [name for name in changed if name != adaptable]),
        (Severity.ARGUMENT, [name for name in changed if name == adaptable]),
    ):
        if names:
            names = [name for name in names if name not in _DIGESTS] or names
            now, was = (", ".join(f"{name}={show(n.arguments.get(name))}" for name in names) for n in (node, old))
            is_data = any(name not in operator.roles for name in names)
            way_out = "Bring back the data that the run was reading" if is_data else f"Rebuild the pipeline with {was}"
            if is_data and "identity" in operator.roles:
                way_out += " (for data that has only moved, give identity= from the start)"
            found.append((severity, f"{node.name} has {now}, but the checkpoint has {was}", advice or way_out))
    for name in sorted(old.functions.keys() | node.functions.keys()):
        before, after = old.functions.get(name), node.functions.get(name)
        if before is None or after is None:
            text = f"{node.name} has {'no' if after is None else 'a'} {name}, unlike the checkpoint"
            found.append((Severity.FATAL, text, "Rebuild the pipeline as it was"))
        elif before.name != after.name:
            found.append(
                (Severity.FUNCTION, f"{node.name} has {name}={after.name}, but the checkpoint has {before.name}", "")
            )
        elif not before.matches(after):
            text = f"{node.name} has a {name} ({after.name}) whose code or captured values differ from the checkpoint's"
            found.append((Severity.FUNCTION, text, ""))
    for severity, text, way_out in found:
        yield Difference(severity, text, way_out, saved, downstream)


def _same(old: dict[str, Any], new: dict[str, Any], name: str) -> bool:
    return name in old and name in new and content_digest(old[name]) == content_digest(new[name])

"""How a pipeline differs from the one that a state was saved from."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from ckptds.core.content import content_digest
from ckptds.core.context import Path
from ckptds.core.description import Node, show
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


class Difference(NamedTuple):
    severity: Severity
    text: str
    way_out: str
    station: Station
    """The stage in the saved pipeline."""
    path: Path
    buffered: bool
    """A stage downstream holds elements."""


def differences(saved: Station, node: Node, path: Path = (), buffered: bool = False) -> Iterator[Difference]:
    """Every difference between the saved pipeline and `node`, sources first."""
    old_run, saved = _peel_saved(saved)
    new_run, node = _peel(node)
    old = saved.node
    if old.operator is not node.operator:
        text = f"stage {node.number} is {node.call}, but the checkpoint has {old.call} there"
        text += f". The pipeline so far is {node}, and the checkpoint's is {old}"
        yield Difference(Severity.FATAL, text, "Rebuild the pipeline as it was", saved, path, buffered)
        return
    for key, station in saved.inputs.items():
        if key in node.inputs:
            below = (*path, key) if key is not None or old.operator.adaptable else path
            yield from differences(station, node.inputs[key], below, buffered or saved.holds)
    yield from _of_stage(saved, node, path, buffered)
    if [station.node.op for station in old_run] == [each.op for each in new_run]:
        for station, each in zip(old_run, new_run, strict=True):
            yield from _of_stage(station, each, path, buffered)
    else:
        was = ", ".join(station.node.op for station in old_run) or "nothing"
        now = ", ".join(each.op for each in new_run) or "nothing"
        ops = {station.node.op for station in old_run} | {each.op for each in new_run}
        severity = Severity.FATAL if saved.status == "indexed" and ops != {"map"} else Severity.STAGES
        text = f"after {node.name} the pipeline has {now}, but the checkpoint has {was}"
        yield Difference(severity, text, "Rebuild the pipeline as it was", saved, path, buffered)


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


def _of_stage(saved: Station, node: Node, path: Path, buffered: bool) -> Iterator[Difference]:
    old, operator = saved.node, node.operator
    adaptable = operator.adaptable[0] if operator.adaptable and saved.status != "indexed" else None
    found: list[tuple[Severity, str, str]] = []
    if old.inputs.keys() != node.inputs.keys():
        added = node.inputs.keys() - old.inputs.keys()
        grown = adaptable and old.inputs.keys() < node.inputs.keys() and all(isinstance(key, str) for key in added)
        text = f"{node.name} has the inputs {show(list(node.inputs))}, but the checkpoint has {show(list(old.inputs))}"
        way_out = (
            "Keep every source, with weight 0 to pause it" if adaptable and not grown else "Restore the old inputs"
        )
        found.append((Severity.SOURCES if grown else Severity.FATAL, text, way_out))
    changed = [name for name in old.arguments | node.arguments if not _same(old.arguments, node.arguments, name)]
    for severity, names in (
        (Severity.FATAL, [name for name in changed if name != adaptable]),
        (Severity.ARGUMENT, [name for name in changed if name == adaptable]),
    ):
        if names:
            now, was = (", ".join(f"{name}={show(n.arguments.get(name))}" for name in names) for n in (node, old))
            is_data = any(name not in operator.roles for name in names)
            way_out = "Bring back the data that the run was reading" if is_data else f"Rebuild the pipeline with {was}"
            found.append((severity, f"{node.name} has {now}, but the checkpoint has {was}", operator.advice or way_out))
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
        yield Difference(severity, text, way_out, saved, path, buffered)


def _same(old: dict[str, Any], new: dict[str, Any], name: str) -> bool:
    return name in old and name in new and content_digest(old[name]) == content_digest(new[name])

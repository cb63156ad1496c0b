"""How a pipeline differs from the one that a state was saved from, and what the operators' rules make of that."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from ckptds.common.messages import show
from ckptds.identity.content import content_digest
from ckptds.identity.data import ADDED, DATA, TABLE, agree
from ckptds.kernel.changes import REBUILD, Accepted, Change, Effect, Refusal
from ckptds.kernel.context import Key
from ckptds.kernel.data import Comparison
from ckptds.kernel.description import Node
from ckptds.kernel.layout import Kind
from ckptds.kernel.stage import Role, Stage
from ckptds.kernel.stations import Station, locate


class Severity(Enum):
    AHEAD = auto()
    """An argument differs only in what lies ahead. A restore logs that and goes on."""
    FUNCTION = auto()
    """A function was edited. A restore warns and goes on."""
    STAGES = auto()
    """An optional stage was added or removed. It needs `adapt=True`."""
    ARGUMENT = auto()
    """An argument has another value, which the rules accept. It needs `adapt=True`."""
    FATAL = auto()


class Downstream(NamedTuple):
    """What lies between a stage and the end of the pipeline."""

    stations: tuple[Station, ...] = ()
    """The nearest first."""
    goes_on: bool = False
    """A stage goes on when this input ends, so it will not come back for more."""

    @property
    def buffered(self) -> bool:
        return any(station.holds for station in self.stations)

    def through(self, station: Station, key: Key) -> "Downstream":
        return Downstream((station, *self.stations), self.goes_on or key is not None or station.has(Kind.PASSES))

    def behind(self, optional: Sequence[Node]) -> "Downstream":
        """With optional stages in front. They have no position."""
        stations = tuple(locate(node._replace(inputs={}), None, ()) for node in optional)
        return self._replace(stations=stations + self.stations)

    def bear(self, own: Accepted | Refusal) -> Accepted | Refusal:
        """A stage's own verdict, with the effect at the end of the pipeline and the first risk on the way."""
        for station in self.stations[own.spares :] if isinstance(own, Accepted) else ():
            if isinstance(own, Accepted):
                borne = station.node.operator.bear(own.effect, station)
                if isinstance(borne, Refusal):
                    return borne
                own = own._replace(
                    effect=borne.effect, risk=own.risk or borne.risk, suspends=own.suspends + borne.suspends
                )
        return own


class Difference(NamedTuple):
    severity: Severity
    text: str
    way_out: str
    station: Station
    """The stage in the saved pipeline."""
    downstream: Downstream
    accepted: Accepted
    """What it means for the whole pipeline, unless it is fatal."""


class Pair(NamedTuple):
    """A stage of the saved pipeline, and the one in its place now."""

    saved: Station
    node: Node
    downstream: Downstream


_DIGESTS = ("content", "names", DATA)
"""Arguments that are shown only if nothing more readable differs."""


def differences(saved: Station, node: Node, stages: Mapping[int, Stage] = {}) -> Iterator[Difference]:
    """Every difference between the saved pipeline and `node`, sources first. `stages` are `node`'s, by number."""
    for found in _align(saved, node, Downstream()):
        yield from _of_stage(found, stages.get(found.node.number)) if isinstance(found, Pair) else [found]


def pairs(saved: Station, node: Node) -> list[Pair]:
    return [found for found in _align(saved, node, Downstream()) if isinstance(found, Pair)]


def noted_changes(matched: list[Pair]) -> Iterator[tuple[str, str]]:
    """Each noted argument that has changed, as a text and a risk, which is empty if there is none.

    The two streams agree up to the first bad record. But one that was passed over unread has counted as an element.
    """
    for pair in matched:
        for name, role in pair.node.operator.roles.items():
            if role is Role.NOTED and pair.node.argument(name) != pair.saved.node.argument(name):
                now, was = _shown(pair, [name])
                yield f"{pair.node.name} has {now}, but the checkpoint has {was}", _risk_of_recounting(pair)


def _risk_of_recounting(pair: Pair) -> str:
    for station in pair.downstream.stations if pair.saved.status == "running" else ():
        operator = station.node.operator
        if operator.divides:
            return (
                f"{station.node.name} passes over records unread. If it has already passed a bad one, "
                "the shares overlap and miss records until this epoch ends"
            )
        if station.holds or operator.bears.get(Effect.VALUES) is Effect.DOUBT:  # It has read all of its input.
            break
    return ""


def judged(pair: Pair, severity: Severity, text: str, way_out: str, own: Accepted | Refusal) -> Difference:
    """A difference, given what its own stage makes of it."""
    if isinstance(own, Accepted):
        if own.lies_ahead and own.switches:
            severity = Severity.AHEAD
        elif own.lies_ahead:  # A replay may reach back to an earlier pass, or to when the stage counted otherwise.
            unseen = Accepted(Effect.VALUES, remember=own.remember)
            return Difference(Severity.AHEAD, text, way_out, pair.saved, pair.downstream, unseen)
        severity = Severity.ARGUMENT if own.remember else severity  # Such as a function that was not there before.
    verdict = pair.downstream.bear(own)
    if isinstance(verdict, Accepted):
        return Difference(severity, text, way_out, pair.saved, pair.downstream, verdict)
    if severity is Severity.FUNCTION and isinstance(own, Accepted):  # People fix their code, so an edit goes ahead.
        risky = Accepted(Effect.DOUBT, risk="If other elements get through, some may repeat or be missed")
        return Difference(severity, text, way_out, pair.saved, pair.downstream, risky)
    way_out = verdict.way_out or way_out
    return Difference(Severity.FATAL, text, way_out, pair.saved, pair.downstream, Accepted(Effect.ORDER))


def _align(saved: Station, node: Node, downstream: Downstream) -> Iterator[Pair | Difference]:
    """The stages that correspond, sources first, and a difference wherever the shapes of the pipelines part."""
    old_run: list[Station] = []
    while saved.node.operator.optional:
        old_run, saved = [saved, *old_run], saved.inputs[None]
    new_run: list[Node] = []
    while node.operator.optional:
        new_run, node = [node, *new_run], node.inputs[None]
    pair, old = Pair(saved, node, downstream.behind(new_run)), saved.node
    if old.operator is not node.operator:
        text = f"stage {node.number} is {node.call}, but the checkpoint has {old.call} there"
        text += f". The pipeline so far is {node}, and the checkpoint's is {old}"
        yield judged(pair, Severity.FATAL, text, REBUILD, Refusal())
        return
    for key, station in saved.inputs.items():
        if key in node.inputs:
            yield from _align(station, node.inputs[key], pair.downstream.through(saved, key))
    yield pair
    old_nodes = [station.node for station in old_run]
    was, now = [each.op for each in old_nodes], [each.op for each in new_run]
    if was == now:
        for index, station in enumerate(old_run):
            yield Pair(station, new_run[index], downstream.behind(new_run[index + 1 :]))
        return
    text = f"after {node.name} the pipeline has {', '.join(now) or 'nothing'}, "
    text += f"but the checkpoint has {', '.join(was) or 'nothing'}"
    same = 0
    while same < min(len(was), len(now)) and _alike([old_nodes[same]], [new_run[same]]):
        same += 1
    effect = Effect.VALUES if _alike(_dropping(old_nodes), _dropping(new_run)) else Effect.ORDER
    pair = pair._replace(downstream=downstream.behind(new_run[same:]))
    yield judged(pair, Severity.STAGES, text, REBUILD, Accepted(effect))


def _alike(old: list[Node], new: list[Node]) -> bool:
    """Whether these are the same operators with the same functions."""
    if [(node.op, list(node.functions)) for node in old] != [(node.op, list(node.functions)) for node in new]:
        return False
    both = zip(old, new, strict=True)
    return all(
        found.matches(after.functions[name]) for before, after in both for name, found in before.functions.items()
    )


def _dropping(run: list[Node]) -> list[Node]:
    """The stages that decide which elements get through."""
    return [node for node in run if node.operator.bears.get(Effect.VALUES) is not Effect.VALUES]


def _of_stage(pair: Pair, stage: Stage | None) -> Iterator[Difference]:
    old, node, operator = pair.saved.node, pair.node, pair.node.operator

    def difference(name: str, severity: Severity, text: str, way_out: str) -> Difference:
        own = operator.accept(Change(name, pair.saved, node, stage, pair.downstream.stations))
        return judged(pair, severity, f"{text}: it {own.words}" if own.words else text, own.way_out or way_out, own)

    if old.inputs.keys() != node.inputs.keys():
        text = f"{node.name} has the inputs {show(list(node.inputs))}, but the checkpoint has {show(list(old.inputs))}"
        yield difference(_field(operator, Role.INPUT), Severity.ARGUMENT, text, "Restore the old inputs")
    changed = [name for name in old.compared | node.compared if not _same(old.arguments, node.arguments, name)]
    if changed == [TABLE]:  # A warning, since a table is often made anew by the program's own functions.
        text = f"{node.name} has a table with other rows than the checkpoint's"
        risky = Accepted(Effect.DOUBT, risk="If rows have moved, some may repeat or be missed")
        yield judged(pair, Severity.FUNCTION, text, REBUILD, risky)
    data = [name for name in changed if name != TABLE and operator.roles.get(name, Role.DATA) is Role.DATA]
    changed = [name for name in changed if name != TABLE and name not in data]
    data, words, way_out = operator.data.compare(data, old.arguments, node.arguments, stage) if data else Comparison([])
    if data:
        way_out = way_out or "Bring back the data that the run was reading"
        if "identity" in operator.roles:
            way_out += " (for data that has only moved, give identity= from the start)"
        now, was = _shown(pair, [name for name in data if name not in _DIGESTS] or data)
        text = f"{node.name} {words}" if words else f"{node.name} has {now}, but the checkpoint has {was}"
        yield difference(_field(operator, Role.DATA), Severity.ARGUMENT, text, way_out)
    for name in changed:
        now, was = _shown(pair, [name])
        text = f"{node.name} has {now}, but the checkpoint has {was}"
        yield difference(name, Severity.ARGUMENT, text, f"Rebuild the pipeline with {was}")
    for name in sorted(old.functions.keys() | node.functions.keys()):
        before, after = old.functions.get(name), node.functions.get(name)
        if before is None or after is None:
            text = f"{node.name} has {'no' if after is None else 'a'} {name}, unlike the checkpoint"
            if name not in operator.defaults:
                yield judged(pair, Severity.FATAL, text, REBUILD, Refusal())
                continue
        elif before.name != after.name:
            text = f"{node.name} has {name}={after.name}, but the checkpoint has {before.name}"
        elif not before.matches(after):
            text = f"{node.name} has a {name} ({after.name}) whose code or captured values differ from the checkpoint's"
        else:
            continue
        yield difference(name, Severity.FUNCTION, text, REBUILD)


def _field(operator: type[Stage], role: Role) -> str:
    return next((name for name, found in operator.roles.items() if found is role), "")


def _shown(pair: Pair, names: list[str]) -> list[str]:
    nodes = pair.node, pair.saved.node
    return [", ".join(f"{name}={show(node.argument(name))}" for name in names) for node in nodes]


def _same(old: dict[str, Any], new: dict[str, Any], name: str) -> bool:
    if name in ADDED:
        return agree(old.get(name), new.get(name))
    return name in old and name in new and content_digest(old[name]) == content_digest(new[name])

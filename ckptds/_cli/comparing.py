"""How two files differ: in pipeline, in position and in the values that they hold."""

from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_128

from ckptds._cli.foreign import TRAINER_FILE
from ckptds._cli.opening import BadFileError, Opened, describe_leaf
from ckptds._cli.reporting import KIND_NAMES, abridged, inner_name, leaf_content, leaf_type, number, progress
from ckptds.codec.values import pack_pieces
from ckptds.kernel.description import Node
from ckptds.kernel.snapshot import SnapshotWriter, digest_of
from ckptds.kernel.stage import OPERATORS, Role
from ckptds.kernel.stations import Station, locate
from ckptds.restoring.diff import Difference, Severity, differences
from ckptds.state.blob import State

_FAMILIES = [{"state", "checkpoint", "dataset", "pickle", "orbax"}, {"tensor", "value"}, {"saved", "cache"}, {"index"}]
_OUTCOMES = {Severity.AHEAD: "warning", Severity.FUNCTION: "warning", Severity.FATAL: "refused"}
_LABELS = {"warning": "warning", "adapt": "needs adapt", "refused": "refused"}
_VERDICTS = {
    "warning": "A state of A restores into B's pipeline, with a warning.",
    "adapt": "A state of A restores into B's pipeline only with adapt=True.",
    "refused": "A state of A does not restore into B's pipeline, even with adapt=True.",
}
_MOST_LINES = 90
_WIDEST_LINE = 100


def compare(a: Opened, b: Opened) -> dict[str, Any]:
    """What `diff --json` writes."""
    old, new = a.description, b.description
    if not any({old["kind"], new["kind"]} <= family for family in _FAMILIES):
        first, second = (f"{KIND_NAMES[each['kind']]} {each['path']}" for each in (old, new))
        raise BadFileError(f"cannot compare the {first} with the {second}")
    mixed = (old["kind"] == "dataset") != (new["kind"] == "dataset")
    pipeline, position, pairs = [], [], _pairs(a, b)
    for prefix, (ours, theirs) in pairs.items():
        changes = list(_pipeline_changes(ours, theirs, with_data=not mixed))
        pipeline += [each | {"text": prefix + each["text"]} for each in changes]
        position += [each | {"what": prefix + each["what"]} for each in _position_changes(ours, theirs, changes)]
    names = ["kind", "elements", *(("standalone", "step", "digest") if old["kind"] == new["kind"] else ())]
    content = [_change(name, old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name)]
    content += _name_changes(a, b)
    if old["kind"] == new["kind"] or (a.values and b.values):
        content += _value_changes(a, b)
    outcomes = {each["restore"] for each in pipeline}
    verdict = next((outcome for outcome in ("refused", "adapt", "warning") if outcome in outcomes), "exact")
    return {
        "a": old["path"],
        "b": new["path"],
        "same": not (pipeline or position or content),
        "restore": verdict if pairs and "cache" not in (old["kind"], new["kind"]) else None,
        "data_compared": not mixed,
        "states_only": any(
            each["kind"] in ("pickle", "orbax") or each["path"].endswith(TRAINER_FILE) for each in (old, new)
        ),
        "pipeline": pipeline,
        "position": position,
        "content": content,
    }


def _pairs(a: Opened, b: Opened) -> dict[str, tuple[Opened, Opened]]:
    """The pipelines to compare, by what their lines begin with: one of each file, or else those of the same name."""
    if a.node and b.node:
        return {"": (a, b)}
    return {f"{name}: ": (each, b.states[name]) for name, each in a.states.items() if name in b.states}


def _name_changes(a: Opened, b: Opened) -> Iterator[dict[str, Any]]:
    if a.node and b.node and not all("objects" in each.description for each in (a, b)):
        return
    old, new = (dict.fromkeys(each.states, "state") | each.description.get("objects", {}) for each in (a, b))
    yield from (_change(name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name))


def _change(what: str, a: Any, b: Any) -> dict[str, Any]:
    return {"what": what, "a": a, "b": b}


def _pipeline_changes(a: Opened, b: Opened, *, with_data: bool) -> Iterator[dict[str, Any]]:
    if a.node is None or b.node is None:
        return
    old = locate(_comparable(a.node, with_data), a.state.snapshot if a.state else None, ())
    yield from (_pipeline_change(each, "") for each in differences(old, _comparable(b.node, with_data)))
    if a.state and b.state:
        yield from _inner_changes(old, locate(b.node, b.state.snapshot, ()), "")


def _pipeline_change(difference: Difference, where: str) -> dict[str, Any]:
    text = where + difference.text.replace("the checkpoint", "A")
    return {"text": text, "restore": _OUTCOMES.get(difference.severity, "adapt")}


def _comparable(node: Node, with_data: bool) -> Node:
    """Without what a restore disregards, and perhaps without the data, which a state and a dataset name differently."""
    while node.operator.transparent and node.inputs:
        node = node.inputs[None]
    roles = (Role.SHAPING, Role.DATA, None) if with_data else (Role.SHAPING,)
    arguments = {name: value for name, value in node.arguments.items() if node.operator.roles.get(name) in roles}
    inputs = {key: _comparable(each, with_data) for key, each in node.inputs.items()}
    return node._replace(arguments=arguments, inputs=inputs)


def _inner_changes(old: Station, new: Station, where: str) -> Iterator[dict[str, Any]]:
    """Compare the inner datasets that are open in both states and belong to the same element."""
    old, new = _past_optional(old), _past_optional(new)
    if old.node.operator is not new.node.operator:
        return
    for key, station in old.inputs.items():
        if key in new.inputs:
            yield from _inner_changes(station, new.inputs[key], where)
    for index in sorted(old.inners.keys() & new.inners.keys()) if old.epoch == new.epoch else ():
        first, second = (locate(each.inners[index][0].node, each.inners[index][1], ()) for each in (old, new))
        inside = f"{where}in dataset {index} of {new.node.name}, "
        yield from (_pipeline_change(each, inside) for each in differences(first, second.node))
        yield from _inner_changes(first, second, inside)


def _past_optional(station: Station) -> Station:
    while station.node.operator.optional:
        station = station.inputs[None]
    return station


def _position_changes(a: Opened, b: Opened, pipeline: list[Any]) -> Iterator[dict[str, Any]]:
    if a.state is None or b.state is None:
        return
    old, new = a.description, b.description
    found = [_change(name, old[name], new[name]) for name in ("position", "epoch") if old[name] != new[name]]
    found += _stage_changes(old["pipeline"], new["pipeline"], "")
    if not found and not pipeline:
        held = _held if old.get("format_version") == new.get("format_version") else _held_in_any_format
        if (first := held(a.state)) != (second := held(b.state)):
            found.append(_change("digest of what the stages hold", first, second))
    yield from found


def _held(state: State) -> str:
    """A digest of the whole position, with held values, other libraries' states and adapted arguments' past."""
    switches = [[target, list(map(list, found))] for target, found in state.scope.switches.items()]
    return _digest([SnapshotWriter().pack(state.snapshot), switches])


def _held_in_any_format(state: State) -> str:
    """Format 1 says less about one position, and names stages differently in an adapted argument's past."""
    return digest_of(state.snapshot).hex()


def _stage_changes(old: dict[str, Any], new: dict[str, Any], where: str) -> Iterator[dict[str, Any]]:
    while OPERATORS[old["op"]].optional:
        [old] = old["inputs"]
    while OPERATORS[new["op"]].optional:
        [new] = new["inputs"]
    if old["op"] != new["op"]:
        return
    name = f"{where}stage {new['number']} {new['op']}"
    if any(old[field] != new[field] for field in ("status", "epoch", "progress")):
        yield _change(name, progress(old) or "running", progress(new) or "running")
    first, second = ({each["index"]: each["pipeline"] for each in stage["inner"]} for stage in (old, new))
    if first.keys() != second.keys():
        yield _change(f"{name}, open {inner_name(new)}s", list(first), list(second))
    for index in sorted(first.keys() & second.keys()):
        yield from _stage_changes(first[index], second[index], f"{name}, {inner_name(new)} {index}, ")
    inputs = {each["key"]: each for each in new["inputs"]}
    for each in old["inputs"]:
        if each["key"] in inputs:
            yield from _stage_changes(each, inputs[each["key"]], where)


def _value_changes(a: Opened, b: Opened) -> Iterator[dict[str, Any]]:
    for path in {**a.values, **b.values}:
        digests = [_digest(each.values[path]) if path in each.values else None for each in (a, b)]
        if digests[0] != digests[1]:
            old, new = (_leaf_text(each.values[path]) if path in each.values else None for each in (a, b))
            if old == new:
                old, new = (f"{old} (digest {digest})" for digest in digests)
            yield _change(path, old, new)


def _leaf_text(leaf: Any) -> str:
    described = describe_leaf(leaf)
    return f"{leaf_type(described)} {leaf_content(described)}"


def _digest(value: Any) -> str:
    """Of every bit."""
    digest = xxh3_128()
    for piece in pack_pieces(value):
        digest.update(piece if isinstance(piece, bytes) else piece.view())
    return digest.hexdigest()[:16]


def comparison_lines(found: dict[str, Any]) -> Iterator[str]:
    """Nothing, if the files are wholly the same."""
    if found["states_only"]:
        yield "Only the data's states are compared, and not the weights or the rest of another library's checkpoint."
    if found["same"]:
        return
    yield from (f"A: {found['a']}", f"B: {found['b']}")
    if found["pipeline"]:
        yield from ("", "Pipeline of B:")
        lines = [f"  {each['text']}" for each in found["pipeline"]]
        if found["restore"]:
            lines = [
                f"{line} [{_LABELS[each['restore']]}]" for line, each in zip(lines, found["pipeline"], strict=True)
            ]
        yield from abridged(lines, _MOST_LINES)
        if found["restore"]:
            yield _VERDICTS[found["restore"]]
    elif found["restore"]:
        yield from ("", "The pipelines are the same.")
    if not found["data_compared"]:
        yield "The sources' data was not compared, since a state and a wrapped dataset record it differently."
    for section in ("position", "content"):
        if found[section]:
            yield from ("", f"{section.capitalize()}, A -> B:")
            yield from abridged([line for each in found[section] for line in _change_lines(**each)], _MOST_LINES)


def _change_lines(what: str, a: Any, b: Any) -> list[str]:
    line = f"  {what}: {_side(a)} -> {_side(b)}"
    return [line] if len(line) <= _WIDEST_LINE else [f"  {what}:", f"      {_side(a)}", f"   -> {_side(b)}"]


def _side(value: Any) -> str:
    return "absent" if value is None else value if isinstance(value, str) else number(value)

"""A description as lines for people."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ckptds.state.sources import SourceStats, source_lines

KIND_NAMES = {
    "state": "iterator state",
    "checkpoint": "checkpoint",
    "dataset": "wrapped dataset",
    "tensor": "tensor",
    "value": "encoded value",
    "saved": "saved dataset",
    "cache": "cache file",
    "index": "index",
    "pickle": "pickled checkpoint",
    "orbax": "Orbax checkpoint",
}
_STATUSES = {"waiting": "not started", "finished": "finished", "indexed": "read by index", "cached": "behind the cache"}
_USUALLY_ZERO = ("before", "refused")
_MOST_INNER = 4
_MOST_ITEMS = 8
_MOST_VALUES = 100
_LONGEST_TEXT = 200
_WIDEST_COLUMN = 60


def report_lines(found: dict[str, Any]) -> Iterator[str]:
    yield f"{found['path']}: {KIND_NAMES[found['kind']]}, {_size(found['bytes'])}, format {found['format_version']}"
    for name in ("step", "position", "epoch", "reader", "files", "elements"):
        if found.get(name) is not None:
            yield f"  {name:<9} {number(found[name])}"
    if found.get("first_element"):
        yield f"  first     {found['first_element']}"
    if found.get("standalone") and found["kind"] != "dataset":
        yield "  standalone: it holds its dataset"
    if found.get("objects"):
        yield "  objects   " + ", ".join(shortened(f"{name} ({kind})") for name, kind in found["objects"].items())
    for name, state in found.get("states", {}).items():
        yield ""
        where = f", at position {number(state['position'])} of epoch {number(state['epoch'])}"
        yield f"Pipeline of {shortened(name)}{'' if 'pipeline' in found else where}, last stage first:"
        yield from _chain(state["pipeline"], " ", None)
        yield from _sources(state)
    if "pipeline" in found and "states" not in found:
        yield ""
        yield (
            "Filled by this pipeline, last stage first:" if found["kind"] == "cache" else "Pipeline, last stage first:"
        )
        yield from _chain(found["pipeline"], " ", None)
        yield from _sources(found)
    if found.get("values"):
        yield ""
        yield from _values(found["values"])
    if (folder := found.get("folder")) and (folder["damaged"] or folder["older"]):
        yield ""
        yield "Also in the folder:"
        yield from (f"  {each['name']} is newer, but {each['error']}" for each in folder["damaged"])
        yield from abridged([f"  {name}" for name in folder["older"]], _MOST_ITEMS)


def _sources(state: dict[str, Any]) -> Iterator[str]:
    if listed := state.get("sources"):
        sources = {each["name"]: SourceStats(*(each[field] for field in SourceStats._fields)) for each in listed}
        yield ""
        yield from (f"  {line}" for line in source_lines(sources))


def abridged(lines: list[str], most: int) -> list[str]:
    return (
        lines
        if len(lines) <= most
        else [*lines[:most], f"  ... and {len(lines) - most:,} more lines; --json has them all"]
    )


def _chain(stage: dict[str, Any], indent: str, downstream: str | None) -> Iterator[str]:
    """A stage and all that is upstream of it. A run of only inputs stays at one indentation."""
    while True:
        label = f"{stage['number'] or '-':>2} "
        yield f"{indent}{label}{_call(stage)}"
        under = indent + " " * len(label)
        if (stage["status"] != downstream or stage["status"] == "running") and (where := progress(stage)):
            yield f"{under}@ {where}"
        inner = [(f"{inner_name(stage)} {number(each['index'])}", each["pipeline"]) for each in stage["inner"]]
        named = [(f"input {literal(each['key'])}", each) for each in stage["inputs"] if each["key"] is not None]
        hidden = len(inner) - _MOST_INNER
        branches = inner[:_MOST_INNER] + named
        downstream = stage["status"]
        for place, (name, branch) in enumerate(branches, 1):
            last = place == len(branches) and hidden <= 0
            yield f"{under}{'└─' if last else '├─'} {name}"
            yield from _chain(branch, under + ("  " if last else "│ "), downstream)
        if hidden > 0:
            yield f"{under}└─ ... and {hidden:,} more, which --json lists"
        if named or not stage["inputs"]:
            return
        [stage] = stage["inputs"]


def inner_name(stage: dict[str, Any]) -> str:
    return "part" if stage["op"] == "partitioned" else "inner dataset"


def _call(stage: dict[str, Any]) -> str:
    """As in a dataset's `repr`, arguments that are None or False are left out."""
    given = {name: value for name, value in stage["arguments"].items() if value is not None and value is not False}
    shown = [*stage["functions"].values(), *(f"{name}={literal(value)}" for name, value in given.items())]
    return f"{stage['op']}({', '.join(shown)})"


def progress(stage: dict[str, Any]) -> str:
    """Where a stage stands, in words. Empty if it keeps no position of its own."""
    counts, words = dict(stage["progress"]), []
    if stage["status"] in _STATUSES:
        words.append(_STATUSES[stage["status"]])
    if stage["epoch"] is not None and (words or counts):
        words.append(f"epoch {number(stage['epoch'])}")
    if "file" in counts:
        done, name = counts.pop("file"), counts.pop("name")
        if not name:
            return ", ".join([*words, "after the last file" if done else "before the first file"])
        words.append(f"file {number(done + 1)} of {number(stage['arguments'].get('files', 1))} {literal(name)}")
    words += [f"{name} {number(value)}" for name, value in counts.items() if value or name not in _USUALLY_ZERO]
    return ", ".join(words)


def number(value: Any) -> str:
    return f"{value:,}" if type(value) is int else literal(value)


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."


def literal(value: Any) -> str:
    """Like `repr`, but of bounded length, and without escapes for anything that is text."""
    if isinstance(value, str):
        text = shortened(value)
        return f'"{text}"' if "'" in text else f"'{text}'"
    if not isinstance(value, list | dict):
        return repr(value)
    more = [f"... {len(value) - _MOST_ITEMS:,} more"] * (len(value) > _MOST_ITEMS)
    if isinstance(value, list):
        return f"[{', '.join([*map(literal, value[:_MOST_ITEMS]), *more])}]"
    items = [f"{key}: {literal(item)}" for key, item in islice(value.items(), _MOST_ITEMS)]
    return f"{{{', '.join(items + more)}}}"


def _values(values: list[dict[str, Any]]) -> Iterator[str]:
    sizes = [each["bytes"] for each in values if "dtype" in each]
    yield f"Values ({len(sizes):,} arrays, {_size(sum(sizes))}):" if len(sizes) > 1 else "Values:"
    rows = [(each["path"], leaf_type(each), leaf_content(each)) for each in values]
    paths, types = (min(max(len(row[i]) for row in rows[:_MOST_VALUES]), _WIDEST_COLUMN) for i in range(2))
    yield from abridged([f"  {path:<{paths}}  {kind:<{types}}  {text}" for path, kind, text in rows], _MOST_VALUES)


def leaf_type(leaf: dict[str, Any]) -> str:
    return f"{leaf['dtype']}{leaf['shape']}" if "dtype" in leaf else str(leaf["type"])


def leaf_content(leaf: dict[str, Any]) -> str:
    if "dtype" not in leaf:
        return literal(leaf["value"]) if leaf["type"] == "str" else str(leaf["value"])
    more = ["..."] * (math.prod(leaf["shape"]) > len(leaf["first"]))
    is_text = leaf["dtype"].lstrip("<>").startswith(("U", "String", "object"))
    words = [
        f"{item:.4g}" if type(item) is float else literal(item) if is_text else str(item) for item in leaf["first"]
    ]
    return ", ".join(words + more) or "(empty)"


def _size(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:,.1f} {unit}"
    return f"{count} bytes"

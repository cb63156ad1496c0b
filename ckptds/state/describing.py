"""What a blob says about its pipeline, as plain values. It needs no dataset and no function, and does no I/O."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ckptds.codec.envelope import BytesLike, kind_of, unseal, version_of
from ckptds.common.messages import Shortener, show
from ckptds.errors import CorruptBlobError
from ckptds.identity.content import content_digest
from ckptds.kernel.description import Node, Scope
from ckptds.kernel.stage import MAX_DEPTH, Role
from ckptds.kernel.stations import Station, locate
from ckptds.state.blob import State, read_state
from ckptds.state.sources import sources_at
from ckptds.state.wrapping import Wrapped, read_pipeline
from ckptds.storage.paths import shown

# A state holds a pipeline once, however many inner datasets share it, but a description repeats it for each.
_SPARE_STAGES = 50_000
_SPARE_BYTES, _BYTES_PER_BYTE = 4 * 2**20, 64
_LONGEST_CHAIN = 2 * MAX_DEPTH
_DEEPEST_ARGUMENT = 16
_WIDEST_INT = 2048


def describe_state(blob: BytesLike) -> dict[str, Any]:
    """The pipeline and the positions in `blob`, a state or a wrapped dataset, as a dict that `json.dumps` takes.

    It needs neither the dataset nor its functions, and opens none of its files. `pipeline` is the last stage, and each
    stage lists its `inputs`. A state also has the `sources` of its mixtures, as in `DatasetIterator.stats`.

    >>> it = iter(Dataset.range(4).repeat().batch(3))
    >>> it.advance(2)
    2
    >>> found = ckptds.describe_state(it.save_state())
    >>> found["position"], found["pipeline"]["op"], found["pipeline"]["arguments"]
    (2, 'batch', {'batch_size': 3, 'drop_remainder': False})
    >>> source = found["pipeline"]["inputs"][0]["inputs"][0]
    >>> source["op"], source["epoch"], source["progress"]
    ('range', 1, {'index': 2})
    """
    if kind_of(blob) == "dataset":
        return describe_dataset(wrapped_node(unseal(blob, "dataset")), version_of(blob))
    return describe_position(read_state(blob), len(unseal(blob, "state")), version_of(blob))


def describe_position(state: State, size: int, version: int) -> dict[str, Any]:
    """Describe a state whose blob has `size` bytes and is of format `version`."""
    station = locate(state.scope.node, state.snapshot, (state.epoch,))
    return {
        "kind": "state",
        "format_version": version,
        "position": state.position,
        "epoch": state.epoch,
        "standalone": state.dataset is not None,
        "pipeline": _Describer(size).stage(station),  # First, since it refuses what is out of all proportion.
        "sources": [{"name": name} | source._asdict() for name, source in sources_at(station).items()],
    }


def describe_dataset(node: Node, version: int) -> dict[str, Any]:
    return {
        "kind": "dataset",
        "format_version": version,
        "position": None,
        "epoch": None,
        "standalone": True,
        "pipeline": describe_pipeline(node),
    }


def describe_pipeline(node: Node) -> dict[str, Any]:
    """The stages of a pipeline that has no position."""
    return _Describer(0).stage(locate(node, None, ()), status=None)


class _Describer:
    def __init__(self, size: int) -> None:
        self.stages_left = _SPARE_STAGES + size
        self.bytes_left = _SPARE_BYTES + _BYTES_PER_BYTE * size

    def stage(self, station: Station, key: Any = None, status: str | None = "", depth: int = 1) -> dict[str, Any]:
        """`status`, unless it is empty, replaces that of the stage and of all its inputs."""
        if depth > _LONGEST_CHAIN:
            raise CorruptBlobError(f"cannot describe the state: it chains more than {_LONGEST_CHAIN} stages.")
        node = station.node
        own = station.status if status == "" else status
        described = {
            "number": node.number or None,
            "op": node.op,
            "key": key,
            "arguments": {name: plain(value) for name, value in node.shown.items()},
            "functions": {name: found.name for name, found in node.functions.items()},
            "status": own,
            "epoch": station.epoch[-1] if len(station.epoch) > 1 and own in ("running", "indexed") else None,
            "progress": station.progress,
        }
        if status == "" and node.op == "cache":
            status = "cached"
        inputs, inner = [], []
        for name, each in station.inputs.items():
            inputs.append(self.stage(each, name, status, depth + 1))
        opened = dict(station.inners)
        for scope, _ in opened.values():
            self.spend(scope)
        for index, (scope, snapshot) in sorted(opened.items()):
            pipeline = self.stage(locate(scope.node, snapshot, station.epoch), depth=depth + 1)
            inner.append({"index": index, "pipeline": pipeline})
        return described | {"inputs": inputs, "inner": inner}

    def spend(self, scope: Scope) -> None:
        self.stages_left -= scope.node.number
        self.bytes_left -= len(scope.packed)
        if min(self.stages_left, self.bytes_left) < 0:
            raise CorruptBlobError(
                "cannot describe the state: its inner datasets repeat a large pipeline so often that the description "
                "would be out of all proportion to the blob."
            )


def wrapped_node(packed: BytesLike) -> Node:
    """A wrapped pipeline as a description. Stages that states leave out get the number 0, so that the others agree."""
    numbers = iter(range(1, 2**63))

    def build(stage: Wrapped, inputs: dict[Any, Node]) -> Node:
        number = 0 if stage.operator.transparent else next(numbers)
        return Node(number, stage.operator, dict(_wrapped_arguments(stage)), stage.functions, inputs)

    return read_pipeline(packed, build)


def _wrapped_arguments(stage: Wrapped) -> Iterator[tuple[str, Any]]:
    data = {}
    for name, value in stage.fields.items():
        if name == "paths":
            yield name, [shown(path) for path in value["found"]]
        elif stage.operator.roles[name] is Role.DATA:
            data[name] = value
            yield name, outline(value)
        else:
            yield name, value
    if data:
        yield "content", content_digest(data)


class _Outliner(Shortener):
    def repr_ndarray(self, array: np.ndarray[Any, Any], level: int) -> str:
        return f"{array.dtype}{list(array.shape)}"

    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() <= _WIDEST_INT else f"<an int of {x.bit_length()} bits>"


_outliner = _Outliner()
_outliner.maxstring = _outliner.maxother = 60
_outliner.maxdict, _outliner.maxlevel = 8, 3


def outline(value: Any) -> str:
    """Data of any size in a few words, with each array as its dtype and shape."""
    text = _outliner.repr(value)
    return f"{text} ({len(value)} items)" if isinstance(value, list | tuple) and len(value) > 6 else text


def plain(value: Any, depth: int = 0) -> Any:
    """A value in JSON's types. What JSON lacks becomes text."""
    if isinstance(value, np.integer | np.bool_ | np.str_ | np.float16 | np.float32 | np.float64):
        value = value if isinstance(value, np.timedelta64) else value.item()
    kind = type(value)
    if value is None or kind in (bool, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is int and value.bit_length() <= _WIDEST_INT:
        return value
    if depth < _DEEPEST_ARGUMENT:
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return {key if type(key) is str else show(key): plain(item, depth + 1) for key, item in value.items()}
    return outline(value)

"""How many times a pipeline has read its data, from where its stages stand.

An int is a number of whole passes, where nothing shows how far the present one has come. A float includes that.
"""

import re
from collections.abc import Mapping
from typing import Any

from ckptds.kernel.description import Node
from ckptds.kernel.stations import Station, locate
from ckptds.storage.compression import compression_by_name

_ONE_FOR_ONE = ("map", "random_map", "shuffle", "enumerate", "cache", "repeat", "assert_cardinality")
_TOKEN_BYTES = {f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)}
_LARGEST = 2**63


def epochs_read(station: Station, given: int | None, lengths: Mapping[int, int]) -> float:
    """`given` is how many elements have come out. Unlike the position, it leaves out what waits in buffers."""
    misleads = station.status == "finished" or any(each.holds for each in station.walk())
    if misleads and given and (length := _length(station.node, lengths)):
        return _count(given) / length
    return _position(station, lengths)


def _position(station: Station, lengths: Mapping[int, int]) -> float:
    node, progress = station.node, station.progress
    if station.status != "running":
        return _passes(node) if station.status == "finished" else 0.0
    inputs = [_position(each, lengths) for each in station.inputs.values() if each.status != "indexed"]
    inners = [_position(locate(scope.node, snapshot, ()), {}) for scope, snapshot in station.inners.values()]
    if node.op == "repeat":
        before = max(_count(progress["passes"]) - 1, 0) * int(_passes(node.inputs[None]) or 1)
        return before + inputs[0]
    if "file" in progress:
        return _among_files(station)
    if not inputs:
        length = _length(node, lengths) if "index" in progress else 0
        return _count(progress["index"]) / length if length else _mean(inners)
    if inners and (length := _length(node.inputs[None], lengths)):  # The input has been read past the open ones.
        return max(inputs[0] - sum(1 - min(each, 1) for each in inners) / length, 0.0)
    if node.op == "shuffle" and station.holds and (read := _count(progress["read"])):
        out = min(_count(progress["before"]) + _count(progress["emitted"]), read)  # The rest waits in the buffer.
        return type(inputs[0])(inputs[0] * out / read)
    if node.op == "take" and not _repeats(node) and (count := _count(node.argument("count"))):
        return max(inputs[0], _count(progress["taken"]) / count)
    return _mean(inputs) if node.op == "concatenate" else min(inputs)


def _mean(epochs: list[float]) -> float:
    return sum(epochs) / len(epochs) if float in map(type, epochs) else min(epochs, default=0)


def _among_files(station: Station) -> float:
    """As if the files were of one size. An offset in a compressed file says nothing about how much is left."""
    arguments, progress = station.node.arguments, station.progress
    files, size = _count(arguments.get("files")) or 1, _count(arguments.get("bytes"))
    done = min(progress["file"], files)
    if size and "offset" in progress and not compression_by_name(progress["name"]):
        return (done + min(_count(progress["offset"]) * files / size, 1)) / files
    return done / files if done or files > 1 or not progress["name"] else 0


def _passes(node: Node) -> float:
    """How many epochs a stage has made once it has ended."""
    if None not in node.inputs:
        return 1.0
    if node.op == "take" and _repeats(node):
        return 0
    count = _count(node.argument("count")) if node.op == "repeat" else 1
    return min(count * _passes(node.inputs[None]), _LARGEST)


def _repeats(node: Node) -> bool:
    return any(each.op == "repeat" for each in node.walk())


def _length(node: Node, lengths: Mapping[int, int]) -> int:
    """How many elements come out of a stage in one pass over the data, or 0 if the description does not say."""
    arguments = node.arguments
    if None not in node.inputs:
        return lengths.get(node.number) or _source_length(node)
    length = _length(node.inputs[None], lengths)
    if node.op == "shard":
        return len(range(_count(arguments.get("index")), length, _count(arguments.get("num_shards")) or 1))
    if node.op == "take":
        return length if _repeats(node) else min(length, _count(arguments.get("count")) or length)
    return lengths.get(node.number, 0) if node.op not in _ONE_FOR_ONE else length


def _source_length(node: Node) -> int:
    arguments = node.arguments
    if node.op == "range":
        start, stop, step = bounds = [arguments.get(name) for name in ("start", "stop", "step")]
        return _count(-((start - stop) // step)) if set(map(type, bounds)) == {int} and step else 0  # type: ignore[operator]
    if node.op == "from_tensor_slices":
        shape = re.search(r"\[(\d{1,18})[],][\d, ]*]?(, \S+:|, \.\.\.|$)", str(arguments.get("arrays")))
        return int(shape[1]) if shape else 0
    if node.op == "read_tokens" and "elements" not in arguments:
        row = _count(arguments.get("length")) * _TOKEN_BYTES.get(str(arguments.get("dtype")), 0)
        return row and _count(arguments.get("bytes")) // row
    if node.op == "list_files":
        return _count(arguments.get("files", 1))
    return _count(arguments.get("length" if node.op == "from_sequence" else "elements"))


def _count(value: Any) -> int:
    """A blob may hold anything."""
    return min(value, _LARGEST - 1) if type(value) is int and value > 0 else 0

"""From a path to what it holds, whatever kind of ckptds file that is."""

import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgpack
import numpy as np

from ckptds._cli.foreign import is_pickled, orbax_states, pickled_states, trainer_state
from ckptds._cli.reporting import shortened
from ckptds.codec.envelope import KINDS, UnsupportedBlobError, starts_as, unseal_span, version_of
from ckptds.codec.spans import whole_file
from ckptds.codec.values import unpack_value
from ckptds.errors import CheckpointError, CorruptBlobError, DataError
from ckptds.kernel.description import Node, Scope
from ckptds.state.blob import State, read_state
from ckptds.state.describing import (
    describe_dataset,
    describe_pipeline,
    describe_position,
    outline,
    plain,
    wrapped_node,
)
from ckptds.state.standins import NODE, StandIn, as_numpy, is_stand_in
from ckptds.state.store import checkpoint_names, read_checkpoint
from ckptds.storage.access import DEFAULT_ACCESS
from ckptds.storage.folders import Folder, LocalFolder, RemoteFolder
from ckptds.storage.records import RecordFile
from ckptds.storage.urls import WEB, is_url, shown

_LONGEST_STEP = 80
_LONGEST_PATH = 400
_FIRST_VALUES = 6


class BadFileError(Exception):
    """A path cannot be described. The message names it."""


class Opened(NamedTuple):
    description: dict[str, Any]
    """What `inspect --json` writes."""
    node: Node | None = None
    state: State | None = None
    values: Mapping[str, Any] = {}
    """The leaves of a tensor, an encoded value or a checkpoint's objects and `extra`, by their paths."""
    states: Mapping[str, "Opened"] = {}
    """The states among those leaves, or in another library's checkpoint. An only one also gives `node` and `state`."""


def open_path(path: str) -> Opened:
    name = shown(path)
    try:
        if is_url(path):
            return _open_url(path)
        return _open_folder(path) if os.path.isdir(path) else _open_file(path)
    except (CheckpointError, ImportError, ValueError) as error:  # The last two are fsspec's, about a protocol.
        raise BadFileError(f"{name}: {_reason(error, name)}") from None
    except OSError as error:
        raise BadFileError(f"{error.filename or name}: {error.strerror or error}") from None
    except MemoryError:
        raise BadFileError(f"{name}: there is not enough memory to read it") from None


def _reason(error: Exception, path: str) -> str:
    return str(error).removeprefix(f"cannot read {path}: ")


def _open_url(url: str) -> Opened:
    folder = RemoteFolder(url, DEFAULT_ACCESS)
    if not url.startswith(WEB) and (names := checkpoint_names(folder)):
        return _open_newest(folder, names)
    parent, _, name = url.rpartition("/")
    with RemoteFolder(parent, DEFAULT_ACCESS).open(name) as file:
        return _of_file(file, url)


def _open_folder(path: str) -> Opened:
    folder = LocalFolder(Path(path))
    names = checkpoint_names(folder)
    return _open_newest(folder, names) if names else _open_foreign_folder(Path(path))


def _open_newest(folder: Folder, names: list[str]) -> Opened:
    """The checkpoint that `CheckpointStore.restore` would load, and the names of the others."""
    damaged = []
    for name in names:
        path = str(folder.path(name))
        with folder.open(name) as file:
            try:
                checkpoint = read_checkpoint(file, path)
            except UnsupportedBlobError:
                raise
            except CorruptBlobError as error:
                damaged.append({"name": name, "error": _reason(error, path)})
                continue
            opened = _with_file(_of_checkpoint(*checkpoint), file, path)
        older = names[len(damaged) + 1 :]
        opened.description["folder"] = {"path": str(folder.location), "damaged": damaged, "older": older}
        return opened
    raise CorruptBlobError(f"every checkpoint is damaged. The newest is {damaged[0]['name']}: {damaged[0]['error']}")


def _open_foreign_folder(folder: Path) -> Opened:
    if path := trainer_state(folder):
        return _open_file(str(path))
    if (found := orbax_states(folder)) is None:
        raise CorruptBlobError(
            "the folder has no checkpoint files, with names like checkpoint-00000001-step-0.ckpt, and no Orbax item "
            "from IteratorSave. In another library's folder, name the file that holds the state."
        )
    step, blobs = found
    return _of_foreign("orbax", str(step), sum(map(len, blobs.values())), blobs)


def _of_foreign(kind: str, path: str, size: int, blobs: dict[str, bytes]) -> Opened:
    description = {"path": path, "bytes": size, "kind": kind, "format_version": max(map(version_of, blobs.values()))}
    return _with_states(Opened(description), blobs)


def _with_states(opened: Opened, blobs: dict[str, bytes]) -> Opened:
    states = {name: _of_state(blob) for name, blob in blobs.items()}
    opened.description["states"] = {name: each.description for name, each in states.items()}
    if len(states) == 1:
        [only] = states.values()
        opened = only._replace(description=only.description | opened.description, values=opened.values)
    return opened._replace(states=states)


def _open_file(path: str) -> Opened:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise CorruptBlobError("it is a pipe or a device. Save its bytes to a file.")
    with open(path, "rb") as file:
        return _of_file(file, path)


def _of_file(file: BinaryIO, address: str) -> Opened:
    path = shown(address)
    file.seek(0)
    if is_pickled(file.read(4)):
        blobs = {f"state {number}": blob for number, blob in enumerate(pickled_states(file), 1)}
        return _of_foreign("pickle", path, len(whole_file(file)), blobs)
    body = unseal_span(whole_file(file), *KINDS)  # It looks at the first bytes, then reads a block at a time.
    match _kind(file):
        case "state":
            opened = _of_state(whole_file(file).tobytes())
        case "dataset":
            node = wrapped_node(body.tobytes())
            opened = Opened(describe_dataset(node, version_of(whole_file(file))), node)
        case "checkpoint":
            opened = _of_checkpoint(*read_checkpoint(file, path))
        case "records":
            opened = _of_records(RecordFile(file, path))
        case "index":
            opened = _of_index(address)
        case kind:
            opened = _with_values(Opened({"kind": kind}), [(kind, unpack_value(body))])
    return _with_file(opened, file, path)


def _kind(file: BinaryIO) -> str:
    """Of a blob that has been verified: the first value in its map."""
    file.seek(0)
    head = msgpack.Unpacker(file, read_size=64)
    head.read_map_header()
    head.skip()
    return str(head.unpack())


def _with_file(opened: Opened, file: BinaryIO, path: str) -> Opened:
    span = whole_file(file)
    description = {"path": path, "bytes": len(span)} | opened.description | {"format_version": version_of(span)}
    return opened._replace(description=description)


def _of_state(blob: bytes) -> Opened:
    state = read_state(blob)
    return Opened(describe_position(state, len(blob), version_of(blob)), state.scope.node, state)


def _of_checkpoint(step: int, state: bytes | dict[str, Any], extra: Any) -> Opened:
    heading = {"kind": "checkpoint", "step": plain(step)}
    extras = [] if extra is None else [("extra", extra)]
    if isinstance(state, bytes):
        opened = _of_state(state)
        opened.description.update(heading)
        return _with_values(opened, extras) if extras else opened
    blobs, leaves = {}, []
    for name, entry in state.items():
        for path, leaf in _leaves(shortened(name), entry["state"]):
            if type(leaf) is bytes and starts_as(leaf, "state"):
                blobs[path if name in blobs else name] = leaf
            else:
                leaves.append((path, leaf))
    opened = Opened(heading | {"objects": {name: entry["type"] for name, entry in state.items()}})
    return _with_states(_with_values(opened, leaves + extras), blobs)


def _of_records(records: RecordFile) -> Opened:
    node = Scope(records.header).node if type(records.header) is bytes else None
    description = {
        "kind": "cache" if node else "saved",
        "elements": len(records),
        "digest": records.digest.hex(),
        "first_element": outline(records.read(0)) if len(records) else None,
    }
    return Opened(description | ({"pipeline": describe_pipeline(node)} if node else {}), node)


def _of_index(path: str) -> Opened:
    from ckptds.files.indexes.stages import load_catalog  # Other kinds of file do without the readers.

    try:
        catalog = load_catalog(path)
    except DataError as error:
        raise CorruptBlobError(str(error)) from None
    shards = [{"name": each.name, "bytes": each.size, "records": each.records} for each in catalog.shards]
    totals = {"files": len(shards), "elements": sum(each.records for each in catalog.shards)}
    return Opened({"kind": "index", "reader": catalog.op, **totals, "digest": catalog.checksum.hex(), "shards": shards})


def _with_values(opened: Opened, named: list[tuple[str, Any]]) -> Opened:
    values: dict[str, Any] = {}
    for path, leaf in (found for name, value in named for found in _leaves(name, value)):
        values[f"{path} #{len(values)}" if path in values else path] = leaf  # Shortened paths may coincide.
    opened.description["values"] = [{"path": path} | describe_leaf(leaf) for path, leaf in values.items()]
    return opened._replace(values=values)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A list of scalars is one leaf."""
    steps: list[tuple[str, Any]] = []
    if type(value) is StandIn:
        if value.stands_for == NODE and type(value.content) is dict:
            steps = [(str(key), item) for key, item in value.content.items()]
        elif type(value.content) is dict and "data" in value.content:
            steps = [("", value.content["data"])]
        else:
            steps = [("", value.content)]
    elif is_stand_in(value):
        value = as_numpy(value)
    elif isinstance(value, dict):
        steps = [(f"['{key}']" if type(key) is str else f"[{outline(key)}]", item) for key, item in value.items()]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        steps = [(f".{name}", item) for name, item in zip(value._fields, value, strict=True)]
    elif isinstance(value, list | tuple) and any(isinstance(item, np.ndarray | dict | list | tuple) for item in value):
        steps = [(f"[{number}]", item) for number, item in enumerate(value)]
    if not steps or len(path) > _LONGEST_PATH:
        yield path, value
        return
    for step, item in steps:
        yield from _leaves(path + (step if len(step) <= _LONGEST_STEP else f"{step[:_LONGEST_STEP]}...]"), item)


def describe_leaf(leaf: Any) -> dict[str, Any]:
    if isinstance(leaf, np.ndarray):
        first = [_short(item) for item in leaf.reshape(-1)[:_FIRST_VALUES]]
        return {"dtype": str(leaf.dtype), "shape": list(leaf.shape), "bytes": leaf.nbytes, "first": first}
    return {"type": type(leaf).__name__, "value": _short(leaf)}


def _short(value: Any) -> Any:
    if isinstance(value, np.float16 | np.float32):
        value = float(str(value))  # 0.1, where the same bits as a double print as 0.10000000149011612.
    if isinstance(value, np.generic) and type(value).__module__ == "ml_dtypes":
        value = value.item()
    if isinstance(value, str):
        value = shortened(value)
    return outline(value) if isinstance(value, list | tuple | dict) else plain(value)

"""From a path to what it holds, whatever kind of ckptds file that is."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, BinaryIO, NamedTuple

import msgpack
import numpy as np

from ckptds._cli.reporting import shortened
from ckptds.codec.envelope import FORMAT_VERSION, KINDS, UnsupportedBlobError, unseal_span
from ckptds.codec.spans import whole_file
from ckptds.codec.values import unpack_value
from ckptds.core.description import Node, Scope
from ckptds.core.records import RecordFile
from ckptds.errors import CheckpointError, CorruptBlobError
from ckptds.state.blob import State, read_state
from ckptds.state.describing import (
    describe_dataset,
    describe_pipeline,
    describe_position,
    outline,
    plain,
    wrapped_node,
)
from ckptds.state.store import list_checkpoints, read_checkpoint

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
    """The leaves of a tensor, an encoded value or a checkpoint's `extra`, by their paths."""


def open_path(path: str) -> Opened:
    try:
        return _open_folder(path) if os.path.isdir(path) else _open_file(path)
    except CheckpointError as error:
        raise BadFileError(f"{path}: {_reason(error, path)}") from None
    except OSError as error:
        raise BadFileError(f"{error.filename or path}: {error.strerror or error}") from None
    except MemoryError:
        raise BadFileError(f"{path}: there is not enough memory to read it") from None


def _reason(error: Exception, path: str) -> str:
    return str(error).removeprefix(f"cannot read {path}: ")


def _open_folder(folder: str) -> Opened:
    """The checkpoint that `CheckpointStore.restore` would load, and the names of the others."""
    paths = list_checkpoints(folder)
    if not paths:
        raise CorruptBlobError("the folder has no checkpoint files, with names like checkpoint-00000001-step-0.ckpt.")
    damaged = []
    for path in map(str, paths):
        try:
            checkpoint = read_checkpoint(path)
        except UnsupportedBlobError:
            raise
        except CorruptBlobError as error:
            damaged.append({"name": os.path.basename(path), "error": _reason(error, path)})
            continue
        opened = _with_file(_of_checkpoint(*checkpoint), path)
        older = [each.name for each in paths[len(damaged) + 1 :]]
        opened.description["folder"] = {"path": folder, "damaged": damaged, "older": older}
        return opened
    raise CorruptBlobError(f"every checkpoint is damaged. The newest is {damaged[0]['name']}: {damaged[0]['error']}")


def _open_file(path: str) -> Opened:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise CorruptBlobError("it is a pipe or a device. Save its bytes to a file.")
    with open(path, "rb") as file:
        body = unseal_span(whole_file(file), *KINDS)  # It looks at the first bytes, then reads a block at a time.
        match _kind(file):
            case "state":
                opened = _of_state(whole_file(file).tobytes())
            case "dataset":
                node = wrapped_node(body.tobytes())
                opened = Opened(describe_dataset(node), node)
            case "checkpoint":
                opened = _of_checkpoint(*read_checkpoint(path))
            case "records":
                with closing(RecordFile(file, path)) as records:
                    opened = _of_records(records)
            case kind:
                opened = _with_values(Opened(_heading(kind)), kind, unpack_value(body))
    return _with_file(opened, path)


def _kind(file: BinaryIO) -> str:
    """Of a blob that has been verified: the first value in its map."""
    file.seek(0)
    head = msgpack.Unpacker(file, read_size=64)
    head.read_map_header()
    head.skip()
    return str(head.unpack())


def _heading(kind: str) -> dict[str, Any]:
    return {"kind": kind, "format_version": FORMAT_VERSION}


def _with_file(opened: Opened, path: str) -> Opened:
    return opened._replace(description={"path": path, "bytes": os.path.getsize(path)} | opened.description)


def _of_state(blob: bytes) -> Opened:
    state = read_state(blob)
    return Opened(describe_position(state, len(blob)), state.scope.node, state)


def _of_checkpoint(step: int, blob: bytes, extra: Any) -> Opened:
    opened = _of_state(blob)
    opened.description.update(kind="checkpoint", step=plain(step))
    return opened if extra is None else _with_values(opened, "extra", extra)


def _of_records(records: RecordFile) -> Opened:
    node = Scope(records.header).node if type(records.header) is bytes else None
    description = _heading("cache" if node else "saved") | {
        "elements": len(records),
        "digest": records.digest.hex(),
        "first_element": outline(records.read(0)) if len(records) else None,
    }
    return Opened(description | ({"pipeline": describe_pipeline(node)} if node else {}), node)


def _with_values(opened: Opened, name: str, value: Any) -> Opened:
    values: dict[str, Any] = {}
    for path, leaf in _leaves(name, value):
        values[f"{path} #{len(values)}" if path in values else path] = leaf  # Shortened paths may coincide.
    opened.description["values"] = [{"path": path} | describe_leaf(leaf) for path, leaf in values.items()]
    return opened._replace(values=values)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A list of scalars is one leaf."""
    steps: list[tuple[str, Any]] = []
    if isinstance(value, dict):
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
    if isinstance(value, str):
        value = shortened(value)
    return outline(value) if isinstance(value, list | tuple | dict) else plain(value)

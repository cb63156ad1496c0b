"""What a file holds, as digests of its parts. They leave out timestamps and the accidents of serialising.

Nothing is imported or called on a file's say: a pickle is read into inert stand-ins.
"""

import contextlib
import gzip
import hashlib
import io
import json
import mmap
import pickle
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from ckptds.codec.envelope import KINDS, MAGIC, unseal_span
from ckptds.codec.spans import whole_file
from ckptds.codec.values import unpack_value
from ckptds.errors import CheckpointError
from ckptds.identity.content import content_digest
from ckptds.state.blob import read_state
from ckptds.state.store import list_checkpoints

Parts: TypeAlias = Iterator[tuple[str, str]]
"""The name and the digest of each part."""


def contents(path: Path) -> dict[str, str]:
    """The parts of a file or a folder. A `CheckpointStore`'s folder stands for its newest checkpoint."""
    if path.is_dir():
        if checkpoints := list_checkpoints(path):
            return contents(checkpoints[0])
        return {f"/{each.name}{name}": digest for each in path.iterdir() for name, digest in contents(each).items()}
    if not path.is_file():
        return {}
    with open(path, "rb") as file:
        with contextlib.suppress(Exception):  # Whatever its format's reader says of it, its bytes can be compared.
            return dict(_parts(file, path.suffix))
        file.seek(0)
        return {"": _digest(file)}


def _parts(file: IO[bytes], suffix: str) -> Parts:
    head = file.read(512)
    file.seek(0)
    if head.startswith(MAGIC):
        yield from _leaves("", unpack_value(unseal_span(whole_file(file), *KINDS)))  # type: ignore[arg-type]
    elif head.startswith(b"PK\3\4"):
        yield from _zip_parts(zipfile.ZipFile(file))
    elif head.startswith(b"\x1f\x8b"):
        yield from _parts(gzip.GzipFile(fileobj=file), "")  # type: ignore[arg-type]
    elif head[257:262] == b"ustar":
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                yield f"[{member.name!r}]", _digest(archive.extractfile(member) or io.BytesIO(member.linkname.encode()))
    elif head[:2] in (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5") and suffix != ".safetensors":
        yield from _leaves("", _Unpickler(file).load())
        yield " (after the pickle)", _digest(file)
    elif suffix == ".json":
        yield from _leaves("", json.load(file))
    elif suffix == ".safetensors":  # The order of its metadata changes from process to process.
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        yield from _leaves("", {"__metadata__": header.pop("__metadata__", None)})
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[file.tell() :]
        for name, entry in header.items():
            digest = hashlib.sha256(data[slice(*entry["data_offsets"])]).hexdigest()
            yield f"[{name!r}]", f"{entry['dtype']} {entry['shape']} {digest}"
    else:
        yield "", _digest(file)


def _zip_parts(archive: zipfile.ZipFile) -> Parts:
    def digest(name: str) -> str:
        with archive.open(name) as member:
            return _digest(member)

    names = archive.namelist()
    top = names[0].partition("/")[0]
    if f"{top}/data.pkl" in names:  # From torch.save. The pickle refers to each storage by a key.
        with archive.open(f"{top}/data.pkl") as member:
            yield from _leaves("", _Unpickler(member, lambda key: digest(f"{top}/data/{key}")).load())
    else:
        yield from ((f"[{name.removesuffix('.npy')!r}]", digest(name)) for name in names)


def _digest(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while block := file.read(2**20):  # From where it stands, which `hashlib.file_digest` does not promise.
        digest.update(block)
    return digest.hexdigest()


class _StandIn:
    """Takes the place of any object in a pickle, and keeps what it was to be made from."""

    made_by = ""
    arguments: Any
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.made_by == "_codecs.encode" and args[1:] == ("latin1",):  # How protocol 2 spells bytes.
            return args[0].encode("latin1")
        self = super().__new__(cls)
        self.arguments, self.items = [*args, *kwargs.items()], {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storage_digest: Callable[[str], str] = str) -> None:
        super().__init__(file)
        self._storage_digest = storage_digest

    def find_class(self, module: str, name: str) -> type:
        return type("StandIn", (_StandIn,), {"made_by": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        _, kind, key, _device, _size = reference
        return kind, self._storage_digest(key)


def _leaves(name: str, value: Any, inside: tuple[int, ...] = ()) -> Parts:
    if id(value) in inside:
        yield name, "cycle"
        return
    inside = (*inside, id(value))
    if isinstance(value, _StandIn):
        making = list(_leaves("", [value.made_by, value.arguments], inside))
        state = list(_leaves(name, value.state, inside))
        if isinstance(value.state, dict):
            yield from state
        yield name, content_digest([making, [] if isinstance(value.state, dict) else state])
        yield from _leaves(name, value.items, inside) if value.items else ()
    elif isinstance(value, dict) and value:
        for key, item in value.items():
            label = content_digest(list(_leaves("", key, inside))) if isinstance(key, _StandIn | type) else repr(key)
            yield from _leaves(f"{name}[{label}]", item, inside)
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float | str) for item in value):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item, inside)
    elif isinstance(value, set | frozenset):
        yield name, content_digest(sorted(list(_leaves("", item, inside)) for item in value))
    else:
        yield name, _leaf_digest(value)


def _leaf_digest(value: Any) -> str:
    if isinstance(value, bytes) and value.startswith(MAGIC):
        with contextlib.suppress(CheckpointError):
            state = read_state(value)  # A state may also say how its run got there. The batches are compared anyway.
            return f"state {state.epoch} {state.position}"
    if isinstance(value, type) and issubclass(value, _StandIn):
        return value.made_by
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and value.dtype.kind != "T":
        return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, bytes | bytearray):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, list | tuple | str | int | float):
        return hashlib.sha256(ascii(value).encode()).hexdigest()
    return content_digest(value)

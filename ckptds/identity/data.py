"""Digests that look into all of a value, objects too, and are the same wherever the files that it names lie.

`content_digest` cannot change, since format 1 holds its results, even inside other digests. So where it passes over
something, a source's identity gains one of the `ADDED` keys, which a restore compares only if the state has it too.
What is hashed is part of the blob format.
"""

import contextlib
import enum
import os
import re
from collections import UserDict
from pathlib import PurePath
from typing import Any

import msgpack
import numpy as np
from xxhash import xxh3_64_digest

from ckptds.common.extras import is_a
from ckptds.common.tensors import numpy_view
from ckptds.identity.content import (
    MAX_BYTES,
    MAX_ITEMS,
    MAX_NESTING,
    SCALARS,
    LazyArray,
    array_digest,
    container_name,
    evenly,
    examine,
    packed_scalar,
)

DATA, TABLE = ADDED = ("data", "table")
"""Each holds a list of digests, of which one must agree. Other `DATA` is refused, and another `TABLE` is a warning."""

_PATH = re.compile(r"(?:~|\.\.?)?/[\w.][^\n]{0,1024}|[\w:+]+://\S+")
_SAMPLED_FILES, _SAMPLED_BYTES = 16, 4096
_MAX_REPEATS = 2**22
_MAX_CONVERTED_BYTES = 2**28


def without_added(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ADDED}


def agree(saved: Any, now: Any) -> bool:
    """Compares the values of an added key. None stands for a key that is missing."""
    return type(saved) is not list or type(now) is not list or any(type(each) is str and each in now for each in saved)


def identify_content(value: Any) -> dict[str, Any]:
    """The identity of data in memory. `Path`s in it match those with the same text, and the same files elsewhere."""
    content, incomplete = examine(value)
    if not incomplete:
        return {"content": content}
    hasher = _SourceHasher()
    rest = hasher.finish(value)
    paths = [each for each in hasher.later if type(each) is str]
    places = [paths, _files_at(paths)] if paths and os.path.exists(paths[0]) else [paths]
    return {"content": content, DATA: [xxh3_64_digest(rest + _packed(place)).hex() for place in places]}


def captured_digest(value: Any) -> bytes:
    """Of a value that a function captures. Objects in it count by their class, since they may change as it runs."""
    return _Hasher().finish(value)


def element_digest(element: Any) -> bytes:
    """Of what a pipeline has made."""
    return _ElementHasher().finish(element)


def is_path(text: str) -> bool:
    """Whether a string is a URL, or a path that says where it starts."""
    return "/" in text and bool(_PATH.fullmatch(text))


def _last_name(path: str) -> str:
    return path.partition("?")[0].rpartition("/")[2]


def _files_at(paths: list[str]) -> list[Any]:
    """The names below their common folder, and the size and the start of a few of the files."""
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (commonpath refuses a mix with relative paths)
    found: list[Any] = [path[start:] for path in paths]
    for path in (paths[index] for index in evenly(len(paths), _SAMPLED_FILES)):
        if os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                found += [os.path.getsize(path), file.read(_SAMPLED_BYTES)]
    return found


def _packed(items: list[Any]) -> bytes:
    packed: bytes = msgpack.packb(items, unicode_errors="surrogatepass")
    return packed


class _Hasher:
    """Visits each container once, and leaves arrays for the end, when it knows how many bytes they have together."""

    def __init__(self) -> None:
        self.later: list[Any] = []
        """Arrays and the text of paths, each as often as it occurs."""
        self.visited: dict[int, tuple[bytes, slice, Any]] = {}
        self.ranker: _Hasher | None = None

    def finish(self, value: Any) -> bytes:
        outline = self.digest(value, 0)
        arrays = [each for each in self.later if type(each) is not str]
        total = max(sum(array.nbytes for array in arrays), MAX_BYTES)
        digests = [array_digest(array, array.nbytes * MAX_BYTES // total) for array in arrays]
        return xxh3_64_digest(outline + b"".join(digests))

    def digest(self, value: Any, depth: int) -> bytes:
        if type(value) is str:
            return b"s" + xxh3_64_digest(
                (_last_name(value) if is_path(value) else value).encode(errors="surrogatepass")
            )
        if type(value) in SCALARS:
            return b"v" + xxh3_64_digest(packed_scalar(value) or b"")
        start = len(self.later)
        if id(value) in self.visited:  # An object that appears twice must count as two equal ones do.
            found, inside, _ = self.visited[id(value)]
            self.later += self.later[inside] if start < _MAX_REPEATS else ()
            return found
        self.visited[id(value)] = b"itself", slice(0), value
        found = xxh3_64_digest(self.compound(value, depth + 1) if depth < MAX_NESTING else b"")
        self.visited[id(value)] = found, slice(start, len(self.later)), value
        return found

    def rank(self, key: Any) -> tuple[bytes, str]:
        """To sort keys by, without leaving a trace of the order in which they came."""
        if self.ranker is None:
            self.ranker = _Hasher()
            self.ranker.ranker = self.ranker
        return self.ranker.digest(key, 0), str(key) if isinstance(key, str | PurePath) else ""

    def compound(self, value: Any, depth: int) -> bytes:
        if isinstance(value, np.ndarray | LazyArray):
            if value.dtype.kind == "O":
                return repr(value.shape).encode() + self.items(value.flat, depth)  # type: ignore[union-attr]
            self.later.append(value)
            return b"array"
        if isinstance(value, list | tuple):
            return container_name(value) + self.items(value, depth)
        if isinstance(value, dict | set | frozenset):
            simple = set(map(type, value)) in ({str}, {int})
            keys = sorted(value) if simple else sorted(value, key=self.rank)
            items = [dict.__getitem__(value, key) for key in keys] if isinstance(value, dict) else []
            return container_name(value) + self.items(keys, depth) + self.items(items, depth)
        if isinstance(value, enum.Enum):
            return str(value.name).encode()
        if isinstance(value, PurePath):
            return self.path(str(value))
        return packed_scalar(value) or self.instance(value, depth)

    def items(self, items: Any, depth: int) -> bytes:
        whole = type(items) is list and len(items) <= MAX_ITEMS
        chosen = items if whole else [items[index] for index in evenly(len(items), MAX_ITEMS)]
        kinds = set(map(type, chosen))
        if SCALARS.issuperset(kinds):
            with contextlib.suppress(OverflowError):
                if str in kinds:
                    chosen = [_last_name(item) if type(item) is str and is_path(item) else item for item in chosen]
                return b"%d" % len(items) + _packed(chosen)
        return b"%d" % len(items) + b"".join([self.digest(item, depth) for item in chosen])

    def path(self, text: str) -> bytes:
        return os.fsencode(_last_name(text))

    def instance(self, value: Any, depth: int) -> bytes:
        return type(value).__name__.encode()


class _RecordHasher(_Hasher):
    """Also looks into the classes that are meant to hold data: tensors and dataclasses."""

    def instance(self, value: Any, depth: int) -> bytes:
        if is_a(value, "torch", "Tensor"):
            with contextlib.suppress(TypeError, RuntimeError):  # Sparse, quantised, or without data.
                return str(value.dtype).encode() + self.digest(_tensor_as_array(value), depth)
        if fields := getattr(type(value), "__dataclass_fields__", None):
            names = [name for name, field in fields.items() if field.compare and field.init]
            return self.digest({name: getattr(value, name, None) for name in names}, depth)
        return super().instance(value, depth)


def _tensor_as_array(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    try:
        return numpy_view(tensor)
    except (TypeError, RuntimeError, BufferError):  # numpy lacks bfloat16 and the 8-bit floats.
        return tensor.float().numpy()


class _SourceHasher(_RecordHasher):
    def path(self, text: str) -> bytes:
        self.later.append(text)
        return b"path"


class _ElementHasher(_RecordHasher):
    """Also looks into mappings, images and other libraries' arrays, and one level into any other object."""

    inside_object = False

    def instance(self, value: Any, depth: int) -> bytes:
        kind = type(value)
        known = super().instance(value, depth)
        if known != kind.__name__.encode():
            return known
        with contextlib.suppress(Exception):  # Such as a broken image, which is for its reader to report.
            if isinstance(value, UserDict):  # Such as a tokenizer's output. Other mappings may be whole files.
                return self.digest(dict(value), depth)
            if hasattr(kind, "__array__") or hasattr(kind, "__array_interface__"):
                is_a_handle = hasattr(value, "chunks") or getattr(value, "nbytes", 0) > _MAX_CONVERTED_BYTES
                return known if is_a_handle else self.digest(np.asarray(value), depth)
            if not self.inside_object and not callable(value):
                public = {name: item for name, item in vars(value).items() if not name.startswith("_")}
                self.inside_object = True
                try:
                    return known + self.digest(public, depth)
                finally:
                    self.inside_object = False
        return known

"""The parts of a snapshot that are not plain values, and how snapshots become bytes.

A snapshot is nested tuples of None, bools, ints, strs and bytes, in which these may also stand: `Held`, `Frozen`,
`Foreign`, `Parts` and `Scope`. All are immutable and cheap to make; the work of encoding them waits for `save_state`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import msgpack
import xxhash

from ckptds.codec.values import pack_value
from ckptds.core.description import Scope
from ckptds.core.layout import Snapshot
from ckptds.errors import NotSerializableError

Mark: TypeAlias = tuple[int, Snapshot]
"""How many elements of an input had been read, and its snapshot then."""

BIG_INT = 1
"""The msgpack extension type of a count beyond 64 bits."""


class Held:
    """An input's position, with marks from which to read again the elements that a stage still holds.

    A replay from the marks must read `count` elements in all, find the end there if `ended`, see the same `witness`
    (something cheap about the held elements, such as their lengths) and arrive at `now`. Inside another stage's mark,
    a blob keeps only the digest of `now`, so that a state does not double in size with each stage that holds elements.
    """

    __slots__ = ("_digest", "count", "ended", "marks", "now", "witness")

    def __init__(
        self, count: int, ended: bool, witness: Any, marks: tuple[Mark, ...], now: Snapshot, digest: bytes | None = None
    ) -> None:
        self.count = count
        self.ended = ended
        self.witness = witness
        self.marks = marks
        self.now = now
        self._digest = digest

    @property
    def digest(self) -> bytes:
        if self._digest is None:
            self._digest = digest_of(self.now)
        return self._digest


class Frozen:
    """A user's value. `get` may be called at any later time, and must give the same value, which nobody changes."""

    __slots__ = ("_packed", "get", "owner")

    def __init__(self, owner: str, get: Callable[[], Any], packed: bytes | None = None) -> None:
        self.owner = owner
        self.get = get
        self._packed = packed

    @property
    def packed(self) -> bytes:
        if self._packed is None:
            try:
                self._packed = pack_value(self.get())
            except NotSerializableError as error:
                raise NotSerializableError(f"cannot save what {self.owner} holds: {error}") from None
        return self._packed

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).of, (self.owner, self.get())

    @classmethod
    def of(cls, owner: str, value: Any) -> Frozen:
        return cls(owner, lambda: value)


class Foreign(Frozen):
    """Another library's state. Replays do not compare it, since two runs may describe one position differently."""

    __slots__ = ()


class Parts:
    """The parts of a partitioned dataset that one rank, or all ranks, know: `(scope, snapshot)` by part number."""

    __slots__ = ("known", "total")

    def __init__(self, total: int, known: Mapping[int, tuple[Scope, Snapshot]]) -> None:
        self.total = total
        self.known = known


def _common(value: Any) -> Any:
    if isinstance(value, Parts):
        return value.total, [(index, *value.known[index]) for index in sorted(value.known)]
    if isinstance(value, int):
        return msgpack.ExtType(BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))
    raise TypeError(f"a snapshot cannot hold a {type(value).__name__}")


def _for_digest(value: Any) -> Any:
    kind = type(value)
    if kind is Scope:
        return value.digest
    if kind is Held:
        return value.count, value.witness, value.digest
    if kind is Foreign:
        return None
    if kind is Frozen:
        try:
            return value.packed
        except NotSerializableError:  # It cannot be saved, but the iterator must still recover from errors.
            return None
    return _common(value)


def _pack(value: Any, default: Callable[[Any], Any]) -> bytes:
    packed: bytes = msgpack.Packer(default=default, unicode_errors="surrogatepass", buf_size=1024).pack(value)
    return packed


def digest_of(snapshot: Snapshot) -> bytes:
    return xxhash.xxh3_64_digest(_pack(snapshot, _for_digest))


class SnapshotWriter:
    """Packs snapshots for one blob. Each scope is written once, in `scopes`, and referred to by its number."""

    def __init__(self) -> None:
        self.scopes: dict[bytes, int] = {}

    def pack(self, snapshot: Snapshot) -> bytes:
        return _pack(snapshot, self._in_full)

    def _in_full(self, value: Any) -> Any:
        if type(value) is Held:
            return value.count, value.ended, value.witness, _pack(value.marks, self._in_mark), value.now
        return self._in_mark(value)

    def _in_mark(self, value: Any) -> Any:
        kind = type(value)
        if kind is Scope:
            return self.scopes.setdefault(value.packed, len(self.scopes))
        if kind is Held:
            return value.count, value.ended, value.witness, value.marks, value.digest if value.marks else value.now
        return value.packed if isinstance(value, Frozen) else _common(value)

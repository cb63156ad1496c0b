"""The parts of a snapshot that are not plain values, and how snapshots become bytes.

A snapshot is nested tuples of None, bools, ints, strs and bytes, in which these may also stand: `Held`, `Frozen`,
`Foreign`, `Inputs`, `Parts`, `Sparse` and `Scope`. All are immutable and cheap to make; the work of encoding them waits
for `save_state`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import msgpack
import xxhash

from ckptds.codec.values import pack_value
from ckptds.errors import NotSerializableError
from ckptds.kernel.description import Scope
from ckptds.kernel.inputs import Inputs
from ckptds.kernel.layout import Snapshot

Mark: TypeAlias = tuple[int, Snapshot]
"""How many elements of an input had been read, and its snapshot then."""

BIG_INT = 1
"""The msgpack extension type of a count beyond 64 bits."""
_FEW_SCOPES = 64
"""With more, copying their table costs more than keeping packed marks saves."""


class Held:
    """An input's position, with marks from which to read again the elements that a stage still holds.

    A replay from the marks must read `count` elements in all, find the end there if `ended`, see the same `summary`
    (something cheap about the held elements, such as their lengths) and arrive at `now`. Inside another stage's mark,
    a blob keeps only the digest of `now`, so that a state does not double in size with each stage that holds elements.
    """

    __slots__ = ("_digest", "count", "ended", "marks", "now", "summary")

    def __init__(
        self, count: int, ended: bool, summary: Any, marks: tuple[Mark, ...], now: Snapshot, digest: bytes | None = None
    ) -> None:
        self.count = count
        self.ended = ended
        self.summary = summary
        self.marks = marks
        self.now = now
        self._digest = digest

    @property
    def digest(self) -> bytes:
        if self._digest is None:
            self._digest = digest_of(self.now)
        return self._digest


class Log(list[Any]):
    """A list that only grows, so that a snapshot needs only its length, and a worker sends only what is new in it."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self.name = os.urandom(16)

    def __reduce__(self) -> tuple[Any, ...]:
        return Log, (self[:],)


class _Prefix:
    __slots__ = ("length", "log", "read")

    def __init__(self, log: Log, read: Callable[[list[Any]], Any]) -> None:
        self.log, self.length, self.read = log, len(log), read

    def __call__(self) -> Any:
        return self.read(self.log[: self.length])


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
        if isinstance(self.get, _Prefix):
            return type(self), (self.owner, self.get)
        return type(self).of, (self.owner, self.get())

    @classmethod
    def of(cls, owner: str, value: Any) -> Frozen:
        return cls(owner, lambda: value)

    @classmethod
    def logged(cls, owner: str, log: Log, read: Callable[[list[Any]], Any] = list) -> Frozen:
        """What `read` makes of the items that `log` has now."""
        return cls(owner, _Prefix(log, read))


class Foreign(Frozen):
    """Another library's state. Replays do not compare it, since two runs may describe one position differently."""

    __slots__ = ()


class Parts:
    """The parts of a partitioned dataset that one rank, or all ranks, know: `(scope, snapshot)` by part number."""

    __slots__ = ("known", "listings", "total")

    def __init__(
        self, total: int, known: Mapping[int, tuple[Scope, Snapshot]], listings: tuple[tuple[str, str], ...] = ()
    ) -> None:
        self.total = total
        self.known = known
        self.listings = listings
        """In one rank's state: what its patterns matched, which a merge compares."""


class Sparse:
    """Stands for a tuple that is nearly all None, and costs only as much as its other items."""

    __slots__ = ("items", "length")

    def __init__(self, length: int, items: Mapping[int, Any]) -> None:
        self.length = length
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return map(self.items.get, range(self.length))


def replay_length(snapshot: Snapshot) -> int:
    """About how many elements the stages that hold some read again, when they are opened at this snapshot."""
    if type(snapshot) is Held:
        if not snapshot.marks:
            return replay_length(snapshot.now)
        return snapshot.count - snapshot.marks[0][0] + replay_length(snapshot.marks[0][1])
    return sum(map(replay_length, snapshot)) if type(snapshot) in (tuple, Sparse, Inputs) else 0


def _common(value: Any) -> Any:
    if type(value) in (Sparse, Inputs):
        return tuple(value)
    if isinstance(value, Parts):
        parts = [(index, *value.known[index]) for index in sorted(value.known)]
        return value.total, parts, *value.listings
    if isinstance(value, int):
        return msgpack.ExtType(BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))
    raise TypeError(f"a snapshot cannot hold a {type(value).__name__}")


def _for_digest(value: Any) -> Any:
    kind = type(value)
    if kind is Scope:
        return value.digest
    if kind is Held:
        return value.count, value.summary, value.digest
    if kind is Foreign:
        return None
    if kind is Frozen:
        try:
            return value.packed
        except NotSerializableError:  # It cannot be saved, but the iterator must still recover from errors.
            return None
    return _common(value)


def _pack(value: Any, default: Callable[[Any], Any]) -> bytes:
    packed: bytes = msgpack.Packer(default=default, unicode_errors="surrogatepass", buf_size=4096).pack(value)
    return packed


def digest_of(snapshot: Snapshot) -> bytes:
    return xxhash.xxh3_64_digest(_pack(snapshot, _for_digest))


def digest_in_format_1(snapshot: Snapshot) -> bytes:
    def as_then(value: Any) -> Any:
        if type(value) is Held and value.now is not None:
            return value.count, value.summary, digest_in_format_1(value.now)
        return value.digest_in_format_1() if type(value) is Scope else _for_digest(value)

    return xxhash.xxh3_64_digest(_pack(snapshot, as_then))


class _PackedMarks(NamedTuple):
    marks: tuple[Mark, ...]
    packed: bytes
    scopes_before: dict[bytes, int]
    scopes_after: dict[bytes, int]


RecentMarks: TypeAlias = dict[int, _PackedMarks]
"""What the writers of one iterator's states hand on, by the marks' place in a snapshot. Marks seldom change."""


class SnapshotWriter:
    """Packs snapshots for one blob. Each scope is written once, in `scopes`, and referred to by its number."""

    def __init__(self, recent: RecentMarks | None = None) -> None:
        self.scopes: dict[bytes, int] = {}
        self._recent = {} if recent is None else recent
        self._holders = 0

    def pack(self, snapshot: Snapshot) -> bytes:
        return _pack(snapshot, self._in_full)

    def _in_full(self, value: Any) -> Any:
        kind = type(value)
        if kind is Scope:
            return self.scopes.setdefault(value.packed, len(self.scopes))
        if kind is Held:
            return value.count, value.ended, value.summary, self._packed_marks(value.marks), value.now
        return self._in_mark(value)

    def _packed_marks(self, marks: tuple[Mark, ...]) -> bytes:
        self._holders += 1
        if not marks or len(self.scopes) > _FEW_SCOPES:
            return _pack(marks, self._in_mark)
        if recent := self._recent.get(self._holders):
            old, packed, before, after = recent
            if old[0] is marks[0] and old == marks and before == self.scopes:
                if len(after) > len(before):
                    self.scopes = after.copy()
                return packed
        before, packed = self.scopes.copy(), _pack(marks, self._in_mark)
        self._recent[self._holders] = _PackedMarks(marks, packed, before, self.scopes.copy())
        return packed

    def _in_mark(self, value: Any) -> Any:
        kind = type(value)
        if kind is Scope:
            return self.scopes.setdefault(value.packed, len(self.scopes))
        if kind is Held:
            return value.count, value.ended, value.summary, value.marks, value.digest if value.marks else value.now
        if kind is Inputs:
            return value.note, *value.entries()
        return value.packed if isinstance(value, Frozen) else _common(value)

"""Reading snapshots by their layouts alone, and refusing those from a blob that do not fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgpack

from ckptds.codec.values import check_claimed_lengths, unpack_value
from ckptds.errors import CorruptBlobError
from ckptds.kernel.context import Key
from ckptds.kernel.description import Node, Scope
from ckptds.kernel.inputs import Inputs
from ckptds.kernel.layout import FINISHED, Kind, Layout, Snapshot
from ckptds.kernel.snapshot import BIG_INT, Foreign, Frozen, Held, Mark, Parts
from ckptds.kernel.stage import MAX_DEPTH

_MAX_COUNT_BYTES = 64
_MAX_PLAIN_NESTING = 8


def _extension(code: int, data: bytes) -> int:
    if code != BIG_INT or len(data) > _MAX_COUNT_BYTES:
        raise ValueError("an unknown extension type")
    return int.from_bytes(data, "big", signed=True)


def unpack(data: Any) -> Any:
    """Plain msgpack, with arrays as tuples."""
    try:
        check_claimed_lengths(data)
        return msgpack.unpackb(data, use_list=False, max_map_len=0, ext_hook=_extension, unicode_errors="surrogatepass")
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise CorruptBlobError(
            f"the state is malformed: {str(error)[:200].rstrip('.') or type(error).__name__}."
        ) from None


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) is tuple:
        return depth < _MAX_PLAIN_NESTING and all(_is_plain(item, depth + 1) for item in value)
    return value is None or type(value) in (bool, int, str, bytes)


def _expect(sound: bool, node: Node) -> None:
    if not sound:
        raise CorruptBlobError(f"the state of {node.name} is malformed.")


def _tuple(raw: Any, node: Node, length: int | None = None) -> tuple[Any, ...]:
    _expect(type(raw) is tuple and length in (None, len(raw)), node)
    return tuple(raw)


class SnapshotReader:
    """Turns what `SnapshotWriter` packed back into snapshots, refusing whatever does not fit the layouts."""

    def __init__(self, scopes: list[Scope]) -> None:
        self.scopes = scopes

    def read(self, node: Node, raw: Any, in_mark: bool = False, depth: int = 0) -> Snapshot:
        while node.operator.layout is None and None in node.inputs:
            node = node.inputs[None]
        layout = node.operator.layout
        if raw is None:
            return None
        if depth >= MAX_DEPTH:
            raise CorruptBlobError(f"the state nests more than {MAX_DEPTH} stages, counting those of inner datasets.")
        _expect(layout is not None, node)
        return self._fields(node, layout or {}, raw, in_mark, depth + 1)

    def _fields(self, node: Node, layout: Layout, raw: Any, in_mark: bool, depth: int) -> Snapshot:
        items = (raw,) if len(layout) == 1 else _tuple(raw, node, len(layout))
        fields = []
        for kind, item in zip(layout.values(), items, strict=True):
            read: Any = self._field if isinstance(kind, Kind) else self._fields
            fields.append(read(node, kind, item, in_mark, depth))
        return fields[0] if len(layout) == 1 else tuple(fields)

    def _field(self, node: Node, kind: Kind, raw: Any, in_mark: bool, depth: int) -> Any:
        match kind:
            case Kind.COUNT | Kind.PASSES:
                _expect(is_count(raw), node)
            case Kind.TEXT:
                _expect(type(raw) is str, node)
            case Kind.PLAIN:
                _expect(_is_plain(raw), node)
            case Kind.VALUE | Kind.FOREIGN:
                _expect(type(raw) is bytes, node)
                return (Frozen if kind is Kind.VALUE else Foreign)(node.op, partial(unpack_value, raw), raw)
            case Kind.INPUT:
                return self.read(node.inputs[None], raw, in_mark, depth)
            case Kind.HELD:
                return self._held(node, raw, in_mark, depth)
            case Kind.CURRENT:
                _expect(_tuple(raw, node, 2)[1] is not FINISHED, node)
                return self._keyed(node, raw, in_mark, depth)
            case Kind.INPUTS:
                pairs = [self._keyed(node, pair, in_mark, depth) for pair in _tuple(raw, node)]
                _expect(len(dict(pairs)) == len(pairs), node)
                return tuple(pairs)
            case Kind.COUNTED_INPUTS:
                return self._counted(node, _tuple(raw, node), in_mark, depth)
            case Kind.INNERS:
                slots = [
                    None if slot is None else self._inner(node, slot, in_mark, depth) for slot in _tuple(raw, node)
                ]
                _expect(len({slot[0] for slot in slots if slot}) == len(slots) - slots.count(None), node)
                return tuple(slots)
            case Kind.PARTS:
                total, listed = _tuple(_tuple(raw, node)[:2], node, 2)
                listings = tuple(_tuple(each, node, 2) for each in raw[2:])
                _expect(is_count(total) and all(type(text) is str for pair in listings for text in pair), node)
                known = {_tuple(part, node, 3)[0]: part for part in _tuple(listed, node) if _is_part(part, total)}
                _expect(len(known) == len(listed), node)
                parts = _LazyParts(known, partial(self._inner, node, in_mark=in_mark, depth=depth))
                return Parts(total, parts, listings)
        return raw

    def _keyed(self, node: Node, raw: Any, in_mark: bool, depth: int) -> tuple[Key, Snapshot]:
        key, state = _tuple(raw, node, 2)
        _expect(type(key) in (int, str) and key in node.inputs, node)
        return key, state if state is FINISHED else self.read(node.inputs[key], state, in_mark, depth)

    def _counted(self, node: Node, raw: tuple[Any, ...], in_mark: bool, depth: int) -> Inputs:
        """A note and then entries; in format 1, bare pairs."""
        if all(type(item) is tuple and len(item) == 2 and type(item[0]) is not tuple for item in raw):
            raw = None, *((*pair, None, None) for pair in raw)
        entries = [_tuple(entry, node, 4) for entry in raw[1:]]
        _expect(_is_plain(raw[0]) and all(n is None or is_count(n) for entry in entries for n in entry[2:]), node)
        pairs = self._field(node, Kind.INPUTS, tuple(entry[:2] for entry in entries), in_mark, depth)
        return Inputs.of([(*pair, *entry[2:]) for pair, entry in zip(pairs, entries, strict=True)], raw[0])

    def _inner(self, node: Node, raw: Any, in_mark: bool, depth: int) -> tuple[int, Scope, Snapshot]:
        index, number, state = _tuple(raw, node, 3)
        _expect(is_count(index) and is_count(number) and number < len(self.scopes), node)
        return index, self.scopes[number], self.read(self.scopes[number].node, state, in_mark, depth)

    def _held(self, node: Node, raw: Any, in_mark: bool, depth: int) -> Held:
        count, ended, summary, listed, now = _tuple(raw, node, 5)
        _expect(
            is_count(count) and type(ended) is bool and _is_plain(summary) and (in_mark or type(listed) is bytes), node
        )
        marks: list[Mark] = []
        for mark in _tuple(listed if in_mark else unpack(listed), node):
            index, state = _tuple(mark, node, 2)
            _expect(is_count(index) and (marks[-1][0] if marks else -1) < index <= count, node)
            marks.append((index, self.read(node.inputs[None], state, True, depth)))
        if in_mark and marks:
            _expect(type(now) is bytes, node)
            return Held(count, ended, summary, tuple(marks), None, now)
        return Held(count, ended, summary, tuple(marks), self.read(node.inputs[None], now, in_mark, depth))


def _is_part(part: Any, total: int) -> bool:
    return type(part) is tuple and len(part) == 3 and is_count(part[0]) and part[0] < total


class _LazyParts(Mapping[int, tuple[Scope, Snapshot]]):
    """Reads a part only when it is asked for, so that a rank's work does not grow with the other ranks' parts."""

    def __init__(self, raw: dict[int, Any], read: Any) -> None:
        self._raw = raw
        self._read = read

    def __getitem__(self, index: int) -> tuple[Scope, Snapshot]:
        _, scope, state = self._read(self._raw[index])
        return scope, state

    def __contains__(self, index: object) -> bool:
        return index in self._raw

    def __iter__(self) -> Iterator[int]:
        return iter(self._raw)

    def __len__(self) -> int:
        return len(self._raw)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

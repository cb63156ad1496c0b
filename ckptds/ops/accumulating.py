"""`scan` and `unique`, whose states hold the user's values."""

import reprlib
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import xxhash

from ckptds.codec.values import pack_value
from ckptds.core import checks
from ckptds.core.content import content_digest
from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Run, UnaryCursor, require
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.nest import copied, is_structure, keys_of
from ckptds.core.snapshot import Frozen
from ckptds.core.stage import Role, Unary, arg
from ckptds.errors import NotSerializableError


class Scan(Unary):
    op = "scan"
    layout = {"state": Kind.VALUE, "input": Kind.INPUT}
    initial_state: Any = arg(lambda name, value: copied(value), Role.DATA)
    scan_func: Callable[..., Any] = arg(checks.function, Role.FUNCTION)

    def identify(self) -> dict[str, Any]:
        state = self.initial_state
        return {"initial_state": state if isinstance(state, int | float | np.number) else content_digest(state)}

    def measure(self) -> int:
        return self.input.cardinality

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _ScanCursor(self, ctx, state)


class _ScanCursor(UnaryCursor[Scan]):
    """The function may change its state in place and yield parts of it, so snapshots and outputs are copies."""

    def start(self, state: Snapshot) -> None:
        self.carry = copied(state[0].get() if state else self.stage.initial_state)
        self.input = self.stage.input.open(self.ctx, state and state[1])

    def run(self) -> Run:
        for element in self.input.elements:
            result = self.stage.scan_func(self.carry, element)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"scan: scan_func must return (new_state, output), but got {reprlib.repr(result)}")
            self.carry = result[0]
            yield copied(result[1], objects=False)

    def snapshot(self) -> Snapshot:
        return Frozen.of("scan", copied(self.carry)), self.input.snapshot()


class Unique(Unary):
    op = "unique"
    layout = {"seen": Kind.VALUE, "input": Kind.INPUT}

    @property
    def endless(self) -> bool:
        return False

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _UniqueCursor(self, ctx, state)


def _canonical(value: Any) -> Any:
    """The same for equal elements: numpy scalars count as Python's, and the order of a dict's items does not count."""
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value, key=repr)}
    if is_structure(value):
        return tuple(_canonical(value[key]) for key in keys_of(value))
    if isinstance(value, np.number | np.bool_ | np.character) and not isinstance(value, np.timedelta64):
        value = value.item()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _key(element: Any) -> Hashable:
    """A small integer or short text stands for itself, and anything else is known by a 128-bit digest."""
    value = _canonical(element)
    if isinstance(value, int) or (type(value) is str and len(value) <= 16):
        return int(value) if isinstance(value, int) else value
    try:
        return xxhash.xxh3_128_digest(pack_value(value))
    except NotSerializableError as error:
        raise TypeError(f"unique compares plain values and arrays only: {error}") from None


class _UniqueCursor(UnaryCursor[Unique]):
    def start(self, state: Snapshot) -> None:
        keys = state[0].get() if state else []
        require(type(keys) is list and {int, str, bytes}.issuperset(map(type, keys)), self.stage)
        self.keys = list(keys)  # It only grows, so a snapshot needs no more than its length.
        self.seen = set(keys)
        self.input = self.stage.input.open(self.ctx, state and state[1])

    def run(self) -> Run:
        for element in self.input.elements:
            if (key := _key(element)) not in self.seen:
                self.seen.add(key)
                self.keys.append(key)
                yield element

    def snapshot(self) -> Snapshot:
        return Frozen("unique", partial(self.keys.__getitem__, slice(len(self.keys)))), self.input.snapshot()

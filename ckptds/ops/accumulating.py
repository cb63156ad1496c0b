"""`scan` and `unique`, whose states hold the user's values."""

import reprlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import xxhash

from ckptds.codec.values import pack_value
from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.elements.nest import copied, is_structure, keys_of
from ckptds.errors import NotSerializableError
from ckptds.identity.content import content_digest
from ckptds.kernel.changes import (
    BY_VALUE,
    IN_STEP,
)
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Run, UnaryCursor, require
from ckptds.kernel.data import Arguments, Data
from ckptds.kernel.facts import Facts, one_to_one
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.snapshot import Frozen, Log
from ckptds.kernel.stage import Role, Unary, arg


class _InitialState(Data):
    def identify(self, stage: "Scan") -> Arguments:
        state = stage.initial_state
        return {"initial_state": state if isinstance(state, int | float | np.number) else content_digest(state)}


class Scan(Unary):
    op = "scan"
    layout = {"state": Kind.VALUE, "input": Kind.INPUT}
    bears = IN_STEP
    data = _InitialState()
    initial_state: Any = arg(lambda name, value: copied(value), Role.DATA)
    scan_func: Callable[..., Any] = arg(checks.function, Role.FUNCTION)

    @lazy
    def facts(self) -> Facts:
        return one_to_one(self, indexable=False)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _ScanCursor(self, ctx, state)


class _ScanCursor(UnaryCursor[Scan]):
    """The function may change its state in place and yield parts of it, so snapshots and outputs are copies."""

    def start(self, state: Snapshot) -> None:
        self.carry = copied(state[0].get() if state else self.stage.initial_state)
        self.input = self.ctx.open(self.stage.input, state and state[1])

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
    bears = BY_VALUE

    @lazy
    def facts(self) -> Facts:
        return Facts(self, endless=False)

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
        self.keys = Log(keys)
        self.seen = set(keys)
        self.input = self.ctx.open(self.stage.input, state and state[1])

    def run(self) -> Run:
        for element in self.input.elements:
            if (key := _key(element)) not in self.seen:
                self.seen.add(key)
                self.keys.append(key)
                yield element

    def snapshot(self) -> Snapshot:
        return Frozen.logged("unique", self.keys), self.input.snapshot()

"""A pipeline as plain values: all that a restore compares, and nothing about how it runs."""

from __future__ import annotations

import importlib
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ckptds.codec.values import pack_value, unpack_value
from ckptds.core.content import content_digest
from ckptds.core.context import Key, Path, Switch
from ckptds.core.fingerprint import Fingerprint
from ckptds.core.stage import MAX_DEPTH, OPERATORS, Nary, Stage, Unary, render
from ckptds.errors import CorruptBlobError

Switches = Mapping[Path, tuple[Switch, ...]]


class Shortener(reprlib.Repr):
    """Never asks numpy to print records, objects or items of no width, of which a few bytes can describe billions."""

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, tuple) and hasattr(x, "_fields"):  # reprlib would go by its name, which may be "array".
            return type(x).__name__ + self.repr_dict(dict(zip(x._fields, x, strict=True)), level)
        return super().repr1(x, level)

    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, np.ndarray | np.void) and (x.dtype.kind in "VO" or not x.itemsize):
            return f"{x.dtype}{list(x.shape)}"
        return self.repr_dict(x, level) if isinstance(x, dict) else super().repr_instance(x, level)


_shortener = Shortener()
_shortener.maxstring = _shortener.maxother = 200
_shortener.maxdict = _shortener.maxlist = _shortener.maxtuple = 16


def show(value: Any) -> str:
    """A value of any size, short enough for a message."""
    try:
        return _shortener.repr(value)
    except ValueError:  # An int with more digits than Python prints.
        return f"<a large {type(value).__name__}>"


class Node(NamedTuple):
    """One stage of a description."""

    number: int
    """Its place in messages: 1 is the first source."""
    operator: type[Stage]
    arguments: dict[str, Any]
    functions: dict[str, Fingerprint]
    inputs: dict[Key, Node]

    @property
    def op(self) -> str:
        return self.operator.op

    @property
    def name(self) -> str:
        return f"stage {self.number} {self.op}"

    @property
    def call(self) -> str:
        return render(self.op, [f"{name}={show(value)}" for name, value in self.arguments.items()], {})

    def walk(self) -> Iterator[Node]:
        for node in self.inputs.values():
            yield from node.walk()
        yield self

    def __str__(self) -> str:
        return render(self.op, [], {key: str(node) for key, node in self.inputs.items()})


def _flatten(stage: Stage, functions: bool) -> list[Any]:
    return [
        [
            each.tag,
            each.identity_of_arguments(),
            {name: list(found) for name, found in each.fingerprints.items()} if functions else {},
            list(each.inputs),
        ]
        for each in stage.walk()
        if not each.transparent
    ]


def _is_key(key: Any) -> bool:
    return type(key) is str or (type(key) is int and key.bit_length() < 64)


def _list(value: Any) -> list[Any]:
    """Nothing else from a blob is iterated over: an array with no bytes at all can have 2**60 rows."""
    if type(value) is not list:
        raise TypeError
    return value


def pop_inputs(op: Any, keys: list[Any], stack: list[Any]) -> dict[Key, Any]:
    """Take the inputs of a stage off the stack, while reading a pipeline that was listed sources first."""
    if isinstance(op, str) and op not in OPERATORS:
        importlib.import_module("ckptds.files")  # The only operators that `import ckptds` does not register.
    if not isinstance(op, str) or op not in OPERATORS:
        raise CorruptBlobError(f"the blob names an operator {show(op)} that this version lacks. Upgrade ckptds.")
    if issubclass(OPERATORS[op], Nary):
        sound = bool(keys) and all(map(_is_key, keys)) and len(set(keys)) == len(keys)
    else:
        sound = len(keys) == issubclass(OPERATORS[op], Unary) and all(key is None for key in keys)
    if not sound or len(keys) > len(stack):
        raise CorruptBlobError(f"the blob gives {op} the wrong inputs.")
    first = len(stack) - len(keys)
    inputs = dict(zip(keys, stack[first:], strict=True))
    del stack[first:]
    return inputs


def read_fingerprint(fields: Any) -> Fingerprint:
    if type(fields) is not list or list(map(type, fields)) != [str, str, str, str, bool]:
        raise CorruptBlobError("the blob's description of a function is malformed.")
    return Fingerprint(*fields)


def _path(keys: Any) -> Path:
    if not all(key is None or _is_key(key) for key in _list(keys)):
        raise ValueError
    return tuple(keys)


def _switch(boundary: Any, old: Any, deferred: Any) -> Switch:
    if type(boundary) is not tuple or set(map(type, boundary)) != {int} or type(deferred) is not bool:
        raise ValueError
    if min(boundary) < 0 or max(boundary).bit_length() > 512:
        raise ValueError
    return Switch(boundary, old, deferred)


def _parse(packed: bytes) -> tuple[Node, Switches]:
    try:
        stages, listed = map(_list, _list(unpack_value(packed)))
        stack: list[tuple[Node, int]] = []
        for number, (op, arguments, functions, keys) in enumerate(map(_list, stages), 1):
            inputs = pop_inputs(op, _list(keys), stack)
            depth = 1 + max((depth for _, depth in inputs.values()), default=0)
            if depth > MAX_DEPTH or not all(type(name) is str for name in [*arguments.keys(), *functions.keys()]):
                raise ValueError
            fingerprints = {name: read_fingerprint(fields) for name, fields in functions.items()}
            nodes = {key: node for key, (node, _) in inputs.items()}
            stack.append((Node(number, OPERATORS[op], arguments, fingerprints, nodes), depth))
        [(root, _)] = stack
        switches = {
            _path(path): tuple(_switch(*_list(switch)) for switch in _list(found)) for path, found in map(_list, listed)
        }
    except CorruptBlobError:
        raise
    except (TypeError, ValueError, AttributeError):
        raise CorruptBlobError("the blob's description of its pipeline is malformed.") from None
    return root, switches


class Scope:
    """One whole pipeline, outermost or inner, as a state records it: its description and its adapted arguments.

    Snapshots refer to a scope for each open inner dataset, so it is described only when a state is saved. Inner scopes
    leave functions out: they are made by an outer function, whose own fingerprint covers them.
    """

    __slots__ = ("_digest", "_functions", "_node", "_packed", "_stage", "_stages", "_switches")

    def __init__(self, source: Stage | bytes, *, functions: bool = False) -> None:
        self._stage = None if isinstance(source, bytes) else source
        self._packed = source if isinstance(source, bytes) else None
        self._switches: Switches | None = None if isinstance(source, bytes) else {}
        self._functions = functions
        self._stages: list[Any] | None = None
        self._node: Node | None = None
        self._digest: bytes | None = None

    def prepare(self) -> None:
        """Do now any I/O that the description needs, so that saving a state does none."""
        if self._stage is not None and any(stage.external for stage in self._stage.walk()):
            _ = self.packed

    @property
    def packed(self) -> bytes:
        if self._packed is None:
            assert self._stage is not None
            self._stages = self._stages or _flatten(self._stage, self._functions)
            switches = [[list(path), [list(switch) for switch in found]] for path, found in self.switches.items()]
            self._packed = pack_value([self._stages, switches])
        return self._packed

    @property
    def digest(self) -> bytes:
        if self._digest is None:  # Not of `packed`, in which the order of a dict's items shows.
            from_nodes = [(node.op, node.arguments, tuple(node.inputs)) for node in self.node.walk()]
            self._digest = bytes.fromhex(content_digest(from_nodes))
        return self._digest

    @property
    def node(self) -> Node:
        if self._node is None:
            self._node, self._switches = _parse(self.packed)
        return self._node

    @property
    def switches(self) -> Switches:
        if self._switches is None:
            self._node, self._switches = _parse(self.packed)
        return self._switches

    def switched(self, switches: Switches) -> Scope:
        """The same live pipeline with other adapted arguments."""
        assert self._stage is not None
        if not switches and not self.switches:
            return self
        scope = Scope(self._stage, functions=self._functions)
        scope._stages, scope._switches = self._stages, switches
        return scope

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope, (self.packed,)

"""A pipeline as plain values: all that a restore compares, and nothing about how it runs."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

from ckptds.codec.values import pack_value, unpack_value
from ckptds.common.lazy import lazy
from ckptds.common.messages import show
from ckptds.common.sharing import sharing
from ckptds.errors import CorruptBlobError
from ckptds.identity.content import content_digest
from ckptds.identity.fingerprint import Fingerprint
from ckptds.kernel.changes import Switch
from ckptds.kernel.context import Key
from ckptds.kernel.stage import MAX_DEPTH, OPERATORS, Nary, Role, Stage, Unary, render

Switches = Mapping[tuple[Any, str], tuple[Switch, ...]]
"""By the number of a stage and the name of its argument. Format 1 has a path and an empty name in their place."""

LATE_MODULES: list[str] = []
"""Modules that register operators, and that are imported only once a blob names an operator that is unknown."""

_FORMAT_1_FIELDS = [str, str, str, str, bool]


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
        return render(self.op, [f"{name}={show(value)}" for name, value in self.shown.items()], {})

    @property
    def shown(self) -> dict[str, Any]:
        return {name: value for name, value in self.arguments.items() if name not in self.operator.data.unshown}

    def argument(self, name: str) -> Any:
        return self.arguments.get(name, self.operator.defaults.get(name))

    @property
    def compared(self) -> dict[str, Any]:
        """The arguments, without those that are only noted."""
        roles = self.operator.roles
        return {name: value for name, value in self.arguments.items() if roles.get(name) is not Role.NOTED}

    def without_functions(self) -> Node:
        return self._replace(functions={}, inputs={key: node.without_functions() for key, node in self.inputs.items()})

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
            each.arguments(),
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


def all_operators() -> dict[str, type[Stage]]:
    for module in LATE_MODULES:
        importlib.import_module(module)
    return OPERATORS


def pop_inputs(op: Any, keys: list[Any], stack: list[Any]) -> dict[Key, Any]:
    """Take the inputs of a stage off the stack, while reading a pipeline that was listed sources first."""
    if isinstance(op, str) and op not in OPERATORS:
        all_operators()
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
    if type(fields) is not list or list(map(type, fields)) not in (_FORMAT_1_FIELDS, [*_FORMAT_1_FIELDS, str, str]):
        raise CorruptBlobError("the blob's description of a function is malformed.")
    return Fingerprint(*fields)


def _target(stage: Any, name: Any = None) -> tuple[Any, str]:
    if name is None and all(key is None or _is_key(key) for key in _list(stage)):
        return tuple(stage), ""
    if type(stage) is not int or type(name) is not str or not name:
        raise ValueError
    return stage, name


def _switch(boundary: Any, old: Any, deferred: Any) -> Switch:
    if type(boundary) is not tuple or not set(map(type, boundary)) <= {int} or type(deferred) is not bool:
        raise ValueError
    if any(number < 0 or number.bit_length() > 512 for number in boundary):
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
            _target(*target): tuple(_switch(*_list(switch)) for switch in _list(found))
            for *target, found in map(_list, listed)
        }
    except CorruptBlobError:
        raise
    except (TypeError, ValueError, AttributeError):
        raise CorruptBlobError("the blob's description of its pipeline is malformed.") from None
    return root, switches


def _with_switches(stage: Stage, switches: Mapping[int, Any], numbers: Iterator[int]) -> Stage:
    stage = stage.with_inputs({key: _with_switches(each, switches, numbers) for key, each in stage.inputs.items()})
    own = None if stage.transparent else switches.get(next(numbers))
    return stage.replace(switches=own) if own else stage


class Scope:
    """One whole pipeline, outermost or inner, as a state records it: its description and its adapted arguments.

    Snapshots refer to a scope for each open inner dataset, so it is described only when a state is saved. Short-lived
    inner scopes leave functions out: they are made by an outer function, whose own fingerprint covers them.
    """

    def __init__(self, source: Stage | bytes, *, functions: bool = False) -> None:
        self._stage = None if isinstance(source, bytes) else source
        self._switches: Switches | None = None if isinstance(source, bytes) else {}
        self._functions = functions
        self._stages: list[Any] | None = None
        self._plan: Stage | None = None
        self._node: Node | None = None
        if isinstance(source, bytes):
            vars(self)["packed"] = source

    def prepare(self) -> None:
        """Do now any I/O that the description needs, so that saving a state does none."""
        if self._stage is not None and any(stage.data.takes_io(stage) for stage in self._stage.walk()):
            _ = self.packed

    @lazy
    def packed(self) -> bytes:
        assert self._stage is not None
        with sharing():
            self._stages = self._stages or _flatten(self._stage, self._functions)
        switches = [[*target, [list(switch) for switch in found]] for target, found in self.switches.items()]
        return pack_value([self._stages, switches])

    @lazy
    def digest(self) -> bytes:
        """Not of `packed`, in which the order of a dict's items shows."""
        return self._digest_of(lambda node: node.operator.data.digested(node.compared))

    @lazy
    def outline(self) -> bytes:
        """A digest that leaves out what is known of files, so that it outlasts a repair."""

        def arguments(node: Node) -> dict[str, Any]:
            found = node.operator.data.digested(node.compared)
            return {k: v for k, v in found.items() if k in node.operator.roles or not node.operator.data.in_files}

        return self._digest_of(arguments)

    def digest_in_format_1(self) -> bytes:
        """It may differ for a source of files, and may then need I/O."""
        stages = self.stages() if self._stage else {}
        return self._digest_of(
            lambda node: node.operator.data.digested_in_format_1(node.compared, stages.get(node.number))
        )

    def _digest_of(self, arguments: Callable[[Node], dict[str, Any]]) -> bytes:
        from_nodes = [(node.op, arguments(node), tuple(node.inputs)) for node in self.node.walk()]
        return bytes.fromhex(content_digest(from_nodes))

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

    @property
    def plan(self) -> Stage:
        """The live pipeline, with each adapted stage replaced by a copy that carries its switches."""
        if self._plan is None:
            assert self._stage is not None
            by_stage: dict[int, dict[str, tuple[Switch, ...]]] = {}
            for (number, name), found in self.switches.items():
                by_stage.setdefault(number, {})[name] = found
            self._plan = _with_switches(self._stage, by_stage, count(1)) if by_stage else self._stage
        return self._plan

    def stages(self) -> dict[int, Stage]:
        """The live stages, by their numbers in the description."""
        assert self._stage is not None
        return dict(enumerate((each for each in self._stage.walk() if not each.transparent), 1))

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope, (self.packed,)

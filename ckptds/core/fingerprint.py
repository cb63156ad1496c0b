"""Telling whether a user's function has changed, without ever crying wolf at the same program in a new process.

A fingerprint covers the function's name, its bytecode, the plain values that it reads from its closure, its globals and
its attributes, and the same for the user's other functions that it reaches. It leaves out file names, line numbers,
docstrings, the insides of libraries, and whatever the code itself changes, such as counters and memos.
"""

import dis
import functools
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ckptds.core.content import content_digest

_Reference = tuple[str, ...]
"""A variable and the attributes read from it, such as `("config", "scale")`."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, tuple, frozenset, np.generic)
_CONTAINERS = (list, dict, set, np.ndarray)
_MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop", "popitem", "remove"}
    | {"reverse", "setdefault", "sort", "update", "__setitem__", "__next__"}
)
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_MAX_ITEMS = 4096
_MAX_FUNCTIONS = 64
_ABSENT = object()


class Fingerprint(NamedTuple):
    name: str
    outline: str
    """A digest of the names, constants and captured values, which is the same on every Python."""
    code: str
    """A digest of the bytecode, which can be compared only on the same `python`."""
    python: str
    partial: bool
    """The function uses objects that we cannot look into, so an equal fingerprint proves less."""

    def matches(self, other: "Fingerprint") -> bool:
        same_code = self.python != other.python or self.code == other.code
        return self.name == other.name and self.outline == other.outline and same_code


def function_name(function: Any) -> str:
    if isinstance(function, functools.partial):
        return f"partial({function_name(function.func)})"
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


def fingerprint(function: Any) -> Fingerprint:
    reader = _Reader(getattr(function, "__module__", None))
    reader.add(function, root=True)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    unchanging = [value for value in reader.values if id(value) not in reader.changed]
    outline = content_digest([reader.outline, [content_digest(value, _MAX_ITEMS) for value in unchanging]])
    return Fingerprint(function_name(function), outline, content_digest(reader.code), python, reader.partial)


class _Code(NamedTuple):
    bytecode: str
    vocabulary: frozenset[Any]
    global_names: frozenset[str]
    reads: frozenset[_Reference]
    writes: frozenset[_Reference]


@functools.lru_cache(maxsize=1024)
def _analyse(code: CodeType) -> _Code:
    instructions = [item for item in dis.get_instructions(code) if item.opname not in ("EXTENDED_ARG", "NOP")]
    steps: list[Any] = []
    vocabulary: set[Any] = set()
    global_names = {item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    reads: set[_Reference] = set()
    writes: set[_Reference] = set()
    for item in instructions:
        value = item.argval
        if item.opname == "KW_NAMES":
            value = code.co_consts[item.arg or 0]
        if isinstance(value, CodeType):
            nested = _analyse(value)
            value = nested.bytecode
            vocabulary |= nested.vocabulary
            global_names |= nested.global_names
            reads |= nested.reads
            writes |= nested.writes
        elif item.opcode in dis.hasname or (item.opcode in dis.hasconst and type(value) in (int, float, str)):
            vocabulary.add(value)
        elif item.opname == "BINARY_OP":
            vocabulary.add(item.argrepr)
        if item.opname in ("STORE_GLOBAL", "STORE_DEREF") and value not in code.co_cellvars:
            writes.add((value,))
        steps.append((item.opname, value))
    for reference, written in _references(instructions):
        (writes if written else reads).add(reference)
    return _Code(
        content_digest(steps), frozenset(vocabulary), frozenset(global_names), frozenset(reads), frozenset(writes)
    )


def _references(instructions: list[dis.Instruction]) -> Iterator[tuple[_Reference, bool]]:
    """Each reference in the code, and whether the code changes it."""
    # In `seen[key] += 1` and `log["a"].append(x)`, the changing instruction starts where the variable does.
    changing = {
        _start(item): item
        for item in instructions
        if item.opname in (*_ITEM_STORES, "STORE_ATTR")
        or (item.opname in _ATTRIBUTE_LOADS and item.argval in _MUTATORS)
    }
    for index, item in enumerate(instructions):
        if not item.opname.startswith(_LOADS):
            continue
        reference = [item.argval[-1] if isinstance(item.argval, tuple) else item.argval]
        while (following := instructions[index + len(reference)]).opname in _ATTRIBUTE_LOADS:
            reference.append(following.argval)
        change = changing.get(_start(following if isinstance(item.argval, tuple) else item))
        if len(reference) > 1 and reference[-1] in _MUTATORS:
            yield tuple(reference[:-1]), True
        elif following.opname == "STORE_ATTR":
            yield (*reference, following.argval), True
        elif change is not None and change.opname == "STORE_ATTR":
            yield (*reference, change.argval), True
        else:
            yield tuple(reference), change is not None


def _start(item: dis.Instruction) -> tuple[int | None, int | None]:
    return (item.positions.lineno, item.positions.col_offset) if item.positions else (None, None)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return ("<frozen ", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))


class _Reader:
    """Collects what one fingerprint covers."""

    def __init__(self, module: Any) -> None:
        self.package = str(module).partition(".")[0]
        self.outline: list[Any] = []
        self.values: list[Any] = []
        self.changed: set[int] = set()
        """The ids of containers that one function changes, and that others may only read."""
        self.code: list[str] = []
        self.partial = False
        self.seen: list[Any] = []

    def add(self, value: Any, *, root: bool = False) -> None:
        if isinstance(value, _PLAIN + _CONTAINERS):
            self.values.append(value)
            if isinstance(value, list | tuple | dict) and len(value) <= _MAX_FUNCTIONS:
                for item in (
                    [value[key] for key in sorted(value, key=content_digest)] if isinstance(value, dict) else value
                ):
                    if not isinstance(item, _PLAIN + _CONTAINERS):
                        self.add(item)
        elif isinstance(value, ModuleType) or any(value is other for other in self.seen):
            pass
        elif type(value).__module__ == "ckptds.dataset":  # A dataset to be opened inside another.
            self.partial = True
            for found in (found for stage in value._stage.walk() for found in stage.fingerprints.values()):
                self.outline.append((found.name, found.outline))
                self.code.append(found.code)
        elif len(self.seen) >= _MAX_FUNCTIONS or not callable(value):
            self.partial = True
        else:
            self.seen.append(value)
            self.outline.append(function_name(value))
            self._add_callable(value, root)

    def _add_callable(self, value: Any, root: bool) -> None:
        if isinstance(value, functools.partial):
            self.add(value.func, root=root)
            target = value.func.__code__ if isinstance(value.func, FunctionType) else None
            writes = _analyse(target).writes if target else frozenset()
            names = dict(enumerate(target.co_varnames)) if target else {}
            given = [(names.get(i, ""), argument) for i, argument in enumerate(value.args)]
            for name, argument in given + sorted(value.keywords.items()):
                if (name,) not in writes:
                    self.add(argument)
        elif isinstance(value, FunctionType):
            self._add_function(value, _ABSENT, root)
        elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            self._add_function(value.__func__, value.__self__, root)
        elif isinstance(call := type(value).__call__, FunctionType):
            self._add_function(call, value, root)
        elif hasattr(value, "__wrapped__"):
            self.add(value.__wrapped__, root=root)
        elif type(value).__module__ == "operator" and not hasattr(value, "__name__"):
            self.outline.append(content_digest(value.__reduce__()[1]))
        elif not isinstance(value, type | np.ufunc):
            owner = getattr(value, "__self__", None)
            self.partial |= not isinstance(owner, ModuleType)
            if isinstance(owner, _PLAIN):
                self.add(owner)

    def _is_library(self, module: Any, filename: Any) -> bool:
        package = str(module).partition(".")[0]
        if package == "ckptds":
            return True
        return package != self.package and (not isinstance(filename, str) or filename.startswith(_library_folders()))

    def _add_function(self, function: FunctionType, owner: Any, root: bool) -> None:
        code = function.__code__
        if not root and self._is_library(function.__module__, code.co_filename):
            self.partial |= owner is not _ABSENT or bool(function.__closure__)
            return
        analysis = _analyse(code)
        self.code.append(analysis.bytecode)
        self.outline.append(analysis.vocabulary)
        names = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        defaults.update(function.__kwdefaults__ or {})
        variables = dict(defaults)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                variables[name] = cell.cell_contents
            except ValueError:
                continue
        writes = set(analysis.writes)
        if owner is not _ABSENT and names:
            variables[names[0]] = owner
            writes.update((names[0], *reference) for reference in _changed_attributes(type(owner)))
        global_names = analysis.global_names - {"__name__", "__file__"}
        variables = {name: function.__globals__.get(name, _ABSENT) for name in global_names} | variables
        self.changed.update(id(variables[name]) for name, *_ in writes if isinstance(variables.get(name), _CONTAINERS))
        for reference in sorted(analysis.reads):
            if any(reference[:length] in writes for length in range(1, len(reference) + 1)):
                self.partial = True
            elif (value := variables.get(reference[0], _ABSENT)) is not _ABSENT:
                self._add_reference(value, reference[1:])

    def _add_reference(self, value: Any, attributes: _Reference) -> None:
        """Follow attributes only as far as that runs none of the user's code."""
        for name in attributes:
            if isinstance(value, _PLAIN + _CONTAINERS):
                break
            if isinstance(value, ModuleType) and self._is_library(value.__name__, vars(value).get("__file__")):
                return
            found = getattr(value, "__dict__", {}).get(name, _ABSENT)
            if found is _ABSENT:
                found = getattr(type(value), name, _ABSENT)
                if isinstance(found, FunctionType):
                    found = MethodType(found, value)
            value = found
        self.add(value)


def _changed_attributes(kind: type) -> Iterator[_Reference]:
    """The attributes of an instance that methods other than its constructor change."""
    for base in kind.__mro__:
        for name, method in vars(base).items():
            if isinstance(method, FunctionType) and name not in ("__init__", "__post_init__"):
                owner = method.__code__.co_varnames[:1]
                yield from (ref[1:] for ref in _analyse(method.__code__).writes if ref[:1] == owner and ref[1:])

"""Telling whether a user's function has changed, without ever crying wolf at the same program in a new process.

A fingerprint covers the function's name, its bytecode, the plain values that it reads from its closure, its globals and
its attributes, and the same for the user's other functions that it reaches. It leaves out file names, line numbers,
docstrings, the insides of libraries, and whatever the code itself changes, such as counters and memos.
"""

import contextlib
import enum
import functools
import sys
import sysconfig
from collections.abc import Hashable
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ckptds.core.bytecode import MUTATORS, Reference, analyse
from ckptds.core.content import content_digest

_Links: TypeAlias = tuple[Hashable, ...]
"""The variables, attributes and containers on the way to a value. If the code changes one, the value is left out."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, tuple, frozenset, np.generic, np.dtype)
_CONTAINERS = (list, dict, set, np.ndarray)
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
    unchanging = [content_digest(value) for value, links in reader.values if reader.changed.isdisjoint(links)]
    outline = content_digest([reader.outline, unchanging])
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    partial = reader.partial or len(unchanging) < len(reader.values)
    return Fingerprint(function_name(function), outline, content_digest(reader.code), python, partial)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return ("<frozen ", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))


class _Reader:
    """Collects what one fingerprint covers, without running any of the user's code."""

    def __init__(self, module: Any) -> None:
        self.package = str(module).partition(".")[0]
        self.outline: list[Any] = []
        self.code: list[str] = []
        self.values: list[tuple[Any, _Links]] = []
        self.changed: set[Hashable] = set()
        self.partial = False
        self.seen: list[Any] = []

    def add(self, value: Any, links: _Links = (), *, root: bool = False) -> None:
        if isinstance(value, enum.Enum):
            self.values.append((value.name, links))
        elif isinstance(value, slice):
            self.values.append(((value.start, value.stop, value.step), links))
        elif isinstance(value, _PLAIN + _CONTAINERS) and not hasattr(type(value), "__missing__"):
            self.values.append((value, (*links, id(value))))
            if isinstance(value, list | tuple | dict) and len(value) <= _MAX_FUNCTIONS:
                items = [value[key] for key in sorted(value, key=content_digest)] if isinstance(value, dict) else value
                for item in items:
                    if not isinstance(item, _PLAIN + _CONTAINERS):
                        self.add(item, (*links, id(value)))
        elif isinstance(value, ModuleType) or value is _ABSENT or any(_same(value, other) for other in self.seen):
            pass
        elif (type(value).__module__, type(value).__name__) == (
            "ckptds.dataset",
            "Dataset",
        ):  # One that the function is going to open inside another.
            self.partial = True
            for stage in value._stage.walk():
                if not stage.transparent:
                    self.outline += [stage.tag, stage.identity_of_arguments()]
                    self.outline += [(found.name, found.outline) for found in stage.fingerprints.values()]
                    self.code += [found.code for found in stage.fingerprints.values()]
        elif len(self.seen) >= _MAX_FUNCTIONS or not callable(value):
            self.partial = True
        else:
            self.seen.append(value)
            self.outline.append(function_name(value))
            self._add_callable(value, root)

    def _add_callable(self, value: Any, root: bool) -> None:
        if isinstance(value, functools.partial):
            function: Any = value.func
            count = len(value.args)
            known = isinstance(function, FunctionType) and self._looks_into(function, root)
            if (
                known
                and count <= function.__code__.co_argcount
                and set(value.keywords) <= set(function.__code__.co_varnames)
            ):
                self._add_function(function, value.args, value.keywords)
            else:
                self.add(value.func, root=root)
                for argument in (*value.args, *(value.keywords[name] for name in sorted(value.keywords))):
                    self.add(argument)
            return
        owner = getattr(value, "__self__", _ABSENT)
        function = value.__func__ if isinstance(value, MethodType | staticmethod) else value
        bound = (owner,) if isinstance(value, MethodType) else ()
        if not isinstance(function, FunctionType):
            function, bound = type(value).__call__, (value,)
        if isinstance(function, FunctionType):
            if self._looks_into(function, root):
                self._add_function(function, bound, {})
            else:
                self.partial |= bool(bound or function.__closure__)
        elif hasattr(value, "__wrapped__"):
            self.add(value.__wrapped__, root=root)
        elif type(value).__module__ == "operator" and not hasattr(value, "__name__"):
            self.outline.append(content_digest(value.__reduce__()[1]))
        elif not isinstance(value, type | np.ufunc):
            self.partial |= not isinstance(owner, ModuleType)
            if function_name(value) not in MUTATORS:
                self.add(owner)

    def _is_library(self, module: Any, filename: Any) -> bool:
        package = str(module).partition(".")[0]
        if package == "ckptds":
            return True
        return package != self.package and (not isinstance(filename, str) or filename.startswith(_library_folders()))

    def _looks_into(self, function: FunctionType, root: bool) -> bool:
        module = str(function.__module__)
        return not module.startswith("ckptds.") if root else not self._is_library(module, function.__code__.co_filename)

    def _add_function(self, function: FunctionType, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """With its first `arguments`, and its `keywords`, already given."""
        analysis = analyse(function.__code__)
        self.code.append(analysis.bytecode)
        self.outline.append(analysis.vocabulary)
        variables = _variables(function, arguments, keywords)
        self._note_changes(function, variables)
        for base in type(arguments[0]).__mro__ if arguments else ():  # Any method may change an instance's attributes.
            for name, method in vars(base).items():
                if isinstance(method, FunctionType) and name not in ("__init__", "__post_init__"):
                    owner = method.__code__.co_varnames[:1]
                    self._note_changes(method, dict.fromkeys(owner, (arguments[0], None)))
        for reference in sorted(analysis.reads, key=repr):
            self.add(*self._follow(variables, reference))

    def _note_changes(self, function: FunctionType, variables: dict[str, tuple[Any, Hashable]]) -> None:
        analysis = analyse(function.__code__)
        for reference in analysis.rebinds:
            self.changed.update(link for link in self._follow(variables, reference)[1][-1:] if link is not None)
        for reference in analysis.mutates:
            value, links = self._follow(variables, reference)
            if isinstance(value, _CONTAINERS):
                self.changed.update([id(value), *(link for link in links if type(link) is int)])

    def _follow(self, variables: dict[str, tuple[Any, Hashable]], reference: Reference) -> tuple[Any, _Links]:
        """The value that a reference leads to or, if that takes more than looking, the last one on the way."""
        value, link = variables.get(reference[0], (_ABSENT, None))
        links = [link]
        for step in reference[1:]:
            if type(step) is tuple:
                if type(value) is not dict or not isinstance(step[0], str | int) or step[0] not in value:
                    break
                links.append(id(value))
                value = value[step[0]]
                continue
            if value is _ABSENT or (
                isinstance(value, _PLAIN + _CONTAINERS) and step not in getattr(value, "_fields", ())
            ):
                break
            if isinstance(value, ModuleType) and self._is_library(value.__name__, vars(value).get("__file__")):
                return _ABSENT, ()
            if isinstance(value, enum.Enum):
                break
            links.append((id(value), step))
            value = _attribute(value, step)
        return value, tuple(links)


def _same(value: Any, other: Any) -> bool:
    return value is other or (type(value) is MethodType and type(other) is MethodType and value == other)


def _variables(
    function: FunctionType, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, tuple[Any, Hashable]]:
    """The names that have a value before the function is called, each with what a rebinding of it would change."""
    code, scope = function.__code__, function.__globals__
    global_names = analyse(code).global_names - {"__name__", "__file__"}
    variables: dict[str, Any] = {name: (scope[name], (id(scope), name)) for name in global_names if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # An empty cell.
            variables[name] = cell.cell_contents, (id(cell),)
    names = code.co_varnames[: code.co_argcount]
    given = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    given |= (function.__kwdefaults__ or {}) | dict(zip(names, arguments, strict=False)) | keywords
    return variables | {name: (value, None) for name, value in given.items()}


def _attribute(owner: Any, name: str) -> Any:
    """An attribute that is stored. For a method or a property, the function bound to `owner`."""
    declared = getattr(type(owner), name, _ABSENT)
    if isinstance(owner, tuple) or isinstance(declared, MemberDescriptorType):
        return getattr(owner, name, _ABSENT)
    if isinstance(declared, property | functools.cached_property):
        declared = declared.fget if isinstance(declared, property) else declared.func
    elif name in getattr(owner, "__dict__", ()):
        return owner.__dict__[name]
    return MethodType(declared, owner) if isinstance(declared, FunctionType) else declared

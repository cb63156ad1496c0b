"""Everything plain that a function captures, with the code of the user's other functions that it reaches.

This reading tells two closures of one function apart, and is all that a format 1 blob knows of a function, so what it
collects is frozen. It leaves out file names, line numbers, docstrings, the insides of libraries, and whatever the code
itself changes, such as counters and memos.
"""

import contextlib
import enum
import functools
import sysconfig
from collections.abc import Hashable
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from ckptds.identity.bytecode import MUTATORS, Reference, analyse
from ckptds.identity.content import content_digest

Links: TypeAlias = tuple[Hashable, ...]
"""The variables, attributes and containers on the way to a value. If the code changes one, the value is left out."""

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, tuple, frozenset, np.generic, np.dtype)
CONTAINERS = (list, dict, set, np.ndarray)
_MAX_FUNCTIONS = 64
ABSENT = object()


def function_name(function: Any) -> str:
    if isinstance(function, functools.partial):
        return f"partial({function_name(function.func)})"
    try:
        name = function.__name__
    except Exception:  # A class with `__getattr__` may raise anything.
        name = None
    return name if isinstance(name, str) else type(function).__name__


@functools.cache
def library_folders() -> tuple[str, ...]:
    return ("<frozen ", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))


class Captures:
    """Collects what one fingerprint covers, without running any of the user's code."""

    def __init__(self, module: Any) -> None:
        self.package = str(module).partition(".")[0]
        self.outline: list[Any] = []
        self.code: list[str] = []
        self.values: list[tuple[Any, Links]] = []
        self.changed: set[Hashable] = set()
        self.partial = False
        self.seen: list[Any] = []

    def digests(self) -> tuple[str, str]:
        """Of the names, constants and captured values, which is the same on every Python; and of the bytecode."""
        unchanging = [content_digest(value) for value, links in self.values if self.changed.isdisjoint(links)]
        self.partial |= len(unchanging) < len(self.values)
        return content_digest([self.outline, unchanging]), content_digest(self.code)

    def add(self, value: Any, links: Links = (), *, root: bool = False) -> None:
        if isinstance(value, enum.Enum):
            self.values.append((value.name, links))
        elif isinstance(value, slice):
            self.values.append(((value.start, value.stop, value.step), links))
        elif isinstance(value, PLAIN + CONTAINERS) and not hasattr(type(value), "__missing__"):
            self.values.append((value, (*links, id(value))))
            if isinstance(value, list | tuple | dict) and len(value) <= _MAX_FUNCTIONS:
                items = [value[key] for key in sorted(value, key=content_digest)] if isinstance(value, dict) else value
                for item in items:
                    if not isinstance(item, PLAIN + CONTAINERS):
                        self.add(item, (*links, id(value)))
        elif isinstance(value, ModuleType) or value is ABSENT or any(_same(value, other) for other in self.seen):
            pass
        elif (type(value).__module__, type(value).__name__) == ("ckptds.dataset", "Dataset"):
            self.partial = True
            for stage in value._stage.walk():
                if not stage.transparent:
                    self._add_stage(stage)
        elif len(self.seen) >= _MAX_FUNCTIONS or not callable(value):
            self.partial = True
        else:
            self.seen.append(value)
            self.outline.append(function_name(value))
            self._add_callable(value, root)

    def _add_stage(self, stage: Any) -> None:
        """Of a dataset that the function is going to open inside another."""
        self.outline += [stage.tag, stage.data.digested_in_format_1(stage.arguments(), None)]
        self.outline += [(found.name, found.outline) for found in stage.fingerprints.values()]
        self.code += [found.code for found in stage.fingerprints.values()]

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
        owner = getattr(value, "__self__", ABSENT)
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
        return package != self.package and (not isinstance(filename, str) or filename.startswith(library_folders()))

    def _looks_into(self, function: FunctionType, root: bool) -> bool:
        module = str(function.__module__)
        return not module.startswith("ckptds.") if root else not self._is_library(module, function.__code__.co_filename)

    def _add_function(self, function: FunctionType, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """With its first `arguments`, and its `keywords`, already given."""
        analysis = analyse(function.__code__)
        self.code.append(analysis.bytecode)
        self.outline.append(analysis.vocabulary)
        variables = variables_of(function, arguments, keywords)
        self._note_changes(function, variables)
        self._note_changes_by_methods(arguments)
        for reference in sorted(analysis.reads, key=repr):
            self.add(*self._follow(variables, reference))

    def _note_changes_by_methods(self, arguments: tuple[Any, ...]) -> None:
        """Any method of an instance may change its attributes."""
        for base in type(arguments[0]).__mro__ if arguments else ():
            for name, method in vars(base).items():
                if isinstance(method, FunctionType) and name not in ("__init__", "__post_init__"):
                    owner = method.__code__.co_varnames[:1]
                    self._note_changes(method, dict.fromkeys(owner, (arguments[0], None)))

    def _note_changes(self, function: FunctionType, variables: dict[str, tuple[Any, Hashable]]) -> None:
        analysis = analyse(function.__code__)
        for reference in analysis.rebinds:
            self.changed.update(link for link in self._follow(variables, reference)[1][-1:] if link is not None)
        for reference in analysis.mutates:
            value, links = self._follow(variables, reference)
            if isinstance(value, CONTAINERS):
                self.changed.update([id(value), *(link for link in links if type(link) is int)])

    def _follow(self, variables: dict[str, tuple[Any, Hashable]], reference: Reference) -> tuple[Any, Links]:
        """The value that a reference leads to or, if that takes more than looking, the last one on the way."""
        value, link = variables.get(reference[0], (ABSENT, None))
        links = [link]
        for step in reference[1:]:
            if type(step) is tuple:
                if type(value) is not dict or not isinstance(step[0], str | int) or step[0] not in value:
                    break
                links.append(id(value))
                value = value[step[0]]
                continue
            if value is ABSENT or (
                isinstance(value, PLAIN + CONTAINERS) and step not in getattr(type(value), "_fields", ())
            ):
                break
            if isinstance(value, ModuleType) and self._is_library(value.__name__, vars(value).get("__file__")):
                return ABSENT, ()
            if isinstance(value, enum.Enum):
                break
            links.append((id(value), step))
            value = attribute_of(value, step)
        return value, tuple(links)


def _same(value: Any, other: Any) -> bool:
    return value is other or (type(value) is MethodType and type(other) is MethodType and value == other)


def variables_of(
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


def attribute_of(owner: Any, name: str) -> Any:
    """An attribute that is stored. For a method or a property, the function bound to `owner`."""
    declared = getattr(type(owner), name, ABSENT)
    if isinstance(owner, tuple) or isinstance(declared, MemberDescriptorType):
        return getattr(owner, name, ABSENT)
    if isinstance(declared, property | functools.cached_property):
        declared = declared.fget if isinstance(declared, property) else declared.func
    elif name in getattr(owner, "__dict__", ()):
        return owner.__dict__[name]
    return MethodType(declared, owner) if isinstance(declared, FunctionType) else declared

"""The globals of the user's modules, which a worker imports afresh and so finds without what start-up has set.

The parent follows the code that it sends to the globals which that code may read, and lists a digest of each. A worker
asks for those that differ from its own, and puts them in place. One that cannot be sent raises an error if it is used.
Installed packages are left alone.
"""

from __future__ import annotations

import argparse
import dis
import enum
import importlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn, TypeAlias

from ckptds.errors import WorkerError
from ckptds.parallel.pickling import CACHED_FUNCTION, Missing, Packet, digest, dump, load, this_process

Path: TypeAlias = tuple[str, ...]
"""A module's name, then attributes, or keys of dicts."""

_DEEPEST = 3
"""How far to look into a value that cannot be pickled as a whole."""
_CONSTRUCTORS = ("__init__", "__post_init__")
_ABSENT = object()


class Global(NamedTuple):
    path: Path
    kind: str
    digest: bytes | None
    """None if the value cannot be pickled."""


class ModuleGlobals:
    """The parent's side: all that it has found for one pool. One thread at a time may use it."""

    def __init__(self) -> None:
        self.listing: Listing | None = None
        self.size = 0
        """How many bytes went into the digests."""
        self._met: dict[int, Any] = {}
        self._owners: dict[Path, Any] = {}
        """The user's modules and classes that the code can reach."""
        self._attributes: set[str] = set()
        self._assigned: set[str | Path] = set()
        """The globals, attributes and keys that the code itself assigns to."""
        self._found: dict[Path, tuple[Global, Any]] = {}
        self._looked_at: set[Path] = set()
        self._waiting: list[Any] = []

    def follow(self, reached: Iterable[Any]) -> None:
        """Add what is read by these: functions, classes and modules that a pickle names, and code that it holds."""
        self._waiting += [each for each in reached if id(each) not in self._met]
        if not self._waiting:
            return
        while self._waiting:
            while self._waiting:
                self._meet(self._waiting.pop())
            for path, owner in list(self._owners.items()):
                self._look_into(path, owner)
        wanted = tuple(entry for entry, value in self._found.values() if not self._is_own(entry, value))
        if wanted != (self.listing.entries if self.listing else ()):
            self.listing = Listing(wanted)

    def bodies(self, paths: Iterable[Any], *, local: bool) -> dict[Path, Any]:
        """The pickles of those of `paths` that are listed."""
        found = self._found
        return {path: dump(found[path][1], inline=True, local=local).body for path in paths if path in found}

    def _is_own(self, entry: Global, value: Any) -> bool:
        """Flags, counters and handles that the code sets for itself belong to each process."""
        assigned = entry.path in self._assigned or entry.path[-1] in self._assigned
        return assigned and (entry.digest is None or value is None or isinstance(value, int))

    def _meet(self, value: Any) -> None:
        if id(value) in self._met:
            return
        self._met[id(value)] = value
        if isinstance(value, CodeType):  # It travels with the globals that it reads.
            self._scan(value, None)
        elif isinstance(value, FunctionType | CACHED_FUNCTION):
            self._meet_function(value)
        elif isinstance(value, ModuleType) and _is_users(value.__name__):
            self._owners[value.__name__,] = value
        elif isinstance(value, type) and _is_users(value.__module__):
            self._owners[value.__module__, *value.__qualname__.split(".")] = value
            self._waiting += value.__bases__

    def _meet_function(self, function: Any) -> None:
        self._waiting.append(vars(function).get("__wrapped__"))
        if isinstance(function, FunctionType) and _is_users(module := function.__globals__.get("__name__", "")):
            self._scan(function.__code__, module)
            for cell in function.__closure__ or ():  # A decorator's wrapper holds the function there.
                with suppress(ValueError):
                    self._waiting += [cell.cell_contents] * isinstance(cell.cell_contents, FunctionType)
            path = (module, *function.__qualname__.split("."))
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name) and _look_up(path) is function:
                    self._record((*path, name), getattr(function, name))

    def _scan(self, code: CodeType, module: str | None) -> None:
        names = vars(sys.modules[module]) if module else {}
        constant = None
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            if operation == "LOAD_GLOBAL" and module and name in names:
                self._record((module, name), names[name])
            elif operation == "STORE_GLOBAL" and module:
                self._assigned.add((module, name))
            elif operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                self._attributes.add(name)
            elif operation == "STORE_ATTR" and code.co_name not in _CONSTRUCTORS:
                self._assigned.add(name)
            elif operation == "STORE_SUBSCR" and isinstance(constant, str):
                self._assigned.add(constant)
            elif operation == "IMPORT_NAME":
                relative = f"{names.get('__package__')}.{name}".rstrip(".")
                self._waiting += [sys.modules.get(name), sys.modules.get(relative)]
            constant = name if operation == "LOAD_CONST" else None
        if "getattr" in code.co_names:
            self._attributes.update(each for each in code.co_consts if isinstance(each, str))
        for each in code.co_consts:
            if isinstance(each, CodeType):
                self._scan(each, module)

    def _look_into(self, path: Path, owner: Any) -> None:
        is_class = isinstance(owner, type)
        # A library's base class may call any method, as torch's Module calls `forward`.
        framework = is_class and not all(_is_users(base.__module__) for base in owner.__mro__[:-1])
        for name, value in list(vars(owner).items()):
            special = name.startswith("__") and name.endswith("__")
            if is_class and hasattr(type(value), "__get__"):
                if special or framework or name in self._attributes:
                    self._waiting += [each for each in _functions_of(value) if id(each) not in self._met]
            elif name in self._attributes and not special and not isinstance(owner, enum.EnumType):
                self._record((*path, name), value)

    def _record(self, path: Path, value: Any, depth: int = 0) -> None:
        if path in self._looked_at:
            return
        self._looked_at.add(path)
        if isinstance(value, ModuleType):
            self._waiting.append(value)
            return
        found, size, reached = digest(value)
        self.size += size
        self._waiting += [*reached, type(value)] if found else [*reached, type(value), value]
        self._found[path] = Global(path, _kind(value), found), value
        if found is None and depth < _DEEPEST:
            for name, each in _parts(value):
                self._record((*path, name), each, depth + 1)


def _functions_of(method: Any) -> list[Any]:
    """Those behind a method, a property or the like."""
    if isinstance(method, staticmethod | classmethod):
        return [method.__func__]
    if isinstance(method, property):
        return [method.fget]
    return [method.func if isinstance(method, cached_property) else method]


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """The items of a dict or of an object of the user's. The inside of a library's object is not ours to change."""
    if not isinstance(value, dict):
        plain = isinstance(value, SimpleNamespace | argparse.Namespace) or _is_users(type(value).__module__)
        value = getattr(value, "__dict__", {}) if plain else {}
    return ((name, each) for name, each in list(value.items()) if isinstance(name, str))


def _kind(value: Any) -> str:
    return type(value).__qualname__


def _is_users(name: Any) -> bool:
    """Whether a worker imports this module, and it is neither Python's, nor installed, nor ours."""
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    if not isinstance(module, ModuleType):
        return False
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or ()), None)  # Or a bare folder.
    return isinstance(file, str) and _is_users_file(file)


@cache
def _is_users_file(file: str) -> bool:
    ours = os.path.dirname(os.path.dirname(__file__))
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), ours]
    file = os.path.realpath(file)
    installed = "site-packages" in file.split(os.sep)
    return not (installed or file.startswith(tuple(os.path.realpath(each) + os.sep for each in folders)))


# The worker's side.

_in_place: dict[Path, Global] = {}
_latest: Listing | None = None


class Listing:
    """What a worker is sent."""

    def __init__(self, entries: tuple[Global, ...]) -> None:
        self.entries = entries
        self._made_in = this_process()

    def apply(self, bodies: Mapping[Path, Any]) -> None:
        """Raises `Missing` if it needs more values than are in `bodies`."""
        global _latest
        if self is _latest or self._made_in == this_process():  # An executor may run its tasks in the parent.
            return
        missing = []
        for entry in self.entries:
            if _in_place.get(entry.path) == entry:
                continue
            owner, own = _look_up(entry.path[:-1]), _look_up(entry.path)
            if owner is _ABSENT or isinstance(owner, _Unsent):
                continue
            if entry.digest is None:
                _keep_or_mark(entry, owner, own)
            elif own is _ABSENT or isinstance(own, _Unsent) or digest(own)[0] != entry.digest:
                if entry.path not in bodies:
                    missing.append(entry.path)
                    continue
                try:
                    _assign(owner, entry.path[-1], load(Packet(bodies[entry.path], [])))
                except Exception:
                    _keep_or_mark(entry, owner, own)
            _in_place[entry.path] = entry
        if missing:
            raise Missing(*missing)
        _latest = self


def _keep_or_mark(entry: Global, owner: Any, own: Any) -> None:
    """The parent's value cannot be had. The worker's own serves if it is of that kind, as a lock or a client does."""
    cached = own is _ABSENT and isinstance(owner, dict)  # Such as an open file for each path.
    if _kind(own) != entry.kind and not cached:
        _assign(owner, entry.path[-1], _Unsent(entry))


def _look_up(path: Path) -> Any:
    try:
        value: Any = importlib.import_module(path[0])
        for name in path[1:]:
            value = dict.get(value, name, _ABSENT) if isinstance(value, dict) else getattr(value, name)
    except Exception:
        return _ABSENT
    return value


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    elif isinstance(owner, type | FunctionType):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value


class _Unsent:
    """Stands in for a value that could not be sent, unless `init` replaces it."""

    def __init__(self, entry: Global) -> None:
        self._entry = entry

    def __repr__(self) -> str:
        return (
            f"{'.'.join(self._entry.path)} was set to a {self._entry.kind} after its module was imported, and that "
            "cannot be pickled for a worker. Pass init= a function that sets it, or use executor='thread'."
        )

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise WorkerError(repr(self))

    __getattr__ = __call__ = __getitem__ = __iter__ = __len__ = __contains__ = __enter__ = __exit__ = _refuse
    __bool__ = __str__ = __next__ = _refuse

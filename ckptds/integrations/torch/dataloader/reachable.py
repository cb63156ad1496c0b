"""What a dataset's samples may depend on: the objects in its attributes, and those that its code names."""

import functools
import inspect
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np
import torch

from ckptds.identity.bytecode import analyse
from ckptds.identity.captures import library_folders

_CONTAINERS = (list, tuple, dict)
_SCALARS = (str, bytes, int, float, type(None), np.number)
_LEAVES: tuple[Any, ...] = (*_SCALARS, *weakref.ProxyTypes, np.ndarray, np.generic, torch.Tensor, ModuleType, type)
_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)
"""Each look-up makes a new one."""
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_MAX_ITEMS, _MAX_OBJECTS = 256, 20_000
"""A longer container is data, of which only the first item is looked at."""


def reachable(*roots: Any, stops_at: Callable[[Any], bool] = lambda value: False) -> Iterator[tuple[str, Any]]:
    """Each object, with the shortest way to it. That is the same in every process."""
    waiting = deque((str(number), root) for number, root in enumerate(roots))
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MAX_OBJECTS:
        path, value = waiting.popleft()
        if id(value) not in seen:
            yield path, value
            if not issubclass(type(value), _LEAVES) and not stops_at(value):
                seen[id(value)] = value
                waiting.extend((f"{path}.{name}", part) for name, part in _parts(value))


def outline(*roots: Any) -> list[Any]:
    """Within one process, it changes when something that the roots reach is set or replaced. It reads no data."""
    return [_outlined(value) for _, value in reachable(*roots)]


def _outlined(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, _SCALARS):
        return value
    if issubclass(kind, _CONTAINERS):
        return len(value), len(value) > _MAX_ITEMS and id(value)
    return kind if kind in _METHODS else id(value)


def _parts(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        return list(enumerate(islice(items, 1 if len(value) > _MAX_ITEMS else None)))
    if kind is functools.partial:
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if kind is MethodType:
        return [("self", value.__self__), ("func", value.__func__)]
    if kind is BuiltinMethodType:
        return [("self", value.__self__)]
    if kind in (staticmethod, classmethod):
        return [("func", value.__func__)]
    if kind is FunctionType:
        return _named_by(value)
    attributes = inspect.getattr_static(value, "__dict__", None) and getattr(value, "__dict__", None)
    own = sorted(attributes.items(), key=lambda item: str(item[0])) if isinstance(attributes, dict) else []
    return [*own, *((name, getattr(kind, name)) for name in _ENTRY_POINTS if hasattr(kind, name)), *_members(kind)]


def _members(kind: type) -> list[tuple[str, Any]]:
    """The methods and class attributes that the user's own classes give an object."""
    classes = [each for each in kind.__mro__ if is_the_users(sys.modules.get(each.__module__))]
    return [item for each in classes for item in sorted(vars(each).items()) if not item[0].startswith("__")]


def _named_by(function: FunctionType) -> list[tuple[str, Any]]:
    if str(function.__module__).partition(".")[0] in ("torch", "numpy", "ckptds"):
        return []
    names = sorted(_names_in(function.__code__))
    read = sorted(analyse(function.__code__).global_names)
    found = [(name, function.__globals__[name]) for name in read if name in function.__globals__]
    for prefix, module in [(name, value) for name, value in found if is_the_users(value)]:
        found += [(f"{prefix}.{name}", vars(module)[name]) for name in names if name in vars(module)]
    cells = [_content(cell) for cell in function.__closure__ or ()]
    return [*found, ("cells", cells), ("defaults", function.__defaults__)]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def is_the_users(module: Any) -> bool:
    """Whether this is a module, and is neither Python's nor an installed package's."""
    if type(module) is not ModuleType:
        return False
    file = vars(module).get("__file__")
    return module.__name__ == "__main__" or (isinstance(file, str) and not file.startswith(library_folders()))


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None

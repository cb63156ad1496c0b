"""Attributes that are worked out on first use."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic, Self, TypeVar, overload

T = TypeVar("T", covariant=True)


class lazy(Generic[T]):
    """Like `functools.cached_property`, whose lock on Python 3.11 makes all instances wait for one that does I/O.

    If two threads race, both get the value that was stored first.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self._name = compute.__name__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else vars(instance).setdefault(self._name, self._compute(instance))


def lazy_submodules(package: str) -> Callable[[str], ModuleType]:
    """A `__getattr__` for a package, which imports a module of its `__all__` when that is first named."""

    def load(name: str) -> ModuleType:
        if name not in sys.modules[package].__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return load

"""Hooks for frameworks that take a loader as it is, and give it no way to learn what they do with it."""

import importlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

ADAPTERS: dict[str, str] = {}
"""For a framework's package, the module whose functions are its hooks. The package's top level fills this in."""


def is_in(frame: FrameType, *packages: str) -> bool:
    """Whether the frame runs code of one of these packages or modules."""
    return f"{frame.f_globals.get('__name__')}.".startswith(tuple(f"{package}." for package in packages))


def hook(name: str, caller: FrameType) -> Callable[..., Any] | None:
    """The hook of this name, if the caller belongs to a framework that has one. Only then is its module imported."""
    for package, module in ADAPTERS.items():
        if is_in(caller, package):
            return getattr(importlib.import_module(module), name, None)
    return None


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame, and those that led to it."""
    while frame:
        yield frame
        frame = frame.f_back

"""Packages that the core does not depend on: importing them, and knowing their objects without doing so."""

import importlib
import sys
from types import ModuleType


def require_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    """Import `module`, or say which extra brings it. `needed_for` starts the message, as in "read_parquet"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{needed_for} needs {module}, which cannot be imported ({error}). "
            f"Install the {extra} extra: pip install 'ckptds[{extra}]'",
            name=module,
        ) from error


def is_a(value: object, module: str, name: str) -> bool:
    """Whether this is an instance of that class. It imports nothing: a module that is not loaded has none."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))

"""Importing a package that only one of the extras installs."""

import importlib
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

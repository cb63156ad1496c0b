"""Telling from its code and its captured values that a function has changed, without running it.

A fingerprint errs towards silence, since the witness sees what the function does. It is what names the stage, and what
notices an edit that leaves the first rows as they were.
"""

import sys
from typing import Any, NamedTuple

from ckptds.identity.captures import Captures
from ckptds.identity.captures import function_name as function_name
from ckptds.identity.settings import Settings


class Fingerprint(NamedTuple):
    name: str
    outline: str
    """A digest of the names, constants and all captured values, which is the same on every Python."""
    code: str
    """A digest of the bytecode, which can be compared only on the same `python`."""
    python: str
    partial: bool
    """The function uses objects that we cannot look into, so an equal fingerprint proves less."""
    settings: str = ""
    """As `outline`, of the values that can shape the results. Format 1 lacks it."""
    steps: str = ""
    """As `code`, whatever the layout in lines. Format 1 lacks it."""

    def matches(self, other: "Fingerprint") -> bool:
        if self.settings and other.settings:
            same_values, same_code = self.settings == other.settings, self.steps == other.steps
        else:
            same_values, same_code = self.outline == other.outline, self.code == other.code
        return self.name == other.name and same_values and (same_code or self.python != other.python)


def fingerprint(function: Any) -> Fingerprint:
    captures = Captures(_module_of(function))
    outline, code = _read(captures, function)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return refreshed(Fingerprint(function_name(function), outline, code, python, captures.partial), function)


def refreshed(found: Fingerprint, function: Any) -> Fingerprint:
    """With the settings that the function has now. The rest stays as it was before the function ran, as in format 1."""
    first = Settings(_module_of(function))
    _read(first, function, digests=False)
    settings, steps = _read(Settings(_module_of(function), first.changed), function)
    return found._replace(settings=settings, steps=steps)


def _module_of(function: Any) -> Any:
    return getattr(function, "__module__", None)


def _read(reader: Captures, function: Any, *, digests: bool = True) -> tuple[str, str]:
    try:
        reader.add(function, root=True)
        return reader.digests() if digests else ("", "")
    except OSError:  # From the files of a captured dataset.
        raise
    except Exception:  # Proxies and the like may raise at any glance. Such a function is known by its name alone.
        reader.partial = True
        return "unknown", "unknown"

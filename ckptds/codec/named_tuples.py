"""The class of a named tuple, of which a blob holds only the name and the fields.

It is looked for among the classes that the program has defined by now. Nothing is imported.
"""

import collections
import functools
import logging
import weakref
from collections.abc import Iterator
from typing import Any

from ckptds.codec.tags import MAX_NAMED_TUPLE_FIELDS, Refusal

_WRITTEN: weakref.WeakSet[type] = weakref.WeakSet()


def note_written(kind: Any) -> None:
    """Check that instances of this class can be stored, and prefer it from now on to others that look the same."""
    _stand_in(kind.__name__, tuple(kind._fields))
    _WRITTEN.add(kind)


def class_for(name: str, fields: tuple[str, ...]) -> Any:
    """The program's class with this name and these fields or, if it has none or several, a plain one."""
    stand_in = _stand_in(name, fields)
    defined = tuple.__subclasses__()
    return _search(name, fields, (len(defined), id(defined[-1]), len(_WRITTEN))) or stand_in


@functools.lru_cache(maxsize=512)
def _search(name: str, fields: tuple[str, ...], when: object) -> Any:
    """`when` is only part of the cache's key. It changes as classes come and go, which forces a new search."""
    # A class replaces an earlier one from the same place, as when a notebook's cell is run again.
    found = {
        f"{kind.__module__}.{kind.__qualname__}": kind
        for kind in _subclasses(tuple)
        if kind.__name__ == name and getattr(kind, "_fields", None) == fields and kind.__module__ != __name__
    }
    likely = [kind for kind in found.values() if kind in _WRITTEN] or list(found.values())
    if len(likely) > 1:
        _report_rivals(tuple(sorted(found)))
    return likely[0] if len(likely) == 1 else None


def _subclasses(base: type) -> Iterator[type]:
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)


@functools.cache
def _report_rivals(names: tuple[str, ...]) -> None:
    logging.getLogger("ckptds").warning(
        "a stored named tuple comes back without its class's methods, since %s have the same name and fields. "
        "Rename one of them to tell them apart.",
        " and ".join(names),
    )


@functools.lru_cache(maxsize=512)
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    if len(fields) > MAX_NAMED_TUPLE_FIELDS:
        raise Refusal(f"a named tuple has more than {MAX_NAMED_TUPLE_FIELDS} fields")
    if not all(type(word) is str and len(word) <= 255 for word in (name, *fields)):
        raise Refusal("a named tuple's name or fields are not strings of at most 255 characters")
    try:
        made = collections.namedtuple(name, fields, rename=True, module=__name__)  # type: ignore[misc]
        if made._fields == fields:
            return made
    except (ValueError, SyntaxError):
        pass
    raise Refusal("a named tuple's name or fields are not identifiers")

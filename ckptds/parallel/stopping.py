"""Stopping a thread that is deep inside a pipeline, where it may fill a buffer or look for a match without end."""

from itertools import compress, repeat
from typing import Any

from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor
from ckptds.kernel.hooks import Hook


class Stop(Hook):
    """Once it is set, each cursor that it has seen raises in place of its next element.

    `compress` asks for its truth after each element. An object without `__bool__` answers that in a few nanoseconds,
    with no call into Python, so setting it changes its class.
    """

    def opened(self, cursor: Cursor[Any]) -> Cursor[Any]:
        cursor.elements = compress(cursor.elements, repeat(self))
        return cursor

    def set(self) -> None:
        self.__class__ = _Stopped


class _Stopped(Stop):
    def __bool__(self) -> bool:
        raise ValueError("the iterator is closed")


def stoppable(ctx: Context) -> Context:
    """A context whose last hook is a new `Stop`."""
    return Stop().added_to(ctx)


def without_stops(ctx: Context) -> Context:
    """For a worker process, which is killed instead."""
    return ctx._replace(hooks=tuple(each for each in ctx.hooks if not isinstance(each, Stop)))

"""Exceptions on their way from a thread or a worker to the position where they belong."""

from collections.abc import Callable
from typing import TypeVar

from ckptds.errors import WorkerError

T = TypeVar("T")

_MOST_DEATHS = 3
"""How many workers one element may kill, when it is all that they work on, before it is blamed."""


class Failure:
    """Stands in a queue in place of the element that could not be made."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def release(self) -> BaseException:
        """The exception, to be raised. Were it still held here, its traceback would keep the iterator in a cycle."""
        error = self.error
        del self.error
        return error


class WorkerDied(WorkerError):
    """The worker died before it had answered. The message says how."""


class TransportError(WorkerError):
    """Something did not survive pickling."""


def retrying(action: Callable[[], T], name: str, element: Callable[[], str], way_out: str) -> T:
    """`action()`, which is the stage `name` working on one element, again and again while workers die of it."""
    for _ in range(_MOST_DEATHS):
        try:
            return action()
        except WorkerDied as death:
            how = str(death)
    raise WorkerError(
        f"{name} killed its worker {_MOST_DEATHS} times in a row on {element()}; the last one {how}. "
        f"Fix the function, or {way_out}."
    )

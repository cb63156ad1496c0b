"""The progress of long work, as one line on a terminal that is wiped when the work ends."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Self, TypeVar

from ckptds.common.messages import escaped
from ckptds.common.processes import is_foreign_worker, launched_rank

T = TypeVar("T")

DELAY = 2.0
"""Seconds of work before anything is shown."""
_BUSY = 0.4
quiet = False
"""Set in our own worker processes."""


def is_watched() -> bool:
    """Whether this is the one process of its job that shows progress, and there is a terminal to show it on."""
    try:
        return not quiet and sys.stderr.isatty() and not is_foreign_worker() and not launched_rank()
    except (AttributeError, ValueError):  # There is no standard error, or it is closed.
        return False


class Progress:
    """Counts work, in bytes if `unit` is "B". With no unit it shows only the time and the note.

    A negative total is unknown, and one that takes work to find may be given as a function. One thread uses it at a
    time. It loads tqdm, and calls that function, only once there is something to show.
    """

    def __init__(self, doing: str, total: int | Callable[[], int] | None = None, unit: str = "") -> None:
        self._doing, self._total, self._unit = doing, total, unit
        self._done, self._busy = 0, 0.0
        self._began = time.monotonic()
        self._pid = os.getpid()
        self._shown = is_watched()
        self._bar: Any = None

    def advance(self, count: int = 1, note: str = "") -> None:
        """`count` more units are done. It costs next to nothing when nobody watches."""
        if not self._shown:
            return
        self._done += count
        if self._bar is None and time.monotonic() - self._began < DELAY:
            return
        try:
            if self._bar is None:
                self._bar = self._new_bar(note)
            elif self._pid == os.getpid():
                self._bar.postfix = escaped(note)
                self._bar.update(count)
        except (ImportError, OSError, ValueError):  # A lost terminal must not stop the work.
            self._shown = False

    def advance_since(self, began: float) -> None:
        """One unit is done, which `began` at that `time.monotonic()`, of work that goes at the program's pace.

        It is shown only if it has taken much of the time, so that it stays out of a training loop's own output.
        """
        if self._shown:
            now = time.monotonic()
            self._busy += now - began
            if self._bar is not None or self._busy > _BUSY * (now - self._began):
                self.advance()
            else:
                self._done += 1

    def over(self, items: Iterable[T]) -> Iterator[T]:
        """The items, each of which is one unit."""
        return self._counted(items) if self._shown else iter(items)

    def close(self) -> None:
        bar, self._bar, self._shown = self._bar, None, False
        if bar is not None:
            with suppress(OSError, ValueError):
                bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _counted(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.advance()

    def _new_bar(self, note: str) -> Any:
        total = None
        with suppress(Exception):  # The work itself will report what is wrong with the data.
            total = self._total() if callable(self._total) else self._total
        bar = _bar_class()(
            desc=escaped(f"ckptds: {self._doing}"),
            total=total if total and total > 0 else None,
            initial=self._done,
            unit=self._unit if self._unit == "B" else f" {self._unit}",
            unit_scale=self._unit == "B",
            bar_format=None if self._unit else "{desc} [{elapsed}{postfix}]",
            postfix=escaped(note),
            miniters=0,
            leave=False,
            dynamic_ncols=True,
        )
        bar.start_t -= time.monotonic() - self._began
        return bar


@functools.cache
def _bar_class() -> Any:
    from tqdm import tqdm

    # tqdm's own class would leave a thread behind, and its lock would fix multiprocessing's start method.
    return type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": getattr(tqdm, "_lock", None) or threading.RLock()})

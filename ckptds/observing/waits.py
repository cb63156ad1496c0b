"""Telling the user about a long wait: a `next` in the log, and a restore on the terminal.

The ticker's thread does the looking, so an element costs nothing.
"""

import threading
import time
from typing import Any, cast

from ckptds.common.messages import escaped, log
from ckptds.common.progress import Progress, is_watched
from ckptds.observing import ticker
from ckptds.restoring.runner import Place, Runner

PATIENCE = 60.0
"""Seconds before a wait is logged. It is logged again each time that it has doubled."""
_MOST_LINES = 4


class StallWatch:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._renewing = 0
        self._seen: Place | None = None
        """Where the runner was last seen reading."""
        self._since = self._patience = 0.0

    def renew(self) -> bool:
        """`Runner.renew`, with which all reading begins."""
        self._renewing += 1
        try:
            ticker.add(self)
            return self._runner.renew()
        finally:
            self._renewing -= 1

    def tick(self) -> bool:
        at, elements, now = self._runner.at, cast(Any, self._runner.elements), time.monotonic()
        if not (self._renewing or elements.gi_running):
            self._seen = None
            return elements.gi_frame is not None
        if self._seen is not at:
            self._seen, self._since, self._patience = at, now, PATIENCE
        elif now - self._since >= self._patience:
            self._patience *= 2
            found = _activities(self._runner)
            shown = found[:_MOST_LINES] + [f"{len(found) - _MOST_LINES} more"] * (len(found) > _MOST_LINES)
            cause = escaped("; and for ".join(shown) or "its workers")
            log.warning("next() has waited %.0f seconds at position %d, for %s", now - self._since, at[0], cause)
        return True


class RestoreWatch:
    """While this is entered, a terminal shows what the runner's restore is doing."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._progress = Progress("restoring")
        self._lock = threading.Lock()
        self._over = False

    def __enter__(self) -> None:
        if is_watched():
            ticker.add(self)

    def __exit__(self, *exception: object) -> None:
        self._over = True
        with self._lock:
            self._progress.close()

    def tick(self) -> bool:
        note = "".join(_activities(self._runner)[:1])
        with self._lock:
            self._progress.advance(0, note)
        return not self._over


def _activities(runner: Runner) -> list[str]:
    from ckptds.observing.stacks import activities

    return activities(runner)

"""The log and the count of what `on_error="skip"` drops."""

import threading

from ckptds.common import checks
from ckptds.common.messages import log
from ckptds.errors import DataError

on_error = checks.one_of("raise", "skip")

_ALL_LOGGED = 100
_THEN_EVERY = 1000
_MOST_REMEMBERED = 100_000


def log_damaged_file(number: int, error: DataError) -> None:
    log.warning("skipped the rest of a damaged file (%d so far): %s", number, error)


class Skipped:
    """What one iterator has dropped. A replay or a later epoch meets the same faults, and they count once."""

    def __init__(self) -> None:
        self.records = 0
        self.files = 0
        self._lock = threading.Lock()
        self._seen: set[int] = set()

    def record(self, path: str, end: int, error: DataError) -> None:
        """A record was dropped, which ends at offset `end`."""
        with self._lock:
            if not self._is_new(path, end):
                return
            number = self.records = self.records + 1
        if number <= _ALL_LOGGED or number % _THEN_EVERY == 0:
            more = f" From here on, one in {_THEN_EVERY} is logged." if number == _ALL_LOGGED else ""
            log.warning("skipped a bad record (%d so far): %s%s", number, error, more)

    def file(self, path: str, error: DataError) -> None:
        with self._lock:
            if not self._is_new(path, None):
                return
            number = self.files = self.files + 1
        log_damaged_file(number, error)

    def _is_new(self, path: str, end: int | None) -> bool:
        if (fault := hash((path, end))) in self._seen:
            return False
        if len(self._seen) < _MOST_REMEMBERED:
            self._seen.add(fault)
        return True

    def close(self) -> None:
        pass

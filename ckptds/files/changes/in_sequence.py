"""Reading in sequence when a file has been repaired, or taken out of the list."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ckptds.errors import DataError
from ckptds.files.changes.history import OldFile
from ckptds.files.parsing import Misfit, Parser, pass_one
from ckptds.kernel.context import Restore
from ckptds.kernel.cursor import END
from ckptds.plans.old_files.routes import GAP, Clock


def ends_in(files: list[OldFile], epoch: Clock) -> dict[int, float]:
    """How much of each file that is gone had been read in an epoch. Replays read as much, and then it ends."""
    ends: dict[int, float] = {}
    for number, file in enumerate(files):
        if file.since is not None:
            place = (*epoch, number)
            ends[number] = file.since[-1] if file.since[:-1] == place else math.inf if file.since > place else 0
    return ends


def go_on_in_changed_file(parser: Parser[Any], counts: list[int], restore: Restore) -> None:
    """Pass over as many lines or records as the saved run had. `counts` starts with its offset."""
    while parser.passed < counts[-1]:
        if not pass_one(parser):
            break
    if (parser.offset, parser.passed) != (counts[0], counts[-1]):
        restore.warnings.append(
            f"{parser.where} has changed in the part that the run had read. It goes on after as many lines or records "
            "as before, so if that part has gained or lost any, as many repeat or are missed."
        )


class Spent(Parser[Any]):
    """Stands for a file of which nothing more is wanted. It keeps a position, and needs no file."""

    def __init__(self, offset: int, count: int) -> None:
        self.offset, self.count = offset, count

    def records(self) -> Iterator[Any]:
        return iter(())

    def pass_records(self, count: int) -> int:
        return 0


class CutShort(Parser[Any]):
    """Ends a file at `end`. With `gaps`, the records from there up to any damage still count, but are not made."""

    def __init__(self, parser: Parser[Any], end: float, gaps: bool, skips: bool) -> None:
        self._parser, self._end, self._gaps, self._skips = parser, end, gaps, skips

    offset = property(lambda self: self._parser.offset)
    count = property(lambda self: self._parser.count)

    def records(self) -> Iterator[Any]:
        records = self._parser.records()
        while self._parser.passed < self._end and (record := next(records, END)) is not END:
            yield record
        if self._gaps and self._skips:  # Only parsing tells which records count.
            with suppress(Misfit):
                yield from (GAP for _ in records)
        while not self._skips and self.pass_records(1):
            yield GAP

    def pass_records(self, count: int) -> int:
        passed = 0
        while passed < count and self._parser.passed < self._end and self._parser.pass_records(1):
            passed += 1
        try:
            while passed < count and self._gaps and self._parser.pass_records(1):
                passed += 1
        except DataError:
            self._gaps = False
        return passed

    def close(self) -> None:
        self._parser.close()

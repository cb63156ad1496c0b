"""Reading files one after another, with a position inside the current one. All formats share this cursor."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

from ckptds.common import checks
from ckptds.errors import DataError, MismatchError
from ckptds.files import skipping
from ckptds.files.changes.in_sequence import CutShort, Spent, ends_in, go_on_in_changed_file
from ckptds.files.parsing import BadRecord, Misfit, Parser, advised
from ckptds.files.source import FileSource
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Failed, Run, require
from ckptds.kernel.layout import Kind, Layout, Snapshot
from ckptds.kernel.stage import Role, arg
from ckptds.plans.old_files.routes import Clock
from ckptds.storage.paths import base_name
from ckptds.storage.stored import Stored

_FARTHEST = sys.maxsize // 2
_NO_FILE: Parser[Any] = object.__new__(Parser)
"""Stands at zero while no file is open."""


def file_layout(*counts: str) -> Layout:
    """`file` counts the files that have ended. `name` and `stamp` are empty while none is open."""
    return {"file": Kind.COUNT, "name": Kind.TEXT, **dict.fromkeys(counts, Kind.COUNT), "stamp": Kind.PLAIN}


def _size_limit(name: str, value: object) -> int:
    return min(int(checks.positive(name, value)), _FARTHEST)


class Reader(FileSource):
    """A subclass adds its format's arguments, a `layout` and `parser`."""

    max_record_bytes: int = arg(_size_limit, Role.RUNNING)
    on_error: str = arg(skipping.on_error, Role.NOTED, default="raise")
    """Up to the first fault both values give one stream, so any restore may turn it on."""
    ends: Mapping[int, float] = {}
    """Of an earlier list: for each file that has been taken out, the `Parser.passed` at which that happened."""

    def parser(self, stored: Stored) -> Parser[Any]:
        """A parser that stands before the file's first record."""
        raise NotImplementedError

    def during(self, epoch: Clock) -> Self:
        if not (files := self.old_list(epoch)):
            return self
        return self.over(each.path for each in files).replace(ends=ends_in(files, epoch), yields_gaps=self.yields_gaps)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return FileCursor(self.during(ctx.epoch), ctx, state)


class FileCursor(Cursor[Reader]):
    """Stands just after the last record that has passed, in that record's file.

    The next file is opened, and a fault is dropped, only when a record is wanted from beyond. So reading and skipping
    leave the same snapshot, and it does not show whether `on_error` was set.
    """

    def start(self, state: Snapshot) -> None:
        self.stored: Stored | None = None
        self.parser = _NO_FILE  # As a default in the class, it would make each look-up slower.
        self.file, self.name, self.stamp = 0, "", b""
        if state is None:
            return
        self.file, name, *counts, stamp = state
        total = len(self.stage.paths)
        if stamp == b"":
            require(self.file in (0, total) and not name and not any(counts), self.stage)
            return
        require(self.file < total and type(stamp) is bytes and max(counts) < _FARTHEST, self.stage)
        if not self._enter(counts[-1], lambda: self._resume(name, counts, stamp)):
            self.name, self.stamp, self.parser = name, stamp, Spent(counts[0], counts[-1])

    def _resume(self, name: str, counts: list[int], stamp: bytes) -> None:
        stored = self._open()
        try:
            if (name, stamp) == (self.name, self.stamp):
                self.parser = self.stage.parser(stored)
                if self.parser.resume(counts[0], counts[-1]):
                    return
            if name == self.name and (self.ctx.restore.adapt or self.file in self.stage.ends):
                self.release()
                self.parser = self.stage.parser(self._open())
                go_on_in_changed_file(self.parser, counts, self.ctx.restore)
                return
        except DataError as error:
            if self.stage.on_error != "skip" or isinstance(error, Misfit):
                raise advised(error) from error.__cause__
            self.ctx.resources.get(skipping.Skipped, skipping.Skipped).file(self.stage.paths[self.file], error)
            reached = Spent(self.parser.offset, self.parser.count)
            self.release()
            self.parser = reached
            return
        raise MismatchError(
            f"cannot restore: {self.stage.op} stood inside {name!r}, and {stored.where} is not that file as it was "
            "then. Bring back the data that the run was reading, or pass adapt=True to go on in the file as it is."
        )

    def snapshot(self) -> Snapshot:
        parser = self.parser
        return self.file, self.name, parser.offset, parser.count, self.stamp

    def run(self) -> Run:
        while self.file < len(self.stage.paths):
            try:
                yield from self._entered().records()
            except DataError as error:
                if self.stage.on_error == "skip" and not isinstance(error, Misfit):
                    self._drop(error)
                elif self.stage.lenient and isinstance(error, BadRecord) and not error.step_over:
                    yield Failed(advised(error))
                else:
                    raise advised(error) from error.__cause__
            else:
                self._finish_file()

    def skip(self, count: int) -> int:
        if self.stage.on_error == "skip":  # Only parsing tells which records count.
            return super().skip(count)
        passed = 0
        while self.file < len(self.stage.paths):
            try:
                passed += self._entered().pass_records(count - passed)
            except DataError as error:
                raise advised(error) from error.__cause__
            if passed == count:
                break
            self.restart()
            self._finish_file()
        return passed

    def release(self) -> None:
        if (parser := getattr(self, "parser", _NO_FILE)) is not _NO_FILE:  # Ctrl-C may have kept `start` from running.
            parser.close()
        if stored := getattr(self, "stored", None):
            stored.close()
        self.stored, self.parser = None, _NO_FILE

    def _open(self) -> Stored:
        stored = self.stored = self.stage.paths.open(self.file)
        self.name, self.stamp = base_name(stored.path), stored.stamp
        return stored

    def _entered(self) -> Parser[Any]:
        if self.parser is _NO_FILE:
            self._enter(0, lambda: setattr(self, "parser", self.stage.parser(self._open())))
        return self.parser

    def _enter(self, passed: int, go_there: Callable[[], None]) -> bool:
        """Call `go_there`, which sets the parser, unless the file has been taken out and is not needed any more."""
        if (end := self.stage.ends.get(self.file, math.inf)) > passed:
            go_there()
        elif self.stage.yields_gaps:
            try:
                go_there()
            except (DataError, MismatchError, FileNotFoundError):
                self.release()
        if self.parser is _NO_FILE:
            self.parser = Spent(0, 0)
            return False
        if end != math.inf:
            self.parser = CutShort(self.parser, end, self.stage.yields_gaps, self.stage.on_error == "skip")
        return True

    def _finish_file(self) -> None:
        self.release()
        self.file, self.name, self.stamp = self.file + 1, "", b""

    def _drop(self, error: DataError) -> None:
        """Go on after a bad record, or else with the next file."""
        skipped, path = self.ctx.resources.get(skipping.Skipped, skipping.Skipped), self.stage.paths[self.file]
        if isinstance(error, BadRecord):
            try:
                if error.step_over:
                    error.step_over()
            except DataError as damage:
                error = damage
            else:
                skipped.record(path, self.parser.offset, error)
                return
        skipped.file(path, error)
        self._finish_file()

"""An open inner dataset whose file is gone ends where it stood. Up to there, replays still read it."""

import os
from collections.abc import Iterable
from typing import Any

from ckptds.common.lazy import lazy
from ckptds.elements.nest import leaves_of
from ckptds.kernel.changes import Switch
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Nothing, Run
from ckptds.kernel.description import Scope
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.positions import position_digest
from ckptds.kernel.stage import Stage
from ckptds.kernel.stations import Station
from ckptds.ops.interleave import ENDINGS, CycleCursor, FlatMap, Interleave, Nesting
from ckptds.parallel.inner import Started
from ckptds.plans.old_files.routes import Listed, end_of
from ckptds.storage.urls import shown


def endings(downstream: Iterable[Station], names: list[str]) -> list[tuple[Station, str, Switch]]:
    """The switches that end the datasets of some files. Only a replay shows which file an open dataset is made from."""
    found = []
    for station in downstream:
        if issubclass(station.node.operator, Nesting) and station.status == "running":
            places = {number: position_digest(state, deep=False) for number, (_, state) in station.inners.items()}
            found.append((station, ENDINGS, Switch(end_of(station.epoch), (names, places, station.progress["read"]))))
    return found


def ending(stage: Stage) -> Stage:
    copy = stage.replace()
    object.__setattr__(copy, "__class__", _EndingInterleave if isinstance(stage, Interleave) else _EndingFlatMap)
    return copy


class _Ending(Nesting):
    @lazy
    def lasting(self) -> set[str]:
        return {path for each in self.walk() if isinstance(each, Listed) for path in each.lasting_paths()}

    def is_made_from(self, names: list[str], element: Any, scope: Scope | None) -> bool:
        """It goes by the path in the element or, if a map has made something else of that, by the file's name."""
        paths = [os.fsdecode(leaf) for _, leaf in leaves_of(element) if isinstance(leaf, str | os.PathLike)]
        ends = tuple(f"/{name}" for name in names)
        nodes = scope.node.walk() if scope else ()
        read = (node.arguments.get("file") for node in nodes if "files" not in node.arguments)
        return self.lasting.isdisjoint(paths) and (
            any(f"/{shown(path)}".endswith(ends) for path in paths)
            or any(type(name) is str and name in names for name in read)
        )

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _EndingCursor(self, ctx, state)


class _EndingFlatMap(_Ending, FlatMap):
    pass


class _EndingInterleave(_Ending, Interleave):
    pass


class _EndingCursor(CycleCursor):
    stage: _Ending

    def _end_of(self, element: Any, number: int, scope: Scope) -> bytes | None:
        for boundary, (names, places, _), _ in self.stage.switches[ENDINGS]:
            if boundary[:-1] == self.ctx.epoch and number in places and self.stage.is_made_from(names, element, scope):
                return bytes(places[number])
        return None

    def _comes_too_late(self, element: Any, number: int) -> bool:
        """The path was waiting in a buffer upstream when its file went."""
        return any(
            boundary[:-1] == self.ctx.epoch and number >= read and self.stage.is_made_from(names, element, None)
            for boundary, (names, _, read), _ in self.stage.switches[ENDINGS]
        )

    def _start(self, element: Any, number: int, saved: tuple[Scope, Snapshot] | None = None) -> Started:
        if not saved and self._comes_too_late(element, number):
            return Started(Scope(self.stage), Nothing())  # It ends before any snapshot shows it.
        if saved and (end := self._end_of(element, number, saved[0])) and end == position_digest(saved[1], deep=False):
            return Started(saved[0], Nothing(saved[1]))
        scope, cursor = super()._start(element, number, saved)
        end = self._end_of(element, number, scope)
        return Started(scope, _Until(self.ctx, cursor, end) if end else cursor)


class _Until(Cursor[Any]):
    def __init__(self, ctx: Context, inner: Cursor[Any], end: bytes) -> None:
        self.inner, self.end = inner, end
        super().__init__(None, ctx, None)

    def start(self, state: Snapshot) -> None:
        pass

    def _goes_on(self) -> bool:
        return position_digest(self.inner.snapshot(), deep=False) != self.end

    def run(self) -> Run:
        while self._goes_on() and (element := next(self.inner.elements, END)) is not END:
            yield element

    def snapshot(self) -> Snapshot:
        return self.inner.snapshot()

    def skip(self, count: int) -> int:
        passed = 0
        while passed < count and self._goes_on() and self.inner.advance(1):
            passed += 1
        return passed

    def release(self) -> None:
        self.inner.close()

"""Operators that drop elements: `filter`, `take_while` and `ignore_errors`."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from ckptds.core import checks
from ckptds.core.context import Context, log
from ckptds.core.cursor import Cursor, Hole, Relay, Run, UnaryCursor, saved_or
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.stage import Role, Stage, Unary, arg, spread
from ckptds.ops.mapping import blame, call_spread, guarded


class Filter(Unary):
    op = "filter"
    optional = True
    makes_holes = False
    predicate: Callable[..., Any] = arg(checks.function, Role.FUNCTION)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return (_TolerantFilterCursor if self.makes_holes else _FilterCursor)(self, ctx, state)

    def tolerant(self) -> Stage:
        return self.twin(input=self.input.tolerant() or self.input, makes_holes=True)


class _FilterCursor(Relay[Filter]):
    def run(self) -> Run:
        predicate = self.stage.predicate
        for element in self.input.elements:
            try:
                if predicate(*element) if type(element) is tuple else predicate(element):
                    yield element
            except Exception as error:
                blame(error, "filter", predicate, element)
                raise


class _TolerantFilterCursor(Relay[Filter]):
    def run(self) -> Run:
        judge = partial(guarded, lambda element: bool(call_spread("filter", self.stage.predicate, element)))
        for element in self.input.elements:
            if verdict := judge(element):
                yield element if verdict is True else verdict


class TakeWhile(Unary):
    op = "take_while"
    layout = {"refused": Kind.COUNT, "input": Kind.INPUT}
    predicate: Callable[..., Any] = arg(checks.function, Role.FUNCTION)

    @property
    def endless(self) -> bool:
        return False

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _TakeWhileCursor(self, ctx, state)


class _TakeWhileCursor(UnaryCursor[TakeWhile]):
    def start(self, state: Snapshot) -> None:
        self.refused, inner = saved_or(state, 0, None)
        self.input = self.stage.input.open(self.ctx, inner)

    def run(self) -> Run:
        for element in () if self.refused else self.input.elements:
            if not spread(self.stage.predicate, element):
                self.refused = 1
                return
            yield element

    def snapshot(self) -> Snapshot:
        return self.refused, self.input.snapshot()


class IgnoreErrors(Unary):
    op = "ignore_errors"
    optional = True
    log_warning: bool = arg(checks.flag, Role.RUNNING)
    max_consecutive: int | None = arg(checks.optional(checks.natural), Role.RUNNING)

    def validate(self) -> None:
        _ = self.source

    @cached_property
    def source(self) -> Stage:
        source = self.input.tolerant()
        if source is None:
            last = next(stage for stage in reversed(list(self.input.walk())) if not stage.transparent)
            raise ValueError(
                f"it cannot follow {last.op}, which could not go on exactly after an error. Move it to directly after "
                "the map, filter or file reader that may fail (inside the function, if that is in an inner dataset)."
            )
        return source

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _IgnoreErrorsCursor(self.twin(input=self.source), ctx, state)


class _Tally:
    """How many elements an iterator has dropped. It is no part of a state."""

    dropped = 0

    def close(self) -> None:
        pass


class _IgnoreErrorsCursor(Relay[IgnoreErrors]):
    def run(self) -> Run:
        limit, in_a_row = self.stage.max_consecutive, 0
        for element in self.input.elements:
            if type(element) is not Hole:
                in_a_row = 0
                yield element
                continue
            in_a_row += 1
            if limit is not None and in_a_row > limit:
                raise RuntimeError(
                    f"ignore_errors: {in_a_row} elements in a row have failed, the last with {element.error!r}. "
                    f"If that is expected, raise max_consecutive from {limit}."
                ) from element.error
            tally = self.ctx.resources.get(_Tally, _Tally)
            tally.dropped += 1
            if self.stage.log_warning:
                notes = "".join(
                    f"; {note.removeprefix('ckptds: ')}" for note in getattr(element.error, "__notes__", ())
                )
                log.warning("ignore_errors dropped an element (%d so far): %r%s", tally.dropped, element.error, notes)

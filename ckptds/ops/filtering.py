"""Operators that drop elements: `filter` and `take_while`."""

from collections.abc import Callable, Iterator
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.kernel.changes import (
    BY_VALUE,
)
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Relay, Run, UnaryCursor, saved_or
from ckptds.kernel.facts import Facts
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.stage import Role, Unary, arg, spread
from ckptds.ops.mapping import blame
from ckptds.ops.watching import Watch


class Filter(Unary):
    op = "filter"
    optional = True
    bears = BY_VALUE
    predicate: Callable[..., Any] = arg(checks.function, Role.FUNCTION)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _FilterCursor(self, ctx, state)

    def phases(self, cursor: Relay[Any]) -> Iterator[tuple[Callable[..., Any], Iterator[Any]]]:
        return Watch.of(self.op, self.predicate, cursor.ctx).phases(self.predicate, cursor.input.elements)


class _FilterCursor(Relay[Filter]):
    def run(self) -> Run:
        for predicate, elements in self.stage.phases(self):
            for element in elements:
                try:
                    if predicate(*element) if type(element) is tuple else predicate(element):
                        yield element
                except Exception as error:
                    blame(error, "filter", self.stage.predicate, element)
                    raise


class TakeWhile(Unary):
    op = "take_while"
    layout = {"refused": Kind.COUNT, "input": Kind.INPUT}
    bears = BY_VALUE
    predicate: Callable[..., Any] = arg(checks.function, Role.FUNCTION)

    @lazy
    def facts(self) -> Facts:
        return Facts(self, endless=False)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _TakeWhileCursor(self, ctx, state)


class _TakeWhileCursor(UnaryCursor[TakeWhile]):
    def start(self, state: Snapshot) -> None:
        self.refused, inner = saved_or(state, 0, None)
        self.input = self.ctx.open(self.stage.input, inner)

    def run(self) -> Run:
        for element in () if self.refused else self.input.elements:
            if not spread(self.stage.predicate, element):
                self.refused = 1
                return
            yield element

    def snapshot(self) -> Snapshot:
        return self.refused, self.input.snapshot()

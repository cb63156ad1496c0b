"""A tap follows each stage.

It sees what the stage has taken from the taps before it, and asks the stage's rule which of that went into the element
that has come out.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ckptds.common.lazy import lazy
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context, Key
from ckptds.kernel.cursor import END, Cursor, Run, UnaryCursor
from ckptds.kernel.facts import Facts
from ckptds.kernel.hooks import Hook
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Indices, Stage, Unary, arg
from ckptds.ops.mapping import Mapping
from ckptds.plans.ranks import Distribute
from ckptds.plans.tracing.rules import Rule, Taken, Trail, rule_for
from ckptds.plans.tracing.serial import serial

T = TypeVar("T")


class Tracer(Hook):
    """The taps of one run."""

    def __init__(self) -> None:
        self.result = Rule(None)
        """It takes what the last stage yields."""
        self.working = [self.result]
        """The rules of the stages that are now at work, each waiting for the next."""

    def plan(self, pipeline: Stage) -> Stage:
        # Not by the constructor, which checks that a stage may follow its input.
        return object.__new__(Tap).replace(input=serial(pipeline), tracer=self, key=None, is_last=True)

    def within(self, rule: Rule, action: Callable[..., T], *arguments: Any) -> T:
        self.working.append(rule)
        try:
            return action(*arguments)
        finally:
            self.working.pop()


class Tap(Unary):
    op = "trace"
    tag = ""
    tracer: Tracer = arg()
    key: Key = arg()
    """Which input it is of the stage after it."""
    is_last: bool = arg()
    """It ends a pipeline, outermost or inner."""

    @lazy
    def facts(self) -> Facts:
        return self.input.facts

    @lazy
    def tapped(self) -> Stage:
        """The stage that runs, with a tap on each of its inputs."""
        stage = self.input
        if isinstance(stage, Distribute):
            return self._tap(stage.view)
        if isinstance(stage, Mapping):
            return stage.replace(source=self._tap(stage.source), call=stage.call)
        if isinstance(stage, Unary) and (source := getattr(stage, "source", stage.input)) is not stage.input:
            return stage.replace(source=self._tap(source))
        return stage.with_inputs({key: self._tap(each, key) for key, each in stage.inputs.items()})

    def _tap(self, stage: Stage, key: Key = None) -> Stage:
        return self.replace(input=stage, key=key, is_last=False)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _TapCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        def rows() -> Iterator[Any]:
            rule = rule_for(self.input)
            elements = self.tracer.within(rule, lambda: iter(self.tapped.fetch(ctx, indices)))
            for index in indices.tolist():
                element = self.tracer.within(rule, next, elements)
                yield self.hand_on(element, rule.fetched(index), None)

        return Chunk(len(indices), rows)

    def hand_on(self, element: Any, trail: Trail, opened_for: Any) -> Any:
        return self.tracer.working[-1].take(Taken(element, trail, self.key, self.is_last, opened_for))

    def __repr__(self) -> str:
        return repr(self.input)


class _TapCursor(UnaryCursor[Tap]):
    def start(self, state: Snapshot) -> None:
        tap = self.stage
        self.rule, self.within = rule_for(tap.input), tap.tracer.within
        self.opened_for = tap.tracer.working[-1].opening() if tap.is_last else None
        self.input = self.within(self.rule, self.ctx.open, tap.tapped, state)
        self.rule.cursor = self.input

    def run(self) -> Run:
        rule = self.rule
        while True:
            rule.before()
            if (element := self.within(rule, next, self.input.elements, END)) is END:
                return
            yield self.stage.hand_on(*rule.yielded(element), self.opened_for)

    def snapshot(self) -> Snapshot:
        return self.input.snapshot()

    def skip(self, count: int) -> int:
        if not self.rule.follows_every_element:
            return self.within(self.rule, self.input.advance, count)
        return self.within(Rule(None), super().skip, count)

"""Gaps keep the count right for a `shard` downstream. The maps before it hand them on, and then they are dropped."""

from typing import Any

from ckptds.common.lazy import lazy
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Relay, Run
from ckptds.kernel.facts import Facts, one_to_one
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.positions import counts_of
from ckptds.kernel.stage import Stage, Unary
from ckptds.ops.mapping import Mapping, Numbered
from ckptds.parallel.calls import Call, WrappedCall
from ckptds.plans.old_files.passes import OldPass
from ckptds.plans.old_files.routes import Gap


class _Passing(WrappedCall):
    def __init__(self, call: Call, *, numbered: bool) -> None:
        super().__init__(call)
        self.numbered = numbered

    def __call__(self, item: Any) -> Any:
        element = item[1] if self.numbered else item
        return element if type(element) is Gap else self.call(item)

    def many(self, items: list[Any]) -> list[Any]:
        return self.many_except(Gap, items)


def _handing_on(stage: Stage) -> Stage:
    if isinstance(stage, DropGaps | OldPass) or not stage.facts.last_switch:
        return stage
    rewritten = stage.with_inputs({key: _handing_on(each) for key, each in stage.inputs.items()})
    if isinstance(stage, Mapping):
        return rewritten.replace(call=_Passing(stage.call, numbered=isinstance(stage.source, Numbered)))
    return rewritten


class DropGaps(Unary):
    op = "exclude"
    tag = ""
    transparent = True

    @lazy
    def facts(self) -> Facts:
        return one_to_one(self)

    @lazy
    def source(self) -> Stage:
        return _handing_on(self.input)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        if self.facts.last_switch <= ctx.epoch:
            return ctx.open(self.source, state)
        return _DroppingCursor(self, ctx, state)

    def __repr__(self) -> str:
        return repr(self.input)


class _DroppingCursor(Relay[DropGaps]):
    def start(self, state: Snapshot) -> None:
        self.input = self.ctx.open(self.stage.source, state)
        self.snapshot = self.input.snapshot  # type: ignore[method-assign]

    def run(self) -> Run:
        for element in self.input.elements:
            if type(element) is not Gap:
                yield element
            elif element.since and (*self.ctx.epoch, *counts_of(self.snapshot())) <= element.since:
                yield element.value

"""`by_epoch`: another dataset in each epoch."""

from collections.abc import Callable
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.kernel.changes import Accepted, Change, Effect, Refusal
from ckptds.kernel.chunk import Chunk, Keep
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Nothing, Run, require
from ckptds.kernel.description import Scope
from ckptds.kernel.facts import Facts
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.stage import Role, Stage, arg, stage_of
from ckptds.restoring.reopening import open_inner


class ByEpoch(Stage):
    op = "by_epoch"
    layout = {"dataset": Kind.INNERS}
    make: Callable[[int], Any] = arg(checks.function, Role.FUNCTION)

    @lazy
    def facts(self) -> Facts:
        return Facts(self, batched=True, reshuffles=True)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _EpochCursor(self, ctx, state)

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        """An edited function may make a longer dataset."""
        return Accepted(Effect.DOUBT, lengthens=True)


class _EpochCursor(Cursor[ByEpoch]):
    epoch: int
    inner: Cursor[Any] = Nothing()

    def start(self, state: Snapshot) -> None:
        require(state is None or (len(state) == 1 and state[0] is not None), self.stage)
        self.epoch, saved = (state[0][0], state[0][1:]) if state else (self.ctx.epoch_number, None)
        scope = Scope(stage_of("by_epoch: the result of make", self.stage.make(self.epoch)))
        self.scope, self.inner = open_inner(self.stage, self.epoch, scope, self.ctx, saved)

    def run(self) -> Run:
        yield from self.inner.elements

    def snapshot(self) -> Snapshot:
        return ((self.epoch, self.scope, self.inner.snapshot()),)

    def skip(self, count: int) -> int:
        return self.inner.advance(count)

    def read(self, count: int, keep: Keep = None) -> Chunk:
        return self.inner.read(count, keep)

    def release(self) -> None:
        self.inner.close()

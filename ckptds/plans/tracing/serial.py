"""A pipeline that makes each element only when it is asked for, in the thread that asks."""

from typing import Any

from ckptds.common.lazy import lazy
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Run
from ckptds.kernel.facts import Facts, one_to_one
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Indices, Stage, Unary
from ckptds.ops.cache import Cache, first_epoch
from ckptds.ops.counting import CountingCursor
from ckptds.ops.mapping import Mapping
from ckptds.ops.prefetch import Prefetch


def serial(stage: Stage) -> Stage:
    """The pipeline without anything that reads ahead or keeps elements for later."""
    if isinstance(stage, Prefetch):
        return serial(stage.input)
    if isinstance(stage, Cache):
        return Uncached(serial(stage.input))
    stage = stage.with_inputs({key: serial(each) for key, each in stage.inputs.items()})
    if isinstance(stage, Mapping) and getattr(stage, "batch_size", None):
        stage = stage.replace(batch_size=1)
    return stage.replace(num_parallel_calls=None, executor="thread") if "executor" in stage.roles else stage


class Uncached(Unary):
    """Computes what a cache would hold."""

    op = "cache"
    tag = ""

    @lazy
    def facts(self) -> Facts:
        return one_to_one(self, reshuffles=False, varies=False)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _UncachedCursor(self, first_epoch(ctx), state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        return first_epoch(ctx).fetch(self.input, indices)


class _UncachedCursor(CountingCursor[Uncached]):
    def start(self, state: Snapshot) -> None:
        super().start(None)
        self.advance(state or 0)

    def run(self) -> Run:
        for element in self.input.elements:
            self.passed += 1
            yield element

    def snapshot(self) -> Snapshot:
        return self.passed

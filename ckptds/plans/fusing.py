"""A batch directly after a map on processes. Workers then make whole batches, which reach the parent without a copy.

The batch is run over the map's inputs, and only groups them. Each group is one item for a worker, which maps and
assembles it. The grouping has the snapshots of the batch, since a map has those of its source.
"""

from typing import Any, NamedTuple, TypeAlias

from ckptds.common.lazy import lazy
from ckptds.errors import WorkerError
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Nothing, Run
from ckptds.kernel.hooks import Hook
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Stage, arg
from ckptds.kernel.witness import Recorder
from ckptds.ops.batching import Batch, Batching, PaddedBatch
from ckptds.ops.mapping import Mapping
from ckptds.parallel.calls import Call
from ckptds.parallel.mapping import map_ahead
from ckptds.parallel.workers import Workers, workers_of
from ckptds.plans.ranks import OwnBatch

_MOST_ROWS = 256
"""Larger batches stay spread over all workers: one worker would take long over each, and many would fill the memory."""


class Fusing(Hook):
    def opening(self, stage: Stage, ctx: Context) -> tuple[Stage, Context]:
        return fused(stage), ctx


def fused(stage: Stage) -> Stage:
    """The stage to open in place of `stage`."""
    if type(stage) not in (Batch, OwnBatch, PaddedBatch):
        return stage
    assert isinstance(stage, Batching)
    mapping = stage.input
    if not isinstance(mapping, Mapping) or mapping.executor != "process" or stage.source is not mapping:
        return stage
    rows = len(stage.share.kept(stage.batch_size)) if isinstance(stage, OwnBatch) else stage.batch_size
    # A user's `collate` was not asked to run in another process, and a function that takes lists wants long ones.
    if rows > _MOST_ROWS or getattr(stage, "collate", None) or (mapping.call.batch_size or 1) > rows:
        return stage
    workers = workers_of(mapping)
    assert workers
    if 0 <= stage.facts.cardinality < 2 * workers.count:
        return stage
    return _Fused(stage, workers)


class _Fused(Stage):
    op = "batch"
    tag = ""
    batch: Batching = arg()
    workers: Workers = arg()

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _FusedCursor(self, ctx, state)

    @lazy
    def groups(self) -> Stage:
        """For each batch, a `_Group`."""
        inputs = self.batch.input.replace(call=_Unchanged(), num_parallel_calls=None, executor="thread")
        return self.batch.replace(input=inputs, assemble=_group, witnessed=_witnessed_group)


class _Unchanged(Call):
    def __call__(self, item: Any) -> Any:
        return item


_Group: TypeAlias = tuple[list[Any], int, bool]
"""The items of the map's call, how many rows the global batch has, and whether the witness is taken from it."""


def _group(chunk: Chunk) -> _Group:
    return list(chunk), chunk.span, False


def _witnessed_group(chunk: Chunk) -> tuple[_Group, None]:
    """The rows are yet to be made, so the worker takes their witness."""
    return (list(chunk), chunk.span, True), None


class _Witnessed(NamedTuple):
    batch: Any
    first: Any


class _MakeBatch(Call):
    def __init__(self, batch: Any, ctx: Context) -> None:
        self.call: Call = batch.input.watch(ctx).around(batch.input.call)
        self.batch: Batching = batch.replace(input=None)  # The pipeline before it stays behind.

    def __call__(self, group: _Group) -> Any:
        items, span, is_witnessed = group
        chunk = Chunk.of(list(self.call.each(items)), span)
        return _Witnessed(*self.batch.witnessed(chunk)) if is_witnessed else self.batch.assemble(chunk)

    @property
    def kept(self) -> Call:
        return self.call


class _FusedCursor(Cursor[_Fused]):
    input: Cursor[Any] = Nothing()

    def start(self, state: Snapshot) -> None:
        call = _MakeBatch(self.stage.batch, self.ctx)
        self.input = map_ahead(self.stage.groups, call, self.stage.workers, self.ctx, state)

    def run(self) -> Run:
        try:
            for batch in self.input.elements:
                if type(batch) is _Witnessed:
                    Recorder.of(self.ctx).take(batch.first)
                    batch = batch.batch
                yield batch
            return
        except WorkerError:  # Go on element by element, which shows the one that is to blame.
            state = self.input.snapshot()
        self.input.close()
        self.input = self.stage.batch.open(self.ctx, state)
        for batch in self.input.elements:
            yield batch

    def snapshot(self) -> Snapshot:
        return self.input.snapshot()

    def skip(self, count: int) -> int:
        return self.input.advance(count)

    def release(self) -> None:
        self.input.close()

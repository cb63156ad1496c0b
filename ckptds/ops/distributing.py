"""`distribute` and `partitioned`: one global stream, of which ranks are only a view."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from ckptds.core import checks
from ckptds.core.cardinality import INFINITE, UNKNOWN
from ckptds.core.content import evenly
from ckptds.core.context import Context
from ckptds.core.cursor import END, Cursor, Run, require, saved_or
from ckptds.core.description import Scope
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.nest import map_columns
from ckptds.core.restoring import open_inner
from ckptds.core.snapshot import Parts
from ckptds.core.stacking import join_leaves
from ckptds.core.stage import Role, Stage, Unary, arg, stage_of
from ckptds.errors import MismatchError, NotSerializableError
from ckptds.ops.ranks import RankRows, share
from ckptds.parallel.streams import stream_opener
from ckptds.parallel.workers import own_executor, workers_of

WITNESS_PARTS = 16
"""Each rank checks the length of its own parts against this many others, so that its start-up work has a bound."""


class Distribute(Unary):
    op = "distribute"
    transparent = True
    world_size: int = arg(checks.positive, Role.RUNNING)
    rank: int = arg(checks.natural, Role.RUNNING)

    def validate(self) -> None:
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be less than world_size={self.world_size}, but got {self.rank}")
        if not self.input.batched:
            raise ValueError("it gives each rank some rows of every batch, so call batch(global_size) before it")
        if not self.input.distributed:
            _ = self.view

    @cached_property
    def view(self) -> Stage:
        return self.input.for_rank(self.world_size, self.rank) or RankRows(self.input, self.world_size, self.rank)

    @cached_property
    def distributed(self) -> bool:
        return True

    def measure(self) -> int:
        return self.view.cardinality

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return self.view.open(ctx, state)

    def portable(self) -> dict[str, Any]:
        raise NotSerializableError("a rank's view belongs to one process. Wrap the dataset before distribute.")


def knows_only_some_parts(stage: Stage) -> bool:
    """Whether the pipeline's states must be merged with those of other ranks."""
    views = [each.view for each in stage.walk() if isinstance(each, Distribute) and each.world_size > 1]
    return any(isinstance(each, Partitioned) and each.own is not None for view in views for each in view.walk())


class Partitioned(Stage):
    op = "partitioned"
    layout = {"steps": Kind.COUNT, "parts": Kind.PARTS}
    advice = "The number of parts shapes the stream, so keep it, and change only the world size"
    own = None
    """Under `distribute`: the range of parts that this rank reads."""
    make_part: Callable[[int], Any] = arg(checks.function, Role.FUNCTION)
    num_parts: int = arg(checks.positive)
    num_parallel_calls: int | None = arg(checks.optional(checks.tunable), Role.RUNNING)
    executor: str = arg(own_executor, Role.RUNNING)

    @cached_property
    def _parts(self) -> dict[int, Stage]:
        return {}

    def part(self, number: int) -> Stage:
        if number not in self._parts:
            self._parts[number] = stage_of("partitioned: the result of make_part", self.make_part(number))
        return self._parts[number]

    def measure(self) -> int:
        lengths = {self.part(number).cardinality for number in range(self.num_parts)}
        return INFINITE if INFINITE in lengths else UNKNOWN if UNKNOWN in lengths else max(lengths)

    @property
    def endless(self) -> bool:
        return self.part(0).endless

    @property
    def batched(self) -> bool:
        return True

    @property
    def varies(self) -> bool:
        return True

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _PartsCursor(self, ctx, state)

    def for_rank(self, world_size: int, rank: int) -> Stage:
        if self.num_parts % world_size:
            raise ValueError(
                f"world_size={world_size} must divide num_parts={self.num_parts}, since a rank reads whole parts"
            )
        own = range(*share(self.num_parts, world_size, rank))
        witnesses = evenly(self.num_parts, WITNESS_PARTS)
        lengths = {
            number: "no end" if self.part(number).endless else self.part(number).cardinality
            for number in (*witnesses, *own)
        }
        for number, length in lengths.items():
            if length != lengths[0] or length == UNKNOWN:
                found = f"part {number} has length {length}" + (f" and part 0 has {lengths[0]}" if number else "")
                raise ValueError(
                    f"ranks cannot see each other's parts end, so every part must repeat without end or all must have "
                    f"one known length, but {found}. Add repeat() to each part, and take(steps) after distribute."
                )
        return self.twin(own=own, cardinality=INFINITE if self.part(0).endless else self.part(0).cardinality)


class _PartsCursor(Cursor[Partitioned]):
    parts: dict[int, tuple[Scope, Cursor[Any]]] = {}

    def start(self, state: Snapshot) -> None:
        stage = self.stage
        self.parts = {}
        self.steps, saved = saved_or(state, 0, None)
        own = stage.own or range(stage.num_parts)
        if saved is not None:
            require(saved.total == stage.num_parts, stage)
            if missing := [number for number in own if number not in saved.known]:
                raise MismatchError(
                    f"cannot restore: the state lacks part {missing[0]} of partitioned, since it is one rank's alone. "
                    "Join the states of all ranks with merge_states, and restore the result."
                )
        workers = workers_of(stage)
        for number in own:
            part = stage.part(number)
            opener = stream_opener(part, workers) if workers else None
            self.parts[number] = open_inner(stage, number, part, self.ctx, saved and saved.known[number], opener)

    def _check(self, passed: list[int], wanted: int) -> None:
        """Under `distribute`, a part that ends on its own would put the ranks out of step."""
        length = self.stage.cardinality if self.stage.own else UNKNOWN
        if length != UNKNOWN and min(passed) < (wanted if length == INFINITE else max(passed)):
            number = list(self.parts)[passed.index(min(passed))]
            raise RuntimeError(
                f"partitioned: part {number} ended early, after {self.steps + min(passed)} steps. Is it empty?"
            )

    def run(self) -> Run:
        while True:
            batches = [next(cursor.elements, END) for _, cursor in self.parts.values()]
            self._check([batch is not END for batch in batches], 1)
            if not (batches := [batch for batch in batches if batch is not END]):
                return
            self.steps += 1
            try:
                joined = map_columns(join_leaves, batches)
            except ValueError as error:
                raise ValueError(f"partitioned: {error}. Each part must yield batches of one form.") from None
            yield joined

    def skip(self, count: int) -> int:
        passed = [cursor.advance(count) for _, cursor in self.parts.values()]
        self._check(passed, count)
        self.steps += max(passed)
        return max(passed)

    def snapshot(self) -> Snapshot:
        known = {number: (scope, cursor.snapshot()) for number, (scope, cursor) in self.parts.items()}
        return self.steps, Parts(self.stage.num_parts, known)

    def release(self) -> None:
        for _, cursor in self.parts.values():
            cursor.close()

"""`partitioned`: one batch of every part, joined, at each step."""

from collections.abc import Callable
from typing import Any, TypeVar

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.common.sharing import Findings, sharing
from ckptds.elements.nest import map_columns
from ckptds.elements.stacking import join_leaves
from ckptds.errors import MismatchError
from ckptds.kernel.changes import Accepted, Change, Refusal
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, require, saved_or
from ckptds.kernel.description import Scope
from ckptds.kernel.facts import INFINITE, UNKNOWN, Facts
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.snapshot import Parts
from ckptds.kernel.stage import Role, Stage, arg, stage_of
from ckptds.kernel.witness import Recorder
from ckptds.ops.pitfalls import warn_of_parts_that_draw_alike
from ckptds.parallel.calls import run_init
from ckptds.parallel.inner import inner_opener
from ckptds.parallel.workers import own_executor, workers_of
from ckptds.restoring.reopening import keyed_apart, open_inner


class Partitioned(Stage):
    op = "partitioned"
    layout = {"steps": Kind.COUNT, "parts": Kind.PARTS}
    make_part: Callable[[int], Any] = arg(checks.function, Role.FUNCTION)
    num_parts: int = arg(checks.positive)
    num_parallel_calls: int | None = arg(checks.optional(checks.tunable), Role.RUNNING)
    executor: str = arg(own_executor, Role.RUNNING)
    init: Callable[[], Any] | None = arg(checks.optional(checks.function), Role.FUNCTION, default=None)

    @lazy
    def built(self) -> dict[int, Stage]:
        return {}

    @lazy
    def findings(self) -> Findings:
        return Findings()

    def build(self, number: int) -> Stage:
        """A part that is only looked at, such as another rank's."""
        if number not in self.built:
            run_init(self.init)
            with sharing(self.findings):  # So all parts see the same files, even while more arrive.
                self.built[number] = stage_of("partitioned: the result of make_part", self.make_part(number))
        return self.built[number]

    def part(self, number: int) -> Stage:
        """A part that may run."""
        with sharing(self.findings):
            for stage in (part := self.build(number)).walk():
                _ = stage.fingerprints  # Now, before the functions have run and changed what they capture.
        return part

    @lazy
    def facts(self) -> Facts:
        def cardinality() -> int:
            lengths = {self.part(number).facts.cardinality for number in range(self.num_parts)}
            return INFINITE if INFINITE in lengths else UNKNOWN if UNKNOWN in lengths else max(lengths)

        return Facts(
            self, cardinality=cardinality, endless=lambda: self.build(0).facts.endless, batched=True, varies=True
        )

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return PartsCursor(self, ctx, state, range(self.num_parts))

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        """An edited function may make longer parts."""
        verdict = super().accept(change)
        if isinstance(verdict, Accepted):
            return verdict._replace(lengthens=True)
        return Refusal("The number of parts shapes the stream, so keep it, and change only the world size")


P = TypeVar("P", bound=Partitioned)


class PartsCursor(Cursor[P]):
    """Reads the parts `numbers`."""

    listings: tuple[tuple[str, str], ...] = ()

    def __init__(self, stage: P, ctx: Context, state: Snapshot, numbers: range) -> None:
        self.numbers = numbers
        self.parts: dict[int, tuple[Scope, Cursor[Any]]] = {}
        super().__init__(stage, ctx, state)

    def start(self, state: Snapshot) -> None:
        stage = self.stage
        self.steps, saved = saved_or(state, 0, None)
        if saved is not None:
            require(saved.total == stage.num_parts, stage)
            if missing := [number for number in self.numbers if number not in saved.known]:
                raise MismatchError(
                    f"cannot restore: the state lacks part {missing[0]} of partitioned, since it is one rank's alone. "
                    "Join the states of all ranks with merge_states, and restore the result."
                )
        opener = inner_opener(workers_of(stage), stage.init)
        for number in self.numbers:
            scope, ctx = Scope(stage.part(number), functions=True), keyed_apart(self.ctx, stage, number)
            with self.ctx.sharing():
                self.parts[number] = open_inner(stage, number, scope, ctx, saved and saved.known[number], opener)
        if not self.ctx.epoch_key:
            warn_of_parts_that_draw_alike(list(stage.built.values()))

    def moved(self, passed: list[int], wanted: int) -> int:
        """Count the steps that were made, when each part was asked for `wanted` batches and gave those `passed`."""
        self.steps += max(passed)
        return max(passed)

    def run(self) -> Run:
        while True:
            batches = [next(cursor.elements, END) for _, cursor in self.parts.values()]
            if not self.moved([batch is not END for batch in batches], 1):
                return
            try:
                joined = map_columns(join_leaves, [batch for batch in batches if batch is not END])
            except ValueError as error:
                raise ValueError(f"partitioned: {error}. Each part must yield batches of one form.") from None
            if (recorder := Recorder.of(self.ctx)).wants(self.stage.make_part):
                recorder.take_parts({n: b for n, b in zip(self.parts, batches, strict=True) if b is not END})
            yield joined

    def skip(self, count: int) -> int:
        return self.moved([cursor.advance(count) for _, cursor in self.parts.values()], count)

    def snapshot(self) -> Snapshot:
        known = {number: (scope, cursor.snapshot()) for number, (scope, cursor) in self.parts.items()}
        return self.steps, Parts(self.stage.num_parts, known, self.listings)

    def release(self) -> None:
        for _, cursor in self.parts.values():
            cursor.close()

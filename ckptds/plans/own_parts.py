"""`partitioned` under `distribute`: a rank reads only its own parts, and must still keep step with the others."""

from contextlib import closing
from typing import Any

from ckptds.common.lazy import lazy
from ckptds.errors import MismatchError
from ckptds.identity.content import evenly
from ckptds.kernel.changes import Effect
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor
from ckptds.kernel.description import Scope
from ckptds.kernel.facts import INFINITE, UNKNOWN, Facts
from ckptds.kernel.indexing import MAX_INDEX
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.snapshot import Parts
from ckptds.kernel.stage import Role, arg
from ckptds.ops.parts import Partitioned, PartsCursor
from ckptds.ops.pitfalls import repeats_nothing
from ckptds.plans.listings import listings_of
from ckptds.plans.shares import Share
from ckptds.restoring.reopening import keyed_apart, open_inner

COMPARED_PARTS = 16
"""Each rank checks the length of its own parts against this many others, so that its start-up work has a bound."""

_FILL_EACH = (
    'Each part needs data of its own. If its only file is damaged, repair it or pass on_error="skip", and do not '
    "exclude it."
)


class OwnParts(Partitioned):
    own: range = arg()

    @classmethod
    def of(cls, whole: Partitioned, share: Share) -> "OwnParts":
        if whole.num_parts % share.world_size:
            raise ValueError(
                f"world_size={share.world_size} must divide num_parts={whole.num_parts}, since a rank reads whole parts"
            )
        stage = cls(**whole.fields(*Role), own=share.of(whole.num_parts))
        stage = stage.replace(built=whole.built, findings=whole.findings)
        parts = {n: (stage.part if n in stage.own else stage.build)(n).facts for n in stage.compared()}
        lengths = {number: "no end" if facts.endless else facts.cardinality for number, facts in parts.items()}
        for number, length in lengths.items():
            if length != lengths[0] or length == UNKNOWN:
                if empty := [each for each in (0, number) if repeats_nothing(stage.build(each))]:
                    raise ValueError(f"part {empty[0]} is empty, so the ranks would not end together. {_FILL_EACH}")
                found = f"part {number} has length {length}" + (f" and part 0 has {lengths[0]}" if number else "")
                raise ValueError(
                    f"ranks cannot see each other's parts end, so every part must repeat without end or all must have "
                    f"one known length, but {found}. Add repeat() to each part, and give the Loader steps_per_epoch."
                )
        return stage

    def compared(self) -> list[int]:
        return list(dict.fromkeys([*evenly(self.num_parts, COMPARED_PARTS), *self.own]))

    @lazy
    def facts(self) -> Facts:
        def cardinality() -> int:
            return INFINITE if self.build(0).facts.endless else self.build(0).facts.cardinality

        return Facts(self, cardinality=cardinality, batched=True, varies=True)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _OwnPartsCursor(self, ctx, state, self.own)


class _OwnPartsCursor(PartsCursor[OwnParts]):
    def start(self, state: Snapshot) -> None:
        super().start(state)
        if len(self.numbers) < self.stage.num_parts:
            self.listings = tuple(listings_of(self.stage).items())
        changes = [text for text, effect in self.ctx.restore.inner if effect is not Effect.VALUES]
        if changes and state is not None and self.stage.facts.cardinality != INFINITE:
            self._check_steps_left(state[1], changes[0])

    def _check_steps_left(self, saved: Parts, change: str) -> None:
        """Parts that have one length in each epoch may still have different numbers of steps left after a change."""
        stage, numbers = self.stage, self.stage.compared()
        lengths = {tuple(each.facts.cardinality for each in stage.build(number).walk()) for number in numbers}
        if len(lengths) == 1 and not any(name == "paths" for s, _ in self.parts.values() for _, name in s.switches):
            return
        if any(number not in saved.known for number in numbers):
            raise MismatchError(
                f"cannot restore: {change}, and the state is one rank's alone, so it does not show whether the ranks "
                "would keep step. Join the states of all ranks with merge_states, and restore the result."
            )
        left = {number: self._steps_left(number, saved) for number in numbers}
        for number, steps in left.items():
            if steps != left[0]:
                raise MismatchError(
                    f"cannot restore: {change}, which leaves {left[0]} steps in part 0 and {steps} in part {number}, "
                    "so the ranks would not end together. Rebuild the pipeline as it was, and change it between epochs."
                )

    def _steps_left(self, number: int, saved: Parts) -> int:
        ctx = keyed_apart(self.ctx, self.stage, number)._replace(restore=self.ctx.restore.for_worker())
        scope = Scope(self.stage.part(number), functions=True)
        with closing(open_inner(self.stage, number, scope, ctx, saved.known[number])[1]) as cursor:
            return cursor.advance(MAX_INDEX)

    def moved(self, passed: list[int], wanted: int) -> int:
        """A part that ends on its own would put the ranks out of step."""
        if min(passed) < (wanted if self.stage.facts.cardinality == INFINITE else max(passed)):
            number = self.numbers[passed.index(min(passed))]
            raise RuntimeError(
                f"partitioned: part {number} ended early, after {self.steps + min(passed)} steps. Is it empty? "
                + _FILL_EACH
            )
        return super().moved(passed, wanted)

"""`sample_from_datasets`: a mixture of datasets by weight."""

import math
import numbers
import reprlib
from bisect import bisect_right
from collections.abc import Callable, Container, Iterator, Mapping
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.kernel.changes import REGROUPS, Accepted, Change, Effect, Refusal, Schedule
from ckptds.kernel.context import Context, Key
from ckptds.kernel.cursor import END, Cursor, Run, require, saved_or
from ckptds.kernel.facts import INFINITE, UNKNOWN, Facts, Lineage, total
from ckptds.kernel.inputs import MEASURE_UNIT
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.randomness import derive
from ckptds.kernel.stage import Nary, Role, arg, spread
from ckptds.kernel.stations import Station
from ckptds.ops.choosing import ChoosingCursor
from ckptds.ops.pitfalls import repeats_nothing, warn_of_counting_keys, warn_of_empty_source
from ckptds.ops.weighing import Lottery, furthest_behind, ledger_for

Weights: TypeAlias = dict[Key, float]


def keyed(name: str, values: Any) -> dict[Key, Any]:
    """A list as a dict by position, or a dict in the order of its names, whatever order they were written in."""
    if isinstance(values, Mapping):
        if not all(type(key) is str for key in values):
            raise TypeError(f"{name} must be named by strings, but got the names {reprlib.repr(list(values))}")
        return {key: values[key] for key in sorted(values)}
    if not isinstance(values, list | tuple | np.ndarray):
        raise TypeError(f"{name} must be a list or a dict, but got {reprlib.repr(values)}")
    return dict(enumerate(values))


def _weights(name: str, weights: Any) -> dict[Key, float]:
    if not isinstance(weights, dict) or not all(isinstance(weight, numbers.Real) for weight in weights.values()):
        raise TypeError(f"{name} must be numbers, but got {reprlib.repr(weights)}")
    if not all(0 <= weight <= 1e300 for weight in weights.values()) or not any(weights.values()):
        raise ValueError(f"{name} must be finite, not negative and not all 0, but got {reprlib.repr(weights)}")
    return {key: float(weight) for key, weight in weights.items()}


def _schedule(name: str, schedule: Any) -> dict[int, Weights] | None:
    if not isinstance(schedule, dict):
        raise TypeError(f"{name} must be a dict from amounts to weights, but got {reprlib.repr(schedule)}")
    checked = {}
    for start, weights in schedule.items():
        start = int(start) if isinstance(start, float) and start.is_integer() else start  # As in 1e12.
        checked[checks.natural(f"each key of {name}", start)] = _weights(f"the weights in {name}", weights)
    return dict(sorted(checked.items())) or None


def _drawn(weights: Any) -> Weights:
    """The sources that are not paused. The weights may come from a blob."""
    items = weights.items() if type(weights) is dict else ()
    return {key: weight for key, weight in items if type(weight) is float and weight}


def _steps(schedule: Any, before: float) -> list[tuple[int, Weights]]:
    """The steps of a schedule, which may come from a blob, that begin before an amount."""
    items = schedule.items() if type(schedule) is dict else ()
    return [(start, _drawn(weights)) for start, weights in items if type(start) is int and start < before]


class Sample(Nary):
    op = "sample_from_datasets"
    layout = {"draws": Kind.COUNT, "inputs": Kind.COUNTED_INPUTS}
    bears = REGROUPS
    clock = "draws"
    weights: Weights = arg(_weights)
    seed: int = arg(checks.seed)
    stop_on_empty_dataset: bool = arg(checks.flag)
    measure: Callable[..., Any] | None = arg(checks.optional(checks.function), Role.FUNCTION, default=None)
    schedule: dict[int, Weights] | None = arg(checks.optional(_schedule), default=None)

    @property
    def phases(self) -> list[Weights]:
        return [self.weights, *(self.schedule or {}).values()]

    def validate(self) -> None:
        for weights in self.phases:
            if weights.keys() != self.datasets.keys():
                raise ValueError(
                    f"there must be one weight for each dataset, but the datasets are "
                    f"{reprlib.repr(list(self.datasets))} and the weights are for {reprlib.repr(list(weights))}"
                )

    @lazy
    def facts(self) -> Facts:
        stops, phases = self.stop_on_empty_dataset, self.phases
        ever = [stage.facts for key, stage in self.datasets.items() if any(weights[key] for weights in phases)]
        last = [stage.facts for key, stage in self.datasets.items() if phases[-1][key]]

        def cardinality() -> int:
            if stops:
                return INFINITE if {each.cardinality for each in ever} == {INFINITE} else UNKNOWN
            length = total([each.cardinality for each in last])
            return length if length == INFINITE or len(last) == len(ever) else UNKNOWN

        def endless() -> bool:
            return all(each.endless for each in ever) if stops else any(each.endless for each in last)

        first = self.switches["datasets"][0].old if "datasets" in self.switches else self.datasets
        return Facts(self, cardinality=cardinality, endless=endless, reshuffles=True, lineage=self._lineage_of(first))

    def _lineage_of(self, keys: Container[Key]) -> Lineage:
        return Lineage.joining([stage.facts.lineage for key, stage in self.datasets.items() if key in keys])

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _SampleCursor(self, ctx, state)

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        name, saved = change.name, change.saved
        if name == "datasets":
            return cls._accept_sources(change)
        if name == "measure" and name in saved.node.functions:
            return Accepted(Effect.DOUBT)
        if name not in ("weights", "schedule", "measure"):
            return super().accept(change)
        ran_out = any(each.status == "finished" for each in saved.inputs.values())
        old, new = change.old, change.new.argument(name)
        if name == "schedule":
            amount = _amount_drawn(saved)
            ahead = not ran_out and _steps(old, amount) == _steps(new, amount)
            return Accepted(Effect.ORDER, remember={name: old}, lengthens=True, ran_out=ran_out, lies_ahead=ahead)
        resumed = not _drawn(new).keys() <= _drawn(old).keys()
        return Accepted(Effect.ORDER, remember={name: old}, lengthens=resumed, ran_out=ran_out and name == "weights")

    @classmethod
    def _accept_sources(cls, change: Change) -> Accepted | Refusal:
        before, now = change.saved.inputs.keys(), change.new.inputs.keys()
        if not (before < now and all(isinstance(key, str) for key in now - before)):
            return Refusal("Keep every source, with weight 0 to pause it")
        # Draws downstream are keyed by the lineage, so it stays that of the sources that the run began with.
        rekeys = isinstance(change.stage, Sample) and change.stage._lineage_of(before) != change.stage.facts.lineage
        return Accepted(Effect.ORDER, for_good={"datasets": list(before)} if rekeys else {})

    @classmethod
    def bear(cls, effect: Effect, saved: Station) -> Accepted | Refusal:
        if effect is Effect.VALUES and "measure" in saved.node.functions:
            return Accepted(Effect.DOUBT)
        return super().bear(effect, saved)

    @classmethod
    def check_old(cls, name: str, value: Any) -> Any:
        if name in ("measure", "schedule") and value is None:
            return None
        if name == "datasets" and type(value) is list and set(map(type, value)) <= {str, int}:
            return value
        if name == "weights" and type(value) is dict and set(map(type, value.values())) == {float}:
            return _weights(name, value)
        if name == "schedule" and type(value) is dict and set(map(type, value)) == {int}:
            return _schedule(name, {start: cls.check_old("weights", weights) for start, weights in value.items()})
        raise TypeError(f"{name} is malformed")


def _amount_drawn(saved: Station) -> float:
    """How far a mixture none of whose sources has ended has come in its schedule."""
    if saved.status != "running":
        return 0 if saved.status == "waiting" else math.inf
    if "measure" in saved.node.functions:
        return sum(given.measure or 0 for given in saved.given.values())
    return int(saved.progress["draws"])


class _SampleCursor(ChoosingCursor[Sample]):
    """A draw that finds its source at the end counts as a draw, and gives nothing."""

    lottery: Lottery | None = None
    weights: Weights | None = None
    """Those in force."""

    def start(self, state: Snapshot) -> None:
        self.draws, states = saved_or(state, 0, None)
        self.arguments = [Schedule(self.stage, name, self.ctx.epoch) for name in ("weights", "schedule", "measure")]
        self.key = derive("mixture", self.stage.seed, self.ctx.epoch_key)
        self.planned: Iterator[Key] = iter(())
        self.open_inputs(states)
        require(self.note is None or _is_ledger(self.note, self.places), self.stage)
        self.units = sum(self.measured.values())
        self.measure: Callable[..., Any] | None = None
        """The function, if the last draw was by measure."""

    def _plan(self) -> Iterator[Key]:
        """The next few choices. They hold until a source ends."""
        ends, (weights, schedule, measure) = zip(*(each.at(self.draws) for each in self.arguments), strict=True)
        starts, phases = [0, *(schedule or ())], [weights, *(schedule or {}).values()]
        amount = self.units // MEASURE_UNIT if measure else self.draws - len(self.ended)
        if self.ended and self.stage.stop_on_empty_dataset:
            return iter(())
        now = bisect_right(starts, amount)
        # If the sources of this phase have all ended, it is the turn of the next phase that has one left.
        if not any(self._begin(phase, measure) for phase in phases[now - 1 :]):
            return iter(())
        next_phase = starts[now] if now < len(starts) else math.inf
        if measure:
            return self._by_measure(min(ends), next_phase * MEASURE_UNIT)
        assert self.lottery
        most = min(min(ends) - self.draws, next_phase - amount)
        return islice(self.lottery.choices(self.draws), int(min(most, 2**31)))

    def _begin(self, weights: Weights, measure: Any) -> bool:
        """Put these weights in force, and say whether they leave a source to draw from."""
        if weights is not self.weights or measure or self.measure:
            self.weights, self.measure = weights, measure
            live = {key: weights[key] for key in self.places if weights.get(key) and key not in self.ended}
            self.lottery = Lottery(live, self.key) if live else None
            if live:
                self.note = ledger_for(live, self.measured, self.note) if measure else None
        return bool(self.lottery and self.lottery.total)

    def _by_measure(self, last_draw: float, last_unit: float) -> Iterator[Key]:
        while self.draws < last_draw and self.units < last_unit:
            yield furthest_behind(self.note, self.measured, self.key, self.draws)

    def choose(self) -> Key:
        key = next(self.planned, None)
        if key is None:
            self.planned = self._plan()
            key = next(self.planned, None)
        self.draws += key is not None
        return key

    def run(self) -> Run:
        return self._measuring() if self.stage.measure else super().run()

    def _measuring(self) -> Run:
        while (key := self.choose()) is not None:
            self.moved.add(key)
            if (element := next(self.cursor(key).elements, END)) is END:
                self.finish(key)
                continue
            if self.given[key] is not None:
                self.given[key] += 1
            if self.measure:
                if self.measure is len and self.draws == 1 and isinstance(element, Mapping):
                    warn_of_counting_keys(self.stage)
                size = checks.amount(f"{self.stage.op}: the result of measure", spread(self.measure, element))
                self.measured[key] = self.measured.get(key, 0) + (units := round(size * MEASURE_UNIT))
                self.units += units
            yield element

    def skip(self, count: int) -> int:
        return Cursor.skip(self, count) if self.stage.measure else super().skip(count)

    def finish(self, key: Key) -> None:
        source = self.stage.datasets[key]
        if self.given[key] == 0 or source.facts.endless or repeats_nothing(source):  # It may have lost its files.
            warn_of_empty_source(self.stage, key)
        super().finish(key)
        assert self.lottery
        self.lottery.remove(key)
        self.planned = iter(())

    def snapshot(self) -> Snapshot:
        return self.draws, self.listed()


def _is_ledger(note: Any, keys: Container[Key]) -> bool:
    return type(note) is tuple and all(
        type(line) is tuple and list(map(type, line[1:])) == [int, int] and line[0] in keys for line in note
    )

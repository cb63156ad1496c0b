"""`choose_from_datasets`, and the cursor that it shares with mixtures."""

import operator
from typing import Any, TypeVar

from ckptds.common import checks
from ckptds.kernel.changes import REGROUPS_BY_VALUE
from ckptds.kernel.context import Context, Key
from ckptds.kernel.cursor import END, Cursor, Run
from ckptds.kernel.inputs import Entry, Inputs
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.stage import Nary, arg
from ckptds.ops.combining import NaryCursor

N = TypeVar("N", bound=Nary)

CHOICES = "choice_dataset"


class ChoosingCursor(NaryCursor[N]):
    """Takes each element from one input. A snapshot costs only as much as the inputs that have moved since the last."""

    note: Any = None

    def open_inputs(self, states: Any) -> None:
        entries = states.entries() if states else []
        self.places = {key: place for place, key in enumerate(self.stage.datasets)}
        self.given: dict[Key, Any] = dict.fromkeys(self.places, 0) | {key: count for key, _, count, _ in entries}
        self.measured: dict[Key, int] = {key: units for key, _, _, units in entries if units is not None}
        self.note = states.note if states else None
        self.moved: set[Key] = {entry[0] for entry in entries}
        self._base: dict[int, Entry] = {}
        self._log: list[tuple[int, Entry]] = []
        super().open_inputs([entry[:2] for entry in entries])

    def listed(self) -> Inputs:
        log = self._log
        for key in self.moved:
            log.append((self.places[key], (key, self.cursors[key].snapshot(), self.given[key], self.measured.get(key))))
        self.moved.clear()
        if len(log) > len(self._base) + 8:
            self._base, self._log = self._base | dict(log), []
        return Inputs(self._base, self._log, len(self._log), self.note)

    def choose(self) -> Key:
        """The input to try next, or None at the end."""
        raise NotImplementedError

    def run(self) -> Run:
        cursors, moved, given = self.cursors, self.moved, self.given
        while (key := self.choose()) is not None:
            moved.add(key)
            element = next((cursors.get(key) or self.cursor(key)).elements, END)
            if element is END:
                self.finish(key)
                continue
            if given[key] is not None:
                given[key] += 1
            yield element

    def skip(self, count: int) -> int:
        passed = 0
        while passed < count and (key := self.choose()) is not None:
            self.moved.add(key)
            if not self.cursor(key).advance(1):
                self.finish(key)
                continue
            if self.given[key] is not None:
                self.given[key] += 1
            passed += 1
        return passed


class Choose(Nary):
    """The last of its inputs, `CHOICES`, holds the choices."""

    op = "choose_from_datasets"
    layout = {"inputs": Kind.COUNTED_INPUTS}
    bears = REGROUPS_BY_VALUE
    stop_on_empty_dataset: bool = arg(checks.flag)

    def validate(self) -> None:
        if len(self.datasets) < 2 or list(self.datasets) != [*range(len(self.datasets) - 1), CHOICES]:
            raise ValueError("datasets must be a list of at least one Dataset")

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _ChooseCursor(self, ctx, state)


class _ChooseCursor(ChoosingCursor[Choose]):
    def start(self, state: Snapshot) -> None:
        self.sources = len(self.stage.datasets) - 1
        self.open_inputs(state)
        self._count_finished()

    def snapshot(self) -> Snapshot:
        return self.listed()

    def _count_finished(self) -> None:
        self.over = len(self.ended) >= (1 if self.stage.stop_on_empty_dataset else self.sources)

    def finish(self, key: Key) -> None:
        super().finish(key)
        self._count_finished()

    def choose(self) -> Key:
        if self.over:
            return None
        self.moved.add(CHOICES)
        if (choice := next(self.cursor(CHOICES).elements, END)) is END:
            return None
        if not hasattr(choice, "__index__") or not 0 <= operator.index(choice) < self.sources:
            raise ValueError(f"choose_from_datasets: a choice must be from 0 to {self.sources - 1}, but got {choice!r}")
        return operator.index(choice)

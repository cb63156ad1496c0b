"""For each kind of stage: which of the elements that it has taken went into the one that it has just yielded.

A stage without a rule yields elements of unknown origin, so a trace is never wrong.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from ckptds.elements.stacking import row_count
from ckptds.kernel.context import Key
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Stage
from ckptds.ops.accumulating import Scan, Unique
from ckptds.ops.batching import Batching
from ckptds.ops.budgets import BatchBySize
from ckptds.ops.choosing import Choose
from ckptds.ops.combining import Concatenate, Zip
from ckptds.ops.counting import AssertCardinality, Enumerate, Shard, Skip, Take
from ckptds.ops.epochs import ByEpoch
from ckptds.ops.filtering import Filter, TakeWhile
from ckptds.ops.grouping import BucketBySequenceLength, GroupByWindow
from ckptds.ops.interleave import FlatMap, Interleave
from ckptds.ops.mapping import Mapping
from ckptds.ops.mixing import Sample
from ckptds.ops.packing import Pack, as_document
from ckptds.ops.parts import Partitioned
from ckptds.ops.repeating import Repeat
from ckptds.ops.shuffling import BufferShuffle, FullShuffle
from ckptds.ops.splitting import IndexSplit, StreamSplit
from ckptds.ops.unbatching import Unbatch
from ckptds.ops.windows import Window
from ckptds.plans.errors import IgnoreErrors
from ckptds.plans.old_files.gaps import DropGaps
from ckptds.plans.old_files.passes import OldPass
from ckptds.plans.old_files.routes import Gap
from ckptds.plans.ranks import Cut, Distribute, OwnBatch, OwnBudget
from ckptds.plans.tracing.serial import Uncached


class Record(NamedTuple):
    """One element of a source. `stage` is None if it is unknown."""

    stage: Stage | None = None
    number: int | None = None
    """Its index in the source, if the source counts."""
    after: Snapshot = None
    """Otherwise, the source's snapshot after it."""
    source: Key = None
    row: int | None = None


Trail: TypeAlias = tuple[Record, ...]
UNKNOWN: Trail = (Record(),)


class Taken(NamedTuple):
    """An element that a stage has taken from an input, or from an inner dataset."""

    element: Any
    trail: Trail
    key: Key
    inner: bool
    opened_for: Any
    """What the stage's rule answered when that inner dataset was opened."""


def _at_row(trail: Iterable[Record], row: int | None) -> Trail:
    return tuple(record._replace(row=row) for record in trail)


def _joined(taken: Iterable[Taken]) -> Trail:
    return tuple(record for each in taken for record in each.trail)


def _in_rows(rows: list[Taken], stage: Stage) -> Trail:
    in_order = not getattr(stage, "collate", None)
    return tuple(record for row, each in enumerate(rows) for record in _at_row(each.trail, row if in_order else None))


def _named(trail: Trail, name: Key) -> Trail:
    """In a mixture within a mixture, the names are joined by a slash."""
    if name is None:
        return trail
    return tuple(r._replace(source=name if r.source is None else f"{name}/{r.source}") for r in trail)


class Rule:
    """Follows one stage. The base class serves a stage that yields the last element that it took."""

    follows_every_element = False
    """It would lose track if the stage skipped, so the tap reads instead."""
    memory: int | None = 1
    """How many of the elements taken it keeps."""
    cursor: Any = None
    """The stage's cursor, once it has opened."""

    def __init__(self, stage: Any) -> None:
        self.stage = stage
        self.taken: deque[Taken] = deque(maxlen=self.memory)

    def take(self, taken: Taken) -> Any:
        """Returns what the stage gets."""
        self.taken.append(taken)
        return taken.element

    def opening(self) -> Any:
        """The stage is opening an inner dataset."""

    def before(self) -> None:
        """The stage is about to be asked for an element."""

    def trail(self) -> Trail:
        return self.taken[-1].trail

    def yielded(self, element: Any) -> tuple[Any, Trail]:
        return element, self.trail()

    def fetched(self, index: int) -> Trail:
        return self.trail()


class _Unknown(Rule):
    def trail(self) -> Trail:
        return UNKNOWN


class _Omitting(Rule):
    def yielded(self, element: Any) -> tuple[Any, Trail]:
        """A gap stands for a record that is gone."""
        return (element, ()) if type(element) is Gap else super().yielded(element)


class _Source(Rule):
    def trail(self) -> Trail:
        stage, snapshot = self.cursor.stage, self.cursor.snapshot()
        names = list(stage.layout)
        if names[0] != "index":
            return (Record(stage, None, snapshot),)
        return (Record(stage, (snapshot if len(names) == 1 else snapshot[0]) - 1),)

    def fetched(self, index: int) -> Trail:
        return (Record(self.stage, index),)


class _Mapped(Rule):
    """A function over a whole batch may move its rows."""

    def trail(self) -> Trail:
        return _at_row(super().trail(), None)


class _Scanned(_Mapped):
    """The scan's state may bring in any earlier element."""

    def trail(self) -> Trail:
        return super().trail() + UNKNOWN


class _Mixed(Rule):
    def trail(self) -> Trail:
        return _named(super().trail(), self.taken[-1].key)


class _Carried(Rule):
    """For a stage that only moves elements about: each goes through it with its trail."""

    def take(self, taken: Taken) -> Any:
        return taken

    def yielded(self, element: Taken) -> tuple[Any, Trail]:
        return element.element, element.trail


class _Gathering(Rule):
    """For a stage that makes each element of all that it has taken since the last."""

    memory: int | None = None

    def before(self) -> None:
        self.taken.clear()

    def trail(self) -> Trail:
        return _joined(self.taken)

    def fetched(self, index: int) -> Trail:
        trail = self.trail()
        self.taken.clear()
        return trail


class _Batched(_Gathering):
    def rows(self) -> list[Taken]:
        return list(self.taken)

    def trail(self) -> Trail:
        return _in_rows(self.rows(), self.stage)


class _OwnRows(_Batched):
    def before(self) -> None:
        super().before()
        self.first = self.cursor.rows

    def rows(self) -> list[Taken]:
        taken, own = list(self.taken), self.stage.share.of(self.cursor.rows - self.first)
        return taken[len(taken) - len(own) :] if self.stage.input.facts.indexable else taken[own.start : own.stop]


def _within_rows(trail: Trail, rows: range) -> Trail:
    """The records that may lie in these rows, which are then counted from 0."""
    kept = (record for record in trail if rows and (record.row is None or record.row in rows))
    return tuple(r if r.row is None else r._replace(row=r.row - rows.start) for r in kept)


class _CutRows(Rule):
    def trail(self) -> Trail:
        return _within_rows(super().trail(), self.stage.share.of(row_count(self.taken[-1].element)))


class _Unbatched(Rule):
    def trail(self) -> Trail:
        return _at_row(_within_rows(super().trail(), range(self.cursor.row - 1, self.cursor.row)), None)


class _Parts(_Gathering):
    def trail(self) -> Trail:
        records, first = [], 0
        for part in self.taken:
            records += [r if r.row is None else r._replace(row=first + r.row) for r in part.trail]
            first += row_count(part.element)
        return tuple(records)


class _Concatenated(Rule):
    """`pack` in "concat" mode: the rest of the last document, and all that it has taken since."""

    follows_every_element = True
    memory = None

    def before(self) -> None:
        rest = [self.taken[-1]] if self.cursor.offset < self.cursor.size else []
        self.taken = deque(rest)

    def trail(self) -> Trail:
        return _at_row(_joined(each for each in self.taken if as_document(each.element)[1]), None)


class _Fitted(Rule):
    """`pack` in "fit" mode, whose block is the last documents that it has taken."""

    follows_every_element = True
    memory = None

    def trail(self) -> Trail:
        cursor = self.cursor
        while len(self.taken) > len(cursor.documents):
            self.taken.popleft()
        return _at_row(_joined(self.taken[number] for number, _, _ in cursor.rows[cursor.offset - 1]), None)


class _Budgeted(Rule):
    """`batch_by_size`, whose block is the last elements that it has taken."""

    follows_every_element = True
    memory = None

    def trail(self) -> Trail:
        cursor = self.cursor
        while len(self.taken) > len(cursor.block):
            self.taken.popleft()
        places = cursor.batches[cursor.offset - 1]
        if isinstance(self.stage, OwnBudget):
            places = [places[row] for row in self.stage.share.of(len(places))]
        return _in_rows([self.taken[place] for place in places], self.stage)


class _Windowed(Rule):
    follows_every_element = True

    def __init__(self, stage: Window) -> None:
        self.memory = stage.span
        super().__init__(stage)

    def before(self) -> None:
        self.first = self.cursor.first

    def trail(self) -> Trail:
        held = list(self.taken)[self.first - self.cursor.count :]
        return _at_row(_joined(held[:: self.stage.stride]), None)


class _Nested(Rule):
    """An inner dataset's records count where they are those of files. The others stand for the outer element."""

    def take(self, taken: Taken) -> Any:
        if not taken.inner:
            self.outer = _at_row(taken.trail, None)
        return super().take(taken)

    def opening(self) -> Trail:
        return self.outer

    def trail(self) -> Trail:
        inner = super().trail()
        outer: Trail = self.taken[-1].opened_for
        of_files = tuple(record for record in inner if record.stage and record.stage.data.in_files)
        names = {record.source for record in outer}
        named = _named(of_files, names.pop() if len(names) == 1 else None)
        if of_files and len(of_files) == len(inner):
            return named
        return named + outer + (UNKNOWN if any(record.stage is None for record in inner) else ())


class _Grouped(Rule):
    """A state holds waiting elements by value, so those from before the restore are of unknown origin."""

    follows_every_element = True

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.waiting: defaultdict[Any, list[Trail]] = defaultdict(list)

    def take(self, taken: Taken) -> Any:
        if not taken.inner:
            self.waiting[self.stage.key_of(taken.element)].append(taken.trail)
        return super().take(taken)

    def opening(self) -> list[Trail]:
        if self.cursor is None:
            return []
        key, elements = self.cursor.window
        known = self.waiting.pop(key, [])
        return [UNKNOWN] * (len(elements) - len(known)) + known

    def trail(self) -> Trail:
        trails, records = self.taken[-1].opened_for, []
        for record in super().trail():
            if getattr(record.stage, "identity", None) != "window" or record.number is None:
                records.append(record)
            else:
                own = trails[record.number] if trails else UNKNOWN
                records += _at_row(own, record.row)
        return tuple(records)


_RULES: dict[type[Stage], type[Rule]] = {
    **dict.fromkeys([AssertCardinality, ByEpoch, Concatenate, Distribute, Enumerate, Filter, FullShuffle], Rule),
    **dict.fromkeys([IgnoreErrors, IndexSplit, Repeat, Shard, Skip, StreamSplit, Take, TakeWhile, Uncached], Rule),
    BatchBySize: _Budgeted,
    Batching: _Batched,
    BucketBySequenceLength: _Grouped,
    BufferShuffle: _Carried,
    Choose: _Mixed,
    Cut: _CutRows,
    DropGaps: Rule,
    FlatMap: _Nested,
    GroupByWindow: _Grouped,
    Interleave: _Nested,
    Mapping: _Mapped,
    OldPass: _Omitting,
    OwnBatch: _OwnRows,
    Partitioned: _Parts,
    Sample: _Mixed,
    Scan: _Scanned,
    Unbatch: _Unbatched,
    Unique: Rule,
    Window: _Windowed,
    Zip: _Gathering,
}


def rule_for(stage: Stage) -> Rule:
    if isinstance(stage, Pack):
        return (_Concatenated if stage.mode == "concat" else _Fitted)(stage)
    default = _Unknown if stage.inputs else _Source
    return next((_RULES[kind] for kind in type(stage).__mro__ if kind in _RULES), default)(stage)

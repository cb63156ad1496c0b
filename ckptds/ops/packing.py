"""`pack`: documents of any length into rows of one length."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any, ClassVar

import numpy as np

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.elements.nest import leaf_name, leaves_of, map_columns, map_leaves
from ckptds.elements.stacking import Array, as_array, fill_value, is_numeric, join_leaves
from ckptds.kernel.changes import (
    REGROUPS_BY_VALUE,
    RESHAPES,
    Accepted,
    Change,
    Effect,
    Refusal,
    Schedule,
)
from ckptds.kernel.chunk import Chunk, Keep
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, require, saved_or
from ckptds.kernel.facts import Facts
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.randomness import derive
from ckptds.kernel.replay import Holder
from ckptds.kernel.snapshot import Held
from ckptds.kernel.stage import Unary, arg
from ckptds.ops.padding import refuse_mapping, setting_at, values_check

FIT_ROWS = 64
"""In "fit" mode, documents are placed together until they would fill this many rows."""

_ARRAY = frozenset({np.ndarray})

_Piece = tuple[int, int, int]
"""A document's number in its block, and the start and the stop of the part of it that lies in a row."""


def _clock(read: int, offset: int, holds: bool) -> int:
    """One number that grows with each row."""
    return (read << 64) + (offset if holds else 2**64 - 1)


class Pack(Unary):
    op = "pack"
    layout = {"offset": Kind.COUNT, "input": Kind.HELD}
    bears = REGROUPS_BY_VALUE | RESHAPES
    clock: ClassVar[Any] = staticmethod(lambda at: _clock(at.progress["read"], at.progress["offset"], at.holds))
    length: int = arg(checks.positive)
    mode: str = arg(checks.one_of("concat", "fit"))
    drop_remainder: bool = arg(checks.flag)
    pad_value: Any = arg(values_check)
    segments: bool = arg(checks.flag)
    overflow: str = arg(checks.one_of("split", "truncate", "drop"), default="split")

    def validate(self) -> None:
        if self.overflow != "split" and self.mode != "fit":
            raise ValueError(f"overflow={self.overflow!r} needs mode='fit', since 'concat' cuts wherever a row ends")

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        if change.name == "length":
            return Accepted(Effect.SHAPE, remember={"length": change.old})
        return super().accept(change)

    @lazy
    def facts(self) -> Facts:
        return Facts(self, batched=False)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return (_ConcatCursor if self.mode == "concat" else _FitCursor)(self, ctx, state)

    def row(self, pieces: Sequence[Any], sizes: Sequence[int], length: int) -> Any:
        """One row from pieces of documents."""
        padding = length - sum(sizes)

        def join(path: tuple[Any, ...], leaves: Sequence[Array]) -> Array:
            joined = join_leaves(path, leaves)
            if not padding:
                return joined
            value = fill_value(setting_at(self.pad_value, path, "pad_value"), joined.dtype, "pad_value")
            return np.concatenate([joined, np.full(padding, value, joined.dtype)])

        try:
            packed = None if padding else _joined(pieces)
            if packed is None:
                packed = map_columns(join, pieces)
        except ValueError as error:
            raise ValueError(f"pack: {error}") from None
        if not self.segments:
            return packed
        ids, positions = np.zeros(length, np.int32), np.zeros(length, np.int32)
        for number, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=0)), 1):
            ids[start:stop] = number
            positions[start:stop] = np.arange(stop - start)
        return packed, ids, positions


def _joined(pieces: Sequence[Any]) -> Array | None:
    """The usual case, quickly: bare arrays of one numeric dtype."""
    if is_numeric(pieces[0]) and _ARRAY.issuperset(map(type, pieces)):
        try:
            return np.concatenate(pieces, casting="no")
        except TypeError:
            pass
    return None


def _size(document: Any) -> int:
    return len(document if type(document) is np.ndarray else leaves_of(document)[0][1])


def _part(document: Any, start: int, stop: int | None) -> Any:
    return document[start:stop] if type(document) is np.ndarray else map_leaves(lambda leaf: leaf[start:stop], document)


def as_document(element: Any) -> tuple[Any, int]:
    """The element with arrays for leaves, and its length."""
    if type(element) is np.ndarray and element.ndim == 1:
        return element, len(element)
    document = map_leaves(as_array, element)
    lengths = set()
    for path, leaf in leaves_of(document):
        if leaf.ndim != 1:
            refuse_mapping(path, leaf)
            found = f"is a {type(leaf.item()).__name__}" if not leaf.ndim else f"has shape {leaf.shape}"
            raise ValueError(f"pack: {leaf_name(path)} must be a 1-D array of tokens, but {found}")
        lengths.add(len(leaf))
    if len(lengths) != 1:
        shapes = map_leaves(len, document)
        raise ValueError(f"pack: the arrays of one document must have one length, but have {shapes}")
    return document, lengths.pop()


class _ConcatCursor(Holder[Pack]):
    """Between rows it holds the last document read, of which the first `offset` tokens have gone."""

    stride = 64
    document: Any = None
    offset = size = 0

    def start(self, state: Snapshot) -> None:
        offset, saved = saved_or(state, 0, None)
        self.lengths = Schedule(self.stage, "length", self.ctx.epoch)

        def replay() -> int:
            self.document, self.size = as_document(self.reread(saved.count - 1))
            return self.size

        if self.resume(saved, replay, reach=self.stride):
            require(0 < offset <= self.size, self.stage)
            self.offset = offset
        else:
            self.size = 0

    def _length(self) -> tuple[float, int]:
        if len(stretches := self.lengths.stretches) == 1:
            return stretches[0]
        return self.lengths.at(_clock(self.count, self.offset, self.size > 0))

    def _pieces(self, tokens: int) -> tuple[list[Any], int]:
        """The next `tokens` tokens as pieces of documents, and how many tokens the input fell short by."""
        document, start, size = self.document, self.offset, self.size
        pieces = [document] if start < size else []
        tokens -= size - start
        array = np.ndarray
        while tokens > 0 and not self.ended:
            # What `pull` does, for all the documents up to the next mark at once.
            mark = self.mark if self.mark and self.count - self.mark[0] < self.stride else self.leave_mark()
            count, next_mark = self.count, mark[0] + int(self.stride)
            for document in islice(self.input.elements, next_mark - count):
                count += 1
                if type(document) is array and document.ndim == 1:
                    size = len(document)
                else:
                    document, size = as_document(document)
                if size:
                    pieces.append(document)
                    if (tokens := tokens - size) <= 0:
                        break
            else:
                self.ended = count < next_mark
            self.count = count
        if tokens < 0:
            pieces[-1] = _part(document, 0, tokens)
        if 0 < start < self.size:
            pieces[0] = _part(pieces[0], start, None)
        if tokens > 0:
            self.document, self.offset, self.size = None, 0, 0
            return pieces, tokens
        self.document, self.offset, self.size = document, size + tokens, size
        return pieces, 0

    def _rows(self, pieces: list[Any], length: int) -> Iterator[Any]:
        stage = self.stage
        row, sizes, room = [], [], length
        for piece in pieces:
            start, size = 0, _size(piece)
            while taken := min(size - start, room):
                row.append(piece if taken == size else _part(piece, start, start + taken))
                sizes.append(taken)
                start += taken
                if not (room := room - taken):
                    yield stage.row(row, sizes, length)
                    row, sizes, room = [], [], length
        if row and not stage.drop_remainder:
            yield stage.row(row, sizes, length)

    def run(self) -> Run:
        stage = self.stage
        while True:
            length = self._length()[1]
            pieces, short = self._pieces(length)
            if not pieces or (short and stage.drop_remainder):
                return
            yield stage.row(pieces, list(map(_size, pieces)), length)

    def read(self, count: int, keep: Keep = None) -> Chunk:
        """One copy for a whole batch, in place of one for each row and another to stack them."""
        until, length = self._length()
        if keep is not None or until != math.inf:
            return super().read(count, keep)
        pieces, short = self._pieces(count * length)
        if short or self.stage.segments or (joined := _joined(pieces)) is None:
            return Chunk.of(list(self._rows(pieces, length)))
        rows = joined.reshape(count, length)
        return Chunk(count, lambda: (row.copy() for row in rows), lambda: rows)

    def snapshot(self) -> Snapshot:
        return (self.offset, self.held((self.mark,), self.size)) if self.size else (0, self.held(()))


class _FitCursor(Holder[Pack]):
    """Reads a block of documents, places them all, and emits the rows. Its `offset` counts the block's rows."""

    stride = math.inf

    def start(self, state: Snapshot) -> None:
        offset, saved = saved_or(state, 0, None)
        self.lengths = Schedule(self.stage, "length", self.ctx.epoch)
        self.rows: list[list[_Piece]] = []
        self.offset = 0
        longest = max(length for _, length in self.lengths.stretches)
        if self.resume(saved, lambda: self._replay(offset, saved), reach=FIT_ROWS * longest):
            require(0 < offset < len(self.rows), self.stage)
            self.offset = offset
        else:
            self.rows, self.offset = [], 0

    def _replay(self, offset: int, saved: Held) -> Any:
        self._next_block()
        if self.count != saved.count:
            raise self.astray()
        while self.offset < min(offset, len(self.rows)):
            self._follow_length()
            self.offset += 1
        return self.summary

    def _next_block(self) -> None:
        length = self.length = self.lengths.at(_clock(self.count, 0, False))[1]
        self.leave_mark()
        self.documents: list[Any] = []
        sizes, room = [], FIT_ROWS * length
        while room > 0 and (element := self.pull()) is not END:
            document, size = as_document(element)
            if size > length and self.stage.overflow != "split":
                size = length if self.stage.overflow == "truncate" else 0
            self.documents.append(document)
            sizes.append(size)
            room -= size or 1
        self.summary = derive(*sizes)
        self.rows, self.offset = _place([(number, 0, size) for number, size in enumerate(sizes)], length), 0
        if self.ended and self.stage.drop_remainder and self.rows:
            emptiest = min(reversed(self.rows), key=_filled)
            self.rows = [row for row in self.rows if row is not emptiest or _filled(row) == length]

    def _follow_length(self) -> None:
        """If the length changes at this row, place the rest of the block again."""
        length = self.lengths.at(_clock(self.count, self.offset, True))[1]
        if length != self.length:
            rest: list[_Piece] = []
            for number, start, stop in sorted(piece for row in self.rows[self.offset :] for piece in row):
                goes_on = bool(rest) and (rest[-1][0], rest[-1][2]) == (number, start)
                rest.append((number, rest.pop()[1] if goes_on else start, stop))
            self.rows[self.offset :], self.length = _place(rest, length), length

    def run(self) -> Run:
        while self.offset < len(self.rows) or not self.ended:
            if self.offset == len(self.rows):
                self._next_block()
                continue
            self._follow_length()
            self.offset += 1
            row = self.rows[self.offset - 1]
            pieces = [_part(self.documents[number], start, stop) for number, start, stop in row]
            yield self.stage.row(pieces, [stop - start for _, start, stop in row], self.length)

    def snapshot(self) -> Snapshot:
        holds = self.offset < len(self.rows)
        return (self.offset, self.held((self.mark,), self.summary)) if holds else (0, self.held(()))


def _filled(row: list[_Piece]) -> int:
    return sum(stop - start for _, start, stop in row)


def _place(wholes: list[_Piece], length: int) -> list[list[_Piece]]:
    """Best fit, longest first. What is longer than a row is cut into whole rows and a rest."""
    pieces = [
        (number, at, min(at + length, stop)) for number, start, stop in wholes for at in range(start, stop, length)
    ]
    rows: list[list[_Piece]] = []
    rooms: list[tuple[int, int]] = []
    for piece in sorted(pieces, key=lambda piece: piece[1] - piece[2]):
        size = piece[2] - piece[1]
        best = bisect_left(rooms, (size, 0))
        room, row = rooms.pop(best) if best < len(rooms) else (length, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(piece)
        if room > size:
            insort(rooms, (room - size, row))
    return sorted(map(sorted, rows))

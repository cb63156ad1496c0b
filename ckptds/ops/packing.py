"""`pack`: documents of any length into rows of one length."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ckptds.core import checks
from ckptds.core.context import Context
from ckptds.core.cursor import END, Cursor, Run, require, saved_or
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.nest import leaf_name, leaves_of, map_columns, map_leaves
from ckptds.core.randomness import derive
from ckptds.core.replay import Holder
from ckptds.core.snapshot import Held
from ckptds.core.stacking import Array, as_array, fill_value, is_numeric, join_leaves
from ckptds.core.stage import Unary, arg
from ckptds.ops.padding import refuse_mapping, setting_at, values_check

FIT_ROWS = 64
"""In "fit" mode, documents are placed together until they would fill this many rows."""

_ARRAY = frozenset({np.ndarray})

_Piece = tuple[Any, int, int]
"""A document, and the start and the stop of the part of it that lies in a row."""


class Pack(Unary):
    op = "pack"
    layout = {"offset": Kind.COUNT, "input": Kind.HELD}
    length: int = arg(checks.positive)
    mode: str = arg(checks.one_of("concat", "fit"))
    drop_remainder: bool = arg(checks.flag)
    pad_value: Any = arg(values_check)
    segments: bool = arg(checks.flag)

    @property
    def batched(self) -> bool:
        return False

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return (_ConcatCursor if self.mode == "concat" else _FitCursor)(self, ctx, state)

    def row(self, pieces: Sequence[Any], sizes: Sequence[int]) -> Any:
        """One row from pieces of documents."""
        padding = self.length - sum(sizes)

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
        ids, positions = np.zeros(self.length, np.int32), np.zeros(self.length, np.int32)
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


def _document(element: Any) -> tuple[Any, int]:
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

        def replay() -> int:
            self.document, self.size = _document(self.reread(saved.count - 1))
            return self.size

        if self.resume(saved, replay, reach=self.stride):
            require(0 < offset <= self.size, self.stage)
            self.offset = offset
        else:
            self.size = 0

    def _pieces(self, tokens: int) -> tuple[list[Any], int]:
        """The next `tokens` tokens as pieces of documents, and how many tokens the input fell short by."""
        document, start, size = self.document, self.offset, self.size
        pieces = [document] if start < size else []
        tokens -= size - start
        array = np.ndarray
        while tokens > 0 and not self.ended:
            for document, self.count in self.stretch():  # noqa: B020
                if type(document) is array and document.ndim == 1:
                    size = len(document)
                else:
                    document, size = _document(document)
                if size:
                    pieces.append(document)
                    if (tokens := tokens - size) <= 0:
                        break
            else:
                self.end_stretch()
        if tokens < 0:
            pieces[-1] = _part(document, 0, tokens)
        if 0 < start < self.size:
            pieces[0] = _part(pieces[0], start, None)
        self.document, self.offset, self.size = (None, 0, 0) if tokens > 0 else (document, size + tokens, size)
        return pieces, max(tokens, 0)

    def _rows(self, pieces: list[Any]) -> Iterator[Any]:
        stage = self.stage
        row, sizes, room = [], [], stage.length
        for piece in pieces:
            start, size = 0, _size(piece)
            while taken := min(size - start, room):
                row.append(piece if taken == size else _part(piece, start, start + taken))
                sizes.append(taken)
                start += taken
                if not (room := room - taken):
                    yield stage.row(row, sizes)
                    row, sizes, room = [], [], stage.length
        if row and not stage.drop_remainder:
            yield stage.row(row, sizes)

    def run(self) -> Run:
        stage = self.stage
        while True:
            pieces, short = self._pieces(stage.length)
            if not pieces or (short and stage.drop_remainder):
                return
            yield stage.row(pieces, list(map(_size, pieces)))

    def take(self, count: int) -> Sequence[Any] | Array:
        """One copy for the whole batch, in place of one for each row and another to stack them."""
        length = self.stage.length
        pieces, short = self._pieces(count * length)
        if not (short or self.stage.segments) and (joined := _joined(pieces)) is not None:
            return joined.reshape(count, length)
        return list(self._rows(pieces))

    def snapshot(self) -> Snapshot:
        return (self.offset, self.held((self.mark,), self.size)) if self.size else (0, self.held(()))


class _FitCursor(Holder[Pack]):
    """Reads a block of documents, places them all, and emits the rows. Its `offset` counts the block's rows."""

    stride = math.inf

    def start(self, state: Snapshot) -> None:
        offset, saved = saved_or(state, 0, None)
        self.rows: list[list[_Piece]] = []
        self.offset = 0
        if self.resume(saved, lambda: self._replay(saved), reach=FIT_ROWS * self.stage.length):
            require(0 < offset < len(self.rows), self.stage)
            self.offset = offset
        else:
            self.rows = []

    def _replay(self, saved: Held) -> Any:
        self._next_block()
        if self.count != saved.count:
            raise self.astray()
        return self.witness

    def _next_block(self) -> None:
        length = self.stage.length
        self.leave_mark()
        documents, room = [], FIT_ROWS * length
        while room > 0 and (element := self.read()) is not END:
            documents.append(_document(element))
            room -= documents[-1][1] or 1
        self.witness = derive(*(size for _, size in documents))
        self.rows, self.offset = _place(documents, length), 0
        if self.ended and self.stage.drop_remainder and self.rows:
            emptiest = min(reversed(self.rows), key=_filled)
            self.rows = [row for row in self.rows if row is not emptiest or _filled(row) == length]

    def run(self) -> Run:
        while self.offset < len(self.rows) or not self.ended:
            if self.offset == len(self.rows):
                self._next_block()
                continue
            self.offset += 1
            row = self.rows[self.offset - 1]
            yield self.stage.row([_part(*piece) for piece in row], [stop - start for _, start, stop in row])

    def snapshot(self) -> Snapshot:
        holds = self.offset < len(self.rows)
        return (self.offset, self.held((self.mark,), self.witness)) if holds else (0, self.held(()))


def _filled(row: list[_Piece]) -> int:
    return sum(stop - start for _, start, stop in row)


def _place(documents: list[tuple[Any, int]], length: int) -> list[list[_Piece]]:
    """Best fit, longest first. A document longer than a row is cut into whole rows and a rest."""
    pieces = [
        (number, start, min(start + length, size))
        for number, (_, size) in enumerate(documents)
        for start in range(0, size, length)
    ]
    rows: list[list[tuple[int, int, int]]] = []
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
    return [[(documents[number][0], start, stop) for number, start, stop in row] for row in sorted(map(sorted, rows))]

"""What the operators yield, in plain loops that share no code with them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice, zip_longest
from typing import Any

import numpy as np

from ckptds.ops.packing import FIT_ROWS

_NONE: Any = object()


def chunks(xs: Iterator[Any], size: int, drop: bool = False) -> Iterator[list[Any]]:
    while (chunk := list(islice(xs, size))) and not (drop and len(chunk) < size):
        yield chunk


def stacked(chunk: list[Any]) -> Any:
    if isinstance(chunk[0], tuple):
        return tuple(stacked(list(column)) for column in zip(*chunk, strict=True))
    if isinstance(chunk[0], dict):
        return {key: stacked([x[key] for x in chunk]) for key in chunk[0]}
    return np.array(chunk, np.int64)


def rows(batch: Any) -> list[Any]:
    if isinstance(batch, tuple):
        return list(zip(*map(rows, batch), strict=True))
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in rows(tuple(batch.values()))]
    return list(batch)


def padded(chunk: list[Any], value: int, width: int | None = None) -> Any:
    width = max(map(len, chunk)) if width is None else width
    return np.array([[*x, *[value] * (width - len(x))] for x in chunk], np.int64).reshape(len(chunk), width)


def windows(xs: Iterator[Any], size: int, shift: int, stride: int, drop: bool) -> Iterator[list[Any]]:
    read: list[Any] = []
    for start in count(0, shift):
        read += islice(xs, max(start + size * stride - len(read), 0))
        window = read[start::stride][:size]
        if len(window) < (size if drop else 1):
            return
        yield window


def groups(xs: Iterator[Any], key_of: Callable[[Any], int], size_of: Callable[[int], int]) -> Iterator[tuple[int, Any]]:
    waiting: dict[int, list[Any]] = {}
    for x in xs:
        key = key_of(x)
        waiting.setdefault(key, []).append(x)
        if len(waiting[key]) == size_of(key):
            yield key, waiting.pop(key)
    yield from sorted(waiting.items())


def interleaved(datasets: Iterator[Iterable[Any]], cycle: int, block: int) -> Iterator[Any]:
    slots: list[Iterator[Any] | None] = [None] * cycle
    more = True
    while more or any(slots):
        for turn, slot in enumerate(slots):
            if slot is None and more:
                more = (dataset := next(datasets, _NONE)) is not _NONE
                slot = iter(dataset) if more else None
            taken = list(islice(slot or (), block))
            slots[turn] = slot if len(taken) == block else None
            yield from taken


def chosen(inputs: list[Iterator[Any]], choices: Iterable[int], stop: bool) -> Iterator[Any]:
    for choice in choices:
        if (x := next(inputs[choice], _NONE)) is not _NONE:
            yield x
        elif stop:
            return


def side_by_side(parts: Sequence[Iterable[Any]]) -> Iterator[Any]:
    for batches in zip_longest(*parts):
        yield np.concatenate([batch for batch in batches if batch is not None])


def running_totals(numbers: Iterable[int]) -> Iterator[int]:
    total = 0
    for number in numbers:
        total = (3 * total + number) % 1009
        yield total


def firsts(xs: Iterator[Any]) -> Iterator[Any]:
    seen = []
    for x in xs:
        if x not in seen:
            seen.append(x)
            yield x


# A packed row is a list of (document's number, token).


def concatenated_rows(documents: Iterator[Any], length: int, drop: bool) -> Iterator[list[tuple[int, int]]]:
    return chunks(((number, token) for number, tokens in enumerate(documents) for token in tokens), length, drop)


def fitted_rows(documents: Iterator[Any], length: int, drop: bool) -> Iterator[list[tuple[int, int]]]:
    ended = False
    while not ended:
        pieces: list[Any] = []
        tokens, ended = 0, True
        for document in documents:
            pieces += [document[start : start + length] for start in range(0, len(document), length)]
            tokens += max(len(document), 1)
            if tokens >= FIT_ROWS * length:
                ended = False
                break
        placed: list[list[tuple[int, int]]] = []
        for number, piece in sorted(enumerate(pieces), key=lambda each: -len(each[1])):
            row = max((row for row in placed if len(row) + len(piece) <= length), key=len, default=None)
            if row is None:
                placed.append(row := [])
            row += [(number, token) for token in piece]
        placed = sorted((sorted(row, key=lambda each: each[0]) for row in placed), key=lambda row: row[0][0])
        if ended and drop and placed and (least := min(map(len, placed))) < length:
            del placed[max(index for index, row in enumerate(placed) if len(row) == least)]
        yield from placed


def packed(row: list[tuple[int, int]], length: int, pad: int, segments: bool) -> Any:
    numbers, padding = [number for number, _ in row], length - len(row)
    tokens = np.array([token for _, token in row] + [pad] * padding, np.int64)
    ids = [len(set(numbers[: index + 1])) for index in range(len(row))]
    positions = [index - numbers.index(number) for index, number in enumerate(numbers)]
    return (tokens, *(np.array(each + [0] * padding, np.int32) for each in (ids, positions))) if segments else tokens

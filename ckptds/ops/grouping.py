"""`group_by_window` and `bucket_by_sequence_length`. An element may wait without bound, so states hold it by value."""

import contextlib
import itertools
import reprlib
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.kernel.changes import (
    REGROUPS_BY_VALUE,
)
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Nothing, Run, UnaryCursor, require, saved_or
from ckptds.kernel.description import Scope
from ckptds.kernel.facts import Facts
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.snapshot import Frozen, Log
from ckptds.kernel.stage import Role, Stage, Unary, arg, spread, stage_of
from ckptds.ops.batching import Batch, PaddedBatch
from ckptds.ops.padding import shapes_check, values_check
from ckptds.ops.sequences import own_elements
from ckptds.restoring.reopening import keyed_apart, open_inner


class _Grouping(Unary):
    layout = {
        "windows": Kind.COUNT,
        "passed": Kind.COUNT,
        "held": Kind.VALUE,
        "dataset": Kind.INNERS,
        "input": Kind.INPUT,
    }
    bears = REGROUPS_BY_VALUE

    def key_of(self, element: Any) -> Any:
        raise NotImplementedError

    def size_of(self, key: Any) -> int:
        raise NotImplementedError

    def reduced(self, key: Any, window: Stage, ctx: Context) -> Stage:
        raise NotImplementedError

    @lazy
    def facts(self) -> Facts:
        return Facts(self, batched=True)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _GroupCursor(self, ctx, state)


class GroupByWindow(_Grouping):
    op = "group_by_window"
    key_func: Callable[..., Any] = arg(checks.function, Role.FUNCTION)
    reduce_func: Callable[..., Any] = arg(checks.function, Role.FUNCTION)
    window_size: int | None = arg(checks.optional(checks.positive))
    window_size_func: Callable[..., Any] | None = arg(checks.optional(checks.function), Role.FUNCTION)

    def validate(self) -> None:
        if (self.window_size is None) == (self.window_size_func is None):
            raise ValueError("give exactly one of window_size and window_size_func")

    def key_of(self, element: Any) -> Any:
        key = spread(self.key_func, element)
        key = key[()] if isinstance(key, np.ndarray) and not key.ndim else key
        if not isinstance(key, Hashable) or key != key:
            raise TypeError(
                f"group_by_window: key_func must return a hashable key, not NaN, but got {reprlib.repr(key)}"
            )
        return key

    def size_of(self, key: Any) -> int:
        size = self.window_size_func(key) if self.window_size_func else self.window_size
        return int(checks.positive("group_by_window: the window size", size))

    def reduced(self, key: Any, window: Stage, ctx: Context) -> Stage:
        return stage_of("group_by_window: the result of reduce_func", self.reduce_func(key, ctx.as_dataset(window)))

    @lazy
    def facts(self) -> Facts:
        return Facts(self, batched=True, varies=True)


def _sizes(name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, list | tuple | range | np.ndarray):
        raise TypeError(f"{name} must be a list of integers, but got {reprlib.repr(values)}")
    return tuple(checks.positive(f"each of {name}", value) for value in values)


class BucketBySequenceLength(_Grouping):
    op = "bucket_by_sequence_length"
    element_length_func: Callable[..., Any] = arg(checks.function, Role.FUNCTION)
    bucket_boundaries: tuple[int, ...] = arg(_sizes)
    bucket_batch_sizes: tuple[int, ...] = arg(_sizes)
    padded_shapes: Any = arg(shapes_check)
    padding_values: Any = arg(values_check)
    pad_to_bucket_boundary: bool = arg(checks.flag)
    no_padding: bool = arg(checks.flag)
    drop_remainder: bool = arg(checks.flag)

    def validate(self) -> None:
        boundaries, sizes = self.bucket_boundaries, self.bucket_batch_sizes
        if any(low >= high for low, high in pairwise(boundaries)):
            raise ValueError(f"bucket_boundaries must increase, but got {list(boundaries)}")
        if len(sizes) != len(boundaries) + 1:
            raise ValueError(
                f"bucket_batch_sizes must have {len(boundaries) + 1} items, one a bucket, but has {len(sizes)}"
            )

    def key_of(self, element: Any) -> Any:
        length = checks.natural(f"{self.op}: an element's length", spread(self.element_length_func, element))
        bucket = bisect_right(self.bucket_boundaries, length)
        if self.pad_to_bucket_boundary and bucket == len(self.bucket_boundaries):
            raise ValueError(
                f"{self.op}: with pad_to_bucket_boundary, a length must be below the last boundary, but got {length}"
            )
        return bucket

    def size_of(self, key: Any) -> int:
        require(type(key) is int and 0 <= key < len(self.bucket_batch_sizes) - self.pad_to_bucket_boundary, self)
        return int(self.bucket_batch_sizes[key])

    def reduced(self, key: Any, window: Stage, ctx: Context) -> Stage:
        size = self.size_of(key)
        if self.no_padding:
            return Batch(window, size, self.drop_remainder)
        padded = PaddedBatch(window, size, self.drop_remainder, self.padded_shapes, self.padding_values)
        return padded.replace(open_size=self.bucket_boundaries[key] - 1) if self.pad_to_bucket_boundary else padded


class _Group:
    """One key's waiting elements. In a log, `number` stands for the group."""

    __slots__ = ("elements", "key", "number", "size")

    def __init__(self, number: int, key: Any, size: int) -> None:
        self.number, self.key, self.size = number, key, size
        self.elements: list[Any] = []

    def arrivals(self) -> list[tuple[int, Any, Any]]:
        return [(self.number, self.key, element) for element in self.elements]


def _held(events: list[Any]) -> Any:
    """The waiting groups and the open window, after a log of events.

    `(number, key, element)` is an arrival, a bare number makes that group the window, and None closes the window.
    """
    groups: dict[int, tuple[Any, list[Any]]] = {}
    window = None
    for event in events:
        if type(event) is tuple:
            number, key, element = event
            groups.setdefault(number, (key, []))[1].append(element)
        else:
            window = None if event is None else groups.pop(event)
    return list(groups.values()), window


def _is_group(value: Any) -> bool:
    if type(value) is not tuple or len(value) != 2 or type(value[1]) is not list or not value[1]:
        return False
    with contextlib.suppress(TypeError):
        return value[0] in {value[0]}
    return False


class _GroupCursor(UnaryCursor[_Grouping]):
    inner: Cursor[Any] = Nothing()
    scope: Scope | None = None
    window: tuple[Any, list[Any]] | None = None
    length = 0

    def start(self, state: Snapshot) -> None:
        self.windows, passed, held, inners, inner = saved_or(state, 0, 0, None, (), None)
        value: Any = held.get() if held else ([], None)
        require(type(value) is tuple and len(value) == 2 and type(value[0]) is list, self.stage)
        groups, window = value
        require(all(map(_is_group, groups)) and len(inners) == (window is not None), self.stage)
        self.passed = self.waiting = 0
        self.numbers = itertools.count()
        self.groups: dict[Any, _Group] = {}
        self.log = Log()
        self.leftovers: Iterator[Any] | None = None
        for key, elements in groups:
            for element in elements:
                self._add(key, element)
        self.input = self.ctx.open(self.stage.input, inner)
        if window is not None:
            require(_is_group(window) and inners[0] is not None and self.windows > 0, self.stage)
            number = next(self.numbers)
            self.log += [*((number, window[0], element) for element in window[1]), number]
            self._open(window, inners[0][1:])
            self.passed = passed

    def _add(self, key: Any, element: Any) -> _Group:
        group = self.groups.get(key)
        if group is None:
            group = self.groups[key] = _Group(next(self.numbers), key, self.stage.size_of(key))
        group.elements.append(element)
        self.log.append((group.number, key, element))
        self.waiting += 1
        return group

    def _next_group(self) -> _Group | None:
        """The next group to fill up or, once the input has ended, the one with the least key, as in tf.data."""
        for element in self.input.elements:
            group = self._add(self.stage.key_of(element), element)
            if len(group.elements) >= group.size:
                return group
        if self.leftovers is None:
            keys = sorted(self.groups, key=repr)
            with contextlib.suppress(TypeError):
                keys = sorted(keys)
            self.leftovers = iter(keys)
        return self.groups.get(next(self.leftovers, END))

    def _open(self, window: tuple[Any, list[Any]], saved: tuple[Scope, Snapshot] | None) -> None:
        inner = self.stage.reduced(window[0], own_elements(window[1]), self.ctx)
        self.window, self.length = window, inner.facts.cardinality
        ctx = keyed_apart(self.ctx, self.stage, self.windows - 1)
        self.scope, self.inner = open_inner(self.stage, self.windows - 1, Scope(inner), ctx, saved)

    def _has_window(self) -> bool:
        if self.window is None and (group := self._next_group()):
            if len(self.log) > 2 * self.waiting:  # Most of it is about windows that have gone.
                self.log = Log(event for each in self.groups.values() for event in each.arrivals())
            del self.groups[group.key]
            self.log.append(group.number)
            self.waiting -= len(group.elements)
            self.windows += 1
            self._open((group.key, group.elements), None)
        return self.window is not None

    def _count(self, passed: int, wanted: int) -> None:
        """A window that is known to be used up is closed at once, so that states need not hold it."""
        self.passed += passed
        if passed < wanted or self.passed == self.length:
            self.inner.close()
            self.window, self.passed = None, 0
            self.log.append(None)

    def run(self) -> Run:
        while self._has_window():
            element = next(self.inner.elements, END)
            self._count(element is not END, 1)
            if element is not END:
                yield element

    def skip(self, count: int) -> int:
        left = count
        while left and self._has_window():
            passed = self.inner.advance(left)
            self._count(passed, left)
            left -= passed
        return count - left

    def snapshot(self) -> Snapshot:
        held = Frozen.logged(self.stage.op, self.log, _held)
        inners = () if self.window is None else ((self.windows - 1, self.scope, self.inner.snapshot()),)
        return self.windows, self.passed, held, inners, self.input.snapshot()

    def release(self) -> None:
        self.inner.close()
        super().release()

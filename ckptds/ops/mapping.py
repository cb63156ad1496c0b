"""`map` and `random_map`."""

import os
import reprlib
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.common.messages import show
from ckptds.elements.nest import copied
from ckptds.errors import SetupError
from ckptds.identity.fingerprint import function_name
from ckptds.kernel.changes import IN_STEP
from ckptds.kernel.chunk import Chunk, Keep, kept_within
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, UnaryCursor
from ckptds.kernel.facts import Facts, Lineage, one_to_one
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.randomness import derive, generator_for, seed_for
from ckptds.kernel.stage import Indices, Role, Stage, Unary, arg, spread
from ckptds.ops.counting import Enumerate
from ckptds.ops.seeding import USE_PROCESSES, call_seeded, check_reading_ahead
from ckptds.ops.watching import NO_WATCH, Watch
from ckptds.parallel.calls import Call, Once
from ckptds.parallel.mapping import map_ahead, map_rows
from ckptds.parallel.workers import any_executor, workers_of

_BLAME = "ckptds: raised by"
_INDEX_BITS = 128


def blame(error: Exception, op: str, function: Callable[..., Any], element: Any) -> None:
    """Say on which element a user's function failed, since the iterator's position may count batches of them."""
    if not any(note.startswith(_BLAME) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{_BLAME} {op}({function_name(function)}) on the element {show(element)}")


class Mapping(Unary):
    """One element out for each element in: `call` of each item of `source`, on any number of workers."""

    bears = IN_STEP
    map_func: Callable[..., Any] = arg(checks.function, Role.FUNCTION)
    num_parallel_calls: int | None = arg(checks.optional(checks.tunable), Role.RUNNING)
    executor: Any = arg(any_executor, Role.RUNNING)
    init: Callable[[], Any] | None = arg(checks.optional(checks.function), Role.FUNCTION, default=None)

    @lazy
    def call(self) -> Call:
        """It is made once, so that workers are sent it once."""
        raise NotImplementedError

    @lazy
    def source(self) -> Stage:
        return self.input

    @lazy
    def facts(self) -> Facts:
        return one_to_one(self)

    def watch(self, ctx: Context) -> Watch:
        return Watch.of(self.op, self.map_func, ctx)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        if workers := workers_of(self):
            check_reading_ahead(self.input)
            return map_ahead(self.source, self.watch(ctx).around(self.call), workers, ctx, state)
        return (_BatchedMapCursor if self.call.batch_size else _MapCursor)(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        items, call, workers = ctx.fetch(self.source, indices), self.watch(ctx).around(self.call), workers_of(self)
        if workers:
            return Chunk(items.size, lambda: map_rows(iter(items), call, workers, ctx))
        return Chunk(items.size, partial(call.each, items))


class _Spreading(Mapping):
    batch_size: int | None = arg(checks.optional(checks.positive), Role.RUNNING, default=None)


class Map(_Spreading):
    op = "map"
    optional = True

    @lazy
    def call(self) -> Call:
        return _MapCall(self)


class Numbered(Enumerate):
    """Each element with a number that holds its index, and in its high bits the key of the stage that draws."""

    op = "random_map"
    tag = ""
    seed: int = arg()
    lineage: Lineage = arg()

    def first(self, ctx: Context) -> int:
        return derive("random_map", self.seed, ctx.epoch_key, *self.lineage, ctx.inner_path) << _INDEX_BITS


class _Drawing(Mapping):
    """Its randomness is keyed by the seed, the epoch and the element's place."""

    layout = Enumerate.layout
    seed: int = arg(checks.seed)

    @lazy
    def source(self) -> Stage:
        return Numbered(self.input, 0, self.seed, self.input.facts.lineage)

    @lazy
    def facts(self) -> Facts:
        upstream = self.input.facts.lineage
        return one_to_one(self, varies=True, lineage=upstream._replace(random_maps=upstream.random_maps + 1))


class RandomMap(_Drawing):
    op = "random_map"

    @lazy
    def call(self) -> Call:
        return _RandomCall(self)


class SeededMap(_Drawing, _Spreading):
    op = "map"
    tag = "seeded_map"

    def validate(self) -> None:
        futures = sys.modules.get("concurrent.futures.thread")
        own_threads = self.executor == "thread" and self.num_parallel_calls is not None
        if own_threads or (futures and isinstance(self.executor, futures.ThreadPoolExecutor)):
            raise ValueError(USE_PROCESSES)

    @lazy
    def call(self) -> Call:
        return _SeededCall(self)

    def watch(self, ctx: Context) -> Watch:
        return NO_WATCH


class UserCall(Call):
    def __init__(self, stage: Mapping) -> None:
        self.op = stage.op
        self.function = stage.map_func
        self.init = stage.init and Once(stage.init)


class _MapCall(UserCall):
    def __init__(self, stage: _Spreading) -> None:
        super().__init__(stage)
        self.batch_size = stage.batch_size

    def __call__(self, element: Any) -> Any:
        if self.init:
            self.init()
        try:
            return self.many([element])[0] if self.batch_size else spread(self.function, element)
        except Exception as error:
            blame(error, "map", self.function, element)
            raise

    def many(self, items: list[Any]) -> list[Any]:
        if self.init:
            self.init()
        # A call that fails is made again on single elements, which it must not have changed.
        results = self.function(copied(items, objects=is_dataclass(items[0])))
        if hasattr(results, "keys") or isinstance(results, str | bytes | tuple) or not hasattr(results, "__len__"):
            raise SetupError(
                f"map: with batch_size, the function must return a list with one result for each element, but got "
                f"{reprlib.repr(results)}. From a tokenizer's output, return one field, such as ['input_ids']. "
                "For several columns, return list(zip(*columns))."
            )
        if len(results) != len(items):
            raise ValueError(f"map: the function was given {len(items)} elements, but returned {len(results)} results")
        return list(results)


class _SeededCall(Call):
    """It has no batch size: a function that takes lists gets one element at a time, each with its own seed."""

    def __init__(self, stage: SeededMap) -> None:
        self.call = _MapCall(stage)
        self.trainer = None if isinstance(stage.executor, str) else os.getpid()

    def __call__(self, numbered: tuple[int, Any]) -> Any:
        number, element = numbered
        if self.call.init:
            self.call.init()
        return call_seeded(seed_for(*divmod(number, 1 << _INDEX_BITS)), self.call, element, self.trainer)


class _RandomCall(UserCall):
    def __call__(self, numbered: tuple[int, Any]) -> Any:
        number, element = numbered
        if self.init:
            self.init()
        try:
            return self.function(element, generator_for(*divmod(number, 1 << _INDEX_BITS)))
        except Exception as error:
            blame(error, "random_map", self.function, element)
            raise


class _MapCursor(UnaryCursor[Mapping]):
    def start(self, state: Snapshot) -> None:
        self.input = self.ctx.open(self.stage.source, state)
        self.snapshot = self.input.snapshot  # type: ignore[method-assign]

    def run(self) -> Run:
        for call, items in self.stage.watch(self.ctx).phases(self.stage.call, self.input.elements):
            if type(call) is not _MapCall or call.init:
                for item in items:
                    yield call(item)
                continue
            function = call.function  # The common case, without two extra calls an element.
            for element in items:
                try:
                    yield function(*element) if type(element) is tuple else function(element)
                except Exception as error:
                    blame(error, "map", function, element)
                    raise

    def skip(self, count: int) -> int:
        return self.input.advance(count)

    def read(self, count: int, keep: Keep = None) -> Chunk:
        if keep is None:
            return super().read(count)
        items = self.input.read(count, keep)
        return Chunk.of(list(self.stage.watch(self.ctx).around(self.stage.call).each(items)), items.span)


class _BatchedMapCursor(UnaryCursor[Mapping]):
    """Reads up to a batch ahead. Its snapshot is the one that its input had after the last element handed on."""

    def start(self, state: Snapshot) -> None:
        self.input = self.ctx.open(self.stage.source, state)
        self.state = self.input.snapshot()
        self.ahead: deque[tuple[Any, Snapshot]] = deque()
        """Items that have been read, each with the snapshot after it. The last may be END."""
        self.results: deque[Any] = deque()
        """For the first of those items."""
        self.error: Exception | None = None
        """What the input raised after them."""

    def _compute(self) -> None:
        call, ahead = self.stage.watch(self.ctx).around(self.stage.call), self.ahead
        if not ahead:
            self._read_ahead(call.batch_size or 1)
        if items := [item for item, _ in ahead if item is not END]:
            try:
                self.results.extend(call.each(items))
            except Exception:
                if not self.results:  # Otherwise it comes again, when its element is the first.
                    raise

    def _read_ahead(self, size: int) -> None:
        if self.error is not None:
            raise self.error
        ahead, snapshot = self.ahead, self.input.snapshot
        try:
            for item in self.input.elements:
                ahead.append((item, snapshot()))
                if len(ahead) == size:
                    return
            ahead.append((END, snapshot()))
        except Exception as error:
            if not ahead:
                raise
            self.error = error

    def run(self) -> Run:
        while True:
            if not self.results:
                self._compute()
            item, self.state = self.ahead.popleft()
            if item is END:
                return
            yield self.results.popleft()

    def snapshot(self) -> Snapshot:
        return self.state

    def skip(self, count: int) -> int:
        return self.read(count, ()).span

    def read(self, count: int, keep: Keep = None) -> Chunk:
        """With `keep`, as in a replay, the function is called on the elements kept and on no others."""
        if keep is None:
            return super().read(count)
        results, items, passed, wanted = [], [], 0, set(kept_within(keep, 0, min(count, len(self.ahead))))
        while passed < count and self.ahead and self.ahead[0][0] is not END:
            item, self.state = self.ahead.popleft()
            if self.results:
                result = self.results.popleft()
                results += [result] * (passed in wanted)
            elif passed in wanted:
                items.append(item)
            passed += 1
        if passed < count:
            self.ahead.clear()
            if self.error is not None:  # The input is broken, but skipping may not meet the error.
                self.input.close()
                self.input, self.error = self.ctx.open(self.stage.source, self.state), None
            chunk = self.input.read(count - passed, kept_within(keep, passed, count))
            items += chunk
            passed, self.state = passed + chunk.span, self.input.snapshot()
        return Chunk.of([*results, *self.stage.call.each(items)], passed)

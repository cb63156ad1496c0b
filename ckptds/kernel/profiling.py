"""The hook that puts a meter on every stage of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial, singledispatch
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ckptds.identity.captures import function_name
from ckptds.kernel.chunk import Chunk, Keep
from ckptds.kernel.context import Context, Key
from ckptds.kernel.cursor import Cursor
from ckptds.kernel.hooks import Hook
from ckptds.kernel.meters import Meter, Threads, seconds_of
from ckptds.kernel.stage import Indices, Role, Stage

T = TypeVar("T")


class Link(NamedTuple):
    """A stage, as the one after it knows it."""

    is_inner: bool
    key: Key
    name: str


Path: TypeAlias = tuple[Link, ...]
"""From the last stage to another. The same stage of sibling inner datasets has one path, in every process."""


class Reading(NamedTuple):
    elements: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    workers: int = 1


@singledispatch
def name_of(stage: Stage) -> str:
    """The operator and its functions, such as `map(tokenize)`."""
    functions = [function_name(each) for each in stage.fields(Role.FUNCTION).values() if each is not None]
    return f"{stage.op}({', '.join(functions)})" if functions else stage.op


def _keys_of(stage: Stage) -> dict[int, Key]:
    """By the id of each input. One that is given twice, as in `zip(ds, ds)`, is known as "0+1"."""
    keys: dict[int, Key] = {}
    for key, each in stage.inputs.items():
        keys[id(each)] = f"{keys[id(each)]}+{key}" if id(each) in keys else key
    return keys


class Profile:
    """The meters of one iterator, or of one inner dataset in a worker process."""

    def __init__(self) -> None:
        self.began: float | None = None
        self.meters: dict[Path, Meter] = {}
        self.workers: dict[Path, int] = {}
        self._threads = Threads.new()
        self._sent: dict[Path, Reading] = {}

    @classmethod
    def of(cls, pipeline: Stage) -> Profile:
        """Each stage has its meter from the start, in order, whether or not it will run."""
        profile = cls()
        profile._expect(pipeline, (), None)
        return profile

    def meter(self, path: Path, workers: int = 1) -> Meter:
        if workers > self.workers.get(path, 1):
            self.workers[path] = workers
        return self.meters.get(path) or self.meters.setdefault(path, Meter(self._threads))

    def _expect(self, stage: Stage, path: Path, key: Key) -> None:
        self.meter(path := (*path, Link(False, key, name_of(stage))))
        keys = _keys_of(stage)
        for each in {id(each): each for each in stage.inputs.values()}.values():
            self._expect(each, path, keys[id(each)])

    def readings(self) -> dict[Path, Reading]:
        meters = self.meters.copy()
        seconds = seconds_of(meters.values())
        return {
            path: Reading(meter.elements, seconds[meter], meter.waited, self.workers.get(path, 1))
            for path, meter in meters.items()
        }

    def news(self) -> dict[Path, Reading]:
        """What a worker has to report since the last call."""
        sent, self._sent = self._sent, self.readings()
        pairs = ((path, now, sent.get(path, Reading())) for path, now in self._sent.items())
        return {
            path: Reading(now.elements - old.elements, now.seconds - old.seconds, now.waited - old.waited, now.workers)
            for path, now, old in pairs
        }

    def absorb(self, news: dict[Path, Reading]) -> None:
        for path, reading in news.items():
            meter = self.meter(path, reading.workers)
            meter.in_bulk += reading.elements
            meter.direct += reading.seconds
            meter.waited += reading.waited


class Profiler(Hook):
    """Each stage's context has a profiler of its own, which knows the stage's path."""

    def __init__(
        self, profile: Profile | None, path: Path = (), place: int = 0, workers: int = 1, stage: Stage | None = None
    ) -> None:
        self.profile = profile or Profile()
        self.path = path
        self._place = place
        """How many inner datasets the stage lies in."""
        self._workers = workers
        """How many workers run the inner datasets that it lies in."""
        self._stage = stage
        self._token = stage and stage.token
        self._meter: Meter | None = None
        """None for a stage that a plan has made as part of another."""
        self._end: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Profiler, (None, self.path, self._place, self._workers)

    def opening(self, stage: Stage, ctx: Context) -> tuple[Stage, Context]:
        self.profile.began = self.profile.began or perf_counter()
        inner = self._for_input(stage, ctx)
        inner._end = inner._meter.begin() if inner._meter else None
        return stage, self._replaced_by(inner, ctx)

    def opened(self, cursor: Cursor[Any]) -> Cursor[Any]:
        if self._meter is None or self._end is None:
            return cursor
        self._end()
        return _Metered(cursor, self._meter)

    def fetch(self, stage: Stage, ctx: Context, indices: Indices) -> Chunk:
        inner = self._for_input(stage, ctx)
        ctx, meter = self._replaced_by(inner, ctx), inner._meter
        return _metered(meter.timed(stage.fetch, ctx, indices), meter) if meter else stage.fetch(ctx, indices)

    def worked(self, name: str, workers: int, seconds: float, elements: int = 0) -> None:
        """Workers have spent this long on `name`: this stage, or else what it runs as part of itself, as when fused.

        With no workers, the stage has just done that itself, and the time is moved from its meter.
        """
        path = self.path if self.path[-1].name == name else (*self.path, Link(False, None, name))
        self.profile.meter(path, max(workers, self._workers)).add(seconds, elements, here=not workers)

    @cached_property
    def _keys(self) -> dict[int, Key]:
        return _keys_of(self._stage) if self._stage else {}

    def _for_input(self, stage: Stage, ctx: Context) -> Profiler:
        if not stage.tag or stage.token is self._token:
            return Profiler(self.profile, self.path, self._place, self._workers, self._stage)
        link = Link(len(ctx.inner_path) > self._place, self._keys.get(id(stage)), name_of(stage))
        inner = Profiler(self.profile, (*self.path, link), len(ctx.inner_path), self._workers, stage)
        inner._meter = self.profile.meter(inner.path, self._workers)
        return inner

    def _replaced_by(self, other: Profiler, ctx: Context) -> Context:
        return ctx._replace(hooks=tuple(other if hook is self else hook for hook in ctx.hooks))


def waiting(ctx: Context, function: Callable[..., T]) -> Callable[..., T]:
    """`function`, in which the context's stage waits for other threads or processes."""
    profiler = Profiler.find(ctx)
    return partial(profiler.profile.meter(profiler.path).wait, function) if profiler else function


def working(ctx: Context, function: Callable[..., T]) -> Callable[..., T]:
    """`function`, which another thread calls for the context's stage."""
    profiler = Profiler.find(ctx)
    return partial(profiler.profile.meter(profiler.path).work_aside, function) if profiler else function


def on_workers(ctx: Context, count: int) -> Context:
    """The context of an inner dataset, which shares `count` workers with its siblings."""
    if (old := Profiler.find(ctx)) is None:
        return ctx
    return old._replaced_by(Profiler(old.profile, old.path, old._place, max(count, old._workers), old._stage), ctx)


class _Metered(Cursor[Any]):
    """Stands in for a cursor. Elements that are skipped take time, but are not counted."""

    def __init__(self, cursor: Cursor[Any], meter: Meter) -> None:
        self._cursor, self._meter = cursor, meter
        self.elements = meter.each(cursor.elements)
        self.snapshot = cursor.snapshot  # type: ignore[method-assign]

    def skip(self, count: int) -> int:
        return self._meter.timed(self._cursor.skip, count)

    def read(self, count: int, keep: Keep = None) -> Chunk:
        meter = self._meter
        if not meter.threads.own.untimed:
            return _metered(meter.timed(self._cursor.read, count, keep), meter)
        chunk = self._cursor.read(count, keep)  # Its reader uses it up within this step.
        meter.in_bulk += chunk.size
        return chunk

    def close(self) -> None:
        self._cursor.close()


def _metered(chunk: Chunk, meter: Meter) -> Chunk:
    """A chunk's elements may not be made until they are asked for."""
    rows, columns, size = chunk.rows, chunk.columns, chunk.size
    if columns is None and isinstance(getattr(rows, "__self__", None), list):
        meter.in_bulk += size
        return chunk
    is_counted = False

    def metered_rows() -> Iterator[Any]:
        elements = iter(meter.timed(rows))
        return elements if is_counted else meter.each(elements)

    def metered_columns() -> Any:
        nonlocal is_counted
        assert columns
        stacked, is_counted = meter.timed(columns), True
        meter.in_bulk += size
        return stacked

    chunk.rows, chunk.columns = metered_rows, metered_columns if columns else None
    return chunk

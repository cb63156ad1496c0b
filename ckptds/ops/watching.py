"""The early warning for unseeded draws, for the stages that call a user's function on each element."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, TypeVar

from ckptds.identity.draws import DrawWatch
from ckptds.identity.fingerprint import function_name
from ckptds.kernel.context import Context
from ckptds.kernel.stage import Stage
from ckptds.parallel.calls import Call, WrappedCall

S = TypeVar("S", bound=Stage)

_ADVICE = {
    "map": "Pass seed=0 to map, which seeds those generators for each element.",
    "random_map": "Draw from the generator that it is given, or use map(f, seed=0), which seeds the global ones.",
    "filter": "Make the draw in a map(f, seed=0), which seeds those generators, and filter on its result.",
    "collate": "Pass collate=list, and follow it with map(f, seed=0), which seeds those generators for each batch.",
    "from_sequence": "Use Dataset.range(len(obj)).map(obj.__getitem__, seed=0), which seeds them for each element.",
}


class Watch(DrawWatch):
    """One stage's watch in one iterator."""

    def __init__(self, op: str, function: Any) -> None:
        super().__init__(f"{op}({function_name(function)})", _ADVICE[op])
        self._watched: _Watched | None = None

    @classmethod
    def of(cls, op: str, function: Any, ctx: Context) -> "Watch":
        """Inner datasets are made anew all the time, so those with the same code share a watch."""
        if not ctx.depth:  # `ds[i]` is no run.
            return NO_WATCH
        key = _code_of(function) if ctx.inner_path else id(function)
        return ctx.resources.get((cls, op, key), lambda: cls(op, function))

    def phases(
        self, function: Callable[..., Any], items: Iterator[Any]
    ) -> Iterator[tuple[Callable[..., Any], Iterator[Any]]]:
        """The items in stretches, each with what to call on them. The last has `function` itself, and so no cost."""
        while (left := self.left) > 0:
            yield partial(self.call, function), islice(items, left)
            if self.left == left:
                break
        yield function, items

    def around(self, call: Call) -> Call:
        """It is the same object each time, so that workers are sent it once."""
        if self.left <= 0:
            return call
        watched = self._watched
        if watched is None or watched.call is not call:
            watched = self._watched = _Watched(call, self)
        return watched

    def close(self) -> None:
        self._watched = None


NO_WATCH = Watch("map", None)
NO_WATCH.left = 0


def watching_collate(stage: S, ctx: Context) -> S:
    """The stage, with its `collate` watched if it has one."""
    collate: Any = getattr(stage, "collate", None)
    watch = Watch.of("collate", collate, ctx) if collate else NO_WATCH
    return stage.replace(collate=partial(watch.call, collate)) if watch.left > 0 else stage


def _code_of(function: Any) -> Any:
    if isinstance(function, partial | MethodType):
        return _code_of(function.func if isinstance(function, partial) else function.__func__)
    return function.__code__ if isinstance(function, FunctionType) else type(function)


class _Watched(WrappedCall):
    def __init__(self, call: Call, watch: DrawWatch) -> None:
        super().__init__(call)
        self.watch = watch

    def __call__(self, item: Any) -> Any:
        return self.watch.call(self.call, item) if self.watch.left > 0 else self.call(item)

    def many(self, items: list[Any]) -> list[Any]:
        results: list[Any] = self.watch.call(self.call.many, items)
        return results

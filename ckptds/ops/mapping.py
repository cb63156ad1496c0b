"""`map` and `random_map`."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, Self

from ckptds.core import checks
from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Hole, Relay, Run
from ckptds.core.description import show
from ckptds.core.fingerprint import function_name
from ckptds.core.layout import Snapshot
from ckptds.core.randomness import derive, generator_for
from ckptds.core.stage import Indices, Lineage, Role, Stage, Unary, arg, spread
from ckptds.ops.counting import Enumerate
from ckptds.parallel.mapping import map_ahead, map_rows
from ckptds.parallel.workers import any_executor, workers_of

_BLAME = "ckptds: raised by"


def guarded(call: Callable[[Any], Any], element: Any) -> Any:
    """`call(element)`, or a `Hole` if it fails in a way that `ignore_errors` may drop."""
    if type(element) is Hole:
        return element
    try:
        return call(element)
    except MemoryError:
        raise
    except Exception as error:
        return Hole(error)


def blame(error: Exception, op: str, function: Callable[..., Any], element: Any) -> None:
    """Say on which element a user's function failed, since the iterator's position may count batches of them."""
    if not any(note.startswith(_BLAME) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{_BLAME} {op}({function_name(function)}) on the element {show(element)}")


def call_spread(op: str, function: Callable[..., Any], element: Any) -> Any:
    try:
        return spread(function, element)
    except Exception as error:
        blame(error, op, function, element)
        raise


def _past_holes(call: Callable[[Any], Any], element: Any) -> Any:
    return element if type(element) is Hole else call(element)


class Mapping(Unary):
    """One element out for each element in, through `call`, on any number of workers."""

    map_func: Callable[..., Any] = arg(checks.function, Role.FUNCTION)
    num_parallel_calls: int | None = arg(checks.optional(checks.tunable), Role.RUNNING)
    executor: Any = arg(any_executor, Role.RUNNING)

    @cached_property
    def call(self) -> Callable[[Any], Any]:
        """What to do with an element of `source`. It is made once, so that workers are sent it once."""
        return partial(call_spread, self.op, self.map_func)

    def source(self, ctx: Context) -> Stage:
        return self.input

    def measure(self) -> int:
        return self.input.cardinality

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        if workers := workers_of(self):
            return map_ahead(self.source(ctx), self.call, workers, ctx, state)
        return _MapCursor(self.twin(input=self.source(ctx), call=self.call), ctx, state)

    @property
    def indexable(self) -> bool:
        return self.input.indexable

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        elements = self.source(ctx).rows(ctx, indices)
        if workers := workers_of(self):
            return map_rows(elements, self.call, workers, ctx)
        return (self.call(element) for element in elements)

    def tolerant(self) -> Stage:
        return self.twin(input=self.input.tolerant() or self.input, call=partial(guarded, self.call))

    def over_holes(self, source: Stage) -> Self:
        """A twin that reads `source`, and hands its holes on."""
        return self.twin(input=source, call=self._call_past_holes)

    @cached_property
    def _call_past_holes(self) -> Callable[[Any], Any]:
        return partial(_past_holes, self.call)


class Map(Mapping):
    op = "map"
    optional = True
    follows_distribute = True


class RandomMap(Mapping):
    op = "random_map"
    layout = Enumerate.layout
    seed: int = arg(checks.seed)

    @cached_property
    def call(self) -> Callable[[Any], Any]:
        return partial(_with_generator, self.map_func)

    def source(self, ctx: Context) -> Stage:
        """The input, numbered from a start that holds the key in its high bits."""
        key = derive("random_map", self.seed, ctx.epoch_key, *self.input.lineage, ctx.place)
        return Enumerate(self.input, key << _INDEX_BITS)

    @property
    def lineage(self) -> Lineage:
        upstream = self.input.lineage
        return upstream._replace(random_maps=upstream.random_maps + 1)

    @property
    def varies(self) -> bool:
        return True


_INDEX_BITS = 128


def _with_generator(function: Callable[..., Any], numbered: tuple[int, Any]) -> Any:
    number, element = numbered
    try:
        return function(element, generator_for(*divmod(number, 1 << _INDEX_BITS)))
    except Exception as error:
        blame(error, "random_map", function, element)
        raise


class _MapCursor(Relay[Mapping]):
    def run(self) -> Run:
        call = self.stage.call
        if (
            isinstance(call, partial) and call.func is call_spread
        ):  # The common case, without two extra calls an element.
            function = self.stage.map_func
            for element in self.input.elements:
                try:
                    yield function(*element) if type(element) is tuple else function(element)
                except Exception as error:
                    blame(error, "map", function, element)
                    raise
        else:
            for element in self.input.elements:
                yield call(element)

    def skip(self, count: int) -> int:
        return self.input.advance(count)

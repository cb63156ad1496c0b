"""`ignore_errors`. The stages before it are rewritten to yield a `Failed` in place of raising, and to hand those on."""

from operator import itemgetter
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.common.messages import log
from ckptds.errors import CheckpointWarning, SetupError, WorkerError
from ckptds.kernel.changes import BY_VALUE
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Failed, Relay, Run, UnaryCursor
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import RecordSource, Role, Stage, Unary, arg, spread
from ckptds.ops.filtering import Filter
from ckptds.ops.mapping import Mapping, Numbered, blame
from ckptds.ops.shuffling import FullShuffle
from ckptds.ops.splitting import IndexSplit
from ckptds.parallel.calls import INIT_FAILED, Call, WrappedCall

_NEVER_DROPPED = (MemoryError, WorkerError, SetupError, CheckpointWarning)
"""These say nothing about the element."""


def _tolerant(stage: Stage) -> Stage | None:
    """The rewritten stage, if it can go on exactly after an error."""
    if isinstance(stage, RecordSource):
        return stage.replace(lenient=True)
    if stage.transparent or isinstance(stage, FullShuffle | IndexSplit):
        return (source := _tolerant(stage.inputs[None])) and stage.with_inputs({None: source})
    if isinstance(stage, Filter):
        return _TolerantFilter(_tolerant(stage.input) or stage.input, stage.predicate)
    if isinstance(stage, Mapping):
        rewritten = stage.with_inputs({None: _tolerant(stage.input) or stage.input})
        call = _Guarded(stage.call, numbered=isinstance(stage.source, Numbered))
        return rewritten.replace(call=call)
    return None


class _Guarded(WrappedCall):
    def __init__(self, call: Call, *, numbered: bool) -> None:
        super().__init__(call)
        self.element_of = itemgetter(1) if numbered else None

    def __call__(self, item: Any) -> Any:
        element = self.element_of(item) if self.element_of else item
        if type(element) is Failed:
            return element
        try:
            return self.call(item)
        except _NEVER_DROPPED:
            raise
        except Exception as error:
            if INIT_FAILED in getattr(error, "__notes__", ()):
                raise
            return Failed(error)

    def many(self, items: list[Any]) -> list[Any]:
        return self.many_except(Failed, items)


class _TolerantFilter(Filter):
    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _TolerantFilterCursor(self, ctx, state)


class _TolerantFilterCursor(Relay[Filter]):
    def run(self) -> Run:
        for predicate, elements in self.stage.phases(self):
            for element in elements:
                try:
                    if type(element) is not Failed and not spread(predicate, element):
                        continue
                except _NEVER_DROPPED:
                    raise
                except Exception as error:
                    blame(error, "filter", self.stage.predicate, element)
                    element = Failed(error)
                yield element


class IgnoreErrors(Unary):
    op = "ignore_errors"
    optional = True
    bears = BY_VALUE
    log_warning: bool = arg(checks.flag, Role.RUNNING)
    max_consecutive: int | None = arg(checks.optional(checks.natural), Role.RUNNING)

    def validate(self) -> None:
        _ = self.source

    @lazy
    def source(self) -> Stage:
        source = _tolerant(self.input)
        if source is None:
            last = next(stage for stage in reversed(list(self.input.walk())) if not stage.transparent)
            raise ValueError(
                f"it cannot follow {last.op}, which could not go on exactly after an error. Move it to directly after "
                "the map, filter or file reader that may fail (inside the function, if that is in an inner dataset)."
            )
        return source

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _IgnoreErrorsCursor(self, ctx, state)


class _Tally:
    """How many elements an iterator has dropped. It is no part of a state."""

    dropped = 0

    def close(self) -> None:
        pass


class _IgnoreErrorsCursor(UnaryCursor[IgnoreErrors]):
    def start(self, state: Snapshot) -> None:
        self.input = self.ctx.open(self.stage.source, state)
        self.snapshot = self.input.snapshot  # type: ignore[method-assign]

    def run(self) -> Run:
        limit, in_a_row = self.stage.max_consecutive, 0
        for element in self.input.elements:
            if type(element) is not Failed:
                in_a_row = 0
                yield element
                continue
            in_a_row += 1
            if limit is not None and in_a_row > limit:
                raise RuntimeError(
                    f"ignore_errors: {in_a_row} elements in a row have failed, the last with {element.error!r}. "
                    f"If that is expected, raise max_consecutive from {limit}."
                ) from element.error
            tally = self.ctx.resources.get(_Tally, _Tally)
            tally.dropped += 1
            if self.stage.log_warning:
                notes = "".join(
                    f"; {note.removeprefix('ckptds: ')}" for note in getattr(element.error, "__notes__", ())
                )
                log.warning("ignore_errors dropped an element (%d so far): %r%s", tally.dropped, element.error, notes)

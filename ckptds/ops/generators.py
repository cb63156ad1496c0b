"""`from_generator`."""

import sys
import threading
from collections.abc import Callable, Generator, Iterator
from itertools import chain, islice, repeat
from types import FunctionType
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.elements.nest import copied
from ckptds.errors import MismatchError
from ckptds.identity.data import identify_content
from ckptds.identity.settings import reaches_an_iterator
from ckptds.kernel.changes import Accepted, Change, Effect, Refusal
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run
from ckptds.kernel.data import Arguments, Data
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.stage import Role, Stage, arg
from ckptds.kernel.witness import CannotCheckError, digest_rows
from ckptds.ops.spares import Spares


def _arguments(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must be a tuple, but got a {type(value).__name__}")
    return tuple(value)


class _Args(Data):
    def identify(self, stage: "FromGenerator") -> Arguments:
        return identify_content(stage.args) if stage.args and stage.identity is None else {}


class FromGenerator(Stage):
    op = "from_generator"
    layout = {"index": Kind.COUNT}
    data = _Args()
    generator: Callable[..., Any] = arg(checks.function, Role.FUNCTION)
    args: tuple[Any, ...] = arg(checks.optional(_arguments, ()), Role.DATA)
    identity: Any = arg(checks.plain)

    @lazy
    def calls(self) -> "_Calls":
        return _Calls()

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _GeneratorCursor(self, ctx, state)

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        risk = "Its position is a count, so if it now yields other elements, some may repeat or be missed"
        return Accepted(Effect.DOUBT, risk=risk) if change.name == "generator" else Refusal()


class _Calls:
    """What the function gave when it was last called, to tell whether it starts over or goes on with one iterator."""

    def __init__(self) -> None:
        self.iterator: Iterator[Any] | None = None
        self.first: tuple[tuple[int, ...], bytes] | None = None
        """The epoch, and a digest of the first element."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Calls, ()

    def begin(self, stage: FromGenerator, epoch: tuple[int, ...]) -> tuple[Iterator[Any], Iterator[Any]]:
        """Call the function. Returns its iterator, and the elements of that, of which the first is checked."""
        iterator = iter(stage.generator(*stage.args))
        again, self.iterator = iterator is self.iterator, iterator
        rewinds = hasattr(iterator, "seek") or isinstance(getattr(type(iterator), "__iter__", None), FunctionType)
        if again and not rewinds:
            raise self._error()
        return iterator, chain.from_iterable(self._checked(stage, iterator, epoch, again))

    def _checked(
        self, stage: FromGenerator, iterator: Iterator[Any], epoch: tuple[int, ...], again: bool
    ) -> Iterator[Any]:
        elements = map(next, repeat(iterator))  # Asking such an object for an iterator again might rewind it.
        first = list(islice(elements, 1))
        digest = digest_rows(first)
        differs = self.first and self.first[1] != digest and (self.first[0] == epoch or not first)
        if differs and (again or reaches_an_iterator(stage.generator, stage.args)):
            raise self._error()
        self.first = epoch, digest
        yield first
        yield elements if first else ()

    def _error(self) -> ValueError:
        return ValueError(
            "from_generator: the function must start over each time it is called, but it goes on with an iterator that "
            "exists already, so elements would be lost. Make the iterator inside the function."
        )


class _SharedCall:
    """One call of the generator function, shared by a restore's check and the real run.

    The check reads the first elements, and they are kept. The real run gets those again, and then the rest. So the
    check adds no call of the function, which may have side effects.
    """

    def __init__(self, iterator: Iterator[Any], elements: Iterator[Any]) -> None:
        self.iterator, self._elements = iterator, elements
        self._read: list[Any] | None = []
        self._lock = threading.Lock()  # The check's read-ahead may still be at work.
        self.broken = self._closed = False

    def for_check(self) -> Iterator[Any]:
        """The read-ahead of the run before the restore may take or close the call. That must not pass for its end."""
        while True:
            with self._lock:
                if self._read is None or self._closed:
                    raise CannotCheckError
                self.broken = True
                element = next(self._elements, END)
                self.broken = False
                if self._closed:
                    raise CannotCheckError
                if element is END:
                    return
                self._read.append(copied(element, objects=False))
            yield element

    def for_run(self) -> Iterator[Any] | None:
        with self._lock:
            read, self._read = self._read or [], None
            return None if self.broken else chain(iter(read), self._elements)

    def close(self) -> None:
        self._closed = True
        _close(self.iterator)


def _close(iterator: Iterator[Any]) -> None:
    if isinstance(iterator, Generator) and not getattr(iterator, "gi_running", False):
        iterator.close()


class _GeneratorCursor(Cursor[FromGenerator]):
    owned: Iterator[Any] = iter(())

    def start(self, state: Snapshot) -> None:
        self.index = 0
        self.source = self._begin(state)
        if state and self.skip(state) < state:
            raise MismatchError(
                f"cannot restore: from_generator ended after {self.index} elements, but the checkpoint had read "
                f"{state}. The function must make the same elements each time it is called."
            )

    def _begin(self, state: Snapshot) -> Iterator[Any]:
        stage, ctx, spares = self.stage, self.ctx, Spares.of(self.ctx)
        if (call := spares.take(stage, ctx, state)) and (elements := call.for_run()):
            self.owned = call.iterator
            return elements  # type: ignore[no-any-return]
        iterator, elements = stage.calls.begin(stage, ctx.epoch)
        if spares.wants(stage, ctx):
            spares.leave(stage, ctx, call := _SharedCall(iterator, elements))
            return call.for_check()
        self.owned = iterator
        return elements

    def run(self) -> Run:
        for element in self.source:
            self.index += 1
            yield copied(element, objects=False)  # Generators often refill one buffer.

    def snapshot(self) -> Snapshot:
        return self.index

    def skip(self, count: int) -> int:
        passed = sum(1 for _ in islice(self.source, min(count, sys.maxsize)))
        self.index += passed
        return passed

    def release(self) -> None:
        _close(self.owned)

"""A cursor is a position in a stage.

Rules that every cursor keeps:

- A snapshot is cheap and immutable. It depends only on how many elements have passed and on whether the end has been
  seen: never on timing or workers, nor on whether elements were yielded, skipped, read in bulk or reached by a restore.
- `start` does all the replaying and checking that a restore needs, so that a bad state fails there and not later.
- A cursor that has raised is broken. Its owner closes it, and opens another from an earlier snapshot.
- Asking again at the end changes nothing.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Generator, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from ckptds.errors import CorruptBlobError
from ckptds.kernel.chunk import Chunk, Keep
from ckptds.kernel.context import Context
from ckptds.kernel.layout import Snapshot

if TYPE_CHECKING:
    from ckptds.kernel.stage import Stage, Unary

S = TypeVar("S", bound="Stage")
U = TypeVar("U", bound="Unary")

Run: TypeAlias = Generator[Any, None, None]

END: Any = object()
"""The default in `next(cursor.elements, END)`; None is an ordinary element."""


class Failed:
    """Takes the place of an element that could not be made, on its way to the stage that will drop it."""

    __slots__ = ("error",)

    def __init__(self, error: Exception) -> None:
        self.error = error


class Cursor(Generic[S]):
    """Subclasses write `start`, `run` and `snapshot`, and `skip` and `read` if they can do better than `run`."""

    elements: Iterator[Any]
    """The rest of the stream. It stays the same object, and stays right across `advance` and `read`.

    It is no generator, so a `yield from` that is closed does not close it.
    """
    _run: Run | None = None
    _closed = False

    def __init__(self, stage: S, ctx: Context, state: Snapshot) -> None:
        self.stage = stage
        self.ctx = ctx
        self.elements = chain.from_iterable(self._runs())
        try:
            self.start(state)
        except BaseException:
            self.close()
            raise

    def start(self, state: Snapshot) -> None:
        """Go to `state`: None, or a snapshot that fits the stage's layout."""
        raise NotImplementedError

    def run(self) -> Run:
        """Yield the elements from here on, with the cursor's fields up to date at every `yield`.

        Being a generator, it turns a `StopIteration` from a user's function into an error.
        """
        raise NotImplementedError

    def snapshot(self) -> Snapshot:
        raise NotImplementedError

    def skip(self, count: int) -> int:
        """`advance` for a positive count. An override that outdates the locals of `run` calls `restart`."""
        last = deque(enumerate(islice(self.elements, min(count, sys.maxsize)), 1), maxlen=1)
        return last[0][0] if last else 0

    def read(self, count: int, keep: Keep = None) -> Chunk:
        """Pass over up to `count` elements, and never more. The chunk has those at the offsets `keep`, or all."""
        if keep is None:
            return Chunk.of(list(islice(self.elements, min(count, sys.maxsize))))
        elements: list[Any] = []
        passed = 0
        for offset in keep:
            if passed < offset:
                passed += self.skip(offset - passed)
            if passed < offset or (element := next(self.elements, END)) is END:
                return Chunk.of(elements, passed)
            elements.append(element)
            passed += 1
        return Chunk.of(elements, passed + self.advance(count - passed))

    def release(self) -> None:
        """Close inputs, files and threads. `start` may not have finished."""

    def advance(self, count: int) -> int:
        """Pass over up to `count` elements and say how many."""
        return self.skip(count) if count > 0 else 0

    def restart(self) -> None:
        """Make the next element come from a new call of `run`."""
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.restart()
            del self.elements  # It refers back to the cursor, whose buffers should not wait for the cycle collector.
            self.release()

    def _runs(self) -> Iterator[Run]:
        while self._run is None:
            if self._closed:
                raise ValueError("the iterator is closed")
            self._run = self.run()
            yield self._run


class Nothing(Cursor[Any]):
    """Stands in for an input that is not open."""

    def __init__(self, state: Snapshot = None) -> None:
        self.elements = iter(())
        self._state = state

    def snapshot(self) -> Snapshot:
        return self._state

    def close(self) -> None:
        pass


class UnaryCursor(Cursor[U]):
    """A cursor that owns one input cursor."""

    input: Cursor[Any] = Nothing()

    def release(self) -> None:
        self.input.close()


class Relay(UnaryCursor[U]):
    """A cursor that keeps nothing of its own, so that its snapshot is its input's."""

    def start(self, state: Snapshot) -> None:
        self.input = self.ctx.open(self.stage.input, state)
        self.snapshot = self.input.snapshot  # type: ignore[method-assign]


def saved_or(state: Snapshot, *start: Any) -> Any:
    """The fields of `state`, or those of the start if it is None."""
    return start if state is None else state


def require(sound: bool, stage: Stage) -> None:
    """Refuse a snapshot that has the right layout but that no run of this stage could have made."""
    if not sound:
        raise CorruptBlobError(f"cannot restore: the state holds an impossible position for {stage.op}.")

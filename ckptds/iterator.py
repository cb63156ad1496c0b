"""The public iterator: saving, restoring, and recovering after an error."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple, Self

from ckptds.codec.envelope import BytesLike
from ckptds.core import checks
from ckptds.core.context import Context, Resources, Restore, log
from ckptds.core.cursor import END, Cursor, Nothing
from ckptds.core.description import Scope
from ckptds.core.diff import differences
from ckptds.core.layout import Snapshot
from ckptds.core.reading import locate
from ckptds.core.restoring import reopen, undeferred
from ckptds.core.stage import Stage
from ckptds.errors import CheckpointWarning, MismatchError, OutOfRangeError
from ckptds.state.blob import State, read_state, write_state
from ckptds.state.wrapping import functions_of, pack_pipeline, unpack_pipeline

_NOT_OPEN: Iterator[Any] = iter(())


class _Stream(NamedTuple):
    """What an iterator is reading."""

    stage: Stage
    scope: Scope
    epoch: int


class _Running:
    """All that an iterator must close. It is apart, so that it can be closed when the iterator is dropped."""

    def __init__(self) -> None:
        self.resources = Resources()
        self.cursor: Cursor[Any] = Nothing()

    def replace(self, cursor: Cursor[Any]) -> None:
        old, self.cursor = self.cursor, cursor
        old.close()

    def close(self) -> None:
        try:
            self.replace(Nothing())
        finally:
            self.resources.close()


class DatasetIterator:
    """A position in a dataset that can be saved and restored. `iter(ds)` and `ds.iterator()` make one.

    >>> ds = Dataset.range(6).shuffle(seed=1)
    >>> it = iter(ds)
    >>> first = [next(it), next(it)]
    >>> blob = it.save_state()
    >>> later = iter(ds)
    >>> later.restore_state(blob)
    >>> first + list(later) == list(ds)
    True
    """

    # `_at` is the truth: the position, its snapshot and the stream, replaced in one assignment after each element. So
    # `save_state` needs no lock and is right at any instant. The cursor is only a way to get from there to the next
    # element: after any exception it is thrown away, and opened again from `_at`.

    def __init__(
        self, stage: Stage, as_dataset: Callable[[Stage], Any], epoch: int = 0, on_end: Callable[[], None] | None = None
    ) -> None:
        for each in stage.walk():
            _ = each.fingerprints  # Now, before the functions have run and changed what they capture.
        self._own = _Stream(stage, Scope(stage, functions=True), epoch)
        self._at: tuple[int, Snapshot, _Stream] = (0, None, self._own)
        self._as_dataset = as_dataset
        self._on_end = on_end
        self._elements = _NOT_OPEN
        self._ended = False
        self._lock = threading.Lock()
        self._running = _Running()
        self._snapshot: Callable[[], Snapshot] = self._running.cursor.snapshot
        weakref.finalize(self, self._running.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._lock:
            while True:
                try:
                    for element in self._elements:
                        position, _, stream = self._at
                        self._at = (position + 1, self._snapshot(), stream)
                        return element
                    if not self._proceed():
                        break
                except BaseException as error:
                    self._elements = _NOT_OPEN
                    self._recover(error)
                    raise
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end()
        raise StopIteration

    def get_next(self) -> Any:
        """The next element. At the end it raises `OutOfRangeError`, which is no `StopIteration`."""
        element = next(self, END)
        if element is END:
            raise OutOfRangeError(f"the dataset has ended, after {self.position} elements")
        return element

    @property
    def position(self) -> int:
        """How many elements have been handed out or skipped, counting those before a restore."""
        return self._at[0]

    def advance(self, n: int) -> int:
        """Skip up to `n` elements, and say how many. With random access this takes constant time.

        >>> it = iter(Dataset.range(10**12).shuffle())
        >>> it.advance(10**11)
        100000000000
        """
        left = wanted = int(checks.natural("advance: n", n))
        with self._lock:
            try:
                while left and (self._elements is not _NOT_OPEN or self._proceed()):
                    if passed := self._running.cursor.advance(left):
                        self._at = (self._at[0] + passed, self._snapshot(), self._at[2])
                        left -= passed
                    if left and not self._proceed():
                        break
            except BaseException as error:
                self._elements = _NOT_OPEN
                self._recover(error)
                raise
        return wanted - left

    def save_state(self, *, standalone: bool = False) -> bytes:
        """The position just after the last element handed out. It is safe in a signal handler and from any thread.

        With `standalone=True` the blob also holds the dataset, so that `ckptds.resume` needs nothing else.
        """
        position, snapshot, (stage, scope, epoch) = self._at
        return write_state(State(scope, epoch, position, snapshot, pack_pipeline(stage) if standalone else None))

    def restore_state(self, blob: BytesLike, *, adapt: bool = False) -> None:
        """Go to a saved position. If that fails, the iterator stays where it was.

        A blob from another pipeline or other data is a `MismatchError`, and a changed function a `CheckpointWarning`.
        `adapt=True` also accepts a changed batch size, `take` or `repeat` count or mixture, and changed maps and
        filters. A standalone blob of another dataset takes the iterator to that dataset's stream, with a warning.
        """
        self._restore(read_state(blob), Restore(adapt=checks.flag("restore_state: adapt", adapt)))

    def reset(self) -> None:
        """Go back to the start of the iterator's own dataset."""
        stage, _, epoch = self._own
        self._go_to_start(_Stream(stage, Scope(stage, functions=True), epoch))

    def close(self) -> None:
        """Stop every thread, process and file. The position can still be saved; `restore_state` and `reset` reopen."""
        if self._lock.acquire(blocking=False):
            try:
                self._elements = _NOT_OPEN
                self._running.close()
            finally:
                self._lock.release()
        else:  # A `next` is in flight. Wake it; the cursor is closed when that fails, or when the next call does.
            self._running.resources.close()
            self._elements = _NOT_OPEN

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<DatasetIterator at position {self.position} of {self._at[2].stage!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a DatasetIterator cannot be pickled or copied. Store the bytes that save_state() gives.")

    # Opening and closing cursors. The caller holds the lock.

    def _context(self, epoch: int, restore: Restore) -> Context:
        return Context(self._running.resources, self._as_dataset, restore, (epoch,))

    def _use(self, cursor: Cursor[Any]) -> None:
        self._running.replace(cursor)
        self._snapshot, self._ended = cursor.snapshot, False
        self._elements = _NOT_OPEN if isinstance(cursor, Nothing) else cursor.elements

    def _proceed(self) -> bool:
        """There is no next element: open the cursor if that is why. False if the stream has ended."""
        position, snapshot, stream = self._at
        if self._running.resources.closed.is_set():
            raise ValueError("the iterator is closed")
        if self._elements is not _NOT_OPEN:
            longer = undeferred(stream.scope)
            if longer is None:
                self._elements, self._ended = _NOT_OPEN, True
                self._running.replace(Nothing())
                self._running.resources.rest()
            else:
                snapshot, stream = self._snapshot(), stream._replace(scope=longer)
                self._at = (position, snapshot, stream)
        if not self._ended:
            stream.scope.prepare()
            ctx = self._context(stream.epoch, Restore())._replace(switches=stream.scope.switches)
            self._use(stream.stage.open(ctx, snapshot))
        return not self._ended

    def _recover(self, error: BaseException) -> None:
        self._running.replace(Nothing())
        if isinstance(error, StopIteration):
            raise RuntimeError("a function in the pipeline raised StopIteration") from error
        if isinstance(error, Exception) and not self._running.resources.closed.is_set():
            note = f"ckptds: the iterator stays at position {self.position} of {self._at[2].stage!r}"
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)

    def _revive(self) -> None:
        if self._running.resources.closed.is_set():
            self._running.close()
            self._running.resources = Resources()
        self._on_end = None

    def _restore(self, state: State, restore: Restore) -> None:
        stage, scope = self._pipeline_for(state, restore)
        with self._lock:
            was_closed = self._running.resources.closed.is_set()
            self._revive()
            cursor: Cursor[Any] = Nothing()
            try:
                ctx = self._context(state.epoch, restore)
                scope, cursor = reopen(scope, stage.open, ctx, state.scope, state.snapshot)
                restore.finish()
                for text in dict.fromkeys(restore.warnings):
                    warnings.warn(text, CheckpointWarning, stacklevel=3)
            except BaseException as error:
                cursor.close()
                if was_closed:
                    self._running.close()
                if isinstance(error, StopIteration):
                    raise RuntimeError("a function in the pipeline raised StopIteration") from error
                raise
            self._elements, self._ended = _NOT_OPEN, False
            snapshot = None if state.snapshot is None else cursor.snapshot()
            self._at = (state.position, snapshot, _Stream(stage, scope, state.epoch))
            self._use(cursor)
        for text in dict.fromkeys(restore.changes):
            log.warning("restored with adapt=True: %s", text)

    def _pipeline_for(self, state: State, restore: Restore) -> tuple[Stage, Scope]:
        """The pipeline that a state is to be restored into, described afresh."""
        own, current = self._own.stage, self._at[2].stage
        scope = Scope(own, functions=True)
        if restore.adapt or scope.packed == state.scope.packed or (state.dataset is None and current is own):
            return own, scope
        saved = locate(state.scope.node, None, ())
        found = next(differences(saved, scope.node), None)
        if found is None:
            return own, scope
        if state.dataset is None:
            adopted = Scope(current, functions=True)
            return (own, scope) if any(differences(saved, adopted.node)) else (current, adopted)
        try:
            stage = unpack_pipeline(state.dataset, functions_of(own) + functions_of(current))
        except MismatchError as error:
            raise MismatchError(f"cannot restore: {found.text}, and {error}") from None
        restore.warnings.append(
            f"{found.text}. The state is standalone, so the iterator goes on with the saved dataset."
        )
        return stage, Scope(stage, functions=True)

    # For `Loader`.

    def _go_to_start(self, stream: _Stream) -> None:
        with self._lock:
            self._revive()
            self._elements, self._ended = _NOT_OPEN, False
            self._at = (0, None, stream)
            self._use(Nothing())

    @property
    def _epoch(self) -> int:
        return self._at[2].epoch

    def _start_next_epoch(self) -> None:
        stream = self._at[2]
        self._go_to_start(stream._replace(epoch=stream.epoch + 1))

    def _has_ended(self) -> bool:
        """Look for the next element, and keep it for `next`. Not to be followed by `advance`."""
        with self._lock:
            try:
                while (element := next(self._elements, END)) is END:
                    if not self._proceed():
                        return True
                self._elements = chain([element], self._running.cursor.elements)
            except BaseException as error:
                self._elements = _NOT_OPEN
                self._recover(error)
                raise
        return False

"""The public iterator."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any, Self

from ckptds.codec.envelope import BytesLike
from ckptds.core import checks
from ckptds.core.context import Restore, log
from ckptds.core.cursor import END
from ckptds.core.description import Scope
from ckptds.core.diff import Severity, differences
from ckptds.core.reading import locate
from ckptds.core.runner import Runner, Stream, raised_here
from ckptds.core.stage import Stage
from ckptds.errors import CheckpointWarning, MismatchError, OutOfRangeError
from ckptds.state.blob import State, read_state, write_state
from ckptds.state.wrapping import functions_of, pack_pipeline, unpack_pipeline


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

    def __init__(
        self, stage: Stage, as_dataset: Callable[[Stage], Any], epoch: int = 0, on_end: Callable[[], None] | None = None
    ) -> None:
        for each in stage.walk():
            _ = each.fingerprints  # Now, before the functions have run and changed what they capture.
        self._stage = stage
        self._first_epoch = epoch
        self._on_end = on_end
        self._runner = Runner(Stream(stage, Scope(stage, functions=True), epoch), as_dataset)
        weakref.finalize(self, self._runner.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            for element in self._runner.elements:
                return element
        except ValueError as error:
            if not raised_here(error):  # Otherwise another thread is in the generator.
                raise
        if (element := self._runner.next()) is not END:
            return element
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
        return self._runner.at[0]

    def advance(self, n: int) -> int:
        """Skip up to `n` elements, and say how many. With random access this takes constant time.

        >>> it = iter(Dataset.range(10**12).shuffle())
        >>> it.advance(10**11)
        100000000000
        """
        return self._runner.advance(checks.natural("advance: n", n))

    def save_state(self, *, standalone: bool = False) -> bytes:
        """The position just after the last element handed out. It is safe in a signal handler and from any thread.

        With `standalone=True` the blob also holds the dataset, so that `ckptds.resume` needs nothing else.
        """
        position, snapshot, (stage, scope, epoch) = self._runner.at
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
        self._on_end = None
        self._runner.go_to((0, None, Stream(self._stage, Scope(self._stage, functions=True), self._first_epoch)))

    def close(self) -> None:
        """Stop every thread, process and file. The position can still be saved; `restore_state` and `reset` reopen."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<DatasetIterator at position {self.position} of {self._runner.at[2].stage!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a DatasetIterator cannot be pickled or copied. Store the bytes that save_state() gives.")

    def _restore(self, state: State, restore: Restore) -> None:
        def warn() -> None:
            for text in dict.fromkeys(restore.warnings):
                warnings.warn(text, CheckpointWarning, stacklevel=5)

        stream = Stream(*self._pipeline_for(state, restore), state.epoch)
        self._runner.restore((state.position, state.snapshot, stream), state.scope, restore, warn)
        self._on_end = None
        for text in dict.fromkeys(restore.changes):
            log.warning("restored with adapt=True: %s", text)

    def _pipeline_for(self, state: State, restore: Restore) -> tuple[Stage, Scope]:
        """The pipeline that a state is to be restored into, described afresh."""
        own, current = self._stage, self._runner.at[2].stage
        scope = Scope(own, functions=True)
        if restore.adapt or scope.packed == state.scope.packed or (state.dataset is None and current is own):
            return own, scope
        saved = locate(state.scope.node, None, ())
        found = list(differences(saved, scope.node))
        if not found:
            return own, scope
        if state.dataset is None:
            adopted = Scope(current, functions=True)
            return (own, scope) if any(differences(saved, adopted.node)) else (current, adopted)
        try:
            stage = unpack_pipeline(state.dataset, functions_of(own) + functions_of(current))
        except MismatchError as error:
            fatal = any(each.severity is Severity.FATAL for each in found)
            hint = "" if fatal else " To go on with this pipeline instead, pass adapt=True."
            raise MismatchError(f"cannot restore: {found[0].text}, and {error}{hint}") from None
        restore.warnings.append(
            f"{found[0].text}. The state is standalone, so the iterator goes on with the saved dataset."
        )
        return stage, Scope(stage, functions=True)

"""The public iterator."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Self

from ckptds.codec.envelope import BytesLike
from ckptds.common import checks
from ckptds.common.generics import T
from ckptds.common.messages import log
from ckptds.errors import CheckpointWarning, MismatchError, OutOfRangeError
from ckptds.kernel.context import Restore
from ckptds.kernel.description import Scope
from ckptds.kernel.profiling import Profile, Profiler
from ckptds.kernel.snapshot import RecentMarks
from ckptds.kernel.stage import Stage, look_at_functions
from ckptds.kernel.stations import locate
from ckptds.observing.waits import RestoreWatch, StallWatch
from ckptds.plans.fusing import Fusing
from ckptds.plans.old_files.hook import OldFiles
from ckptds.plans.witnessing import recorder_for
from ckptds.restoring.diff import Severity, differences
from ckptds.restoring.runner import Place, Runner, Stream, raised_here
from ckptds.state.blob import State, read_state, write_state
from ckptds.state.recording import recorded
from ckptds.state.wrapping import functions_of, pack_pipeline, unpack_pipeline

if TYPE_CHECKING:
    from ckptds.observing.stats import Stats


@recorded
class DatasetIterator(Generic[T]):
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
        self,
        stage: Stage,
        as_dataset: Callable[[Stage], Any],
        epoch: int = 0,
        on_end: Callable[[], None] | None = None,
        *,
        profile: bool = False,
    ) -> None:
        look_at_functions(stage)
        self._stage = stage
        self._first_epoch = epoch
        self._on_end = on_end
        self._recent_marks: RecentMarks = {}
        stream = Stream(stage, Scope(stage, functions=True), epoch)
        self._profile = Profile.of(stage) if profile else None
        hooks = (OldFiles(), *([Profiler(self._profile)] if profile else []), Fusing())
        self._runner = Runner(stream, as_dataset, hooks, make_recorder=recorder_for)
        self._watch = StallWatch(self._runner)
        weakref.finalize(self, self._runner.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while True:
            try:
                for element in self._runner.elements:
                    return element  # type: ignore[no-any-return]  # A cast would cost a call.
            except ValueError as error:
                if not raised_here(error):  # Otherwise another thread is in the generator.
                    raise
            if not self._watch.renew():
                break
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end()
        raise StopIteration

    def get_next(self) -> T:
        """The next element. At the end it raises `OutOfRangeError`, which is no `StopIteration`.

        >>> iter(Dataset.range(3)).get_next()
        0
        """
        for element in self:
            return element
        raise OutOfRangeError(f"the dataset has ended, after {self.position} elements")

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

        Args:
            standalone: Store the dataset too, so that `ckptds.resume` needs nothing else.

        >>> type(iter(Dataset.range(3)).save_state())
        <class 'bytes'>
        """
        return self._state_at(self._runner.at, standalone)

    def _state_at(self, place: Place, standalone: bool = False) -> bytes:
        position, snapshot, (stage, scope, epoch, witness) = place
        dataset = pack_pipeline(stage) if standalone else None
        return write_state(State(scope, epoch, position, snapshot, dataset, witness), self._recent_marks)

    def restore_state(self, blob: BytesLike, *, adapt: bool = False, verify: bool = True) -> None:
        """Go to a saved position. If that fails, the iterator stays where it was.

        A blob from another pipeline or other data is a `MismatchError`, and a changed function a `CheckpointWarning`.
        A standalone blob of another dataset takes the iterator to that dataset's stream, with a warning.

        Args:
            blob: What `save_state` returned, as any bytes-like object.
            adapt: Accept a deliberate change, such as another batch size, count, mixture, map or filter.
            verify: Make the run's first few rows again, to notice functions that now give other values. Turn it off
                where a cold start is costly, or where results differ in their last bits between machines.

        >>> it = iter(Dataset.range(6).batch(2))
        >>> next(it)
        array([0, 1])
        >>> later = iter(Dataset.range(6).batch(4))
        >>> later.restore_state(it.save_state(), adapt=True)
        >>> next(later)
        array([2, 3, 4, 5])
        """
        verify = checks.flag("restore_state: verify", verify)
        self._restore(read_state(blob), Restore(adapt=checks.flag("restore_state: adapt", adapt), verify=verify))

    def stats(self) -> Stats:
        """What each source of a mixture has given and, with `profile=True`, where the time has gone.

        It prints as a table, and may be called from any thread.

        >>> ds = Dataset.sample_from_datasets({"web": Dataset.range(4).repeat(), "code": Dataset.range(100)})
        >>> it = iter(ds)
        >>> it.advance(20)
        20
        >>> web = it.stats().sources["web"]
        >>> web.elements, web.epochs
        (10, 2.5)
        """
        from ckptds.observing.stats import stats_at

        return stats_at(self._runner.at, self._profile)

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
                warnings.warn(text, CheckpointWarning, stacklevel=6)

        adapt = restore.adapt
        stream = Stream(*self._pipeline_for(state, restore), state.epoch, state.witness)
        with RestoreWatch(self._runner):
            self._runner.restore((state.position, state.snapshot, stream), state.scope, restore, warn)
        self._on_end = None
        for text in dict.fromkeys(restore.changes):
            log.warning("restored with %s: %s", "adapt=True" if adapt else "a change that lies ahead", text)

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

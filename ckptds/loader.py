"""`Loader`: a dataset as trainers expect it, one epoch a pass."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

from ckptds.codec.envelope import BytesLike
from ckptds.core import checks
from ckptds.core.cursor import END
from ckptds.core.runner import Place
from ckptds.core.stage import stage_of
from ckptds.dataset import Dataset
from ckptds.errors import CheckpointError, CorruptBlobError
from ckptds.ops.distributing import knows_only_some_parts
from ckptds.state.blob import State, write_state
from ckptds.state.merging import merge_states

if TYPE_CHECKING:
    from ckptds.integrations.lightning import Fit

STATE_KEY = "ckptds_state"


class Loader:
    """Counts epochs. Each pass goes on from where the last one stopped, and ends with its epoch.

    `gather` takes this rank's state and returns those of all ranks. A distributed `partitioned` pipeline needs it,
    since each rank knows only its own parts. `adapt` is the default for restores, for trainers that make the call.

    >>> loader = ckptds.Loader(Dataset.range(4).batch(2))
    >>> for _ in range(2):
    ...     print(loader.epoch, [batch.tolist() for batch in loader])
    0 [[0, 1], [2, 3]]
    1 [[0, 1], [2, 3]]
    """

    def __init__(
        self, ds: Dataset, *, gather: Callable[[bytes], list[bytes]] | None = None, adapt: bool = False
    ) -> None:
        stage = stage_of("Loader: ds", ds)
        self._partial = knows_only_some_parts(stage)
        self._gather = checks.optional(checks.function)("Loader: gather", gather)
        self._adapt = checks.flag("Loader: adapt", adapt)
        self._dataset = ds
        self._batches = ds.iterator()  # Not `_iterator`, which Lightning sets to None on any loader.
        self._restores = 0
        self._fit: Fit | None = None

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        if in_lightning(caller) or self._fit:
            from ckptds.integrations.lightning import begin_pass

            return begin_pass(self, caller)
        return Pass(self)

    def __len__(self) -> int:
        """The number of batches in a whole epoch. It is a `TypeError` if that is not known."""
        return len(self._dataset)

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch that the next batch comes from. To find that out, the loader may read the batch and keep it."""
        if self._fit and (unused := self._fit.first_unused()):
            return unused[2].epoch
        return self._batches._runner.at[2].epoch + self._epoch_has_ended()

    def save_state(self) -> bytes:
        """The epoch and the position in it, for all ranks. With `gather`, every rank must make this call."""
        if not self._partial:
            return self._own_state()
        if self._gather is None:
            raise CheckpointError(
                "cannot save: this rank knows only its own parts of partitioned, and a trainer may keep one rank's "
                "state alone. Give the Loader gather=, a function from this rank's state to the list of all ranks' "
                "states, or use ckptds.integrations.torch.TorchLoader."
            )
        return merge_states(self._gather(self._own_state()))

    def restore_state(self, blob: BytesLike, *, adapt: bool | None = None) -> None:
        """Go to a saved epoch and position, as `DatasetIterator.restore_state` does."""
        if isinstance(blob, Mapping):
            raise TypeError("restore_state takes the bytes of save_state(). Pass a state_dict() to load_state_dict.")
        self._batches.restore_state(blob, adapt=self._adapt if adapt is None else adapt)
        self._restores += 1
        if self._fit:
            self._fit.forget_unused()

    def state_dict(self) -> dict[str, Any]:
        """`save_state()` under one fixed key."""
        if not self._fit and _lightning_is_collecting_states():
            raise CheckpointError(
                "cannot save: Lightning reads this Loader through a wrapper, which hides what it has read ahead. "
                "Hand the Loader itself to the Trainer, and change batches with Dataset.map."
            )
        return {STATE_KEY: self.save_state()}

    def load_state_dict(self, state_dict: Mapping[str, Any], *, adapt: bool | None = None) -> None:
        """`restore_state` of what `state_dict()` gave."""
        if not isinstance(state_dict, Mapping) or STATE_KEY not in state_dict:
            found = list(state_dict) if isinstance(state_dict, Mapping) else type(state_dict).__name__
            raise CorruptBlobError(f"a Loader's state_dict has the key {STATE_KEY!r}, but got {found}")
        self.restore_state(state_dict[STATE_KEY], adapt=adapt)

    def close(self) -> None:
        """Stop every thread, process and file. The state can still be saved, and a restore opens the loader again."""
        self._batches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._dataset!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Loader cannot be pickled or copied. Store its state_dict(), and make one in each process.")

    # For `Pass` and the integrations.

    def _convert(self, batch: Any) -> Any:
        """What a pass yields for a batch of the dataset."""
        return batch

    def _epoch_has_ended(self) -> bool:
        """Whether the iterator stands after its last batch. Asking leaves the state as it is, so one rank may ask."""
        position, _, stream = self._batches._runner.at
        with contextlib.suppress(Exception):  # Then the epoch has not ended, and the pass will meet the error itself.
            return position > 0 and not stream.stage.endless and self._batches._runner.has_ended()
        return False

    def _own_state(self) -> bytes:
        """This rank's state, before any batch that the trainer has fetched but not used."""
        unused = self._fit and self._fit.first_unused()
        return _blob_at(unused) if unused else self._batches.save_state()

    def _go_back(self, place: Place) -> None:
        self._batches.restore_state(_blob_at(place))


class Pass:
    """One pass over a loader. It is no generator, since after an error a generator would seem to have ended."""

    def __init__(self, loader: Loader, on_batch: Callable[[Place], None] | None = None) -> None:
        self.ended = False
        self._loader = loader
        self._on_batch = on_batch
        self._reading: tuple[int, int] | None = None
        """The loader's count of restores and its epoch, at the last batch. A restore begins the pass anew."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loader, batches = self._loader, self._loader._batches
        while not self.ended:
            place = position, _, stream = batches._runner.at
            reading = loader._restores, stream.epoch
            begun = self._reading is not None and self._reading[0] == loader._restores
            if begun and self._reading != reading:  # Another pass has finished the epoch.
                break
            if (batch := next(batches, END)) is END:
                batches._runner.start_next_epoch()
                self.ended = begun or position == 0
                continue
            try:
                batch = loader._convert(batch)
            except BaseException:
                loader._go_back(place)
                raise
            self._reading = reading
            if self._on_batch:
                self._on_batch(place)
            return batch
        self.ended = True
        raise StopIteration


def _blob_at(place: Place) -> bytes:
    position, snapshot, stream = place
    return write_state(State(stream.scope, stream.epoch, position, snapshot))


def in_lightning(frame: FrameType) -> bool:
    """Lightning tells a loader neither that it reads ahead nor that it resumes, so the loader looks at who calls."""
    return str(frame.f_globals.get("__name__")).startswith(("lightning.pytorch.", "pytorch_lightning."))


def _lightning_is_collecting_states() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not (in_lightning(frame) and frame.f_code.co_name == "_state_dicts"):
        frame = frame.f_back
    return frame is not None

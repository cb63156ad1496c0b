"""`Loader`: a dataset as trainers expect it, one epoch a pass."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from ckptds.codec.envelope import BytesLike
from ckptds.core import checks
from ckptds.core.stage import stage_of
from ckptds.dataset import Dataset
from ckptds.errors import CheckpointError, CorruptBlobError
from ckptds.ops.distributing import knows_only_some_parts
from ckptds.state.merging import merge_states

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
        self._partial = knows_only_some_parts(stage_of("Loader: ds", ds))
        self._gather = checks.optional(checks.function)("Loader: gather", gather)
        self._adapt = checks.flag("Loader: adapt", adapt)
        self._dataset = ds
        self._iterator = ds.iterator()
        self._restores = 0

    def __iter__(self) -> Iterator[Any]:
        iterator, restores = self._iterator, -1
        while True:
            if restores != self._restores:  # A trainer may restore after it has begun a pass.
                self._leave_ended_epoch()
                restores, epoch = self._restores, iterator._epoch
            if iterator._epoch != epoch:
                return
            try:
                batch = next(iterator)
            except StopIteration:
                iterator._start_next_epoch()
                return
            yield batch

    def __len__(self) -> int:
        """The number of batches in a whole epoch. It is a `TypeError` if that is not known."""
        return len(self._dataset)

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch that the next batch comes from. To find that out, the loader may read the batch."""
        with contextlib.suppress(Exception):  # The epoch has not ended, and the pass will meet the error itself.
            self._leave_ended_epoch()
        return self._iterator._epoch

    def _leave_ended_epoch(self) -> None:
        if self._iterator.position and self._iterator._has_ended():
            self._iterator._start_next_epoch()

    def save_state(self) -> bytes:
        """The epoch and the position in it, for all ranks. With `gather`, every rank must make this call."""
        blob = self._iterator.save_state()
        if not self._partial:
            return blob
        if self._gather is None:
            raise CheckpointError(
                "cannot save: this rank knows only its own parts of partitioned, and a trainer may keep one rank's state "
                "alone. Give the Loader gather=, a function from this rank's state to the list of all ranks' states."
            )
        return merge_states(self._gather(blob))

    def restore_state(self, blob: BytesLike, *, adapt: bool | None = None) -> None:
        """Go to a saved epoch and position, as `DatasetIterator.restore_state` does."""
        self._iterator.restore_state(blob, adapt=self._adapt if adapt is None else adapt)
        self._restores += 1

    def state_dict(self) -> dict[str, Any]:
        """`save_state()` under one fixed key."""
        return {STATE_KEY: self.save_state()}

    def load_state_dict(self, state_dict: Mapping[str, Any], *, adapt: bool | None = None) -> None:
        if not isinstance(state_dict, Mapping) or STATE_KEY not in state_dict:
            found = list(state_dict) if isinstance(state_dict, Mapping) else type(state_dict).__name__
            raise CorruptBlobError(f"a Loader's state_dict has the key {STATE_KEY!r}, but got {found}")
        self.restore_state(state_dict[STATE_KEY], adapt=adapt)

    def close(self) -> None:
        """Stop every thread, process and file."""
        self._iterator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self._dataset!r})"

"""`Loader`: a dataset as trainers expect it, one epoch a pass."""

from __future__ import annotations

import gc
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any, Generic, Protocol, Self

from ckptds.codec.envelope import BytesLike
from ckptds.common import checks
from ckptds.common.callers import hook, stack
from ckptds.common.generics import T
from ckptds.common.spellings import refusing_foreign_names
from ckptds.dataset import Dataset
from ckptds.errors import CheckpointError, CheckpointWarning, CorruptBlobError, MismatchError
from ckptds.kernel.cursor import END
from ckptds.kernel.description import Node
from ckptds.kernel.stage import Stage, stage_of
from ckptds.observing.stats import Stats, stats_at
from ckptds.ops.counting import Take
from ckptds.plans.ranks import RepeatOnEachRank, knows_only_some_parts
from ckptds.restoring.runner import Place
from ckptds.state.blob import read_state
from ckptds.state.merging import merge_states

STATE_KEY = "ckptds_state"

_CYCLED = (
    "itertools.cycle repeats a loader's first pass from memory, which no state can bring back. Use a generator "
    "instead: while True: yield from loader."
)


class Trainer(Protocol):
    """What an integration puts in `Loader._trainer` while a framework that fetches ahead is training on the loader."""

    def on_iter(self, loader: Loader, caller: FrameType) -> Iterator[Any]:
        """What `iter(loader)` returns, whoever calls it."""

    def first_unused(self) -> Place | None:
        """Where the loader stood before the first batch that has been fetched but not trained on."""

    def forget_unused(self) -> None:
        """The loader has been moved."""


class Loader(Generic[T]):
    """Counts epochs. Each pass goes on from where the last one stopped, and ends with its epoch.

    Args:
        ds: The batches of one epoch.
        steps_per_epoch: Make an epoch this many batches. Each goes on through the data, which repeats when it ends.
        gather: Takes this rank's state and returns those of all ranks. A distributed `partitioned` pipeline needs it,
            since each rank knows only its own parts.
        adapt: The default for restores, for trainers that make the call.
        verify: The same for the check of what functions do, as in `DatasetIterator.restore_state`.
        profile: Time each stage, for `stats`.

    >>> loader = ckptds.Loader(Dataset.range(4).batch(2))
    >>> for _ in range(2):
    ...     print(loader.epoch, [batch.tolist() for batch in loader])
    0 [[0, 1], [2, 3]]
    1 [[0, 1], [2, 3]]
    >>> loader = ckptds.Loader(Dataset.range(3), steps_per_epoch=2)
    >>> list(loader), list(loader)
    ([0, 1], [2, 0])
    """

    @refusing_foreign_names
    def __init__(
        self,
        ds: Dataset[T],
        *,
        steps_per_epoch: int | None = None,
        gather: Callable[[bytes], list[bytes]] | None = None,
        adapt: bool = False,
        verify: bool = True,
        profile: bool = False,
    ) -> None:
        self._stage = stage = stage_of("Loader: ds", ds)
        self._partial = knows_only_some_parts(stage)
        self._steps: int | None = checks.optional(checks.positive)("Loader: steps_per_epoch", steps_per_epoch)
        self._gather = checks.optional(checks.function)("Loader: gather", gather)
        self._adapt = checks.flag("Loader: adapt", adapt)
        self._verify = checks.flag("Loader: verify", verify)
        self._dataset: Dataset[Any] = ds  # A subclass may convert its elements.
        self._stream = Dataset(RepeatOnEachRank(stage, None)) if self._steps and not stage.facts.endless else ds
        # Not `_iterator`, which Lightning sets to None on any loader.
        self._batches = self._stream.iterator(profile=checks.flag("Loader: profile", profile))
        self._restores = 0
        self._put_at = self._batches._runner.at
        """Where the loader was last put, as opposed to where reading has taken it since."""
        self._starts_over = not self._steps and _cuts_a_repeat_short(stage)
        self._trainer: Trainer | None = None

    def __iter__(self) -> Iterator[T]:
        caller = sys._getframe(1)
        on_iter = self._trainer.on_iter if self._trainer else hook("on_iter", caller)
        if on_iter and (hooked := on_iter(self, caller)):
            return hooked
        batches = self._begin_pass()
        batches.may_be_cycled = "cycle" in caller.f_code.co_names
        return batches

    def __len__(self) -> int:
        """The number of batches in a whole epoch. It is a `TypeError` if that is not known."""
        return self._steps or len(self._dataset)

    def __bool__(self) -> bool:
        return True

    @property
    def dataset(self) -> Dataset:
        """The dataset that the loader was given."""
        if on_dataset := hook("on_dataset", caller := sys._getframe(1)):
            on_dataset(self, caller)
        found: Dataset = vars(self).get("dataset", self._dataset)
        return found

    @dataset.setter
    def dataset(self, value: Any) -> None:
        """A subclass from before this name and `position` existed may use them for its own ends."""
        vars(self)["dataset"] = value

    @property
    def epoch(self) -> int:
        """The epoch that the next batch comes from. To find that out, the loader may read the batch and keep it."""
        return self._next_batch()[0]

    @property
    def position(self) -> int:
        """How many batches of `epoch` come before the next one."""
        found: int = vars(self)["position"] if "position" in vars(self) else self._next_batch()[1]
        return found

    @position.setter
    def position(self, value: int) -> None:
        vars(self)["position"] = value

    def advance(self, n: int) -> int:
        """Skip `n` batches, going on into later epochs, and say how many there were: fewer only if an epoch is empty.

        >>> loader = ckptds.Loader(Dataset.range(10))
        >>> loader.advance(23), loader.epoch, loader.position
        (23, 2, 3)
        """
        left = n = checks.natural("advance: n", n)
        self._give_back_unused()
        while (left := left - self._batches.advance(left)) and self._batches.position and not self._steps:
            self._batches._runner.start_next_epoch()
        self._moved()
        return int(n - left)

    def stats(self) -> Stats:
        """As `DatasetIterator.stats`. The times cover all epochs.

        >>> loader = ckptds.Loader(Dataset.range(4).batch(2), profile=True)
        >>> _ = list(loader), list(loader)
        >>> [(stage.op, stage.elements) for stage in loader.stats()]
        [('range', 8), ('batch', 4)]
        """
        return stats_at(self._first_unused() or self._batches._runner.at, self._batches._profile)

    def reset(self) -> None:
        """Go back to the start of epoch 0."""
        self._batches.reset()
        self._restores += 1
        self._moved()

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

    def restore_state(self, blob: BytesLike, *, adapt: bool | None = None, verify: bool | None = None) -> None:
        """Go to a saved epoch and position, as `DatasetIterator.restore_state` does.

        Args:
            blob: What `save_state` returned.
            adapt: Accept a deliberate change to the pipeline. The default is the loader's.
            verify: Check that the functions still give the same first rows. The default is the loader's.

        >>> first, later = ckptds.Loader(Dataset.range(3)), ckptds.Loader(Dataset.range(3))
        >>> first.advance(4)
        4
        >>> later.restore_state(first.save_state())
        >>> later.epoch, list(later)
        (1, [1, 2])
        """
        if isinstance(blob, Mapping):
            raise TypeError("restore_state takes the bytes of save_state(). Pass a state_dict() to load_state_dict.")
        adapt, verify = self._adapt if adapt is None else adapt, self._verify if verify is None else verify
        try:
            self._batches.restore_state(blob, adapt=adapt, verify=verify)
        except MismatchError as error:
            saved = read_state(blob).scope.node
            if not _repeats(self._stage) and _repeats(saved) != _repeats(self._stream._stage):
                error.add_note(
                    "steps_per_epoch adds a repeat, so a Loader must have it if and only if the saved one did."
                )
            raise
        self._restores += 1
        self._moved()

    def state_dict(self) -> dict[str, Any]:
        """`save_state()` under one fixed key."""
        for caller in stack(sys._getframe(1)):
            on_state_dict = hook("on_state_dict", caller)
            if on_state_dict and (instead := on_state_dict(self, caller)) is not None:
                return dict(instead)
        return {STATE_KEY: self.save_state()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, adapt: bool | None = None, verify: bool | None = None
    ) -> None:
        """Go to a saved epoch and position, as `restore_state` does.

        Args:
            state_dict: What `state_dict()` returned.
            adapt: Accept a deliberate change to the pipeline. The default is the loader's.
            verify: Check that the functions still give the same first rows. The default is the loader's.

        >>> loader = ckptds.Loader(Dataset.range(3))
        >>> checkpoint = {"data": loader.state_dict()}
        >>> list(loader), loader.epoch
        ([0, 1, 2], 1)
        >>> loader.load_state_dict(checkpoint["data"])
        >>> loader.epoch
        0
        """
        if not isinstance(state_dict, Mapping) or STATE_KEY not in state_dict:
            found = list(state_dict) if isinstance(state_dict, Mapping) else type(state_dict).__name__
            raise CorruptBlobError(f"a loader's state_dict has the key {STATE_KEY!r}, but got {found}")
        self.restore_state(state_dict[STATE_KEY], adapt=adapt, verify=verify)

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

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """`isinstance` reads this. It is how a loader notices a framework that checks its class and then ignores it."""
        if on_isinstance := hook("on_isinstance", caller := sys._getframe(1)):
            on_isinstance(self, caller)
        return type(self)

    # For subclasses to override.

    def _begin_pass(self, on_batch: Callable[[Place], None] | None = None) -> Pass:
        """A pass that moves the loader. A framework may begin one that it never reads."""
        return Pass(self, on_batch)

    def _pass_aside(self, blob: bytes | None = None) -> Iterator[Any]:
        """A pass that leaves the loader where it is: from the state `blob`, or else epoch 0 from its start."""
        aside = Loader(self._dataset, steps_per_epoch=self._steps, verify=False)
        aside._starts_over = False
        if blob is not None:
            aside.restore_state(blob)
        return map(self._convert, Pass(aside))

    def _convert(self, batch: Any) -> Any:
        """What a pass yields for a batch of the dataset."""
        return batch

    # For `Pass` and the integrations.

    def _counts(self, place: Place) -> tuple[int, int]:
        """The loader's epoch at a place, and the number of its batches before that."""
        position, _, stream = place
        return divmod(position, self._steps) if self._steps else (stream.epoch, position)

    def _next_batch(self) -> tuple[int, int]:
        """The epoch of the next batch, and its number in it. Asking leaves the state as it is, so one rank may ask."""
        if unused := self._first_unused():
            return self._counts(unused)
        runner = self._batches._runner
        epoch, position = self._counts(runner.at)
        if position and not self._steps and not runner.at[2].stage.facts.endless and runner.has_ended():
            return epoch + 1, 0
        return epoch, position

    def _has_only_the_end_left_of(self, epoch: int) -> bool:
        """Whether it stands just after that epoch's last batch, so that its next pass is the next epoch's."""
        if not self._steps and self._counts(self._batches._runner.at)[0] != epoch:
            return False
        with suppress(Exception):  # The loop will raise it.
            return self._next_batch() == (epoch + 1, 0)
        return False

    def _first_unused(self) -> Place | None:
        return self._trainer.first_unused() if self._trainer else None

    def _give_back_unused(self) -> None:
        if self._trainer and (place := self._trainer.first_unused()):
            self._go_back(place)
            self._trainer.forget_unused()

    def _own_state(self) -> bytes:
        """This rank's state, before any batch that the trainer has fetched but not used."""
        unused = self._first_unused()
        return self._batches._state_at(unused) if unused else self._batches.save_state()

    def _go_back(self, place: Place) -> None:
        self._batches._runner.go_to(place)

    def _moved(self) -> None:
        self._put_at = self._batches._runner.at
        if self._trainer:
            self._trainer.forget_unused()

    def _has_moved(self) -> bool:
        """Whether the loader has left the start, or the state that it was last given."""
        now = self._counts(self._batches._runner.at)
        return now != (self._counts(self._put_at) if self._restores else (0, 0))

    def _is_one_ranks_share(self) -> bool:
        return any(stage.op in ("distribute", "shard") for stage in self._stage.walk())

    def _warn_of_starting_over(self) -> None:
        self._starts_over = False
        warnings.warn(
            "Loader: each epoch starts this pipeline over, so take(n) after repeat() reads the start of the data again "
            "and may never reach the rest. Leave take(n) out and use Loader(ds, steps_per_epoch=n), whose epochs go on "
            "through the data.",
            CheckpointWarning,
            stacklevel=3,
        )


def _repeats(pipeline: Stage | Node) -> bool:
    return any(each.op == "repeat" for each in pipeline.walk())


def _cuts_a_repeat_short(stage: Stage) -> bool:
    """Whether what ends the pipeline's epochs is a `take` from data that repeats for ever."""
    if not any(isinstance(each, Take) for each in stage.walk()):
        return False  # Without asking for a length, which may have to open every file.
    while not stage.facts.endless and None in stage.inputs:
        if isinstance(stage, Take) and stage.input.facts.endless:
            return any(each.op in ("repeat", "partitioned") for each in stage.walk())
        stage = stage.inputs[None]
    return False


class Pass:
    """One pass over a loader. It is no generator, since after an error a generator would seem to have ended."""

    may_be_cycled = False
    """The code that began it names a `cycle`. Only then is it worth searching the heap for who holds it."""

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
            place = batches._runner.at
            epoch, position = loader._counts(place)
            reading = loader._restores, epoch
            begun = self._reading is not None and self._reading[0] == loader._restores
            if begun and self._reading != reading:  # The epoch has had its steps, or another pass has finished it.
                break
            if epoch and loader._starts_over:
                loader._warn_of_starting_over()
            if (batch := self._read(place)) is END:
                if loader._steps:  # The dataset is empty.
                    break
                batches._runner.start_next_epoch()
                self.ended = begun or position == 0
                continue
            self._reading = reading
            if self._on_batch:
                self._on_batch(place)
            return batch
        self.ended = True
        raise StopIteration

    def _read(self, place: Place) -> Any:
        """The batch after `place`, converted, or END. If converting it fails, the loader goes back to `place`."""
        loader = self._loader
        if self.may_be_cycled:
            self.may_be_cycled = False
            if any(type(holder) is itertools.cycle for holder in gc.get_referrers(self)):
                warnings.warn(_CYCLED, CheckpointWarning, stacklevel=3)
        try:
            return batch if (batch := next(loader._batches, END)) is END else loader._convert(batch)
        except BaseException:
            if loader._batches._runner.at is not place:
                loader._go_back(place)
            raise

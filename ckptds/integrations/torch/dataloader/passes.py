"""Torch's passes: each starts an epoch, except the first after a load. One that is left after a batch is a look."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ckptds.errors import CheckpointWarning
from ckptds.integrations.torch.dataloader.epochs import Epoch
from ckptds.integrations.torch.dataloader.order import length_of
from ckptds.integrations.torch.dataloader.setting_up import ADVICE
from ckptds.integrations.torch.dataloader.verifying import agrees_with
from ckptds.kernel.cursor import END
from ckptds.loader import Pass
from ckptds.restoring.runner import Place

if TYPE_CHECKING:
    from ckptds.integrations.torch.dataloader.loader import DataLoader

_SET_UP = (
    "the first batch of the restored epoch {}. The dataset, its transforms or collate_fn have changed, or the program "
    f"has set them up differently for this epoch. {ADVICE}"
)
_NOT_SET_UP = (
    "the first batch of the epoch before the restored one {}. The saved run had changed its dataset, its transforms or "
    f"collate_fn, and this one has not. {ADVICE}"
)
_LOOKS_IN_THE_LOOP = (
    "DataLoader: the program looks at a batch in every epoch. After the restore it was taken for one that looks only "
    "at its start, so the epochs from there on have other orders and draws than in an unbroken run. They repeat and "
    "lose no sample. To resume exactly, look with a second DataLoader of the dataset."
)
_OWN_EPOCHS = (
    "DataLoader: {} cuts an endless sampler into passes of its own, whose ends a state cannot see. A resumed run would "
    "start at epoch 0 with a whole pass. Use DataLoader itself, whose workers last from epoch to epoch too."
)
_LEFT_AFTER_A_SAVE = (
    "DataLoader: a state was saved after batch {} of a pass that the program has now left. A run that resumes from it "
    "would go on with that pass, unlike this one. After a loop that may not read the loader to its end, as with break "
    "or zip, call loader.end_epoch() before saving. For a look at one batch just before a save, use a second loader."
)
_EVALUATED = (
    "DataLoader: a pass without gradients, such as an evaluation, has counted as an epoch of the training loader. A "
    "run that resumes at loader.epoch would train for too few epochs. Evaluate with a second DataLoader of the dataset."
)
_NOTHING_LEFT = (
    "the DataLoader was restored to the last batch of an epoch, so its first pass is empty. To look at a batch, do so "
    "before the restore. If your loop counts its batches, call loader.end_epoch() after it and before saving."
)


class Passes:
    """What a loader remembers of its passes, to tell where the next one begins."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader: DataLoader[Any] = weakref.proxy(loader)  # A loader's workers stop as soon as it is dropped.
        self._source, self._runner = loader._source, loader._batches._runner
        self.reader: Callable[[], TorchPass | None] | None = None
        """A weak reference to the pass that has read the loader last."""
        self.saved_at: Place | None = None
        self._resume_at: Place | None = None
        """If the loader stands here, the next pass goes on with its epoch."""
        self._counts_epochs = False
        """The program asks for `epoch`, and so may have no count of its own."""
        self._has_trained = False
        """The last whole pass ended with gradients on."""
        self._looks_made = self.looks_due = 0
        """Looks that this process has made, and those that the saved run had made at its start besides."""
        self._doubted_look: int | None = None
        """If a look may have been wrongly given back: the number of the pass that would then be the next look."""
        self.adapts = False
        """The last load had adapt=True."""

    def epoch(self) -> int:
        self._counts_epochs = True
        return self._loader._next_batch()[0] - self._source.looks

    def position(self) -> int:
        is_dropped = self.reader is not None and self.reader() is None
        if is_dropped and (place := self._before_a_repeated_look()):
            return self._loader._counts(place)[1]
        return 0 if is_dropped and self.has_only_looked() else self._loader._next_batch()[1]

    def go_on_from_here(self) -> None:
        self._resume_at = self._runner.at

    def stand_at_a_look(self) -> None:
        self._resume_at, self.reader = None, lambda: None

    def is_at_a_look(self) -> bool:
        return self.reader is not None and self.reader() is None and self.has_only_looked()

    def advanced(self) -> None:
        place, source = self._runner.at, self._source
        number, position = self._loader._counts(place)
        at_end = position and not source.is_iterable and source.epoch(number).task(position) is None
        self._resume_at, self.looks_due = None if at_end else place, 0

    def end_epoch(self) -> None:
        self.looks_due = 0
        if self._loader._next_batch()[1]:
            self._leave_epoch(is_look=False)
            if reader := self.reader and self.reader():
                reader.ended = True

    def take_over(self, goes_on: bool) -> None:
        """A pass is about to read its first batch. It starts an epoch, unless the loader has just been put in one."""
        source, runner = self._source, self._runner
        self._give_back_a_repeated_look()
        place, put = runner.at, runner.at is self._resume_at
        number, position = self._loader._counts(place)
        epoch = source.epochs.get(number)
        is_told = epoch is not None and (put or place is self.saved_at or not position) and epoch.is_over()
        stays = epoch is None or (((put and goes_on) or not position) and not is_told)
        is_a_look_before_set_up = self.looks_due and put and source.set_up.awaits(source.outline())
        if not is_a_look_before_set_up and source.begin_pass(epoch is not None) and stays:
            self._check_set_up(epoch)
        if stays:
            if epoch:
                epoch.undo_second_set_up()
            runner.go_to(place)
            return
        if place is self.saved_at and self._loader._trainer is None and (self._counts_epochs or not is_told):
            warnings.warn(_LEFT_AFTER_A_SAVE.format(position), CheckpointWarning, stacklevel=3)
        self._leave_epoch(self.has_only_looked())

    def _check_set_up(self, epoch: Epoch | None) -> None:
        witness, warning = (epoch.witness, _SET_UP) if epoch else (self._source.set_up.recent, _NOT_SET_UP)
        if witness and not agrees_with(self._loader, witness, warning, self.adapts) and epoch:
            epoch.witness = ()

    def finish(self) -> None:
        self._source.end_pass()
        self._runner.start_next_epoch()
        had_trained, self._has_trained = self._has_trained, torch.is_grad_enabled()
        if had_trained and not self._has_trained and self._counts_epochs and self._loader._trainer is None:
            warnings.warn(_EVALUATED, CheckpointWarning, stacklevel=3)

    def _leave_epoch(self, is_look: bool) -> None:
        number, position = self._loader._counts(self._runner.at)
        self._source.epoch(number).leave(position)
        if is_look:
            self._source.count_look(number)
            self._looks_made += 1
            if number == self._doubted_look:
                warnings.warn(_LOOKS_IN_THE_LOOP, CheckpointWarning, stacklevel=4)
        self._runner.start_next_epoch()

    # Looks, as in `next(iter(loader))`.

    def expect_looks(self, at_each_start: int, has_looked: bool) -> None:
        """A state is about to be loaded, of a program that makes this many looks whenever it starts."""
        self._looks_made, self._doubted_look = self._looks_made + has_looked, None
        self.looks_due = max(at_each_start - self._looks_made, 0)

    def has_only_looked(self) -> bool:
        place = self._runner.at
        is_first = self._loader._counts(place)[1] == 1 and place is not self._resume_at
        return is_first and self._loader._trainer is None and length_of(self._loader) != 1

    def _before_a_repeated_look(self) -> Place | None:
        """Where a load put the loader, if all that has happened since is a look that the saved run made too."""
        place = self._runner.at
        if not self.looks_due or self._resume_at is None or self._loader._trainer or place is self.saved_at:
            return None
        number, position = self._loader._counts(self._resume_at)
        return self._resume_at if self._loader._counts(place) == (number, position + 1) else None

    def _give_back_a_repeated_look(self) -> None:
        """It must not cost the rest of the restored epoch."""
        if place := self._before_a_repeated_look():
            self._runner.go_to(place)
            self._resume_at, self.looks_due = self._runner.at, self.looks_due - 1
            number, position = self._loader._counts(place)
            if not position:
                self._source.forget(number)
                if number == self._source.looks + 1:  # After one epoch, a look in the loop is like one before it.
                    self._doubted_look = number + 1


class TorchPass(Pass):
    """It takes the loader over at its first batch, since a trainer may begin passes that it never reads."""

    _loader: DataLoader[Any]

    def __init__(self, loader: DataLoader[Any], on_batch: Callable[[Place], None] | None) -> None:
        super().__init__(loader, on_batch)
        self._goes_on = getattr(loader._trainer, "goes_on", True)
        self._has_begun = False
        for epoch in loader._source.epochs.values() if loader._trainer is None else ():
            epoch.note_iter()

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        if self.ended:
            raise StopIteration
        loader, passes = self._loader, self._loader._passes
        if is_first := not self._has_begun:
            loader._source.follow(loader)
            _warn_of_own_epochs(loader)
            passes.take_over(self._goes_on)
            self._has_begun, passes.reader = True, weakref.ref(self)
        elif passes.reader is None or passes.reader() is not self:
            raise RuntimeError(
                "another pass over this DataLoader has begun since this one's last batch, and a loader has only one "
                "position. For a loop inside the loop, or for zip, make a second DataLoader of the same dataset."
            )
        place = loader._batches._runner.at
        if (batch := self._read(place)) is END:
            self.ended = True
            passes.finish()
            raise StopIteration(*[_NOTHING_LEFT] if is_first and place[0] else [])
        if self._on_batch:
            self._on_batch(place)
        return batch


def _warn_of_own_epochs(loader: DataLoader[Any]) -> None:
    """For subclasses such as timm's `MultiEpochsDataLoader`, which keep one pass alive to spare starting workers."""
    kind, source = type(loader), loader._source
    has_own = all(not getattr(kind, name).__module__.startswith("ckptds.") for name in ("__iter__", "__len__"))
    if has_own and not source.is_iterable and source.sampling.length() is None:
        warnings.warn(_OWN_EPOCHS.format(kind.__name__), CheckpointWarning, stacklevel=3)

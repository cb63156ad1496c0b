"""What makes a `Loader` resume exactly under Lightning. These are the hooks that a `Trainer`'s calls set off.

Lightning's `state_dict` protocol is not enough for that:

- With no known length, its fetcher holds one batch more than has been trained on, and drops it when a pass is cut off.
- It does not load a loader's state from a checkpoint written at an epoch's end, nor after `estimated_stepping_batches`.
- Resumed after an epoch's last batch, it never counts the next epoch as begun, and so misreads later checkpoints.
- It counts an epoch that `max_steps`, `max_time` or `should_stop` cut short as a whole one.

No public hook runs between the restore of the loops and the first fetch, so this works on the fit loop itself.
"""

import sys
import warnings
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from types import FrameType
from typing import Any

from ckptds.common.callers import is_in, stack
from ckptds.common.extras import require_extra
from ckptds.errors import CheckpointError, CheckpointWarning
from ckptds.loader import Loader, Pass
from ckptds.restoring.runner import Place

if "pytorch_lightning" not in sys.modules:  # The same code, under its older name.
    require_extra("lightning", "lightning", "ckptds.integrations.lightning")

__all__: list[str] = []

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TUNERS = tuple(f"{package}.tuner" for package in _PACKAGES)

_MAX_UNUSED = 2
"""The batch in the training step, and the one fetched after it."""


def on_iter(loader: Loader, caller: FrameType) -> Iterator[Any]:
    """`iter(loader)`, when Lightning calls it or has been training on the loader."""
    frames = list(takewhile(lambda frame: is_in(frame, *_PACKAGES), stack(caller)))
    calls = _calls_of_loops(frames)
    fit = loader._trainer if isinstance(loader._trainer, Fit) else None
    if any(type(loop).__name__ in ("_EvaluationLoop", "_PredictionLoop") for loop, _ in calls):
        # The sanity check and limit_val_batches leave a pass unfinished, yet each run must see the same batches.
        return loader._pass_aside()
    loop = next((loop for loop, _ in calls if type(loop).__name__ == "_FitLoop"), None)
    if loop is None:
        if fit and fit.running:  # A callback's look at the data must not take batches from the training.
            return loader._pass_aside(loader._own_state())
        if fit:
            fit.end()
        return loader._begin_pass()
    if fit is None or fit.loop is not loop or loop._combined_loader is None:
        tuning = any(is_in(frame, *_TUNERS) for frame in frames)
        if fit:
            fit.end(undo=tuning and fit.tuning)  # A tuner sets the data up anew after each trial.
        else:
            _undo_a_look(loader)
        fit = loader._trainer = Fit(loader, loop, tuning)
        if (loop, "run") not in calls:
            _set_up_again_after_a_restore(loop)
    return fit.begin_pass()


def on_state_dict(loader: Loader, caller: FrameType) -> None:
    if caller.f_code.co_name == "_state_dicts" and not loader._trainer:
        raise CheckpointError(
            "cannot save: Lightning reads this Loader through a wrapper, which hides what it has read ahead. "
            "Hand the Loader itself to the Trainer, and change batches with Dataset.map."
        )


def _calls_of_loops(frames: list[FrameType]) -> list[tuple[Any, str]]:
    """The loops among these frames, and the methods that they are in."""
    return [
        (owner, frame.f_code.co_name)
        for frame in frames
        if ".loops." in frame.f_globals["__name__"] and (owner := frame.f_locals.get("self")) is not None
    ]


def _undo_a_look(loader: Loader) -> None:
    """Give back what a pass left unfinished before `fit` has taken, since Lightning counts on a whole first epoch."""
    place = loader._batches._runner.at
    epoch, position = loader._counts(place)
    if not position or place is loader._put_at:
        return
    if loader._counts(loader._put_at)[0] == epoch:
        loader._go_back(loader._put_at)
    elif loader._steps:
        loader._go_back(loader._put_at)
        loader.advance(place[0] - position - loader._put_at[0])
    else:
        loader._go_back((0, None, place[2]))


def _set_up_again_after_a_restore(loop: Any) -> None:
    """The data is being set up early, and the loop would not do that again once it has the checkpoint."""

    def on_load_checkpoint(state: dict[str, Any]) -> None:
        del loop.on_load_checkpoint
        loop._combined_loader = None
        loop.on_load_checkpoint(state)

    loop.on_load_checkpoint = on_load_checkpoint


class Fit:
    """One loader in one call of `Trainer.fit`. It is made when the loop first checks that the loader is iterable."""

    def __init__(self, loader: Loader, loop: Any, tuning: bool) -> None:
        if loop._combined_loader is not None:
            raise ValueError(
                "train_dataloader() has returned a new Loader in the middle of a fit, which would start the data "
                "again. With reload_dataloaders_every_n_epochs, keep one Loader and return it each time."
            )
        self.loader, self.loop, self.tuning = loader, loop, tuning
        self._start = loader._batches._runner.at
        restored = loop._loaded_from_state_dict and loop.trainer.ckpt_path is not None
        self._resuming = bool(restored and loop._combined_loader_states_to_load)
        if self._resuming:
            loop._restarting = True  # So that it loads the states. `_mend_progress` then sets this right.
        elif restored and loop.epoch_loop.batch_progress.total.processed:
            message = f"{loop.trainer.ckpt_path} holds no Loader's state, so the data does not resume with the model."
            warnings.warn(message, CheckpointWarning, stacklevel=1)
        self._pass: Pass | None = None
        self._unused: deque[Place] = deque(maxlen=_MAX_UNUSED)
        self._trained = 0
        self._steps_fetch = False

    @property
    def running(self) -> bool:
        return self.loop._data_fetcher is not None and self.loop.trainer.state.status == "running"

    @property
    def goes_on(self) -> bool:
        """Whether a pass that begins now is to go on with the epoch of a loaded state."""
        return not self._resuming or bool(self.loop.restarting)

    def on_iter(self, loader: Loader, caller: FrameType) -> Iterator[Any]:
        return on_iter(loader, caller)

    def end(self, *, undo: bool = False) -> None:
        """Leave the loader after the last batch that was trained on, or with `undo` where the fit found it."""
        self.loader._give_back_unused()
        if undo:
            self.loader._go_back(self._start)
        self.loader._moved()
        self.loader._trainer = None

    def begin_pass(self) -> Pass:
        if self.loop._combined_loader is None:  # Only the check.
            return Pass(self.loader)
        in_an_epoch = False
        if self._pass is None:
            if self._resuming:
                alone = len(self.loop._combined_loader.flattened) == 1
                renumbered = alone and getattr(self.loader, "_renumbered", False)
                _mend_progress(self.loop, alone and self.loader.position == 0 and not renumbered)
                in_an_epoch = self.loop.restarting
                if in_an_epoch and renumbered:  # By this count Lightning decides where the epoch ends.
                    now = self.loop.epoch_loop.batch_progress.current
                    now.ready = now.started = now.processed = now.completed = self.loader.position
            self._trained = self.loop.epoch_loop.batch_progress.total.processed
            # A training_step that takes dataloader_iter fetches for itself, any number of batches.
            self._steps_fetch = type(self.loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"
        elif not self._pass.ended:  # After an end, CombinedLoader may be cycling while it holds the last batch.
            self.loader._give_back_unused()
        if self.loop.trainer.overfit_batches and not in_an_epoch:  # Each epoch has the same batches.
            self.loader.reset()
        self._pass = self.loader._begin_pass(None if self._steps_fetch else self._fetched)
        return self._pass

    def _fetched(self, place: Place) -> None:
        self.first_unused()
        self._unused.append(place)

    def first_unused(self) -> Place | None:
        """Where the loader stood before the first batch that has been fetched, but whose step has not finished."""
        trained = self.loop.epoch_loop.batch_progress.total.processed
        for _ in range(min(trained - self._trained, len(self._unused))):
            self._unused.popleft()
        self._trained = trained
        return self._unused[0] if self._unused else None

    def forget_unused(self) -> None:
        self._unused.clear()


def _mend_progress(loop: Any, loader_at_edge: bool) -> None:
    """Turn the restored counters into one of the two forms that Lightning resumes well: inside an epoch, or between."""
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    now = batches.current
    if now.ready > now.processed:  # The step failed, and is taken again.
        now.ready = now.started = now.processed
        batches.total.ready = batches.total.started = batches.total.processed
        batches.is_last_batch = False
    begun = epochs.current.started
    between = not begun or epochs.current.ready > begun
    if not between and now.processed and (batches.is_last_batch or loader_at_edge):
        in_validation = epochs.current.processed < begun and now.completed == now.processed
        if in_validation and batches.is_last_batch and loop.epoch_loop._should_check_val_epoch():
            return  # Lightning finishes the epoch, and trains on nothing more in it.
        between = True
    for counts in (epochs.current, epochs.total):
        counts.ready = counts.started = begun
        counts.processed = counts.completed = begun if between else begun - 1
    if between and now.completed < now.processed:  # Saved in on_train_batch_end, before these were counted.
        batches.increment_completed()
        loop.epoch_loop._batches_that_stepped += 1
    loop._restarting = loop.epoch_loop.restarting = not between

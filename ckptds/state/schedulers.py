"""Noticing that a restored run will leave out the step that a scheduler takes at the end of each epoch."""

import warnings
from collections.abc import Mapping
from typing import Any

from ckptds.common.extras import is_a
from ckptds.errors import CheckpointWarning

_MISSED = (
    "the checkpoint was saved at the last batch of epoch {epoch}, and the scheduler {name!r} has taken {epoch} steps. "
    "The loader goes on with the next epoch, so code after the loop over its batches does not run for this one. If the "
    "scheduler is stepped there, move that code into the loop, before the save, under `if loader.position == 0:`, and "
    "run it once now. If it is stepped before the save, nothing is wrong."
)


def check_epoch_ends(objects: Mapping[str, Any]) -> None:
    """A scheduler that counts epochs is one behind a `Loader` that has just been restored to an epoch's last batch."""
    counts = {name: each.last_epoch for name, each in objects.items() if _counts_its_steps(each)}
    for loader in (each for each in objects.values() if hasattr(type(each), "_has_only_the_end_left_of")):
        for name, epoch in counts.items():
            is_idle = epoch + 1 in counts.values()  # Another has had its step, and this one is for a later phase.
            if not is_idle and loader._has_only_the_end_left_of(epoch):
                warnings.warn(_MISSED.format(epoch=epoch, name=name), CheckpointWarning, stacklevel=5)
                return


def _counts_its_steps(value: Any) -> bool:
    """Whether it is a torch scheduler, and has not been told its epoch, as by `step(epoch)`."""
    if not is_a(value, "torch.optim.lr_scheduler", "LRScheduler"):
        return False
    epoch = getattr(value, "last_epoch", None)
    return type(epoch) is int and getattr(value, "_step_count", epoch + 1) == epoch + 1

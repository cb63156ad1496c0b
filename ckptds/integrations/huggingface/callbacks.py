"""What a trainer's callbacks have counted, such as the evaluations without progress before an early stop."""

from collections import defaultdict
from typing import Any, TypeAlias

import transformers
from transformers.trainer_callback import ExportableState

States: TypeAlias = dict[str, Any]
"""As in `TrainerState.stateful_callbacks`: by class name, a callback's `state()` or a list of those."""


def _by_name(trainer: transformers.Trainer) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            found[type(callback).__name__].append(callback)
    return found


def states_of(trainer: transformers.Trainer) -> States:
    return {name: [each.state() for each in callbacks] for name, callbacks in _by_name(trainer).items()}


def restore_counts(trainer: transformers.Trainer, states: States) -> None:
    """The callbacks keep the arguments that this program has given them."""
    for name, callbacks in _by_name(trainer).items():
        saved = states.get(name, [])
        newest = saved[-len(callbacks) :] if isinstance(saved, list) else [saved]  # Each save adds to a list.
        for callback, state in zip(callbacks, newest, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def has_stopped_early(trainer: transformers.Trainer) -> bool:
    return any(
        each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
        for each in trainer.callback_handler.callbacks
        if isinstance(each, transformers.EarlyStoppingCallback)
    )

"""Hooks that speak up when Accelerate or `transformers.Trainer` is handed a plain loader, which neither can resume."""

import warnings
from types import FrameType

from ckptds.errors import CheckpointError, CheckpointWarning
from ckptds.loader import Loader

__all__: list[str] = []

_USE_THE_TRAINER = (
    "Use ckptds.integrations.huggingface.Trainer, or ResumeMixin for a subclass, with a Dataset of examples as "
    "train_dataset."
)


def on_isinstance(loader: Loader, caller: FrameType) -> None:
    """`Accelerator.prepare` asks what class the loader has, and then hands it back untouched."""
    if caller.f_code.co_name != "_prepare_one" or not caller.f_locals.get("first_pass"):
        return
    accelerator = caller.f_locals["self"]
    problems = []
    if accelerator.num_processes > 1 and not loader._is_one_ranks_share():
        problems.append("every rank gets the same batches")
    if not hasattr(loader, "_is_registered") and not any(each is loader for each in accelerator._custom_objects):
        problems.append("accelerator.save_state does not save its position unless it is registered")
    if problems and not vars(loader).get("_warned_of_prepare"):
        vars(loader)["_warned_of_prepare"] = True  # `prepare` asks several times.
        warnings.warn(
            f"accelerator.prepare leaves a ckptds loader as it is, so {', and '.join(problems)}. "
            "Use loader = ckptds.integrations.huggingface.prepare(accelerator, ds) instead.",
            CheckpointWarning,
            stacklevel=6,
        )


def on_iter(loader: Loader, caller: FrameType) -> None:
    is_training = "resume_from_checkpoint" in caller.f_locals
    if is_training and not loader._restores and not vars(loader).get("_warned_of_trainer"):
        vars(loader)["_warned_of_trainer"] = True
        warnings.warn(
            "transformers.Trainer neither saves nor restores a ckptds loader's position, so a resumed run starts the "
            f"data again. {_USE_THE_TRAINER}",
            CheckpointWarning,
            stacklevel=3,
        )


def on_dataset(loader: Loader, caller: FrameType) -> None:
    if caller.f_code.co_name == "prepare_data_loader" and not vars(loader).get("_warned_of_prepare"):
        vars(loader)["_warned_of_prepare"] = True
        warnings.warn(
            "accelerator.prepare builds a loader of its own from this DataLoader's arguments, which does not resume "
            "exactly. Give the DataLoader a DistributedSampler, and pass it to accelerator.register_for_checkpointing "
            "in place of prepare.",
            CheckpointWarning,
            stacklevel=3,
        )
    if caller.f_code.co_name == "skip_first_batches":
        raise CheckpointError(
            "cannot resume: skip_first_batches works on torch's DataLoader alone. In a loop of your own, restore the "
            f"loader's state or call loader.advance(batches). For transformers.Trainer: {_USE_THE_TRAINER}"
        )

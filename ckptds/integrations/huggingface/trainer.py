"""`transformers.Trainer`, with the data's position in each checkpoint."""

from __future__ import annotations

import copy
import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME

from ckptds.common import checks
from ckptds.common.extras import is_a
from ckptds.common.messages import log
from ckptds.dataset import Dataset
from ckptds.errors import CheckpointWarning, MismatchError
from ckptds.integrations.huggingface import callbacks
from ckptds.integrations.huggingface.folders import drop_aside, last_checkpoint, mend, put_aside, usual_name
from ckptds.integrations.huggingface.steps import ResumedEpoch, Steps, listed
from ckptds.observing.stats import Stats
from ckptds.ops.tables import table_of
from ckptds.state.generators import GlobalRandom
from ckptds.storage.atomic import AtomicFile

STATE_NAME = "ckptds.state"

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class ResumeMixin(_Base):
    """Makes a subclass of `transformers.Trainer` take a `Dataset` of examples, and resume at its position.

    Put it first among the bases. The trainer batches the examples, splits them among ranks and collates them as its
    arguments say, in the order that the dataset gives.

    Args:
        *arguments: Those of the other base, by position.
        **named: Those of the other base, by name.
        adapt: Accept a checkpoint from before a deliberate change, such as another global batch size or mixture.
        verify: On resuming, make the run's first examples again, and warn if the dataset's functions now give others.
        profile: Time each stage of the dataset, for `data_stats`.

    >>> class MyTrainer(ResumeMixin, transformers.Trainer): ...  # Or trl.SFTTrainer.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(ResumeMixin)]:
            raise TypeError(f"{cls.__name__} must list ResumeMixin first among its bases, or it has no effect")

    def __init__(
        self, *arguments: Any, adapt: bool = False, verify: bool = True, profile: bool = False, **named: Any
    ) -> None:
        self._loader_options = {
            "adapt": checks.flag("Trainer: adapt", adapt),
            "verify": checks.flag("Trainer: verify", verify),
            "profile": checks.flag("Trainer: profile", profile),
        }
        self._steps: Steps | None = None
        self._checkpoint: Any = None
        self._resumed_epoch: ResumedEpoch | None = None
        self._owes_an_evaluation = False
        self._generators_before_step: dict[str, Any] | None = None
        bases = type(self).__mro__[type(self).__mro__.index(ResumeMixin) + 1 :]
        _check_bases(type(self), bases)
        self._is_trl = any(base.__module__.startswith("trl.") for base in bases)
        if not self._is_trl:
            super().__init__(*arguments, **named)
            return
        from ckptds.integrations.huggingface.trl import StandIn, for_trl

        arguments, named = for_trl(super().__init__, arguments, named)
        super().__init__(*arguments, **named)
        if isinstance(self.train_dataset, StandIn):
            self.train_dataset = self.train_dataset.examples

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **named: Any) -> Any:
        """As in the base class, but `resume_from_checkpoint=True` passes over a checkpoint that a kill cut short."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_checkpoint(folder := str(self.args.output_dir))
            if resume_from_checkpoint is None:
                raise ValueError(
                    f"{folder} holds no complete checkpoint. To start a new run in that case, pass "
                    "resume_from_checkpoint=ckptds.integrations.huggingface.last_checkpoint(output_dir)."
                )
        if isinstance(resume_from_checkpoint, str | os.PathLike):
            resume_from_checkpoint = self._mended(resume_from_checkpoint)
        try:
            return super().train(resume_from_checkpoint, *arguments, **named)
        finally:
            if self._steps is not None:
                self._steps.loader.close()

    def _mended(self, checkpoint: Any) -> Any:
        folder = usual_name(Path(checkpoint))
        is_ours = folder.parent.resolve() == Path(str(self.args.output_dir)).resolve()
        if not (is_ours and folder.name.startswith("checkpoint-")):
            return checkpoint
        self.accelerator.wait_for_everyone()  # Another rank may still be looking for the last checkpoint.
        if self.args.should_save:
            mend(folder)
        self.accelerator.wait_for_everyone()
        return str(folder)

    def evaluate(self, eval_dataset: Any = None, *arguments: Any, **named: Any) -> Any:
        if self._is_trl:
            from ckptds.integrations.huggingface.trl import for_evaluation

            eval_dataset = for_evaluation(eval_dataset)
        return super().evaluate(eval_dataset, *arguments, **named)

    def data_stats(self) -> Stats:
        """`Loader.stats` of the training data, during `train` or after it."""
        if self._steps is None:
            raise RuntimeError("data_stats describes the data that train() reads, so call it during or after train()")
        return self._steps.loader.stats()

    def get_train_dataloader(self) -> Any:
        _check_arguments(self)
        return Steps(self, _examples(self.train_dataset, self.args), **self._loader_options)

    def _inner_training_loop(self, batch_size: int | None = None, *arguments: Any, **named: Any) -> Any:
        self._checkpoint = named.get("resume_from_checkpoint") or None  # Another base's `train` may have chosen it.
        return super()._inner_training_loop(batch_size, *arguments, **named)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._steps = dataloader if isinstance(dataloader, Steps) else None
        if self._steps is None:
            warnings.warn(
                f"{type(self).__name__}.get_train_dataloader does not return what ResumeMixin's does, so the data's "
                "position is neither kept nor saved. Leave that method out, and change examples with Dataset.map or "
                "batches with data_collator.",
                CheckpointWarning,
                stacklevel=2,
            )
        values = super().set_initial_training_values(args, dataloader)
        self._resumed_epoch = None
        if self._steps is None or self._checkpoint is None or args.ignore_data_skip:
            return values
        state = Path(self._checkpoint, TRAINER_STATE_NAME)
        saved = json.loads(state.read_bytes()) if state.exists() else {}
        done = saved.get("global_step", 0)
        self._restore(self._steps, Path(self._checkpoint, STATE_NAME), done)
        epochs, per_epoch, *others, max_steps = values
        # After ignore_data_skip the data is behind the steps, though no epoch has had another length.
        has_same_end = args.max_steps <= 0 and saved.get("max_steps") == max_steps
        self._resumed_epoch = epoch = self._steps.resumed_epoch(None if has_same_end else done, per_epoch)
        if epoch.left is None:
            return values
        # The base class takes every epoch so far for as long as those to come.
        if args.max_steps > 0:
            epochs = epoch.number + 1 + math.ceil(max(max_steps - done - epoch.left, 0) / per_epoch)
        else:
            max_steps = done + max(max_steps - (epoch.number + 1) * per_epoch + epoch.left, 0)
        return epochs, per_epoch, *others, max_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if isinstance(dataloader, Steps) else super().get_resumed_dataloader(dataloader, num_batches)

    def _init_training_state(
        self, max_steps: int, num_update_steps_per_epoch: int, num_train_epochs: int, checkpoint: Any, trial: Any
    ) -> tuple[int, int]:
        """The epoch to resume in, and the batches of it that are done. The loader knows, also where no length does."""
        counted = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, checkpoint, trial
        )
        if self._steps is None or checkpoint is None:
            return counted
        if self.state.global_step >= max_steps:  # The base class would take one step more.
            return num_train_epochs, 0
        if (epoch := self._resumed_epoch) is None:
            return counted
        callbacks.restore_counts(self, cast("callbacks.States", self.state.stateful_callbacks))
        if callbacks.has_stopped_early(self):
            log.warning("the saved run had stopped early. To train on, raise early_stopping_patience.")
            return num_train_epochs, 0
        self._owes_an_evaluation = self._has_missed_an_evaluation()  # Before eval_on_start adds to the log.
        return epoch.number, epoch.done * self.args.gradient_accumulation_steps

    def _run_epoch(self, **named: Any) -> None:  # type: ignore[override]
        epoch, self._resumed_epoch = self._resumed_epoch, None
        if epoch and epoch.done and epoch.left is not None:
            named["num_update_steps_per_epoch"] = steps = epoch.done + epoch.left
            named["steps_in_epoch"] = steps * self.args.gradient_accumulation_steps
        if epoch and epoch.number and not epoch.done and self._owes_an_evaluation:
            self._load_rng_state(named["resume_from_checkpoint"])
            self.control.should_evaluate = True
            passed_on = named["model"], named["trial"], epoch.number - 1, named["ignore_keys_for_eval"]
            self._maybe_log_save_evaluate(self._tr_loss, None, *passed_on, named["start_time"])
            if self.control.should_training_stop:
                return
        super()._run_epoch(**named)  # type: ignore[no-untyped-call]

    def _has_missed_an_evaluation(self) -> bool:
        """A checkpoint of an epoch's last step precedes its evaluation, by which a scheduler or a callback may go."""
        step = self.state.global_step
        logged = [name for entry in self.state.log_history if entry.get("step") == step for name in entry]
        is_due = self.args.eval_strategy == "epoch" and (self.args.eval_delay or 0) <= (self.state.epoch or 0)
        return is_due and not any(name.startswith("eval_") for name in logged)

    def _restore(self, steps: Steps, path: Path, done: int) -> None:
        if not path.exists():
            warnings.warn(
                f"{path.parent} has no {STATE_NAME}, so the data skips {done} steps from its start. "
                "That continues the run only if it read the same examples in the same order.",
                CheckpointWarning,
                stacklevel=2,
            )
            steps.loader.advance(done)
            return
        try:
            steps.loader.restore_state(path.read_bytes())
        except MismatchError as error:
            error.add_note(
                "The trainer's batch stage holds one optimizer step: per_device_train_batch_size times "
                "gradient_accumulation_steps times the number of ranks. Where adapt=True is the way on, give it to "
                "the trainer. With ignore_data_skip=True in its arguments the data starts again."
            )
            raise

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
        if self.args.should_save:
            put_aside(folder)
        self.accelerator.wait_for_everyone()
        if self._steps is not None and self.args.should_save:  # First, since the trainer's state completes a folder.
            with AtomicFile(folder / STATE_NAME) as file:
                file.write(self._steps.loader.save_state())
        super()._save_checkpoint(model, trial)
        if self.args.should_save:
            drop_aside(folder)

    def get_batch_samples(self, *arguments: Any, **named: Any) -> Any:
        batches = super().get_batch_samples(*arguments, **named)
        self._generators_before_step = GlobalRandom().state_dict()
        return batches

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        self._generators_before_step = GlobalRandom().state_dict()

    def _save_rng_state(self, output_dir: str) -> None:
        """A step that has begun is taken again on a resume, with the same draws."""
        is_within_a_step = self._steps is not None and self._steps.first_unused() is not None
        with _generators_kept(self._generators_before_step if is_within_a_step else None):
            super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # Or rank 0 could complete the folder without another rank's generators.

    def _evaluate(self, *arguments: Any, **named: Any) -> Any:
        """Training must not depend on whether a resumed run has evaluated again."""
        stops, counts = self.control.should_training_stop, copy.deepcopy(callbacks.states_of(self))
        with _generators_kept():  # Its loader draws a seed.
            metrics = super()._evaluate(*arguments, **named)
        if named.get("skip_scheduler") and self.state.global_step:  # It is eval_on_start, which has counted already.
            self.control.should_training_stop = stops
            callbacks.restore_counts(self, counts)
        return metrics

    def _get_dataloader(self, dataset: Any, *arguments: Any, **named: Any) -> Any:
        return super()._get_dataloader(listed(dataset), *arguments, **named)


class Trainer(ResumeMixin, transformers.Trainer):
    """`transformers.Trainer`, whose `train_dataset` may be a `Dataset` of examples.

    Args:
        *arguments: Those of `transformers.Trainer`, by position.
        **named: Those of `transformers.Trainer`, by name.
        adapt: Accept a checkpoint from before a deliberate change, such as another global batch size or mixture.
        verify: On resuming, make the run's first examples again, and warn if the dataset's functions now give others.
        profile: Time each stage of the dataset, for `data_stats`.

    For example:

        Trainer(model, args, train_dataset=ds).train(resume_from_checkpoint=last_checkpoint(args.output_dir))
    """


@contextmanager
def _generators_kept(meanwhile: Mapping[str, Any] | None = None) -> Iterator[None]:
    before = (generators := GlobalRandom()).state_dict()
    try:
        if meanwhile:
            generators.load_state_dict(meanwhile)
        yield
    finally:
        generators.load_state_dict(before)


def _check_bases(trainer: type, bases: tuple[type, ...]) -> None:
    if transformers.Trainer not in bases:
        raise TypeError(f"{trainer.__name__} must list ResumeMixin first, and then a subclass of transformers.Trainer")
    for base in bases[: bases.index(transformers.Trainer)]:
        for name in vars(base).keys() & {"get_train_dataloader", "_get_train_sampler"}:
            raise TypeError(
                f"ResumeMixin would replace {base.__name__}.{name}, and so change which examples are trained on. "
                "Leave that method out and build its order into the Dataset, or use the class without ResumeMixin."
            )


def _check_arguments(trainer: transformers.Trainer) -> None:
    args = trainer.args
    if trainer.accelerator.split_batches:
        raise ValueError("Trainer: split_batches is not supported. Divide per_device_train_batch_size instead.")
    if trainer.get_sp_size() > 1:
        raise ValueError("Trainer: sequence parallelism needs torch's DataLoader. Use transformers.Trainer for it.")
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise ValueError(
            f"Trainer: train_sampling_strategy={args.train_sampling_strategy!r} is not supported, since the dataset "
            "sets the order. To group examples by length, give it bucket_by_sequence_length(...) and unbatch()."
        )
    if args.dataloader_num_workers:
        log.warning("dataloader_num_workers applies to evaluation alone. For training, give map num_parallel_calls.")


def _examples(source: Any, args: Any) -> Dataset:
    """The examples in the order of training. A map-style dataset is shuffled, as the base class would shuffle it."""
    shuffles = args.train_sampling_strategy == "random"
    if isinstance(source, Dataset):
        if any(stage.op == "distribute" for stage in source._stage.walk()):
            raise ValueError("Trainer: it batches examples and splits them among ranks, so leave distribute out")
        if shuffles and not source._stage.facts.varies:
            log.warning(
                "train_dataset has one order in every epoch, and the trainer does not shuffle a ckptds Dataset. "
                "Call its shuffle(), or set train_sampling_strategy='sequential'."
            )
        return source
    if isinstance(source, torch.utils.data.IterableDataset) or not hasattr(source, "__len__"):
        raise TypeError(
            f"Trainer: train_dataset must be a ckptds Dataset or have a length, but got {type(source).__name__}. "
            "Wrap a stream with Dataset.from_stateful, or read its files with ckptds.read_jsonl or read_parquet."
        )
    seed, table = args.seed if args.data_seed is None else args.data_seed, table_of(source)
    has_transform = is_a(source, "datasets", "Dataset") and source.format["type"] == "custom"
    if isinstance(source, list | tuple) or (table and not has_transform):
        examples = Dataset.from_sequence(source)
        return examples.shuffle(seed=seed) if shuffles else examples
    # The user's own code makes each example, and may augment it at random.
    indices = Dataset.from_sequence(range(len(source)), identity=table.digest() if table else None)
    return (indices.shuffle(seed=seed) if shuffles else indices).map(source.__getitem__, seed=seed)

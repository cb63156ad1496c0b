"""The batches that a `Trainer` reads.

The pipeline yields the examples of one optimizer step at a time. They are cut into batches and collated outside it, so
a state knows the step's size alone, and not how that divides into ranks, accumulation steps and rows.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import transformers
import xxhash

from ckptds.dataset import Dataset
from ckptds.integrations.torch.ranks import compare_listings
from ckptds.kernel.stations import locate
from ckptds.loader import Loader, Pass
from ckptds.ops.seeding import call_seeded
from ckptds.restoring.runner import Place


class ResumedEpoch(NamedTuple):
    number: int
    done: int
    """Steps, as the trainer is to count them."""
    left: int | None = None
    """Steps. It is None unless the length of an epoch is known, and has changed during the run."""


class Steps:
    """What `get_train_dataloader` returns. `loader` yields this rank's examples of each step, as a list."""

    def __init__(self, trainer: transformers.Trainer, examples: Dataset, **options: Any) -> None:
        args = trainer.args
        sharing = trainer.get_tp_size() * trainer.get_cp_size()
        self.dataset = examples
        self.batch_size: int = trainer._train_batch_size
        self._trainer = trainer
        self._world_size, self._rank = args.world_size // sharing, args.process_index // sharing
        self._step_size = self.batch_size * args.gradient_accumulation_steps * self._world_size
        self._collator = trainer._get_collator_with_removed_columns(trainer.data_collator, description="training")
        steps = examples.batch(self._step_size, args.dataloader_drop_last, collate=list)
        self.loader = Loader(steps.distribute(self._world_size, self._rank), **options)
        self.loader._trainer = self
        compare_listings(self.loader._stage)
        self._fetched: tuple[int, Place] | None = None
        """The trainer's count of steps when the last one's examples were read, and the loader's place before them."""
        self._training = False

    def __len__(self) -> int:
        steps, rest = divmod(len(self.dataset), self._step_size)
        last = 0 if self._trainer.args.dataloader_drop_last else -(-rest // (self._world_size * self.batch_size))
        return int(steps * self._trainer.args.gradient_accumulation_steps + last)

    def __bool__(self) -> bool:
        return True

    def resumed_epoch(self, steps_done: int | None, per_epoch: int) -> ResumedEpoch:
        """`steps_done` shows whether earlier epochs had other lengths, unless it is None."""
        loader = self.loader
        number, position = loader.epoch, loader.position
        _, snapshot, stream = loader._batches._runner.at
        rows = locate(stream.scope.node, snapshot, ()).progress["rows"] if position else 0
        is_regular = steps_done in (None, number * per_epoch + position) and rows == position * self._step_size
        is_adapted = stream.scope.switches or not is_regular
        if not is_adapted or self.dataset.cardinality() < 0:
            return ResumedEpoch(number, position)
        if not position:
            return ResumedEpoch(number, 0, per_epoch)
        with loader.dataset.iterator() as rest:
            rest.restore_state(loader.save_state(), verify=False)
            left = rest.advance(sys.maxsize)
        return ResumedEpoch(number, max(per_epoch - left, 1), left)

    def set_epoch(self, epoch: int) -> None:
        """The training loop calls this just before `iter`. Any other pass is a look, which must not move the loader."""
        self._training = True

    def __iter__(self) -> Iterator[Any]:
        training, self._training = self._training, False
        if training:
            return self._batches(self.loader, Pass(self.loader, self._on_fetch))
        aside = Loader(self.loader.dataset)
        aside.restore_state(self.loader.save_state(), verify=False)
        return self._batches(aside, Pass(aside))

    def _batches(self, loader: Loader, steps: Pass) -> Iterator[Any]:
        args = self._trainer.args
        seed = args.seed if args.data_seed is None else args.data_seed
        for examples in steps:
            step = loader._counts(loader._batches._runner.at)
            count = -(-self._most_on_any_rank(len(examples)) // self.batch_size)
            for number, rows in enumerate(self._cut(list(examples), count), self._rank * count):
                yield _collate(self._collator, rows, xxhash.xxh3_128_intdigest(f"{seed} {step} {number}".encode()))

    def _most_on_any_rank(self, rows: int) -> int:
        if self._world_size == 1:
            return rows
        return int(self._trainer.accelerator.gather(torch.tensor([rows], device=self._trainer.args.device)).max())

    def _cut(self, examples: list[Any], count: int) -> list[list[Any]]:
        """`count` batches, none of them empty: a rank that ran the model less often than the others would hang them."""
        size = self.batch_size
        if len(examples) > (count - 1) * size:
            return [examples[start : start + size] for start in range(0, len(examples), size)]
        if len(examples) < count:  # Shares differ by one at most, so one is all that can be missing.
            with self.dataset.iterator() as first:
                examples.append(next(first))
        return [examples[start::count] for start in range(count)]

    # As the loader's trainer: a checkpoint written in the middle of a step holds the position before that step.

    def _on_fetch(self, place: Place) -> None:
        self._fetched = self._trainer.state.global_step, place

    def on_iter(self, loader: Loader, caller: FrameType) -> Iterator[Any]:
        return loader._pass_aside(loader.save_state())

    def first_unused(self) -> Place | None:
        return self._fetched[1] if self._fetched and self._fetched[0] == self._trainer.state.global_step else None

    def forget_unused(self) -> None:
        self._fetched = None


def _collate(collator: Callable[[list[Any]], Any], rows: list[Any], seed: int) -> Any:
    """A collator that masks or mixes at random gets draws that depend on the batch's place alone."""
    inner: Any = getattr(collator, "data_collator", collator)
    if isinstance(inner, transformers.DataCollatorForLanguageModeling) and inner.seed is not None:
        _reseed(inner, seed >> 96)
    return call_seeded(seed, collator, rows, None)


def _reseed(collator: Any, seed: int) -> None:
    """This collator has a generator of its own, which no checkpoint holds."""
    collator.create_rng()  # Or its first call would replace the one given here.
    collator.generator = collator.get_generator(seed ^ collator.seed)


def listed(examples: Any) -> Any:
    """For evaluation, which torch's `DataLoader` reads: a `Dataset` as a list, and anything else as it is."""
    if not isinstance(examples, Dataset):
        return examples
    if examples._stage.facts.endless:
        raise ValueError("Trainer: a dataset for evaluation must end. Leave repeat() out, or add take(n).")
    return list(examples.iterator())

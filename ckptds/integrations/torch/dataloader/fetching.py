"""Making one batch, in the trainer's process or in a worker, with the same result in both."""

import copy
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from operator import length_hint
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate
from torch.utils.data._utils import worker as torch_worker

from ckptds.errors import CheckpointWarning
from ckptds.integrations.torch.dataloader.generators import OwnGenerators
from ckptds.integrations.torch.dataloader.memory import Memory
from ckptds.integrations.torch.dataloader.seeds import warn_of_one_seed
from ckptds.kernel.randomness import derive, seed_for
from ckptds.ops.seeding import call_seeded, seed_globals
from ckptds.parallel.pickling import forget_functions


class Fetch(NamedTuple):
    """A batch of a map-style dataset."""

    key: int
    """Stands for the seed and the epoch."""
    place: int
    """Where its first sample is in the epoch's order."""
    stride: int
    """How far apart its samples are there, if each is to be seeded by its place. If not, 0."""
    indices: Any


class Read(NamedTuple):
    """A batch of one worker's copy of an `IterableDataset`."""

    key: int
    number: int
    wanted: bool = True
    """If not, the copy is only taken to just before it."""


class Reached(NamedTuple):
    """In place of a batch that was not wanted, or that lies past the end: how many batches the copy has given."""

    batches: int


class Cost(NamedTuple):
    """What went into one task."""

    samples: int
    batches: int
    loading: float
    collating: float


class Fetcher:
    """The user's dataset and functions. A worker gets a copy, and keeps it for as long as they pickle the same."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        self.batched = loader.batch_sampler is not None
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last
        self.num_workers, self.init = loader.num_workers, loader.worker_init_fn
        self.persistent = loader.persistent_workers
        self._worker: int | None = None
        self._generators: OwnGenerators | None = None
        self._settled = False
        self.seeds_differed = False
        """Ranks that were seeded differently would draw the same numbers here."""
        self._copy = self.dataset
        """What `worker_init_fn` has set up."""
        self._samples: Iterator[Any] = iter(())
        self._at: tuple[int, int] | None = None
        """The key and the number of the batch that `_samples` gives next."""
        self._collations: list[tuple[int, float]] | None = None
        """While a task is timed: the samples and the seconds of each call of `collate_fn`."""

    def make(self, task: Fetch | Read, worker: int | None = None) -> Any:
        """With `worker`, this process is that worker."""
        self._worker = worker
        with ExitStack() as stack:
            if (threads := torch.get_num_threads()) > 1:  # As in torch's workers. A sum's last bits depend on it.
                torch.set_num_threads(1)
                if worker is None:
                    stack.callback(torch.set_num_threads, threads)
            if worker is None:
                stack.enter_context(self._own_generators(task).kept())
            return call_seeded(task.key, self._fetch_settled if isinstance(task, Fetch) else self._read, task, None)

    def make_timed(self, task: Fetch | Read, worker: int | None = None) -> tuple[Any, Cost]:
        calls: list[tuple[int, float]] = []
        self._collations, began = calls, perf_counter()
        try:
            batch = self.make(task, worker)
        finally:
            self._collations = None
        collating = sum(seconds for _, seconds in calls)
        return batch, Cost(
            calls[-1][0] if calls else 0, min(len(calls), 1), perf_counter() - began - collating, collating
        )

    def forget(self) -> None:
        """Make the next `Read` start the dataset over."""
        self._at = None

    def _own_generators(self, task: Fetch | Read) -> OwnGenerators:
        """Those of an `IterableDataset` are left alone: a restore repeats all their draws."""
        if self._generators is None:
            self._generators = OwnGenerators(self._copy if isinstance(task, Fetch) else None, self.collate_fn)
        return self._generators

    def _seed(self, task: Fetch | Read, *purpose: Any) -> None:
        seed = seed_for(task.key, derive(*purpose))
        seed_globals(seed)
        self._own_generators(task).seed(seed)

    def _tell_worker(self, key: int) -> None:
        if self._worker is not None:
            seed = (key >> 2) + self._worker
            torch_worker._worker_info = torch_worker.WorkerInfo(
                id=self._worker, num_workers=self.num_workers, seed=seed, dataset=self._copy
            )

    def _set_up_worker(self, key: int) -> None:
        forget_functions(lambda other: isinstance(other, Fetcher) and other is not self)  # Earlier epochs' copies.
        self._tell_worker(key)
        if self.init is not None:
            seed_globals(seed_for(key, derive("init", self._worker)))
            self.init(self._worker)

    def _fetch_settled(self, task: Fetch) -> Any:
        """A dataset may make a generator at its first sample. That batch is then made again, with it seeded."""
        if self._settled:
            return self._fetch(task)
        if self._worker is not None and self._generators is None:
            self._set_up_worker(task.key)
        batch = self._fetch(task)
        before, self._generators, self._settled = self._own_generators(task), None, True
        return self._fetch(task) if len(self._own_generators(task)) > len(before) else batch

    def _fetch(self, task: Fetch) -> Any:
        self._tell_worker(task.key)
        dataset = self.dataset
        if self.batched and task.stride and _takes_single_indices(dataset):
            samples = []
            for row, index in enumerate(task.indices):
                self._seed(task, "sample", task.place + row * task.stride)
                samples.append(dataset[index])
            self._seed(task, "collate", task.place)
            return self._collated(samples)
        self._seed(task, "batch", task.place)
        if not self.batched:
            return self._collated(dataset[task.indices])
        if getattr(dataset, "__getitems__", None):
            return self._collated(dataset.__getitems__(task.indices))
        return self._collated([dataset[index] for index in task.indices])

    def _collated(self, samples: Any) -> Any:
        info = torch_worker._worker_info
        if self.collate_fn is default_collate:  # It would stack into /dev/shm, which only torch's transport needs.
            torch_worker._worker_info = None
        try:
            if self._collations is None:
                return self.collate_fn(samples)
            count, began = length_hint(samples, 1) if self.batched else 1, perf_counter()
            batch = self.collate_fn(samples)
            self._collations.append((count, perf_counter() - began))
            return batch
        finally:
            torch_worker._worker_info = info

    def _read(self, task: Read) -> Any:
        at, self._at = self._at, None  # After an error the iterator cannot be trusted.
        number = at[1] if at is not None and at[0] == task.key and at[1] <= task.number else self._start_over(task)
        samples = None
        while number < task.number + task.wanted:
            seed_globals(seed := seed_for(task.key, derive("batch", self._worker or 0, number)))
            samples = list(islice(self._samples, self.batch_size or 1))
            if self.seeds_differed and not number and not self._worker and _has_drawn_since(seed):
                warn_of_one_seed(
                    "IterableDataset", "Give each rank its own seed=, or all the same one if that is meant."
                )
            if not samples or (self.drop_last and len(samples) < self.batch_size):
                self._at = task.key, number
                return Reached(number)
            number += 1
        self._at = task.key, number
        if samples is None or not task.wanted:
            return Reached(number)
        self._seed(task, "collate", self._worker or 0, number)
        return self._collated(samples if self.batched else samples[0])

    def _start_over(self, task: Read) -> int:
        if self._worker is not None:
            self._copy = copy.deepcopy(self.dataset)
            self._set_up_worker(task.key)
        self._samples = self._stream()
        return 0

    def _stream(self) -> Iterator[Any]:
        memory = Memory(self._copy, None) if self.persistent else None
        before = memory.digests() if memory else {}
        yield from self._copy
        if memory and (changed := memory.changes(before)):
            warnings.warn(
                f"DataLoader: the IterableDataset changed its {', '.join(path[1:] for path in changed)} in a worker. A "
                "restore could not bring that back, so each epoch starts from the dataset as the main process has it, "
                "even with persistent_workers=True. Vary the order by a set_epoch method or the global generators.",
                CheckpointWarning,
                stacklevel=1,
            )


def _has_drawn_since(seed: int) -> bool:
    def next_draws() -> tuple[float, ...]:
        return random.random(), np.random.random(), torch.rand(()).item()

    now = next_draws()
    seed_globals(seed)
    return now != next_draws()


def _takes_single_indices(dataset: Any) -> bool:
    """Whether samples are computed one by one, by code that may draw."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is not TensorDataset and not getattr(dataset, "__getitems__", None)

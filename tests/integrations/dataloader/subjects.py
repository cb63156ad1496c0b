"""Datasets and samplers as people write them, and ways to read a loader."""

import random

import numpy as np
import torch
from torch.utils import data


class Noisy(data.Dataset):
    """Draws from all three global generators."""

    def __init__(self, size=10):
        self.size, self.scale, self.loaded = size, 1, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(int(index))
        return int(index), self.scale * (random.random() + np.random.rand() + torch.rand(()).item())


def mixup(samples):
    index, noise = data.default_collate(samples)
    return index, noise * np.random.beta(1, 1) + noise[torch.randperm(len(noise))]


class Custom(data.Sampler):
    def __init__(self, size=10):
        self.indices = list(range(size))

    def __len__(self):
        return len(self.indices)


class Global(Custom):
    def __iter__(self):
        for _ in self.indices:
            yield np.random.randint(len(self.indices))


class InPlace(Custom):
    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class Counting(Custom):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(self.indices, len(self)))


class Unseeded(Custom):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()

    def __iter__(self):
        return iter(self.rng.permutation(self.indices))


class Cycle:
    def __init__(self, items):
        self.items, self.at = items, 0

    def __next__(self):
        self.at = (self.at + 1) % len(self.items)
        if not self.at:
            random.shuffle(self.items)
        return self.items[self.at]


class Balanced:
    """A batch sampler without a length, whose classes go on from one epoch to the next."""

    def __init__(self):
        self.classes = [Cycle([0, 1, 2]), Cycle([3, 4, 5, 6, 7, 8, 9])]

    def __iter__(self):
        for _ in range(4):
            yield [next(each) for each in self.classes]


class Stream(data.IterableDataset):
    """Shared out unevenly among workers."""

    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = data.get_worker_info()
        for index in range(13) if info is None else [range(3), range(3, 13)][info.id]:
            yield index + 100 * self.epoch, self.noise()

    def noise(self):
        return random.random()


class QuietStream(Stream):
    def noise(self):
        return 0.0


def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def train(loader, epochs=3, states=None):
    """An ordinary loop. It returns all that happens in it, and saves before and after each event."""
    events = []

    def happened(event):
        events.append(event)
        if states is not None:
            states.append(loader.state_dict())

    if states is not None:
        states.append(loader.state_dict())
    for epoch in range(getattr(loader, "epoch", 0), epochs):
        for each in (loader.sampler, loader.dataset):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        for batch in loader:
            happened((epoch, plain(batch)))
        happened((epoch, "end"))
    return events


def indices(batches):
    return [index for batch in batches for index in batch[0].tolist()]

"""A map that holds the interpreter for a millisecond and returns an image, on two processes."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.settings import Settings
from benchmarks.timing import require
from benchmarks.workloads.base import Contender, Workload, without_threads
from ckptds import Dataset

BATCH, SHAPE, WORKERS, MARGIN = 32, (3, 224, 224), 2, 8


def _spin(turns: int) -> None:
    total = 0
    for turn in range(turns):
        total += turn & 7


class Images:
    """A map-style dataset. Its work is a fixed amount, not a fixed time, so waiting for a core does none of it."""

    def __init__(self, settings: Settings, count: int) -> None:
        self.count = max(count, BATCH) + 2 * MARGIN * BATCH
        start = time.thread_time()
        _spin(turns := 4_000_000)
        self.turns = round(turns * 1e-3 / (time.thread_time() - start))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        _spin(self.turns)
        return np.full(SHAPE, index % 251, np.uint8)


def limit(images: Images, seed: int) -> Iterator[Any]:
    for start in range(0, len(images), BATCH):
        yield np.stack([images[index] for index in range(start, min(start + BATCH, len(images)))])


def ours(images: Images, seed: int) -> Iterator[Any]:
    with iter(Dataset.range(len(images)).map(images.__getitem__, WORKERS, executor="process").batch(BATCH)) as it:
        yield from it


def grain(images: Any, seed: int, size: int = BATCH) -> Iterator[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Its workers read absl's flags, which only an absl program parses.
    batches = without_threads(grain.MapDataset.range(len(images)).map(images.__getitem__).batch(size))
    it = iter(batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=2)))
    yield from it
    it.close()


def torchdata(images: Images, seed: int) -> Any:
    from torch.utils.data import DataLoader

    return DataLoader(images, BATCH, num_workers=WORKERS)


def tally(batch: Any) -> tuple[int, int]:
    images = np.asarray(batch)
    require(images.dtype == np.uint8 and images.shape[1:] == SHAPE and len(images) <= BATCH, "a batch is misshapen")
    return len(images), int(images.sum(dtype=np.int64))


WORKLOAD = Workload(
    name="Workers",
    size=1280,
    prepare=Images,
    limit=limit,
    contenders={
        "ckptds": Contender(ours),
        "tf.data": Contender(None),
        "Grain": Contender(grain),
        "torchdata": Contender(torchdata),
        "datasets": Contender(None),
    },
    unit="images",
    tally=tally,
    expected=lambda images: (len(images), sum(index % 251 for index in range(len(images))) * int(np.prod(SHAPE))),
    cores=WORKERS,
    margin=MARGIN,
    target=0.80,
    rival="torchdata",
    notes=(
        "The torchdata figure is PyTorch's plain `DataLoader`, which `StatefulDataLoader` extends. tf.data runs Python "
        "functions only on threads, which share one interpreter lock. A stream from datasets gets its workers from "
        "PyTorch's loader."
    ),
)

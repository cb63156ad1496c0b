"""Shuffled batches of rows that are already in memory."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks.settings import Settings
from benchmarks.timing import require
from benchmarks.workloads.base import Contender, Workload, tuned, without_threads
from ckptds import Dataset

BATCH, WIDTH = 256, 64


class Rows:
    """The data. A library that wants its own copy makes it once, in the pass that is not timed."""

    def __init__(self, settings: Settings, count: int) -> None:
        rng, self.count = np.random.default_rng(0), max(count, 2 * BATCH)
        self.x, self.y = rng.random((self.count, WIDTH), np.float32), rng.integers(0, 1000, self.count)

    def gather(self, indices: Any) -> tuple[Any, Any]:
        indices = np.asarray(indices)
        return self.x.take(indices, axis=0), self.y.take(indices)

    @functools.cached_property
    def tensors(self) -> Any:
        import tensorflow as tf

        return tf.constant(self.x), tf.constant(self.y)

    @functools.cached_property
    def table(self) -> Any:
        import datasets
        import pyarrow

        x = pyarrow.FixedSizeListArray.from_arrays(self.x.ravel(), WIDTH)
        return datasets.Dataset(pyarrow.table({"x": x, "y": self.y}), fingerprint="rows").with_format("arrow")


def limit(rows: Rows, seed: int) -> Iterator[Any]:
    x, y, order = rows.x, rows.y, np.random.default_rng(seed).permutation(rows.count)
    for start in range(0, rows.count, BATCH):
        indices = order[start : start + BATCH]
        yield x.take(indices, axis=0), y.take(indices)


def ours(rows: Rows, seed: int) -> Iterable[Any]:
    return Dataset.from_tensor_slices((rows.x, rows.y)).shuffle(seed=seed).batch(BATCH)


def tf_data(rows: Rows, seed: int) -> Any:
    import tensorflow as tf

    x, y = rows.tensors

    def gather(indices: Any) -> Any:
        return tf.gather(x, indices), tf.gather(y, indices)

    order = tf.random.shuffle(tf.range(rows.count), seed=seed)
    return tuned(tf.data.Dataset.from_tensors(order).rebatch(BATCH).map(gather))


def grain(rows: Rows, seed: int) -> Any:
    import grain

    indices = grain.MapDataset.range(rows.count).shuffle(seed).batch(BATCH, batch_fn=np.array)
    return without_threads(indices.map(rows.gather))


def torchdata(rows: Rows, seed: int) -> Any:
    import torch
    from torch.utils.data import BatchSampler, RandomSampler
    from torchdata import nodes

    order = RandomSampler(range(rows.count), generator=torch.Generator().manual_seed(seed))
    return nodes.Loader(nodes.Mapper(nodes.SamplerWrapper(BatchSampler(order, BATCH, drop_last=False)), rows.gather))


def datasets(rows: Rows, seed: int) -> Iterator[Any]:
    for batch in rows.table.shuffle(seed, keep_in_memory=True).iter(BATCH):
        yield batch["x"].combine_chunks().flatten().to_numpy().reshape(-1, WIDTH), batch["y"].to_numpy()


def _checksum(x: Any, y: Any) -> tuple[int, int]:
    """It changes if a row is given another's label."""
    return len(y), sum((x.view(np.uint32).sum(axis=1, dtype=np.int64) * (y + 1)).tolist())


def tally(batch: Any) -> tuple[int, int]:
    x, y = map(np.asarray, batch)
    require(x.dtype == np.float32 and x.shape == (len(y), WIDTH) and len(y) <= BATCH, f"a batch has shape {x.shape}")
    return _checksum(x, y)


WORKLOAD = Workload(
    name="Arrays",
    size=200_000,
    prepare=Rows,
    limit=limit,
    contenders={
        "ckptds": Contender(ours),
        "tf.data": Contender(tf_data),
        "Grain": Contender(grain),
        "torchdata": Contender(torchdata),
        "datasets": Contender(datasets),
    },
    unit="rows",
    tally=tally,
    expected=lambda rows: _checksum(rows.x, rows.y),
    shuffles=True,
    target=0.70,
    notes="Every peer shuffles indices and gathers whole batches.",
)

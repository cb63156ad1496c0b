"""What a workload consists of, and the idioms that several of them use."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.settings import OURS, PEERS, Settings

Pipeline = Callable[[Any, int], Iterable[Any]]
"""Builds one pass from the workload's input and a seed."""


class Contender(NamedTuple):
    pipeline: Pipeline | None
    """None for a library that cannot do the job. The workload's notes say why."""
    divisor: int = 1
    """A very slow library runs on this fraction of the input, and so does the limit that it is paired with."""


@dataclass(frozen=True)
class Workload:
    name: str
    size: int
    prepare: Callable[[Settings, int], Any]
    """Makes the input, of a given size. This is not timed."""
    limit: Pipeline
    contenders: Mapping[str, Contender]
    unit: str
    tally: Callable[[Any], tuple[int, int]]
    """An element's count of `unit`, and a checksum whose sum over a pass does not depend on the order."""
    expected: Callable[[Any], tuple[int, int]]
    """The two sums, worked out from the input alone."""
    target: float | None
    notes: str
    shuffles: bool = False
    slack: float = 0
    """The share by which the number of elements may vary with the seed."""
    cores: int = 1
    """The limit is this many times the rate of the hand-written code."""
    margin: int = 0
    """Elements at each end of a pass that are not timed."""
    rival: str = ""
    """A peer that ckptds must also match."""

    @property
    def has_peers(self) -> bool:
        return any(self.contenders[name].pipeline for name in PEERS)


def alone(pipeline: Pipeline) -> dict[str, Contender]:
    """The contenders of a workload on which no peer is run."""
    return {OURS: Contender(pipeline), **dict.fromkeys(PEERS, Contender(None))}


def tuned(ds: Any) -> Any:
    """A tf.data dataset with its fastest options here. With no parallel stage to tune, autotuning only costs."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.map_and_filter_fusion = True
    return ds.with_options(options)


def unbatched(ds: Any) -> Iterable[Any]:
    """The elements of a tf.data dataset as Python values. Each `next()` on it is costly, so they cross in bulk."""
    return itertools.chain.from_iterable(batch.numpy().tolist() for batch in tuned(ds.batch(1024)))


def without_threads(ds: Any) -> Any:
    """A Grain `MapDataset` as a stream. Its 16 reading threads only slow down data that is in memory."""
    import grain

    return ds.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))

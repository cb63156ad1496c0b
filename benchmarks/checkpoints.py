"""What a checkpoint costs: on the text workload, and with a shuffle buffer of large arrays."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks import report, resumable
from benchmarks.resumable import Running
from benchmarks.settings import NAMES, OURS, Settings
from benchmarks.timing import median_ratio, new_seed, require, settle, timed
from benchmarks.workloads import text
from benchmarks.workloads.base import without_threads
from ckptds import Dataset
from ckptds.kernel import randomness

_Start = Callable[[Any, int, bytes | None], Running]
"""Builds a pipeline from its input and a seed, and starts it: afresh, or from a state."""
_RATE_SECONDS = 1.0
_DEPTHS = (0.5, 0.9)
_COMPARED = 3
"""A restore counts as exact if this many elements after it equal the unbroken run's."""

_TEXT: dict[str, _Start] = {
    OURS: lambda corpus, seed, blob: resumable.ours(text.ours_by_line(corpus, seed), blob),
    "tf.data": lambda corpus, seed, blob: resumable.tf_data(text.tf_data(corpus, seed), blob),
    "Grain": lambda corpus, seed, blob: resumable.grain(text.grain(corpus, seed), blob),
    "datasets": lambda corpus, seed, blob: resumable.datasets(
        text.packed_stream(corpus, seed), blob, text.stream_batches
    ),
}


class _TextCosts(NamedTuple):
    state: int
    kept: float
    saving: float
    """The seconds that a save adds to a batch."""
    cold: float
    restores: list[float]
    """At each depth, as a multiple of a cold start. It includes the check of the witness."""
    exact: bool


def _forget_orders() -> None:
    """A restore must have the saved run's seed, but in a new process it would not find that run's permutations."""
    for value in vars(randomness).values():
        if hasattr(value, "cache_clear"):
            value.cache_clear()


def _upcoming(running: Running) -> list[Any]:
    return [np.array(element) for element in itertools.islice(running.elements, _COMPARED)]


def _same(found: list[Any], wanted: list[Any]) -> bool:
    return len(found) == len(wanted) and all(map(np.array_equal, found, wanted))


def _rate(start: _Start, corpus: text.Corpus, saving: bool) -> float:
    """Batches a second, from the first batch until the data or the time runs out."""
    elements, save = start(corpus, new_seed(), None)
    next(elements)
    settle()
    count, began = 0, time.perf_counter()
    for _ in elements:
        count += 1
        if saving:
            save()
        if time.perf_counter() - began > _RATE_SECONDS:
            break
    return count / (time.perf_counter() - began)


def _text_costs(start: _Start, corpus: text.Corpus, batches: int, pairs: int) -> _TextCosts:
    seed, blobs, passed, exact = new_seed(), [], 0, True
    running = start(corpus, seed, None)
    for depth in _DEPTHS:
        position = int(batches * depth)
        for _ in range(position - passed):
            next(running.elements)
        blobs.append(running.save())
        exact &= _same(_upcoming(start(corpus, seed, blobs[-1])), _upcoming(running))
        passed = position + _COMPARED

    def first_batch(seed: int, blob: bytes | None) -> float:
        _forget_orders()
        # The pipeline is part of the result so that it is closed after the clock stops.
        return timed(lambda: (started := start(corpus, seed, blob), next(started.elements, None)))[0]

    rounds = [[first_batch(new_seed(), None), *(first_batch(seed, blob) for blob in blobs)] for _ in range(pairs)]
    rates = [(_rate(start, corpus, True), _rate(start, corpus, False)) for _ in range(pairs)]
    return _TextCosts(
        state=max(map(len, blobs)),
        kept=median_ratio(rates),
        saving=max(statistics.median(1 / saved - 1 / plain for saved, plain in rates), 0),
        cold=statistics.median(cold for cold, _, _ in rounds),
        restores=[median_ratio([(each[column], each[0]) for each in rounds]) for column in (1, 2)],
        exact=exact,
    )


def _array(index: int) -> Any:
    return np.random.default_rng(index).random(16_384, np.float32)


def _our_buffer(size: int, seed: int, blob: bytes | None) -> Running:
    return resumable.ours(Dataset.range(3 * size).map(_array).shuffle(size, seed=seed), blob)


def _tf_buffer(size: int, seed: int, blob: bytes | None) -> Running:
    import tensorflow as tf

    def array(index: Any) -> Any:
        return tf.random.stateless_uniform([16_384], [index, 0])

    return resumable.tf_data(tf.data.Dataset.range(3 * size).map(array).shuffle(size, seed=seed), blob)


def _grain_buffer(size: int, seed: int, blob: bytes | None) -> Running:
    import grain

    arrays = without_threads(grain.MapDataset.range(3 * size).map(_array))
    return resumable.grain(grain.experimental.WindowShuffleIterDataset(arrays, window_size=size, seed=seed), blob)


def _array_rows(count: int) -> Iterator[dict[str, Any]]:
    return ({"x": _array(index)} for index in range(count))


def _datasets_buffer(size: int, seed: int, blob: bytes | None) -> Running:
    from datasets import IterableDataset

    ds = IterableDataset.from_generator(_array_rows, gen_kwargs={"count": 3 * size}).shuffle(seed, buffer_size=size)
    return resumable.datasets(ds, blob, lambda rows: (row["x"] for row in rows))


_BUFFERS: dict[str, _Start] = {
    OURS: _our_buffer,
    "tf.data": _tf_buffer,
    "Grain": _grain_buffer,
    "datasets": _datasets_buffer,
}


def _buffer_costs(start: _Start, size: int) -> tuple[int, bool]:
    """The size of a state taken with the buffer full, and whether it resumes exactly."""
    running = start(size, seed := new_seed(), None)
    for _ in range(size // 4):
        next(running.elements)
    blob, wanted = running.save(), _upcoming(running)
    del running
    return len(blob), _same(_upcoming(start(size, seed, blob)), wanted)


def measure(settings: Settings) -> str:
    corpus, size = text.prepare(settings, settings.scaled(text.WORKLOAD.size)), settings.scaled(10_000, least=20)
    batches = text.expected(corpus)[0] // (text.BATCH * text.ROW)
    names = [name for name in _TEXT if not settings.absence(name)]
    pairs = {name: settings.pairs if name == OURS else min(settings.pairs, 3) for name in names}
    costs = {name: _text_costs(_TEXT[name], corpus, batches, pairs[name]) for name in names}
    buffers = {name: _buffer_costs(_BUFFERS[name], size) for name in names}
    own = costs[OURS]
    require(own.exact and buffers[OURS][1], "ckptds did not resume exactly")

    def row(label: str, cell: Callable[[str], str], goal: str = "", met: bool = True) -> list[str]:
        cells = ((settings.absence(name) or cell(name)) if name in _TEXT else "n/a" for name in NAMES)
        return [label, *cells, report.target(goal, met) if goal else ""]

    def restore_row(column: int) -> list[str]:
        label = f"Text: restore at {_DEPTHS[column]:.0%}, in cold starts"
        return row(label, lambda name: f"{costs[name].restores[column]:.2f}", "at most 5", own.restores[column] <= 5)

    def exactness(exact: bool) -> str:
        return "yes" if exact else "**no**"

    rows = [
        row("Text: resumes exactly", lambda name: exactness(costs[name].exact)),
        row("Text: state", lambda name: report.size(costs[name].state), "at most 4 KB", own.state <= 4000),
        row(
            "Text: rate kept when saving after every batch",
            lambda name: f"{report.figure(100 * costs[name].kept)}%",
            "at least 85%",
            own.kept >= 0.85,
        ),
        row("Text: time that a save adds to a batch", lambda name: report.duration(costs[name].saving)),
        row("Text: cold start, to the first batch", lambda name: report.duration(costs[name].cold)),
        *map(restore_row, range(len(_DEPTHS))),
        row(f"Buffer of {size:,} arrays: resumes exactly", lambda name: exactness(buffers[name][1])),
        row(
            f"Buffer of {size:,} arrays: state",
            lambda name: report.size(buffers[name][0]),
            "at most 2 KB",
            buffers[OURS][0] <= 2000,
        ),
    ]
    return report.table(["", *NAMES, "Target for ckptds"], rows) + "\n\ntorchdata has no stream shuffle to save."

"""A job of many ranks, simulated one rank at a time, saved, merged and resumed on a quarter as many."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

import ckptds
from benchmarks import data, report
from benchmarks.settings import Settings
from benchmarks.timing import new_seed, require, timed
from benchmarks.workloads.text import ROW, tokenize
from ckptds import Dataset

_PARTS_PER_RANK = 4
"""After the resume. Before it, each rank has one part."""
_STEPS = 40


def _pipeline(paths: list[str], seed: int) -> Dataset:
    def part(number: int) -> Dataset:
        lines = ckptds.read_lines(paths[number]).repeat().shuffle(16, seed=seed * len(paths) + number)
        return lines.map(tokenize).pack(ROW).batch(2)

    return Dataset.partitioned(part, len(paths))


def _first_batch(make: Callable[[], Dataset], world_size: int, rank: int, blob: bytes | None = None) -> Any:
    with iter(make().distribute(world_size, rank)) as it:
        if blob:
            it.restore_state(blob)
        return next(it)


def _simulate(settings: Settings, parts: int) -> dict[str, str]:
    paths, seed = data.shards(settings.folder, parts, 50, data.write_jsonl), new_seed()
    blobs, following = [], []
    for rank in range(parts):
        with iter(_pipeline(paths, seed).distribute(parts, rank)) as it:
            for _ in range(_STEPS):
                next(it)
            blobs.append(it.save_state())
            following.append(next(it))
    merges = [timed(ckptds.merge_states, blobs) for _ in range(settings.pairs)]
    merged, world_size = merges[0][1], parts // _PARTS_PER_RANK
    starts, restores, batches = [], [], []
    for rank in range(world_size):
        starts.append(timed(_first_batch, lambda: _pipeline(paths, new_seed()), world_size, rank)[0])
        seconds, batch = timed(_first_batch, lambda: _pipeline(paths, seed), world_size, rank, merged)
        restores.append(seconds)
        batches.append(batch)
    require(np.array_equal(np.concatenate(batches), np.concatenate(following)), "the resumed global batch differs")
    return {
        "": f"{parts:,} parts on {parts:,} ranks, resumed on {world_size:,}",
        "One rank's state": report.size(statistics.median(map(len, blobs))),
        "Merged state": report.size(len(merged)),
        "`merge_states`": report.duration(statistics.median(seconds for seconds, _ in merges)),
        "One rank's cold start, to its first batch": report.duration(statistics.median(starts)),
        "One rank's restore, to its first batch": report.duration(statistics.median(restores)),
    }


def measure(settings: Settings) -> str:
    small = _simulate(settings, _PARTS_PER_RANK * settings.scaled(16))
    large = _simulate(settings, _PARTS_PER_RANK * settings.scaled(256, least=2))
    header, *rows = ([label, small[label], large[label]] for label in small)
    return report.table(header, rows)

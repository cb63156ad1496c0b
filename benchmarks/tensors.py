"""A tensor's round trip through bytes, against pickle protocol 5."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

import ckptds
from benchmarks import report
from benchmarks.settings import OURS, Settings
from benchmarks.timing import median_ratio, medians, require, timed

_SIZES = [("16 floats", 16, 20_000, 1.0), ("1 MiB", 2**18, 200, None), ("64 MiB", 2**24, 2, 1.0)]
"""The label, the number of float32 values, the trips in one timing, and the target."""
_Trip = Callable[[], Any]


def _pickle(array: Any) -> _Trip:
    return lambda: pickle.loads(pickle.dumps(array, protocol=5))


def _ours(array: Any) -> _Trip:
    return lambda: ckptds.parse_tensor(ckptds.serialize_tensor(array))


def _tensorflow(array: Any) -> _Trip:
    import tensorflow as tf

    tensor = tf.constant(array)
    return lambda: tf.io.parse_tensor(tf.io.serialize_tensor(tensor), tf.float32)


def _torch(array: Any) -> _Trip:
    import torch

    tensor = torch.from_numpy(array)

    def trip() -> Any:
        torch.save(tensor, file := io.BytesIO())
        file.seek(0)
        return torch.load(file, weights_only=True)

    return trip


_CONTENDERS = {
    OURS: ("ckptds", _ours),
    "tf.data": ("`tf.io.serialize_tensor`", _tensorflow),
    "torchdata": ("`torch.save`", _torch),
}


def _seconds(trip: _Trip, times: int) -> float:
    def run() -> None:
        for _ in range(times):
            trip()

    return timed(run)[0] / times


def measure(settings: Settings) -> str:
    rows = []
    for label, count, times, goal in _SIZES:
        array = np.random.default_rng(0).random(count, np.float32)
        row, verdict = [label], "none"
        for name, (_, make) in _CONTENDERS.items():
            if absence := settings.absence(name):
                row.append(absence)
                continue
            trip, baseline = make(array), _pickle(array)
            require(np.array_equal(trip(), baseline()), f"{name} changed a tensor of {label}")
            trips = settings.scaled(times if name == OURS else times // 20)
            pairs = [(_seconds(trip, trips), _seconds(baseline, trips)) for _ in range(settings.pairs)]
            row.append(f"{median_ratio(pairs):.2f} ({report.duration(medians(pairs)[0])})")
            if name == OURS and goal:
                verdict = report.target(f"at most {goal:.2f}", median_ratio(pairs) <= goal)
        rows.append([*row, verdict])
    return report.table(["Time, as a multiple of pickle's", *(t for t, _ in _CONTENDERS.values()), "Target"], rows)

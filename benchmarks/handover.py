"""What a batch from two worker processes costs the training process, which limits any number of workers."""

import importlib.util
import io
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.settings import OURS, Settings
from benchmarks.timing import median_ratio, require, settle
from ckptds import Dataset

BATCH, WORKERS, SIDE, ROW = 64, 2, 224, 2048
TARGET = 0.7
TORCH = "torch's `DataLoader`"
_PICTURES = 16


class Pictures:
    """JPEG files, decoded to 3x224x224 float32."""

    name, unit, per_row, batches = "Images", "images", 1, 20

    def __init__(self, folder: Path, count: int) -> None:
        from PIL import Image

        self.count, self.paths = count, [folder / f"picture-{number}.jpg" for number in range(_PICTURES)]
        for number, path in enumerate(self.paths):
            blotches = np.random.default_rng(number).integers(256, size=(47, 62, 3), dtype=np.uint8)
            Image.fromarray(blotches).resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=90)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        from PIL import Image

        picture = Image.open(io.BytesIO(self.paths[index % _PICTURES].read_bytes()))
        pixels = np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
        return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32) / np.float32(255)


class Tokens:
    """Rows of 2,048 tokens, which cost the workers next to nothing."""

    name, unit, per_row, batches = "Tokens", "tokens", ROW, 400

    def __init__(self, folder: Path, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return np.arange(ROW, dtype=np.int64) + index % _PICTURES


def ours(rows: Any) -> Iterator[Any]:
    with iter(Dataset.range(len(rows)).map(rows.__getitem__, WORKERS, executor="process").batch(BATCH)) as it:
        yield from it


def drop_in(rows: Any) -> Any:
    from ckptds.integrations.torch import DataLoader

    return DataLoader(rows, BATCH, num_workers=WORKERS)


def torch(rows: Any) -> Any:
    from torch.utils.data import DataLoader

    return DataLoader(rows, BATCH, num_workers=WORKERS)


def grain(rows: Any) -> Iterator[Any]:
    from benchmarks.workloads.workers import grain

    return grain(rows, 0, BATCH)


def _checksum(batch: Any) -> int:
    """It reads every byte."""
    return int(np.asarray(batch).reshape(-1).view(np.uint64).sum())


def _pass(name: str, batches: Iterable[Any], margin: int, timed: int, expected: int) -> tuple[float, float]:
    """The training process's CPU seconds, on all its threads, and the seconds by the clock, for one batch."""
    settle()
    checksums = map(_checksum, batches)
    found = list(itertools.islice(checksums, margin))
    cpu, clock = time.process_time(), time.perf_counter()
    found += itertools.islice(checksums, timed)
    cpu, clock = time.process_time() - cpu, time.perf_counter() - clock
    found += checksums
    require(found == [expected] * (timed + 2 * margin), f"{name} gave other batches")
    return cpu / timed, clock / timed


def _contenders(settings: Settings) -> dict[str, Callable[[Any], Iterable[Any]]]:
    contenders: dict[str, Callable[[Any], Iterable[Any]]] = {OURS: ours}
    if "torchdata" in settings.peers and importlib.util.find_spec("torch"):
        contenders |= {"ckptds's `DataLoader`": drop_in, TORCH: torch}
    if not settings.absence("Grain"):
        contenders["Grain"] = grain
    return contenders


def _rows(kind: Any, settings: Settings) -> Iterator[list[str]]:
    timed, margin = settings.scaled(kind.batches), settings.scaled(6)
    rows = kind(settings.folder, (timed + 2 * margin) * BATCH)
    expected = _checksum(np.stack([rows[index] for index in range(BATCH)]))
    contenders = _contenders(settings)
    passes: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(min(settings.pairs, 3)):
        for name, make in contenders.items():
            passes[name].append(_pass(name, make(rows), margin, timed, expected))
    for name, each in passes.items():
        cpu, clock = map(statistics.median, zip(*each, strict=True))
        items, against = BATCH * kind.per_row, ""
        if TORCH in passes:
            pairs = list(zip(each, passes[TORCH], strict=True))
            share = median_ratio([(own[0], theirs[0]) for own, theirs in pairs])
            speed = median_ratio([(theirs[1], own[1]) for own, theirs in pairs])
            against = f"{share:.2f} times the CPU, {speed:.2f} times the rate"
            if kind is Pictures and name.startswith(OURS):
                against += "; " + report.target(f"{TARGET} at a higher rate", share <= TARGET and speed > 1)
        rates = (f"{report.figure(items / seconds)} {kind.unit}/s" for seconds in (cpu, clock))
        yield [f"{kind.name}: {name}", report.duration(cpu), *rates, against]


def measure(settings: Settings) -> str:
    kinds = [Pictures, Tokens] if importlib.util.find_spec("PIL") else [Tokens]
    header = ["Batches of 64", "Training process's CPU for a batch", "Ceiling", "Rate", "Against torch"]
    return report.table(header, [row for kind in kinds for row in _rows(kind, settings)])

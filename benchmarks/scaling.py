"""How reading and restoring grow with the size of a file.

`python -m benchmarks.scaling PATH` reads one file, so that the peak memory of a new process can be measured.
"""

import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import ckptds
from benchmarks import data, report
from benchmarks.settings import ROOT, Settings
from benchmarks.timing import median_ratio, medians, peak_memory, require, timed

_READERS: dict[str, Callable[[Path], ckptds.Dataset]] = {
    ".jsonl": ckptds.read_jsonl,
    ".gz": ckptds.read_jsonl,
    ".csv": ckptds.read_csv,
    ".tfrecord": ckptds.read_tfrecord,
    ".parquet": ckptds.read_parquet,
}


def _text(record: Any) -> Any:
    return record if type(record) is bytes else record["text"]


def _read(path: Path) -> tuple[float, int, int]:
    """The seconds that one pass takes, this process's peak resident bytes, and the number of characters read."""
    ds = _READERS[path.suffix](path)
    next(iter(ds))  # A reader imports its library on first use.
    start = time.perf_counter()
    characters = sum(len(_text(record)) for record in ds)
    seconds = time.perf_counter() - start
    return seconds, peak_memory(), characters


def _read_in_new_process(path: Path, texts: list[str]) -> tuple[float, float]:
    command = [sys.executable, "-m", "benchmarks.scaling", str(path)]
    seconds, peak, characters = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    require(characters == sum(map(len, texts)), f"{path.name} was not read whole")
    return seconds, peak


def _restorer(path: Path, texts: list[str], share: float) -> Callable[[], float]:
    """A function that times one restore, up to its first record, at this share of the file."""
    position, reader = int(len(texts) * share), _READERS[path.suffix]
    with iter(reader(path)) as it:
        it.advance(position)
        blob = it.save_state()

    def restore() -> Any:
        with iter(reader(path)) as it:
            it.restore_state(blob)
            return next(it)

    def seconds() -> float:
        elapsed, record = timed(restore)
        require(_text(record) in (texts[position], texts[position].encode()), f"{path.name} resumed elsewhere")
        return elapsed

    return seconds


def _growth(pairs: list[tuple[float, float]], show: Callable[[float], str]) -> str:
    later, earlier = medians(pairs)
    return f"{show(earlier)} to {show(later)} ({median_ratio(pairs):.2f})"


def measure(settings: Settings) -> str:
    count = settings.scaled(10_000, least=100)
    more = list(data.documents(10 * count))
    fewer = more[:count]
    formats: list[tuple[str, str, Callable[[Path, Iterable[str]], None]]] = [
        ("JSONL", "jsonl", data.write_jsonl),
        ("JSONL, gzipped", "jsonl.gz", data.write_gzipped_jsonl),
        ("CSV", "csv", data.write_csv),
        ("TFRecord", "tfrecord", data.write_tfrecord),
        ("Parquet", "parquet", functools.partial(data.write_parquet, group_rows=count // 10)),
    ]
    rows = []
    for label, suffix, write in formats:
        write(small := settings.folder / f"small.{suffix}", fewer)
        write(large := settings.folder / f"large.{suffix}", more)
        runs = [
            (_read_in_new_process(large, more), _read_in_new_process(small, fewer))
            for _ in range(min(settings.pairs, 3))
        ]
        times, peaks = ([(above[column], below[column]) for above, below in runs] for column in range(2))
        restores = "replays from the start"
        if large.suffix != ".gz":
            late, early = _restorer(large, more, 0.99), _restorer(large, more, 0.01)
            restores = _growth([(late(), early()) for _ in range(3 * settings.pairs)], report.duration)
        rows.append([label, _growth(times, report.duration), _growth(peaks, report.size), restores])
    sizes = f"{count:,} to {10 * count:,} records"
    header = ["Format", f"Time, {sizes}", f"Peak memory, {sizes}", "Restore, at 1% to at 99%"]
    return report.table(header, [*rows, ["Target", "(about 10)", "(about 1)", "(about 1)"]])


if __name__ == "__main__":
    print(json.dumps(_read(Path(sys.argv[1]))))

"""Building an index of JSONL, and a full shuffle through it.

`python -m benchmarks.index PATH COUNT` indexes and shuffles one file, and prints the peak memory of its process.
"""

import itertools
import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ckptds
from benchmarks import data, report
from benchmarks.settings import ROOT, Settings
from benchmarks.timing import median_ratio, medians, new_seed, peak_memory, require, timed

_FEW, _MANY = 20, 2000
_BLOCK = 2**18
_PARQUET_ROWS = {100: 4161, 10_000: 65}
"""By the size of a row group, how many shuffled rows are timed. Each count ends where one fetch does."""

Pass = Callable[[], float]
"""Does a job once, and returns its seconds."""


def _line_ends(path: Path) -> list[int]:
    """The bare scan. With lines of this length, it is faster than numpy's search of each block."""
    with path.open("rb", _BLOCK) as file:
        return list(itertools.accumulate(map(len, file)))


def _by_hand(paths: list[Path], ends: list[np.ndarray]) -> Iterator[Any]:
    """A full shuffle with every offset in memory and every file open."""
    import orjson

    descriptors = [os.open(path, os.O_RDONLY) for path in paths]
    sizes = np.concatenate([np.diff(each, prepend=0) for each in ends])
    columns = np.repeat(descriptors, list(map(len, ends))), sizes, np.concatenate(ends) - sizes
    order = np.random.default_rng(new_seed()).permutation(len(sizes))
    yield from map(orjson.loads, map(os.pread, *(column[order].tolist() for column in columns)))
    for descriptor in descriptors:
        os.close(descriptor)


def _shuffled(pattern: str, index: Path) -> Iterable[Any]:
    return ckptds.read_jsonl(pattern, index=index).shuffle(seed=new_seed())


def _pass_over(make: Callable[[], Iterable[Any]], count: int) -> float:
    seconds, total = timed(lambda: sum(document["id"] for document in make()))
    require(total == count * (count - 1) // 2, "a pass did not yield each document once")
    return seconds


def _rounds(count: int, *passes: Pass) -> list[list[float]]:
    """The seconds of each pass in each round. The first round is not timed, and every other one runs backwards."""
    ways = itertools.islice(itertools.cycle((1, -1)), count + 1)
    rounds = [[each() for each in passes[::way]][::way] for way in ways]
    return [list(seconds) for seconds in zip(*rounds[1:], strict=True)]


def _row(label: str, limits: list[float], times: list[float], amount: float, unit: str, target: float) -> list[str]:
    pairs = list(zip(limits, times, strict=True))
    ratio, (limit, ours) = median_ratio(pairs), medians(pairs)
    rates = f"{report.figure(amount / ours)} {unit} a second against {report.figure(amount / limit)}"
    return [label, f"{ratio:.2f} ({rates})", report.target(f"{target}", ratio >= target)]


def _building(settings: Settings, paths: list[Path], count: int) -> list[str]:
    def scan() -> float:
        seconds, found = timed(lambda: sum(len(_line_ends(path)) for path in paths))
        require(found == count, "the scan missed some lines")
        return seconds

    def build() -> float:
        (index := settings.folder / "built.index").unlink(missing_ok=True)
        seconds, found = timed(lambda: ckptds.build_index(ckptds.read_jsonl(paths), index))
        require(found.records == count, "the index misses some lines")
        return seconds

    megabytes = sum(path.stat().st_size for path in paths) / 1e6
    return _row("Building, as a share of a bare scan", *_rounds(settings.pairs, scan, build), megabytes, "MB", 0.7)


def _memory(settings: Settings) -> list[str]:
    fewer, peaks = settings.scaled(200_000), []
    for count in (fewer, 10 * fewer):
        with (path := settings.folder / f"{count}-ids.jsonl").open("w") as file:
            file.writelines(f'{{"id": {number}}}\n' for number in range(count))
        command = [sys.executable, "-m", "benchmarks.index", str(path), str(count)]
        peaks.append(int(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout))
    ratio = peaks[1] / peaks[0]
    figures = f"{ratio:.2f} ({report.size(peaks[0])} to {report.size(peaks[1])})"
    return [f"Peak memory, {fewer:,} to {10 * fewer:,} records", figures, report.target("at most 1.05", ratio <= 1.05)]


def _parquet(settings: Settings, texts: list[str], group_rows: int) -> list[str]:
    data.write_parquet(path := settings.folder / f"groups-of-{group_rows}.parquet", texts, group_rows)
    rows = ckptds.read_parquet([path] * settings.scaled(1000), index=True)

    def seconds_each(ds: ckptds.Dataset, count: int) -> float:
        seconds, found = timed(list, itertools.islice(ds, count))
        require(len(found) == count and all(row["text"] == texts[row["id"]] for row in found), "some rows are wrong")
        return seconds / count

    in_order, some = min(len(rows), 5 * len(texts)), min(len(rows), _PARQUET_ROWS[group_rows])
    pairs = [
        (seconds_each(rows, in_order), seconds_each(rows.shuffle(seed=new_seed()), some))
        for _ in range(min(settings.pairs, 3))
    ]
    ratio, (plain, shuffled) = median_ratio(pairs), medians(pairs)
    figures = f"{report.figure(ratio)} ({report.figure(1 / shuffled)} rows a second against {report.figure(1 / plain)})"
    return [f"Parquet in groups of {group_rows:,} rows, shuffled, as a share of reading in order", figures, "none"]


def _passes(settings: Settings, lines: list[bytes], files: int) -> tuple[list[Path], Pass, Pass]:
    """That many files of the lines, and a timed shuffle of them by hand and through an index."""
    (folder := settings.folder / f"{files}-shards").mkdir()
    paths = [folder / f"{number:04}.jsonl" for number in range(files)]
    for number, path in enumerate(paths):
        path.write_bytes(b"".join(lines[len(lines) * number // files : len(lines) * (number + 1) // files]))
    by_hand = partial(_by_hand, paths, [np.array(_line_ends(path)) for path in paths])
    ours = partial(_shuffled, f"{folder}/*.jsonl", folder.with_suffix(".index"))
    return paths, partial(_pass_over, by_hand, len(lines)), partial(_pass_over, ours, len(lines))


def measure(settings: Settings) -> str:
    count, many = settings.scaled(400_000, least=100), settings.scaled(_MANY, least=2 * _FEW)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))
    texts = list(data.documents(count))
    lines = [json.dumps({"id": number, "text": text}).encode() + b"\n" for number, text in enumerate(texts)]
    (paths, *over_few), (_, *over_many) = (_passes(settings, lines, each) for each in (_FEW, many))
    del lines
    rows = [_building(settings, paths, count)]
    hand_few, ours_few, hand_many, ours_many = _rounds(min(settings.pairs, 5), *over_few, *over_many)
    for label, limit, ours, target in [
        (f"A full shuffle of {_FEW} files, as a share of `pread` and parse", hand_few, ours_few, 0.6),
        (f"The same of {many:,} files", hand_many, ours_many, 0.6),
        (f"A full shuffle of {many:,} files, as a share of one of {_FEW}", ours_few, ours_many, 0.95),
    ]:
        rows.append(_row(label, limit, ours, count, "documents", target))
    rows += [_memory(settings), *(_parquet(settings, texts[: count // 20], group_rows) for group_rows in _PARQUET_ROWS)]
    return report.table(["With an index", "Measured", "Target"], rows)


if __name__ == "__main__":
    _pass_over(partial(_shuffled, sys.argv[1], Path(f"{sys.argv[1]}.index")), int(sys.argv[2]))
    print(peak_memory())

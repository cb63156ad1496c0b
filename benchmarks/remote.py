"""Reading from a web server that answers every request after 30 ms."""

import multiprocessing
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import ckptds
from benchmarks import data, report
from benchmarks.settings import Settings
from benchmarks.timing import median_ratio, medians, new_seed, require, timed
from ckptds import Dataset
from tests.servers import Request, web_server

DELAY = 0.03
_ROW, _BATCH, _SERIAL_ROWS = 2048, 32, 40

Log = Callable[[], list[Request]]
"""Gives the requests since it was last called."""


def _serve(folder: Path, pipe: Connection) -> None:
    with web_server(folder) as server:
        server.delay = DELAY
        pipe.send(server.url)
        while pipe.recv():
            requests, server.requests = server.requests, []
            pipe.send(requests)


@contextmanager
def _server(folder: Path) -> Iterator[tuple[str, Log]]:
    """In another process, so that it takes no turns with the reader's threads."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(folder, theirs), daemon=True)
    process.start()
    theirs.close()

    def log() -> list[Request]:
        ours.send(True)
        return ours.recv()

    try:
        yield ours.recv(), log
    finally:
        ours.send(False)
        process.join()


def write_zst(path: Path, texts: Iterable[str]) -> None:
    import zstandard

    data.write_jsonl(path, texts)
    path.write_bytes(zstandard.compress(path.read_bytes(), 1))


def _one_pass(paths: list[str]) -> tuple[float, float, int]:
    """The seconds to the first document, the seconds for the rest, and their characters."""
    start, (_, rows) = timed(lambda: (next(rows := iter(ckptds.read_jsonl(paths))), rows))
    return start, *timed(sum, (len(row["text"]) for row in rows))


def _sequential(settings: Settings, paths: list[str], urls: list[str]) -> list[str]:
    pairs, starts = [], []
    for _ in range(min(settings.pairs, 5)):
        (_, local, expected), (start, remote, found) = _one_pass(paths), _one_pass(urls)
        starts.append(start)
        require(found == expected, "the remote shards read differently")
        pairs.append((local, remote))
    ratio, (local, remote) = median_ratio(pairs), medians(pairs)
    figures = f"{ratio:.2f} of the local rate ({report.duration(remote)} against {report.duration(local)})"
    figures += f", after {report.duration(statistics.median(starts))} to the first document"
    return [f"{len(paths)} `.jsonl.zst` shards", figures, report.target("0.8", ratio >= 0.8)]


def _shuffled(settings: Settings, url: str) -> list[str]:
    rows, files = settings.scaled(4096, least=_SERIAL_ROWS), 4
    for number in range(files):
        np.random.default_rng(number).integers(2**16, size=rows * _ROW, dtype="uint16").tofile(
            settings.folder / f"remote-{number}.bin"
        )
    local, remote = (ckptds.read_tokens(f"{root}/remote-*.bin", _ROW, "uint16") for root in (settings.folder, url))
    pairs = []
    for seed in (new_seed() for _ in range(min(settings.pairs, 3))):
        expected, wanted = (each.shuffle(seed=seed).take(rows).batch(_BATCH) for each in (local, remote))
        seconds, batches = timed(list, wanted)
        require(np.array_equal(np.concatenate(batches), np.concatenate(list(expected))), "the remote rows differ")
        with remote._stage.paths.open(0) as file:
            offsets = np.linspace(file.size - 2 * _ROW, 8192, _SERIAL_ROWS, dtype=int).tolist()
            serial = timed(list, (file.read(offset, 2 * _ROW) for offset in offsets))[0]
        pairs.append((rows / seconds, _SERIAL_ROWS / serial))
    ratio, (ours, serial) = median_ratio(pairs), medians(pairs)
    figures = f"{ratio:.1f} times the serial rate ({report.figure(ours)} rows a second against {report.figure(serial)})"
    return ["Shuffled `read_tokens` rows", figures, report.target("16", ratio >= 16)]


def _cached(settings: Settings, urls: list[str], log: Log) -> list[str]:
    def dataset() -> Dataset:
        return ckptds.read_jsonl(urls, cache_dir=settings.folder / "shards")

    def downloaded() -> int:
        return sum(request.size for request in log())

    log()
    iterator = iter(dataset())
    iterator.advance(7)
    blob, count = iterator.save_state(), sum(1 for _ in iterator)
    first = downloaded()
    require(sum(1 for _ in dataset()) == count + 7, "the second epoch differs")
    second, iterator = downloaded(), iter(dataset())
    iterator.restore_state(blob)
    require(sum(1 for _ in iterator) == count, "the restored epoch differs")
    restore = downloaded()
    figures = f"{report.size(first)}, then {second} B in a second epoch and {restore} B after a restore"
    return ["Downloaded with `cache_dir`", figures, report.target("nothing again", not second + restore)]


def _starting(settings: Settings, url: str, log: Log) -> list[str]:
    count = settings.scaled(2000, least=65)
    (settings.folder / "many").mkdir()
    data.shards(settings.folder / "many", count, 10, data.write_jsonl)
    log()
    iterator = iter(ckptds.read_jsonl(f"{url}/many/*"))
    next(iterator)
    start = len(log())
    again = iter(ckptds.read_jsonl(f"{url}/many/*"))
    again.restore_state(iterator.save_state())
    require(next(again) == next(iterator), "the restored stream differs")
    restore = len(log())
    figures = f"{start} to the first element, {restore} for a restore"
    return [f"Requests with {count:,} shards", figures, report.target("100", max(start, restore) <= 100)]


def measure(settings: Settings) -> str:
    paths = data.shards(settings.folder, data.SHARDS, settings.scaled(60_000, least=10), write_zst)
    with _server(settings.folder) as (url, log):
        urls = [f"{url}/{Path(path).name}" for path in paths]
        rows = [_sequential(settings, paths, urls), _shuffled(settings, url), _cached(settings, urls, log)]
        rows.append(_starting(settings, url, log))
    return report.table(["At 30 ms a request", "Measured", "Target"], rows)

"""`ckptds index`: its arguments and its output."""

import argparse
import json
import os
import pkgutil
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ckptds
from ckptds._cli import terminal
from ckptds.common.messages import escaped
from ckptds.errors import CheckpointError
from ckptds.parallel.cpus import usable_cpus

_SOUND, _PROBLEMS, _TROUBLE = 0, 1, 2
_SUFFIXES = {
    "jsonl": "jsonl|jsonlines|ndjson|json",
    "csv": "csv|tsv|tab",
    "tfrecord": "tfrecords?",
    "tar": "tar|tgz",
    "lines": "txt|text|log",
}
_OWN_OPTIONS = {
    "encoding": ("lines", "jsonl", "csv"),
    **dict.fromkeys(("delimiter", "skip_rows", "column_names", "quoting"), ("csv",)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Build the index that a reader takes as index=, or bring it up to date. Only new and changed files are read. "
        "Quote a glob, and give the reader the same one: then it takes its files from the index, and lists nothing."
    )
    parser.epilog = "The exit status is 0, or 1 if there are bad records or damaged files, or 2 if nothing was built."
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, a glob or a URL")
    parser.add_argument("-o", "--index", required=True, metavar="INDEX", help="the path or URL of the index")
    parser.add_argument("--check", action="store_true", help="also parse every record, and report the bad ones")
    parser.add_argument("--workers", type=int, metavar="N", help="how many processes read (default: one for each core)")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--format", choices=list(_SUFFIXES), help="by default, what the first path's suffix says")
    kind.add_argument("--parse", metavar="MODULE:FUNCTION", help="the parse function of read_records")
    reader = parser.add_argument_group("the reader's arguments", argument_default=argparse.SUPPRESS)
    reader.add_argument("--exclude", action="append", metavar="NAME", help="a name or a glob to leave out")
    reader.add_argument("--encoding")
    reader.add_argument("--delimiter")
    reader.add_argument("--skip-rows", type=int, metavar="N")
    reader.add_argument("--column-names", type=lambda text: text.split(","), metavar="A,B")
    reader.add_argument("--no-quoting", dest="quoting", action="store_false")
    reader.add_argument("--max-record-bytes", type=int, metavar="N")
    reader.add_argument("--storage-options", type=json.loads, metavar="JSON")


def run(options: argparse.Namespace) -> int:
    from concurrent.futures import BrokenExecutor  # The other commands start faster without it.

    try:
        dataset = _reader(options)
        with _processes(options.workers, len(dataset._stage.paths)) as executor:
            report = ckptds.build_index(dataset, options.index, executor=executor, check=options.check)
    except (ValueError, TypeError, OSError, ImportError, CheckpointError, BrokenExecutor) as error:
        print(escaped(f"ckptds index: {error}"), file=sys.stderr)
        return _TROUBLE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    bad = f", of which {report.bad_records:,} bad" if options.check or report.bad_records else ""
    files = f"{report.files:,} file{'s' * (report.files != 1)}, of which {report.scanned:,} read"
    try:
        terminal.write_lines(
            [*report.problems, f"{files}; {report.records:,} record{'s' * (report.records != 1)}{bad}"]
        )
    except BrokenPipeError:
        terminal.discard_output()
    return _PROBLEMS if report.problems else _SOUND


def _reader(options: argparse.Namespace) -> Any:
    own = ("command", "paths", "index", "check", "workers", "format", "parse")
    named = {name: value for name, value in vars(options).items() if name not in own}
    form = "records" if options.parse else options.format or _format_of(options.paths[0])
    for name in named:
        if form not in _OWN_OPTIONS.get(name, (form,)):
            raise ValueError(f"read_{form} has no argument {name}")
    if options.parse:
        sys.path.insert(0, os.getcwd())
        try:
            named["parse"] = pkgutil.resolve_name(options.parse)
        except AttributeError as error:
            raise ImportError(f"cannot find {options.parse}: {error}") from None
    return getattr(ckptds, f"read_{form}")(options.paths, **named)


def _format_of(path: str) -> str:
    name = path.rpartition("/")[2].lower()
    if ".parquet" in name:
        raise ValueError("Parquet needs no index file, since its footers are enough. Pass index=True to read_parquet.")
    for form, suffixes in _SUFFIXES.items():
        if re.search(rf"\.({suffixes})\b", name):
            return form
    raise ValueError("the first path's suffix does not say what format the files have. Pass --format or --parse.")


@contextmanager
def _processes(workers: int | None, files: int) -> Iterator[Any]:
    """None where one process is enough."""
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    if workers is not None and workers < 1:
        raise ValueError(f"--workers must be at least 1, but got {workers}")
    if (count := min(workers or usable_cpus(), files)) == 1:
        yield None
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _end_with_parent)
    try:
        yield pool
    except BaseException:
        for child in multiprocessing.active_children():  # Each may have minutes of one file to go.
            child.terminate()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
    import multiprocessing

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()

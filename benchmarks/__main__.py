"""Measure ckptds against hand-written code and against its peers. docs/benchmarks.md gives the method."""

import argparse
import importlib.util
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    chart,
    checkpoints,
    corpora,
    handover,
    importing,
    index,
    profiling,
    ranks,
    remote,
    report,
    scaling,
    seeding,
    tensors,
    throughput,
)
from benchmarks.settings import ALL_PEERS, ROOT, Settings, hush_peers
from benchmarks.workloads import arrays, elements, jsonl, text, tfrecord, workers

_RACES = [elements.WORKLOAD, arrays.WORKLOAD, text.WORKLOAD, text.LINES, workers.WORKLOAD, tfrecord.WORKLOAD]
WORKLOADS = {each.name.lower(): each for each in _RACES + jsonl.WORKLOADS}
TABLES: dict[str, Callable[[Settings], str]] = {
    "corpora": corpora.measure,
    "handover": handover.measure,
    "seeding": seeding.measure,
    "checkpoints": checkpoints.measure,
    "tensors": tensors.measure,
    "profiling": profiling.measure,
    "import": importing.measure,
    "scaling": scaling.measure,
    "index": index.measure,
    "ranks": ranks.measure,
    "remote": remote.measure,
}
SECTIONS = [*WORKLOADS, *TABLES]
DOCS = ROOT / "docs"


def _options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS, metavar="SECTION", help=", ".join(SECTIONS))
    add("--peers", nargs="*", choices=ALL_PEERS, default=[*ALL_PEERS], help="the peers to run; with no names, none")
    add("--scale", type=float, default=1.0, help="a factor on the size of the data, such as 0.01 for a smoke run")
    add("--pairs", type=int, default=7, help="timed pairs for each ratio (7); a slow peer stops after 3")
    add("--tokenizer", type=Path, metavar="FILE", help="GPT-2's tokenizer.json, in place of a download from the hub")
    add("--write", nargs="?", type=Path, const=DOCS, metavar="FOLDER", help="update benchmarks.md and .svg in docs")
    options = parser.parse_args(arguments)
    if not 0 < options.scale <= 10 or options.pairs < 1:
        parser.error("--scale must be above 0 and at most 10, and --pairs at least 1")
    if options.write:
        chosen = WORKLOADS.keys() & options.only
        if not (options.write / "benchmarks.md").is_file():
            parser.error(f"--write updates benchmarks.md, but {options.write} has none. Copy docs/benchmarks.md there.")
        if options.write.resolve() == DOCS and options.scale != 1:
            parser.error("the docs describe data of full size. Drop --scale, or give --write another folder.")
        if 0 < len(chosen) < len(WORKLOADS):
            parser.error("the workloads share a table, so --write needs all of them or none")
        if chosen and not importlib.util.find_spec("matplotlib"):
            parser.error("the chart needs matplotlib: pip install -e '.[bench]'")
    if "corpora" in options.only:
        if not importlib.util.find_spec("tokenizers"):
            parser.error("the section corpora needs tokenizers: pip install -e '.[bench]'")
        try:
            options.tokenizer = options.tokenizer or corpora.fetch_tokenizer()
        except subprocess.CalledProcessError:
            parser.error(f"cannot download tokenizer.json of {corpora.MODEL}. Pass a copy with --tokenizer.")
    return options


def main(arguments: list[str]) -> None:
    options, began = _options(arguments), time.monotonic()
    provenance = report.provenance(shlex.join(["python", "-m", "benchmarks", *arguments]))

    def announce(section: str) -> None:
        print(f"[{time.monotonic() - began:3.0f} s] {section}", file=sys.stderr, flush=True)

    def publish(block: str, content: str) -> None:
        print(f"## {block}\n\n{content}\n", flush=True)
        if options.write:
            page = options.write / "benchmarks.md"
            updated = report.with_block(page.read_text("utf-8"), block, f"{content}\n\n{provenance}")
            page.write_text(updated, "utf-8")

    with tempfile.TemporaryDirectory(prefix="ckptds-benchmarks-") as folder:
        settings = Settings(Path(folder), options.scale, options.pairs, tuple(options.peers), options.tokenizer)
        hush_peers(settings.folder)
        results = []
        for name, workload in WORKLOADS.items():
            if name in options.only:
                announce(name)
                results.append(throughput.race(workload, settings))
        if results:
            picture = "![Each library's share of the limit, by workload](benchmarks.svg)\n\n" if options.write else ""
            publish("workloads", picture + throughput.summary(results))
            if options.write:
                chart.draw([each for each in results if each.workload.has_peers], options.write / "benchmarks.svg")
        for name, measure in TABLES.items():
            if name in options.only:
                announce(name)
                publish(name, measure(settings))
    announce("done")
    print(provenance)


if __name__ == "__main__":
    main(sys.argv[1:])

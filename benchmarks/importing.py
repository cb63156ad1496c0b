"""What importing each library adds to numpy's import, in new processes with bytecode cached."""

import json
import os
import statistics
import subprocess
import sys

from benchmarks import report
from benchmarks.settings import NAMES, OURS, PEERS, ROOT, Settings

_MODULES = {OURS: "ckptds", **PEERS, "torchdata": "torchdata.nodes"}
_OPTIONAL = {"fsspec", "pyarrow", "zstandard", "google", "google_crc32c", "hypothesis", "torch", "lightning", "orbax"}
_PROBE = """
import sys, time, numpy
before, start = set(sys.modules), time.perf_counter()
{code}
seconds, loaded = time.perf_counter() - start, sorted(set(sys.modules) - before)
import json
print(json.dumps([seconds, loaded]))
"""
_FIRST_BATCH = "import ckptds; next(iter(ckptds.Dataset.range(64).shuffle().map(abs).batch(8)))"


def _probe(name: str, settings: Settings, code: str = "") -> tuple[float, list[str]]:
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    if name == OURS:  # The peers were compiled when they were installed, but a checkout was not.
        environment["PYTHONPYCACHEPREFIX"] = str(settings.folder / "bytecode")
    command = [sys.executable, "-c", _PROBE.format(code=code or f"import {_MODULES[name]}")]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True)
    seconds, loaded = json.loads(done.stdout)
    return seconds, loaded


def measure(settings: Settings) -> str:
    _, loaded = _probe(OURS, settings)  # This run writes the bytecode.
    optional = sorted(_OPTIONAL.intersection(loaded))
    times = {
        name: statistics.median(
            _probe(name, settings)[0] for _ in range(settings.pairs if name == OURS else min(settings.pairs, 3))
        )
        for name in NAMES
        if not settings.absence(name)
    }
    first_batches = [_probe(OURS, settings, _FIRST_BATCH)[0] for _ in range(1 + settings.pairs)][1:]
    cells = [settings.absence(name) or report.duration(times[name]) for name in NAMES]
    rows = [
        ["Time added to numpy's import", *cells, report.target("at most 50 ms", times[OURS] <= 0.05)],
        ["The same, up to a first batch", report.duration(statistics.median(first_batches)), *[""] * 5],
        ["Optional packages loaded", ", ".join(optional) or "none", *[""] * 4, report.target("none", not optional)],
    ]
    return report.table(["", *NAMES, "Target"], rows)

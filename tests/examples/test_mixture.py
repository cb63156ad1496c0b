import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(checkpoints, steps, *options):
    command = [sys.executable, ROOT / "examples/mixture.py", "--checkpoints", checkpoints, f"--steps={steps}", *options]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONWARNINGS": "error::UserWarning"}
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=environment).stdout.splitlines()


def test_stopped_at_any_batch_it_resumes_exactly_from_a_small_state(tmp_path):
    straight = run(tmp_path / "straight", 170)  # Into the second epoch of the web corpus.
    assert len({re.search("crc (.*),", line)[1] for line in straight}) == 170
    assert max(int(re.search(r"state (\d+) bytes", line)[1]) for line in straight) <= 4096

    corpora = tmp_path / "straight" / "corpora"
    own = ["--web", corpora / "*.gz", "--books", corpora / "*.parquet"]
    assert run(tmp_path / "broken", 1) == straight[:1]
    for start, stop, options in [(1, 37, []), (37, 120, own), (120, 170, [])]:
        assert run(tmp_path / "broken", stop, *options) == [f"resuming after batch {start}", *straight[start:stop]]

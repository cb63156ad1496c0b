"""The image classifier, killed at moments that the drill draws."""

import os
import runpy
import sys

import pytest

from ckptds.testing import drill
from tests.helpers import ROOT

pytest.importorskip("torch")
pytest.importorskip("PIL")

PROGRAM = ROOT / "examples/image_classifier.py"

# The unbroken run and the first that is killed have no workers. The restarts have 1, 2 and 0.
LAUNCH = """
runs=$(wc -l < "$0/workers")
workers=$(( runs ? (runs - 1) % 3 : 0 ))
echo $workers >> "$0/workers"
exec "$2" -W 'error:DataLoader' "$3" "$0/shapes" --output "$1" --epochs 3 --workers $workers
"""


def test_killed_and_resumed_with_other_workers_it_ends_with_the_same_weights(tmp_path):
    runpy.run_path(str(PROGRAM))["make_up_pictures"](tmp_path / "shapes")
    (tmp_path / "workers").touch()
    command = ["sh", "-c", LAUNCH, str(tmp_path), "{dir}", sys.executable, str(PROGRAM)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    report = drill(command, compare=["{dir}/weights.pt"], kills=3, env=environment)
    assert "all 24 batches" in report.verdict
    assert (tmp_path / "workers").read_text().split() == ["0", "0", "1", "2", "0"]

"""examples/torchrun_elastic.py under the real torchrun, on loopback."""

import hashlib
import runpy
import sys
from pathlib import Path

import pytest

from ckptds.testing import drill
from tests.examples.launching import AFRESH, command, torchrun

pytest.importorskip("torch")

SCRIPT = Path(__file__).parents[2] / "examples" / "torchrun_elastic.py"
PROGRAM = [SCRIPT, "--save-every", 5, "--steps"]


def test_killed_on_two_ranks_then_three_it_ends_on_one_with_the_batches_of_an_unbroken_run(tmp_path):
    start, on_two = torchrun(tmp_path, 2, *PROGRAM, 10**6, kill_after=23)
    second, on_three = torchrun(tmp_path, 3, *PROGRAM, 10**6, kill_after=on_two[-1][0] + 17)
    steps = on_three[-1][0] + 20
    third, on_one = torchrun(tmp_path, 1, *PROGRAM, steps)

    assert start == 0 and 20 <= second <= on_two[-1][0] and second + 10 <= third <= on_three[-1][0]
    kept = on_two[:second] + on_three[: third - second] + on_one
    assert [step for step, _, _ in kept] == list(range(1, steps + 1))
    undistributed = runpy.run_path(str(SCRIPT))["make_dataset"]().take(steps)
    expected = [hashlib.sha256(batch.tobytes()).hexdigest()[:16] for batch in undistributed]
    assert len(set(expected)) == steps
    for step, digest, _ in on_two + on_three + on_one:
        assert digest == expected[step - 1], f"step {step}"
    losses = [loss for _, _, loss in kept]
    assert losses[0] > losses[second] + 0.3 and losses[second] > losses[third] > losses[-1]  # The model went on too.


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="the drill needs Linux")
def test_it_passes_the_drill_on_two_ranks(tmp_path):
    words, environment = command(tmp_path, 2, *PROGRAM, 30)
    words = [*AFRESH, *words, "--checkpoint", "{dir}/job.pt"]
    report = drill(words, kills=2, compare="{dir}/job.pt", cwd=tmp_path, env=environment)
    assert "all 30 batches on 2 ranks" in report.verdict
    assert report.kills[1].endswith("had just begun job.partial")

"""examples/torchrun_elastic.py under the real torchrun, on loopback."""

import contextlib
import hashlib
import ipaddress
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytest.importorskip("torch")

SCRIPT = Path(__file__).parents[2] / "examples" / "torchrun_elastic.py"
SAVE_EVERY = 5


def torchrun(folder, ranks, steps, kill_after=None):
    """The step that the job resumed at, and the (step, batch digest, loss) of each step that it then took."""
    # torch's TCP store listens on every interface whatever the address, so the launcher and the ranks meet in files.
    launch = ["--nproc-per-node", ranks, "--local-addr", "127.0.0.1", "--master-addr", "127.0.0.1"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--rdzv-endpoint", folder / f"agent{ranks}"]
    options = ["--steps", steps, "--save-every", SAVE_EVERY, "--init-method", (folder / f"ranks{ranks}").as_uri()]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
    words = [sys.executable, "-m", "torch.distributed.run", *map(str, [*launch, SCRIPT, *options])]
    output, family = "", []
    with subprocess.Popen(words, cwd=folder, env=os.environ | environment, stdout=subprocess.PIPE, text=True) as job:
        try:
            for line in job.stdout:
                output += line
                if line.startswith(f"step {kill_after} "):
                    break
            if kill_after is None:
                assert job.wait() == 0
        finally:
            if job.poll() is None:
                launcher = psutil.Process(job.pid)
                family = [launcher, *launcher.children(recursive=True)]
            sockets = []
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
                    sockets += process.net_connections()
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        output += job.stdout.read()
    if kill_after is not None:
        assert len(family) > ranks
        assert sockets and all(ipaddress.ip_address(socket.laddr.ip).is_loopback for socket in sockets)
    found = re.findall(r"step (\d+)  batch (\w+)  loss ([\d.]+)\n", output)
    resumed = int(re.search(rf"at step (\d+) with world size {ranks}", output)[1])
    return resumed, [(int(step), digest, float(loss)) for step, digest, loss in found]


def test_killed_on_two_ranks_then_three_it_ends_on_one_with_the_batches_of_an_unbroken_run(tmp_path):
    start, on_two = torchrun(tmp_path, 2, 10**6, kill_after=23)
    second, on_three = torchrun(tmp_path, 3, 10**6, kill_after=on_two[-1][0] + 17)
    steps = on_three[-1][0] + 20
    third, on_one = torchrun(tmp_path, 1, steps)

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

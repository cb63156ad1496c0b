"""Running a program as two ranks that meet on loopback."""

import json
import os
import subprocess
import sys

from tests.helpers import ROOT


def on_two_ranks(arguments, folder, variables_of):
    """What each rank has written to its file in `folder`. `variables_of` gives a rank's own environment."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "PYTHONPATH": ROOT}
    command = [sys.executable, *arguments, folder]
    processes = [subprocess.Popen(command, cwd=ROOT, env=environment | variables_of(rank)) for rank in "01"]
    try:
        assert [process.wait(500) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in "01"]

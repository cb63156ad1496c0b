"""Running an example under the real torchrun, on loopback."""

import contextlib
import ipaddress
import os
import re
import subprocess
import sys

import psutil

AFRESH = ["sh", "-c", 'rm -f agent2 ranks2; exec "$@"', "sh"]
"""Goes before a command for two ranks that is run again, since a killed job leaves the files that it met in."""


def command(folder, ranks, script, *options):
    """The words, and the variables to set."""
    # torch's TCP store listens on every interface whatever the address, so the launcher and the ranks meet in files.
    launch = ["--nproc-per-node", ranks, "--local-addr", "127.0.0.1", "--master-addr", "127.0.0.1"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--rdzv-endpoint", folder / f"agent{ranks}"]
    options = [*options, "--init-method", (folder / f"ranks{ranks}").as_uri()]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
    return [sys.executable, "-m", "torch.distributed.run", *map(str, [*launch, script, *options])], environment


def torchrun(folder, ranks, script, *options, kill_after=None):
    """The step that the job resumed at, and the (step, batch digest, loss) of each step that it then took."""
    words, environment = command(folder, ranks, script, *options)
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
                    sockets += [each for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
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

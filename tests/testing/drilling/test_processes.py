"""The drill ends every process that it started, and no other."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from ckptds.testing import drill

# A daemon: it leaves the session, loses its parent and ignores TERM. The program goes on once that has written its id.
DAEMON = """
(setsid sh -c 'trap "" TERM; echo $$ > "$0.new"; mv "$0.new" "$0"; exec sleep 600' "$1" &)
until [ -e "$1" ]; do sleep 0.01; done
"""


def test_a_daemon_is_gone_afterwards_and_a_bystander_is_not(tmp_path):
    with subprocess.Popen(["sleep", "600"]) as bystander:
        try:
            drill(["sh", "-c", DAEMON, "{dir}", tmp_path / "pid"], check=False)
            assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
            assert psutil.Process(bystander.pid).status() == psutil.STATUS_SLEEPING
        finally:
            bystander.kill()


def test_the_time_limit_ends_a_program_that_hangs():
    before = psutil.Process().children(recursive=True)
    report = drill(["sh", "-c", "sleep 600", "{dir}"], timeout=0.2, check=False)
    assert report.status == 2 and report.verdict.startswith("in the unbroken run, the time limit was reached")
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_killing_the_drill_leaves_no_process(tmp_path, number):
    command = [sys.executable, "-m", "ckptds", "drill", "--", "sh", "-c", DAEMON + "sleep 600", "{dir}", "pid"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        while not (tmp_path / "pid").exists() and process.poll() is None:
            time.sleep(0.01)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
    assert int((tmp_path / "pid").read_text()) in [each.pid for each in family]
    assert psutil.wait_procs(family[1:], timeout=60)[1] == []  # The first is the supervisor, which init has to reap.

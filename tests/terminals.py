"""Running a program whose standard error is a real terminal."""

import contextlib
import os
import pty
import subprocess
import sys
import termios
import textwrap

AT_ONCE = "import ckptds.common.progress; ckptds.common.progress.DELAY = 0\n"


def shown(code, *, terminal=True, prelude=AT_ONCE, **env):
    """What `code` writes to standard error."""
    command, env = [sys.executable, "-c", prelude + textwrap.dedent(code)], os.environ | env
    if not terminal:
        return subprocess.run(command, env=env, check=True, stderr=subprocess.PIPE, text=True).stderr
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 200))
    with subprocess.Popen(command, env=env, stderr=theirs) as process, open(ours, "rb", buffering=0) as screen:
        os.close(theirs)
        text = b""
        with contextlib.suppress(OSError):  # How Linux says that the other end is closed.
            while more := screen.read(4096):
                text += more
    assert process.returncode == 0, text.decode()
    return text.decode()

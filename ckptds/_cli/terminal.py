"""The only way to standard output. Text from a file stays text, but cannot move the cursor or reorder a line."""

import json
import os
import sys
from collections.abc import Iterable
from typing import Any

from ckptds.common.messages import CONTROL, escaped


def write_lines(lines: Iterable[str]) -> None:
    for line in lines:
        sys.stdout.buffer.write(f"{escaped(line)}\n".encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()


def write_json(value: Any) -> None:
    """On one line and in UTF-8. Control characters occur only inside strings, where JSON's escapes are valid."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    sys.stdout.buffer.write(CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n")
    sys.stdout.buffer.flush()


def discard_output() -> None:
    """After a failed write, so that Python does not try again, and complain, as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

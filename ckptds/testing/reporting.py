"""From a `Fault` to the `AssertionError` that a user reads."""

import contextlib
import re
import textwrap
import warnings
from collections.abc import Iterator

from ckptds.testing.blame import first_stage_at_fault
from ckptds.testing.subject import Fault, Subject

_IMPORTS = {
    "ckptds.": "import ckptds",
    "json.": "import json",
    "pickle.": "import pickle",
    "verify_next(": "from ckptds.testing import verify_next",
}


@contextlib.contextmanager
def reported(check: str, subject: Subject, *, blame: bool = True) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* draws from the global generator")  # The checks show what comes of that.
        try:
            yield
        except Fault as fault:
            raise AssertionError(_message(check, subject, fault, blame)) from fault.__cause__


def _message(check: str, subject: Subject, fault: Fault, blame: bool) -> str:
    try:
        for _ in range(2 if fault.lines else 0):  # Two runs may have agreed by chance.
            subject.check_deterministic()
    except Fault as deeper:
        fault = deeper
    where = "" if fault.break_point is None else f" at break point {fault.break_point}"
    parts = [f"{check} failed{where}: {fault.text}"]
    if blame and subject.dataset is not None:
        parts.append(first_stage_at_fault(subject))
    if fault.lines:
        parts.append("To reproduce:\n\n" + textwrap.indent(as_code(fault.lines), "    "))
    return "\n".join(parts)


def as_code(lines: list[str]) -> str:
    """The history with its imports, and without the files that nothing reads."""
    read = set(re.findall(r"\((file\d+)\)", "\n".join(lines)))
    lines = [line for line in lines[:-1] if not line.startswith("file") or line.split()[0] in read] + lines[-1:]
    code = "\n".join(lines)
    return "\n".join([*(line for name, line in _IMPORTS.items() if name in code), code])

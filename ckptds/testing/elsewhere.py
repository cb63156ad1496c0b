"""Restoring states in a new process, under another hash seed."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from ckptds.testing.scenarios import SOME
from ckptds.testing.subject import Fault, Subject
from ckptds.testing.trial import Saved, Trial

_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from ckptds.testing.elsewhere import main; main(sys.argv[1])"


def new_process(subject: Subject) -> None:
    import cloudpickle

    histories = []
    for point in subject.break_points(SOME):
        with Trial(subject) as trial:
            trial.read_to(point)
            histories.append((trial.save(), trial.lines))
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    with tempfile.TemporaryDirectory(prefix="ckptds-") as folder:
        job = Path(folder, "job")
        try:
            job.write_bytes(cloudpickle.dumps((subject.ds_fn, subject.via, subject.expected, histories)))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"ds_fn cannot be sent to a new process: {error}. Build what it needs inside the function."
            ) from error
        child = subprocess.run(
            [sys.executable, "-c", _CHILD, str(job), *map(str, sys.path)],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if child.returncode:
            raise RuntimeError(f"the new process could not run ds_fn, and said:\n{child.stderr[-4000:]}")
        if found := pickle.loads(job.read_bytes()):
            text, break_point, lines = found
            raise Fault(
                f"in a new process with PYTHONHASHSEED={hash_seed}, {text}", break_point=break_point, lines=lines
            )


def main(path: str) -> None:
    """The new process. It replaces the job with what it has found."""
    histories: list[tuple[Saved, list[str]]]
    ds_fn, via, expected, histories = pickle.loads(Path(path).read_bytes())
    subject = Subject(ds_fn, None, via)
    subject.expected = expected
    found = None
    try:
        for saved, lines in histories:
            with Trial(subject) as trial:
                trial.lines[:0] = [*lines, "# From here on, in the new process:"]
                trial.restore(saved)
                trial.finish()
    except Fault as fault:
        found = fault.text, fault.break_point, fault.lines
    Path(path).write_bytes(pickle.dumps(found))

import sys
import tempfile

import pytest

from tests.helpers import ROOT

collect_ignore = ["trainer.py"]  # A script, which the search for doctests would run.
if not sys.platform.startswith("linux"):
    collect_ignore += ["test_drill.py", "test_processes.py"]


@pytest.fixture(autouse=True)
def _trials_in_the_tests_own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

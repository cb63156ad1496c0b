import importlib.util
import sys

import pytest

collect_ignore_glob = [] if all(map(importlib.util.find_spec, ["accelerate", "transformers"])) else ["*.py"]


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """Accelerate keeps its settings for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()

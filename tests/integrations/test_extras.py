import subprocess
import sys

import pytest


@pytest.mark.parametrize("extra", ["torch", "lightning", "orbax", "huggingface"])
def test_a_missing_library_is_an_error_that_names_the_extra(extra):
    library = "transformers" if extra == "huggingface" else extra
    code = f"import sys; sys.modules[{library!r}] = None; import ckptds.integrations.{extra}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError") and f"pip install 'ckptds[{extra}]'" in last_line

"""Unchanged programs restore in a new process without a word, and edits are noticed."""

import importlib.util
import json
import re
import sys
import textwrap
import types
import warnings
from itertools import islice
from pathlib import Path

import pytest

from ckptds.identity.data import element_digest
from tests.helpers import run_python
from tests.identity import programs

SUITES = {
    "light": (programs.PRELUDE, programs.UNCHANGED | programs.EDITED),
    "heavy": (programs.PRELUDE + programs.HEAVY_PRELUDE, programs.HEAVY_UNCHANGED | programs.HEAVY_EDITED),
}
SAVED_AT = 3


def run_all(suite, folder, run):
    """One start of every program. It prints what each was warned of, and the elements that followed the state."""
    prelude, sources = SUITES[suite]
    results = {}
    for number, (name, source) in enumerate(sources.items()):
        here, state = Path(folder, f"{number}-{run}"), Path(folder, f"{number}.state")
        if run:
            Path(folder, f"{number}-0").rename(here)
        else:
            here.mkdir()
            for i in range(12):
                (here / f"{i}.txt").write_text(f"file {i}\n")
        script = sys.modules["script"] = types.ModuleType("script")
        script.RUN, script.HERE = run, here
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            exec(prelude + re.sub(r"<<(.*?)\|(.*?)>>", rf"\{run + 1}", textwrap.dedent(source)), vars(script))
            with script.ds.iterator() as it:
                if run:
                    it.restore_state(state.read_bytes())
                else:
                    list(islice(it, SAVED_AT))
                    state.write_bytes(it.save_state())
                following = [element_digest(element).hex() for element in islice(it, 5)]
        said = [str(each.message) for each in caught if each.category.__module__.startswith("ckptds")]
        results[name] = said, following
    print(json.dumps(results))


def both_runs(suite, folder):
    code = "import sys, tests.identity.test_programs as t; t.run_all(*sys.argv[1:3], int(sys.argv[3]))"
    code = f"import warnings; warnings.resetwarnings(); {code}"
    return [json.loads(run_python(code, suite, folder, run, hash_seed=run + 1)) for run in (0, 1)]


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    return both_runs("light", tmp_path_factory.mktemp("light"))


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    if not all(map(importlib.util.find_spec, ["torch", "transformers", "datasets"])):
        pytest.skip("needs torch, transformers and datasets")
    return both_runs("heavy", tmp_path_factory.mktemp("heavy"))


@pytest.fixture
def outcome(request, name):
    return [results[name] for results in request.getfixturevalue("light" if name in SUITES["light"][1] else "heavy")]


@pytest.mark.parametrize("name", programs.UNCHANGED | programs.HEAVY_UNCHANGED)
def test_an_unchanged_program_goes_on_in_silence(outcome, name):
    (said_first, unbroken), (said, resumed) = outcome
    assert said_first == said == []
    assert len(resumed) == 5
    assert resumed == unbroken or name == "another world size"


@pytest.mark.parametrize("name", programs.EDITED | programs.HEAVY_EDITED)
def test_an_edit_is_noticed_and_the_run_goes_on(outcome, name):
    (said_first, _), (said, resumed) = outcome
    assert said_first == []
    assert len(said) == 1
    assert len(resumed) == 5

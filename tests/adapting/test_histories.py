import subprocess
import sys

import pytest

from tests.adapting import changing_files
from tests.adapting.growing import history
from tests.adapting.judging import check
from tests.oracle import trees


@pytest.mark.parametrize("numbers", [range(150), pytest.param(range(150, 600), marks=pytest.mark.thorough)], ids=str)
def test_each_change_is_exact_warned_or_refused_as_the_manual_says(numbers):
    outcomes = {outcome for number in numbers for outcome in check(history(f"0.{number}"))}
    assert outcomes == {"exact", "waits", "may cost records", "refused"}


@pytest.mark.thorough
def test_files_may_be_damaged_repaired_excluded_deleted_and_added():
    outcomes = {outcome for number in range(30) for outcome in changing_files.check(f"0.{number}")}
    assert outcomes == {"repair", "skip", "exclude", "delete", "add", "exact", "warned"}


@pytest.mark.thorough
@pytest.mark.skipif(not trees.has_release(), reason="the release is not in this clone's history")
def test_the_fuzzer_finds_faults_of_the_first_release():
    command = [sys.executable, "-m", "tests.adapting", "--release", "--histories", "400"]
    done = subprocess.run(command, cwd=trees.ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "== records repeat in silence" in done.stdout, done.stderr
    assert "== refused for a false reason" in done.stdout

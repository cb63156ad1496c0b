import subprocess
import sys
from pathlib import Path

import pytest

from ckptds.codec import decode
from ckptds.errors import CorruptBlobError
from tests.codec.forging import forge
from tests.codec.fuzz import TARGETS, fuzz, hostile_bodies

HOSTILE = dict(hostile_bodies())


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_content_with_a_valid_checksum_is_refused(name):
    with pytest.raises(CorruptBlobError) as caught:
        decode(forge("value", HOSTILE[name]))
    assert "checksum" not in str(caught.value)


@pytest.mark.parametrize("target", TARGETS)
def test_mutants_with_a_valid_checksum_are_sound_or_refused(target, tmp_path):
    outcomes = fuzz(target, 1500, 1, tmp_path)
    assert min(outcomes["taken"], outcomes["refused"]) > 50


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_bad_input_is_refused_under_a_cap_on_memory_and_time():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-m", "tests.codec.fuzz", "1000"], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == list(TARGETS)

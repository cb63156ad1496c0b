"""Files that 0.1.0 read in another way. Where it read them rightly, or a run wants to go on, a state continues."""

import struct

import numpy as np
import pytest

import ckptds
from ckptds import CheckpointWarning, MismatchError
from tests.helpers import read, restored, state_at


def test_a_run_that_took_llmcs_header_for_tokens_goes_on_only_with_the_same_rows(tmp_path):
    header = struct.pack("<3i", 20240520, 1, 2560).ljust(1024, b"\0")
    (path := tmp_path / "a.bin").write_bytes(header + np.arange(2560, dtype="<u2").tobytes())
    as_then = ckptds.read_tokens(path, 128, "uint16", offset=0).shuffle(seed=1)
    blob = state_at(as_then, 12)
    assert "offset" not in ckptds.describe_state(blob)["pipeline"]["inputs"][0]["arguments"]
    with pytest.raises(MismatchError, match="Pass offset=0"):
        restored(ckptds.read_tokens(path, 128, "uint16").shuffle(seed=1), blob, adapt=True)
    assert read(restored(as_then, blob)) == read(as_then)[12:]


def test_an_empty_first_shard_does_not_hide_the_headers_of_the_others(tmp_path):
    header = struct.pack("<3i", 20240520, 1, 64).ljust(1024, b"\0")
    (tmp_path / "a.bin").touch()
    (tmp_path / "b.bin").write_bytes(header + np.arange(64, dtype="<u2").tobytes())
    ds = ckptds.read_tokens(tmp_path / "*.bin", 8, "uint16")
    without = ckptds.read_tokens(tmp_path / "*.bin", 8, "uint16", exclude="a.bin")
    assert read(restored(without, state_at(ds, 3), adapt=True)) == read(ds)[3:]


def test_an_offset_of_zero_changes_nothing_for_bare_tokens(tmp_path):
    np.arange(64, dtype="<u2").tofile(path := tmp_path / "a.bin")
    ds = ckptds.read_tokens(path, 8, "uint16")
    assert read(restored(ckptds.read_tokens(path, 8, "uint16", offset=0), state_at(ds, 3))) == read(ds)[3:]


def test_rising_whole_numbers_above_fractions_are_a_header_which_names_may_replace(tmp_path):
    (path := tmp_path / "a.csv").write_text("400,410,420\n" + "".join(f"0.{n},0.5,0.5\n" for n in range(8)))
    ds = ckptds.read_csv(path).shuffle(3)
    assert sorted(row["400"] for row in read(ds)) == [f"0.{n}" for n in range(8)]
    named = ckptds.read_csv(path, column_names=["a", "b", "c"], skip_rows=1).shuffle(3)
    assert [row["a"] for row in restored(named, state_at(ds, 3), adapt=True)] == [row["400"] for row in read(ds)][3:]


def test_an_edit_that_only_a_replay_finds_is_refused_or_warned_of(tmp_path):
    lines = [f"{number:099}\n" for number in range(30_000)]
    (path := tmp_path / "a.txt").write_text("".join(lines))
    blob = state_at(ckptds.read_lines(path).shuffle(8), 1000)
    lines[996] = f"{lines[996][:50]}\n{lines[996][51:]}"
    path.write_text("".join(lines))
    with pytest.raises(MismatchError, match="did not arrive"):
        restored(ckptds.read_lines(path).shuffle(8), blob)
    with pytest.warns(CheckpointWarning, match="another place in their file"):
        restored(ckptds.read_lines(path).shuffle(8), blob, adapt=True)

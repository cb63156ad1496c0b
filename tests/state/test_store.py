import dataclasses
import errno
import os
import random
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import msgpack
import numpy as np
import pytest

from ckptds.codec import encode
from ckptds.errors import CheckpointWarning, CorruptBlobError, MismatchError, NotSerializableError
from ckptds.state.store import CheckpointStore, list_checkpoints, read_checkpoint
from tests.codec.forging import forge
from tests.codec.samples import EVERYTHING, assert_same


class Counter:
    def __init__(self, position=0, name="a"):
        self.position, self.name = position, name

    def save_state(self):
        return f"{self.name} {self.position}".encode()

    def restore_state(self, blob, *, adapt=False):
        name, position = blob.decode().split()
        if name != self.name and not adapt:
            raise MismatchError("another pipeline")
        self.position = int(position)


def fill(folder, steps, keep=3):
    store = CheckpointStore(folder, keep)
    return store, [store.save(step, Counter(step), {"step": step}) for step in steps]


def steps_in(folder):
    return [int(path.stem.split("-")[-1]) for path in list_checkpoints(folder)]


def damage(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def start(code, folder):
    prelude = """
import sys
import numpy as np
from ckptds.state.store import CheckpointStore
from tests.state.test_store import Counter
store = CheckpointStore(sys.argv[1], keep=1)
"""
    command = [sys.executable, "-c", prelude + code, folder]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)


def test_with_no_checkpoint_there_is_nothing_to_restore(tmp_path):
    assert CheckpointStore(tmp_path).restore(Counter()) is None
    assert CheckpointStore(tmp_path / "missing").restore(Counter()) is None
    assert os.listdir(tmp_path) == []


def test_a_restore_gives_the_position_step_and_extra(tmp_path):
    extra = [*EVERYTHING, np.arange(10**6).reshape(1000, 1000).T]
    path = CheckpointStore(tmp_path / "runs" / "a").save(np.int64(7), Counter(70), extra)
    iterator = Counter()
    checkpoint = CheckpointStore(str(tmp_path / "runs" / "a")).restore(iterator)
    assert_same([iterator.position, checkpoint.step, checkpoint.path, checkpoint.extra], [70, 7, path, extra])
    with path.open("rb") as file:
        assert read_checkpoint(file, path)[:2] == (7, b"a 70")
    assert msgpack.unpackb(path.read_bytes())["ckptds"] == "checkpoint"
    with pytest.raises(dataclasses.FrozenInstanceError):
        checkpoint.step = 8


@pytest.mark.parametrize(("keep", "left"), [(1, [100]), (3, [100, 10, 9]), (None, [100, 10, 9, 2, 0])])
def test_only_the_newest_are_kept_and_other_files_are_left_alone(keep, left, tmp_path):
    foreign = ["notes.txt", "best.ckpt", "checkpoint-00000001-step-0.ckpt.bak", ".part.tmp"]
    for name in foreign:
        (tmp_path / name).write_text("mine")
    store, _ = fill(tmp_path, [0, 2, 9, 10, 100], keep)
    assert steps_in(tmp_path) == left
    assert len(os.listdir(tmp_path)) == len(left) + len(foreign)
    assert store.restore(Counter()).step == 100


def test_saving_a_step_again_replaces_it(tmp_path):
    store, _ = fill(tmp_path, [1, 2, 3])
    store.save(3, Counter(), "again")
    assert steps_in(tmp_path) == [3, 2, 1]
    assert store.restore(Counter()).extra == "again"


def test_after_a_rollback_the_lower_step_is_the_newest_and_one_warning_says_so(tmp_path):
    store, _ = fill(tmp_path, [10, 20, 30])
    with pytest.warns(CheckpointWarning, match="saved step 5 after step 30"):
        store.save(5, Counter())
    assert store.restore(Counter()).step == 5
    store.save(6, Counter())
    assert steps_in(tmp_path) == [6, 5, 30]


@pytest.mark.parametrize(
    "spoil", [damage, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(encode(1))]
)
def test_a_damaged_newest_file_falls_back_with_a_warning(spoil, tmp_path):
    store, paths = fill(tmp_path, [1, 2, 3])
    spoil(paths[2])
    iterator = Counter()
    with pytest.warns(CheckpointWarning, match=f"(?s)falling back to step 2.*{paths[2].name}"):
        assert store.restore(iterator).extra == {"step": 2}
    assert iterator.position == 2


def test_any_flipped_bit_is_damage_even_in_the_version(tmp_path):
    store, paths = fill(tmp_path, [1, 2])
    data = paths[1].read_bytes()
    for bit in range(8 * len(data)):
        paths[1].write_bytes((int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)))
        with pytest.warns(CheckpointWarning, match="falling back"):
            assert store.restore(Counter()).step == 1


def test_damaged_files_neither_crowd_out_nor_shadow_whole_ones(tmp_path):
    store, paths = fill(tmp_path, [10, 20, 30])
    damage(paths[1])
    damage(paths[2])
    store.save(11, Counter())
    assert store.restore(Counter()).step == 11
    store.save(12, Counter())
    assert steps_in(tmp_path) == [12, 11, 30, 20, 10]
    store.save(13, Counter())
    assert steps_in(tmp_path) == [13, 12, 11]


def test_only_damaged_files_is_an_error_and_not_a_fresh_start(tmp_path):
    store, paths = fill(tmp_path, [1, 2])
    for path in paths:
        damage(path)
    with pytest.raises(CorruptBlobError, match=f"(?s)every checkpoint.*{paths[1].name}.*{paths[0].name}"):
        store.restore(Counter())


def test_a_file_from_a_newer_format_is_neither_passed_over_nor_deleted(tmp_path):
    store, paths = fill(tmp_path, [1, 2])
    paths[1].write_bytes(forge("checkpoint", b"\xc0", version=3))
    iterator = Counter()
    with pytest.raises(CorruptBlobError, match=f"{paths[1].name}.*upgrade ckptds"):
        store.restore(iterator)
    assert iterator.position == 0
    fill(tmp_path, [3], keep=1)
    assert steps_in(tmp_path) == [3, 2]


def test_a_file_that_cannot_be_read_is_neither_passed_over_nor_deleted(tmp_path):
    store, paths = fill(tmp_path, [1, 2])
    paths[1].unlink()
    paths[1].symlink_to(paths[1])  # Unlike a file without permissions, this stops root too.
    with pytest.raises(OSError, match=paths[1].name):
        store.restore(Counter())
    fill(tmp_path, [3], keep=1)
    assert steps_in(tmp_path) == [3, 2]


def test_a_reader_follows_a_writer_that_prunes_under_it(tmp_path, monkeypatch):
    fill(tmp_path, [1])
    listdir = os.listdir

    def list_then_save(folder):
        monkeypatch.setattr(os, "listdir", listdir)
        names = listdir(folder)
        fill(tmp_path, [2], keep=1)
        return names

    monkeypatch.setattr(os, "listdir", list_then_save)
    assert CheckpointStore(tmp_path).restore(Counter()).step == 2


def test_a_mismatch_is_an_error_even_if_an_older_file_would_fit(tmp_path):
    store, _ = fill(tmp_path, [1])
    path = store.save(2, Counter(2, "b"))
    with pytest.raises(MismatchError) as caught:
        store.restore(Counter())
    assert str(path) in caught.value.__notes__[0]
    assert store.restore(Counter(), adapt=True).step == 2


def test_an_extra_that_cannot_be_encoded_touches_nothing(tmp_path):
    with pytest.raises(NotSerializableError, match=r"\['extra'\]\['optimizer'\]"):
        CheckpointStore(tmp_path / "new").save(1, Counter(), {"weights": np.zeros(10**6), "optimizer": object()})
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda folder: CheckpointStore(folder, keep=0), ValueError),
        (lambda folder: CheckpointStore(folder, keep=1.0), TypeError),
        (lambda folder: CheckpointStore("http://127.0.0.1/run"), ValueError),
        (lambda folder: CheckpointStore(folder).save(-1, Counter()), ValueError),
        (lambda folder: CheckpointStore(folder).save(2**64, Counter()), ValueError),
        (lambda folder: CheckpointStore(folder).save(True, Counter()), TypeError),
        (lambda folder: CheckpointStore(folder).save(1, [1, 2]), TypeError),
        (lambda folder: CheckpointStore(folder).restore([1, 2]), TypeError),
    ],
)
def test_bad_arguments_are_refused_at_once(call, error, tmp_path):
    with pytest.raises(error, match=r"must be|expected an iterator"):
        call(tmp_path)


def test_large_extras_are_saved_with_no_copy_and_restored_with_one(tmp_path):
    extra = {"w": np.arange(2**22), "v": np.ones((2, 2**21))}
    store = CheckpointStore(tmp_path)
    tracemalloc.start()
    try:
        store.save(1, Counter(), extra)
        assert tracemalloc.get_traced_memory()[1] < 2**21
        found = store.restore(Counter()).extra
        assert tracemalloc.get_traced_memory()[1] < 2**26 + 2**21
    finally:
        tracemalloc.stop()
    assert_same(found, extra)


@pytest.mark.thorough
def test_sigkill_at_any_moment_leaves_the_last_whole_checkpoint(tmp_path):
    code = """
iterator = Counter()
store.restore(iterator)
while True:
    iterator.position += 1
    store.save(iterator.position, iterator, np.full(2**19, iterator.position))
    print(iterator.position, flush=True)
"""
    rng = random.Random(0)
    for _ in range(6):
        with start(code, tmp_path) as child:
            reported = [child.stdout.readline()]
            time.sleep(rng.uniform(0, 0.05))
            child.kill()
            reported += child.stdout.readlines()
        iterator = Counter()
        checkpoint = CheckpointStore(tmp_path).restore(iterator)
        assert checkpoint.step - int(reported[-1]) in (0, 1)
        assert iterator.position == checkpoint.step
        assert np.array_equal(checkpoint.extra, np.full(2**19, checkpoint.step))
    path = CheckpointStore(tmp_path, keep=1).save(10**6, Counter())
    assert os.listdir(tmp_path) == [path.name]


def test_a_write_that_fails_leaves_the_folder_as_it_was(tmp_path):
    store, [path] = fill(tmp_path, [1])
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
for step in (1, 2):
    try:
        store.save(step, Counter(), np.zeros(10**6))
    except OSError as error:
        print(error.errno)
"""
    with start(code, tmp_path) as child:
        assert child.stdout.read().split() == [str(errno.EFBIG)] * 2
    assert os.listdir(tmp_path) == [path.name]
    assert store.restore(Counter()).extra == {"step": 1}

import os

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from tests.files.formats import state_at


def test_elements_come_back_by_index_with_their_types(tmp_path):
    Dataset.range(5).map(lambda n: {"pair": (int(n), None), "x": np.full(2, n, "float16")}).save(tmp_path / "a")
    loaded = Dataset.load(tmp_path / "a")
    assert (len(loaded), loaded[3]["pair"], loaded[3]["x"].dtype) == (5, (3, None), np.float16)
    assert [each["pair"][0] for each in loaded.shuffle(seed=2)] == list(Dataset.range(5).shuffle(seed=2))


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    Dataset.range(3).save(path := tmp_path / "a")
    with pytest.raises(ckptds.NotSerializableError):
        Dataset.from_sequence([1, object()]).save(path)
    assert (os.listdir(tmp_path), list(Dataset.load(path))) == (["a"], [0, 1, 2])


def test_a_used_iterator_reads_the_file_that_a_state_was_saved_from(tmp_path):
    Dataset.range(3).save(path := tmp_path / "a")
    used = iter(Dataset.load(path))
    assert next(used) == 0
    Dataset.range(10, 13).save(path)
    used.restore_state(state_at(Dataset.load(path), 1))
    assert list(used) == [11, 12]


def test_saves_to_a_url_and_loads_from_it(tmp_path):
    Dataset.range(3).save(url := f"memory://{tmp_path.name}/a")
    assert list(Dataset.load(url)) == [0, 1, 2]


def test_another_kind_of_file_is_refused(write):
    with pytest.raises(ckptds.CorruptBlobError, match=r"notes\.txt"):
        list(Dataset.load(write("some text\n" * 20, "notes.txt")))

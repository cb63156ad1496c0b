import dataclasses
from pathlib import Path

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from ckptds.identity.data import element_digest, identify_content
from tests.helpers import read, restored, state_at


def assert_refused(before, after):
    blob = state_at(before, 1)
    with pytest.raises(ckptds.MismatchError, match="Bring back the data"):
        restored(after, blob)
    return blob


def test_the_last_of_many_chat_records_count(monkeypatch):
    def chats(last):
        texts = ["hi"] * 799 + [last]
        return [{"messages": [{"role": "user", "content": text} for _ in range(12)]} for text in texts]

    monkeypatch.setattr("ckptds.identity.content.MAX_ITEMS", 1000)  # At full size this takes seconds.
    first, second = identify_content(chats("a")), identify_content(chats("b"))
    assert first["content"] == second["content"]  # What format 1 holds, and what it misses.
    restored(Dataset.from_sequence(chats("a")), assert_refused(*(Dataset.from_sequence(chats(x)) for x in "ab")))


def test_every_row_of_a_wide_column_among_narrow_ones_counts():
    def columns(edited):
        wide = np.zeros((1000, 1000), np.int32)
        wide[501, 7] = edited
        return Dataset.from_tensor_slices({"x": wide} | {name: np.zeros(1000) for name in "abcd"})

    restored(columns(0), assert_refused(columns(0), columns(1)))


@dataclasses.dataclass
class Record:
    label: int


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [Path(f"data/{i + n}.jpg") for i in range(3)],
        lambda n: [{"image": Path(f"/nowhere/split{n}/{i}.jpg")} for i in range(3)],
        lambda n: [Record(0), Record(n)],
    ],
)
def test_paths_and_dataclasses_count(make):
    first, second = (Dataset.from_sequence(make(n)) for n in (0, 1))
    restored(Dataset.from_sequence(make(0)), assert_refused(first, second))


def test_the_same_files_may_move_but_other_files_of_the_same_names_are_refused(tmp_path):
    def paths(folder, text):
        (tmp_path / folder).mkdir()
        for name in "abc":
            (tmp_path / folder / name).write_text(text)
        return Dataset.from_sequence(sorted((tmp_path / folder).iterdir()))

    blob = assert_refused(paths("train", "one"), paths("test", "two"))
    assert [path.name for path in read(restored(paths("moved", "one"), blob))] == ["b", "c"]


def test_sharing_and_the_order_of_keys_do_not_count():
    ids = np.arange(3)
    assert element_digest({"a": [ids], "b": [ids]}) == element_digest({"b": [ids.copy()], "a": [ids.copy()]})
    keyed = {Path("x/a"): np.zeros(1), Path("y/a"): np.ones(1)}
    assert identify_content([keyed])["data"] == identify_content([dict(reversed(keyed.items()))])["data"]


def test_elements_that_differ_have_different_digests():
    cyclic = [1]
    cyclic.append(cyclic)
    values = [1, 1.0, "1", b"1", None, [1], (1,), {1: 1}, [2**80], np.ones(1), np.ones(1, int), np.float32(1), cyclic]
    values += [Path("a"), Path("b"), "/x/a", "/x/b", "and/or", "to/or", Record(1), Record(2), np.array(["a"], object)]
    assert len(set(map(element_digest, values))) == len(values)

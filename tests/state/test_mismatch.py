import numpy as np
import pytest

from ckptds import CheckpointWarning, Dataset, MismatchError
from tests.helpers import read, restored, state_at

R = Dataset.range(40)


class Custom:
    def __init__(self, length=9):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


@pytest.mark.parametrize(
    ("saved", "current", "words"),
    [
        (R.shuffle(seed=7), R.shuffle(seed=8), "stage 2 shuffle has seed=8, but the checkpoint has seed=7"),
        (R.shuffle(4), R.shuffle(5), "buffer_size=5.*buffer_size=4"),
        (R.shuffle(4), R.shuffle(), "stage 2 is shuffle.*buffer_size=4"),
        (R, Dataset.range(41), "stage 1 range has stop=41.*stop=40"),
        (R.shard(4, 0), R.shard(2, 0), "shard has num_shards=2.*distribute"),
        (R.shard(4, 0), R.shard(4, 1), "shard has index=1.*distribute"),
        (R.batch(2), R.skip(1).batch(2), "stage 2 is skip.*range"),
        (R.batch(2), R.batch(2, drop_remainder=True), "drop_remainder"),
        (R.take(9).shuffle(), R.take(8).shuffle(), "take has count=8"),
        (R.cache(), R.filter(bool).cache(), "filter"),
        (R, R.random_map(max, seed=0), "random_map"),
        (Dataset.zip(R, R), Dataset.zip({"a": R, "b": R}), "zip has structure"),
        (Dataset.sample_from_datasets([R]), Dataset.sample_from_datasets([R, R]), "inputs"),
        (Dataset.sample_from_datasets({"a": R, "b": R}), Dataset.sample_from_datasets({"a": R}), "weight 0"),
        (R.scan(0, lambda s, x: (s, x)), R.scan(1, lambda s, x: (s, x)), "initial_state=1"),
        (Dataset.from_tensor_slices(np.zeros(4)), Dataset.from_tensor_slices(np.ones(4)), "slices has content="),
        (Dataset.from_tensor_slices(np.zeros(4)), Dataset.from_tensor_slices(np.zeros(4, int)), "int64.*float64"),
        (Dataset.from_sequence(["a", "b"]), Dataset.from_sequence(["a", "c"]), "content="),
        (Dataset.from_sequence(Custom(9)), Dataset.from_sequence(Custom(8)), "length=8.*length=9"),
        (Dataset.from_sequence(Custom(), identity="v1"), Dataset.from_sequence(Custom(), identity="v2"), "'v2'.*'v1'"),
        (R.flat_map(lambda _: R), R.flat_map(lambda _: Dataset.range(5)), "dataset 0 of flat_map.*stop=5.*stop=40"),
    ],
)
@pytest.mark.parametrize("adapt", [False, True])
def test_another_pipeline_is_refused_with_the_stage_and_both_values(saved, current, words, adapt):
    it = current.iterator()
    with pytest.raises(MismatchError, match=words) as caught:
        it.restore_state(state_at(saved, 1), adapt=adapt)
    assert "adapt=True" not in str(caught.value)
    assert it.position == 0


def test_the_same_data_in_another_layout_or_dict_order_is_accepted():
    x = np.arange(12).reshape(4, 3)
    blob = state_at(Dataset.from_tensor_slices({"x": x, "y": list("abcd")}), 3)
    again = Dataset.from_tensor_slices({"y": list("abcd"), "x": np.asfortranarray(x)})
    assert read(restored(again, blob)) == [{"x": [9, 10, 11], "y": "d"}]


def test_an_array_changed_in_place_is_refused_by_the_same_iterator():
    x = np.zeros(5)
    it = iter(Dataset.from_tensor_slices(x))
    blob = it.save_state()
    x[4] = 1
    with pytest.raises(MismatchError):
        it.restore_state(blob)


def test_how_it_runs_is_no_part_of_a_state():
    def pipeline(workers, depth):
        ds = R.interleave(lambda x: Dataset.range(x).prefetch(2), 3, 2, workers).map(abs, workers).shuffle(5)
        return ds.prefetch(depth) if depth else ds

    assert state_at(pipeline(None, 0), 50) == state_at(pipeline(3, 4), 50)


def test_a_changed_function_warns_and_the_run_goes_on():
    with pytest.warns(CheckpointWarning, match="stage 2 map has map_func=str, but the checkpoint has abs") as caught:
        it = restored(R.map(str).shuffle(3), state_at(R.map(abs).shuffle(3), 7))
    assert caught[0].filename.endswith("helpers.py")
    assert read(it) == read(R.map(str).shuffle(3))[7:]

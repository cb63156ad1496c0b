import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from tests.helpers import read, restored, state_at


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def test_a_frame_gives_its_rows_by_position_and_each_column_keeps_its_dtype(pd):
    frame = pd.DataFrame({0: [1, 2, 3], 1: [0.5, 1.5, 2.5], 2: ["a", "b", "c"]}).iloc[[2, 0, 1]]
    ds = Dataset.from_sequence(frame)
    assert read(ds) == frame.to_dict("records")
    assert [column.dtype.kind for column in next(iter(ds.batch(2))).values()] == ["i", "f", "O"]
    assert read(restored(ds.shuffle(), state_at(ds.shuffle(), 1))) == read(ds.shuffle())[1:]


def test_a_series_gives_its_values_by_position(pd):
    series = pd.Series(range(100, 120)).sample(frac=1, random_state=0)
    assert read(Dataset.from_sequence(series)) == series.tolist() != sorted(series)
    assert read(Dataset.from_sequence(series[series > 110])) == series[series > 110].tolist()


def test_changing_a_row_leaves_the_frame_alone(pd):
    ds = Dataset.from_sequence(pd.DataFrame({"ids": [[1], [2]]}))
    next(iter(ds))["ids"].append(9)
    assert read(ds) == [{"ids": [1]}, {"ids": [2]}]


def test_a_frame_with_two_columns_of_one_name_is_refused(pd):
    with pytest.raises(TypeError, match="two columns named 'a'"):
        Dataset.from_sequence(pd.DataFrame([[1, 2]], columns=["a", "a"]))


@pytest.mark.parametrize("column", ["number", "text", "day", "kind"])
def test_a_frame_with_other_content_is_warned_of(pd, column):
    def make():
        days = pd.date_range("2020-01-01", periods=20)
        return pd.DataFrame({"number": range(20), "text": list("ab" * 10), "day": days, "kind": list("xy" * 10)})

    blob = state_at(Dataset.from_sequence(make().astype({"kind": "category"})), 1)
    restored(Dataset.from_sequence(make().astype({"kind": "category"})), blob)
    edited = make().astype({"kind": "category"})
    edited.loc[19, column] = edited.loc[0, column]
    with pytest.warns(ckptds.CheckpointWarning, match="stage 1 from_sequence has a table with other rows"):
        assert next(restored(Dataset.from_sequence(edited), blob))["number"] == 1


@pytest.mark.parametrize("kind", [None, "numpy"])
def test_a_hugging_face_dataset_gives_its_own_rows_in_few_requests(datasets, monkeypatch, kind):
    table = datasets.Dataset.from_dict({"n": range(200), "ids": [[i] * (i % 3) for i in range(200)]})
    table = table.shuffle(0).with_format(kind)
    expected = read(list(table))
    requests = []
    original = datasets.Dataset._getitem
    monkeypatch.setattr(datasets.Dataset, "_getitem", lambda self, key: requests.append(key) or original(self, key))
    ds = Dataset.from_sequence(table)
    assert read(ds) == expected
    assert read(ds.shuffle()) == [expected[i] for i in Dataset.range(200).shuffle()]
    assert len(requests) <= 20


def test_a_transform_that_looks_at_its_whole_batch_resumes_exactly(datasets):
    table = datasets.Dataset.from_dict({"n": range(50)})
    ds = Dataset.from_sequence(table.with_transform(lambda rows: {"n": [n - min(rows["n"]) for n in rows["n"]]}))
    assert read(restored(ds, state_at(ds, 5))) == read(ds)[5:]
    assert read(ds.batch(40), 1) == [{"n": list(range(40))}]


def test_a_large_hugging_face_dataset_is_sampled_to_its_end(datasets):
    def make(last):
        return Dataset.from_sequence(datasets.Dataset.from_dict({"n": np.append(np.arange(70_000), last)}))

    blob = state_at(make(0), 1)
    restored(make(0), blob)
    with pytest.warns(ckptds.CheckpointWarning, match="other rows"):
        restored(make(1), blob)


def test_what_is_no_table_is_told_the_way(datasets):
    table = datasets.Dataset.from_dict({"n": [1]})
    with pytest.raises(TypeError, match="one of its splits: train"):
        Dataset.from_sequence(datasets.DatasetDict(train=table))
    with pytest.raises(TypeError, match="from_stateful"):
        Dataset.from_sequence(table.to_iterable_dataset())
    with pytest.raises(TypeError, match=r"with_format\(None\)"):
        read(Dataset.from_sequence(table.with_format("pandas")))


def test_a_shuffled_stream_warns_in_its_second_epoch_and_by_epoch_is_the_way(datasets):
    def stream(epoch):
        made = datasets.Dataset.from_dict({"n": range(12)}).to_iterable_dataset(3).shuffle(seed=0, buffer_size=1)
        made.set_epoch(epoch)
        return made

    with pytest.warns(ckptds.CheckpointWarning, match="set_epoch.*by_epoch"):
        read(Dataset.from_stateful(lambda: stream(0)).repeat(2))
    ds = Dataset.by_epoch(lambda epoch: Dataset.from_stateful(lambda: stream(epoch))).repeat(3)
    assert read(ds) == [row for epoch in range(3) for row in stream(epoch)]

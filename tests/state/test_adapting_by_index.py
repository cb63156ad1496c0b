"""Changes whose effect reaches a stage that goes by index, or ranks that must keep step."""

import warnings

import numpy as np
import pytest

import ckptds
from ckptds import CheckpointWarning, Dataset, MismatchError
from ckptds.kernel.layout import Kind
from ckptds.kernel.stage import Unary
from ckptds.ops.counting import CountingCursor
from tests.helpers import read, restored, state_at

R = Dataset.range(200)


def test_a_new_count_inside_a_repeat_is_refused_ahead_of_a_shard():
    def pipeline(count):
        return Dataset.range(1000).take(count).repeat().shard(2, 0)

    with pytest.raises(MismatchError, match="distribute"):
        restored(pipeline(10), state_at(pipeline(100), 20), adapt=True)


def test_a_new_count_ahead_of_a_batch_and_a_shard_warns():
    with pytest.warns(CheckpointWarning, match="shard goes by index"):
        restored(R.take(20).batch(4).shard(2, 0), state_at(R.take(10).batch(4).shard(2, 0), 2), adapt=True)


@pytest.mark.parametrize("after", [lambda ds: ds.shard(2, 1), Dataset.cache, lambda ds: ds.split([0.5, 0.5])[0]])
@pytest.mark.parametrize("edited", [R.map(lambda x: x - 2), R.map(lambda x: x).map(lambda x: x - 2)])
def test_an_edited_map_that_a_filter_reads_warns_ahead_of_a_stage_that_goes_by_index(after, edited):
    def kept(x):
        return x >= 0

    with pytest.warns(CheckpointWarning, match="goes by index"):
        restored(after(edited.filter(kept)), state_at(after(R.map(lambda x: x).filter(kept)), 9), adapt=True)


@pytest.mark.parametrize(
    "owner",
    [
        lambda inner: Dataset.partitioned(inner, 2),
        lambda inner: Dataset.partitioned(inner, 2, 2, executor="process"),
        lambda inner: Dataset.range(2).interleave(inner),
        lambda inner: Dataset.by_epoch(inner),
    ],
)
@pytest.mark.parametrize(("after", "text"), [("shuffle", "buffer's worth"), ("shard", "goes by index")])
def test_a_filter_edited_in_an_inner_dataset_warns_as_at_the_top_level(owner, after, text):
    def pipeline(unwanted):
        def inner(i):
            rows = Dataset.range(200).filter(lambda x: x != unwanted)
            return (rows.shuffle(8) if after == "shuffle" else rows.shard(2, i)).batch(2)

        return owner(inner)

    with pytest.warns(CheckpointWarning, match=text):
        restored(pipeline(150), state_at(pipeline(3), 20), adapt=True).close()


def test_a_new_batch_size_in_parts_with_a_filter_and_a_buffer_is_silent():
    def pipeline(size):
        return Dataset.partitioned(lambda i: R.shard(2, i).filter(lambda x: x % 3).shuffle(8).batch(size), 2)

    it = pipeline(2).iterator()
    seen = read(it, 9) + read(restored(pipeline(5), it.save_state(), adapt=True))
    assert sorted(x for batch in seen for x in batch) == [x for x in range(200) if x % 3]


@pytest.mark.parametrize("wrap", [lambda ds: ds.shard(1, 0), lambda ds: ds.random_map(lambda x, rng: x, seed=0)])
def test_a_new_source_leaves_the_keys_of_later_draws_alone(wrap):
    def pipeline(**weights):
        sources = {"a": Dataset.range(1, 40), "b": wrap(Dataset.range(100, 120))}
        mixed = Dataset.sample_from_datasets({name: sources[name] for name in weights}, weights)
        return mixed.random_map(lambda x, rng: x * 100 + np.arange(rng.integers(1, 30)), seed=1).pack(7)

    for steps in range(1, 25):
        it = pipeline(a=1).iterator()
        seen = read(it, steps)
        it = restored(pipeline(a=1, b=1), it.save_state(), adapt=True)
        seen += read(it, 3) + read(restored(pipeline(a=1, b=1), it.save_state()))
        documents = {}
        for token in filter(None, np.ravel(seen).tolist()):
            documents.setdefault(token // 100, []).append(token % 100)
        assert sorted(documents) == [*range(1, 40), *range(100, 120)]
        assert all(tokens == list(range(len(tokens))) for tokens in documents.values())


def uneven_parts(size):
    return Dataset.partitioned(lambda i: Dataset.range(501 - i).batch(size), 2)


def test_a_batch_size_that_would_put_ranks_out_of_step_is_refused_on_every_rank():
    blob = state_at(uneven_parts(8), 1)
    for rank in range(2):
        with pytest.raises(MismatchError, match="83 steps in part 0 and 82 in part 1"):
            restored(uneven_parts(6).distribute(2, rank), blob, adapt=True)
    steps = [len(read(restored(uneven_parts(7).distribute(2, rank), blob, adapt=True))) for rank in range(2)]
    assert steps == [71, 71]


@pytest.mark.parametrize("old", [{"a": 1}, {"a": 1, "b": 0}])
def test_a_source_for_a_mixture_that_has_ended_inside_another_warns(old):
    def pipeline(weights):
        inner = Dataset.sample_from_datasets({name: Dataset.range(2) for name in weights}, weights)
        return Dataset.sample_from_datasets({"inner": inner, "rest": R})

    with pytest.warns(CheckpointWarning, match="next epoch"):
        restored(pipeline({"a": 1, "b": 1}), state_at(pipeline(old), 50), adapt=True)


@pytest.mark.parametrize(
    ("pipeline", "cause"),
    [
        (
            lambda n: Dataset.partitioned(lambda i: Dataset.sample_from_datasets([R, R], [n, 1], i).batch(2), 2),
            "weights=",
        ),
        (lambda n: Dataset.range(3).interleave(lambda i: R.batch(n)), "batch_size="),
    ],
)
@pytest.mark.parametrize("steps", [1, 30])
def test_a_change_in_an_inner_dataset_ahead_of_a_buffer_is_refused_for_that_reason(pipeline, cause, steps):
    with pytest.raises(MismatchError, match=f"{cause}|whose code or captured values differ") as caught:
        restored(pipeline(3).shuffle(4), state_at(pipeline(2).shuffle(4), steps), adapt=True)
    assert "deterministic" not in str(caught.value)


def test_a_change_in_an_inner_dataset_is_refused_ahead_of_a_shard():
    def pipeline(size):
        return Dataset.range(3).flat_map(lambda i: R.batch(size)).shard(2, 0)

    with pytest.raises(MismatchError, match=r"batch_size=3.*distribute"):
        restored(pipeline(3), state_at(pipeline(2), 4), adapt=True)


def test_a_stage_may_be_adapted_ahead_of_a_skip_of_everything():
    def pipeline(size):
        return R.batch(size).skip(-1).concatenate(R.batch(size)).shuffle(3)

    it = pipeline(2).iterator()
    seen = read(it, 4) + read(restored(pipeline(3), it.save_state(), adapt=True))
    assert sorted(x for batch in seen for x in batch) == list(range(200))


def test_an_operator_without_rules_refuses_every_change_upstream(monkeypatch):
    monkeypatch.setitem(ckptds.kernel.stage.OPERATORS, "novel", None)

    class NovelCursor(CountingCursor):
        def run(self):
            yield from self.input.elements

    class Novel(Unary):
        op = "novel"
        layout = {"passed": Kind.COUNT, "input": Kind.INPUT}

        def open(self, ctx, state):
            return NovelCursor(self, ctx, state)

    with warnings.catch_warnings(action="error"), pytest.raises(MismatchError, match="novel cannot go on"):
        restored(Dataset(Novel(R.batch(3))), state_at(Dataset(Novel(R.batch(2))), 1), adapt=True)

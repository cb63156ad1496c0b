import logging
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptds
from ckptds import CheckpointWarning, Dataset, MismatchError
from tests.helpers import read, restored, state_at

R = Dataset.range(60)


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list) else [value]


def across(pipelines, steps):
    """Run each pipeline for its steps, adapting from the one before, and restoring once more without adapting."""
    blob, seen = state_at(pipelines[0], 0), []
    for ds, count in zip(pipelines, steps, strict=True):
        it = restored(ds, restored(ds, blob, adapt=True).save_state())
        seen += read(it, count)
        blob = it.save_state()
    return seen


@pytest.mark.parametrize(
    ("saved", "current"),
    [
        (R.batch(2), R.batch(3)),
        (R.take(9), R.take(8)),
        (R.repeat(2), R.repeat()),
        (R, R.filter(bool)),
        (R.map(abs).ignore_errors(), R.map(abs)),
        (Dataset.sample_from_datasets({"a": R}), Dataset.sample_from_datasets({"a": R, "b": R})),
    ],
)
def test_a_refusal_says_when_adapting_would_work_and_adapting_logs_the_change(saved, current, caplog):
    with pytest.raises(MismatchError, match="adapt=True"):
        restored(current, state_at(saved, 2))
    with caplog.at_level(logging.INFO, "ckptds"):
        assert restored(current, state_at(saved, 2), adapt=True).position == 2
    assert "but the checkpoint has" in caplog.text


def test_a_new_batch_size_goes_on_from_the_same_row():
    assert across([Dataset.range(9).batch(size) for size in (2, 3, 1)], [1, 2, None]) == [
        [0, 1],
        [2, 3, 4],
        [5, 6, 7],
        [8],
    ]


AFTER = {
    "nothing": lambda ds: ds,
    "shuffle": lambda ds: ds.shuffle(5),
    "prefetch and shuffle": lambda ds: ds.prefetch(4).shuffle(3).prefetch(2),
    "two shuffles": lambda ds: ds.shuffle(4).map(lambda x: [x]).unbatch().shuffle(7),
    "pack": lambda ds: ds.shuffle(6).map(lambda x: np.atleast_1d(x).repeat(3) + 1).pack(4).unbatch().filter(bool),
    "interleave": lambda ds: ds.interleave(lambda x: Dataset.from_tensors(x).repeat(2), 3),
}


def tally(after, elements):
    """What `after` makes of these elements, in any order."""
    return Counter(flat(read(AFTER[after](Dataset.from_sequence(elements)))))


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.sampled_from(list(AFTER)), st.lists(st.tuples(st.integers(1, 6), st.integers(0, 25)), min_size=2, max_size=4))
def test_batch_sizes_ahead_of_buffers_repeat_and_lose_nothing(after, phases):
    pipelines = [AFTER[after](R.shuffle().batch(size).repeat(2)) for size, _ in phases]
    seen = across(pipelines, [steps for _, steps in phases[:-1]] + [None])
    assert Counter(flat(seen)) == tally(after, list(range(60)) * 2)


@pytest.mark.thorough
@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.sampled_from(list(AFTER)),
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3), st.integers(0, 70)), min_size=1, max_size=4),
    st.integers(1, 2),
)
def test_weights_and_new_sources_ahead_of_buffers_repeat_and_lose_nothing(after, phases, epochs):
    sources = {"m": Dataset.range(40).shuffle(3), "z": Dataset.range(100, 130), "a": Dataset.range(200, 210)}

    def pipeline(**weights):
        mixed = Dataset.sample_from_datasets({name: sources[name].repeat(epochs) for name in weights}, weights)
        return AFTER[after](mixed)

    pipelines = [pipeline(m=m, z=z) for m, z, _ in phases] + [pipeline(m=1, z=1, a=1)]
    seen = across(pipelines, [min(steps, 5) for *_, steps in phases] + [None])
    assert Counter(flat(seen)) == tally(after, [*range(40), *range(100, 130), *range(200, 210)] * epochs)


@pytest.mark.thorough
@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.sampled_from(list(AFTER)),
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 60)), min_size=2, max_size=4),
)
def test_longer_counts_ahead_of_buffers_repeat_and_lose_nothing_even_after_the_end(after, repeats, phases):
    counts = np.cumsum([more for more, _ in phases]).tolist()
    base = Dataset.range(7)
    pipelines = [AFTER[after](base.repeat(count) if repeats else base.repeat().take(7 * count)) for count in counts]
    seen = across(pipelines, [steps for _, steps in phases[:-1]] + [None])
    assert Counter(flat(seen)) == tally(after, list(range(7)) * counts[-1])


def test_a_count_below_the_position_ends_the_input_and_keeps_what_was_read():
    seen = across([R.take(50).shuffle(5), R.take(3).shuffle(5)], [10, None])
    assert sorted(seen) == list(range(14))


def test_new_weights_take_effect_and_old_ones_do_not_pile_up():
    def pipeline(weight):
        sources = {"even": Dataset.counter(0, 2), "odd": Dataset.counter(1, 2)}
        return Dataset.sample_from_datasets(sources, {"even": weight, "odd": 1}).take(900).repeat().shuffle(10)

    blob, sizes = state_at(pipeline(1), 30), []
    for weight in [*range(2, 30), 0]:
        it = restored(pipeline(weight), blob, adapt=True)
        seen, blob = read(it, 100), it.save_state()
        sizes.append(len(blob))
    assert max(sizes) < sizes[0] + 100
    assert all(x % 2 for x in seen[50:])


def test_weights_adapt_inside_parts():
    def pipeline(weight):
        def part(i):
            sources = {"a": Dataset.range(100 * i, 100 * i + 30), "b": Dataset.range(100 * i + 50, 100 * i + 80)}
            return Dataset.sample_from_datasets(sources, {"a": weight, "b": 1}).shuffle(5).batch(2)

        return Dataset.partitioned(part, 2, 2)

    first = [pipeline(1).distribute(2, rank).iterator() for rank in range(2)]
    seen = [read(it, 9) for it in first]
    second = restored(pipeline(5), ckptds.merge_states([it.save_state() for it in first]), adapt=True)
    seen += read(second, 2) + read(restored(pipeline(5), second.save_state()))
    assert sorted(flat(seen)) == [start + x for start in (0, 50, 100, 150) for x in range(30)]


def test_a_new_global_batch_size_on_a_new_world_size():
    blob = state_at(R.map(abs).batch(8).distribute(2, 0), 6)
    views = [R.map(abs).batch(9).distribute(3, rank) for rank in range(3)]
    assert [read(restored(view, blob, adapt=True)) for view in views] == [
        [[48 + 3 * r, 49 + 3 * r, 50 + 3 * r], [57 + r]] for r in range(3)
    ]


def test_a_new_filter_with_no_buffer_downstream_is_exact_and_silent():
    assert across([R.batch(5), R.filter(lambda x: x % 10 == 0).map(abs).batch(5)], [3, None])[3:] == [[20, 30, 40, 50]]


@pytest.mark.parametrize("after", ["shuffle", "two shuffles", "prefetch and shuffle"])
@pytest.mark.parametrize("old", [lambda ds: ds, lambda ds: ds.filter(lambda x: x % 3)])
def test_a_changed_filter_ahead_of_a_buffer_warns_and_misses_at_most_what_was_held(old, after):
    source = Dataset.range(60).flat_map(lambda x: Dataset.range(10 * x, 10 * x + 10))
    it = AFTER[after](old(source)).iterator()
    before = read(it, 100)
    new = AFTER[after](source.filter(lambda x: x % 5 == 1))
    with pytest.warns(CheckpointWarning, match="buffer's worth"):
        it = restored(new, it.save_state(), adapt=True)
    later = read(it, 3) + read(restored(new, it.save_state()))
    assert len(set(before + later)) == len(before + later)
    assert len({x for x in read(old(source)) if x % 5 == 1} - set(before + later)) <= 11


def test_a_new_map_ahead_of_a_buffer_warns_but_replays_exactly():
    with pytest.warns(CheckpointWarning, match="buffer's worth"):
        it = restored(R.map(str).shuffle(5), state_at(R.shuffle(5), 20), adapt=True)
    assert read(it) == [str(x) for x in read(R.shuffle(5))[20:]]


def test_adapting_does_not_excuse_a_filter_that_is_not_deterministic():
    flips = iter(np.random.default_rng(0).random(10_000) < 0.5)
    ds = Dataset.range(1000).filter(lambda _: next(flips)).shuffle(50)
    with pytest.raises(MismatchError, match="not deterministic"):
        restored(ds.batch(3), state_at(ds.batch(2), 60), adapt=True)


def test_a_count_of_a_stage_that_has_ended_warns_that_it_waits():
    with warnings.catch_warnings(record=True, action="always") as caught:
        it = restored(R.take(5).concatenate(R).repeat(2), state_at(R.take(2).concatenate(R).repeat(2), 61), adapt=True)
    assert ["next epoch" in str(warning.message) for warning in caught] == [True]
    assert read(it, 7) == [59, 0, 1, 2, 3, 4, 0]


def mixture(**weights):
    sources = {"a": Dataset.range(5), "b": Dataset.range(10, 15)}
    return Dataset.sample_from_datasets({name: sources[name] for name in weights}, weights)


@pytest.mark.parametrize(
    ("saved", "current"), [(R.batch(4), R.batch(8)), (mixture(a=1, b=1), mixture(a=3, b=1)), (R, R.filter(bool))]
)
def test_a_change_that_would_make_shards_overlap_is_refused(saved, current):
    with pytest.raises(MismatchError, match="distribute"):
        restored(current.shard(2, 0), state_at(saved.shard(2, 0), 1), adapt=True)


def test_counts_and_maps_may_change_ahead_of_a_shard():
    assert across([R.take(3).shard(2, 1), R.take(9).map(abs).shard(2, 1)], [None, None]) == [1, 3, 5, 7]


def test_ahead_of_a_cache_an_edited_filter_warns_and_a_new_map_is_exact():
    blob = state_at(R.filter(bool).cache(), 5)
    with pytest.warns(CheckpointWarning, match="cache goes by index"):
        restored(R.filter(abs).cache(), blob, adapt=True)
    assert next(restored(R.filter(bool).map(str).cache(), blob, adapt=True)) == "6"


@pytest.mark.parametrize("after", ["shuffle", "two shuffles", "interleave"])
@pytest.mark.parametrize("steps", range(7))
def test_a_mixture_that_has_run_out_can_get_a_new_source(after, steps):
    seen = across([AFTER[after](mixture(a=1)), AFTER[after](mixture(a=1, b=1))], [steps, None])
    assert Counter(seen) == tally(after, [*range(5), *range(10, 15)])


@pytest.mark.parametrize(
    "after",
    [
        lambda ds: ds.window(3).map(list),
        lambda ds: ds.shuffle(3).window(3).flat_map(lambda window: window),
        lambda ds: ds.batch(3).flat_map(Dataset.from_tensor_slices),
    ],
)
@pytest.mark.parametrize("steps", range(6))
def test_a_longer_count_after_a_short_window_or_batch_loses_nothing(after, steps):
    assert sorted(flat(across([after(R.take(5)), after(R.take(9))], [steps, None]))) == list(range(9))


def test_a_longer_count_that_cannot_take_effect_at_once_is_never_silent():
    def draining(count):
        return R.take(count).shuffle(10)

    with pytest.warns(CheckpointWarning, match="next epoch"):
        restored(draining(6).concatenate(R), state_at(draining(3).concatenate(R), 1), adapt=True)
    with pytest.raises(MismatchError, match="already seen the old end"):
        restored(R.flat_map(lambda _: draining(6)), state_at(R.flat_map(lambda _: draining(3)), 1), adapt=True)


def test_a_new_filter_may_cost_an_open_window_but_never_an_open_file(tmp_path):
    def windows(ds):
        return ds.window(3).flat_map(lambda window: window)

    with pytest.warns(CheckpointWarning, match="buffer's worth"):
        it = restored(windows(R.filter(lambda x: x % 2)), state_at(windows(R), 4), adapt=True)
    assert read(it) == list(range(7, 60, 2))
    for name in "ab":
        (tmp_path / name).write_text("1\n2\n")
    files = Dataset.list_files(tmp_path / "*")
    blob = state_at(files.flat_map(ckptds.read_lines), 1)
    with pytest.raises(MismatchError):
        restored(files.filter(lambda path: path.endswith("b")).flat_map(ckptds.read_lines), blob, adapt=True)

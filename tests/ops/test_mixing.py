import sys
import warnings
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptds
from ckptds import CheckpointWarning, Dataset, MismatchError
from ckptds.ops import weighing
from ckptds.testing import run_core_tests
from tests.helpers import read, restored, state_at


def documents(name, longest):
    """Each is `(name, number, size)`."""
    return Dataset.counter().map(lambda i: (name, i, 1 + i * 7919 % longest))


def size(name, number, size):
    return size


LONGEST = {"books": 3000, "code": 200, "chat": 30}


def mixture(weights, **options):
    return Dataset.sample_from_datasets({name: documents(name, LONGEST[name]) for name in weights}, weights, **options)


def shares(elements):
    totals = Counter()
    for name, _, tokens in elements:
        totals[name] += tokens
    return {name: total / totals.total() for name, total in totals.items()}


def keeps_every_place(elements):
    numbers = {name: [number for other, number, _ in elements if other == name] for name in LONGEST}
    return all(sorted(own) == list(range(len(own))) for own in numbers.values())


@pytest.mark.parametrize("weights", [(0.3, 0.5, 0.2), (0.98, 0.01, 0.01), (0.01, 0.01, 0.98)])
def test_by_measure_no_source_is_ever_two_of_the_longest_documents_from_its_share(weights):
    weights = dict(zip(LONGEST, weights, strict=True))
    totals = Counter()
    for name, _, tokens in read(mixture(weights, measure=size), 20_000):
        totals[name] += tokens
        assert all(abs(totals[each] - weight * totals.total()) < 2 * 3000 for each, weight in weights.items())
    assert totals.total() > 100 * 3000


def test_a_measure_may_be_fractional_and_must_be_an_amount():
    found = read(mixture({"code": 1, "chat": 3}, measure=lambda *x: np.float32(x[2] / 16000)), 3000)
    assert shares(found)["chat"] == pytest.approx(0.75, abs=0.01)
    for wrong in -1, float("nan"), "3":
        with pytest.raises((TypeError, ValueError), match="the result of measure"):
            read(mixture({"chat": 1}, measure=lambda *_, wrong=wrong: wrong), 1)


def test_a_schedule_changes_the_weights_at_its_count_and_sources_keep_their_places():
    found = read(
        mixture({"code": 1, "chat": 0}, schedule={10: {"code": 0, "chat": 1}, 2e1: {"code": 1, "chat": 0}}), 30
    )
    assert [name for name, _, _ in found] == ["code"] * 10 + ["chat"] * 10 + ["code"] * 10
    assert keeps_every_place(found)


def test_a_schedule_counts_the_measure_if_there_is_one():
    found = read(mixture({"code": 9, "chat": 1}, measure=size, schedule={100_000: {"code": 1, "chat": 3}}), 12_000)
    turn = next(i for i, total in enumerate(accumulate(x[2] for x in found), 1) if total >= 100_000)
    assert shares(found[:turn])["code"] == pytest.approx(0.9, abs=0.003)
    assert shares(found[turn:])["code"] == pytest.approx(0.25, abs=0.003)


@pytest.mark.parametrize("measure", [None, lambda x: 1 + x % 3])
def test_a_phase_whose_sources_have_ended_gives_way_to_the_next(measure):
    def pipeline():
        sources = [Dataset.range(7), Dataset.range(10, 19).shuffle(3), Dataset.range(20, 25)]
        return Dataset.sample_from_datasets(sources, [1, 2, 0], measure=measure, schedule={5: [2, 1, 0], 99: [1, 1, 1]})

    assert sorted(read(pipeline())) == [*range(7), *range(10, 19), *range(20, 25)]
    assert len(pipeline()) == 21
    run_core_tests(lambda: pipeline().repeat(2).shuffle(4))


def test_what_lies_ahead_in_a_schedule_may_be_edited_without_adapt_and_what_is_past_needs_it():
    def pipeline(schedule):
        return mixture({"code": 1, "chat": 1}, measure=size, schedule=schedule).shuffle(20).shard(2, 0)

    past, anneal = {500: {"code": 2, "chat": 1}}, {"code": 0, "chat": 1}
    blob = state_at(pipeline(past | {10**6: anneal}), 40)
    edited = pipeline(past | {8000: anneal})
    assert read(restored(edited, blob), 300) == read(edited, 340)[40:]
    with pytest.raises(MismatchError, match="schedule="):
        restored(pipeline({400: anneal}), blob)


@pytest.mark.parametrize("seed", range(12))
def test_a_schedule_may_be_rescaled_while_a_buffer_reaches_back_to_before_the_measure(seed):
    def pipeline(unit, measure):
        sources, schedule = [Dataset.range(50), Dataset.range(50, 100)], {10 * unit: [3, 1], 18 * unit: [1, 3]}
        return Dataset.sample_from_datasets(sources, [1, 1], seed=seed, measure=measure, schedule=schedule).shuffle(5)

    def tokens(x):
        return x % 3 + 1

    first = iter(pipeline(1, None))
    seen = read(first, 20)
    seen += read(second := restored(pipeline(1, tokens), first.save_state(), adapt=True), 1)
    third = restored(pipeline(100, tokens), second.save_state())
    assert sorted(seen + read(restored(pipeline(100, tokens), third.save_state()))) == list(range(100))


def test_a_schedule_may_be_edited_while_a_buffer_reaches_back_to_the_pass_before():
    def pipeline(start):
        sources = [Dataset.range(10), Dataset.range(10, 20)]
        return Dataset.sample_from_datasets(sources, [1, 1], schedule={start: [9, 1]}).repeat(2).shuffle(8)

    seen = read(it := iter(pipeline(8)), 15)
    assert sorted(seen + read(restored(pipeline(12), it.save_state()))) == sorted([*range(20)] * 2)


RECIPES = st.fixed_dictionaries(
    {
        "weights": st.fixed_dictionaries({"code": st.integers(1, 3), "chat": st.integers(0, 3)}),
        "schedule": st.dictionaries(st.integers(0, 900), st.just({"code": 1, "chat": 4}), max_size=2),
    }
)


@pytest.mark.thorough
@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(st.tuples(RECIPES, st.integers(0, 30)), min_size=2, max_size=4), st.integers(0, 4))
def test_weights_schedules_and_a_new_measure_adapt_exactly_ahead_of_a_buffer(phases, first_measured):
    def pipeline(number, weights, schedule):
        sources = {name: documents(name, LONGEST[name]).take(70) for name in weights}
        measure = size if number >= first_measured else None
        return Dataset.sample_from_datasets(sources, weights, measure=measure, schedule=schedule).shuffle(6)

    seen, blob = [], state_at(pipeline(0, **phases[0][0]), 0)
    for number, (recipe, steps) in enumerate([*phases, ({"weights": {"code": 1, "chat": 1}, "schedule": None}, None)]):
        ds = pipeline(number, **recipe)
        it = restored(ds, restored(ds, blob, adapt=True).save_state())
        seen += read(it, steps)
        blob = it.save_state()
    assert len(seen) == 140 and keeps_every_place(seen)


def test_an_edited_measure_is_exact_with_no_buffer_and_warns_with_one():
    def pipeline(scale):
        return mixture({"code": 1, "chat": 1}, measure=lambda *x: x[2] ** scale)

    it = pipeline(1).iterator()
    assert keeps_every_place(read(it, 50) + read(restored(pipeline(0), it.save_state(), adapt=True), 50))
    with pytest.warns(CheckpointWarning, match="buffer's worth"):
        restored(pipeline(0).shuffle(9), state_at(pipeline(1).shuffle(9), 50), adapt=True)


def many(count):
    sources = [Dataset.range(10 * i, 10 * i + 1 + i % 3) for i in range(count)]
    return Dataset.sample_from_datasets(sources, [0.1 + i % 7 for i in range(count)], seed=3)


def test_many_sources_are_drawn_as_few_are(monkeypatch):
    found = read(many(200))
    monkeypatch.setattr(weighing, "_FEW", 10**6)
    assert read(many(200)) == found


def test_the_work_for_a_mixture_grows_with_its_sources_and_no_faster():
    def calls(count):
        ds, events = many(count), Counter()
        sys.setprofile(lambda *event: events.update(event[1:2]))
        try:
            read(ds)
        finally:
            sys.setprofile(None)
        return events.total()

    assert calls(800) < 4.5 * calls(200)
    run_core_tests(lambda: many(40).shuffle(3))


def test_measuring_dicts_by_len_warns():
    with pytest.warns(UserWarning, match="counts their keys"):
        read(Dataset.sample_from_datasets([Dataset.from_sequence([{"ids": [1, 2]}])], measure=len))


def test_an_empty_source_is_named():
    def part(i):
        sources = {"small": Dataset.range(2).shard(8, i).repeat(), "large": Dataset.counter()}
        return Dataset.sample_from_datasets(sources, seed=i).batch(4)

    with pytest.warns(UserWarning, match="source 'small' is empty.*fewer files"):
        read(Dataset.partitioned(part, 8), 3)


@pytest.mark.parametrize("world_size", [1, 4])
def test_parts_that_mix_with_one_seed_warn(world_size):
    def parts(seed_of):
        ds = Dataset.partitioned(lambda i: mixture({"code": 9, "chat": 1}, seed=seed_of(i)).batch(1), 4)
        return ds.distribute(world_size, 0)

    with pytest.warns(UserWarning, match="its own seed"):
        read(parts(lambda i: 0), 1)
    with warnings.catch_warnings(action="error"):
        read(parts(lambda i: i), 1)
    assert ckptds.describe_state(state_at(parts(abs), 1))["position"] == 1

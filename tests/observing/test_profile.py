"""Functions take their time from a clock that the test winds, or else sleep, and only lower bounds are asserted."""

import pickle
import random
import re
import sys
import threading
import time
from itertools import islice

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from tests.helpers import read

NAP = 0.002


def nap(x):
    time.sleep(NAP)
    return x


class Clock:
    now = 1000.0

    def spending(self, seconds):
        def spend(x):
            self.now += seconds
            return x

        return spend


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("ckptds.kernel.meters.perf_counter", lambda: clock.now)
    monkeypatch.setattr("ckptds.kernel.meters._chance", random.Random(0).random)
    return clock


def profiled(ds, count=None):
    with ds.iterator(profile=True) as it:
        read(it, count)
        return it.stats()


def stage(stats, name):
    [found] = [each for each in stats if each.name == name]
    return found


def test_each_stage_has_its_own_elements_and_its_own_time(clock):
    ds = Dataset.range(1, 41).map(clock.spending(1)).filter(lambda x: clock.spending(0.25)(x) % 2)
    stats = profiled(ds.shuffle(5).batch(4).map(clock.spending(3)))
    assert [(each.op, each.elements, each.seconds) for each in stats] == [
        ("range", 40, 0),
        ("map", 40, 40),
        ("filter", 20, 10),
        ("shuffle", 20, 0),
        ("batch", 5, 0),
        ("map", 5, 15),
    ]
    assert (stats.slowest, stats.waited) == (stats[1], 65)


@pytest.mark.parametrize(
    ("finish", "elements"),
    [
        (lambda ds: ds.shuffle().batch(4), 40),
        (lambda ds: ds.ignore_errors(), 40),
        (lambda ds: ds.cache().repeat(3), 40),
        (lambda ds: ds.repeat(2).batch(8), 80),
        (lambda ds: ds.skip(30), 10),
        (lambda ds: Dataset.range(3).interleave(lambda _: ds, 2), 120),
        (lambda ds: Dataset.by_epoch(lambda _: ds).repeat(2), 80),
        (lambda ds: Dataset.zip(ds, ds), 80),
        (lambda ds: ds.batch(4).distribute(2, 0), 22),  # Each rank makes all of the first batch, for the witness.
    ],
)
def test_a_function_is_charged_to_its_stage_however_that_is_read(clock, finish, elements):
    stats = profiled(finish(Dataset.range(40).map(clock.spending(1))))
    assert [(each.elements, each.seconds) for each in stats if each.op == "map"] == [(elements, elements)]
    assert sum(each.seconds for each in stats) == stats.waited == elements


def test_a_quick_pipeline_is_timed_by_a_sample_but_counted_in_full(clock):
    stats = profiled(Dataset.range(30_000).map(clock.spending(1e-6)).map(clock.spending(3e-6)).batch(10))
    assert [each.elements for each in stats] == [30_000, 30_000, 30_000, 3000]
    assert [each.seconds for each in stats] == pytest.approx([0, 0.03, 0.09, 0], abs=1e-4)


def test_a_sample_finds_the_slow_stage_behind_threads_and_inner_datasets(clock):
    def inner(_):
        return Dataset.range(5000).map(clock.spending(1e-6))

    stats = profiled(Dataset.range(8).interleave(inner, 4).map(abs).batch(10).prefetch(4))
    assert [each.elements for each in stats] == [8, 40_000, 40_000, 40_000, 40_000, 4000, 4000]
    assert (stage(stats, "map(abs)").seconds, stats[2].seconds) == pytest.approx((0, 0.04), abs=1e-4)


def test_branches_are_named_and_one_that_never_ran_is_listed(clock):
    web = Dataset.range(2).flat_map(lambda _: Dataset.range(5).map(clock.spending(2)))
    stats = profiled(Dataset.sample_from_datasets({"web": web, "idle": Dataset.range(3)}, {"web": 1, "idle": 0}))
    assert {(each.branch, each.op): each.elements for each in stats} == {
        (("idle",), "range"): 0,
        (("web",), "range"): 2,
        (("web", "inner"), "range"): 10,
        (("web", "inner"), "map"): 10,
        (("web",), "flat_map"): 10,
        ((), "sample_from_datasets"): 10,
    }
    assert "The slowest stage is web/inner: map(" in str(stats)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_time_in_workers_is_included(executor):
    def inner(_):
        return Dataset.range(16).map(nap)

    mapped = Dataset.range(32).map(nap, 2, executor=executor)
    for ds in [mapped.batch(4), Dataset.range(2).interleave(inner, 2, num_parallel_calls=2, executor=executor)]:
        stats = profiled(ds)
        naps = stage(stats, "map(nap)")
        assert (naps.elements, naps.workers) == (32, 2) and naps.seconds >= 32 * NAP
        assert stats.elapsed >= stats.waited >= sum(each.waited for each in stats) > 0


def test_a_stage_that_waits_for_another_thread_is_not_charged_for_it(clock):
    stats = profiled(Dataset.range(5).map(lambda x: clock.spending(10)(nap(x))).prefetch(1), 1)
    prefetch = stage(stats, "prefetch")
    assert stats.slowest.op == "map" and stats.slowest.seconds >= 10 * stats.slowest.elements
    assert prefetch.elements == 1 and prefetch.seconds + prefetch.waited == stats.waited >= 10


def test_the_slowest_stage_is_judged_for_each_worker():
    rows = [ckptds.StageStats("map", name, (), 1, *rest) for name, *rest in [("a", 8.0, 0, 4), ("b", 3.0, 0, 1)]]
    assert ckptds.Stats(rows).slowest.name == "b"


def test_the_stream_the_states_and_the_programs_generator_are_as_without_it():
    ds = Dataset.from_tensor_slices(np.arange(9000)).shuffle().map(abs).shuffle(7).batch(3)
    before, plain, timed = random.getstate(), ds.iterator(), ds.iterator(profile=True)
    assert read(timed, 2900) == read(plain, 2900) and timed.save_state() == plain.save_state()
    assert random.getstate() == before


@pytest.mark.parametrize("join", [lambda ds: ds.repeat(2), lambda ds: ds.concatenate(ds)])
def test_an_advance_in_the_middle_of_an_input_loses_nothing(join):
    it = join(Dataset.by_epoch(lambda _: Dataset.range(5))).iterator(profile=True)
    assert (next(it), it.advance(1), list(it)) == (0, 1, [2, 3, 4, 0, 1, 2, 3, 4])


def test_figures_go_on_through_errors_and_restores(clock):
    failures = [3]

    def flaky(x):
        if clock.spending(1)(x) in failures:
            raise OSError(failures.pop())
        return x

    it = Dataset.range(6).map(flaky).iterator(profile=True)
    with pytest.raises(OSError, match="3"):
        list(it)
    blob = it.save_state()
    assert list(it) == [3, 4, 5]
    it.restore_state(blob, verify=False)
    assert list(it) == [3, 4, 5]
    assert (it.stats()[1].elements, it.stats()[1].seconds) == (9, 10)


def test_closing_during_a_read_ahead_logs_no_error(caplog):
    entered, leave = threading.Event(), threading.Event()

    def stuck(x):
        if x:
            entered.set()
            leave.wait()
        return x

    before = set(threading.enumerate())
    with Dataset.range(3).map(stuck).prefetch(1).iterator(profile=True) as it:
        assert next(it) == 0 and entered.wait(60)
        [reader] = (each for each in set(threading.enumerate()) - before if each.name == "ckptds")
        cursor = it._runner._cursor
    leave.set()
    reader.join()
    cursor.close()
    assert not caplog.records


def test_without_it_no_code_of_ours_that_observes_runs_for_an_element():
    it = iter(Dataset.range(1000).map(abs).shuffle(9).batch(4))
    next(it)
    modules = set()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals["__name__"]))
    try:
        list(islice(it, 100))
    finally:
        sys.setprofile(None)
    assert "ckptds.ops.shuffling" in modules
    assert not [name for name in modules if re.match(r"ckptds\.(observing|kernel\.(meters|profiling))", name)]
    assert (len(it.stats()), it.stats().slowest) == (0, None) and "profile=True" in str(it.stats())


def test_the_table_and_a_pickled_copy(clock):
    stats = profiled(Dataset.sample_from_datasets({"a\x1b[2J": Dataset.range(2000).map(clock.spending(1))}).take(1500))
    lines = str(stats).splitlines()
    assert lines[0].split() == ["stage", "elements", "seconds", "share", "workers", "waited"]
    assert lines[2].startswith("a\\x1b[2J: map(") and lines[2].split()[-3:] == ["1,500", "1,500.000", "100%"]
    assert lines[-1].split() == ["a\\x1b[2J", "1,500", "100.0%", "0.75"]
    assert str(pickle.loads(pickle.dumps(stats))) == str(stats)


def test_a_long_table_keeps_the_slowest_stages(clock):
    sources = [Dataset.range(1) for _ in range(99)] + [Dataset.range(1).map(clock.spending(1))]
    lines = str(profiled(Dataset.sample_from_datasets(sources))).splitlines()
    assert lines[1].startswith("99: map(") and lines[61] == "... and 42 more"


@pytest.mark.parametrize("make", [Dataset.iterator, ckptds.Loader])
def test_profile_is_a_flag(make):
    with pytest.raises(TypeError, match="profile"):
        make(Dataset.range(1), profile="yes")

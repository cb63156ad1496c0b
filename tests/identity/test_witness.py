import random
import threading
from collections import UserList

import msgpack
import numpy as np
import pytest

import ckptds
from ckptds import CheckpointWarning, Dataset, Loader
from ckptds.codec.envelope import seal
from ckptds.state.blob import read_state
from tests.helpers import Counting, read, restored, state_at, without_witness

R = Dataset.range(60)
DIFFER = "first elements of stage .* differ from the saved run's"


def times(k):
    """A fingerprint cannot see which of these is which."""
    hidden = UserList([k])
    return lambda x: x * hidden[0]


def multiples_of(hidden):
    return lambda x: x % hidden[0] == 0


def tokens(hidden):
    return lambda x: np.full(1 + x % hidden[0], x)


SHAPES = {
    "elements": lambda f, *workers: R.map(f, *workers),
    "batches": lambda f, *workers: R.shuffle().map(f, *workers).batch(12).repeat(2).take(7),
    "small batches": lambda f, *workers: R.filter(bool).shuffle(5).map(f, *workers).prefetch(3).batch(3).prefetch(2),
    "drawn batches": lambda f, *workers: (
        R.map(f, *workers).random_map(lambda x, rng: x + rng.random(), seed=0).batch(10)
    ),
    "padded": lambda f, *workers: R.map(f, *workers).map(np.arange).padded_batch(4),
    "map after batch": lambda f, *workers: R.batch(4).map(f, *workers),
    "parts": lambda f, *workers: Dataset.partitioned(lambda i: R.shard(6, i).map(f).batch(2), 6, *workers),
}
BATCHED = {name: make for name, make in SHAPES.items() if name != "elements"}


@pytest.mark.parametrize("make", SHAPES.values(), ids=SHAPES)
def test_other_values_warn_once_and_later_states_are_those_of_the_new_function(make):
    blob = state_at(make(times(2)), 3)
    assert read_state(blob).witness
    with pytest.warns(CheckpointWarning, match=DIFFER + ".*verify=False") as caught:
        it = restored(make(times(3)), blob)
    assert (len(caught), caught[0].filename.endswith("helpers.py")) == (1, True)
    restored(make(times(3)), it.save_state())
    assert read(it) == read(unbroken := iter(make(times(3))))[3:]
    assert it.save_state() == unbroken.save_state()


@pytest.mark.parametrize("make", SHAPES.values(), ids=SHAPES)
def test_workers_and_restores_leave_no_trace_in_it(make):
    blob = state_at(make(times(2)), 0)
    for position in range(1, 5):
        it = restored(make(times(2), position % 3 or None), blob)
        next(it)
        blob = it.save_state()
        assert blob == state_at(make(times(2)), position)


@pytest.mark.parametrize("world_size", [1, 3, 6])
@pytest.mark.parametrize("make", BATCHED.values(), ids=BATCHED)
def test_all_ranks_have_one_witness_and_each_notices(make, world_size):
    blob = state_at(make(times(2)), 2)
    states = [state_at(make(times(2), rank % 2 or None).distribute(world_size, rank), 2) for rank in range(world_size)]
    assert ckptds.merge_states(states) == blob
    assert make is SHAPES["parts"] or set(states) == {blob}
    for rank in (0, world_size - 1):
        restored(make(times(2)).distribute(world_size, rank), blob)
        with pytest.warns(CheckpointWarning, match=DIFFER):
            restored(make(times(3)).distribute(world_size, rank), blob)


def test_batches_that_processes_assemble_have_the_same_witness():
    inline, fused = R.map(np.negative).batch(12), R.map(np.negative, 1, executor="process").batch(12)
    assert state_at(fused, 1) == state_at(fused.distribute(3, 2), 1) == state_at(inline, 1)
    assert (
        read(fused.distribute(3, 2), 2)
        == read(inline.distribute(3, 2), 2)
        == [[-8, -9, -10, -11], [-20, -21, -22, -23]]
    )


def test_ranks_that_collate_agree_on_the_rows_before_that():
    def view(k, world_size, rank):
        return R.map(times(k)).batch(6, collate=list).distribute(world_size, rank)

    [blob] = {state_at(view(2, *place), 2) for place in [(1, 0), (2, 0), (2, 1), (3, 2)]}
    assert next(restored(view(2, 6, 5), blob)) == [34]
    with pytest.warns(CheckpointWarning, match=DIFFER):
        restored(view(3, 6, 5), blob)


@pytest.mark.parametrize("then", [lambda ds: ds, lambda ds: ds.batch(20), lambda ds: ds.shuffle(10).padded_batch(4)])
def test_it_costs_a_run_no_calls_a_restore_a_cold_start_and_a_state_a_few_bytes(then):
    function = Counting(abs)
    ds = then(R.map(function))

    def calls(action):
        function.calls = 0
        action()
        return function.calls

    blob, start = state_at(ds, 2), calls(lambda: state_at(ds, 1 if ds._stage.facts.batched else 2))
    assert calls(lambda: list(ds)) == 60
    assert calls(lambda: restored(ds, blob)) == calls(lambda: restored(ds, blob, verify=False)) + start
    assert 0 < len(blob) - len(without_witness(blob)) <= 20


def test_a_pipeline_without_functions_and_a_run_that_began_with_advance_have_none():
    assert read_state(state_at(R.shuffle().batch(2), 3)).witness is None
    for ds in (R.map(times(2)), R.map(times(2)).prefetch(2).batch(4).distribute(2, 1)):
        it = iter(ds)
        it.advance(2)
        assert read(it, 2) == read(ds, 4)[2:]
        assert read_state(it.save_state()).witness is None


def test_an_error_or_a_step_over_one_of_the_first_elements_is_no_false_alarm():
    ds = R.map(lambda x: 6 // (x - 2))
    it = iter(ds)
    with pytest.raises(ZeroDivisionError):
        list(it)
    it.advance(1)
    assert read(it, 2) == [6, 3]
    assert next(restored(ds, it.save_state())) == 2


def test_changing_an_element_in_place_is_no_false_alarm():
    ds = R.map(lambda x: [x])
    it = iter(ds)
    next(it).append(0)
    restored(ds, it.save_state())


def test_verify_false_keeps_the_witness_for_a_later_restore():
    blob = restored(R.map(times(3)), state_at(R.map(times(2)), 9), verify=False).save_state()
    with pytest.warns(CheckpointWarning, match=DIFFER):
        restored(R.map(times(3)), blob)
    with pytest.raises(TypeError, match="verify"):
        restored(R.map(times(3)), blob, verify="no")


def test_a_loader_keeps_the_witness_of_its_first_epoch_and_takes_verify():
    loader = Loader(R.shuffle().map(times(2)).batch(7))
    for _ in range(2):
        list(loader)
    state, edited = loader.state_dict(), R.shuffle().map(times(3)).batch(7)
    Loader(loader.dataset).load_state_dict(state)
    Loader(edited, verify=False).load_state_dict(state)
    Loader(edited).load_state_dict(state, verify=False)
    with pytest.warns(CheckpointWarning, match=DIFFER):
        Loader(edited).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:.*draws from the global")
def test_the_check_leaves_the_global_generators_alone():
    ds = R.map(lambda _: random.random() + np.random.rand())
    blob, before = state_at(ds, 9), ckptds.GlobalRandom().state_dict()
    with pytest.warns(CheckpointWarning, match="not deterministic"):
        restored(ds, blob)
    assert ckptds.GlobalRandom().state_dict() == before


def test_adapting_accepts_other_values_where_that_is_exact_and_takes_a_new_witness(caplog):
    it = restored(R.map(times(3)).batch(4), state_at(R.map(times(2)).batch(4), 2), adapt=True)
    assert "may have changed, since the first elements" in caplog.text
    assert it.save_state() == state_at(R.map(times(3)).batch(4), 2)


def test_an_adapting_restore_takes_a_witness_that_later_restores_check():
    def mixed(k, weight):
        return Dataset.sample_from_datasets([R.map(times(k)), R.skip(9)], [weight, 1]).shuffle(4).batch(weight)

    it = restored(mixed(2, 9), state_at(mixed(2, 2), 3), adapt=True)
    next(it)
    restored(mixed(2, 9), it.save_state())
    with pytest.warns(CheckpointWarning, match=DIFFER):
        restored(mixed(3, 9), it.save_state())
    assert read_state(restored(R.map(abs), state_at(R, 3), adapt=True).save_state()).witness


@pytest.mark.parametrize("end", [60, 9])
def test_a_run_that_adapts_within_its_first_elements_is_no_false_alarm_later(end):
    def without(k):
        return R.take(end).filter(lambda x: x % k)

    it = restored(without(2), state_at(without(99), 2), adapt=True)  # It goes on with 3, and a new run starts with 1.
    for _ in it:
        restored(without(2), it.save_state())
    with pytest.warns(CheckpointWarning, match=f"{DIFFER}|code or captured values"):
        restored(without(3), it.save_state())


@pytest.mark.parametrize(
    "make",
    [
        lambda k: R.filter(multiples_of(k)).shard(2, 1),
        lambda k: R.map(lambda x: x * k[0]).filter(lambda x: x % 4).shard(2, 0).batch(2),
        lambda k: R.filter(multiples_of(k)).cache(),
        lambda k: R.filter(multiples_of(k)).shuffle(4),
        lambda k: R.map(tokens(k)).pack(5),
        lambda k: Dataset.partitioned(lambda i: R.filter(multiples_of(k)).shard(2, i).batch(1), 2),
        lambda k: Dataset.partitioned(lambda i: R.shard(2, i).filter(multiples_of(k)).repeat().shuffle(3).batch(4), 1),
        lambda k: R.interleave(lambda i: R.skip(i).filter(multiples_of(k)).shard(2, 1), 2),
        lambda k: Dataset.from_generator(lambda: filter(multiples_of(k), range(60))),
    ],
)
def test_adapting_warns_wherever_an_unseen_edit_could_repeat_or_lose_data(make):
    blob = state_at(make(UserList([2])), 5)
    restored(make(UserList([2])), blob, adapt=True)
    with pytest.warns(CheckpointWarning, match="may have changed.*repeat or be missed"):
        assert read(restored(make(UserList([3])), blob, adapt=True), 2)


def test_adapting_warns_of_other_items_in_the_users_own_sequence():
    blob = state_at(Dataset.from_sequence(UserList(range(9))), 2)
    with pytest.warns(CheckpointWarning, match=DIFFER):
        restored(Dataset.from_sequence(UserList(range(1, 10))), blob, adapt=True)


@pytest.mark.parametrize(
    "witness", [None, [0, 2, 0, [[0, b""]]], [0, 2, 1, []], [0, 2, 1, [[0, 1]]], [-1, 2, 1, [[0, b""]]]]
)
def test_a_malformed_witness_is_refused(witness):
    body = msgpack.unpackb(state_at(R.map(abs), 1))["body"]
    with pytest.raises(ckptds.CorruptBlobError, match="witness"):
        restored(R.map(abs), seal("state", msgpack.packb([*body[:5], witness])))


def test_the_read_ahead_of_a_used_iterator_does_not_cut_a_generators_check_short():
    in_check, reopened = threading.Event(), threading.Event()
    calls = []

    def rows():
        calls.append(len(calls))
        if (call := calls[-1]) == 2:
            reopened.set()
        for row in range(4):
            if (call, row) == (0, 3):  # The old run waits at the end of its pass, until the check is under way.
                in_check.wait(10)
            yield row

    def slow(row):
        if len(calls) == 2 and row == 0:
            in_check.set()
            reopened.wait(10)
        return row

    with iter(Dataset.from_generator(rows).map(slow).repeat().prefetch(8)) as it:
        assert read(it, 3) == [0, 1, 2]
        it.restore_state(it.save_state())
        assert reopened.is_set()
        assert read(it, 3) == [3, 0, 1]

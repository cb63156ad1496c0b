"""What follows a load is what would have followed without the break."""

import io
import itertools
import os
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data

import ckptds
from ckptds import CheckpointWarning, CorruptBlobError, MismatchError
from ckptds.codec.values import pack_value, unpack_value
from ckptds.integrations.torch import DataLoader
from ckptds.kernel.description import Scope
from ckptds.state.blob import read_state, write_state
from tests.integrations.dataloader import subjects
from tests.integrations.dataloader.subjects import Custom, Noisy, Stream, indices, mixup, plain, train


class OwnNoise(Noisy):
    def __init__(self):
        super().__init__()
        self.transforms = [{"rng": np.random.default_rng()}, random.Random(0).random]

    def __getitem__(self, index):
        return index, self.transforms[0]["rng"].random() + self.transforms[1]()


RNG = np.random.default_rng(0)


class HiddenNoise(Noisy):
    """Its generators are a class attribute, a global that a helper names, and one made on first use."""

    shared, lazy = random.Random(0), None

    def __getitem__(self, index):
        self.lazy = self.lazy or np.random.default_rng(0)
        return index, self.shared.random() + self.helper() + self.lazy.random()

    @staticmethod
    def helper():
        return sum(RNG.random() for _ in range(2))


class OwnOrder(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random()

    def __iter__(self):
        return iter(self.rng.sample(range(10), 10))


def hugging_face_stream():
    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": range(10)})
    return {"dataset": rows.to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=4)}


def unseeded():
    generator = torch.Generator()
    generator.seed()
    return generator


ARGUMENTS = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True, "collate_fn": mixup},
    "generator": lambda: {"shuffle": True, "generator": unseeded(), "drop_last": True},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, 11), 8)},
    "sampler's generator": lambda: {"sampler": data.RandomSampler(range(10), generator=unseeded())},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(10), 2, 1), "collate_fn": mixup},
    "global": lambda: {"sampler": subjects.Global()},
    "in place": lambda: {"sampler": subjects.InPlace()},
    "counting": lambda: {"sampler": subjects.Counting()},
    "unseeded": lambda: {"sampler": subjects.Unseeded()},
    "balanced": lambda: {"batch_sampler": subjects.Balanced(), "batch_size": 1},
    "dataset's generators": lambda: {"dataset": OwnNoise()},
    "hidden generators": lambda: {"dataset": HiddenNoise()},
    "curriculum": lambda: {"dataset": Curriculum()},
    "iterable": lambda: {"dataset": Stream(), "collate_fn": mixup},
    "iterable's generator": lambda: {"dataset": OwnOrder()},
    "hugging face": hugging_face_stream,
}


def make(name="shuffled", **changes):
    return DataLoader(**{"dataset": Noisy(), "batch_size": 3} | ARGUMENTS[name]() | changes)


def state_after(loader, count):
    batches = iter(loader)
    seen = [next(batches) for _ in range(count)]
    return loader.state_dict(), seen, batches


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_ordinary_loop_resumes_from_every_moment(name):
    events = train(make(name), states=(states := []))
    for done, state in enumerate(states):
        first, second = make(name), make(name)
        first.load_state_dict(state)
        second.load_state_dict(first.state_dict())
        later = []
        assert train(second, states=later) == events[done:]
        if done == 2:  # The resumed run breaks too, and goes back in the same process.
            for _ in range(2):
                second.load_state_dict(later[4])
                assert train(second) == events[done + 4 :]


def test_it_loads_no_sample_that_it_skips_but_for_one_batch():
    state, seen, rest = state_after(make(), 2)
    rest = indices(rest)
    for verify, extra in [(False, []), (True, indices(seen[1:]))]:
        loader = make()
        loader.load_state_dict(state, verify=verify)
        list(loader)
        assert loader.dataset.loaded == extra + rest


def test_a_state_is_small_is_read_by_torch_load_and_can_be_described():
    state, _, _ = state_after(make(dataset=Noisy(100_000)), 2)
    torch.save(state, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())) == state
    assert len(state["ckptds_state"]) < 600
    assert ckptds.describe_state(state["ckptds_state"])["position"] == 2


def test_a_look_at_one_batch_before_training_costs_no_epoch():
    def run(state=None):
        next(iter(loader := make()))
        if state:
            loader.load_state_dict(state)
        return train(loader, states=(states := [])), states

    with pytest.warns(CheckpointWarning, match="second loader"):  # Of the state that is saved right after the look.
        events, states = run()
    assert run(states[7])[0] == events[7:]


@pytest.mark.parametrize("looks", [1, 2])
@pytest.mark.parametrize("name", ["shuffled", "distributed", "counting", "sampler's generator", "iterable"])
def test_a_look_after_the_load_costs_no_batch(name, looks):
    def run(state=None):
        loader, seen, states = make(name), [], []
        if state:
            loader.load_state_dict(state)
        for _ in range(looks):
            next(iter(loader))
        for epoch in range(loader.epoch, 3):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            for number, batch in enumerate(loader, loader.position):
                seen.append((epoch, number, plain(batch)))
                states.append((len(seen), loader.state_dict()))
            states[-1:] = [(len(seen), loader.state_dict())]  # In place of the one whose pass has nothing to look at.
        return seen, states

    seen, states = run()
    assert seen[0][:2] == (0, 0)
    for done, state in states:
        assert run(state)[0] == seen[done:]


def test_a_look_at_a_restored_pass_that_is_empty_says_what_to_do():
    (loader := make()).load_state_dict(state_after(make(), 4)[0])
    with pytest.raises(StopIteration, match="before the restore"):
        next(iter(loader))


EARLY_ENDS = {
    "islice": lambda loader: list(itertools.islice(loader, 2)),
    "zip": lambda loader: [batch for _, batch in zip(range(len(loader)), loader, strict=False)],
    "one batch": lambda loader: [next(iter(loader))],
}


@pytest.mark.parametrize("name", ["shuffled", "counting", "hidden generators"])
@pytest.mark.parametrize("loop", EARLY_ENDS.values(), ids=EARLY_ENDS)
def test_a_save_after_a_pass_that_was_left_warns_and_end_epoch_makes_it_resume(loop, name):
    loop(loader := make(name))
    loader.state_dict()
    with pytest.warns(CheckpointWarning, match="end_epoch"):
        loop(loader)

    def run(state=None):
        loader, seen, states = make(name), [], []
        if state:
            loader.load_state_dict(state)
        for _ in range(loader.epoch, 3):
            seen.append(plain(loop(loader)))
            loader.end_epoch()
            states.append(loader.state_dict())
        return seen, states

    seen, states = run()
    for done, state in enumerate(states, 1):
        assert run(state)[0] == seen[done:]


def test_set_epoch_excuses_a_pass_that_was_left_only_if_the_program_counts_the_epochs():
    state_after(loader := make("distributed"), 1)
    loader.sampler.set_epoch(1)
    state_after(loader, 1)
    loader.sampler.set_epoch(loader.epoch + 2)
    with pytest.warns(CheckpointWarning, match="end_epoch"):
        next(iter(loader))


def test_an_evaluation_on_the_loader_that_counts_the_epochs_warns():
    loader, validation, uncounted = make(), make(), make()
    assert loader.epoch == validation.epoch == 0
    list(loader), list(uncounted)
    with torch.no_grad():
        list(validation), list(validation), list(uncounted)
        with pytest.warns(CheckpointWarning, match="second DataLoader"):
            list(loader)


def test_end_epoch_ends_a_restored_pass_and_does_nothing_after_a_whole_one():
    loader, resumed = make("counting"), make("counting")
    state, _, rest = state_after(loader, 2)
    resumed.load_state_dict(state)
    for each in (loader, loader, resumed):
        each.end_epoch()
    assert list(rest) == []
    assert plain(list(resumed)) == plain(list(loader))
    loader.end_epoch()
    assert loader.epoch == 2


def test_after_a_break_set_epoch_says_that_the_next_epoch_is_meant():
    loader, resumed = make("distributed"), make("distributed")
    resumed.load_state_dict(state_after(loader, 1)[0])
    for each in (loader, resumed):
        each.sampler.set_epoch(1)
    assert plain(list(resumed)) == plain(list(loader))


def test_the_number_given_to_set_epoch_comes_back_and_an_earlier_one_is_a_warning():
    (loader := make("distributed")).sampler.set_epoch(4)
    state, _, rest = state_after(loader, 1)
    rest = plain(list(rest))
    (resumed := make("distributed")).load_state_dict(state)
    assert plain(list(resumed)) == rest
    resumed.load_state_dict(state)
    resumed.sampler.set_epoch(0)
    with pytest.warns(CheckpointWarning, match="loader.epoch"):
        assert plain(list(resumed)) == rest


def test_weights_that_the_program_changes_during_an_epoch_hold_from_the_next():
    batches = iter(loader := make("weighted"))
    next(batches)
    loader.sampler.weights[:5] = 0
    (resumed := make("weighted")).load_state_dict(loader.state_dict())
    assert plain([*resumed, *resumed]) == plain([*batches, *loader])


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield random.randrange(10)


def test_an_endless_sampler_resumes_far_in():
    loader, resumed = (DataLoader(range(10), 50, sampler=Endless()) for _ in range(2))
    state, _, rest = state_after(loader, 700)
    resumed.load_state_dict(state)
    assert plain(list(itertools.islice(resumed, 200))) == plain(list(itertools.islice(rest, 200)))


def ranks(world, size, state=None, length=47, **options):
    dataset = Noisy(length)
    loaders = [
        DataLoader(dataset, size, sampler=data.DistributedSampler(dataset, world, rank), seed=1, **options)
        for rank in range(world)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def steps(loaders, count=None):
    """Each step's samples, with their noise. All ranks must end at the same step."""
    together = itertools.islice(zip(*loaders, strict=True), count)
    return [
        sorted(pair for batch in step for pair in zip(*(part.tolist() for part in batch), strict=True))
        for step in together
    ]


def test_on_another_world_size_with_the_same_global_batch_each_step_is_the_same():
    whole = steps(ranks(2, 6, length=48))
    before = ranks(2, 6, length=48)
    seen = steps(before, 1)
    after = ranks(3, 4, before[0].state_dict(), length=48)
    assert seen + steps(after) == whole
    for loader in after:
        loader.sampler.set_epoch(1)
    assert sorted(index for step in steps(after) for index, _ in step) == list(range(48))


@pytest.mark.parametrize("worlds", [(1, 2, 3), (2, 5, 1), (3, 2, 4), (4, 3, 2)])
@pytest.mark.parametrize("size", [2, 3])
def test_changes_of_world_size_repeat_and_lose_nothing_of_the_epoch(worlds, size):
    for first, second in itertools.product((1, 2), (0, 1, 2)):
        seen, state = [], None
        for world, count in zip(worlds, (first, second, None), strict=True):
            loaders = ranks(world, size, state, verify=False)
            left = 47 - len(seen)
            seen += [index for step in steps(loaders, count) for index, _ in step]
            state = loaders[-1].state_dict()
        if left >= world:  # With fewer, each rank must still be given something.
            assert sorted(seen) == list(range(47))
        assert set(seen) == set(range(47))


class ByRank(Custom):
    def __init__(self, rank, num_replicas=2, own=False):
        super().__init__()
        self.rank, self.num_replicas, self.rng = rank, num_replicas, random.Random(rank if own else 0)

    def __iter__(self):
        return iter(self.rng.sample(self.indices, 10)[self.rank :: self.num_replicas])


def test_rank_zeros_state_serves_another_rank_of_a_custom_sampler_only_where_it_can():
    def loader(*arguments, **options):
        return DataLoader(Noisy(), 2, sampler=ByRank(*arguments, **options), seed=1)

    state, rest = state_after(loader(0), 1)[0], state_after(loader(1), 1)[2]
    (resumed := loader(1)).load_state_dict(state)
    assert plain(list(resumed)) == plain(list(rest))
    with pytest.raises(MismatchError, match="Save a state on each rank"):
        loader(1, own=True).load_state_dict(state)
    with pytest.raises(MismatchError, match="world size=3"):
        loader(0, 3).load_state_dict(state)


def test_another_batch_size_is_refused_or_adapted_to():
    state, seen, _ = state_after(make(), 1)
    loader = make(batch_size=2)
    with pytest.raises(MismatchError, match=r"batch_size=2, but the checkpoint has batch_size=3.*adapt=True"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, adapt=True)
    assert sorted(indices([*seen, *loader])) == list(range(10))


@pytest.mark.parametrize("change", [{"dataset": Noisy(12)}, {"shuffle": False}, {"seed": 1}], ids=list)
def test_other_changes_are_refused_or_begin_the_next_epoch(change):
    state, loader = state_after(make(), 1)[0], make(**change)
    with pytest.raises(MismatchError, match="with the next epoch"):
        loader.load_state_dict(state)
    assert loader.epoch == 0
    loader.load_state_dict(state, adapt=True)
    assert loader.epoch == 1
    assert sorted(indices(loader)) == list(range(len(loader.dataset)))


class Entropy(Custom):
    def __iter__(self):
        return iter(random.Random(os.urandom(8)).sample(self.indices, len(self)))


class EntropyStream(data.IterableDataset):
    def __iter__(self):
        return iter(Entropy(30))


@pytest.mark.parametrize("options", [{"dataset": range(30), "sampler": Entropy(30)}, {"dataset": EntropyStream()}])
def test_an_order_that_cannot_be_drawn_again_is_an_error_with_a_way_on(options):
    state = state_after(DataLoader(batch_size=10, **options), 1)[0]
    (loader := DataLoader(batch_size=10, **options)).load_state_dict(state)
    with pytest.raises(MismatchError, match="adapt=True"):
        list(loader)
    loader.load_state_dict(state, adapt=True)
    with pytest.warns(CheckpointWarning, match="repeat or be missed"):
        assert len(list(loader)) == 2


def test_a_sampler_that_keeps_an_iterator_is_flagged_in_the_first_run():
    class Cycling:
        def __init__(self):
            self.source = itertools.cycle(range(7))

        def __iter__(self):
            return itertools.islice(self.source, 3)

    with pytest.warns(CheckpointWarning, match="keeps the iterator source"):
        list(DataLoader(range(7), sampler=Cycling()))


def test_an_edited_transform_is_a_warning_once():
    state, loader = state_after(make(), 2)[0], make()
    loader.dataset.scale = 2
    with pytest.warns(CheckpointWarning, match="start of the run differs"):
        loader.load_state_dict(state)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())


class Curriculum(Noisy):
    """It cannot be read before `set_epoch`."""

    def __init__(self):
        super().__init__()
        self.scale = None

    def set_epoch(self, epoch):
        self.scale = epoch + 1


class Resampled(Noisy):
    """From its second epoch on, it draws new data for each, as for negative sampling."""

    def set_epoch(self, epoch):
        if epoch:
            self.scale = random.random()


def test_a_dataset_that_is_set_up_for_each_epoch_is_checked_once_it_has_been():
    train(make(dataset=Curriculum()), states=(states := []))
    (loader := make(dataset=Curriculum(), collate_fn=len)).load_state_dict(states[7])
    with pytest.warns(CheckpointWarning, match="restored epoch differs"):
        train(loader)


def test_data_that_is_drawn_again_for_the_restored_epoch_is_a_warning():
    train(make(dataset=Resampled()), states=(states := []))
    (loader := make(dataset=Resampled())).load_state_dict(states[7])
    with pytest.warns(CheckpointWarning, match="seed the draws by the epoch's number"):
        train(loader)
    for options in ({"verify": False}, {"adapt": True}):
        (loader := make(dataset=Resampled())).load_state_dict(states[7], **options)
        assert len(train(loader)) == 8


def test_samples_that_depend_on_earlier_ones_are_a_warning():
    def loader():
        calls = itertools.count()
        return make(collate_fn=lambda samples: next(calls))

    with pytest.warns(CheckpointWarning, match="depend on earlier samples"):
        loader().load_state_dict(state_after(loader(), 3)[0])


def test_an_edited_iterable_dataset_is_refused_unless_verify_is_off():
    state, loader = state_after(make("iterable"), 2)[0], make("iterable", collate_fn=len)
    loader.load_state_dict(state)
    with pytest.raises(MismatchError, match="stream differs"):
        list(loader)
    loader.load_state_dict(state, verify=False)
    assert list(loader) == [3, 3, 1]


def test_reset_puts_back_what_a_sampler_has_changed_in_itself():
    for name in ("in place", "counting", "balanced"):
        events = train(loader := make(name))
        loader.reset()
        assert train(loader) == events


def test_it_is_a_named_object_of_a_checkpoint(tmp_path):
    store, model = ckptds.CheckpointStore(tmp_path), torch.nn.Linear(1, 1)
    _, seen, rest = state_after(loader := make(), 2)
    store.save(2, {"data": loader, "model": model})
    rest = indices(rest)
    for verify, checked in [(True, indices(seen[1:])), (False, [])]:
        store.restore({"data": (loader := make()), "model": model}, verify=verify)
        assert indices(loader) == rest and loader.dataset.loaded == checked + rest
    other = torch.nn.Linear(1, 1)
    with pytest.raises(MismatchError, match="batch_size=2"):
        store.restore({"data": make(batch_size=2), "model": other})
    assert other.weight != model.weight
    store.restore({"data": make(batch_size=2), "model": other}, adapt=True)
    assert other.weight == model.weight


def test_foreign_and_damaged_states_are_refused():
    with pytest.raises(MismatchError, match="not of a DataLoader"):
        make().load_state_dict(ckptds.Loader(ckptds.Dataset.range(3)).state_dict())
    state = read_state(state_after(make(), 2)[0]["ckptds_state"])
    for name, value in [("seed", "1"), ("cut", (0, False, 1, True, 0, 0)), ("blocks", 0), ("witness", (1,)), ("x", 1)]:
        described = unpack_value(state.scope.packed)
        described[0][0][1]["identity"]["DataLoader"][name] = value
        with pytest.raises(CorruptBlobError):
            make().restore_state(write_state(state._replace(scope=Scope(pack_value(described)))))


def test_itertools_cycle_is_warned_of():
    with pytest.warns(CheckpointWarning, match="itertools.cycle"):
        next(itertools.cycle(DataLoader(range(4))))


@pytest.mark.parametrize("is_global", [True, False])
@pytest.mark.parametrize("has_dropout", [True, False])
@pytest.mark.parametrize("second", [None, "first", "before the load", "after the load"])
def test_a_program_that_makes_a_loader_in_each_epoch_resumes_from_every_step(is_global, has_dropout, second):
    def run(saved=None):
        generator = (torch.default_generator if is_global else torch.Generator()).manual_seed(0)
        first_epoch, state, steps = 0, None, []
        if saved:
            first_epoch, state, generator_state = saved
            generator.set_state(generator_state)
        for epoch in range(first_epoch, 3):
            make = partial(DataLoader, Noisy(6), 2, shuffle=True, generator=None if is_global else generator)
            _ = second == "first" and make()
            loader = make()
            _ = second == "before the load" and make()
            if state and epoch == first_epoch:
                loader.load_state_dict(state)
            _ = second == "after the load" and make()
            for batch in loader:
                seen = plain(batch), torch.rand(int(has_dropout), generator=generator).tolist()
                steps.append((seen, (epoch, loader.state_dict(), generator.get_state())))
        return steps

    unbroken = run()
    for number, (_, saved) in enumerate(unbroken):
        assert [seen for seen, _ in run(saved)] == [seen for seen, _ in unbroken[number + 1 :]]


def test_the_state_of_an_ended_epoch_in_the_next_epochs_loader_keeps_its_set_epoch_and_is_warned_of(monkeypatch):
    def told(epoch):
        sampler = data.DistributedSampler(range(237), 1, 0)
        sampler.set_epoch(epoch)
        return sampler

    first = DataLoader(range(237), None, sampler=told(0), seed=5)
    list(first)
    monkeypatch.setattr("ckptds.integrations.torch.dataloader.seeds._read", set())  # As in a new process.
    second = DataLoader(range(237), None, sampler=told(1))
    second.load_state_dict(first.state_dict())
    assert list(second) == list(told(1))
    with pytest.warns(CheckpointWarning, match="a loader for each epoch"):
        DataLoader(range(237), None, sampler=told(2))


def test_what_a_seeded_program_draws_after_its_load_is_what_it_drew_in_the_first_run():
    def start(state=None):
        torch.manual_seed(0)
        loader = DataLoader(Noisy(), 2)
        if state:
            loader.load_state_dict(state)
        return loader, torch.rand(3)

    loader, projection = start()
    next(iter(loader))
    assert start(loader.state_dict())[1].equal(projection)

"""What a sampler carries from epoch to epoch, and what a program changes between epochs."""

import copy
import pickle
import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data

from ckptds import CheckpointWarning
from ckptds.integrations.torch import DataLoader
from tests.integrations.dataloader.subjects import Custom, plain


def train(loader, set_up=None, state=None, **options):
    """Three epochs. It returns the events, and the state after each."""
    events, states = [], []
    if state:
        loader.load_state_dict(state, **options)
    for epoch in range(loader.epoch, 3):
        if set_up:
            set_up(loader, epoch)
        for batch in loader:
            events.append(plain(batch))
            states.append(loader.state_dict())
        events.append("end")
        states.append(loader.state_dict())
    return events, states


def check_every_moment(make, set_up=None):
    events, states = train(make(), set_up)
    for done, state in enumerate(states, 1):
        (passed_on := make()).load_state_dict(state)
        assert train(make(), set_up, passed_on.state_dict())[0] == events[done:]
    return events


class Keeping(Custom):
    def __init__(self, kept, order):
        super().__init__(6)
        self.kept, self.order = kept, order

    def __iter__(self):
        return iter(self.order(self.kept))


def shuffled_groups(groups):
    for group in groups.values():
        random.shuffle(group)
    return [index for group in groups.values() for index in group]


def rotated(queue):
    queue.rotate(random.randrange(1, 6))
    return list(queue)


def least_seen(counts):
    order = sorted(range(6), key=counts.__getitem__)
    counts.update(order[:2])
    return order


def permuted_tensors(groups):
    groups["a"] = groups["a"][torch.randperm(6)]
    return groups["a"].tolist()


def drawn_from_a_late_generator(kept):
    kept += [] if kept else [np.random.default_rng()]
    return kept[0].permutation(6).tolist()


GROUPS = {"a": [0, 1, 2], "b": [3, 4, 5]}
KEPT = {
    "defaultdict": (lambda: defaultdict(list, copy.deepcopy(GROUPS)), shuffled_groups),
    "defaultdict with a lambda": (lambda: defaultdict(list, copy.deepcopy(GROUPS)), shuffled_groups),
    "deque": (lambda: deque(range(6)), rotated),
    "deque in a dict": (lambda: {"a": deque(range(6))}, lambda kept: rotated(kept["a"])),
    "Counter": (Counter, least_seen),
    "generators in a list": (lambda: [random.Random(0)], lambda kept: kept[0].sample(range(6), 6)),
    "helper": (lambda: SimpleNamespace(rng=random.Random()), lambda kept: kept.rng.sample(range(6), 6)),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_state_holds_what_a_sampler_keeps(name):
    new, order = KEPT[name]
    events = check_every_moment(lambda: DataLoader(range(6), 2, sampler=Keeping(new(), order), seed=0))
    assert not events[:4] == events[4:8] == events[8:]


def test_a_generator_that_the_sampler_has_made_since_comes_back():
    first, later = (DataLoader(range(6), 2, sampler=Keeping([], drawn_from_a_late_generator)) for _ in range(2))
    list(first)
    later.load_state_dict(first.state_dict())
    assert plain([*later, *later]) == plain([*first, *first])


RNG = random.Random()


class FromTheModule(Custom):
    def __iter__(self):
        return iter(RNG.sample(self.indices, len(self)))


def test_a_generator_that_the_samplers_code_names_comes_back():
    check_every_moment(lambda: DataLoader(range(6), 2, sampler=FromTheModule(6), seed=0))


def test_a_sampler_that_shuffles_what_no_state_holds_is_flagged_in_the_first_run():
    def shuffle(items):
        random.shuffle(items)
        return range(6)

    for kept, order, where in [
        ({"a": torch.arange(6)}, permuted_tensors, "kept"),
        (SimpleNamespace(rows=list(range(9))), lambda kept: shuffle(kept.rows), "kept.rows"),
        ([object() for _ in range(9)], shuffle, "kept"),
    ]:
        with pytest.warns(CheckpointWarning, match=f"changes the (list|dict) at sampler.{where} as it draws"):
            list(DataLoader(range(6), sampler=Keeping(kept, order), seed=0))
    log = SimpleNamespace(calls=[0])
    assert len(list(DataLoader(range(6), sampler=Keeping(log, lambda log: log.calls.append(1) or range(6))))) == 6


def test_a_list_that_a_resumed_sampler_puts_back_in_its_first_order_is_not_flagged():
    check_every_moment(
        lambda: DataLoader(range(6), 2, sampler=Keeping([*range(6)], lambda kept: kept.reverse() or kept), seed=0)
    )


def test_what_a_sampler_only_holds_stays_the_programs():
    def run(epochs):
        model, trainer = torch.nn.Linear(1, 1), SimpleNamespace(rng=random.Random(epochs))
        odd = [torch.ones(3).sort(), torch.eye(2).to_sparse(), torch.empty(1, device="meta")]
        held = {"epochs": epochs}, torch.optim.SGD(model.parameters()).param_groups, trainer, odd
        (sampler := Keeping(None, lambda _: range(6))).__dict__.update(zip("abcd", held, strict=True))
        return DataLoader(range(6), 2, sampler=sampler), model, *held

    first, _, config, groups, trainer, _ = run(2)
    config["best"], groups[0]["lr"] = trainer.rng.random(), 5
    list(first)
    later, model, config, groups, trainer, _ = run(10)
    later.load_state_dict(first.state_dict())
    assert config == {"epochs": 10} and groups[0]["params"][0] is model.weight
    assert trainer.rng.random() == random.Random(10).random()


def test_another_ranks_state_leaves_this_ranks_far_generators_with_a_warning():
    def make(rank, seed):
        sampler = Keeping(SimpleNamespace(rng=random.Random(seed)), KEPT["helper"][1])
        sampler.rank, sampler.num_replicas = rank, 2
        return DataLoader(range(6), 6, sampler=sampler, seed=0)

    list(first := make(0, 0))
    (alike := make(1, 0)).load_state_dict(state := first.state_dict())
    assert plain(list(alike)) == plain(list(first))
    with pytest.warns(CheckpointWarning, match="save on each rank"):
        (own := make(1, 1)).load_state_dict(state)
    assert plain(list(own)) == plain(list(make(1, 1)))


def weighted():
    return DataLoader(range(6), 2, sampler=data.WeightedRandomSampler(torch.ones(6), 6), seed=0)


def test_a_change_to_the_sampler_for_the_restored_epoch_counts_once():
    def favour(loader, epoch):
        loader.sampler.weights[:3] *= 3

    check_every_moment(weighted, favour)
    state = train(weighted(), favour)[1][0]
    for adapt, weight in [(False, 27), (True, 81)]:
        train(loader := weighted(), favour, state, adapt=adapt)
        assert loader.sampler.weights[0] == weight


def test_weights_that_are_set_for_each_epoch_and_then_changed_by_its_steps_resume():
    def run(state=None):
        loader, events, states = weighted(), [], []
        if state:
            loader.load_state_dict(state)
        for _ in range(loader.epoch, 3):
            weights = loader.sampler.weights = loader.sampler.weights.sqrt()
            for batch in loader:
                weights[batch] *= 9
                events.append(batch.tolist())
                states.append(loader.state_dict())
        return events, states, loader.sampler.weights.tolist()

    events, states, weights = run()
    for done, state in enumerate(states, 1):
        assert run(state)[::2] == (events[done:], weights)


def test_a_list_that_is_the_sampler_may_be_shuffled_in_place():
    check_every_moment(
        lambda: DataLoader(range(6), 2, sampler=list(range(6)), seed=0),
        lambda loader, epoch: random.Random(epoch).shuffle(loader.sampler),
    )


def test_a_restore_leaves_alone_the_list_that_a_sampler_was_made_with_and_has_let_go():
    def make():
        everything = list(range(8))
        loader = DataLoader(range(8), 2, sampler=data.SubsetRandomSampler(everything), seed=0)
        loader.everything = everything
        return loader

    def grow(loader, epoch):
        loader.sampler.indices = loader.everything[: 4 + 2 * epoch]

    check_every_moment(make, grow)


def test_a_restore_fills_the_weights_that_the_program_has_given_the_sampler_and_still_holds():
    def make():
        loader = weighted()
        loader.sampler.weights = loader.held = torch.ones(6, dtype=torch.double)
        return loader

    def favour(loader, epoch):
        loader.held[epoch] = 50

    check_every_moment(make, favour)


class Switched(data.Dataset):
    offset, size = 100, 4

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + self.offset


def switched():
    return DataLoader(Switched(), 2, seed=0)


CHANGES = {
    "content": lambda loader: setattr(loader.dataset, "offset", 0),
    "length": lambda loader: setattr(loader.dataset, "size", 6),
    "batch size": lambda loader: setattr(loader.batch_sampler, "batch_size", 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_is_made_in_every_epoch_resumes(name):
    check_every_moment(switched, lambda loader, epoch: epoch >= 1 and CHANGES[name](loader))


@pytest.mark.parametrize(("name", "back"), [("content", 2), ("batch size", 2), *((name, 0) for name in CHANGES)])
def test_a_change_that_was_made_once_is_missed_with_a_warning(name, back):
    def set_up(loader, epoch):
        return epoch == 1 and CHANGES[name](loader)

    events, states = train(switched(), set_up)
    second_end = [number for number, event in enumerate(events) if event == "end"][1]
    with pytest.warns(CheckpointWarning, match="`if epoch >= n`"):
        train(switched(), set_up, states[-1 - back if back else second_end])


def test_a_look_between_the_load_and_the_set_up_is_not_checked():
    def set_up(loader, epoch):
        loader.dataset.offset = epoch

    next(iter(first := switched()))
    events, states = train(first, set_up)
    (later := switched()).load_state_dict(states[3])
    next(iter(later))
    assert train(later, set_up)[0] == events[4:]


def test_a_look_in_every_epoch_resumes_or_warns():
    def look(loader, epoch):
        next(iter(loader))

    def make():
        return DataLoader(range(6), 2, shuffle=True, seed=0)

    events, states = train(make(), look)
    assert train(make(), look, states[7])[0] == events[8:]
    with pytest.warns(CheckpointWarning, match="look with a second DataLoader"):
        train(make(), look, states[3])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_stands_where_the_loader_does_and_leaves_it_alone(duplicate):
    def begun():
        sampler = data.WeightedRandomSampler(torch.ones(6), 6, generator=torch.Generator().manual_seed(0))
        return DataLoader(range(6), 2, sampler=sampler, seed=0)

    loader, untouched = begun(), begun()
    for each in (loader, untouched):
        each.sampler.weights = torch.arange(6.0).double() ** 3
        next(iter(each))
    twin, expected = duplicate(loader), plain([*untouched, *untouched])
    assert (twin.epoch, twin.position) == (0, 0)
    assert plain([*loader, *loader]) == plain([*twin, *twin]) == expected
    (later := begun()).load_state_dict(twin.state_dict())
    assert plain(list(later)) == plain(list(untouched))


def test_a_shallow_copy_shares_the_samplers_files_and_models(tmp_path):
    with open(tmp_path / "log", "w") as log:
        for held in (log, torch.nn.Linear(1, 1)):
            assert copy.copy(DataLoader(range(6), sampler=Keeping(held, list))).sampler.kept is held


def test_a_subclass_with_epochs_of_its_own_is_told_so():
    class Repeating:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class Lasting(DataLoader):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
            self.batches = super().__iter__()

        def __len__(self):
            return len(self.batch_sampler.sampler)

        def __iter__(self):
            return (next(self.batches) for _ in range(len(self)))

    with pytest.warns(CheckpointWarning, match="Lasting cuts an endless sampler"):
        assert len(list(Lasting(range(6), 2))) == 3
    with pytest.raises(AttributeError, match="another name"):
        Lasting(range(6), 2).epoch = 0


def test_advance_opens_a_closed_loader_as_a_pass_does():
    with DataLoader(range(6), 2) as loader:
        pass
    assert loader.advance(2) == 2 and plain(list(loader)) == [("torch.int64", [4, 5])]

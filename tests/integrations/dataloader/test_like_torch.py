"""The same arguments give what `torch.utils.data.DataLoader` gives."""

import copy
import inspect
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import ckptds
from ckptds.integrations.torch import DataLoader
from tests.integrations.dataloader.subjects import Counting, Noisy, QuietStream, indices, plain, train

ROWS = [{"x": np.full(2, i, np.float32), "pair": (i, str(i))} for i in range(11)]


class Bulk(data.Dataset):
    def __len__(self):
        return 7

    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


def seeded():
    return torch.Generator().manual_seed(3)


ARGUMENTS = {
    "defaults": dict,
    "batches": lambda: {"batch_size": 4},
    "drop_last": lambda: {"batch_size": 4, "drop_last": True},
    "unbatched": lambda: {"batch_size": None},
    "collate": lambda: {"batch_size": 3, "collate_fn": lambda rows: [row["pair"] for row in rows]},
    "list": lambda: {"batch_size": 2, "sampler": [5, 1, 1]},
    "batch list": lambda: {"batch_sampler": [[1], [4, 2, 0]]},
    "keys": lambda: {"dataset": {"a": 1, "b": 2}, "sampler": ["b", "a"]},
    "empty": lambda: {"dataset": []},
    "getitems": lambda: {"dataset": Bulk(), "batch_size": 3},
    "slices": lambda: {
        "dataset": data.TensorDataset(torch.arange(7)),
        "batch_size": None,
        "sampler": data.BatchSampler(range(7), 3, False),
    },
    "own generator": lambda: {"batch_size": 4, "sampler": data.RandomSampler(ROWS, generator=seeded())},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler(range(11), 9, generator=seeded())},
    "counting": lambda: {"batch_size": 4, "sampler": Counting()},
    "several blocks": lambda: {"dataset": range(8192), "batch_size": 1000},
    "iterable": lambda: {"dataset": QuietStream(), "batch_size": 4},
    "iterable drop_last": lambda: {"dataset": QuietStream(), "batch_size": 4, "drop_last": True},
    "iterable unbatched": lambda: {"dataset": QuietStream(), "batch_size": None},
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_it_gives_torchs_batches(name):
    ours, theirs = (kind(**{"dataset": ROWS} | ARGUMENTS[name]()) for kind in (DataLoader, data.DataLoader))
    assert train(ours) == train(theirs)
    assert (ours.batch_size, ours.drop_last) == (theirs.batch_size, theirs.drop_last)
    if "iterable" not in name:
        assert len(ours) == len(iter(ours)) == len(theirs)


def test_each_rank_gets_what_a_distributed_sampler_gives_it():
    for length, world, size, drops, drop_last in itertools.product((1, 11, 12), (1, 3, 5), (1, 2, None), *[(0, 1)] * 2):
        for rank in {0, world - 1} if size or not drop_last else ():
            rows = list(range(length))
            sampler = data.DistributedSampler(rows, world, rank, drop_last=bool(drops))
            ours, theirs = (
                kind(rows, size, sampler=sampler, drop_last=bool(drop_last)) for kind in (DataLoader, data.DataLoader)
            )
            assert train(ours, 2) == train(theirs, 2)


def test_it_has_all_of_torchs_parameters_and_refuses_what_torch_refuses():
    theirs = inspect.signature(data.DataLoader.__init__).parameters.values()
    ours = list(inspect.signature(DataLoader.__init__).parameters.values())[: len(theirs)]
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]
    with pytest.raises(ValueError, match="mutually exclusive"):
        DataLoader(ROWS, shuffle=True, sampler=[0])
    with pytest.raises(TypeError, match="Pass a list"):
        DataLoader(ROWS, sampler=iter([0]))
    with pytest.raises(TypeError, match="TorchLoader"):
        DataLoader(ckptds.Dataset.range(3))
    assert isinstance(DataLoader[int](ROWS), data.DataLoader)


def order(**options):
    return indices(DataLoader(Noisy(30), 30, shuffle=True, **options))


def test_the_seed_follows_the_generator_or_manual_seed_and_each_loader_has_its_own():
    torch.manual_seed(1)
    first, second = order(), order()
    torch.manual_seed(1)
    assert order() == first != second
    assert sorted(first) == list(range(30))
    assert order(generator=seeded()) == order(generator=seeded()) != order(generator=torch.Generator().manual_seed(4))
    assert order(seed=5) == order(seed=5) != order(seed=6)


def test_reading_leaves_the_programs_generators_alone_and_no_two_draws_are_alike():
    loader, generators = DataLoader(Noisy(), 3, shuffle=True), ckptds.GlobalRandom()
    before = generators.state_dict()
    noise = [each for _ in range(2) for _, values in loader for each in values.tolist()]
    assert generators.state_dict() == before
    assert len(set(noise)) == 20


def test_each_pass_is_a_new_epoch_even_after_a_break():
    loader, whole = DataLoader(Noisy(), 3, shuffle=True, seed=1), DataLoader(Noisy(), 3, shuffle=True, seed=1)
    for _ in range(3):
        assert plain(list(itertools.islice(loader, 2))) == plain(list(whole)[:2])
    assert (loader.epoch, loader.position) == (2, 2)


def test_a_pass_inside_a_pass_is_an_error_with_a_way_out():
    loader = DataLoader(ROWS)
    with pytest.raises(RuntimeError, match="make a second DataLoader"):
        for _ in loader:
            list(loader)


def test_after_an_error_the_batch_comes_again_or_is_stepped_over():
    batches = iter(loader := DataLoader([1, 0, 2], collate_fn=lambda rows: 2 // rows[0]))
    assert next(batches) == 2
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(batches)
    loader.advance(1)
    assert list(batches) == [1]


def test_advance_and_reset():
    loader = DataLoader(Noisy(), 3, sampler=data.RandomSampler(range(10), generator=seeded()))
    epochs = [plain(list(loader)) for _ in range(3)]
    for count, rest in [(5, epochs[1][1:]), (8, epochs[2]), (0, epochs[0])]:
        loader.reset()
        assert loader.advance(count) == count
        assert plain(list(loader)) == rest


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_goes_on_from_the_same_place(copied):
    batches = iter(loader := DataLoader(Noisy(), 3, shuffle=True))
    next(batches)
    assert plain(list(copied(loader))) == plain(list(batches))


def test_pin_memory_pins_or_says_that_it_cannot():
    loader = DataLoader(range(4), 2, pin_memory=True)
    if torch.cuda.is_available():
        assert next(iter(loader)).is_pinned()
    else:
        with pytest.warns(UserWarning, match="no effect"):
            assert len(list(loader)) == 2


def test_a_collate_fn_may_be_replaced_between_passes():
    loader = DataLoader(range(4), 2, collate_fn=sum)
    assert list(loader) == [1, 5]
    loader.collate_fn = lambda rows: random.choice([max(rows)])
    assert list(loader) == [1, 3]


def test_accelerate_is_told_that_its_own_loader_does_not_resume(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    with pytest.warns(ckptds.CheckpointWarning, match="register_for_checkpointing"):
        accelerate.data_loader.prepare_data_loader(DataLoader(ROWS), num_processes=1, process_index=0)

    def registered():
        accelerator, loader = accelerate.Accelerator(cpu=True), DataLoader(Noisy(), 3, shuffle=True)
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    (before, loader), (after, resumed) = registered(), registered()
    next(batches := iter(loader))
    before.save_state(tmp_path)
    after.load_state(tmp_path)
    assert plain(list(resumed)) == plain(list(batches))

"""Workers change how batches are made, and never which. Each imports torch, so these tests share what they can."""

import os
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data

from ckptds import MismatchError, WorkerError
from ckptds.integrations.torch import DataLoader
from tests.integrations.dataloader.subjects import Noisy, QuietStream, Stream, mixup, plain, train

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def shuffled(workers, **options):
    return DataLoader(Noisy(), 3, shuffle=True, collate_fn=mixup, num_workers=workers, seed=1, **options)


def mark(worker):
    dataset = data.get_worker_info().dataset
    dataset.marks = [*getattr(dataset, "marks", []), worker]


def whereabouts(samples):
    info = data.get_worker_info()
    return info.id, info.num_workers, info.dataset.marks, torch.get_num_threads(), os.getpid()


@pytest.fixture(scope="module")
def two():
    with shuffled(2, worker_init_fn=mark) as loader:
        yield loader


def test_any_number_of_workers_goes_on_from_the_state_of_any_other(two):
    events = train(shuffled(0), states=(states := []))
    others = []
    assert train(two, states=others) == events
    assert others == states
    for done in (2, 4, 5, 8):
        two.load_state_dict(states[done])
        assert train(two) == events[done:]
    assert two.dataset.loaded == []


def test_workers_take_turns_are_set_up_once_and_last(two, monkeypatch):
    monkeypatch.setattr(two, "collate_fn", whereabouts)
    first, second = list(two), list(two)
    assert [found[:4] for found in first] == [(0, 2, [0], 1), (1, 2, [1], 1)] * 2
    assert second == first
    assert len({found[4] for found in first} - {os.getpid()}) == 2


def test_workers_see_what_is_changed_in_the_dataset_between_passes(two, monkeypatch):
    next(iter(two))
    monkeypatch.setattr(two.dataset, "scale", 0)
    assert all(not noise.any() for _, noise in two)


def test_an_error_keeps_its_type_and_what_cannot_be_pickled_is_explained(two, monkeypatch):
    monkeypatch.setattr(two, "collate_fn", lambda samples: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(two)
    monkeypatch.setattr(two.dataset, "lock", threading.Lock(), raising=False)
    with pytest.raises(WorkerError, match=r"lock.*worker_init_fn"):
        list(two)


def test_a_batch_that_never_comes_times_out(two, monkeypatch):
    monkeypatch.setattr(two, "collate_fn", lambda samples: time.sleep(3600))
    monkeypatch.setattr(two, "timeout", 0.2)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        list(two)
    two.close()


def test_an_iterable_dataset_gives_torchs_batches_and_resumes_on_as_many_workers(monkeypatch):
    with DataLoader(Stream(), 2, num_workers=2) as loader:
        events = train(loader, 2, states := [])
        for done, state in enumerate(states):
            loader.load_state_dict(state)
            assert train(loader, 2) == events[done:]
    theirs = train(data.DataLoader(QuietStream(), 2, num_workers=2, multiprocessing_context="fork"), 2)
    assert [batch[0] for _, batch in events] == [batch[0] for _, batch in theirs]
    with pytest.raises(MismatchError, match="num_workers=0, but the checkpoint has num_workers=2"):
        DataLoader(Stream(), 2).load_state_dict(states[3])


class Augmented(data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(image=np.arange(192, dtype=np.uint8).reshape(8, 8, 3))["image"]


def test_albumentations_draws_the_same_on_a_worker_and_after_a_restore(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # Importing it would ask the network for a newer version.
    A = pytest.importorskip("albumentations")

    def loader(seed, workers=0):
        steps = [A.RandomCrop(4, 4), A.OneOf([A.GaussNoise(), A.HorizontalFlip()], p=1)]
        return DataLoader(Augmented(A.Compose(steps, seed=seed)), 2, num_workers=workers, seed=0)

    for seed, workers in [(None, 0), (137, 1)]:
        events = train(loader(seed), 2, states := [])
        assert len({str(batch) for _, batch in events}) == 9
        with loader(seed, workers) as resumed:
            resumed.load_state_dict(states[2])
            assert plain(train(resumed, 2)) == events[2:]

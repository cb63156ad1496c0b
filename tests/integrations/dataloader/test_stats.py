"""The drop-in tells the dataset's time from `collate_fn`'s, and names the batch that it is stuck on."""

import time

import pytest
from torch.utils import data

from ckptds.integrations.torch import DataLoader

NAP = 0.005


class Slow(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(NAP)
        return index


class SlowStream(data.IterableDataset):
    def __iter__(self):
        return map(Slow().__getitem__, range(12))


def slow_collate(samples):
    time.sleep(NAP)
    return samples


@pytest.mark.parametrize(("dataset", "workers"), [(Slow(), 0), (SlowStream(), 0), (Slow(), 1)])
def test_the_dataset_and_collate_fn_are_timed_apart(dataset, workers):
    with DataLoader(dataset, 4, collate_fn=slow_collate, num_workers=workers, profile=True) as loader:
        assert list(loader) == list(loader) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    items, collate, own = stats = loader.stats()
    assert [(each.name, each.elements) for each in stats] == [("dataset", 24), ("collate_fn", 6), ("DataLoader", 6)]
    assert items.seconds >= 24 * NAP and collate.seconds >= 6 * NAP
    if workers:
        assert own.waited > 0 and own.seconds + own.waited == pytest.approx(stats.waited)
    else:
        assert own.waited == 0 and sum(each.seconds for each in stats) == pytest.approx(stats.waited)


def test_profiling_changes_no_batch_and_no_state():
    plain, timed = (DataLoader(range(9), 2, shuffle=True, seed=1, collate_fn=list, profile=on) for on in (False, True))
    assert list(plain) == list(timed) and plain.state_dict() == timed.state_dict()
    assert len(plain.stats()) == 0


def test_a_long_wait_names_the_items(gate):
    class Stuck(Slow):
        def __getitem__(self, index):
            if index == 7:
                wait()
            return index

    wait = gate.wait
    assert len(list(DataLoader(Stuck(), 3))) == 4
    assert f"position 2, for DataLoader on the batch of the items [6, 7, 8] ({__file__}, line " in gate.message

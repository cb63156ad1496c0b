import tracemalloc
from collections import namedtuple

import numpy as np
import pytest

from ckptds import Dataset, MismatchError
from tests.helpers import read, restored, state_at

Pair = namedtuple("Pair", "x y")


def test_ranges_hold_any_integers_and_take_a_dtype():
    assert read(Dataset.range(2**63 - 2, 2**63 + 2).batch(2)) == [[2**63 - 2, 2**63 - 1], [2**63, 2**63 + 1]]
    assert read(Dataset.counter(10**30, -1).batch(2), 1) == [[10**30, 10**30 - 1]]
    assert next(iter(Dataset.range(4, output_type=np.float32).batch(2))).dtype == np.float32


def test_slices_keep_their_structure():
    [first, _] = Dataset.from_tensor_slices({"p": Pair(np.eye(2), ["a", "b"]), "none": [None, None]})
    assert type(first["p"]) is Pair
    assert (first["p"].x.tolist(), first["p"].y, first["none"]) == ([1, 0], "a", None)


def refilling():
    buffer = np.zeros(2)
    for _ in range(3):
        yield buffer


@pytest.mark.parametrize("after", [lambda ds: ds, lambda ds: ds.shuffle(3), lambda ds: ds.batch(2).repeat(2)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Dataset.from_tensor_slices(np.zeros((3, 2))),
        lambda: Dataset.from_tensors(np.zeros(2)).repeat(3),
        lambda: Dataset.from_sequence([np.zeros(2)] * 3),
        lambda: Dataset.from_generator(refilling),
        lambda: Dataset.range(3).map(lambda _: np.zeros(2)).cache().repeat(2),
        lambda: Dataset.range(2).map(lambda _: np.broadcast_to(np.zeros(2), (3, 2))).unbatch(),
        lambda: Dataset.range(4).map(lambda _: np.zeros(2)).window(3, 1).flat_map(lambda window: window),
        lambda: Dataset.range(4).scan(np.zeros(2), lambda state, _: (state, state)),
    ],
)
def test_changing_an_element_in_place_changes_nothing_else(make, after):
    ds = after(make())
    for _ in range(2):
        for element in ds.iterator():
            assert not element.any()
            element += 1


def test_a_memory_map_is_never_read_whole(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.uint8, (2**20, 1024))
    tracemalloc.start()
    try:
        ds = Dataset.from_tensor_slices(rows[:, ::2]).shuffle().batch(4)
        batch = next(restored(ds, state_at(ds, 2)))
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()
    assert type(batch) is np.ndarray


def test_an_index_error_from_a_sequence_is_not_the_end():
    class Short:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return [0, 1][index]

    with pytest.raises(IndexError):
        list(Dataset.from_sequence(Short()))


def test_a_sequence_that_fetches_in_bulk_is_asked_in_bulk_and_fails_at_the_right_element():
    class Bulk(list):
        requests = 0

        def __getitems__(self, indices):
            Bulk.requests += 1
            return [12 // self[index] for index in indices]

    assert read(Dataset.from_sequence(Bulk([1, 2, 3, 4])).batch(2)) == [[12, 6], [4, 3]]
    assert Bulk.requests == 2
    it = iter(Dataset.from_sequence(Bulk([1, 2, 3, 0, 4])))
    assert read(it, 3) == [12, 6, 4]
    with pytest.raises(ZeroDivisionError):
        next(it)


def test_a_generator_that_has_become_too_short_is_refused():
    lengths = iter([9, 3])
    ds = Dataset.from_generator(lambda: range(next(lengths)))
    with pytest.raises(MismatchError, match="ended after 3"):
        restored(ds, state_at(ds, 5))

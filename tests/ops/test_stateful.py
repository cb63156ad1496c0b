import collections
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import ckptds
from ckptds import Dataset
from ckptds.testing import run_core_tests, verify_error_on_save
from ckptds.testing.records import record


class Ticker:
    """As careless as can be: it hands out its own state, keeps the one it is given, and refills one buffer."""

    def __init__(self, length=5):
        self.length = length
        self.live = {"seen": [], "marker": (-1, -1)}
        self.buffer = np.zeros(2, int)
        self.closed = False

    def __next__(self):
        if len(self.live["seen"]) >= self.length:
            raise StopIteration
        assert self.live["marker"] == (-1, -1)
        self.live["seen"].append(len(self.live["seen"]))
        self.buffer[:] = len(self.live["seen"])
        return {"seen": self.live["seen"], "buffer": self.buffer}

    def get_state(self):
        return self.live

    def set_state(self, state):
        self.live = state

    def close(self):
        self.closed = True


def assert_resumes_everywhere(factory, expected):
    """At every position of two passes, then exhausted, and with a stage that replays its input."""
    expected = [record(x) for x in expected] * 2
    ds = Dataset.from_stateful(factory).repeat(2)
    with ds.iterator() as it:
        blobs, found = [it.save_state()], []
        for element in it:
            found.append(record(element))
            blobs.append(it.save_state())
        blobs.append(it.save_state())
    assert found == expected
    for position, blob in enumerate(blobs):
        with ds.iterator() as it:
            it.restore_state(blob)
            assert [record(x) for x in it] == expected[position:], position


@pytest.mark.parametrize("names", [("save_state", "restore_state"), ("state_dict", "load_state_dict")])
def test_takes_each_pair_of_state_methods(names):
    members = {"get_state": None, "set_state": None, names[0]: Ticker.get_state, names[1]: Ticker.set_state}
    expected = [{"seen": list(range(n)), "buffer": np.array([n, n])} for n in range(1, 6)]
    assert_resumes_everywhere(type("Renamed", (Ticker,), members), expected)


def test_passes_the_core_checks_ahead_of_stages_that_replay():
    run_core_tests(lambda: Dataset.from_stateful(lambda: Ticker()).repeat(2).shuffle(3).prefetch(2))


def test_elements_share_nothing_with_the_state_or_each_other():
    ds = Dataset.from_stateful(lambda: Ticker(3))
    assert [(x["seen"], x["buffer"][0]) for x in list(ds)] == [([0], 1), ([0, 1], 2), ([0, 1, 2], 3)]
    it = ds.iterator()
    next(it)["seen"].extend([7, 7, 7])
    assert next(it)["seen"] == [0, 1]


def test_a_loader_that_starts_its_next_epoch_at_the_edge_ends_there():
    ds = Dataset.range(4).shuffle(seed=3)
    assert_resumes_everywhere(lambda: ckptds.Loader(ds), list(ds.iterator()))


def test_a_restore_reads_one_element_however_far_the_run_has_come():
    calls = collections.Counter()

    class Counting(Ticker):
        def __next__(self):
            calls["next"] += 1
            return super().__next__()

    it = Dataset.from_stateful(lambda: Counting(100)).iterator()
    it.advance(90)
    calls.clear()
    it.restore_state(it.save_state())
    assert calls["next"] == 1


def test_an_error_loses_nothing_though_the_foreign_iterator_has_moved():
    failed = threading.Event()

    class Flaky(Ticker):
        def __next__(self):
            element = super().__next__()
            if len(element["seen"]) == 3 and not failed.is_set():
                failed.set()
                raise OSError("once")
            return len(element["seen"])

    it = Dataset.from_stateful(lambda: Flaky()).iterator()
    assert [next(it), next(it)] == [1, 2]
    with pytest.raises(OSError, match="once"):
        next(it)
    assert list(it) == [3, 4, 5]


def test_refuses_data_that_has_become_shorter_and_another_identity():
    class Sized(Ticker):
        def __init__(self):
            super().__init__(lengths.pop())

    lengths = collections.deque([2, 5])
    ds = Dataset.from_stateful(lambda: Sized(), identity="v1")
    it = ds.iterator()
    it.advance(4)
    with pytest.raises(ckptds.MismatchError, match="ended before element 3"):
        it.restore_state(it.save_state())
    with pytest.raises(ckptds.MismatchError, match="identity='v2'"):
        Dataset.from_stateful(Ticker, identity="v2").iterator().restore_state(it.save_state())


def test_refuses_a_factory_that_returns_a_used_object_or_one_without_state():
    ticker = Ticker()
    with pytest.raises(ValueError, match="must make a new Ticker"):
        list(Dataset.from_stateful(lambda: ticker).repeat(2))
    assert ticker.closed
    with pytest.raises(TypeError, match=r"state_dict/load_state_dict.*from_generator"):
        list(Dataset.from_stateful(lambda: [1, 2]))


def test_a_state_that_the_codec_refuses_fails_the_save_and_not_the_run():
    class Locked(Ticker):
        def get_state(self):
            return self.live | {"lock": threading.Lock()}

    verify_error_on_save(lambda: Dataset.from_stateful(lambda: Locked()), None, ckptds.NotSerializableError)


def test_does_not_import_torch_for_a_state_without_tensors():
    code = (
        "import sys; from ckptds import Dataset; it = iter(Dataset.from_stateful(lambda: iter(Dataset.range(3))));"
        "next(it); it.restore_state(it.save_state()); print(list(it), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[1, 2] False\n"


def test_torch_tensors_in_a_state_come_back_with_their_type_and_bits():
    torch = pytest.importorskip("torch")
    tensors = [
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.arange(6).reshape(2, 3).T,
        torch.zeros((0, 2), dtype=torch.complex64),
        {"rng": (torch.Generator().manual_seed(1).get_state(), torch.tensor([True, False]))},
    ]
    restored = []

    class Holding(Ticker):
        def get_state(self):
            return self.live | {"tensors": tensors}

        def set_state(self, state):
            restored.append(state.pop("tensors"))
            self.live = state

    it = Dataset.from_stateful(lambda: Holding()).iterator()
    next(it)
    it.restore_state(it.save_state())
    assert record(restored) == record([tensors])


@pytest.mark.filterwarnings("ignore:.*set_vital.*", "ignore:.*fork.*")
@pytest.mark.parametrize(("workers", "length"), [(0, 7), (2, 5)])
def test_resumes_a_shuffling_stateful_dataloader(workers, length):
    torch = pytest.importorskip("torch")
    module = pytest.importorskip("torchdata.stateful_dataloader")

    def factory():
        generator = torch.Generator().manual_seed(5)
        return module.StatefulDataLoader(range(length), 2, shuffle=True, num_workers=workers, generator=generator)

    before = set(psutil.Process().children())
    assert_resumes_everywhere(factory, list(factory()))
    deadline = time.monotonic() + 10
    while set(psutil.Process().children()) - before and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not set(psutil.Process().children()) - before


def test_resumes_a_torchdata_nodes_loader():
    nodes = pytest.importorskip("torchdata.nodes")

    def factory():
        return nodes.Loader(nodes.Prefetcher(nodes.Batcher(nodes.IterableWrapper(range(5)), 2, drop_last=False), 2))

    assert_resumes_everywhere(factory, [[0, 1], [2, 3], [4]])


def test_resumes_grain_with_the_tuple_in_its_packers_state():
    grain = pytest.importorskip("grain")

    def factory():
        documents = grain.MapDataset.source([{"x": np.arange(n) + 10 * n} for n in (3, 1, 6, 4, 2)]).shuffle(seed=1)
        return grain.experimental.ConcatThenSplitIterDataset(documents.to_iter_dataset(), length_struct={"x": 4})

    assert_resumes_everywhere(factory, list(factory()))


@pytest.mark.filterwarnings("ignore:.*has set_epoch")
def test_resumes_a_hugging_face_iterable():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"x": range(7)})

    def factory():
        return table.to_iterable_dataset(num_shards=3).map(lambda row: {"x": 2 * row["x"]})

    assert_resumes_everywhere(factory, [{"x": 2 * x} for x in range(7)])

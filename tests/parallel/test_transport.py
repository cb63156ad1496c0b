"""What comes back from a worker is what the function returned."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from ckptds import Dataset
from ckptds.parallel import channel
from tests.parallel.helpers import RUNNERS, Tokenizer, output, workers


def read_only(array):
    array.flags.writeable = False
    return array


def arrays():
    for side in (2, 40):
        cube = np.arange(side**2 * 4).reshape(side, 4, side)
        for dtype in ["u1", ">f4", ">M8[s]", "U5", object, ml_dtypes.bfloat16, [("a", ">i2"), ("b", "f8")]]:
            for view in (lambda a: a, np.asfortranarray, lambda a: a[::-2].transpose(1, 2, 0), lambda a: a[:0]):
                yield view(cube.astype(dtype))
                yield read_only(view(cube.astype(dtype)))
    yield np.array(3, "M8[D]")
    yield np.ma.masked_less(np.arange(4), 2)
    yield np.broadcast_to(np.arange(3), (5, 3))


def facts(array):
    return (
        type(array),
        array.dtype,
        array.shape,
        array.flags.writeable,
        array.flags.aligned,
        array.tolist() if array.dtype == object else array.tobytes(),
    )


def there_and_back(executor):
    sent = list(arrays())
    ds = Dataset.range(len(sent)).map(lambda i: sent[i]).map(lambda array: array, 1, executor=executor)
    for back, array in zip(list(ds), sent, strict=True):
        assert facts(back) == facts(array)


@pytest.mark.parametrize("block", ["whole", "tiny", "none"])
def test_arrays_keep_value_type_and_writability_with_any_amount_of_shared_memory(block, monkeypatch):
    if block == "tiny":
        monkeypatch.setattr(channel, "BLOCK_BYTES", 100_000)
    if block == "none":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    there_and_back("process")


def test_a_users_process_pool_takes_lambdas_and_stays_open():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        there_and_back(pool)
        with pytest.raises(RuntimeError, match="cannot send its input"):
            list(Dataset.from_generator(lambda: [(x for x in ())]).map(id, executor=pool))
        assert pool.submit(int, "7").result() == 7


def test_an_array_larger_than_the_shared_block_arrives():
    size = channel.BLOCK_BYTES // 8 + 1
    [array] = Dataset.range(1).map(lambda _: np.arange(size), 1, executor="process")
    assert np.array_equal(array, np.arange(size))


def test_workers_and_their_function_live_across_epochs_and_restores(tally):
    with iter(Dataset.range(100).map(Tokenizer(tally), 2, executor="process").repeat(3)) as it:
        blob = it.save_state()
        used = set(it)
        it.restore_state(blob)
        used |= set(it)
        assert used <= {worker.pid for worker in workers()}
        assert len(used) <= tally() <= len(workers()) <= 2


def test_a_function_in_many_inner_datasets_is_sent_once_per_worker(tally):
    tokenizer = Tokenizer(tally)
    ds = Dataset.range(40).interleave(
        lambda i: Dataset.range(2).filter(lambda x: x <= i).map(tokenizer), 2, 1, 2, executor="process"
    )
    assert len(set(ds)) == tally() == 2


@pytest.mark.parametrize("ahead", [name for name in RUNNERS if "processes" in name])
def test_a_script_needs_no_main_guard_and_gets_its_own_classes_back_unharmed(ahead, tmp_path):
    source = f"""
        from dataclasses import dataclass
        from tests.parallel.helpers import RUNNERS
        print("started")
        scale = 1

        @dataclass
        class Row:
            x: int
            def scaled(self):
                return self.x * scale

        rows = list(RUNNERS[{ahead!r}](Dataset.range(3), lambda x: Row(int(x))))
        scale = 10
        print(rows == [Row(0), Row(1), Row(2)], [row.scaled() for row in rows])
    """
    assert output(tmp_path, source) == "started\nTrue [0, 10, 20]\n"


HOLDERS = {
    "unique": lambda ds: ds.unique(),
    "groups": lambda ds: ds.group_by_window(lambda x: int(x) * (x % 2), lambda _, window: window, 2),
    "buckets": lambda ds: ds.bucket_by_sequence_length(lambda x: x % 2, [1], [2, 4000]).map(
        lambda batch: batch.tolist()
    ),
    "shuffled groups": lambda ds: ds.group_by_window(lambda x: x % 3, lambda _, window: window, 4).shuffle(150),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_what_an_inner_dataset_holds_is_sent_once_and_not_with_each_element(name, monkeypatch):
    sizes, receive = [], channel.Channel.receive

    def counted(self):
        packet = receive(self)
        sizes.append(packet.size)
        return packet

    def run(*workers, **executor):
        inner = HOLDERS[name](Dataset.from_sequence(range(4000)))
        with iter(Dataset.range(1).interleave(lambda _: inner, 1, 1, *workers, **executor)) as it:
            return [(x, it.save_state() if it.position % 97 == 0 else None) for x in it]

    monkeypatch.setattr(channel.Channel, "receive", counted)
    assert run(1, executor="process") == run()
    assert sum(sizes) < 4000 * 400

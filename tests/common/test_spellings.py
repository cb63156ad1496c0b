import inspect
import pickle
import re

import pytest

import ckptds
from ckptds import Dataset
from ckptds.common.spellings import SPELLINGS

R = Dataset.range(5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: R.batch(2, drop_last=True), "Dataset.batch has no argument named 'drop_last'. Use drop_remainder= "),
        (lambda: R.batch(2, collate_fn=list), "Use collate= instead"),
        (lambda: R.padded_batch(2, collate_fn=list), "ds.batch(n, collate=f)"),
        (lambda: R.padded_batch(2, padding_value=1), "Use padding_values= instead"),
        (lambda: R.map(abs, num_workers=2), 'num_parallel_calls=n, executor="process"'),
        (lambda: R.map(abs, worker_init_fn=print), "Use init= instead"),
        (lambda: R.map(abs, batched=True), "ds.map(f, batch_size=n)"),
        (lambda: R.shuffle(generator=1), "Use seed= instead"),
        (lambda: R.prefetch(prefetch_factor=2), "ds.prefetch(buffer_size)"),
        (lambda: R.batch(2).distribute(num_replicas=2, rank=0), "Use world_size= instead"),
        (lambda: Dataset.from_sequence([1], shuffle=True), "ds.shuffle()"),
        (lambda: Dataset.sample_from_datasets([R], probabilities=[1]), "Use weights= instead"),
        (lambda: Dataset.load("nowhere", pin_memory=True), "TorchLoader(ds, pin_memory=True)"),
        (lambda: ckptds.Loader(R, batch_size=2), "Loader has no argument named 'batch_size'. Make batches with ds.b"),
    ],
)
def test_another_librarys_argument_gets_an_error_that_names_ours(call, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        call()


def test_every_argument_of_torchs_loader_has_advice():
    torch = pytest.importorskip("torch")
    assert set(inspect.signature(torch.utils.data.DataLoader).parameters) - set(SPELLINGS) == {"dataset"}


def test_the_advice_names_only_methods_and_arguments_that_exist():
    methods = dict(inspect.getmembers(Dataset, inspect.isfunction))
    taken = {name: set(inspect.signature(method).parameters) for name, method in methods.items()}
    for ours, advice in SPELLINGS.values():
        assert ours is None or any(ours in names for names in taken.values())
        for method, arguments in re.findall(r"\b(?:ds|Dataset)\.(\w+)(?:\(([^)]*)\))?", advice):
            assert set(re.findall(r"(\w+)=", arguments)) <= taken[method]


def test_a_method_that_has_such_a_name_takes_it():
    assert list(R.map(list, batch_size=2)) == list(Dataset.from_generator(generator=lambda: range(5))) == [*range(5)]


def test_a_checked_method_is_still_a_plain_function_to_pickle_and_to_fingerprints():
    assert pickle.loads(pickle.dumps(Dataset.range)) is Dataset.range
    twins = [lambda n: Dataset.range(n) for _ in range(2)]
    blob = ckptds.wrap_dataset(Dataset.range(3).flat_map(twins[0]))
    assert list(ckptds.unwrap_dataset(blob, functions=twins)) == [0, 0, 1]


def test_a_methods_warning_points_at_its_caller():
    with pytest.warns(UserWarning, match="before split") as caught:
        R.shuffle().split([0.5, 0.5])
    assert caught[0].filename == __file__

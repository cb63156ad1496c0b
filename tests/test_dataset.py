import re

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from tests.helpers import Counting, plain, read, run_python

R = Dataset.range(5)
STREAM = R.filter(bool)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Dataset.range(0, 5, 0), ValueError, "step"),
        (lambda: Dataset.range(2.5), TypeError, "stop"),
        (lambda: Dataset.range(), ValueError, "stop"),
        (lambda: Dataset.range(3, output_type=str), TypeError, "dtype"),
        (lambda: Dataset([1, 2]), TypeError, "source"),
        (lambda: Dataset.from_tensor_slices(3), ValueError, "scalar"),
        (lambda: Dataset.from_tensor_slices({"a": [1], "b": [1, 2]}), ValueError, "element['b'] has 2"),
        (lambda: Dataset.from_tensor_slices([[1], [1, 2]]), ValueError, "from_sequence"),
        (lambda: Dataset.from_tensor_slices(np.ma.array([1])), TypeError, "mask"),
        (lambda: Dataset.from_sequence(iter([1])), TypeError, "from_generator"),
        (lambda: Dataset.from_sequence([1], identity=object()), TypeError, "plain"),
        (lambda: Dataset.from_generator(x for x in [1]), TypeError, "callable"),
        (lambda: R.shard(0, 0), ValueError, "num_shards"),
        (lambda: R.shard(2, 2), ValueError, "index"),
        (lambda: R.shard(2, -1), ValueError, "index"),
        (lambda: R.batch(0), ValueError, "batch_size"),
        (lambda: R.batch(True), TypeError, "batch_size"),
        (lambda: R.batch(2, "yes"), TypeError, "drop_remainder"),
        (lambda: R.padded_batch(2, [-3]), ValueError, "padded_shapes"),
        (lambda: R.map(3), TypeError, "map_func"),
        (lambda: R.map(abs, 0), ValueError, "num_parallel_calls"),
        (lambda: R.map(abs, executor="gpu"), ValueError, "executor"),
        (lambda: R.random_map(max, seed=0.5), TypeError, "seed"),
        (lambda: R.repeat(-2), ValueError, "count"),
        (lambda: R.shuffle(0), ValueError, "buffer_size"),
        (lambda: STREAM.shuffle(), ValueError, "filter makes this dataset a stream. Give a buffer size"),
        (lambda: R.repeat().shuffle(), ValueError, "buffer size"),
        (lambda: R.window(0), ValueError, "size"),
        (lambda: R.pack(4, mode="best"), ValueError, "mode"),
        (lambda: R.concatenate([1]), TypeError, "Dataset"),
        (lambda: Dataset.zip(R, [1]), TypeError, "Dataset"),
        (lambda: Dataset.zip(()), ValueError, "at least one"),
        (lambda: Dataset.sample_from_datasets([R, R], [1]), ValueError, "one weight"),
        (lambda: Dataset.sample_from_datasets({"a": R}, {"b": 1}), ValueError, "one weight"),
        (lambda: Dataset.sample_from_datasets([R, R], [0, 0]), ValueError, "not all 0"),
        (lambda: Dataset.sample_from_datasets([R, R], [1, float("nan")]), ValueError, "finite"),
        (lambda: Dataset.choose_from_datasets([], R), ValueError, "at least one"),
        (lambda: R.group_by_window(abs, max), ValueError, "exactly one"),
        (lambda: R.bucket_by_sequence_length(len, [3, 2], [1, 1, 1]), ValueError, "increase"),
        (lambda: R.bucket_by_sequence_length(len, [3], [1]), ValueError, "2 items"),
        (lambda: R.map(abs).batch(2).ignore_errors(), ValueError, "cannot follow batch"),
        (lambda: R.zip(R), AttributeError, "Dataset.zip"),
        (lambda: R.pack(4, pad_value=[1, 2]), TypeError, "scalar"),
        (lambda: Dataset.range(250, 260, output_type="uint8"), ValueError, "250 to 259"),
        (lambda: Dataset.from_sequence({"a": [1]}), TypeError, "from_tensor_slices"),
        (lambda: R.apply(len), TypeError, "Dataset"),
        (lambda: R.iterator(epoch=-1), ValueError, "epoch"),
        (lambda: iter(R).advance(-1), ValueError, "at least 0"),
        (lambda: R.repeat().reduce(0, max), ValueError, "never finish"),
        (lambda: len(STREAM.batch(2)), TypeError, "after filter"),
        (lambda: len(R.repeat()), TypeError, "infinite"),
        (lambda: STREAM[0], TypeError, "filter"),
        (lambda: R[5], IndexError, "length 5"),
        (lambda: R[-6], IndexError, "length 5"),
        (lambda: R.repeat()[-1], IndexError, "INFINITE"),
        (lambda: R.take(0).element_spec, ValueError, "empty"),
    ],
)
def test_a_bad_call_is_refused_at_once_and_says_why(call, error, words):
    with pytest.raises(error, match=re.escape(words)):
        call()


def test_a_pipeline_past_the_depth_limit_is_refused_and_one_at_it_resumes():
    ds = Dataset.range(9)
    for _ in range(63):
        ds = ds.batch(2).unbatch()
    it = ds.map(int).iterator()
    assert read(it, 3) == [0, 1, 2]
    it.restore_state(it.save_state())
    assert read(it, 2) == [3, 4]
    with pytest.raises(ValueError, match="128 stages"):
        ds.map(int).map(int)


def test_the_special_cardinalities_equal_tf_datas_and_print_by_name():
    assert (ckptds.INFINITE, ckptds.UNKNOWN) == (-1, -2)
    assert f"{R.repeat().batch(2).cardinality()} {STREAM.cardinality()!r}" == "INFINITE UNKNOWN"


def test_cardinality_runs_nothing_and_element_spec_one_element():
    function = Counting(lambda x: {"x": np.zeros((2, 3), np.float16), "rest": (x, "text", None)})
    ds = R.map(function)
    assert (len(ds), bool(STREAM), function.calls) == (5, True, 0)
    spec = ds.element_spec
    found = [(leaf.shape, leaf.dtype) for leaf in (spec["x"], *spec["rest"])]
    assert found == [((2, 3), np.float16), ((), np.int64), ((), object), ((), object)]
    assert function.calls == 1


@pytest.mark.parametrize(
    "ds",
    [
        Dataset.range(20, 0, -3),
        Dataset.range(11).shuffle(seed=1).repeat(3).skip(2).shard(3, 1).take(9),
        Dataset.range(4).shuffle().repeat(3).shuffle(seed=2).random_map(lambda x, rng: x + rng.random(), seed=1),
        Dataset.range(3).concatenate(Dataset.range(0)).concatenate(Dataset.range(7, 12)).shuffle().enumerate(),
        Dataset.zip({"a": Dataset.range(9).map(str, 2), "b": Dataset.counter()}).batch(2).shuffle().prefetch(1),
        Dataset.range(7).map(lambda x: [x] * x).cache().shuffle().padded_batch(3),
    ],
)
def test_indexing_agrees_with_iteration(ds):
    whole = read(ds)
    assert [plain(ds[i]) for i in range(len(ds))] == whole
    assert plain(ds[-1]) == whole[-1]


def test_repr_shows_the_pipeline():
    ds = Dataset.zip((Dataset.from_tensor_slices(np.zeros((4, 2))), Dataset.range(1, 9))).map(max).take(3)
    assert repr(ds) == "Dataset.zip((from_tensor_slices(float64[4, 2]), range(1, 9))).map(max).take(count=3)"


def test_importing_loads_no_optional_package():
    loaded = set(run_python("import sys, ckptds; print(*sys.modules)").split())
    heavy = {"hypothesis", "torch", "pyarrow", "fsspec", "zstandard", "google", "ml_dtypes", "cloudpickle", "tqdm"}
    assert not loaded & heavy


def test_importing_loads_no_operator_and_a_blob_finds_every_one():
    code = """
        import importlib, pkgutil, sys, ckptds
        from ckptds.kernel.description import all_operators
        print([name for name in sys.modules if name.startswith(("ckptds.ops.", "ckptds.plans.", "ckptds.parallel"))])
        known = set(all_operators())
        for package in (ckptds.ops, ckptds.plans, ckptds.files):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)
        print(set(all_operators()) - known)
    """
    assert run_python(code) == "[]\nset()\n"


def test_a_state_that_names_a_reader_restores_before_any_reader_has_been_used(tmp_path):
    (tmp_path / "lines").write_text("a\nb\n")
    code = """
        import pathlib, ckptds
        it = iter(ckptds.Dataset.from_sequence(["lines"]).flat_map(lambda path: ckptds.read_lines(path)))
        if (state := pathlib.Path("state")).exists():
            it.restore_state(state.read_bytes())
        print(next(it), all(hasattr(ckptds, name) for name in ckptds.__all__))
        state.write_bytes(it.save_state())
    """
    assert [run_python(code, cwd=tmp_path) for _ in range(2)] == ["a True\n", "b True\n"]

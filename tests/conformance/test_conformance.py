import json
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest

from ckptds import Dataset
from ckptds.testing import run_core_tests
from tests.sampling import sampled


def cases(name):
    lines = (Path(__file__).parent / f"{name}.jsonl").read_text().splitlines()
    return [pytest.param(json.loads(line), name == "required", id=f"{name}-{n}") for n, line in enumerate(lines, 1)]


CASES = cases("required") + cases("tfdata")


def as_recorded(value):
    if isinstance(value, Dataset):
        return {"dataset": [as_recorded(element) for element in value]}
    if isinstance(value, tuple):
        return {"tuple": [as_recorded(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": {key: as_recorded(item) for key, item in value.items()}}
    return np.asarray(value).tolist()


def builder(case, folder):
    numbers = count()
    return lambda: eval(case["pipeline"], {"Dataset": Dataset, "np": np, "scratch": str(folder / str(next(numbers)))})


@pytest.mark.parametrize(("case", "strict"), CASES)
def test_yields_what_tf_data_yielded(case, strict, tmp_path):
    ds = builder(case, tmp_path)()
    with iter(ds) as it:
        assert [as_recorded(element) for element in islice(it, 40)] == case["elements"]
        assert (it.advance(1) == 0) == case["complete"]
    if case["cardinality"] == -2 and not strict and ds.cardinality() != -2:
        assert ds.cardinality() == (iter(ds).advance(10_000) if ds.cardinality() >= 0 else -1)
    elif case["cardinality"] is not None:
        assert ds.cardinality() == case["cardinality"]


@pytest.mark.parametrize("case", sampled([pytest.param(each.values[0], id=each.id) for each in CASES], 16))
def test_passes_the_core_checks(case, tmp_path):
    run_core_tests(builder(case, tmp_path), num_outputs=None if case["complete"] else 40)

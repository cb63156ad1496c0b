import collections
import copy
import dataclasses
import decimal
import itertools
import pickle
import types

import numpy as np
import pytest
from hypothesis import given, settings

from ckptds import Dataset, codec
from ckptds.testing import strategies
from ckptds.testing.records import contrast, record

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Example:
    image: object


class Plain:
    def __init__(self, value):
        self.value = value


def distinct():
    return [
        *(None, 0, 1, True, 1.0, 0.0, -0.0, float("nan"), "1", b"1", bytearray(b"1"), np.int64(1), np.int32(1)),
        *(np.array(1), np.array([1]), np.array([[1]]), np.array([1.0]), np.array([1], ">i8"), np.array([1], object)),
        *(np.array([1.0], object), np.array([np.nan]), np.ones(1, np.longdouble), np.zeros(1, "i1,f8")),
        *(np.ma.array([1], mask=[True]), np.ma.array([1], mask=[False]), np.array(["a"]), np.array(["b"])),
        *((1, 2), [1, 2], (2, 1), Point(1, 2), collections.namedtuple("Point", "x z")(1, 2), {1, 2}, {1: 2}),
        *(collections.OrderedDict({1: 2}), Dataset.range(1, 3), Dataset.range(1, 4), decimal.Decimal("NaN")),
        *(Example(np.ones(2)), Example(np.zeros(2)), Plain(1), Plain(2), types.SimpleNamespace(a=np.ones(2)), len, abs),
    ]


def test_values_are_equal_only_to_their_own_copies():
    for (i, one), (j, other) in itertools.product(enumerate(map(record, distinct())), repeat=2):
        assert (one == pickle.loads(pickle.dumps(other))) == (i == j), (one, other)
        assert i == j or contrast(one, other)
    assert list(map(record, distinct())) == list(map(record, distinct()))


def test_what_does_not_count():
    assert record(Point(1, 2)) == record(collections.namedtuple("Point", "x y")(1, 2))
    assert record({"a": 1, "b": 2}) == record({"b": 2, "a": 1})
    assert record(np.eye(2, 3).T) == record(np.eye(3, 2))
    assert record(np.array([np.nan])) == record(-np.array([np.nan]))
    assert record(Dataset.range(3)) == record(Dataset.from_sequence([0, 1, 2]))


def test_a_record_is_a_copy():
    value = {"a": np.zeros(2), "b": [Plain([1])]}
    before, kept = record(value), copy.deepcopy(value)
    value["a"][0], value["b"][0].value[0] = 1, 2
    assert before == record(kept) != record(value)


def test_a_contrast_leads_to_the_first_leaf_that_differs():
    one, other = np.zeros((2, 50)), np.zeros((2, 50))
    other[1, 40] = 3
    assert "(element['x'][1][1, 40]: 3.0, not 0.0)" in contrast(record({"x": (1, one)}), record({"x": (1, other)}))


def test_torch_tensors_count_by_dtype_shape_and_value():
    torch = pytest.importorskip("torch")

    def tensors():
        ones = torch.ones(2)
        return [
            ones,
            ones.bfloat16(),
            ones.half(),
            ones[None],
            ones * torch.nan,
            ones.numpy(),
            2 * ones.requires_grad_(),
        ]

    assert list(map(record, tensors())) == list(map(record, tensors()))
    assert len(set(map(record, tensors()))) == len(tensors())


@settings(derandomize=True, deadline=None)
@given(strategies.elements())
def test_any_element_equals_itself_after_the_codec(element):
    assert record(codec.decode(codec.encode(element))) == record(element)

"""What iterators log under a drill."""

import dataclasses
from collections import UserDict

import numpy as np
import pytest

from ckptds import DatasetIterator
from ckptds.identity.content import content_digest
from ckptds.state.recording import _plain


@dataclasses.dataclass
class Batch:
    rows: np.ndarray


def tensor(array):
    return pytest.importorskip("torch").tensor(array, requires_grad=True).bfloat16().T


def test_without_a_drill_the_iterator_is_untouched():
    assert not hasattr(DatasetIterator.__next__, "__wrapped__")


@pytest.mark.parametrize("wrap", [Batch, tensor, lambda array: UserDict(rows=[array])])
def test_a_digest_follows_the_values(wrap):
    one, same, other = (content_digest(_plain(wrap(np.array([[0.0, 1], [2, last]])))) for last in (3, 3, 4))
    assert one == same != other

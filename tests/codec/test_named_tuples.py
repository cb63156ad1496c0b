import collections
import sys
import typing

import msgpack
import pytest

from ckptds import CheckpointStore, Dataset
from ckptds.codec import decode, encode
from tests.codec.forging import forge, tag
from tests.helpers import restored, state_at


def stored(name, fields, *items):
    """A blob from another process."""
    return forge("value", msgpack.packb([tag(6), name, fields.split(), *items]))


class Tally(typing.NamedTuple):
    total: int
    seen: int

    def add(self, x):
        return Tally(self.total + x, self.seen + 1)


class Checked(collections.namedtuple("Checked", "low high")):
    def __new__(cls, text):
        raise AssertionError("a blob must not run this")


def test_a_named_tuple_comes_back_as_the_programs_class_without_running_its_code():
    assert type(decode(stored("Tally", "total seen", 1, 2))) is Tally
    found = decode(stored("Checked", "low high", 1, 2))
    assert (type(found), found) == (Checked, (1, 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Dataset.range(9).scan(Tally(0, 0), lambda state, x: (state.add(x), state)),
        lambda: Dataset.range(9).map(Tally(0, 0).add).group_by_window(lambda t: t[0] % 3, lambda _, window: window, 3),
        lambda: (
            Dataset.range(9)
            .map(Tally(0, 0).add)
            .bucket_by_sequence_length(lambda t: t[0] % 3, [1, 2], [2] * 3)
            .unbatch()
        ),
    ],
)
def test_a_held_named_tuple_keeps_its_methods_after_a_restore(make):
    assert [each.add(1) for each in restored(make(), state_at(make(), 2))] == [each.add(1) for each in make()][2:]


def test_nothing_is_imported_and_a_class_defined_later_is_found_then():
    blob, before = stored("Later", "a b", 1, 2), set(sys.modules)
    assert (decode(blob).b, set(sys.modules)) == (2, before)
    for _ in range(2):  # As when a notebook's cell is run again.
        kind = collections.namedtuple("Later", "a b")
        assert type(decode(blob)) is kind
    assert type(decode(stored("Later", "a c", 1, 2))) is not kind


def test_rival_classes_are_not_guessed_between(caplog):
    first, second = (collections.namedtuple("Rival", "a", module=module) for module in ("one", "two"))
    assert type(decode(stored("Rival", "a", 1))) not in (first, second)
    assert "one.Rival and two.Rival" in caplog.text
    assert type(decode(encode(first(1)))) is first
    assert not {first, second} & set(map(type, decode(encode([first(1), second(2)]))))


def test_a_named_tuple_in_a_checkpoints_extra_keeps_its_class(tmp_path):
    store, it = CheckpointStore(tmp_path), iter(Dataset.range(3))
    store.save(1, it, extra={"tally": Tally(5, 2)})
    assert store.restore(it).extra["tally"].add(1) == Tally(6, 3)

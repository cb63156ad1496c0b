import io
import itertools

import pytest

from ckptds import Dataset
from tests.helpers import Counting, read, restored, state_at


def handing_on(rows):
    yield from rows


OVER_ONE_ITERATOR = {
    "itself": lambda rows: Dataset.from_generator(lambda: rows),
    "in an expression": lambda rows: Dataset.from_generator(lambda: (row for row in rows)),
    "through a helper": lambda rows: Dataset.from_generator(lambda: handing_on(rows)),
    "as an argument": lambda rows: Dataset.from_generator(handing_on, args=[rows]),
}


def failing_once_at(number):
    failures = [number]

    def check(row):
        if row in failures:
            raise OSError(failures.pop())
        return row

    return check


@pytest.mark.parametrize("at", [0, 6])
@pytest.mark.parametrize("rows", [lambda: iter(range(16)), lambda: handing_on(range(16))], ids=["range", "generator"])
@pytest.mark.parametrize("make", OVER_ONE_ITERATOR.values(), ids=OVER_ONE_ITERATOR)
def test_an_existing_iterator_is_an_error_once_elements_would_be_lost(make, rows, at):
    assert read(make(rows())) == list(range(16))
    it = iter(make(rows()).map(failing_once_at(at)))
    with pytest.raises(OSError):
        list(it)
    for _ in range(2):
        with pytest.raises(ValueError, match="Make the iterator inside the function"):
            next(it)
    assert it.position == at
    with pytest.raises(ValueError, match="exists already"):
        read(make(rows()).repeat(2))


def test_what_starts_over_by_itself_or_differs_by_the_epoch_is_left_alone():
    class Rewinding:
        def __iter__(self):
            self.rows = iter("abc")
            return self

        def __next__(self):
            return next(self.rows)

    file, reader, starts = io.StringIO("a\nb\n"), Rewinding(), itertools.count()
    assert read(Dataset.from_generator(lambda: file.seek(0) or file).repeat(2)) == ["a\n", "b\n"] * 2
    assert read(Dataset.from_generator(lambda: reader).repeat(2)) == list("abcabc")
    assert read(Dataset.from_generator(lambda: [next(starts)]).repeat(3)) == [0, 1, 2]


@pytest.mark.parametrize("position", [1, 30])
@pytest.mark.parametrize("then", [lambda ds: ds, lambda ds: ds.prefetch(20), lambda ds: ds.shuffle(5).batch(2)])
def test_a_restore_calls_the_function_once_though_it_checks_the_witness(then, position):
    generator = Counting(lambda: handing_on(range(100)))
    ds = then(Dataset.from_generator(generator))
    whole, blob = read(ds), state_at(ds, position)
    generator.calls = 0
    assert read(restored(ds, blob)) == whole[position:]
    assert generator.calls == 1

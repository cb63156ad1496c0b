import sys

from ckptds import Dataset
from ckptds.testing import run_core_tests
from tests.helpers import Counting, read, restored, state_at


def one_left(cycle):
    return Dataset.range(cycle).interleave(lambda i: Dataset.range(60 if i == 3 else 1), cycle)


def test_the_work_for_an_element_does_not_grow_with_the_empty_slots():
    def lines_run(cycle):
        it, lines = one_left(cycle).iterator(), []
        read(it, cycle + 5)

        def count(frame, event, argument):
            lines.append(event)
            return count

        sys.settrace(count)
        try:
            next(it)
        finally:
            sys.settrace(None)
        return len(lines)

    assert lines_run(2000) == lines_run(100)
    run_core_tests(lambda: one_left(40).shuffle(3))


def test_a_restore_with_old_inner_datasets_reads_no_more_than_the_run_had():
    seen = Counting(lambda x: True)
    source = Dataset.range(10**6).filter(seen).shuffle(4000)
    ds = source.interleave(lambda x: Dataset.range(10**6 if x % 1300 == 0 else 1), 64)
    it = ds.iterator()
    it.advance(33_000)
    by_run, seen.calls = seen.calls, 0
    later = restored(ds, it.save_state())
    assert seen.calls <= by_run + 4001  # The first rows are computed again too.
    assert read(later, 200) == read(it, 200)


def test_one_old_inner_dataset_does_not_make_a_restore_read_all_since():
    seen = Counting(lambda x: True)
    ds = Dataset.range(10**6).filter(seen).shuffle(50).interleave(lambda x: Dataset.range(10**6 if x == 7 else 1), 2)
    blob = state_at(ds, 20_000)
    seen.calls = 0
    restored(ds, blob)
    assert seen.calls < 600

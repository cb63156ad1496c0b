"""The public checks: signatures and docstrings. The histories themselves are in `scenarios`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from ckptds.common import checks
from ckptds.common.extras import require_extra
from ckptds.testing import scenarios
from ckptds.testing.elsewhere import new_process as in_new_process
from ckptds.testing.mismatches import different_dataset
from ckptds.testing.records import END, PASS_END, contrast, record
from ckptds.testing.reporting import reported
from ckptds.testing.subject import PASSES, DsFn, Fault, Subject, Via
from ckptds.testing.trial import Trial


def _subject(check: str, ds_fn: DsFn, num_outputs: int | None, via: Via) -> Subject:
    subject = Subject(ds_fn, num_outputs, via)
    with reported(check, subject):
        subject.check_deterministic()
    return subject


def _verify(scenario: Callable[[Subject], None], ds_fn: DsFn, num_outputs: int | None, via: Via) -> None:
    check = f"verify_{scenario.__name__}"
    subject = _subject(check, ds_fn, num_outputs, via)
    with reported(check, subject):
        scenario(subject)


def run_core_tests(
    ds_fn: DsFn,
    different_ds_fn: DsFn | None = None,
    num_outputs: int | None = None,
    *,
    via: Via = None,
    new_process: bool = False,
) -> None:
    """Run every core check, and raise `AssertionError` at the first that fails.

    Args:
        ds_fn: Builds a new `Dataset` at each call, or another library's iterator or loader with state methods.
        different_ds_fn: Builds the same with another parameter, for `verify_different_dataset`.
        num_outputs: How many elements to look at. An endless stream needs it; a shorter one is checked to its end.
        via: How a state that is not bytes is written: "pickle", "json" or "codec". The default is pickle, and JSON for
            Grain.
        new_process: Run `verify_new_process` too.

    >>> run_core_tests(lambda: Dataset.range(10).shuffle(4).batch(3), lambda: Dataset.range(10).shuffle(5).batch(3))
    """
    checks.flag("new_process", new_process)
    other = None if different_ds_fn is None else Subject(different_ds_fn, num_outputs, via)
    subject = _subject("verify_deterministic", ds_fn, num_outputs, via)
    for check, scenario in scenarios.CORE.items():
        with reported(check, subject):
            scenario(subject)
    if other is not None:
        with reported("verify_different_dataset", subject, blame=False):
            different_dataset(subject, other)
    if new_process:
        with reported("verify_new_process", subject, blame=False):
            in_new_process(subject)


def fuzz_restore_points(
    ds_fn: DsFn,
    *,
    num_outputs: int | None = None,
    max_examples: int = 100,
    seed: int | None = None,
    via: Via = None,
    new_process: bool = False,
) -> None:
    """Try every break point, then random histories of reads, skips, saves, restores and resets.

    A failure is an `AssertionError` with the shortest history found, as code. It needs the `testing` extra.

    Args:
        ds_fn: Builds a new `Dataset` at each call, or another library's iterator or loader with state methods.
        num_outputs: How many elements to look at. An endless stream needs it.
        max_examples: How many histories to try.
        seed: Chooses the histories. Without one, each call tries others.
        via: How a state that is not bytes is written, as in `run_core_tests`.
        new_process: Run `verify_new_process` too.

    >>> fuzz_restore_points(lambda: Dataset.range(10).shuffle(4).repeat(2), max_examples=10, seed=0)
    """
    require_extra("hypothesis", "testing", "fuzz_restore_points")
    from ckptds.testing.fuzzer import fuzz

    checks.positive("max_examples", max_examples)
    checks.optional(checks.whole)("seed", seed)
    checks.flag("new_process", new_process)
    subject = _subject("fuzz_restore_points", ds_fn, num_outputs, via)
    fuzz(subject, max_examples, seed)
    if new_process:
        with reported("fuzz_restore_points", subject, blame=False):
            in_new_process(subject)


def verify_deterministic(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """Two unbroken runs yield the same. Every other check begins with this one.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_deterministic(lambda: Dataset.range(4).shuffle(2))
    """
    _subject("verify_deterministic", ds_fn, num_outputs, via)


def verify_unused_iterator(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """A state saved before the first element leads to the whole stream.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_unused_iterator(lambda: Dataset.range(4).shuffle(2))
    """
    _verify(scenarios.unused_iterator, ds_fn, num_outputs, via)


def verify_fully_used_iterator(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """A state saved after the last element, before the end has been seen, leads to the end.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_fully_used_iterator(lambda: Dataset.range(4).shuffle(2))
    """
    _verify(scenarios.fully_used_iterator, ds_fn, num_outputs, via)


def verify_exhausted_iterator(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """A state saved after `StopIteration` stays exhausted, or for a loader leads to the next pass.

    Where the end lies beyond `num_outputs`, the state is saved there instead.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_exhausted_iterator(lambda: Dataset.range(4).shuffle(2))
    """
    _verify(scenarios.exhausted_iterator, ds_fn, num_outputs, via)


def verify_every_break(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """One break at each position, in a run of its own. Past 100 elements, the positions are spread out.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_every_break(lambda: Dataset.range(4).shuffle(2))
    """
    _verify(scenarios.every_break, ds_fn, num_outputs, via)


def verify_multiple_breaks(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """Chains of breaks, each restored into a new iterator, join to one straight run.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_multiple_breaks(lambda: Dataset.range(4).shuffle(2))
    """
    _verify(scenarios.multiple_breaks, ds_fn, num_outputs, via)


def verify_restore_into_used_iterator(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """A restore works on an iterator that is ahead, exhausted or behind.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_restore_into_used_iterator(lambda: Dataset.range(4).shuffle(2))
    """
    _verify(scenarios.restore_into_used_iterator, ds_fn, num_outputs, via)


def verify_save_after_restore(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """A save straight after a restore gives the restored position, and a save straight before it does no harm.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_save_after_restore(lambda: Dataset.range(4).shuffle(2))
    """
    _verify(scenarios.save_after_restore, ds_fn, num_outputs, via)


def verify_restore_twice(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """One state object, restored twice, leads to the same stream both times.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_restore_twice(lambda: Dataset.range(4).shuffle(2))
    """
    _verify(scenarios.restore_twice, ds_fn, num_outputs, via)


def verify_save_does_not_disturb(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """Saving does not move the stream, and reading on does not change a saved state.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_save_does_not_disturb(lambda: Dataset.range(4).shuffle(2))
    """
    _verify(scenarios.save_does_not_disturb, ds_fn, num_outputs, via)


def verify_reset_restored_iterator(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """`reset()` after a restore leads to the whole stream. What has no `reset` is given a new object's state.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_reset_restored_iterator(lambda: Dataset.range(4).shuffle(2))
    """
    _verify(scenarios.reset_restored_iterator, ds_fn, num_outputs, via)


def verify_resume(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """`ckptds.resume` goes on from a standalone state alone. It applies only to a dataset that can be wrapped.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_resume(lambda: Dataset.range(4).shuffle(2))
    """
    _verify(scenarios.resume, ds_fn, num_outputs, via)


def verify_new_process(ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None) -> None:
    """States restore in a new process with another hash seed. `ds_fn` is sent there with cloudpickle.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_new_process(lambda: Dataset.range(4).shuffle(2))
    """
    subject = _subject("verify_new_process", ds_fn, num_outputs, via)
    with reported("verify_new_process", subject, blame=False):
        in_new_process(subject)


def verify_different_dataset(
    ds_fn: DsFn, different_ds_fn: DsFn, num_outputs: int | None = None, *, via: Via = None
) -> None:
    """A state is never taken in silence by a pipeline with another parameter, and the two really differ.

    A `Dataset` must refuse a plain state and stay where it is, or warn if only a function differs. A standalone state
    must lead to the rest of the first stream, or be refused if its functions are not at hand. A foreign object must
    raise, warn, or go on with the first stream.

    `ds_fn`, `different_ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_different_dataset(lambda: Dataset.range(9).shuffle(seed=1), lambda: Dataset.range(9).shuffle(seed=2))
    """
    other = Subject(different_ds_fn, num_outputs, via)
    subject = _subject("verify_different_dataset", ds_fn, num_outputs, via)
    with reported("verify_different_dataset", subject, blame=False):
        different_dataset(subject, other)


def _reachable(subject: Subject, name: str, point: int) -> int:
    if checks.natural(name, point) > subject.last:
        raise ValueError(f"{name} must be at most {subject.last}, which is as far as the check looks, but got {point}")
    return point


def verify_run_with_breaks(
    ds_fn: DsFn, break_points: Iterable[int], num_outputs: int | None = None, *, via: Via = None
) -> None:
    """A run that is saved, rebuilt and restored at each of the positions `break_points` equals a straight one.

    `ds_fn`, `num_outputs` and `via` are as in `run_core_tests`.

    >>> verify_run_with_breaks(lambda: Dataset.counter().batch(2), [0, 3, 3, 7], num_outputs=10)
    """
    subject = _subject("verify_run_with_breaks", ds_fn, num_outputs, via)
    points = sorted(_reachable(subject, "each of break_points", point) for point in break_points)
    with reported("verify_run_with_breaks", subject):
        scenarios.run_with_breaks(subject, points)


def verify_error_on_save(
    ds_fn: DsFn,
    num_outputs: int | None,
    error: type[BaseException] | tuple[type[BaseException], ...],
    break_point: int | None = None,
) -> None:
    """Saving raises an error, and the stream goes on unharmed.

    Args:
        ds_fn: Builds the thing to test, as in `run_core_tests`.
        num_outputs: How many elements to look at, or `None` for all.
        error: The class of the exception, or a tuple of classes.
        break_point: The position at which to save. The default is half way.

    >>> holds_an_object = lambda: Dataset.range(4).scan(None, lambda state, x: (object(), x))
    >>> verify_error_on_save(holds_an_object, 4, ckptds.NotSerializableError)
    """
    kinds = error if isinstance(error, tuple) else (error,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"error must be an exception class or a tuple of them, but got {error!r}")
    subject = _subject("verify_error_on_save", ds_fn, num_outputs, None)
    point = subject.last // 2 if break_point is None else _reachable(subject, "break_point", break_point)
    wanted = " or ".join(kind.__name__ for kind in kinds)
    with reported("verify_error_on_save", subject, blame=False), Trial(subject) as trial:
        trial.read_to(point)
        try:
            trial.save()
        except Fault as fault:
            if not isinstance(fault.__cause__, error):
                trial.fail(f"saving raised {fault.__cause__!r}, not {wanted}.", fault.__cause__)
        else:
            trial.fail(f"saving did not raise {wanted}.")
        trial.finish()


def verify_next(iterator: Iterator[Any], ds_fn: DsFn, position: int) -> None:
    """`next(iterator)` gives what an unbroken run gives at a position, or ends where that does.

    The histories in failure messages end with this call.

    Args:
        iterator: The iterator to read one element of.
        ds_fn: Builds the unbroken run, as in `run_core_tests`.
        position: How many elements come before it. For a loader, the end of a pass takes one position.

    >>> verify_next(iter([3]), lambda: Dataset.range(5), position=3)
    """
    try:
        found = record(next(iterator))
    except StopIteration:
        found = END
    with closing(Subject(ds_fn).open()) as driver:
        expected = next(islice(driver.records(PASSES), checks.natural("position", position), None), END)
    if found != (END if expected is PASS_END else expected):
        raise AssertionError(f"verify_next failed at position {position}: {contrast(expected, found)}.")

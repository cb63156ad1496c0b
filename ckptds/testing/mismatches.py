"""What must happen when a state is given to a pipeline that it does not belong to."""

import warnings
from itertools import islice

from ckptds.errors import CheckpointWarning, MismatchError
from ckptds.kernel.description import Scope
from ckptds.state.wrapping import functions_of
from ckptds.testing.records import PASS_END
from ckptds.testing.scenarios import can_be_wrapped
from ckptds.testing.subject import PASSES, Fault, Subject
from ckptds.testing.trial import Saved, Trial


def different_dataset(first: Subject, second: Subject) -> None:
    ours = first.dataset is not None and second.dataset is not None
    lengths = {each.dataset.cardinality() for each in (first, second) if each.dataset is not None}
    if first.expected == second.expected and not (len(lengths) == 2 and min(lengths) >= 0):
        raise Fault(
            "the two datasets do not differ: they yield the same elements as far as the check looks. Give "
            "different_ds_fn another parameter, or raise num_outputs."
        )
    for point in sorted({0, first.last // 2, first.last}, key=lambda point: point != first.last // 2):
        for standalone in (False, True) if ours and can_be_wrapped(first) else (False,):
            with Trial(first) as trial:
                trial.read_to(point)
                saved = trial.save(standalone=standalone)
            with Trial(second) as other:
                other.lines[:] = [*trial.lines, other.lines[0].replace("ds_fn", "different_ds_fn")]
                other.break_point = point
                if ours:
                    _into_dataset(first, other, saved, standalone)
                else:
                    _into_foreign(first, other, saved)


def _into_dataset(first: Subject, other: Trial, saved: Saved, standalone: bool) -> None:
    assert first.dataset is not None and other.subject.dataset is not None
    old, new, second = first.dataset._stage, other.subject.dataset._stage, other.subject
    other.read(1)
    other.lines.append(f"it.restore_state(state{saved.number})")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CheckpointWarning)
        try:
            other.driver.owner.restore_state(saved.state)
        except MismatchError as error:
            offered = [found for _, found in functions_of(new)]
            if standalone and all(any(each.matches(found) for each in offered) for _, found in functions_of(old)):
                other.fail(f"a standalone state was refused, though its functions are at hand: {error}", error)
            return _goes_on(other, "the refused restore moved the iterator")
    if not any(issubclass(each.category, CheckpointWarning) for each in caught):
        other.fail(
            "the other dataset took the state in silence. What differs between the two is out of the library's sight: "
            "name it in the source's identity=, or make it an argument of an operator."
        )
    if standalone:
        other.subject, other.expected, other.position = first, first.expected, saved.position
        _goes_on(other, "a standalone state did not lead to the rest of the first dataset's stream")
        other.subject, other.expected = second, second.expected
        other.reset()
        _goes_on(other, "reset did not lead back to the iterator's own dataset")
    elif Scope(old).digest != Scope(new).digest:
        other.fail("the other dataset took a plain state with a warning, though more than a function differs.")
    return None


def _goes_on(trial: Trial, complaint: str) -> None:
    try:
        trial.finish()
    except Fault as fault:
        fault.text = f"{complaint}: {fault.text}"
        raise


def _into_foreign(first: Subject, other: Trial, saved: Saved) -> None:
    """It may raise, warn, or take all that matters from the state and so go on with the first stream."""
    driver = other.driver
    other.lines.append(f"{driver.restore_call}(state{saved.number})")
    rest = [each for each in first.expected[saved.position :] if each is not PASS_END]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if passes := first.expected[: saved.position].count(PASS_END):
                driver.next_pass(passes)
            driver.source.set_state(saved.state if saved.written is None else first.transport.load(saved.written))
            warned = any(issubclass(each.category, UserWarning | RuntimeWarning) for each in caught)
            found = [driver.next()]  # Loaders look at a state when a pass begins.
        except Exception:
            return
    if found[0] is PASS_END:
        driver.next_pass(driver.passes + 1)
        found.clear()
    found += islice((each for each in driver.records(PASSES) if each is not PASS_END), max(len(rest) - len(found), 0))
    if not warned and found[: len(rest)] != rest:
        other.fail(
            "the other pipeline took the state in silence, and did not go on with the first one's stream. Record the "
            "parameters in the state, and raise when they differ."
        )

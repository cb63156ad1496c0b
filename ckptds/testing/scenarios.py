"""The histories that every resumable iterator must survive. Each raises a `Fault` if the subject does not."""

from collections.abc import Callable, Iterable

from ckptds.errors import NotSerializableError
from ckptds.portable import wrap_dataset
from ckptds.testing.records import END, PASS_END
from ckptds.testing.subject import Fault, Subject
from ckptds.testing.trial import Trial

EVERY = 101
"""The most break points for the checks that try every position."""
SOME = 6
"""The most for the others."""


def run_with_breaks(subject: Subject, points: Iterable[int]) -> None:
    with Trial(subject) as trial:
        for point in points:
            trial.read_to(point)
            saved = trial.save()
            trial.renew()
            trial.restore(saved)
        trial.finish()


def _ends(subject: Subject) -> list[int]:
    """The positions just after the last element of each pass, or of what is looked at."""
    return [index for index, each in enumerate(subject.expected) if each in (END, PASS_END)] or [subject.last]


def unused_iterator(subject: Subject) -> None:
    run_with_breaks(subject, [0])


def fully_used_iterator(subject: Subject) -> None:
    for end in _ends(subject):
        run_with_breaks(subject, [end])


def exhausted_iterator(subject: Subject) -> None:
    with Trial(subject) as trial:
        trial.read_to(_ends(subject)[0])
        trial.read(subject.expected[trial.position] in (END, PASS_END))
        for _ in range(2):
            saved = trial.save()
            trial.renew()
            trial.restore(saved)
            trial.finish()


def every_break(subject: Subject, points: Iterable[int] | None = None) -> None:
    for point in subject.break_points(EVERY) if points is None else points:
        run_with_breaks(subject, [point])


def multiple_breaks(subject: Subject) -> None:
    points = subject.break_points(EVERY)
    for chain in points, points[3::3]:
        try:
            run_with_breaks(subject, chain)
        except Fault as fault:  # Report the shortest end of the chain that fails too.
            reached = [point for point in chain if point <= (fault.break_point or 0)]
            for length in range(2, min(len(reached), SOME)):
                run_with_breaks(subject, reached[-length:])
            raise


def restore_into_used_iterator(subject: Subject) -> None:
    last = subject.last
    for point in subject.break_points(SOME):
        with Trial(subject) as trial:
            trial.read_to(point)
            saved = trial.save()
            trial.read(3)  # A little ahead, then exhausted, then another object that stands elsewhere.
            trial.restore(saved)
            trial.finish()
            trial.restore(saved)
            trial.finish()
            trial.renew()
            trial.read_to(max(point // 2, min(last, 1)))
            trial.restore(saved)
            trial.finish()


def save_after_restore(subject: Subject) -> None:
    for point in subject.break_points(SOME):
        run_with_breaks(subject, [point, point])
        with Trial(subject) as trial:  # An object that was asked for its state before it was given one.
            trial.read_to(point)
            saved = trial.save()
            trial.renew()
            trial.save()
            trial.restore(saved)
            trial.finish()


def restore_twice(subject: Subject) -> None:
    for point in subject.break_points(SOME):
        with Trial(subject) as trial:
            trial.read_to(point)
            saved = trial.save()
            for _ in range(2):
                trial.renew()
                trial.restore(saved, from_file=False)
                trial.finish()


def save_does_not_disturb(subject: Subject) -> None:
    with Trial(subject) as trial:
        for point in subject.break_points(EVERY):
            trial.read_to(point)
            trial.save()
        trial.finish()
    for point in subject.break_points(SOME):  # Nor does the run disturb a state.
        with Trial(subject) as trial:
            trial.read_to(point)
            saved = trial.save()
            trial.finish()
            trial.renew()
            trial.restore(saved, from_file=False)
            trial.finish()


def reset_restored_iterator(subject: Subject) -> None:
    for point in sorted({subject.last // 2, subject.last}):
        with Trial(subject) as trial:
            trial.read_to(point)
            saved = trial.save()
            trial.renew()
            for count in (0, 1):
                trial.restore(saved)
                trial.read(count)
                trial.reset()
                trial.finish()


def can_be_wrapped(subject: Subject) -> bool:
    try:
        return subject.dataset is not None and bool(wrap_dataset(subject.dataset))
    except NotSerializableError:
        return False


def resume(subject: Subject) -> None:
    for point in sorted({0, subject.last // 2, subject.last}) if can_be_wrapped(subject) else ():
        with Trial(subject) as trial:
            trial.read_to(point)
            trial.resume(trial.save(standalone=True))
            trial.read(1)
            trial.resume(trial.save(standalone=True))
            trial.finish()


CORE: dict[str, Callable[[Subject], None]] = {
    f"verify_{scenario.__name__}": scenario
    for scenario in (
        unused_iterator,
        fully_used_iterator,
        exhausted_iterator,
        every_break,
        multiple_breaks,
        restore_into_used_iterator,
        save_after_restore,
        restore_twice,
        save_does_not_disturb,
        reset_restored_iterator,
        resume,
    )
}

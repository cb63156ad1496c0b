"""From the differences between two trials to a sentence that says which side is at fault."""

from typing import Literal, NamedTuple

from ckptds.testing.drilling.events import Run
from ckptds.testing.drilling.following import Course, Departure, Restart, Track, differing_side_batch
from ckptds.testing.drilling.planning import Clock

_ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"]
_MODEL = "some state of the model is not restored, such as a random generator, the optimizer or a scheduler."


class Trial(NamedTuple):
    """The runs in one folder, and the parts of each compared path at the end."""

    runs: list[Run]
    files: dict[str, dict[str, str]]


class Fault(NamedTuple):
    side: Literal["data", "files", "crash", "start"]
    """The first two rest on a comparison, which means nothing if unbroken runs differ too."""
    seen: str
    cause: str = ""

    def __str__(self) -> str:
        return f"{self.seen}: {self.cause}" if self.cause else self.seen


def find_fault(unbroken: Trial, broken: Trial, clock: Clock) -> Fault | None:
    [reference], last = unbroken.runs, broken.runs[-1]
    at_last = _after(len(broken.runs) - 1)
    if last.status:
        return Fault("crash", f"the program fails {at_last}, with {failure(last)}")
    files = file_difference(unbroken, broken)
    if reference.ranks():
        return _fault_with_batches(reference, broken.runs, files, bool(unbroken.files))
    if files:
        cause = f"either the data does not go on from where it stood, or {_MODEL}"
        return Fault("files", files, f"{cause} The program draws no batches from ckptds, so it is not known which.")
    if any(map(clock.count, broken.runs[:-1])) and clock.count(last) >= clock.count(reference) > 1:
        return _starting_over(at_last)
    return None


def has_resumed(unbroken: Trial, broken: Trial, clock: Clock) -> bool:
    """Whether some restart went on from a checkpoint, with work left to do."""
    [reference] = unbroken.runs
    if clock.rank is not None:
        return any(restart.resumed for restart in Track(reference, clock.rank).follow(broken.runs).restarts)
    return any(map(clock.count, broken.runs[1:])) and clock.count(broken.runs[-1]) < clock.count(reference)


def data_difference(one: Trial, other: Trial) -> str | None:
    """Between two unbroken trials."""
    ranks = one.runs[0].ranks()
    for rank in ranks:
        ones, others = ([call.digest for call in each.runs[0].calls("batch", rank)] for each in (one, other))
        if ones != others:
            same = next((i for i, (a, b) in enumerate(zip(ones, others, strict=False)) if a != b), None)
            return f"{_data(rank, ranks)} differs " + ("in length" if same is None else f"from batch {same + 1}")
    return None


def file_difference(one: Trial, other: Trial) -> str | None:
    found = []
    for path, parts in one.files.items():
        others = other.files[path]
        if not others:
            found.append(f"{path} is missing")
        elif names := [name for name in parts | others if parts.get(name) != others.get(name)]:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            found.append(f"{path} differs" + (f" (in {', '.join(names[:3])}{more})" if all(names) else ""))
    return " and ".join(found) or None


def failure(run: Run) -> str:
    """How a run ended, and its last words."""
    with open(run.output, "rb") as file:
        file.seek(max(0, run.output.stat().st_size - 4000))
        lines = file.read().decode(errors="replace").splitlines()[-15:]
    status = f"signal {-run.status}" if run.status and run.status < 0 else f"exit status {run.status}"
    return "\n    ".join([f"{status}. Its output ends:" if lines else f"{status} and no output.", *lines])


def _fault_with_batches(reference: Run, runs: list[Run], files: str | None, compared: bool) -> Fault | None:
    ranks = reference.ranks()
    tracks = [Track(reference, rank) for rank in ranks]
    for track in tracks:
        if fault := _data_fault(_data(track.rank, ranks), track, track.follow(runs), files, compared):
            return fault
    if side := differing_side_batch(reference, runs):
        text = f"batch {side[1].position} of a second pipeline, such as validation, differs {_after(side[0])}."
        return Fault("data", f"the training data was identical, but {text}")
    if not files:
        return None
    cause = _MODEL
    if tracks[0].saves_before_the_step():
        cause = (
            "each save comes as soon as a batch is drawn, so probably before the step instead of after, and a restart "
            f"never trains on that batch. If not, {cause}"
        )
    return Fault("files", f"the data was identical, but {files}", cause)


def _data_fault(data: str, track: Track, course: Course, files: str | None, compared: bool) -> Fault | None:
    surplus = course.end - len(track.batches)
    went_back = [each for each in course.restarts if each.resumed < each.saved and not each.restored]
    if went_back and (files or surplus or course.departure):
        return _going_back(data, track, went_back)
    if course.departure:
        return _departing(data, course.departure)
    if surplus:
        return _miscounting(data, track, surplus)
    # Going back costs only time if the model went back too, as after a save in the background that was cut short.
    resumed = [each.number for each in course.restarts if each.resumed]
    for each in went_back:
        if not each.resumed and (not resumed or resumed[0] < each.number):
            return _starting_over(_after(each.number) if resumed else "each time")
        if each.resumed and not compared:
            return _going_back(data, track, [each])
    return None


def _starting_over(when: str) -> Fault:
    seen = f"the program starts over {when}, though it had saved"
    return Fault("start", seen, "it does not find its checkpoint, or does not load it.")


def _going_back(data: str, track: Track, restarts: list[Restart]) -> Fault:
    first = restarts[0]
    where = f"step {first.resumed + 1}" if first.resumed else "its first batch"
    seen = f"{data} differs from step {first.saved + 1}, {_after(first.number)}, where it goes back to {where}"
    to_the_start = not any(each.resumed for each in restarts)
    if all(each.saved - each.resumed == track.epoch_length for each in restarts):
        cause = "an epoch is counted twice" + (", or the loader is not restored." if to_the_start else ".")
    elif to_the_start:
        cause = "the state of the loader or iterator is not restored."
    else:
        cause = "the position of the loader or iterator within its epoch is not restored."
    return Fault("data", seen, cause)


def _departing(data: str, departure: Departure) -> Fault:
    restart, step, found, expected, same_as = departure
    if same_as:
        cause = f"there comes the batch of step {same_as}."
    elif expected and (found.epoch, found.position) == (expected.epoch, expected.position):
        cause = (
            "the position is right, but the batch is not. The pipeline is built differently, or one of its functions "
            "has state of its own or draws random numbers outside random_map."
        )
    else:
        cause = f"there comes batch {found.position} of epoch {found.epoch}, and it is none of the unbroken run's."
    return Fault("data", f"{data} differs from step {step}, {_after(restart)}", cause)


def _miscounting(data: str, track: Track, surplus: int) -> Fault:
    total = len(track.batches)
    if track.epoch_length and surplus % track.epoch_length == 0:
        cause = f"an epoch of {track.epoch_length} batches is {'counted twice' if surplus > 0 else 'left out'}."
    else:
        cause = (
            "the saved step count and the saved position of the data disagree, as when the save comes before the step "
            "instead of after."
        )
    return Fault("data", f"{data} ends at step {total + surplus}, not {total}", cause)


def _data(rank: int, ranks: list[int]) -> str:
    return "the data" if len(ranks) == 1 else f"the data of rank {rank}"


def _after(restart: int) -> str:
    if not restart:
        return "before any kill"
    return f"after the {_ORDINALS[restart - 1]} restart" if restart <= len(_ORDINALS) else f"after restart {restart}"

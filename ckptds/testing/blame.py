"""Finding the first stage of a failing `Dataset` that does not resume, by testing the pipeline up to each stage."""

from functools import partial
from itertools import islice
from typing import Any

from ckptds.dataset import Dataset
from ckptds.kernel.stage import Stage
from ckptds.ops.counting import Enumerate
from ckptds.ops.mapping import Map
from ckptds.testing import scenarios
from ckptds.testing.subject import Fault, Subject

_REACH = 500
"""How many elements of each stage are looked at, unless the whole pipeline yields more."""


def first_stage_at_fault(subject: Subject) -> str:
    assert subject.dataset is not None
    stages = list(subject.dataset._stage.walk())
    index = next((index for index in range(len(stages) - 1) if _fails(subject, index)), len(stages) - 1)
    stage = stages[index]
    number = sum(not each.transparent for each in stages[: index + 1])  # As in the messages of a restore.
    name = f"{stage.op} after stage {number}" if stage.transparent else f"stage {number} {stage.op}"
    text = f"The first stage at fault is {name}, the last of Dataset.{stage!r}."
    if stage.fingerprints and stage.op != "from_stateful":
        text += " Its function must be deterministic and keep nothing between calls: see random_map and scan."
    return text


def _up_to(subject: Subject, index: int) -> Dataset:
    return Dataset(list(subject.ds_fn()._stage.walk())[index])


def _fails(subject: Subject, index: int) -> bool:
    try:
        endless = any(stage.facts.endless for stage in _up_to(subject, index)._stage.walk())
        # A filter may let nothing more of an endless stream through, so that is read no further than it was needed.
        reach = _needed(subject, index) - 1 if endless else max(_REACH, subject.last)
        part = Subject(partial(_up_to, subject, index), min(reach, max(_REACH, subject.last)))
        part.check_deterministic()
        scenarios.every_break(part, range(min(part.last, _REACH) + 1))
        for scenario in scenarios.CORE.values():
            scenario(part)
    except Fault:
        return True
    except Exception:  # It cannot run alone, like a failing map without the ignore_errors after it.
        return False
    return False


def _needed(subject: Subject, index: int) -> int:
    """How many elements of a stage the whole pipeline reads, as far as it is looked at."""
    root, counts = subject.ds_fn()._stage, [0]
    target = list(root.walk())[index]

    def note(count: int, element: Any) -> Any:
        counts.append(count)
        return element

    def watched(stage: Stage) -> Stage:
        if stage is target:
            return Map(Enumerate(stage, 1), note, None, "thread")
        return stage.with_inputs({key: watched(each) for key, each in stage.inputs.items()})

    with Dataset(watched(root)).iterator() as elements:
        for _ in islice(elements, subject.last + 1):
            pass
    return max(counts)

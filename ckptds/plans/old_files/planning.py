"""Putting the stages of this folder into a pipeline."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from ckptds.kernel.context import Key
from ckptds.kernel.indexing import Indexed
from ckptds.kernel.stage import Stage
from ckptds.ops.interleave import ENDINGS
from ckptds.plans.old_files.endings import ending
from ckptds.plans.old_files.gaps import DropGaps
from ckptds.plans.old_files.passes import OldPass
from ckptds.plans.old_files.routes import Listed, route

_Path: TypeAlias = tuple[Key, ...]
"""The way to a stage from the last one."""


def with_old_files(pipeline: Stage) -> Stage:
    wanted: defaultdict[_Path, dict[type[Stage], Callable[[Stage], Stage]]] = defaultdict(dict)

    def planned(stage: Stage, path: _Path, downstream: list[tuple[_Path, Stage]]) -> Stage:
        if isinstance(stage, Listed) and stage.switches:
            after = [each for _, each in downstream]
            found = route(type(stage), list(map(type, after)), [bool(getattr(each, "measure", None)) for each in after])
            paths = [path, *(each for each, _ in downstream)]
            hands_on = found.reach > found.position and stage.lacks_elements()
            if isinstance(stage, Indexed):
                wanted[paths[found.position]][OldPass] = partial(_old_pass, yields_gaps=found.reach > found.position)
            if hands_on:
                wanted[paths[found.reach]][DropGaps] = lambda each: object.__new__(DropGaps).replace(input=each)
                stage = stage.replace(yields_gaps=found.late or not isinstance(stage, Indexed))
        below = downstream if stage.transparent else [(path, stage), *downstream]
        stage = stage.with_inputs({key: planned(each, (*path, key), below) for key, each in stage.inputs.items()})
        if ENDINGS in stage.switches:
            stage = ending(stage)
        for wrap in wanted[path].values():
            stage = wrap(stage)
        return stage

    return planned(pipeline, (), [])


def _old_pass(stage: Stage, yields_gaps: bool) -> Stage:
    # Not by the constructor, which checks that a stage may follow its input.
    return object.__new__(OldPass).replace(input=stage, whole=stage, yields_gaps=yields_gaps)

"""What an iterator's threads are doing, read from their stacks. So nothing has to be noted while they run."""

import sys
import traceback
from collections.abc import Iterator
from functools import singledispatch
from types import FrameType
from typing import Any, NamedTuple

from ckptds.common.messages import show
from ckptds.files.indexed import IndexedFiles
from ckptds.files.sequential import FileCursor
from ckptds.identity.captures import function_name
from ckptds.kernel.cursor import Cursor
from ckptds.kernel.profiling import name_of
from ckptds.kernel.stage import Stage, runs_user_code
from ckptds.ops.mapping import UserCall
from ckptds.ops.sequences import FromSequence
from ckptds.parallel.hosting import ProcessProducer
from ckptds.parallel.mapping import Mapper
from ckptds.restoring.runner import Runner
from ckptds.storage.stored import Stored
from ckptds.storage.tasks import Task
from ckptds.storage.urls import shown

_WAITS = ("take", "drop", "pause")
"""The methods in `parallel/` in which a thread waits for others."""


class _Frame(NamedTuple):
    frame: FrameType
    module: str
    names: dict[str, Any]
    """Its variables, if the code is ours."""

    @property
    def owner(self) -> Any:
        return self.names.get("self")


def activities(runner: Runner) -> list[str]:
    """One phrase for each thread that is at work for the runner, and is not just waiting for another."""
    found = []
    stacks = {thread: list(_frames(top)) for thread, top in sys._current_frames().items()}
    tasks = {task: frames for frames in stacks.values() for task in _tasks(frames, "run")}
    for thread, frames in stacks.items():
        # A function of this pipeline may run another, whose stages are then the more exact answer.
        if thread in runner.threads or any(each.owner is runner for each in frames):
            awaited = next((tasks[task] for task in _tasks(frames, "result") if task in tasks), [])
            found.append(_activity(awaited + frames))
    return list(dict.fromkeys(filter(None, found)))


def _tasks(frames: list[_Frame], method: str) -> list[Task[Any]]:
    return [each.owner for each in frames if isinstance(each.owner, Task) and each.frame.f_code.co_name == method]


def _frames(top: FrameType) -> Iterator[_Frame]:
    """The innermost first."""
    for frame, _ in traceback.walk_stack(top):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("ckptds.observing."):
            continue
        yield _Frame(frame, module, dict(frame.f_locals) if module.startswith("ckptds.") else {})


def _activity(frames: list[_Frame]) -> str:
    named = [(depth, name) for depth, each in enumerate(frames) if (name := _stage_name(each))]
    if not named:
        return _file(frames)
    depth, name = named[0]
    inside, owner = frames[: depth + 1], frames[depth].owner
    waits = any(each.module.startswith("ckptds.parallel.") and each.frame.f_code.co_name in _WAITS for each in inside)
    if waits and isinstance(owner, Cursor):
        return ""
    own = [each for each in frames if each.owner is owner]
    names = {name: value for each in reversed(own + inside) for name, value in each.names.items()}
    words = [name, subject_of(owner, names) or _file(inside)]
    if not _file(inside) and (callees := [each.frame for each in inside if _is_users(each)]):
        words.append(f"({callees[-1].f_code.co_filename}, line {callees[-1].f_lineno})")
    if later := [other for other in dict.fromkeys(other for _, other in named) if other != name]:
        words.append(f"on behalf of {', '.join(later)}")
    return " ".join(filter(None, words))


def _file(frames: list[_Frame]) -> str:
    for each in frames:
        if isinstance(each.owner, Stored) and hasattr(each.owner, "where"):  # It may still be opening.
            return f"reading {each.owner.where}"
        if each.module.startswith("ckptds.storage.") and isinstance(path := each.names.get("path"), str):
            return f"reading {shown(path)}"
    return ""


def _stage_name(frame: _Frame) -> str:
    owner = frame.owner
    if isinstance(owner, UserCall):
        return f"{owner.op}({function_name(owner.function)})"
    if isinstance(owner, Mapper):
        return owner.workers.name
    if isinstance(owner, ProcessProducer) and frame.frame.f_code.co_name == "_ask":
        return repr(owner.stage)
    stage = _stage_of(owner)
    return name_of(stage) if stage and stage.tag and not stage.transparent else ""


def _stage_of(owner: Any) -> Stage | None:
    stage = getattr(owner, "stage", None) if isinstance(owner, Cursor) else owner
    return stage if isinstance(stage, Stage) else None


def _is_users(frame: _Frame) -> bool:
    package = frame.module.partition(".")[0]
    return package != "ckptds" and package not in sys.stdlib_module_names


@singledispatch
def subject_of(owner: object, names: dict[str, Any]) -> str:
    """The file or the element that `owner` is busy with. `names` are the variables of its calls and of those inside."""
    stage = _stage_of(owner)
    if isinstance(owner, UserCall) or (stage and stage.inputs and runs_user_code(stage)):
        if isinstance(owner, UserCall) and "items" in names:
            return f"on {_elements(names['items'])}"
        return f"on {_elements([names['element']])}" if "element" in names else ""
    return ""


@subject_of.register
def _(owner: ProcessProducer, names: dict[str, Any]) -> str:
    return "in a worker process"


@subject_of.register
def _(owner: Mapper, names: dict[str, Any]) -> str:
    return f"in a worker, on {_elements(names.get('inputs', []))}"


@subject_of.register
def _(owner: FileCursor, names: dict[str, Any]) -> str:
    return "".join(f"reading {shown(path)}" for path in owner.stage.paths[owner.file : owner.file + 1])


@subject_of.register
def _(owner: IndexedFiles, names: dict[str, Any]) -> str:
    return f"reading {shown(owner.paths[names['number']])}" if "number" in names else ""


@subject_of.register
def _(owner: FromSequence, names: dict[str, Any]) -> str:
    return f"on item {names['index']}" if "index" in names else ""


def _elements(elements: list[Any]) -> str:
    return f"the element {show(elements[0])}" if len(elements) == 1 else f"one of the elements {show(elements)}"

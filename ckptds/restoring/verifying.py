"""A restore's check of what the functions do: it starts the pipeline once, and compares the witnesses."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeAlias

from ckptds.common.messages import show
from ckptds.errors import SetupError
from ckptds.identity.content import content_digest
from ckptds.identity.data import without_added
from ckptds.kernel.context import Context, Restore
from ckptds.kernel.cursor import END
from ckptds.kernel.description import Node, Scope
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Stage
from ckptds.kernel.stations import locate
from ckptds.kernel.witness import CannotCheckError, Recorder, Witness
from ckptds.restoring.diff import Severity, differences, pairs

MakeRecorder: TypeAlias = Callable[[Stage, int], Recorder | None]

_CAUSES = "A function or the data behind it has changed, or a function is not deterministic"


def verify(
    stage: Stage,
    scope: Scope,
    ctx: Context,
    saved: Scope,
    state: Snapshot,
    witness: Witness | None,
    position: int,
    make: MakeRecorder,
) -> Witness | None:
    """The witness for later states. If the saved one no longer holds, `ctx.restore.unseen` says so."""
    restore = ctx.restore
    same = scope.packed == saved.packed
    changes = [] if same else list(differences(locate(saved.node, state, ctx.epoch), scope.node, scope.stages()))
    if not restore.adapt and any(each.severity is not Severity.FUNCTION for each in changes):
        return None  # The restore is about to be refused.
    unchecked = None if changes else witness
    if not restore.verify:
        return unchecked
    needs_a_new_one = restore.adapt and changes and position
    if not (witness or needs_a_new_one) or not (recorder := make(stage, witness.epoch if witness else ctx.epoch[0])):
        return None

    of_this_stage = witness if witness and witness.stage == recorder.number else None
    now, problem = None, ""
    try:
        now = _rehearse(stage, ctx, recorder, of_this_stage.length if of_this_stage else position)
    except CannotCheckError:
        return unchecked
    except SetupError:
        raise
    except Exception as error:
        problem = f"making the run's first elements again raised {type(error).__name__}({show(str(error))})"
    if not problem and of_this_stage and _differs(of_this_stage, now, bool(changes)):
        op = scope.stages()[recorder.number].op
        problem = f"the first elements of stage {recorder.number} {op} differ from the saved run's"

    unexplained = problem and witness and (same or _is_unchanged(saved.node, scope.node, witness.stage))
    if unexplained and not (restore.adapt and _parts_read_other_files(scope, saved, state)):
        _report(problem, stage, restore)
    if now and now.length < recorder.steps and (restore.adapt or changes or restore.unseen):
        # The run may no longer give what a fresh start would, so it must not add to the witness.
        try:
            return _rehearse(stage, ctx, recorder, recorder.steps)
        except Exception:
            return None
    return now


def _differs(witness: Witness, now: Witness | None, has_changed: bool) -> bool:
    if now and now.length == witness.length:
        return not witness.agrees_with(now)
    return not has_changed  # Another batch size explains another count.


def _report(problem: str, stage: Stage, restore: Restore) -> None:
    restore.unseen = problem
    # With adapt=True the operators' rules warn about an edited function, but no rule covers a source's own objects.
    if not restore.adapt or any(each.data.is_opaque(each) for each in stage.walk()):
        restore.warnings.append(
            f"{problem}. {_CAUSES}. The run goes on from the saved position. To skip this check, pass verify=False."
        )


def _rehearse(stage: Stage, ctx: Context, recorder: Recorder, count: int) -> Witness | None:
    recorder.is_check = True
    witness, steps = None, min(count, recorder.steps)
    ctx = recorder.added_to(ctx._replace(restore=Restore(run=ctx.restore.run), epoch=(recorder.epoch,)))
    with _generators_kept(), closing(ctx.open(stage)) as cursor:
        for _ in range(steps or 1):
            if (element := next(cursor.elements, END)) is END:
                return witness and witness._replace(length=steps)  # The digest shows that it ended early.
            witness = recorder.after(witness, element)
    return witness


@contextmanager
def _generators_kept() -> Iterator[None]:
    """The check must not use up draws that the program, or a generator function's replay, counts on."""
    kept: list[tuple[Callable[[Any], Any], Any]] = [(random.setstate, random.getstate())]
    if numpy := sys.modules.get("numpy.random"):
        kept.append((numpy.set_state, numpy.get_state(legacy=False)))
    if torch := sys.modules.get("torch"):
        kept.append((torch.set_rng_state, torch.get_rng_state()))
    try:
        yield
    finally:
        for put_back, state in kept:
            put_back(state)


def _parts_read_other_files(scope: Scope, saved: Scope, state: Snapshot) -> bool:
    """Changed files explain why the first elements differ. Only the parts built in this process are looked at."""
    for pair in pairs(locate(saved.node, state, ()), scope.node):
        for number, part in getattr(scope.stages()[pair.node.number], "built", {}).items():
            if number in pair.saved.inners:
                found = differences(locate(pair.saved.inners[number][0].node, None, ()), Scope(part).node)
                if any(each.station.node.operator.data.in_files for each in found):
                    return True
    return False


def _is_unchanged(saved: Node, new: Node, number: int) -> bool:
    """Whether the two descriptions are alike up to a stage, so that nothing in them explains other elements there."""
    before, after = (next((node for node in root.walk() if node.number == number), None) for root in (saved, new))
    if before is None or after is None or any(differences(locate(before, None, ()), after)):
        return False
    return (
        len({content_digest([without_added(node.compared) for node in last.walk()]) for last in (before, after)}) == 1
    )

"""Opening a whole pipeline, outermost or inner, at a saved position: compare, adapt if asked, then replay."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

from ckptds.common.sharing import apart
from ckptds.errors import MismatchError
from ckptds.kernel.changes import REBUILD, Accepted, Change, Effect
from ckptds.kernel.context import Context, Restore
from ckptds.kernel.cursor import Cursor
from ckptds.kernel.description import Scope, Switches
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.positions import shows_files
from ckptds.kernel.replay import FAILED_REPLAY
from ckptds.kernel.stage import Stage
from ckptds.kernel.stations import locate
from ckptds.restoring.diff import Difference, Pair, Severity, differences, judged, noted_changes, pairs
from ckptds.restoring.switches import extended, has_run_out, renumbered, saved_switches, still_needed

Opener: TypeAlias = Callable[[Context, Stage, Snapshot], Cursor[Any]]

_EDITS = (Severity.FUNCTION, Severity.STAGES)


def open_inner(
    owner: Stage,
    index: int,
    scope: Scope,
    ctx: Context,
    saved: tuple[Scope, Snapshot] | None,
    opener: Opener = Context.open,
) -> tuple[Scope, Cursor[Any]]:
    """Open `owner`'s inner dataset number `index`, through `opener` if it is to run elsewhere."""
    opener = partial(apart, opener)  # A replay runs the user's functions, and they must see files as they are.
    scope.prepare()
    if saved is None:
        return scope, opener(ctx, ctx.planned(scope.plan), None)
    return reopen(scope, ctx, *saved, opener=opener, where=f"in dataset {index} of {owner.op}, ")


def keyed_apart(ctx: Context, owner: Stage, index: int) -> Context:
    """The context in which `owner`'s inner dataset number `index` draws other random numbers than its siblings."""
    return ctx._replace(inner_path=(*ctx.inner_path, (*owner.facts.lineage, index)))


def reopen(
    scope: Scope, ctx: Context, saved: Scope, state: Snapshot, *, opener: Opener = Context.open, where: str = ""
) -> tuple[Scope, Cursor[Any]]:
    """Open the live pipeline `scope` at a snapshot that `saved` made. Returns the scope for later snapshots too."""
    restore = ctx.restore
    if scope.packed == saved.packed and not restore.adapt:
        return scope, opener(ctx, ctx.planned(scope.plan), state)
    station = locate(saved.node, state, ctx.epoch)
    matched = pairs(station, scope.node)
    new = scope.node
    knows_functions = any(node.functions for node in saved.node.walk())
    if where and not (restore.adapt and knows_functions):  # The function that made this dataset answers for them.
        station, new = locate(saved.node.without_functions(), state, ctx.epoch), new.without_functions()
    found = list(differences(station, new, scope.stages()))
    _refuse(found, restore.adapt, where)
    restore.files_differ |= any(each.station.node.operator.data.in_files for each in found)
    if restore.adapt and restore.unseen and not where:
        found += _possible_edits(matched, scope, f", since {restore.unseen}")
    elif where and restore.adapt and (restore.unseen or (restore.remade and not knows_functions)):
        possible = _possible_edits(matched, scope, " with the function that makes the dataset")
        found += [each for each in possible if each.accepted.effect is not Effect.VALUES]
    if where:
        restore.inner += [(where + each.text, each.accepted.effect) for each in found]
    switches = saved_switches(saved)
    if restore.adapt:
        switches = still_needed(switches, locate(saved.node, state, ctx.epoch, oldest=True))
    edits = [each for each in found if each.severity in _EDITS]
    noted = list(noted_changes(matched))
    causes = [each.text for each in edits] + [text for text, _ in noted]
    attempts = _attempts(switches, found, edits, restore, bool(noted))
    ends_lossy = attempts[-1][1]
    before = restore.edit, restore.remade, restore.lossy, restore.inner
    for number, (switches, lossy) in enumerate(attempts, 1):
        switched = scope.switched(renumbered(switches, matched))
        restore.edit = where + causes[0] if causes else restore.edit
        restore.remade = any(each.station.has(Kind.INNERS, Kind.PARTS) for each in edits)
        restore.lossy, restore.inner = lossy, []
        try:
            cursor, inner = opener(ctx, ctx.planned(switched.plan), state), restore.inner
            break
        except FAILED_REPLAY:
            if number < len(attempts):
                continue
            if ends_lossy or not restore.adapt or not _may_be_due_to_files(saved, state, restore):
                raise
            ends_lossy = True
            attempts.append((attempts[0][0], True))
            causes = [each.text for each in found if each.station.node.operator.data.in_files]
            causes.append("a file or a function has changed")
        finally:
            restore.edit, restore.remade, restore.lossy, restore.inner = before
    try:
        drains = [each for each in found if has_run_out(each)] if number > 1 and not lossy else []
        if drains and where:  # Only the outermost iterator can pick the stream up again after buffers have drained.
            raise MismatchError(
                f"cannot restore: {where}{drains[0].text}, and a buffer there has already seen the old end. "
                "Adapt from a state saved earlier or later."
            )
        _bear_inner(inner, matched, restore, where)
    except BaseException:
        cursor.close()
        raise
    _report(found, drains, causes[0] if lossy and causes else "", lossy, restore, where)
    for text, risk in noted:
        if risk:
            _warn(restore, where, f"{text}. {risk}.")
    return switched, cursor


def _may_be_due_to_files(saved: Scope, state: Snapshot, restore: Restore) -> bool:
    """Whether a replay may have failed because a file has changed. That need not show in any description."""
    if any(effect not in (Effect.VALUES, Effect.DOUBT) for _, effect in restore.inner):
        return False
    return shows_files(saved) or shows_files(state)


def _attempts(
    switches: Switches, found: list[Difference], edits: list[Difference], restore: Restore, noted: bool
) -> list[tuple[Switches, bool]]:
    """The switches to try, in order, each with whether a stage may drop what it held."""
    if not restore.adapt:
        return [(extended(switches, [each for each in found if each.severity is Severity.AHEAD], defer=False), False)]
    at_once, deferred = (extended(switches, found, defer=defer) for defer in (False, True))
    attempts = [(at_once, False)]
    if any(map(has_run_out, found)):
        attempts.append((deferred, False))
    # An edited function that makes datasets explains a difference inside them, but not another dataset altogether.
    if noted or restore.edit or any(each.severity is Severity.STAGES or not each.station.inners for each in edits):
        attempts.append((at_once, True))
    return attempts


def _possible_edits(matched: list[Pair], scope: Scope, reason: str) -> Iterator[Difference]:
    """An edit of each function, for when something has changed and no fingerprint says what."""
    stages = scope.stages()
    for pair in matched:
        stage = stages[pair.node.number]
        for name in stage.fingerprints:
            own = stage.accept(Change(name, pair.saved, pair.node, stage))
            text = f"the {name} of {pair.node.name} may have changed{reason}"
            found = judged(pair, Severity.FUNCTION, text, REBUILD, own)
            if found.severity is Severity.FUNCTION:
                yield found


def _bear_inner(inner: list[tuple[str, Effect]], matched: list[Pair], restore: Restore, where: str) -> None:
    """Ask the stages downstream of inner datasets about the changes inside those."""
    firsts = {effect: text for text, effect in reversed(inner)}
    for pair in matched:
        for effect, text in firsts.items() if pair.saved.inners else ():
            own = Accepted(Effect.TAIL if effect is Effect.LENGTH else effect)
            found = judged(pair, Severity.ARGUMENT, text, REBUILD, own)
            _refuse([found], True, where)
            if found.accepted.risk:
                _warn(restore, where, f"{text}. {found.accepted.risk}.")
            if where:
                restore.inner.append((where + text, found.accepted.effect))


def _refuse(found: list[Difference], adapt: bool, where: str) -> None:
    fatal = [each for each in found if each.severity is Severity.FATAL]
    deliberate = [each for each in found if each.severity not in (Severity.FUNCTION, Severity.AHEAD)]
    if fatal:
        raise MismatchError(f"cannot restore: {where}{fatal[0].text}. {fatal[0].way_out}, or start a new run.")
    if deliberate and not adapt:
        first = deliberate[0]
        raise MismatchError(
            f"cannot restore: {where}{first.text}. {first.way_out}, or pass adapt=True to accept the change."
        )


def _report(
    found: list[Difference], drains: list[Difference], cause: str, lossy: bool, restore: Restore, where: str
) -> None:
    if not restore.adapt:
        for each in found:
            if each.severity is Severity.AHEAD:
                restore.changes.append(where + each.text)
                if each.accepted.risk:
                    _warn(restore, where, f"{each.text}. {each.accepted.risk}.")
            else:
                _warn(restore, where, f"{each.text}. The run goes on from the saved position.")
        return
    restore.changes += [where + each.text for each in found]
    edits = [each for each in found if each.downstream.buffered and each.severity in _EDITS]
    if edits or lossy:
        cause = edits[0].text if edits else cause or "a function has changed"
        _warn(
            restore,
            where,
            f"{cause}. A buffer lies downstream, so a buffer's worth of elements may repeat or be missed.",
        )
    waiting = set()
    for each in found:
        if each.accepted.risk:
            _warn(restore, where, f"{each.text}. {each.accepted.risk}.")
        ended = each.station.status == "finished" and each.accepted.lengthens
        drained = each.downstream.goes_on and any(each is other for other in drains)
        if (ended or drained) and each.station.node.number not in waiting:
            waiting.add(each.station.node.number)
            _warn(restore, where, f"{each.text}. That stage has ended, so the change waits for its next epoch.")


def _warn(restore: Restore, where: str, text: str) -> None:
    """Once, though it may hold for each of many inner datasets."""
    if not any(other.endswith(text) for other in restore.warnings):
        restore.warnings.append(where + text)

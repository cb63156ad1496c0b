"""Opening a whole pipeline, outermost or inner, at a saved position: compare, adapt if asked, then replay."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ckptds.core.context import Context, Path, Switch
from ckptds.core.cursor import Cursor
from ckptds.core.description import Scope, Switches
from ckptds.core.diff import Difference, Severity, differences
from ckptds.core.layout import Snapshot
from ckptds.core.reading import Station, locate
from ckptds.core.stage import Stage
from ckptds.errors import CorruptBlobError, MismatchError

Opener: TypeAlias = Callable[[Context, Snapshot], Cursor[Any]]

_AFTER_ALL = 2**63
_EDITS = (Severity.FUNCTION, Severity.STAGES)


def open_inner(
    owner: Stage,
    index: int,
    stage: Stage,
    ctx: Context,
    saved: tuple[Scope, Snapshot] | None,
    opener: Opener | None = None,
) -> tuple[Scope, Cursor[Any]]:
    """Open `owner`'s inner dataset number `index`: `stage`, through `opener` if it is to run elsewhere."""
    ctx = ctx._replace(place=(*ctx.place, (*owner.lineage, index)), switches={}, path=())
    scope = Scope(stage)
    scope.prepare()
    if saved is None:
        return scope, (opener or stage.open)(ctx, None)
    return reopen(scope, opener or stage.open, ctx, *saved, where=f"in dataset {index} of {owner.op}, ")


def reopen(
    scope: Scope, opener: Opener, ctx: Context, saved: Scope, state: Snapshot, where: str = ""
) -> tuple[Scope, Cursor[Any]]:
    """Open the live pipeline `scope` at a snapshot that `saved` made. Returns the scope for later snapshots too."""
    restore = ctx.restore
    found: list[Difference] = []
    if scope.packed != saved.packed:
        found = list(differences(locate(saved.node, state, ctx.epoch), scope.node))
        _refuse(found, restore.adapt, where)
    switches = _checked(saved)
    edits = [each for each in found if each.severity in _EDITS]
    edited = restore.edited or bool(edits)
    # An edited function that makes datasets explains a difference inside them, but not another dataset altogether.
    may_drop = restore.edited or any(each.severity is Severity.STAGES or not each.station.inners for each in edits)
    plans = [(switches, False)]
    deferred = None
    if restore.adapt:
        switches = _still_needed(switches, locate(saved.node, state, ctx.epoch, oldest=True))
        at_once, deferred = (_extended(switches, found, defer=defer) for defer in (False, True))
        plans = [(at_once, False)] + [(deferred, False)] * (deferred != at_once) + [(at_once, True)] * may_drop
    before = restore.edited, restore.lossy
    for attempt, (switches, lossy) in enumerate(plans, 1):
        restore.edited, restore.lossy = edited, lossy
        try:
            cursor = opener(ctx._replace(switches=switches), state)
            break
        except MismatchError:
            if attempt == len(plans):
                raise
        finally:
            restore.edited, restore.lossy = before
    drains = [each for each in found if attempt > 1 and switches is deferred and _has_run_out(each)]
    if drains and where:  # Only the outermost iterator can pick the stream up again after buffers have drained.
        cursor.close()
        raise MismatchError(
            f"cannot restore: {where}{drains[0].text}, and a buffer there has already seen the old end. "
            "Adapt from a state saved earlier or later."
        )
    _report(found, drains, lossy, ctx, where)
    return scope.switched(switches), cursor


def undeferred(scope: Scope) -> Scope | None:
    """The scope with its deferred switches in force, if it has any. For use once the stream has ended."""
    if not any(switch.deferred for found in scope.switches.values() for switch in found):
        return None
    return scope.switched(
        {path: tuple(s._replace(deferred=False) for s in found) for path, found in scope.switches.items()}
    )


def _refuse(found: list[Difference], adapt: bool, where: str) -> None:
    fatal = [each for each in found if each.severity is Severity.FATAL]
    deliberate = [each for each in found if each.severity is not Severity.FUNCTION]
    if fatal:
        raise MismatchError(f"cannot restore: {where}{fatal[0].text}. {fatal[0].way_out}, or start a new run.")
    if deliberate and not adapt:
        first = deliberate[0]
        raise MismatchError(
            f"cannot restore: {where}{first.text}. {first.way_out}, or pass adapt=True to accept the change."
        )


def _report(found: list[Difference], drains: list[Difference], lossy: bool, ctx: Context, where: str) -> None:
    restore = ctx.restore
    if not restore.adapt:
        restore.warnings += [f"{where}{each.text}. The run goes on with the new function." for each in found]
        return
    restore.changes += [where + each.text for each in found]
    edits = [each for each in found if each.downstream.buffered and each.severity in _EDITS]
    if edits or lossy:
        cause = where + (edits[0].text if edits else "a function has changed")
        restore.warnings.append(
            f"{cause}. A buffer lies downstream, so a buffer's worth of elements may repeat or be missed."
        )
    for each in found:
        pinned_by, op = each.downstream.pinned_by, each.station.node.op
        if each.severity is Severity.FUNCTION and pinned_by and op not in ("map", "random_map"):
            risk = f"{pinned_by.name} goes by index, so if other elements get through, some may repeat or be missed"
            restore.warnings.append(f"{where}{each.text}. {risk}.")
        ended = each.station.status == "finished" and _argument(each) == "count"
        if ended or (each.downstream.goes_on and any(each is other for other in drains)):
            restore.warnings.append(
                f"{where}{each.text}. That stage has ended, so the change waits for its next epoch."
            )


def _argument(difference: Difference) -> str | None:
    """The adaptable argument that has changed, if that is the difference."""
    adaptable = difference.station.node.operator.adaptable
    return adaptable[0] if adaptable and difference.severity is Severity.ARGUMENT else None


def _has_run_out(difference: Difference) -> bool:
    """Whether the stage may have ended under its old argument, and may have more under the new one."""
    station, argument = difference.station, _argument(difference)
    if station.status != "running" or not difference.downstream.buffered:
        return False
    old: Any = station.node.arguments.get(argument or "")
    if argument == "weights":
        return any(each.status == "finished" for each in station.inputs.values())
    return argument == "count" and type(old) is int and 0 <= old <= _clock(station)[-1]


def _clock(station: Station) -> tuple[int, ...]:
    if station.status == "running":
        assert station.node.operator.adaptable
        return (*station.epoch, station.progress[station.node.operator.adaptable[1]])
    return (*station.epoch, _AFTER_ALL) if station.status == "finished" else station.epoch


def _adaptable(station: Station, path: Path = ()) -> Iterator[tuple[Path, Station]]:
    if station.node.operator.adaptable:
        yield path, station
    for key, each in station.inputs.items():
        yield from _adaptable(each, (*path, key) if key is not None or station.node.operator.adaptable else path)


def _checked(saved: Scope) -> Switches:
    """The saved switches, with each old value checked as the argument itself would be."""
    if not saved.switches:
        return {}
    stations = dict(_adaptable(locate(saved.node, None, ())))
    try:
        return {
            path: tuple(s._replace(old=stations[path].node.operator.check_adaptable(s.old)) for s in found)
            for path, found in saved.switches.items()
            if found
        }
    except (KeyError, TypeError, ValueError, OverflowError):
        raise CorruptBlobError("the state's record of an adapted argument is malformed.") from None


def _still_needed(switches: Switches, oldest: Station) -> Switches:
    """Without the switches that no replay can reach any more."""
    clocks = {path: _clock(station) for path, station in _adaptable(oldest)}
    kept = {
        path: tuple(s for s in found if s.deferred or s.boundary > clocks[path]) for path, found in switches.items()
    }
    return {path: found for path, found in kept.items() if found}


def _extended(switches: Switches, found: list[Difference], *, defer: bool) -> Switches:
    """With a switch for each changed argument, so that replays up to the saved position use the old value."""
    extended = dict(switches)
    for each in found:
        if (argument := _argument(each)) and each.downstream.buffered:
            try:
                old = each.station.node.operator.check_adaptable(each.station.node.arguments[argument])
            except (KeyError, TypeError, ValueError):
                raise CorruptBlobError(f"the state's description of {each.station.node.name} is malformed.") from None
            path, switch = each.downstream.path, Switch(_clock(each.station), old, defer and _has_run_out(each))
            extended[path] = (*extended.get(path, ()), switch)
    return extended

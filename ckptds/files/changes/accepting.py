"""What `adapt=True` makes of changed files: the old list holds to the end of the pass, without those that are gone."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from ckptds.files.changes.finding import UNREADABLE, ListChange, is_unchanged, list_change
from ckptds.files.changes.history import Step, short_names
from ckptds.files.changes.lengths import old_lengths, read_sums
from ckptds.files.changes.old_lists import ages
from ckptds.kernel.changes import Accepted, Change, Effect, Refusal, Switch
from ckptds.kernel.data import Arguments
from ckptds.kernel.indexing import Indexed
from ckptds.kernel.layout import Kind
from ckptds.kernel.positions import counts_of
from ckptds.kernel.stage import Stage
from ckptds.kernel.stations import AFTER_ALL, Station
from ckptds.ops.batching import Batching
from ckptds.ops.cache import Cache
from ckptds.ops.counting import Shard
from ckptds.ops.repeating import Repeat
from ckptds.ops.splitting import IndexSplit, StreamSplit
from ckptds.plans.old_files.endings import endings
from ckptds.plans.old_files.routes import Clock, Route, end_of, route

_KEEP_THE_LIST = 'Exclude any new files, and bring back those that are gone. For a damaged one, pass on_error="skip"'
_LOOKALIKES = (
    "Files in different folders share a name, so the old list is a guess. If it is wrong, some elements may repeat or "
    "be missed in this pass"
)
_OTHER_PARTS = (
    "The parts of {} keep their elements only where they are restored. Another part that starts afresh, as a "
    "validation set often does, would be cut from the data as it is now, and overlap this one. Restore it from the "
    "same checkpoint and do not reset() it, or build it on the files and arguments that the run began with"
)
_NOT_FOUND = (
    "The old list could not be worked out from this one. Name any deleted files in exclude=, give new files a later "
    "time than the old ones (as with touch) or exclude them, keep the order of the rest, and pass adapt=True"
)


def accept_files(change: Change) -> Accepted | Refusal:
    stage: Any = change.stage
    if stage is None:
        return Accepted(Effect.DOUBT)
    old = change.saved.node.arguments
    if (found := list_change(change)) is None:
        return Refusal(_NOT_FOUND if len(stage.paths) > 1 or "files" in old else "")
    # An index leaves bad records no place under on_error="skip". In the pass in progress they keep theirs.
    with_bad = {stage.paths[n] for n in getattr(stage, "skipped_records", ())} if "on_error" not in old else set()
    begins_skipping = bool(with_bad)
    lengths, risk = _lengths(stage.unskipped if begins_skipping else stage, old, found, with_bad)
    risk = risk or ("" if found.is_certain else _LOOKALIKES)
    if not (found.new or found.gone or lengths):
        return Accepted(_effect_of_a_repair(stage), risk=risk)
    stations, words = [change.saved, *change.downstream], found.words(stage.paths)
    operators = [station.node.operator for station in change.downstream]
    way = route(type(stage), operators, ["measure" in station.node.functions for station in change.downstream])
    shrinks = bool(found.gone) or any(length > _length_today(stage, found, n) for n, length in lengths.items())
    places_kept = not found.deleted or isinstance(stage, Indexed)
    for number, station in enumerate(stations):
        lost = shrinks and _is(station, StreamSplit) and not (places_kept and number <= way.reach and not way.late)
        if lost or _is(station, Cache):
            return Refusal(f"That would change which element is which for {station.node.name}. {_KEEP_THE_LIST}", words)
    boundary, since = _clocks(stations, way)
    gone = [found.old[number] for number in found.gone]
    names = short_names(gone, stage.paths.unexcluded)
    step = Step(_ranges(found.new), dict(zip(found.gone, names, strict=True)), lengths, since, begins_skipping)
    switches = [(change.saved, "paths", Switch(boundary, tuple(step)))]
    switches += endings(change.downstream, names) if gone and stage.yields_paths else []
    risk = risk or next(_risks(stations, way, found, shrinks), "")
    if split := next((each for each in stations if _is(each, IndexSplit, StreamSplit)), None):
        risk = f"{risk}. " * bool(risk) + _OTHER_PARTS.format(split.node.name)
        risk += ", with ignore_errors() after it for bad records" * _is(split, IndexSplit)
    if words and any(_is(station, Shard) for station in stations) and any(_is(station, Repeat) for station in stations):
        words += "; until all shards have begun their next pass, two of them may read the same data"
    accepted = Accepted(Effect.DOUBT, switches=tuple(switches), risk=risk, words=words, way_out=found.way_out)
    if begins_skipping and not words and is_unchanged(stage.unskipped, found.old, old):
        accepted = accepted._replace(lies_ahead=True)
    is_edited = any(operator.divides for operator in operators) and not is_unchanged(stage, found.old, old)
    if is_edited and not isinstance(stage, Indexed):
        return accepted  # Nothing says how many records the files had.
    if shrinks or is_edited:
        return accepted._replace(spares=way.reach)
    return accepted._replace(effect=Effect.VALUES, spares=len(operators))


def _effect_of_a_repair(stage: Stage) -> Effect:
    """Nothing says how many records a file had that is read in sequence."""
    return Effect.VALUES if isinstance(stage, Indexed) else Effect.DOUBT


def _is(station: Station, *operators: type[Stage]) -> bool:
    return issubclass(station.node.operator, operators)


def _clocks(stations: list[Station], way: Route) -> tuple[Clock, Clock]:
    """When the new list takes over, and when the files that are gone went."""
    place = way.reach if way.late else way.position
    since = _clock(stations[place])
    if any(_is(station, StreamSplit, IndexSplit) for station in stations):  # A split is the same in every epoch.
        return end_of(()), () if any(_is(station, StreamSplit) for station in stations) else since
    own, after = stations[way.position], stations[way.position + 1 :]
    if own.status != "waiting":
        return end_of(own.epoch), since
    if any(each.node.operator.divides for each in stations) and any(each.status == "running" for each in after):
        # Another shard may have begun this pass.
        unbegun = sum(station.has(Kind.PASSES) and station.status == "waiting" for station in after)
        return end_of((*own.epoch, *(0,) * unbegun)), since
    return own.epoch, since


def _clock(station: Station) -> Clock:
    if station.status != "running":
        return station.epoch if station.status == "waiting" else (*station.epoch, AFTER_ALL)
    counts = tuple(counts_of(station.state))
    return *station.epoch, *((counts[0], counts[-1]) if "file" in station.progress else counts)


def _risks(stations: list[Station], way: Route, found: ListChange, shrinks: bool) -> Iterator[str]:
    repeats = False
    for number, station in enumerate(stations):
        name = station.node.name
        if found.new and _is(station, IndexSplit, StreamSplit):
            yield f"New files are not read in this run, since they would move elements between the parts of {name}"
        elif shrinks and number < way.position and _is(station, Batching):
            yield f"A batch of {name} that has an element of such a file is left out whole in this pass"
        elif repeats and station.node.operator.divides and station.status == "running":
            yield f"{name} comes after a repeat, so if the shards stand in different passes, they overlap from now on"
        repeats |= number > way.position and _is(station, Repeat)


def _ranges(numbers: list[int]) -> list[tuple[int, int]]:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [(run[0], run[-1] + 1) for run in runs]


def _length_today(stage: Any, found: ListChange, number: int) -> int:
    return 0 if number in found.gone else int(stage.lengths[stage.paths.index(found.old[number])])


def _lengths(stage: Any, old: Arguments, found: ListChange, also: set[str]) -> tuple[dict[int, int], str]:
    """For random access: the old lengths that today's list does not give and those of `also`, and a risk."""
    if stage.yields_paths or not issubclass(type(stage), Indexed):
        return {}, ""
    today = dict(zip(stage.paths, stage.lengths, strict=True))
    now: list[int | None] = [today.get(path) for path in found.old]
    for number in set(found.gone) - set(found.deleted):
        with suppress(*UNREADABLE):
            [now[number]] = stage.over([found.old[number]]).lengths
    sums = read_sums(old.get("lengths")) or [
        count for count in [old.get("elements")] if type(count) is int and count >= 0
    ]
    lengths, is_certain = old_lengths(sums, now, found.gone)
    if "lengths" not in old and len(now) > len(sums):  # Format 1 has no more than a total.
        is_certain = is_unchanged(stage, found.old, old) or (None not in now and _is_as_long(stage, found, old, sums))
    elif not is_certain:
        times = ages(stage.paths)
        newest = sorted(range(len(now)), key=lambda n: (n not in found.gone, -times.get(found.old[n], 0)))
        lengths, is_certain = old_lengths(sums, now, newest)
    resized = {n: length for n, length in enumerate(lengths) if n not in found.gone and length != now[n]}
    risk = ""
    if not is_certain:
        risk = "The state does not say how long each file was, so in this pass some elements may repeat or be missed"
    elif any(length > today[found.old[n]] or not stage.grows_at_the_end for n, length in resized.items()):
        risk = "A file has another length, so in this pass some of its own elements may repeat or be missed"
    noted = [*found.gone, *(number for number, path in enumerate(found.old) if path in also)]
    return resized | {number: lengths[number] for number in noted}, risk


def _is_as_long(stage: Any, found: ListChange, old: Arguments, sums: list[int]) -> bool:
    then = stage.over(found.old)
    return [sum(then.lengths)] == sums if sums else stage.data.identify(then).get("bytes", -1) == old.get("bytes")

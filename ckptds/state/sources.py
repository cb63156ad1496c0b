"""How much each source of a mixture has given, read from a snapshot and its description alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptds.common.messages import table
from ckptds.kernel.context import Key
from ckptds.kernel.inputs import Given
from ckptds.kernel.layout import Kind
from ckptds.kernel.stations import Station, locate
from ckptds.ops.choosing import CHOICES
from ckptds.state.epochs import epochs_read

_MOST_SOURCES = 100


class SourceStats(NamedTuple):
    """What one source has given in the present epoch of its mixture.

    Attributes:
        elements: How many. None if the state does not say: it is of release 0.1.0, or the whole mixture has ended.
        measure: The sum of the mixture's `measure` over those elements, or None if it has none.
        epochs: How many times the source's data has been read. It is an int if the state shows only whole passes.
        share: Its part of all that the mixture has given: of the measure if there is one, or else of the elements.
        mixture_epoch: The mixture's own epoch, if it is repeated. The counts start from 0 in each.
    """

    elements: int | None
    measure: int | float | None
    epochs: int | float
    share: float | None = None
    mixture_epoch: int = 0


def sources_at(station: Station, lengths: Mapping[int, int] = {}) -> dict[str | int, SourceStats]:
    """By name, or by place in a list. `lengths` are those of stages, by number, that a live pipeline can add."""
    parts: defaultdict[tuple[tuple[Key, ...], int], list[SourceStats]] = defaultdict(list)
    for names, number, source in _sources(station, (), lengths):
        parts[names, number].append(source)
    joined = {place: _joined(each) for place, each in parts.items()}
    totals: defaultdict[tuple[tuple[Key, ...], int], float] = defaultdict(int)
    for (names, number), source in joined.items():
        totals[names[:-1], number] += _amount(source) or 0
    found: dict[str | int, SourceStats] = {}
    for (names, number), source in joined.items():
        if (amount := _amount(source)) is not None and (total := totals[names[:-1], number]):
            source = source._replace(share=amount / total)
        name = names[0] if len(names) == 1 and names[0] is not None else "/".join(map(str, names))
        found[f"{name} (stage {number})" if name in found else name] = source
    return found


def _amount(source: SourceStats) -> float | None:
    return source.elements if source.measure is None else source.measure


def _sources(
    station: Station, names: tuple[Key, ...], lengths: Mapping[int, int]
) -> Iterator[tuple[tuple[Key, ...], int, SourceStats]]:
    if station.status == "indexed":  # Behind a cache, nothing has a position.
        return
    mixes = station.has(Kind.COUNTED_INPUTS)
    for key, source in station.inputs.items():
        if mixes and not (key == CHOICES and station.node.op == "choose_from_datasets"):
            elements, measure = _given(station, key)
            epochs = epochs_read(source, elements, lengths)
            yield (*names, key), station.node.number, SourceStats(elements, measure, epochs, None, _epoch(station))
        yield from _sources(source, (*names, key) if mixes else names, lengths)
    # An `interleave` forgets the inner datasets that have ended, so sums over those that are open would mislead.
    for scope, snapshot in () if station.inputs else station.inners.values():
        yield from _sources(locate(scope.node, snapshot, station.epoch), names, {})


def _given(mixture: Station, key: Key) -> Given:
    if mixture.status == "finished":
        return Given(None, None)
    elements, measure = mixture.given.get(key, Given(0, None))
    return Given(elements, 0 if elements == 0 and "measure" in mixture.node.functions else measure)


def _epoch(station: Station) -> int:
    return next((number for number in reversed(station.epoch) if number), 0)


def _joined(parts: list[SourceStats]) -> SourceStats:
    """One source in several parts of `partitioned`."""
    if len(parts) == 1:
        return parts[0]
    elements, measures = [each.elements for each in parts], [each.measure for each in parts]
    epochs = [each.epochs for each in parts]
    return SourceStats(
        None if None in elements else sum(filter(None, elements)),
        None if None in measures else sum(filter(None, measures)),
        min(epochs) if int in map(type, epochs) else sum(epochs) / len(epochs),
        mixture_epoch=max(each.mixture_epoch for each in parts),
    )


def source_lines(sources: Mapping[str | int, SourceStats]) -> list[str]:
    """A table for people."""
    measured = any(each.measure is not None for each in sources.values())
    rows = [["source", "elements", *["measure"] * measured, "share", "epochs"]]
    for name, each in sources.items():
        share = "-" if each.share is None else f"{each.share:.1%}"
        epochs = f"{each.epochs:,}+" if type(each.epochs) is int else f"{each.epochs:,.2f}"
        rows.append([str(name), _figure(each.elements), *[_figure(each.measure)] * measured, share, epochs])
    lines = table(rows, _MOST_SOURCES)
    if epoch := max((each.mixture_epoch for each in sources.values()), default=0):
        lines.append(f"The mixture is in its epoch {epoch:,}. These counts leave out its earlier epochs.")
    return lines


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if type(value) is int else f"{value:,.1f}"

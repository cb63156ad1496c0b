"""Finding the list of files that a state was saved with, of which the state has only digests.

Likely lists are made from today's by putting back files that are excluded or deleted, and by leaving out new ones.
"""

import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from heapq import heappop, heappush
from itertools import chain, combinations, islice, pairwise
from typing import Any, TypeVar

from ckptds.files.identity import exclusion_hash, missing_name, names_digest
from ckptds.storage.excluding import Exclusions
from ckptds.storage.paths import Files
from ckptds.storage.urls import base_name, shown

T = TypeVar("T")

UNKNOWN_NAME = "(a deleted file)"

_MOST_NAMES = 20_000_000
"""How many names are hashed in all before the search gives up."""
_TALLY_COST = 8
_MOST_TRIES = 20_000
_MOST_STARTS = 256
_FIRST_TRIES = 2
_WIDEST_GAP = 64


def beside(path: str, name: str) -> str:
    """The path of a file `name` in the folder of `path`."""
    head, found, tail = path.rpartition("/" + base_name(path))
    return f"{head}/{name}{tail}" if found else name


def placed(paths: Sequence[str], name: str) -> str:
    """The likely path of a file that is not listed, given the end of that path. It is in one of the listed folders."""
    folder, _, base = shown(name).rpartition("/")
    fitting = (path for path in paths if f"/{shown(path)}".rpartition("/")[0].endswith(f"/{folder.lstrip('/')}"))
    return beside(next(fitting, paths[0]) if folder else paths[0], base)


def old_lists(old: Mapping[str, Any], files: Files, hints: Iterable[str]) -> Iterator[list[str]]:
    """The lists whose names fit the identity `old`, likeliest first. `hints` are names that the state shows.

    There are several only where files in different folders share a name. The name of one deleted file may be unknown.
    """
    count, first = old.get("files", 1), old.get("file")
    if type(count) is not int or type(first) is not str or not 0 < count <= 2 * len(files.unexcluded) + _WIDEST_GAP:
        return
    name_of, times = cache(base_name), cache(lambda: ages(files))
    starts = list(islice(_starts(files, count, [first, *hints], old.get("exclusions")), _MOST_STARTS))

    def shortened(length: int, cost: int) -> Iterator[list[str]]:
        tries = _first_ones_most([_without_new(start, len(start) - length, times) for start in starts])
        return islice(tries, min(max(_MOST_NAMES // (count * cost), 8), _MOST_TRIES // cost))

    seen = set()
    for paths in shortened(count, 1):
        fits = name_of(paths[0]) == first and (count == 1 or names_digest(map(name_of, paths)) == old.get("names"))
        if fits and (key := tuple(paths)) not in seen:
            seen.add(key)
            yield paths
    for paths in shortened(count - 1, _TALLY_COST) if count > 1 and "order" in old and not seen else ():
        numbers = list(missing_name(old["order"], list(map(name_of, paths))))
        yield from ([*paths[:number], beside(paths[0], UNKNOWN_NAME), *paths[number:]] for number in numbers)
        if numbers:
            return


def _in_turn(iterators: Iterable[Iterator[T]]) -> Iterator[T]:
    waiting = list(iterators)
    while waiting:
        for iterator in waiting[:]:
            if found := list(islice(iterator, 1)):
                yield found[0]
            else:
                waiting.remove(iterator)


def _first_ones_most(iterators: list[Iterator[T]]) -> Iterator[T]:
    """A few of each, and then the k-th gets one turn for every k² of the first."""
    for iterator in iterators:
        yield from islice(iterator, _FIRST_TRIES)
    waiting = [(1, number, iterator) for number, iterator in enumerate(iterators, 1)]
    while waiting:
        turn, number, iterator = heappop(waiting)
        for item in islice(iterator, 1):
            heappush(waiting, (turn + number**2, number, iterator))
            yield item


def _starts(files: Files, count: int, hints: list[str], old_hashes: Any) -> Iterator[list[str]]:
    """Today's list, with some of the files that it has lost."""
    live, whole = set(files), list(files.unexcluded)
    excluded = [path for path in whole if path not in live]
    guesses = list(_deleted(whole, count, hints))

    def put_back(back: Sequence[str]) -> Iterator[list[str]]:
        kept = live.union(back)
        for deleted in guesses:
            listed = _merged(whole, deleted)
            yield [path for path in listed if path in kept or path in deleted]

    subsets = (combinations(excluded, size) for size in _outside_in(len(excluded)))
    known = set(old_hashes.split()) if type(old_hashes) is str else set()
    earlier = Exclusions([pattern for pattern in files.request[1] if exclusion_hash(pattern) in known])
    yield from put_back(likeliest := tuple(path for path in excluded if path not in earlier))
    others = (back for back in chain.from_iterable(subsets) if back != likeliest)
    yield from _in_turn(map(put_back, islice(others, _MOST_STARTS)))


def _outside_in(most: int) -> list[int]:
    return sorted(range(most + 1), key=lambda size: (min(size, most - size), -size))


def _merged(paths: list[str], deleted: Mapping[str, None]) -> list[str]:
    merged = list(paths)
    for path in deleted:
        merged.insert(bisect(merged, path), path)
    return merged


def _deleted(paths: list[str], count: int, hints: list[str]) -> Iterator[dict[str, None]]:
    """Sets of files that may have been deleted: those that the state names, and those that a numbering lacks."""
    known = {*map(base_name, paths), *paths, ""}
    found = {base_name(name): placed(paths, name) for name in hints if name not in known and "/" not in name}
    in_folders = [path for name in hints if "/" in name and (path := placed(paths, name)) not in known]
    named = [
        *dict.fromkeys(in_folders),
        *(path for name, path in found.items() if name not in map(base_name, in_folders)),
    ]
    gaps = [path for pair in pairwise(_merged(paths, dict.fromkeys(named))) for path in _between(*pair)]
    gaps = gaps[: 4 * _WIDEST_GAP]
    last = max([paths[-1], *named])
    before = paths[-2] if last == paths[-1] and paths[1:] else paths[-1]
    lacking = count - len(paths) - len(named)
    sets = [named, named + gaps, named + gaps + _after(before, last, lacking - len(gaps))]
    sets += [named + _after(before, last, lacking), [], *([*named, gap] for gap in gaps[:16])]
    return map(dict.fromkeys, dict.fromkeys(map(tuple, sets)))


def _numbering(first: str, second: str) -> tuple[str, str, str, str] | None:
    """What comes before the one number in which two paths differ, its two values, and what comes after it."""
    one, other = re.split(r"([0-9]{1,18})", first), re.split(r"([0-9]{1,18})", second)
    places = [place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b]
    if len(one) != len(other) or len(places) != 1 or not places[0] % 2 or first != shown(first):
        return None
    return "".join(one[: places[0]]), one[places[0]], other[places[0]], "".join(one[places[0] + 1 :])


def _between(first: str, second: str) -> list[str]:
    if not (found := _numbering(first, second)):
        return []
    head, low, high, tail = found
    numbers = range(int(low) + 1, int(high))
    return [f"{head}{number:0{len(low)}}{tail}" for number in numbers] if len(numbers) <= _WIDEST_GAP else []


def _after(before: str, last: str, count: int) -> list[str]:
    if not (found := _numbering(before, last)):
        return []
    head, _, high, tail = found
    return [f"{head}{int(high) + 1 + step:0{len(high)}}{tail}" for step in range(min(count, _WIDEST_GAP))]


def ages(files: Files) -> dict[str, float]:
    whole = files.over(files.unexcluded)
    entries = zip(whole, whole.entries() or (), strict=False)
    return {path: entry.modified for path, entry in entries if entry and entry.modified is not None}


def _without_new(paths: list[str], extra: int, find_times: Callable[[], dict[str, float]]) -> Iterator[list[str]]:
    if extra <= 0:
        yield from [] if extra else [paths]
        return
    yield paths[:-extra]
    times = find_times()
    newest = sorted(range(len(paths)), key=lambda number: (times.get(paths[number], 0), number), reverse=True)
    runs = (range(start, start + extra) for start in range(len(paths) - extra))
    for new in _in_turn([_among_first(newest, extra), runs]):
        left_out = set(new)
        yield [path for number, path in enumerate(paths) if number not in left_out]


def _among_first(numbers: list[int], size: int) -> Iterator[Sequence[int]]:
    """Every choice of `size` numbers, those from near the start first: a repaired file is as recent as a new one."""
    for last in range(size - 1, len(numbers)):
        for others in combinations(numbers[:last], size - 1):
            yield (*others, numbers[last])

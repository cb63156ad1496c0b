"""The earlier lists of a source. Each is kept as its few differences from the list that came after it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptds.errors import CorruptBlobError
from ckptds.files.changes.old_lists import placed
from ckptds.kernel.changes import Switch
from ckptds.plans.old_files.routes import Clock
from ckptds.storage.paths import Files
from ckptds.storage.urls import shown

_LARGEST = 2**63
_MALFORMED = "the state's record of an earlier list of files is malformed."


class Step(NamedTuple):
    """The way back from one list to the one before."""

    new: list[tuple[int, int]]
    """Ranges of numbers in the later list."""
    gone: dict[int, str]
    """By number in the earlier list: as much of the path's end as tells it from the others."""
    lengths: dict[int, int]
    """For random access: the elements that a file had, if it is gone or now has another number of them."""
    since: Clock
    """When the files went."""
    had_bad_records: bool
    """For an index: bad records had places in the earlier list, and are skipped in the later one."""

    @classmethod
    def checked(cls, value: Any) -> "Step":
        if type(value) is not tuple or list(map(type, value)) != [list, dict, dict, tuple, bool]:
            raise TypeError
        step = cls(*value)
        if any(type(span) is not tuple or len(span) != 2 for span in step.new):
            raise TypeError
        numbers = [*(n for span in step.new for n in span), *step.gone, *step.lengths, *step.lengths.values()]
        if not all(type(n) is int and 0 <= n < _LARGEST for n in numbers):
            raise ValueError
        if not all(type(name) is str and _is_a_file_name(name) for name in step.gone.values()):
            raise ValueError
        if not all(type(n) is int and n >= 0 for n in step.since):
            raise ValueError
        return step


def _is_a_file_name(name: str) -> bool:
    return "\0" not in name and name.rpartition("/")[2] not in ("", ".", "..")


class OldFile(NamedTuple):
    path: str
    number: int | None
    """In today's list. None if it is gone."""
    since: Clock | None = None
    """When it went."""
    length: int | None = None
    """None stands for the one that it has today."""
    cut: Clock | None = None
    """When it lost whatever it now lacks of that length."""
    skips: Clock | None = None
    """When its bad records began to be skipped."""


def old_list(files: Files, switches: Sequence[Switch], epoch: Clock) -> list[OldFile] | None:
    """The list that holds in an epoch, or None if that is today's."""
    first = next((place for place, switch in enumerate(switches) if switch.boundary > epoch), None)
    if first is None:
        return None
    listed = [OldFile(path, number) for number, path in enumerate(files)]
    for switch in reversed(switches[first:]):
        step = Step(*switch.old)
        new = {number for start, stop in step.new for number in range(start, min(stop, len(listed)))}
        listed = [each for number, each in enumerate(listed) if number not in new]
        for number, path in sorted(_found(files, step.gone).items()):
            listed.insert(number, OldFile(path, None, step.since))
        if not listed or max([*step.gone, *step.lengths], default=0) >= len(listed):
            raise CorruptBlobError(_MALFORMED)
        for number, length in step.lengths.items():
            file = listed[number]._replace(length=length, cut=step.since)
            listed[number] = file._replace(skips=step.since) if step.had_bad_records else file
    if sum(each.length or 0 for each in listed) >= _LARGEST // 2:
        raise CorruptBlobError(_MALFORMED)
    return listed


def _found(files: Files, names: dict[int, str]) -> dict[int, str]:
    """A name from a blob never leads outside the folders of the user's own paths."""
    live, found = set(files), {}
    for depth in {name.count("/") + 1 for name in names.values()}:
        for path in sorted(files.unexcluded, key=live.__contains__, reverse=True):  # An excluded one is the likelier.
            found[_end_of(path, depth)] = path
    return {number: found.get(name) or placed(files, name) for number, name in names.items()}


def _end_of(path: str, depth: int) -> str:
    return "/".join(shown(path).split("/")[-depth:])


def short_names(paths: Sequence[str], among: Sequence[str]) -> list[str]:
    """The ends of some paths, long enough to tell each from all the others."""
    others = set(map(shown, [*among, *paths]))
    for depth in range(1, max((path.count("/") + 2 for path in paths), default=2)):
        names = [_end_of(path, depth) for path in paths]
        wanted = set(names)
        if sum(_end_of(path, depth) in wanted for path in others) == len(wanted):
            break
    return names


def position_in(since: Clock, place: Clock) -> int:
    """The count at which `since` is reached within `place`, which is a clock without its last count."""
    if since[:-1] == place:
        return min(since[-1], _LARGEST - 1)
    return _LARGEST - 1 if since > place else 0

"""How a source's files differ from those that a state was saved with."""

import glob
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from ckptds.common.messages import escaped
from ckptds.errors import CorruptBlobError, DataError
from ckptds.files.changes.old_lists import UNKNOWN_NAME, old_lists
from ckptds.files.identity import NAMES, differing_keys, edited_file
from ckptds.kernel.changes import Change
from ckptds.kernel.data import Arguments
from ckptds.storage.paths import Files
from ckptds.storage.urls import base_name, shown

UNREADABLE = (FileNotFoundError, PermissionError, DataError, CorruptBlobError)
"""What a file that has been taken out of a list may raise."""

_MOST_LOOKALIKES = 32
_MOST_SHOWN = 3


class ListChange(NamedTuple):
    old: list[str]
    new: list[int]
    """Numbers in today's list."""
    gone: list[int]
    """Numbers in the old list."""
    deleted: list[int]
    """Those of `gone` that are not merely excluded."""
    is_certain: bool = True

    @property
    def way_out(self) -> str:
        """To the old list."""
        ways = ["exclude what is new"] * bool(self.new) + ["bring back what is gone"] * bool(self.gone)
        return " and ".join(ways).capitalize()

    def words(self, files: Files) -> str:
        excluded = [self.old[number] for number in self.gone if number not in self.deleted]
        clauses = [
            ("has {} new file{} for the next pass", [files[number] for number in self.new]),
            ("leaves out {} more file{}", excluded),
            ("has lost {} file{}", [self.old[number] for number in self.deleted]),
        ]
        return " and ".join(_counted(text, paths) for text, paths in clauses if paths)


def _counted(text: str, paths: list[str]) -> str:
    names = ["its name is unknown" if UNKNOWN_NAME in path else escaped(shown(path)) for path in paths[:_MOST_SHOWN]]
    names += ["..."] * (len(paths) > _MOST_SHOWN)
    return f"{text.format(len(paths), 's' * (len(paths) > 1))} ({', '.join(names)})"


def list_change(change: Change) -> ListChange | None:
    """None if the old list cannot be found, or has no file in common with today's."""
    stage: Any = change.stage
    old, files = change.saved.node.arguments, stage.paths
    has_the_names = not any(key in NAMES for key in differing_keys(old, change.new.arguments))
    if has_the_names and (not _names_repeat(files) or edited_file(old, change.new.arguments) is not None):
        return ListChange(list(files), [], [], [])
    hints = tuple(dict.fromkeys([*_names_in_state(change), *_excluded_by_name(files)]))
    key = "old list", stage.op, ascii([old.get(name) for name in (*NAMES, "content", "sizes")]), hints
    found: ListChange | None = files.findings.get(key, lambda: _search(stage, old, hints))
    if has_the_names and not (found and found.is_certain and (found.new or found.gone)):
        return ListChange(list(files), [], [], [], is_certain=False)  # As many may have come as have gone.
    return found


def _names_repeat(files: Files) -> bool:
    return len(set(map(base_name, files.unexcluded))) < len(set(files.unexcluded))


def _excluded_by_name(files: Files) -> Iterator[str]:
    return (pattern for pattern in files.request[1] if not glob.has_magic(shown(pattern)))


def _names_in_state(change: Change) -> Iterator[str]:
    yield change.saved.progress.get("name", "")
    for station in change.downstream if change.saved.node.operator.op == "list_files" else ():
        for scope, _ in station.inners.values():
            yield from (name for node in scope.node.walk() if type(name := node.arguments.get("file")) is str)


def _search(stage: Any, old: Arguments, hints: tuple[str, ...]) -> ListChange | None:
    files = stage.paths
    names_repeat = _names_repeat(files)
    lists = list(islice(old_lists(old, files, hints), _MOST_LOOKALIKES if names_repeat else 1))
    same = next((paths for paths in lists if is_unchanged(stage, paths, old)), None) if names_repeat else None
    if not lists or set(files.unexcluded).isdisjoint(paths := same or lists[0]):
        return None
    new, gone = _not_in(list(files), paths), _not_in(paths, list(files))
    deleted = [number for number in gone if not _exists(files, paths[number])]
    return ListChange(paths, new, gone, deleted, bool(same) or len(lists) == 1)


def _not_in(paths: list[str], others: list[str]) -> list[int]:
    """A path may be listed several times."""
    left, found = Counter(others), []
    for number, path in enumerate(paths):
        left[path] -= 1
        if left[path] < 0:
            found.append(number)
    return found


def _exists(files: Files, path: str) -> bool:
    with suppress(FileNotFoundError, PermissionError):  # Some stores deny access to a name that they lack.
        one = files.over([path])
        return one.each(lambda number: one.open(number).close()) == [None]
    return False


def is_unchanged(stage: Any, paths: list[str], old: Arguments) -> bool:
    """Whether the old list's files have the content that the identity `old` was taken of."""
    with suppress(*UNREADABLE):
        return not differing_keys(old, stage.data.identify(stage.over(paths)))
    return False

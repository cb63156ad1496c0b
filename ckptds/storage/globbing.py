"""Matching a glob, by the same rules on a disk and in a store. A folder that cannot be listed is an error."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TypeAlias

from ckptds.storage.clients import Client, Entry, Listing
from ckptds.storage.tasks import AT_ONCE, side_by_side
from ckptds.storage.urls import common_start

_MOST_FOLDERS = 16
"""More folders than this are not listed one by one, where a store can list all that lies below their parent."""
_NOTHING_KNOWN = Entry()

_Step: TypeAlias = tuple[str, int]
"""A folder, and which part of the pattern its names must match."""


class Folders:
    """The folders of this machine. Their names end with a slash, except "", the working folder."""

    def __init__(self, excluded: Callable[[str], bool]) -> None:
        self._excluded = excluded

    def list_all(self, wanted: list[tuple[str, str]]) -> Iterable[Listing]:
        """Each folder, with at least the names that its part of a pattern may match."""
        return (self._list(folder, part) for folder, part in wanted)

    def _list(self, folder: str, part: str) -> Listing:
        try:
            if not glob.has_magic(part):
                os.lstat(folder + part)
                return {part + "/" * os.path.isdir(folder + part): _NOTHING_KNOWN}
            with os.scandir(folder or ".") as entries:
                # A broken link stays in, to fail when it is opened: a shard must not go missing in silence.
                return {entry.name + "/" * _is_folder(entry): _NOTHING_KNOWN for entry in entries}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            name = os.path.basename(os.path.abspath(folder))
            if name == "lost+found" or self._excluded(folder):
                return {}
            way_out = f"Make it readable, or leave it out with exclude={name + '/**'!r}"
            raise type(error)(f"cannot list {folder or '.'}: {error.strerror}. {way_out}.") from None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


class RemoteFolders(Folders):
    def __init__(self, excluded: Callable[[str], bool], client: Client) -> None:
        super().__init__(excluded)
        self._client = client
        self._known: dict[str, Listing] = {}
        self._seen: set[str] = set()
        self._complete = False

    def list_all(self, wanted: list[tuple[str, str]]) -> Iterable[Listing]:
        if len(wanted) > _MOST_FOLDERS and not self._complete:
            self._list_everything(*common_start([folder for folder, _ in wanted]), len(wanted))
        return side_by_side(lambda pair: self._list(*pair), wanted, AT_ONCE if self._client.parallel else 1)

    def _list_everything(self, folder: str, prefix: str, most_requests: int) -> None:
        """Gives up once that has cost as much as listing the folders one by one would."""
        known: dict[str, Listing] = {}
        if (pages := self._client.everything(folder, prefix)) is None:
            return
        for requests, page in enumerate(pages, 1):
            if requests > most_requests:
                return
            _sort_into(known, folder, page)
        self._known, self._complete = known, True

    def _list(self, folder: str, part: str) -> Listing:
        if self._complete or folder in self._known:
            return self._known.get(folder, {})
        if part in (".", ".."):
            return {f"{part}/": _NOTHING_KNOWN}
        try:
            found = self._client.listing(folder, re.split(r"[*?[]", part)[0])
        except OSError as error:
            lacking = isinstance(error, FileNotFoundError) and folder not in self._seen
            if lacking or self._excluded(self._client.url_of(folder)):
                return {}
            raise
        below: dict[str, Listing] = {}
        _sort_into(below, folder, found)  # A web page may link to files further down.
        listing = below.pop(folder, {})
        self._seen |= {folder + name for name in found if name.endswith("/")}
        self._known |= {name: names for name, names in below.items() if name not in self._seen}
        return listing


def _sort_into(folders: dict[str, Listing], root: str, found: Listing) -> None:
    for path, entry in found.items():
        folder = root
        for name in re.findall(r"[^/]*/|[^/]+", path):
            folders.setdefault(folder, {})[name] = entry
            folder += name


def matches(pattern: str, folders: Folders, magic: str = "*?[") -> dict[str, Entry]:
    """The files that match, spelled as the pattern is. Only a part that starts with a dot matches a hidden name."""
    first = min((pattern.index(sign) for sign in magic if sign in pattern), default=len(pattern))
    root = pattern[: pattern.rfind("/", 0, first) + 1]
    return matches_below(root, pattern[len(root) :], folders)


def matches_below(root: str, pattern: str, folders: Folders) -> dict[str, Entry]:
    parts = re.split("/+", pattern)
    parts += ["*"] * (parts[-1] == "**")
    found: dict[str, Entry] = {}
    steps: list[_Step] = [(root, 0)]
    while steps:
        wanted = [(folder, "*" if parts[index] == "**" else parts[index]) for folder, index in steps]
        following: dict[_Step, None] = {}
        for (folder, index), listing in zip(steps, folders.list_all(wanted), strict=True):
            for name, rest in _matching(listing, parts, index):
                if name.endswith("/") and rest < len(parts):
                    following[folder + name, rest] = None
                elif not name.endswith("/") and rest == len(parts):
                    found[folder + name] = listing[name]
        steps = list(following)
    return found


def _matching(listing: Listing, parts: list[str], index: int) -> Iterator[tuple[str, int]]:
    """Each name that matches here, and the part that must match below it."""
    part = parts[index]
    for name in listing:
        if (part[:1] == "." or name[0] != ".") and fnmatchcase(name.removesuffix("/"), part):
            yield name, index + (part != "**")
    if part == "**":  # Which also stands for no folder at all.
        yield from _matching(listing, parts, index + 1)

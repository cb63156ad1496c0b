"""From what a user writes (a path, a glob, a URL or a list of them) to the files that are meant."""

import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ckptds.common.messages import log, show
from ckptds.common.sharing import Findings, shared
from ckptds.errors import NoFilesError, NotSerializableError
from ckptds.storage.access import DEFAULT_ACCESS, Access, AccessOptions
from ckptds.storage.clients import Entry
from ckptds.storage.excluding import Exclusions
from ckptds.storage.filesystem import FsspecConfig
from ckptds.storage.finding import IF_DELETED, Finder, Found, listed_entries
from ckptds.storage.opening import Opener
from ckptds.storage.stored import Stored
from ckptds.storage.tasks import side_by_side
from ckptds.storage.urls import PathName, base_name, holds_secret, is_url, links, path_text, shown

__all__ = ["FileOptions", "Files", "PathName", "Paths", "Wanted", "base_name", "is_url", "path_text", "shown"]

T = TypeVar("T")

Paths: TypeAlias = PathName | Iterable[PathName]

_examining = ContextVar("examining", default=False)


class FileOptions(AccessOptions, total=False):
    """The keyword arguments of every source of files."""

    exclude: Paths | None


class Wanted(NamedTuple):
    """A source's paths and options as the user gave them. Its stage looks them up."""

    paths: Any
    options: FileOptions
    folders: Callable[[str], bool] | None = None
    """With this, a folder stands for the files below it whose relative paths it accepts."""


class Files(tuple[str, ...]):
    """Paths that have been looked up, so that none of them is taken for a glob again, and the way to reach them."""

    def __new__(
        cls,
        paths: Iterable[str],
        access: Access = DEFAULT_ACCESS,
        relatives: Mapping[str, str] | None = None,
        unexcluded: tuple[str, ...] | None = None,
        *_: object,
    ) -> "Files":
        files = super().__new__(cls, paths)
        files.access, files._relatives = access, relatives or {}
        files.unexcluded = unexcluded or tuple(files)
        files.findings = Findings()
        files.refresh()
        return files

    access: Access
    findings: Findings
    """What the stages that share this list have measured."""
    unexcluded: tuple[str, ...]
    """The list as it would be without `exclude`. An excluded file that was named outright may not exist."""
    request: tuple[Sequence[str], Sequence[str]] = ((), ())
    """The patterns and the exclusions that it was looked up with, in this process."""
    _relatives: Mapping[str, str]
    _from_a_blob = False

    def __reduce__(self) -> tuple[Any, ...]:
        unexcluded = self.unexcluded if len(self.unexcluded) > len(self) else None
        return Files, (tuple(self), self.access, self._relatives, unexcluded, FsspecConfig() if self.remote else None)

    def __repr__(self) -> str:
        return repr(tuple(map(shown, self)))

    @property
    def remote(self) -> bool:
        """Whether it pays to read several of them at once."""
        return any(is_url(path) and len(links(path)) == 1 for path in (self[0], self[-1])) if self else False

    def refresh(self) -> None:
        """Take the files as they are from now on. Until then, a remote one that has changed is an error."""
        self.opener = Opener(tuple(self), self.access)

    def open(self, number: int) -> Stored:
        try:
            return self.opener.open(number, briefly=_examining.get())
        except FileNotFoundError as error:
            error.add_note(f"ckptds: {IF_DELETED}")
            raise

    def each(self, function: Callable[[int], T], numbers: Iterable[int] | None = None) -> list[T]:
        """`function` of each file's number, or of `numbers`, several at a time if they wait for a network.

        It is for looking at files, so what it opens is not copied to the cache, and nothing is fetched ahead.
        """

        def examine(number: int) -> T:
            token = _examining.set(True)
            try:
                return function(number)
            finally:
                _examining.reset(token)

        return list((side_by_side if self.remote else map)(examine, range(len(self)) if numbers is None else numbers))

    def entries(self) -> list[Entry | None] | None:
        """Each file's size and time as they are now, or None for one that is missing. None if nothing can be listed."""
        urls = [path for path in self if is_url(path)]
        if (found := listed_entries(urls, self.access)) is None:
            return None
        return [found.get(path) if urls and is_url(path) else _local_entry(path) for path in self]

    def relative(self, number: int) -> str | None:
        """The file's path below the folder that stood for it, or None if it was named or matched a glob."""
        return self._relatives.get(self[number])

    def asked_for(self, patterns: Sequence[str], exclude: Sequence[str]) -> "Files":
        self.request = patterns, exclude
        return self

    def over(self, paths: Iterable[str]) -> "Files":
        """Other files, which are reached in the same way."""
        return Files(paths, self.access, self._relatives)

    def portable(self) -> dict[str, list[Any]]:
        """A form that `located` takes back without I/O, so that unwrapping expands no glob. It has no options."""
        if not self._from_a_blob and (url := next(filter(holds_secret, self), None)):
            raise NotSerializableError(
                f"the address of {shown(url)} has a password or a query, and a blob never holds credentials. "
                "Save a plain state, or give the credentials through storage_options."
            )
        relatives = list(map(self._relatives.get, self))
        return {"found": list(self), "relative": relatives} if any(relatives) else {"found": list(self)}


def _local_entry(path: str) -> Entry | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return Entry(status.st_size, modified=status.st_mtime)


def located(name: str, value: Any) -> Files:
    """Check a reader's paths. They keep the order given, and do not depend on the working folder afterwards."""
    return _files(name, value, _absolute)


def listed(name: str, value: Any) -> Files:
    """Check the patterns of a listing. Each match comes once, in sorted order, spelled as its pattern is."""
    return _files(name, value, _sorted)


def _absolute(found: list[Found]) -> list[Found]:
    return [
        each if is_url(each.path) or os.path.isabs(each.path) else Found(os.path.join(os.getcwd(), each[0]), each[1])
        for each in found
    ]


def _sorted(found: list[Found]) -> list[Found]:
    return sorted({each.path: each for each in found}.values())


def _files(name: str, value: Any, arranged: Callable[[list[Found]], list[Found]]) -> Files:
    paths, given, folders = value if isinstance(value, Wanted) else Wanted(value, {})
    if isinstance(paths, Files):
        return paths
    if isinstance(paths, Mapping):
        return _unwrapped(name, paths)
    options: dict[str, Any] = dict(given)
    exclusions = Exclusions(options.pop("exclude", None))
    access, patterns = Access(**options) if options else DEFAULT_ACCESS, patterns_of(name, paths)

    def look_up() -> Files:
        found = arranged(Finder(access, exclusions, folders).find(patterns))
        if not (kept := [path for path, _ in found if path not in exclusions]):
            raise NoFilesError(f"exclude leaves no file of {shown(patterns[0])}")
        if exclusions.unused and len(found) > 1:
            log.warning(
                "exclude=%s matches no file of %s", show(sorted(map(shown, exclusions.unused))), shown(patterns[0])
            )
        relatives = {path: relative for path, relative in found if relative}
        return Files(kept, access, relatives, tuple(path for path, _ in found)).asked_for(patterns, exclusions.patterns)

    return shared(("files", patterns, access.key, exclusions.patterns, arranged, folders), look_up)


def _unwrapped(name: str, value: Mapping[str, Any]) -> Files:
    found = value.get("found")
    if type(found) is not list or not found:
        raise TypeError(f"{name} must be a path, a glob or a list of them, but got {reprlib.repr(value)}")
    paths, relatives = [path_text(name, path) for path in found], value.get("relative", [])
    if type(relatives) is not list or not all(isinstance(each, str | None) for each in relatives):
        raise TypeError(f"{name} has malformed relative paths")
    files = Files(paths, relatives={path: each for path, each in zip(paths, relatives, strict=False) if each})
    files._from_a_blob = True
    return files


def patterns_of(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str | bytes | os.PathLike):
        value = [path_text(name, value)]
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a path, a glob or a list of them, but got {reprlib.repr(value)}")
    patterns = [path_text(f"each of {name}", each) for each in value]
    if not patterns:
        raise NoFilesError(f"{name} is empty. Give at least one path or glob.")
    return tuple(sorted(patterns) if isinstance(value, Set) else patterns)  # A set's order depends on the hash seed.

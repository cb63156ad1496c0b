"""`exclude=`: which paths some names and globs stand for."""

import glob
import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from ckptds.storage.urls import WEB, is_url, links, path_text, shown


class Exclusions:
    """A pattern is compared with the end of a path, in whole names, so it holds wherever the data is moved to.

    >>> excluded = Exclusions(["b.txt", "old/*", "tmp/**"])
    >>> [path in excluded for path in ["/d/b.txt", "/d/ab.txt", "s3://d/old/a", "s3://d/old/a/b", "/tmp/a/b"]]
    [True, False, True, False, True]
    """

    def __init__(self, value: Any) -> None:
        if value is None or isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable):
            value = () if value is None else [value]
        self.patterns = tuple(sorted({path_text("each of exclude", each) for each in value}))
        self.unused = set(self.patterns)
        """Those that have matched nothing so far."""
        self._plain = {
            _names(os.path.abspath(pattern) if pattern.startswith("../") else pattern.removeprefix("./")): pattern
            for pattern in self.patterns
        }
        self._lengths = {len(names) for names in self._plain}
        self._globs = [names for names in self._plain if glob.has_magic("".join(names))]

    def __contains__(self, path: str) -> bool:
        if not self.patterns:
            return False
        names = _names(path if is_url(path) else os.path.abspath(path))
        found = [names[-length:] for length in self._lengths if names[-length:] in self._plain]
        found += [pattern for pattern in self._globs if _matches(names, ("**", *pattern))]
        self.unused.difference_update(self._plain[each] for each in found)
        return bool(found)

    def covers(self, folder: str) -> bool:
        """Whether everything below a folder is excluded."""
        return os.path.join(folder, "\1", "\1") in self


def _names(path: str) -> tuple[str, ...]:
    if is_url(path):
        path = next(link for link in links(shown(path)) if "://" in link)
    return tuple((unquote(path) if path.startswith(WEB) else path).split("/"))


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    if not names or not pattern:
        return all(part == "**" for part in pattern) and not names
    if pattern[-1] == "**":
        return any(_matches(names[:end], pattern[:-1]) for end in range(len(names) + 1))
    return fnmatchcase(names[-1], pattern[-1]) and _matches(names[:-1], pattern[:-1])

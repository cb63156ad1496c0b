"""From what a user writes (a path, a glob, a URL or a list of them) to the files that are meant."""

import glob
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias, TypeVar

from ckptds.core.extras import require_extra
from ckptds.files.braces import expand_ranges, has_ranges
from ckptds.files.errors import NoFilesError

T = TypeVar("T")

PathName: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathName | Iterable[PathName]

_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
WEB = ("http://", "https://")
_REQUESTS_AT_ONCE = 16


class Files(tuple[str, ...]):
    """Paths that have been looked up, so that none of them is taken for a glob again."""

    __slots__ = ()

    def portable(self) -> dict[str, list[str]]:
        """A form that `located` takes back without I/O, so that unwrapping expands no glob."""
        return {"found": list(self)}


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def shown(path: str) -> str:
    """A path for messages: without a web address's query, or any URL's password, which may be secrets."""
    if not is_url(path):
        return path
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", path.partition("?")[0] if path.startswith(WEB) else path)


def base_name(path: str) -> str:
    """The name without the folder, which is the same wherever the file is copied to."""
    if path.startswith(WEB):
        from urllib.parse import unquote

        return unquote(path.partition("?")[0].rpartition("/")[2])
    if "::" in path and is_url(path):  # In a chain such as zip://member::s3://archive, the first URL is the file.
        path = next(link for link in path.split("::") if "://" in link)
    return path.rpartition("/")[2]


def file_system(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    found: tuple[Any, str] = require_extra("fsspec.core", "files", f"reading {shown(url)}").url_to_fs(url)
    return found


def for_each(function: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """`function` of each path, several at a time if they wait for a network."""
    if len(paths) < 2 or not is_url(paths[0]):
        return [function(path) for path in paths]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "ckptds-files") as pool:
        return list(pool.map(function, paths))


def path_text(name: str, value: Any) -> str:
    """Check one path or URL, without looking for it."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a path or a URL, but got {reprlib.repr(value)}")
    path = str(os.fsdecode(value))
    if not path or "\0" in path:
        raise ValueError(f"{name} must be a path or a URL, but got {reprlib.repr(value)}")
    return os.path.expanduser(path)


def located(name: str, value: Any) -> Files:
    """Check a reader's paths. They keep the order given, and do not depend on the working folder afterwards."""
    return _known(name, value) or Files(
        path if is_url(path) or os.path.isabs(path) else os.path.join(os.getcwd(), path)
        for path in _look_up(name, value)
    )


def listed(name: str, value: Any) -> Files:
    """Check the patterns of a listing. Each match comes once, in sorted order, spelled as its pattern is."""
    return _known(name, value) or Files(sorted(set(_look_up(name, value))))


def _known(name: str, value: Any) -> Files | None:
    if isinstance(value, Files):
        return value
    if not isinstance(value, Mapping):
        return None
    found = value.get("found")
    if type(found) is not list or not found:
        raise TypeError(f"{name} must be a path, a glob or a list of them, but got {reprlib.repr(value)}")
    return Files(path_text(name, path) for path in found)


def _look_up(name: str, value: Any) -> list[str]:
    if isinstance(value, str | bytes | os.PathLike):
        value = [path_text(name, value)]
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a path, a glob or a list of them, but got {reprlib.repr(value)}")
    patterns = [path_text(f"each of {name}", each) for each in value]
    if not patterns:
        raise NoFilesError(f"{name} is empty. Give at least one path or glob.")
    if isinstance(value, Set):  # Its order would depend on the hash seed.
        patterns.sort()
    expanded = [each for pattern in patterns for each in _expanded(pattern)]
    return [path for matches in for_each(_matches, expanded) for path in matches]


def _expanded(pattern: str) -> list[str]:
    """Braces are ranges only in a pattern that names nothing as it stands."""
    if not has_ranges(pattern) or os.path.exists(pattern):
        return [pattern]
    try:
        _matches(pattern)
    except OSError:  # Some stores deny access to a name that they lack. A real fault recurs with the first shard.
        return expand_ranges(pattern)
    return [pattern]


def _matches(pattern: str) -> list[str]:
    if pattern.endswith("/") if is_url(pattern) else os.path.isdir(pattern):
        folder = shown(pattern)
        raise NoFilesError(f"{folder} is a folder. Name its files with a glob, such as {os.path.join(folder, '*')}")
    if is_url(pattern):
        found = _remote_matches(pattern)
    elif os.path.isfile(pattern):
        return [pattern]
    elif os.path.exists(pattern):
        raise NoFilesError(f"{pattern} is a pipe or a device, which cannot be read again. Save its data to a file.")
    else:  # A broken link stays in, to fail when it is opened: a shard must not go missing in silence.
        found = [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]
    if not found:
        where = "" if is_url(pattern) or os.path.isabs(pattern) else f" in {os.getcwd()}"
        raise NoFilesError(f"no file matches {shown(pattern)}{where}")
    return sorted(found)


def _remote_matches(url: str) -> list[str]:
    system, path = file_system(url)
    system.invalidate_cache()
    try:
        if system.info(path)["type"] == "file":
            return [url]
    except FileNotFoundError as error:
        if not glob.has_magic(path.partition("?")[0] if url.startswith(WEB) else path):
            cause = error.__cause__  # fsspec's web client reports any failure as a missing file.
            reason = f" ({getattr(cause, 'status', None) or cause})" if cause else ""
            raise NoFilesError(f"no file matches {shown(url)}{reason}") from error
    hidden = base_name(url).startswith(".")  # As in a local glob.
    links = url.split("::")
    slot = next(number for number, link in enumerate(links) if "://" in link)
    # What the file system left off the front of the path, such as the protocol and a host.
    prefix = links[slot].removesuffix(path) if links[slot].endswith(path) else links[slot].partition("://")[0] + "://"
    return [
        "::".join([*links[:slot], prefix + match, *links[slot + 1 :]])
        for match, info in system.glob(path, detail=True).items()
        if info["type"] != "directory" and (hidden or not match.rpartition("/")[2].startswith("."))
    ]

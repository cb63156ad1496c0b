"""Looking up paths, globs, ranges and URLs, with as few requests as will do."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ckptds.errors import NoFilesError
from ckptds.storage.access import Access
from ckptds.storage.braces import expand_ranges, has_ranges
from ckptds.storage.clients import Client, Entry
from ckptds.storage.connecting import client_for
from ckptds.storage.excluding import Exclusions
from ckptds.storage.globbing import Folders, RemoteFolders, matches, matches_below
from ckptds.storage.retrying import TransientError
from ckptds.storage.tasks import side_by_side
from ckptds.storage.urls import WEB, common_start, is_url, links, shown

IF_DELETED = "If it was deleted in mid-run, bring it back, or exclude it and restore with adapt=True."
SHORT_LIST = 64
"""The files of a list up to this long are asked about one by one."""
_NAMES_FOR_A_REQUEST = 16
"""A listing is given up if it takes more than one request for this many of the files that it is wanted for."""


class Found(NamedTuple):
    path: str
    relative: str | None = None
    """Its path below the folder that stood for it."""


class Finder:
    def __init__(self, access: Access, exclusions: Exclusions, folders: Callable[[str], bool] | None) -> None:
        self._access, self._exclusions, self._keep = access, exclusions, folders

    def find(self, patterns: Sequence[str]) -> list[Found]:
        """Excluded files are still among them, and those that are named outright need not exist."""
        names = [name for pattern in patterns for name in self._expanded(pattern)]
        plain = [name for name in names if is_url(name) and not _has_magic(name) and not name.endswith("/")]
        taken = self._taken_on_trust([name for name in plain if name not in self._exclusions])

        def look_up(name: str) -> list[Found]:
            trusted = name in taken or (not _has_magic(name) and name in self._exclusions)
            return [Found(name)] if trusted else self._matches(name)

        asked = [name for name in dict.fromkeys(names) if is_url(name) and name not in taken and len(links(name)) == 1]
        answers = dict(zip(asked, side_by_side(look_up, asked), strict=True))
        return [found for name in names for found in answers.get(name) or look_up(name)]

    def _taken_on_trust(self, urls: list[str]) -> set[str]:
        """The URLs of a long list that need no request of their own.

        Those are the ones that a listing shows or, if nothing can be listed, all but the first and the last.
        """
        if len(urls) <= SHORT_LIST:
            return set()
        entries = listed_entries(urls, self._access)
        return set(urls[1:-1] if entries is None else entries)

    def _expanded(self, pattern: str) -> list[str]:
        """Braces are ranges only in a pattern that names nothing as it stands."""
        if not has_ranges(pattern) or os.path.exists(pattern):
            return [pattern]
        try:
            self._matches(pattern)
        except TransientError:
            raise
        except OSError:  # Some stores deny access to a name that they lack. A real fault recurs with the first shard.
            return expand_ranges(pattern)
        return [pattern]

    def _matches(self, pattern: str) -> list[Found]:
        found = self._remote_matches(pattern) if is_url(pattern) else self._local_matches(pattern)
        if not found:
            where = "" if is_url(pattern) or os.path.isabs(pattern) else f" in {os.getcwd()}"
            advice = "" if _has_magic(pattern) else f". {IF_DELETED}"
            raise NoFilesError(f"no file matches {shown(pattern)}{where}{advice}")
        return sorted(found)

    def _local_matches(self, pattern: str) -> list[Found]:
        folders = Folders(self._exclusions.covers)
        if os.path.isfile(pattern):
            return [Found(pattern)]
        if os.path.isdir(pattern):
            return self._contents(pattern, pattern, folders, str)
        if os.path.exists(pattern):
            raise NoFilesError(f"{pattern} is a pipe or a device, which cannot be read again. Save its data to a file.")
        return list(map(Found, matches(pattern, folders)))

    def _remote_matches(self, url: str) -> list[Found]:
        is_folder = url.endswith("/")
        client = client_for(url.rstrip("/") if is_folder and not url.endswith("://") else url, self._access)
        folders = RemoteFolders(self._exclusions.covers, client)
        try:
            if not is_folder and client.entry() is not None:
                return [Found(url)]
        except OSError as error:
            if _has_magic(url) and not isinstance(error, TransientError):
                found = matches(client.path, folders, "*[" if client.path.startswith(WEB) else "*?[")
                return [Found(client.url_of(path)) for path in found]
            if not isinstance(error, FileNotFoundError):
                raise
            return []
        return self._contents(url, client.path, folders, client.url_of)

    def _contents(self, name: str, path: str, folders: Folders, spelled: Callable[[str], str]) -> list[Found]:
        if self._keep is None:
            folder = shown(name)
            raise NoFilesError(f"{folder} is a folder. Name its files with a glob, such as {os.path.join(folder, '*')}")
        root = os.path.join(path, "")
        below = (each.removeprefix(root) for each in matches_below(root, "**", folders))
        return [Found(spelled(root + relative), relative) for relative in below if self._keep(relative)]


def _has_magic(name: str) -> bool:
    """In a web address, a question mark starts the query, and brackets may enclose the host."""
    if not is_url(name):
        return glob.has_magic(name)
    link = next(link for link in links(name) if "://" in link)
    return glob.has_magic(
        link.partition("?")[0].partition("://")[2].partition("/")[2] if link.startswith(WEB) else link
    )


def listed_entries(urls: Sequence[str], access: Access) -> dict[str, Entry] | None:
    """What the listings of their folders say about these files, or None if there are none to be had cheaply."""
    stores = defaultdict(list)
    for url in urls:
        if url.startswith(WEB) or len(links(url)) > 1:
            return None
        stores[tuple(url.split("/", 3)[:3])].append(url)
    entries: dict[str, Entry] = {}
    for some in stores.values():
        found = None
        with suppress(PermissionError, NotImplementedError):  # Many buckets may be read and not listed.
            found = _list_around(client_for(some[0], access), some)
        if found is None:
            return None
        entries |= {url: found[url] for url in some if url in found}
    return entries


def _list_around(client: Client, urls: list[str]) -> dict[str, Entry] | None:
    front, most_requests = client.url_of(""), 4 + len(urls) // _NAMES_FOR_A_REQUEST
    paths = [url.removeprefix(front) for url in urls]
    folders = defaultdict(list)
    for path in paths:
        folders[path[: path.rfind("/") + 1]].append(path)
    groups = list(folders.values()) if len(folders) <= 8 else [paths]
    entries: dict[str, Entry] = {}
    for group in groups:
        folder, prefix = common_start(group)
        if (pages := client.everything(folder, prefix)) is None:
            return _list_folders(client, front, list(folders)) if len(folders) <= most_requests else None
        wanted = set(group)
        for page in islice(pages, most_requests):
            entries |= {front + path: entry for name, entry in page.items() if (path := folder + name) in wanted}
            if page and folder + max(page) >= max(group):  # Stores list in order.
                break
        else:
            if next(pages, None) is not None:
                return None
    return entries


def _list_folders(client: Client, front: str, folders: list[str]) -> dict[str, Entry]:
    def listing(folder: str) -> dict[str, Entry]:
        with suppress(FileNotFoundError):
            return {front + folder + name: entry for name, entry in client.listing(folder).items()}
        return {}

    return {url: entry for found in side_by_side(listing, folders) for url, entry in found.items()}

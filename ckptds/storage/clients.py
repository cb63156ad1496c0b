"""The three requests that reading needs: what a file is, some of its bytes, and what a folder holds."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from datetime import datetime
from itertools import count as count_from
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ckptds.storage.filesystem import FileSystem
from ckptds.storage.retrying import RequestError
from ckptds.storage.urls import links, shown

T = TypeVar("T")

STALL_SECONDS = 5.0
"""A first try is given up after this much silence. Each later one waits twice as long, up to 16 times this."""

_VERSIONS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "updated", "created")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "created")


class Entry(NamedTuple):
    """What a store says about a file."""

    size: int | None = None
    version: str = ""
    """Changes whenever the file does. Empty if the store does not say."""
    modified: float | None = None
    """In seconds since 1970."""
    checksum: str = ""
    """Like `version`, but it follows from the content, so an equal copy in the same store usually has the same."""


class Piece(NamedTuple):
    """Some bytes of a file, and what the file was when they were read."""

    entry: Entry
    offset: int
    data: bytes


Listing: TypeAlias = dict[str, Entry]
"""By path within the folder. The name of a folder ends with a slash."""


class Client(FileSystem):
    """For any of fsspec's file systems. Subclasses know a protocol better, and need fewer requests.

    Methods that take `patience`, the seconds of silence to put up with, make one try. The others retry.
    """

    parallel = True
    """Requests may come from several threads at once."""

    def try_entry(self, patience: float) -> Entry | None:
        self.system.invalidate_cache(self.path)
        info = self.system.info(self.path)
        return None if info["type"] == "directory" else entry_of(info)

    def try_piece(self, offset: int, count: int, patience: float) -> Piece:
        """The piece covers that range, as far as the file does. `offset` is 0, or was inside the file."""
        before = None if offset else self._file_entry(patience)
        end = count if before is None or before.size is None else min(count, before.size)
        data = self.system.cat_file(self.path, start=offset, end=offset + end) if end else b""
        entry = self._file_entry(patience)
        if before not in (None, entry):
            raise changed(self.url)
        return whole_piece(self.url, entry, offset, count, data)

    def _file_entry(self, patience: float) -> Entry:
        if (entry := self.try_entry(patience)) is None:
            raise IsADirectoryError("it is a folder")
        return entry

    def try_listing(self, folder: str, patience: float) -> Listing:
        self.system.invalidate_cache()
        listing = {}
        for info in self.system.ls(folder, detail=True):
            if (name := info["name"].rstrip("/")) != folder.rstrip("/"):
                listing[name.rpartition("/")[2] + "/" * (info["type"] == "directory")] = entry_of(info)
        return listing

    def entry(self) -> Entry | None:
        """None for a folder."""
        return self.patiently("examine", self.try_entry)

    def listing(self, folder: str, prefix: str = "") -> Listing:
        """The folder, as `path` would spell it, with at least all the names that start with `prefix`."""
        return self.patiently("list", lambda patience: self.try_listing(folder, patience), self.url_of(folder))

    def everything(self, folder: str, prefix: str = "") -> Iterator[Listing] | None:
        """All files at any depth below `folder`, a request at a time, if the store can list them so."""
        return None

    def url_of(self, path: str) -> str:
        """The URL of another path in this file system, spelled as `url` is."""
        chain = links(self.url)
        slot = next(number for number, link in enumerate(chain) if "://" in link)
        link, own = chain[slot], self.path
        # What the file system left off the front of the path, such as the protocol and a host.
        front = link.removesuffix(own) if link.endswith(own) else link.partition("://")[0] + "://"
        return "::".join([*chain[:slot], front + path, *chain[slot + 1 :]])

    def patiently(self, verb: str, attempt: Callable[[float], T], url: str | None = None) -> T:
        tries = count_from()
        return self.retried(verb, lambda: attempt(STALL_SECONDS * 2 ** min(next(tries), 4)), url)

    def close(self) -> None:
        pass

    def run(self, request: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """On the event loop of an asynchronous file system."""
        import asyncio  # Slow to import, and local files do without.

        return asyncio.run_coroutine_threadsafe(request(*arguments), self.system.loop).result()  # type: ignore[arg-type]


async def within(patience: float, answer: Awaitable[T]) -> T:
    import asyncio

    try:
        async with asyncio.timeout(patience):
            return await answer
    except TimeoutError as error:
        raise TimeoutError(str(error) or f"nothing arrived for {patience:g} s") from None


async def body_of(read: Callable[[int], Awaitable[bytes]], patience: float, most: float) -> bytes:
    """All that `read` gives, but not much more than `most`. It may take any time, as long as bytes keep arriving."""
    blocks, size = [], 0
    while size <= most and (block := await within(patience, read(2**22))):
        blocks.append(block)
        size += len(block)
    return b"".join(blocks)


def whole_piece(url: str, entry: Entry, offset: int, count: int, data: bytes) -> Piece:
    if entry.size is None:
        raise RequestError(f"cannot read {shown(url)}: the server does not say how large it is. Download it first.")
    if len(data) == entry.size:  # Some servers ignore ranges.
        return Piece(entry, 0, data)
    if len(data) != (expected := max(min(count, entry.size - offset), 0)):
        raise ConnectionError(f"asked for {expected} bytes at offset {offset}, and got {len(data)}")
    return Piece(entry, offset, data)


def changed(url: str) -> RequestError:
    return RequestError(
        f"cannot read {shown(url)}: it has changed since this run began to read it. Bring back the old object, or "
        "build the dataset again and restore the last checkpoint with adapt=True."
    )


def entry_of(info: Mapping[str, Any]) -> Entry:
    """From what fsspec's `info` and `ls` give, whose keys differ from store to store."""
    version, time = (next((info[key] for key in keys if info.get(key)), None) for keys in (_VERSIONS, _TIMES))
    modified = time.timestamp() if isinstance(time, datetime) else time if isinstance(time, int | float) else None
    checksum = info.get("ETag") or info.get("crc32c") or ""
    return Entry(info.get("size"), str(version or ""), modified, str(checksum).strip('"'))

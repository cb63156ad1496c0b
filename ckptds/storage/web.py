"""Requests to a web server, through fsspec's session: its own methods hide the headers and the true errors."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ckptds.storage.clients import Client, Entry, Listing, Piece, body_of, whole_piece, within
from ckptds.storage.retrying import RequestError
from ckptds.storage.urls import shown

MOST_WITHOUT_RANGES = 64 * 2**20
"""A web server that ignores ranges sends a whole file at once. Larger ones than this are refused."""


class WebClient(Client):
    def try_entry(self, patience: float) -> Entry | None:
        return self.run(self._entry, patience)

    def try_piece(self, offset: int, count: int, patience: float) -> Piece:
        return self.run(self._piece, offset, count, patience)

    def try_listing(self, folder: str, patience: float) -> Listing:
        """The links on the folder's page that lead below it."""
        found = self.run(within, patience, self.system._ls(folder, detail=False))
        names = (link.partition("://")[2].removeprefix(folder.partition("://")[2]) for link in found)
        return {name: Entry() for name in names if name and name[0] not in "?#"}

    def url_of(self, path: str) -> str:
        return path

    async def _ask(self, method: str, patience: float, headers: Mapping[str, str], suffix: str = "") -> Any:
        session, own = await self.system.set_session(), self.system.kwargs
        options = {"allow_redirects": True, "auto_decompress": False, **own, "headers": own["headers"] | headers}
        return await within(patience, session.request(method, self.system.encode_url(self.path + suffix), **options))

    async def _entry(self, patience: float) -> Entry | None:
        async with await self._ask("HEAD", patience, {}) as reply:
            pass
        if reply.status in (400, 403, 405, 501):  # An address may be signed for GET alone.
            async with await self._ask("GET", patience, {"Range": "bytes=0-0"}) as reply:
                pass
        if reply.status != 416:
            reply.raise_for_status()
        return None if await self._is_index(reply, patience) else _entry_of(reply)

    async def _is_index(self, reply: Any, patience: float) -> bool:
        if reply.content_type != "text/html":
            return False
        if reply.url.path.endswith("/") or reply.url.suffix or reply.url.query_string:
            return bool(reply.url.path.endswith("/"))
        async with await self._ask("GET", patience, {}, "/") as other:
            return bool(other.ok and other.content_type == "text/html")

    async def _piece(self, offset: int, count: int, patience: float) -> Piece:
        async with await self._ask("GET", patience, {"Range": f"bytes={offset}-{offset + count - 1}"}) as reply:
            entry = _entry_of(reply)
            if reply.status == 416:  # The file is empty, or has shrunk.
                return Piece(Entry(entry.size or 0), offset, b"")
            reply.raise_for_status()
            if not offset and await self._is_index(reply, patience):
                raise IsADirectoryError("it is a folder")
            if reply.status != 206:
                return await self._whole(reply, entry, patience)
            if not reply.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                raise RequestError(f"cannot read {shown(self.url)}: the server sent another range than was asked for.")
            data = await body_of(reply.content.read, patience, count)
        return whole_piece(self.url, entry, offset, count, data)

    async def _whole(self, reply: Any, entry: Entry, patience: float) -> Piece:
        data = b""
        if (entry.size or 0) <= MOST_WITHOUT_RANGES:
            data = await body_of(reply.content.read, patience, MOST_WITHOUT_RANGES)
        if max(entry.size or 0, len(data)) > MOST_WITHOUT_RANGES:
            raise RequestError(
                f"cannot read {shown(self.url)}: the server does not honour range requests, and the file is too large "
                "to hold in memory. Download it first."
            )
        if "chunked" in reply.headers.get("Transfer-Encoding", ""):  # Which marks the end, so a cut would show.
            entry = entry._replace(size=len(data))
        return whole_piece(self.url, entry, 0, entry.size or 0, data)


def _entry_of(reply: Any) -> Entry:
    from email.utils import parsedate_to_datetime  # Slow to import.

    headers, size, modified = reply.headers, None, None
    if reply.status not in (206, 416):
        size = reply.content_length
    elif total := re.search(r"/(\d+)$", headers.get("Content-Range", "")):
        size = int(total[1])
    with suppress(KeyError, ValueError):
        modified = parsedate_to_datetime(headers["Last-Modified"]).timestamp()
    return Entry(size, headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", ""), modified)

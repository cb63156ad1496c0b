"""Requests through fsspec's file objects, for a chain such as `zip://a.txt::s3://b/c.zip` or `filecache::https://`."""

import os
import threading
from contextlib import suppress
from typing import Any

from ckptds.storage.access import Access
from ckptds.storage.clients import Client, Entry, Listing, Piece, whole_piece
from ckptds.storage.urls import WEB


class ChainedClient(Client):
    """Keeps one file object open, since a member of an archive can only be read in order, and a cache fills on open."""

    parallel = False

    def __init__(self, url: str, access: Access) -> None:
        super().__init__(url, access)
        self._lock = threading.Lock()
        self._file: Any = None
        self._size = 0

    def try_piece(self, offset: int, count: int, patience: float) -> Piece:
        with self._lock:
            try:
                if self._file is None:
                    self._open()
                self._file.seek(offset)
                data = self._file.read(max(min(count, self._size - offset), 0))
                return whole_piece(self.url, Entry(self._size), offset, count, data)
            except BaseException:
                self.close()
                raise

    def _open(self) -> None:
        try:
            self._file = file = self.system.open(self.path, "rb")
        except BaseException as error:
            if hasattr(self.system, "pop_from_cache"):
                self._after_failed_download(error)
            raise
        try:
            self._size = os.fstat(file.fileno()).st_size
        except (AttributeError, OSError):  # Seeking to the end would unpack all of a member.
            self._size = getattr(file, "size", None) or self.system.size(self.path)

    def _after_failed_download(self, error: BaseException) -> None:
        """fsspec's caches would take what has arrived for the whole file, and report any refusal as a missing file."""
        with suppress(Exception):
            found = self.system._check_file(self.path)
            os.remove(found[1] if isinstance(found, tuple) else found)
        if isinstance(error, FileNotFoundError):
            self.system.fs.info(self.path)
            raise ConnectionError("the server did not confirm that it exists")

    def try_listing(self, folder: str, patience: float) -> Listing:
        found = super().try_listing(folder, patience)
        return {name: entry for name, entry in found.items() if not (folder.startswith(WEB) and name[0] in "?#")}

    def close(self) -> None:
        file, self._file = self._file, None
        with suppress(Exception):  # Nothing was written, so nothing is lost.
            file.close()

"""Streams that stand between a file's content and its parser."""

import io
import os
from typing import Any

from ckptds.errors import DataError
from ckptds.storage.stored import RawStream

_MOST_AT_ONCE = 2**17


class Relayed(RawStream):
    """Hands on the bytes of another stream. A subclass changes or watches them."""

    def __init__(self, source: io.BufferedReader) -> None:
        self.source = source
        self.position = source.tell()

    def take(self, size: int) -> bytes:
        return self.source.read1(min(size, _MOST_AT_ONCE))

    def readinto(self, buffer: Any) -> int:
        data = self.take(len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = self.source.seek(offset, whence)
        return self.position

    def close(self) -> None:
        self.source.close()
        super().close()


class Watched(Relayed):
    """Remembers a read that failed. Code that is not ours may catch the error, or turn it into another."""

    failure: Exception | None = None
    name = ""

    def take(self, size: int) -> bytes:
        try:
            return super().take(size)
        except Exception as error:
            self.failure = error
            raise

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return super().seek(offset, whence)
        except (OSError, DataError) as error:
            self.failure = error
            raise

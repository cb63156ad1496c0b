"""The options that every source of files takes. They change how files are reached, and never what is read."""

import os
import reprlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypedDict

from ckptds.common import checks
from ckptds.storage.urls import PathName, is_url, path_text

RETRIES = 10


class RequestOptions(TypedDict, total=False):
    storage_options: Mapping[str, Any] | None
    retries: int


class AccessOptions(RequestOptions, total=False):
    cache_dir: PathName | None
    cache_size: int | None


class Access:
    """The checked options. It may hold credentials, so it is never shown and never stored in a blob."""

    def __init__(
        self,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        cache_dir: PathName | None = None,
        cache_size: int | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise TypeError(f"there is no argument named {next(iter(unknown))!r}")
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, but got a {type(storage_options).__name__}")
        self.storage_options = dict(storage_options or {})
        self.retries: int = checks.natural("retries", retries)
        self.cache_dir = None if cache_dir is None else _folder(cache_dir)
        self.cache_size: int | None = checks.optional(checks.positive)("cache_size", cache_size)
        if cache_size is not None and cache_dir is None:
            raise ValueError("cache_size limits the folder cache_dir, so pass that too")

    @cached_property
    def key(self) -> str:
        """Equal for equal options. It must stay in memory."""
        return repr((self.storage_options, self.retries, self.cache_dir, self.cache_size))


def _folder(value: Any) -> str:
    path = path_text("cache_dir", value)
    if is_url(path):
        raise ValueError("cache_dir must be a local folder, but got a URL")
    if os.path.exists(path) and not os.path.isdir(path):
        raise ValueError(f"cache_dir must be a folder, but {reprlib.repr(path)} is a file")
    return os.path.abspath(path)


DEFAULT_ACCESS = Access()

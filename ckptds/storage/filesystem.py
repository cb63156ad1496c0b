"""The fsspec file system behind a URL, with every request retried."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ckptds.common.extras import require_extra
from ckptds.storage.access import DEFAULT_ACCESS, Access
from ckptds.storage.retrying import retried
from ckptds.storage.tasks import MOST_THREADS
from ckptds.storage.urls import WEB, links, quoted, shown

T = TypeVar("T")

_FOR_THE_WEB = {
    "encoded": True,  # A signature covers the address as it is spelled.
    "headers": {"Accept-Encoding": "identity"},
    "client_kwargs": {"requote_redirect_url": False},
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("http", "https"), _FOR_THE_WEB),
    **{name: {"config_kwargs": {"max_pool_connections": MOST_THREADS}} for name in ("s3", "s3a")},
}


class FileSystem:
    """`system` is fsspec's own object, and `path` is the URL as that object spells it.

    It must not cross a fork or a pickle. Keep the URL and the `Access`, and make another: that is cheap.

    >>> remote = FileSystem("memory://example/a", Access(retries=3))
    >>> remote.call("write", "pipe_file", remote.path, b"data")
    >>> remote.call("read", "cat_file", remote.path)
    b'data'
    """

    defaults: Mapping[str, Any] = {}
    """Options for fsspec that the user's own take precedence over."""

    def __init__(self, url: str, access: Access = DEFAULT_ACCESS) -> None:
        self.url, self.access = url, access
        self.system: Any
        self.path: str
        fsspec = require_extra("fsspec", "files", f"reading {shown(url)}")
        options = self._options(fsspec)
        if url.startswith(WEB):
            [(protocol, own)] = options.items()
            self.system, self.path = fsspec.filesystem(protocol, **own), quoted(url)
            return
        chain = "::".join(map(quoted, links(url)))
        if len(options) == 1:
            self.system, self.path = fsspec.core.url_to_fs(chain, **options)
        else:  # That may read an archive's index already.
            self.system, self.path = self.retried("open", lambda: fsspec.core.url_to_fs(chain, **self._options(fsspec)))

    def _options(self, fsspec: Any) -> dict[str, Any]:
        """By protocol. As in fsspec, options that are not under a protocol's name go to the first of a chain."""
        protocols = [
            link.partition("://")[0] if "://" in link or link.isalpha() else "file" for link in links(self.url)
        ]
        given = self.access.storage_options
        loose = {name: value for name, value in given.items() if name not in protocols}
        options = {}
        for protocol in dict.fromkeys(protocols):
            own = given.get(protocol, {}) | (loose if protocol == protocols[0] else {})
            own = fsspec.config.apply_config(fsspec.get_filesystem_class(protocol), own)
            options[protocol] = _merged(_merged(_DEFAULTS.get(protocol, {}), self.defaults), own)
        return options

    def retried(self, verb: str, request: Callable[[], T], url: str | None = None) -> T:
        """`request()`, which must be safe to repeat. It fails with an `OSError` that says "cannot {verb} {url}"."""
        return retried(request, verb, url or self.url, self.access.retries)

    def call(self, verb: str, method: str, *arguments: Any, **named: Any) -> Any:
        """One method of `system`, retried, and answered by the store rather than from an earlier listing."""

        def request() -> Any:
            self.system.invalidate_cache()
            return getattr(self.system, method)(*arguments, **named)

        return self.retried(verb, request)

    def make_parent(self) -> None:
        """One try at making the folder that holds `path`, in a store that has real folders."""
        if "s3" not in self.system.protocol:  # On S3 this would make a bucket.
            self.system.makedirs(self.path.rpartition("/")[0], exist_ok=True)


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    both = [name for name in above if isinstance(above[name], Mapping) and name in below]
    return {**below, **above, **{name: _merged(below[name], above[name]) for name in both}}


class FsspecConfig:
    """What a program has put in `fsspec.config.conf`. Unpickling it in another process puts that there too."""

    def __reduce__(self) -> tuple[Any, ...]:
        config = sys.modules.get("fsspec.config")
        return _install, (os.getpid(), dict(config.conf) if config else {})


def _install(pid: int, settings: dict[str, Any]) -> None:
    if settings and pid != os.getpid():
        require_extra("fsspec.config", "files", "reading a URL").conf.update(settings)

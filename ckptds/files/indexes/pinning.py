"""The list of files that an index pins, and whether it is the one that a reader asks for."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptds.files.indexes.catalog import Catalog
from ckptds.identity.content import content_digest
from ckptds.storage.access import Access
from ckptds.storage.excluding import Exclusions
from ckptds.storage.paths import Files
from ckptds.storage.urls import common_start, is_url, shown, unsigned

_MAGIC = re.compile(r"[*?\[{]")


def absolute(path: str) -> str:
    return path if is_url(path) else os.path.join(os.getcwd(), path)


class Request(NamedTuple):
    """The patterns of a reader, split so that moving the data changes only `folder`."""

    folder: str
    digest: str
    exclude: list[str]

    @classmethod
    def of(cls, patterns: Sequence[str], exclude: Sequence[str]) -> "Request":
        folder, _ = common_start([absolute(_MAGIC.split(pattern, maxsplit=1)[0]) for pattern in patterns])
        digest = content_digest("\0".join(absolute(pattern).removeprefix(folder) for pattern in patterns))
        return cls(folder, digest, list(map(shown, exclude)))

    def names(self, files: Files) -> list[str]:
        """They hold no credentials."""
        return [unsigned(path).removeprefix(shown(self.folder)) for path in files]

    def pins(self, files: Files) -> str:
        """What a catalog of these files has as its `patterns`."""
        return self.digest if list(files) == [self.folder + name for name in self.names(files)] else ""


def pinned_files(catalog: Catalog, patterns: Sequence[str], options: dict[str, Any]) -> Files | None:
    """The files of the index, if it was built for these patterns and leaves out nothing that the reader wants."""
    exclusions = Exclusions(options.get("exclude"))
    request = Request.of(patterns, exclusions.patterns)
    if request.digest != catalog.patterns or not set(catalog.exclude) <= set(request.exclude):
        return None
    paths = tuple(request.folder + shard.name for shard in catalog.shards)
    kept = [path for path in paths if path not in exclusions]
    return Files(kept, access_of(options), unexcluded=paths).asked_for(patterns, exclusions.patterns) if kept else None


def access_of(options: dict[str, Any]) -> Access:
    return Access(**{name: value for name, value in options.items() if name != "exclude"})

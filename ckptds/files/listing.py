"""list_files."""

from collections.abc import Iterator

from ckptds.core.context import Context
from ckptds.core.indexing import Indexed
from ckptds.core.stage import Indices, Role, arg
from ckptds.files.paths import Files, listed
from ckptds.files.source import FileSource


class ListFiles(FileSource, Indexed):
    """The files are listed once, when the stage is made. Their content is part of its identity, as for a reader."""

    paths: Files = arg(listed, Role.DATA)

    op = "list_files"

    def measure(self) -> int:
        return len(self.paths)

    def rows(self, ctx: Context, indices: Indices) -> Iterator[str]:
        return map(self.paths.__getitem__, indices.tolist())

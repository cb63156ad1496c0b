"""list_files."""

from ckptds.files.changes.by_index import OldPaths
from ckptds.files.source import FileSource
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.indexing import Indexed
from ckptds.kernel.stage import Indices, Role, arg
from ckptds.plans.old_files.routes import Clock, Listed
from ckptds.storage.paths import Files, listed


class ListFiles(FileSource, Indexed):
    """The files are listed once, when the stage is made. Their content is part of its identity, as for a reader."""

    paths: Files = arg(listed, Role.DATA)

    op = "list_files"
    yields_paths = True

    def count_elements(self) -> int:
        return len(self.paths)

    def during(self, epoch: Clock) -> Listed:
        return OldPaths(self, files) if (files := self.old_list(epoch)) else self

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        return Chunk.of([self.paths[index] for index in indices.tolist()])

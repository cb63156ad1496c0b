"""The stage that every source of files builds on."""

from typing import Any

from ckptds.core.stage import Role, Stage, arg
from ckptds.files.identity import identify_files
from ckptds.files.paths import Files, located, shown

MAX_RECORD_BYTES = 64 * 2**20
"""The default of every reader's `max_record_bytes`."""


class FileSource(Stage):
    paths: Files = arg(located, Role.DATA)

    external = True

    def identify(self) -> dict[str, Any]:
        return identify_files(self.paths)

    def portable(self) -> dict[str, Any]:
        return super().portable() | {"paths": self.paths.portable()}

    def summary(self) -> list[str]:
        more = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return [repr(shown(self.paths[0])) + more]

    def tolerant(self) -> Stage:
        return self

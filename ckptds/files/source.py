"""The stage that every source of files builds on."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

from ckptds.common.messages import show
from ckptds.files.changes.accepting import accept_files
from ckptds.files.changes.history import OldFile, Step, old_list
from ckptds.files.identity import (
    CONTENT,
    NAMES,
    NEW_KEYS,
    SIZES,
    differing_keys,
    edited_file,
    identify_exclusions,
    identify_files,
)
from ckptds.identity.content import content_digest
from ckptds.kernel.changes import Accepted, Change, Refusal
from ckptds.kernel.data import Arguments, Comparison, Data
from ckptds.kernel.stage import Role, arg
from ckptds.plans.old_files.routes import Clock, Listed
from ckptds.storage.finding import SHORT_LIST
from ckptds.storage.paths import Files, base_name, located, shown

MAX_RECORD_BYTES = 64 * 2**20
"""The default of every reader's `max_record_bytes`."""


class FileData(Data):
    in_files = True
    unshown = NEW_KEYS

    def identify(self, stage: Any) -> Arguments:
        return identify_files(stage.paths)

    def listings(self, stage: Any) -> dict[str, str]:
        files: Files = stage.paths

        def digests() -> dict[str, str]:
            patterns, exclude = ([shown(each) for each in part] for part in files.request)
            asked, found = content_digest([patterns, sorted(exclude)]), content_digest(sorted(map(base_name, files)))
            return {asked: found} if patterns else {}

        return files.findings.get("listing", digests)

    def summary(self, stage: Any) -> list[str]:
        more = f" and {len(stage.paths) - 1} more" if len(stage.paths) > 1 else ""
        return [repr(shown(stage.paths[0])) + more]

    def compare(self, names: list[str], old: Arguments, new: Arguments, stage: Any) -> Comparison:
        if stage and "sample" not in old and "content" not in new and not differing_keys(old, new):
            new = new | identify_files(stage.paths, thorough=True)  # Format 1 has nothing cheaper to go by.
        keys = differing_keys(old, new)
        others = [name for name in names if name not in NAMES + CONTENT + NEW_KEYS]  # Which a subclass has added.
        if others or not keys or any(key in NAMES for key in keys):
            return Comparison([key for key in keys if key in NAMES + SIZES] + others)
        sizes = [
            f" ({key}={show(new[key])}, but the checkpoint has {key}={show(old[key])})" for key in keys if key in SIZES
        ]
        if not stage or (number := edited_file(old, new)) is None:
            return Comparison(keys, "reads files whose content has changed" + "".join(sizes))
        return Comparison(keys, f"reads {shown(stage.paths[number])}, whose content has changed" + "".join(sizes))

    def digested(self, arguments: Arguments) -> Arguments:
        is_long = type(count := arguments.get("files")) is int and count > SHORT_LIST
        return {key: value for key, value in arguments.items() if key not in NEW_KEYS + CONTENT * is_long}

    def digested_in_format_1(self, arguments: Arguments, stage: Any) -> Arguments:
        if stage and "content" not in arguments:
            arguments = arguments | identify_files(stage.paths, thorough=True)
        return {key: value for key, value in arguments.items() if key not in NEW_KEYS}


class FileSource(Listed):
    data: ClassVar[FileData] = FileData()
    paths: Files = arg(located, Role.DATA)

    def arguments(self) -> Arguments:
        return super().arguments() | identify_exclusions(self.paths)

    def portable(self) -> dict[str, Any]:
        return super().portable() | {"paths": self.paths.portable()}

    def over(self, paths: Iterable[str]) -> Self:
        """The same source over other files, with nothing that was measured of these."""
        copy = object.__new__(type(self))
        fields = {name: getattr(self, name) for name in [*self.roles, "lenient"]}
        vars(copy).update(fields, paths=self.paths.over(paths))
        return copy

    def old_list(self, epoch: Clock) -> list[OldFile] | None:
        """The list that holds in an epoch, or None if that is today's."""
        return old_list(self.paths, self.switches["paths"], epoch) if self.switches else None

    def lacks_elements(self) -> bool:
        return any(step.gone or step.lengths for step in self._steps())

    def lasting_paths(self) -> set[str]:
        return set(self.paths).difference(each.path for each in self.old_list(()) or () if each.number is None)

    def _steps(self) -> list[Step]:
        return [Step(*switch.old) for switch in self.switches.get("paths", ())]

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        return accept_files(change) if change.name == "paths" else super().accept(change)

    @classmethod
    def check_old(cls, name: str, value: Any) -> Any:
        if name != "paths":
            raise KeyError(name)
        return tuple(Step.checked(value))

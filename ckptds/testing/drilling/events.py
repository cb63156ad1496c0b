"""What the drill knows of one run of the command."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias


class Call(NamedTuple):
    """A line of the log that `state/recording.py` writes."""

    kind: str
    """"batch", "save", "restore", or "wait" when the program has come to the batch to be killed at."""
    pipeline: str
    family: str
    """The same for pipelines that differ only in numbers, such as one for each epoch."""
    rank: int
    epoch: int
    position: int
    digest: str
    began: float
    ended: float

    @classmethod
    def parse(cls, line: str) -> "Call":
        kind, pipeline, family, rank, epoch, position, digest, began, ended = line.split()
        return cls(kind, pipeline, family, int(rank), int(epoch), int(position), digest, float(began), float(ended))


class Write(NamedTuple):
    """A change in the trial's folder. Appending to a file, as to a log, is none."""

    kind: str
    """"begin" when a file or folder is made or emptied, "close" when such a file is closed, or "rename"."""
    path: str
    time: float

    @property
    def pattern(self) -> tuple[str, str]:
        """The same for this write in each save, whatever the step in the file's name."""
        return self.kind, re.sub(r"\d+", "", self.path)


Event: TypeAlias = Call | Write


@dataclass
class Run:
    output: Path
    events: list[Event] = field(default_factory=list)
    seconds: float = 0.0
    status: int | None = None
    killed: str | None = None
    """When the drill killed it, in words."""
    killed_in_a_save: bool = False

    def calls(self, kind: str, rank: int | None = None) -> list[Call]:
        return [e for e in self.events if isinstance(e, Call) and e.kind == kind and rank in (None, e.rank)]

    def writes(self) -> list[Write]:
        return [event for event in self.events if isinstance(event, Write)]

    def recurring(self) -> set[tuple[str, str]]:
        """The patterns of the files that are finished again and again, as checkpoints are and settings are not."""
        counts = Counter(write.pattern for write in self.writes() if write.kind != "begin")
        return {pattern for pattern, count in counts.items() if count > 1}

    def ranks(self) -> list[int]:
        return sorted({call.rank for call in self.calls("batch")})

    def side_pipelines(self, rank: int) -> set[str]:
        """Those that do not feed training, such as validation, which a restart may read more or less often.

        Training reads those whose state is saved or, if there are none, the family that gives the most batches.
        """
        batches = self.calls("batch", rank)
        read = {call.pipeline for call in batches}
        if saved := read & {call.pipeline for call in self.calls("save", rank)}:
            return read - saved
        [(family, _)] = Counter(call.family for call in batches).most_common(1)
        return {call.pipeline for call in batches if call.family != family}

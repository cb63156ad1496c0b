"""The samples of a tar archive by their places, so that the files of one need not be next to each other."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from ckptds.files.parsing import BadRecord
from ckptds.files.tar import TarParser


class ArchiveParser(TarParser):
    def scattered_samples(self) -> list[list[int]]:
        """For each sample, in the order of their first files, where each run of its files starts and ends.

        A run that repeats an extension of its key starts another sample, as it does in a sorted archive.
        """
        samples: list[list[int]] = []
        last: dict[str, tuple[list[int], set[str]]] = {}
        offset = 0
        for key, run in groupby(self.members(), attrgetter("key")):
            members = list(run)
            extensions = {member.extension for member in members}
            if key not in last or not last[key][1].isdisjoint(extensions):
                last[key] = [], set()
                samples.append(last[key][0])
            last[key][0].extend((offset, offset := members[-1].end))
            last[key][1].update(extensions)
        if self._unclosed:  # Any sample may lack a file.
            raise self.truncated(f"offset {offset}")
        return samples

    def sample_in(self, bounds: Sequence[int]) -> dict[str, Any] | None:
        """The sample whose runs start and end there, or None if there is no such sample."""
        files: dict[str, Any] = {}
        key, size = None, 0
        for offset, end in zip(bounds[::2], bounds[1::2], strict=True):
            while offset < end:
                member = self._next_member(offset)
                if member is None or member.end > end or key not in (None, member.key):
                    return None
                key, offset, size = member.key, member.end, size + member.size + len(member.extension)
                if problem := self._problem(member, files, size):
                    self.offset = bounds[-1]
                    raise self.error(f"offset {member.start - 512}", problem, BadRecord)
                files[member.extension] = self._read(member)
        self.offset = bounds[-1]
        return None if key is None else {"__key__": key, **files}

"""The file and the number in it of a source's element, for `trace`."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import takewhile

import numpy as np

from ckptds.errors import DataError
from ckptds.files.indexed import IndexedFiles
from ckptds.files.sequential import Reader
from ckptds.files.source import FileSource


def by_index(stage: FileSource, index: int) -> tuple[int, int | None]:
    """The file's number in the list, and the record's number in the file. `list_files` yields whole files."""
    if not isinstance(stage, IndexedFiles):
        return index, None
    files, numbers = stage.route(np.array([index], np.int64))
    return int(files[0]), int(numbers[0])


def by_offsets(reader: Reader, file: int, ends: Sequence[int]) -> list[int | None]:
    """The numbers of the records that end at these offsets. Bad records count too, so the file is read up to there."""
    starts: list[int] = []
    last = max(ends)
    with reader.paths.open(file) as stored, closing(reader.parser(stored)) as parser:
        with suppress(DataError):
            starts.extend(takewhile(lambda start: start < last, parser.offsets()))
        reached = parser.offset
    return [bisect_left(starts, end) - 1 if end <= reached and starts else None for end in ends]

"""Finding where the records of one file start, and which of them are bad."""

import io
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_64

from ckptds.errors import DataError
from ckptds.files.identity import sample_of
from ckptds.files.indexes.archives import ArchiveParser
from ckptds.files.indexes.catalog import SLOT, Shard, sealed
from ckptds.files.jsonl import JsonlParser
from ckptds.files.lines import LinesParser
from ckptds.files.parsing import BadRecord, Misfit, StreamParser, advised, pass_one
from ckptds.files.sequential import Reader
from ckptds.files.streams import Relayed
from ckptds.files.tar import ReadTar
from ckptds.files.text import TextParser
from ckptds.identity.content import content_digest
from ckptds.storage.stored import Stored, StoredStream

MOST_PROBLEMS = 1000
"""How many of one file's bad records are described."""
_STEP = 2**19
_BLOCK = _STEP + 8
"""More than a stream's buffer holds, so that it reads straight into ours."""
_SLOTS_AT_ONCE = 2**12
_LINE_FEED, _SPACE = 10, 32


class Scanned(NamedTuple):
    shard: Shard
    """It has no name yet."""
    problems: list[str]


def settings_of(reader: Reader) -> str:
    """A digest of what decides which records are bad, beyond the arguments that decide where they start."""
    functions = [list(found) for found in reader.fingerprints.values()]
    return content_digest([reader.max_record_bytes, getattr(reader, "types", None), functions])


def parser_for(reader: Reader, stored: Stored) -> StreamParser[Any]:
    parser = ArchiveParser(reader, stored) if isinstance(reader, ReadTar) else reader.parser(stored)
    assert isinstance(parser, StreamParser)
    return parser


class _Slots:
    """Writes many at once, however they come."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._pending: list[NDArray[np.int64]] = []
        self.count = self._written = 0
        self.checksum = xxh3_64()

    def add(self, offsets: ArrayLike) -> None:
        self._pending.append(values := np.asarray(offsets, np.int64))
        self.count += len(values)
        if self.count - self._written >= _SLOTS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if self.count > self._written:
            slots = sealed(np.concatenate(self._pending), np.arange(self._written, self.count))
            self._pending, self._written = [], self.count
            self.checksum.update(data := slots.astype(SLOT, copy=False).tobytes())
            self._write(data)


def scan(reader: Reader, check: bool, write: Callable[[bytes], object]) -> Scanned:
    """Pass the slots of the reader's only file to `write`. With `check`, the file is then read again and parsed."""
    slots, samples = _Slots(write), None
    with reader.paths.open(0) as stored:
        stored.longest_step = max(stored.longest_step, _STEP)
        shard = Shard(size=stored.size, version=stored.version, stamp=stored.stamp, sample=sample_of(stored))
        try:
            with closing(parser_for(reader, stored)) as parser:
                shard = shard._replace(compressed=_is_compressed(parser.stream))
                if isinstance(parser, ArchiveParser):
                    samples = _scan_archive(parser, shard.compressed, slots)
                elif isinstance(parser, TextParser):
                    shard = shard._replace(encoding=parser.encoding)
                    shard = shard._replace(first_line=_scan_text(parser, slots))
                else:
                    _scan_records(parser, slots.add)
        except Misfit as error:
            raise advised(error) from None
        except DataError as error:
            shard = shard._replace(damage=str(error))
    if not slots.count:
        slots.add([0])
    slots.flush()
    records = len(samples) if samples else slots.count - 1
    bad, problems = _check(reader, records, samples) if check and records else (b"", [])
    if shard.damage and shard.damage not in problems:
        problems.append(shard.damage)
    shard = shard._replace(records=records, slots=slots.count, checksum=slots.checksum.digest())
    return Scanned(shard._replace(settings=settings_of(reader), checked=check, bad=bad), problems)


def _is_compressed(stream: io.BufferedReader) -> bool:
    raw = stream.raw
    return _is_compressed(raw.source) if isinstance(raw, Relayed) else not isinstance(raw, StoredStream)


def _scan_records(parser: StreamParser[Any], add: Callable[[list[int]], object]) -> None:
    """The slots of any format, up to any damage."""
    offsets = [parser.offset]
    try:
        while pass_one(parser):
            offsets.append(parser.offset)
            if len(offsets) == _SLOTS_AT_ONCE:
                full, offsets = offsets, []
                add(full)
    finally:
        add(offsets)


def _scan_archive(parser: ArchiveParser, compressed: bool, slots: _Slots) -> list[list[int]] | None:
    """Returns the samples of an unsorted archive."""
    offsets: list[int] = []
    try:
        _scan_records(parser, offsets.extend)
    except Misfit as error:
        if compressed:
            raise Misfit(f"{error} Or decompress it, since an index can gather the files of a plain archive.") from None
        offsets.clear()
        samples = parser.scattered_samples()
        offsets += accumulate(map(len, samples), initial=len(samples) + 1)
        offsets += chain.from_iterable(samples)
        return samples
    finally:
        slots.add(offsets)
    return None


def _scan_text(parser: TextParser[Any], slots: _Slots) -> int:
    """Returns the first record's line, if every later line is one record."""
    start, before = parser.offset, parser.count
    try:
        next(parser.records(), None)  # Some signs of a wrong reader or argument show only in parsing.
    except DataError as error:
        if isinstance(error, Misfit):
            raise
    parser.jump(start, before)
    if isinstance(parser, LinesParser | JsonlParser) and parser.newline == b"\n":
        slots.add([start])
        lines = _scan_lines(parser.stream, start, isinstance(parser, JsonlParser), slots)
    else:
        _scan_records(parser, slots.add)
        lines = parser.count - before
    return before + 1 if lines == slots.count - 1 else 0


def _scan_lines(stream: io.BufferedReader, offset: int, drop_blank: bool, slots: _Slots) -> int:
    """Add the end of each line, a block at a time, and count the lines."""
    lines = 0
    begun = filled = False  # Whether the line in progress has any bytes, and any but spaces.
    marks = np.empty(_BLOCK + 8, bool)
    for block in _blocks(stream):
        ends, size, rest = _line_ends(block, marks), len(block), 0
        if len(ends):
            lines, rest = lines + len(ends), int(ends[-1])
            if drop_blank:
                blank = [0] if not filled and _is_blank(block, 0, int(ends[0])) else []
                doubtful = (block.take(ends[:-1]) <= _SPACE).nonzero()[0].tolist()
                blank += [line + 1 for line in doubtful if _is_blank(block, ends[line], ends[line + 1])]
                ends = np.delete(ends, blank) if blank else ends
            slots.add(ends + offset)
            begun = filled = False
        if rest < size:
            begun, filled = True, filled or not _is_blank(block, rest, size)
        offset += size
    if filled or (begun and not drop_blank):
        slots.add([offset])
    return lines + begun


def _blocks(stream: io.BufferedReader) -> Iterator[NDArray[np.uint8]]:
    """Each is valid until the next is asked for."""
    if _is_compressed(stream):  # On meeting damage, `readinto1` would lose what the stream had buffered.
        while data := stream.read1(_BLOCK):
            yield np.frombuffer(data, np.uint8)
    else:
        block = np.empty(_BLOCK, np.uint8)
        while size := stream.readinto1(block.data):
            yield block[:size]


def _line_ends(data: NDArray[np.uint8], marks: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The place after each line feed. numpy is slow to find sparse marks, so this looks among groups of eight first."""
    size = len(data)
    np.equal(data, _LINE_FEED, out=marks[:size])
    marks[size : size + 8] = False
    groups = marks[: size // 8 * 8 + 8].view(np.uint64)
    hits = groups.astype(bool).nonzero()[0]
    within = groups.take(hits).view(bool).nonzero()[0]
    return (hits.take(within >> 3) << 3) + (within & 7) + 1


def _is_blank(block: NDArray[np.uint8], start: int, end: int) -> bool:
    return bool(block[start] <= _SPACE) and block[start:end].tobytes().isspace()


def _check(reader: Reader, records: int, samples: list[list[int]] | None) -> tuple[bytes, list[str]]:
    bad = bytearray()
    problems: list[str] = []
    with reader.paths.open(0) as stored, closing(parser_for(reader, stored)) as parser:
        faults = _faults(parser, records) if samples is None else _faults_of_samples(parser, samples)
        for numbers, error in faults:
            bad += np.array(numbers, SLOT).tobytes()
            if len(problems) < MOST_PROBLEMS:
                problems.append(str(error))
    return bytes(bad), problems


def _faults(parser: StreamParser[Any], records: int) -> Iterator[tuple[range, DataError]]:
    """Each error, and the records that `on_error="skip"` drops for it."""
    number = 0
    while number < records:
        try:
            for _ in parser.records():
                number += 1
            return
        except Misfit as error:
            raise advised(error) from None
        except BadRecord as error:
            yield range(number, number + 1), error
            number += 1
            with suppress(DataError):  # Then it was not listed.
                if error.step_over:
                    error.step_over()
        except DataError as error:
            if number < records:
                yield range(number, records), error
            return


def _faults_of_samples(parser: StreamParser[Any], samples: list[list[int]]) -> Iterator[tuple[range, DataError]]:
    assert isinstance(parser, ArchiveParser)
    for number, bounds in enumerate(samples):
        try:
            parser.sample_in(bounds)
        except DataError as error:
            yield range(number, number + 1), error

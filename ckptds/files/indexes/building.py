"""Writing an index: scanning the files that need it, and copying the slots of the others from the last one."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ckptds.common.progress import Progress
from ckptds.files.indexes.catalog import MARK, Catalog, DamagedIndex, Shard, blocks_of, has_sound_slots, read_catalog
from ckptds.files.indexes.locking import only_builder
from ckptds.files.indexes.pinning import Request
from ckptds.files.indexes.scanning import Scanned, scan, settings_of
from ckptds.files.indexes.staleness import is_untouched, open_verified
from ckptds.files.sequential import Reader
from ckptds.identity.content import content_digest
from ckptds.kernel.stage import Role, runs_user_code
from ckptds.storage.access import Access
from ckptds.storage.atomic import AtomicFile
from ckptds.storage.folders import Write, folder_at
from ckptds.storage.opening import open_stored
from ckptds.storage.stored import Stored
from ckptds.storage.tasks import side_by_side
from ckptds.storage.urls import is_url, shown

if TYPE_CHECKING:
    from concurrent.futures import Executor

_TASKS_AHEAD = 256
_REMOTE_FILES_AT_ONCE = 8


class IndexReport(NamedTuple):
    """What `build_index` has found.

    Attributes:
        files: How many files the index lists.
        scanned: How many of them were read, because they are new or have changed.
        records: How many records they hold, bad ones included.
        bad_records: How many of those are bad, in the files that have been checked.
        problems: A message for each damaged file, and for up to 1,000 bad records of each file.
    """

    files: int
    scanned: int
    records: int
    bad_records: int
    problems: list[str]


def arguments_of(reader: Reader) -> dict[str, Any]:
    """Those that decide where records start."""
    return {name: value for name, value in reader.fields(Role.SHAPING).items() if name != "types"}


def is_for(catalog: Catalog, reader: Reader) -> bool:
    return catalog.op == reader.op and content_digest(catalog.arguments) == content_digest(arguments_of(reader))


def lacks_check(shard: Shard, check: bool, settings: str) -> bool:
    """Whether an unchanged file must be read again to know what is wrong with it."""
    return (check and not shard.checked) or ((check or bool(shard.damage)) and shard.settings != settings)


def update(reader: Reader, index: str, check: bool, executor: Executor | None) -> IndexReport:
    """Make the index that of the reader's files as they are now."""
    with only_builder(index, reader.paths.access):
        return rebuild(reader, index, check, executor)


def rebuild(reader: Reader, index: str, check: bool, executor: Executor | None = None) -> IndexReport:
    """`update`, for a caller that holds the lock."""
    patterns, exclude = reader.paths.request
    request = Request.of(patterns or reader.paths, exclude)
    files = reader.paths.over(path for path in reader.paths if path != index)
    settings, names = settings_of(reader), request.names(files)
    with ExitStack() as stack:
        stored = old = None
        with suppress(FileNotFoundError, DamagedIndex):
            stored = stack.enter_context(open_stored(index, files.access))
            old = read_catalog(stored)
        kept: dict[int, tuple[Shard, int]] = {}
        if stored and old and is_for(old, reader):
            numbers, starts = old.numbers_of(files), old.starts()

            def keep_if_unchanged(number: int) -> None:
                if (place := numbers[number]) is None:
                    return
                shard = old.shards[place]
                outdated = lacks_check(shard, check, settings) or (
                    runs_user_code(reader) and shard.settings != settings
                )
                if not (outdated or (check and shard.bad)):  # Bad records are reported anew.
                    with files.open(number) as data:
                        if is_untouched(data, shard) and has_sound_slots(stored, starts[place], shard):
                            kept[number] = shard._replace(name=names[number]), starts[place]

            files.each(keep_if_unchanged)
        heading = Catalog(reader.op, arguments_of(reader), request.pins(files), request.exclude, [])
        sources = [kept.get(number) or (names[number], path) for number, path in enumerate(files)]
        shards = [shard for shard, _ in sources if isinstance(shard, Shard)]
        if old and len(kept) == len(files) and old[1:5] == (*heading[1:4], shards):
            return _report(shards, 0, [shard.damage for shard in shards if shard.damage])
        return _write(index, heading, sources, stored, _Scanner(reader, check, executor))


def complete(reader: Reader, index: str, check: bool) -> None:
    """Read again those of the reader's files that lack a check, and leave the list as it is. It needs the lock."""
    files, settings = reader.paths, settings_of(reader)
    with open_stored(index, files.access) as stored:
        old = read_catalog(stored)
        sources: list[Source] = list(zip(old.shards, old.starts(), strict=False))
        for number, place in enumerate(old.numbers_of(files)):
            if place is not None and lacks_check(shard := old.shards[place], check, settings):
                open_verified(reader.op, index, files, number, shard).close()
                sources[place] = shard.name, files[number]
        _write(index, old, sources, stored, _Scanner(reader, check, None))


Source: TypeAlias = tuple[Shard, int] | tuple[str, str]
"""A shard and where the last index has its slots, or the name and the path of a file to scan."""


def _write(index: str, heading: Catalog, sources: list[Source], last: Stored | None, scanner: _Scanner) -> IndexReport:
    paths = [path for _, path in sources if isinstance(path, str)]
    shards: list[Shard] = []
    problems: list[str] = []
    records = 0
    with (
        Progress(f"indexing {shown(index)}", len(paths), "files") as progress,
        _replacing(index, scanner.reader.paths.access) as write,
    ):

        def write_slots(data: bytes) -> None:
            nonlocal records
            write(data)
            records += len(data) // 8
            progress.advance(0, f"{records:,} records")

        write(MARK)
        with closing(scanner.results(paths, write_slots)) as results:
            for known, start in sources:
                if isinstance(known, Shard):
                    assert last and isinstance(start, int)
                    for block in blocks_of(last, start, known):
                        write(block)
                    shards.append(known)
                    problems += [known.damage] if known.damage else []
                else:
                    scanned = next(results)
                    shards.append(scanned.shard._replace(name=known))
                    problems += scanned.problems
                    progress.advance(1, f"{records:,} records")
        write(heading._replace(shards=shards).ending())
    return _report(shards, len(paths), problems)


def _report(shards: list[Shard], scanned: int, problems: list[str]) -> IndexReport:
    records, bad = sum(shard.records for shard in shards), sum(len(shard.bad_records) for shard in shards)
    return IndexReport(len(shards), scanned, records, bad, problems)


@contextmanager
def _replacing(index: str, access: Access) -> Iterator[Write]:
    """The new file takes the place of the old only when it is whole."""
    if not is_url(index):
        with AtomicFile(index) as file:
            yield file.write
        return
    import tempfile  # Slow to import.

    with tempfile.TemporaryFile() as copy:  # An upload may have to start over, and a scan should not.
        yield copy.write

        def upload(write: Write) -> None:
            copy.seek(0)
            while block := copy.read(2**23):
                write(block)

        folder, _, name = index.rpartition("/")
        folder_at(folder, access).write(name, upload)


class _Scanner(NamedTuple):
    reader: Reader
    check: bool
    executor: Executor | None

    def results(self, paths: list[str], write: Callable[[bytes], object]) -> Generator[Scanned, None, None]:
        """In order. Each file's slots go to `write` before its result is yielded."""
        files = self.reader.paths
        settings: Mapping[str, Any] = {"fingerprints": self.reader.fingerprints}  # A worker might take others.
        readers = (self.reader.replace(paths=files.over([path]), **settings) for path in paths)
        if self.executor is None and not files.remote:
            yield from (scan(reader, self.check, write) for reader in readers)
            return
        if self.executor is None:
            found = side_by_side(partial(_scan_whole, self.check), readers, _REMOTE_FILES_AT_ONCE)
        else:
            found = self._on_executor(self.executor, readers)
        for scanned, slots in found:
            write(slots)
            yield scanned

    def _on_executor(self, executor: Executor, readers: Iterator[Reader]) -> Iterator[tuple[Scanned, bytes]]:
        import cloudpickle

        futures = (executor.submit(_scan_pickled, self.check, cloudpickle.dumps(reader)) for reader in readers)
        waiting = deque(islice(futures, _TASKS_AHEAD))
        try:
            while waiting:
                yield waiting.popleft().result()
                waiting.extend(islice(futures, 1))
        finally:
            for future in waiting:
                future.cancel()


def _scan_whole(check: bool, reader: Reader) -> tuple[Scanned, bytes]:
    blocks: list[bytes] = []
    return scan(reader, check, blocks.append), b"".join(blocks)


def _scan_pickled(check: bool, reader: bytes) -> tuple[Scanned, bytes]:
    return _scan_whole(check, pickle.loads(reader))

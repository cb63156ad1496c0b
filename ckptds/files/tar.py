"""read_tar.

`tarfile` parses the headers, but walking them is done here: `TarFile` keeps every member in memory, and takes a
damaged or missing header for the end of the archive.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

from ckptds.common.messages import log, show
from ckptds.errors import DataError
from ckptds.files.parsing import Misfit, StreamParser
from ckptds.files.sequential import Reader, file_layout
from ckptds.storage.stored import Stored

_BLOCK = 512
_MAX_EXTENSION_BYTES = 2**20
"""For a long name or a pax header."""
_VOLUME_LABEL = b"V"
_METADATA = re.compile(r"__meta__($|/)")
"""WebDataset's place for what is no sample. It leaves out all such names, but `__background__/` may be a class."""
_SAMPLES_AHEAD, _BYTES_AHEAD = 32, 2**16
_MOST_KINDS = 64


class ReadTar(Reader):
    op = "read_tar"
    layout = file_layout("offset", "sample")

    def parser(self, stored: Stored) -> "TarParser":
        return TarParser(self, stored)


class Member(NamedTuple):
    key: str
    extension: str
    size: int
    start: int
    """Where its data is."""
    regular: bool
    """Not a link, nor a sparse or special file."""

    @property
    def end(self) -> int:
        return self.start + self.size + -self.size % _BLOCK


def _pax_fields(data: bytes) -> dict[bytes, bytes]:
    """Each field is "<length> <name>=<value>\\n", where the length counts all of that."""
    fields = {}
    start = 0
    while data[start : start + 1].strip(b"\0"):
        space = data.index(b" ", start, start + 12)
        end = start + int(data[start:space])
        if not space < end <= len(data) or data[end - 1 : end] != b"\n":
            raise ValueError
        name, _, value = data[space + 1 : end - 1].partition(b"=")
        fields[name] = value
        start = end
    return fields


class TarParser(StreamParser[ReadTar]):
    """`offset` is the end of a sample's last member. The stream is ahead of it, since a sample ends at the next key."""

    _ahead: Member | None = None
    _looked = False
    _unclosed = False
    """The file ends after a member, without the empty blocks that close an archive."""
    _kinds: Sequence[frozenset[str]] = ()
    """The sets of extensions that samples have had. The first is that of the file's first sample."""
    _order_checked = False

    def jump(self, offset: int, count: int = 0) -> None:
        self.offset, self.count, self._looked = offset, count, False

    def seek_boundary(self, offset: int) -> bool:
        self._recall_first()
        if offset % _BLOCK or self.stream.seek(offset) != offset:
            return False
        try:  # The run that stood here had read this header, to end its sample.
            self._ahead, self._looked = self._next_member(offset), True
        except DataError:
            return False
        return True

    def _go_to(self, offset: int, place: int) -> None:
        if self.stream.seek(min(offset, 2**62)) != offset:
            raise self.truncated(f"offset {place}")

    def _next_header(self, offset: int) -> tuple[Any, int] | None:
        """A header and where it ends. Empty blocks end an archive, but another may have been joined to it."""
        import tarfile

        closed = False
        while (block := self.stream.read(_BLOCK)).count(0) == _BLOCK:
            closed, offset = True, offset + _BLOCK
        if len(block) < _BLOCK:
            if (closed and not any(block)) or (offset and not block):
                self._unclosed = not closed
                return None
            raise self.truncated(f"offset {offset}")
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if header.size >= 0:
                return header, offset + _BLOCK
        except tarfile.HeaderError:
            pass
        cause = "The file is damaged" if offset else "This is not a tar file, or it is damaged"
        raise self.error(f"offset {offset}", f"there is no valid header. {cause}.")

    def _next_member(self, offset: int, blamed: int | None = None) -> Member | None:
        """The next file that belongs to a sample. The stream is left at its data. `blamed` is a truncation's place."""
        import tarfile

        overrides: dict[bytes, bytes] = {}
        self._go_to(offset, offset if blamed is None else blamed)
        while found := self._next_header(offset):
            header, start = found
            place = f"offset {start - _BLOCK}"
            name, size = header.name, header.size
            if header.type in (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE, tarfile.GNUTYPE_LONGNAME):
                overrides = self._extension(header.type == tarfile.GNUTYPE_LONGNAME, size, place, overrides)
            elif header.type not in (tarfile.XGLTYPE, tarfile.GNUTYPE_LONGLINK):
                name = overrides.get(b"path", b"").decode("utf-8", "surrogateescape") or name
                size = 0 if header.isdir() else int(overrides.get(b"size", size))
                folder, slash, base = name.rpartition("/")
                stem, dot, extension = base.partition(".")
                if stem and dot and not (header.isdir() or header.type == _VOLUME_LABEL or _METADATA.match(name)):
                    regular = header.isreg() and not header.issparse() and b"sparse" not in overrides
                    return Member(folder + slash + stem, extension.lower(), size, start, regular)
                overrides = {}
            offset = start + size + -size % _BLOCK
            self._go_to(offset, start - _BLOCK)
        if overrides and self._unclosed:
            raise self.truncated(f"offset {offset}")
        return None

    def _extension(self, is_name: bool, size: int, place: str, earlier: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """What an extension header, after any `earlier` ones, says about the next member."""
        if size > _MAX_EXTENSION_BYTES:
            raise self.error(place, f"a header of {size} bytes is past the limit of {_MAX_EXTENSION_BYTES}.")
        data = self.read_claimed(size)
        if len(data) < size:
            raise self.truncated(place)
        try:
            fields = {b"path": data.partition(b"\0")[0]} if is_name else _pax_fields(data)
            if int(fields.get(b"size", 0)) < 0:
                raise ValueError
        except ValueError:
            raise self.error(place, "a pax header is malformed. The file is damaged.") from None
        kept: dict[bytes, bytes] = {name: fields[name] for name in (b"path", b"size") if name in fields}
        if any(name.startswith(b"GNU.sparse.") for name in fields):
            kept[b"sparse"] = b""
        return earlier | kept

    def members(self, offset: int = 0) -> Iterator[Member]:
        """Every file from `offset` on that belongs to a sample, in any order of keys. The position stays."""
        while member := self._next_member(offset):
            yield member
            offset = member.end

    def _runs(self, offset: int = 0) -> Iterator[tuple[str, frozenset[str]]]:
        """The key and the extensions of each run of adjacent members, up to any damage."""
        with suppress(DataError):
            for key, run in groupby(self.members(offset), attrgetter("key")):
                yield key, frozenset(member.extension for member in run)

    def _recall_first(self) -> None:
        """For a parser that has not read the file's first sample itself."""
        if not self._kinds:
            self._kinds = [kind for _, kind in islice(self._runs(), 1)]

    def _look_further(self, offset: int) -> None:
        """A first sample of one file may be a half. In a small archive that can be known before it is yielded."""
        for _, kind in islice(self._runs(offset), _SAMPLES_AHEAD):
            self._check_kind(kind)
            if self._order_checked or self.stream.tell() > _BYTES_AHEAD:
                break

    def _check_kind(self, kind: frozenset[str]) -> None:
        """Two samples with no extension in common may be halves. Only then are all the headers read, to find out."""
        if self._order_checked or kind in self._kinds:
            return
        if any(map(kind.isdisjoint, self._kinds)):
            self._check_order()
            self._order_checked = True
        elif len(self._kinds) < _MOST_KINDS:
            self._kinds = [*self._kinds, kind]

    def _check_order(self) -> None:
        seen: dict[str, frozenset[str]] = {}
        for key, kind in self._runs():
            if (earlier := seen.setdefault(key, kind)).isdisjoint(kind):
                raise self.error(
                    f"sample {show(key)}",
                    f"its files {show(min(earlier))} and {show(min(kind))} are not next to each other, so it would "
                    "come in halves. Sort the archive by name, as tar --sort=name does, or pass index=.",
                    Misfit,
                )

    def _next_sample(self, *, read: bool) -> dict[str, Any] | None:
        if self.offset:
            self._recall_first()
        if not self._looked:
            self._ahead, self._looked = self._next_member(self.offset), True
        member = self._ahead
        if member is None:
            if self._unclosed and not self.count:
                raise self.truncated(f"offset {self.offset}")
            return None
        key = member.key
        files: dict[str, bytes | None] = {}
        size, end = 0, self.offset
        while member is not None and member.key == key:
            size += member.size + len(member.extension)
            if problem := self._problem(member, files, size):
                self._ahead = member
                raise self.refused_record(f"offset {member.start - _BLOCK}", problem, self._pass_rest)
            files[member.extension] = self._read(member) if read else None
            end, member = member.end, self._member_after(member)
        self._check_kind(kind := frozenset(files))
        if not self.offset and len(kind) == 1 and end < _BYTES_AHEAD:
            self._look_further(end)
        if member is None and self._unclosed:
            self._check_last(kind, end)
        self._ahead, self.offset = member, end
        self.count += 1
        return {"__key__": key, **files}

    def _read(self, member: Member) -> bytes:
        self._go_to(member.start, member.start - _BLOCK)
        return self.read_claimed(member.size)

    def _member_after(self, member: Member) -> Member | None:
        return self._next_member(member.end, member.start - _BLOCK)

    def _problem(self, member: Member, earlier: dict[str, Any], size: int) -> str | None:
        if not member.regular:
            return (
                f"{show(f'{member.key}.{member.extension}')} is a link, or a sparse or special file, so its bytes are "
                "not there. Pack it with tar --dereference --hard-dereference, and without --sparse."
            )
        if size > self.reader.max_record_bytes:
            return self.too_large(f"sample {show(member.key)}")
        if member.extension in earlier or member.extension == "__key__":
            return f"sample {show(member.key)} has two files that end in {show(member.extension)}. Rename one."
        return None

    def _pass_rest(self) -> None:
        """Go to the end of the sample that `_ahead` belongs to."""
        first = self._ahead
        while first and self._ahead and self._ahead.key == first.key:
            self.offset, self._ahead = self._ahead.end, self._member_after(self._ahead)
        self.count += 1

    def _check_last(self, kind: frozenset[str], end: int) -> None:
        """In an archive that was not closed, only a comparison with the first sample shows that the last is whole."""
        if not self.count or not self._kinds or not kind >= self._kinds[0]:
            raise self.truncated(f"offset {end}")
        log.warning(
            "read_tar: %s has no end blocks. Its last sample is whole, but if the file was truncated there, "
            "later samples are missing.",
            self.where,
        )

    def records(self) -> Iterator[dict[str, Any]]:
        while sample := self._next_sample(read=True):
            yield sample

    def pass_record(self) -> bool:
        return self._next_sample(read=False) is not None

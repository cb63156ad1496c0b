"""read_tar.

`tarfile` parses the headers, but walking them is done here: `TarFile` keeps every member in memory, and takes a
damaged or missing header for the end of the archive.
"""

from typing import Any, NamedTuple

from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Run
from ckptds.core.description import show
from ckptds.core.layout import Snapshot
from ckptds.files.errors import DataError
from ckptds.files.sequential import Reader, StreamCursor, file_layout
from ckptds.files.storage import Stored

_BLOCK = 512
_MAX_EXTENSION_BYTES = 2**20
"""For a long name or a pax header."""


class ReadTar(Reader):
    op = "read_tar"
    layout = file_layout("offset", "sample")

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _TarCursor(self, ctx, state)


class _Member(NamedTuple):
    key: str
    extension: str
    size: int
    start: int
    """Where its data is."""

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


class _TarCursor(StreamCursor[ReadTar]):
    """`offset` is the end of a sample's last member. The stream is ahead of it, since a sample ends at the next key."""

    _ahead: _Member | None = None
    _looked = False

    def enter(self, stored: Stored) -> None:
        super().enter(stored)
        self._looked = False

    def seek_boundary(self, offset: int) -> bool:
        if offset % _BLOCK or self.stream.seek(offset) != offset:
            return False
        try:  # The run that stood here had read this header, to end its sample.
            self._ahead, self._looked = self._next_member(offset), True
        except DataError:
            return False
        return True

    def _go_to(self, offset: int, place: int) -> None:
        if self.stream.seek(offset) != offset:
            raise self.truncated(f"offset {place}")

    def _next_header(self, offset: int) -> tuple[Any, int] | None:
        """A header and where it ends. Empty blocks end an archive, but another may have been joined to it."""
        import tarfile

        closed = False
        while (block := self.stream.read(_BLOCK)).count(0) == _BLOCK:
            closed, offset = True, offset + _BLOCK
        if len(block) < _BLOCK:
            if closed and not any(block):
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

    def _next_member(self, offset: int) -> _Member | None:
        """The next file that belongs to a sample. The stream is left at its data."""
        import tarfile

        overrides: dict[bytes, bytes] = {}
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
                if stem and dot and not header.isdir():
                    if not header.isreg() or header.issparse() or b"sparse" in overrides:
                        raise self.error(
                            place,
                            f"{show(name)} is a link, or a sparse or special file, so its bytes are not there. "
                            "Pack it with tar --dereference --hard-dereference, and without --sparse.",
                        )
                    return _Member(folder + slash + stem, extension.lower(), size, start)
                overrides = {}
            offset = start + size + -size % _BLOCK
            self._go_to(min(offset, 2**62), start - _BLOCK)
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

    def _next_sample(self, *, read: bool) -> dict[str, Any] | None:
        if not self._looked:
            self._ahead, self._looked = self._next_member(self.offset), True
        member = self._ahead
        if member is None:
            return None
        sample: dict[str, Any] = {"__key__": member.key}
        size, end = 0, self.offset
        while member is not None and member.key == sample["__key__"]:
            place = member.start - _BLOCK
            size += member.size + len(member.extension)
            if size > self.stage.max_record_bytes:
                raise self.too_large(f"offset {place}", f"sample {show(member.key)}")
            if member.extension in sample:
                problem = f"sample {show(member.key)} has two files that end in {show(member.extension)}. Rename one."
                raise self.error(f"offset {place}", problem)
            sample[member.extension] = self.read_claimed(member.size) if read else None
            end = member.end
            self._go_to(end, place)
            member = self._next_member(end)
        self._ahead, self.offset = member, end
        self.count += 1
        return sample

    def records(self) -> Run:
        while sample := self._next_sample(read=True):
            yield sample

    def pass_records(self, count: int) -> int:
        passed = 0
        while passed < count and self._next_sample(read=False):
            passed += 1
        return passed

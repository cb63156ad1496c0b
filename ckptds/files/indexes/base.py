"""What the readers with `index=` share."""

from typing import Any, ClassVar

from ckptds.common.lazy import lazy
from ckptds.errors import DataError
from ckptds.files.indexed import IndexedFiles
from ckptds.files.parsing import BadRecord, advised
from ckptds.files.sequential import Reader
from ckptds.kernel.cursor import Failed
from ckptds.kernel.stage import Role

WITH_INDEX: dict[type[Reader], type["ByIndex"]] = {}


class ByIndex(IndexedFiles):
    """A subclass names the `plain` reader, whose arguments it takes."""

    plain: ClassVar[type[Reader]]
    on_error: str

    def __init_subclass__(cls) -> None:
        if "plain" in vars(cls):
            cls.op, cls.tag = cls.plain.op, f"{cls.plain.op}_with_index"
            for name, field in cls.plain._fields.items():
                setattr(cls, name, field)
            WITH_INDEX[cls.plain] = cls
        super().__init_subclass__()

    @staticmethod
    def of(reader: Reader, **more: Any) -> "ByIndex":
        return WITH_INDEX[type(reader)](**{name: getattr(reader, name) for name in reader.roles}, **more)

    @lazy
    def reader(self) -> Reader:
        """The same without an index, for its parsers."""
        return self.plain(**{name: getattr(self, name) for name in self.plain.roles})

    def fields(self, *roles: Role) -> dict[str, Any]:
        return self.reader.fields(*roles)

    def portable(self) -> dict[str, Any]:
        return self.reader.portable()

    def failed(self, error: DataError) -> Failed:
        """What takes the place of a record that cannot be read, if anything may."""
        if not isinstance(error, BadRecord):
            raise advised(error) from error.__cause__
        if self.on_error == "skip":  # The length is fixed by now.
            public = DataError(f"{error} To drop it, put ignore_errors() after the reader or its shuffle.")
        else:
            public = advised(error)
        if self.lenient:
            return Failed(public)
        raise public from error.__cause__

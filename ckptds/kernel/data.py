"""How a stage's data is known. A state cannot hold the data, so it holds an identity: a few small, plain values."""

from typing import Any, NamedTuple, TypeAlias

from ckptds.identity.data import without_added

Arguments: TypeAlias = dict[str, Any]


class Comparison(NamedTuple):
    keys: list[str]
    """Those that count, of the keys in which two identities differ."""
    words: str = ""
    """What has changed, if there is a better way to say it than by the keys' values."""
    way_out: str = ""


class Data:
    """The base class serves a stage that has no data.

    Methods that take no stage, or None for it, also work on a description that comes from a blob.
    """

    in_files = False
    unshown: tuple[str, ...] = ()
    """Keys of the identity that would tell a person nothing."""

    def identify(self, stage: Any) -> Arguments:
        """What a restore compares in place of the DATA fields."""
        return {}

    def summary(self, stage: Any) -> list[str]:
        """How `repr` shows the DATA fields. It does no I/O."""
        return []

    def listings(self, stage: Any) -> dict[str, str]:
        """For data that was looked up: a digest of what was found, by one of what was asked for. It does no I/O."""
        return {}

    def takes_io(self, stage: Any) -> bool:
        """Whether `identify` does I/O. If so, it is called when a cursor opens, so that saving a state does none."""
        return self.in_files

    def is_opaque(self, stage: Any) -> bool:
        """Whether reading the data runs the user's code, as the `__getitem__` of a torch dataset does."""
        return False

    def compare(self, names: list[str], old: Arguments, new: Arguments, stage: Any) -> Comparison:
        """`names` differ between two descriptions. `stage` is the one that `new` describes, or None."""
        return Comparison(names)

    def digested(self, arguments: Arguments) -> Arguments:
        """The part of a description that goes into digests. It must be the same wherever the data lies."""
        return without_added(arguments)

    def digested_in_format_1(self, arguments: Arguments, stage: Any) -> Arguments:
        return self.digested(arguments)

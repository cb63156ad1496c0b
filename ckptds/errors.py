"""Every exception and warning that ckptds raises under its own name."""


class CheckpointError(Exception):
    """Saving or restoring failed. A failed restore leaves the iterator where it was."""


class CorruptBlobError(CheckpointError, ValueError):
    """The bytes are damaged, of another kind, past a stated limit, or from a newer format."""


class MismatchError(CheckpointError, ValueError):
    """The blob is whole, but it belongs to another pipeline or to other data."""


class NotSerializableError(CheckpointError, TypeError):
    """A value or a dataset cannot be stored so that it comes back the same."""


class OutOfRangeError(Exception):
    """`get_next()` found the end of the data. Not a `StopIteration`, so no enclosing loop swallows it."""


class CheckpointWarning(UserWarning):
    """A restore went ahead, but something about it deserves a look."""

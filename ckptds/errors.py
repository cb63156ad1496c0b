"""Every exception and warning that ckptds raises under its own name."""


class CheckpointError(Exception):
    """Saving or restoring failed. A failed restore leaves the iterator where it was."""


class CorruptBlobError(CheckpointError, ValueError):
    """The bytes are damaged, of another kind, past a stated limit, or from a newer format."""


class MismatchError(CheckpointError, ValueError):
    """The blob is whole, but it belongs to another pipeline or to other data."""


class NotSerializableError(CheckpointError, TypeError):
    """A value or a dataset cannot be stored so that it comes back the same."""


class DataError(ValueError):
    """A file is damaged, cut short, past a size limit, or not what the reader was told to expect.

    The message names the file, the place in it and the ways to go on. An I/O error is an `OSError` instead.
    """


class NoFilesError(FileNotFoundError, ValueError):
    """A path or a glob leads to no file."""


class WorkerError(RuntimeError):
    """Workers could not do what a serial run would have done: they died, or something could not be sent to them.

    It says nothing about the element itself, so `ignore_errors` never drops it. The iterator stays where it was.
    """


class SetupError(ValueError):
    """A stage cannot run where, or how, it has been told to. No element is at fault."""


class OutOfRangeError(Exception):
    """`get_next()` found the end of the data. Not a `StopIteration`, so no enclosing loop swallows it."""


class CheckpointWarning(UserWarning):
    """A restore went ahead, but something about it deserves a look."""

"""What readers raise about the data itself. I/O failures are `OSError`."""


class DataError(ValueError):
    """A file is damaged, cut short, past a size limit, or not what the reader was told to expect."""


class NoFilesError(FileNotFoundError, ValueError):
    """A path or a glob leads to no file."""

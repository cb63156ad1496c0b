"""Other libraries' iterators and loaders, behind one pair of state methods."""

from collections.abc import Generator, Iterator
from typing import Any

METHOD_PAIRS = (("save_state", "restore_state"), ("state_dict", "load_state_dict"), ("get_state", "set_state"))


def _methods(value: Any) -> tuple[str, str] | None:
    return next((pair for pair in METHOD_PAIRS if all(callable(getattr(value, name, None)) for name in pair)), None)


class Stateful:
    """An object with state methods, or an iterable whose iterator has them. It copies nothing.

    A loader is an owner that is iterable but no iterator. It is read in passes, and applies a state to the next pass
    that it begins.
    """

    def __init__(self, value: Any) -> None:
        self.made = value
        self.is_direct = _methods(value) is not None or not hasattr(value, "__iter__")
        self.owner = value if self.is_direct else iter(value)
        methods = _methods(self.owner)
        if methods is None or not (hasattr(self.owner, "__next__") or hasattr(self.owner, "__iter__")):
            pairs = ", ".join("/".join(pair) for pair in METHOD_PAIRS)
            raise TypeError(f"expected an iterator or a loader with one of {pairs}, but got a {type(value).__name__}")
        self.methods = methods
        self.is_loader = not hasattr(self.owner, "__next__")
        self.iterator: Iterator[Any] | None = None

    def get_state(self) -> Any:
        return getattr(self.owner, self.methods[0])()

    def set_state(self, state: Any, **options: Any) -> None:
        self.end_pass()
        getattr(self.owner, self.methods[1])(state, **options)

    def __next__(self) -> Any:
        return next(self.begin_pass())

    def begin_pass(self) -> Iterator[Any]:
        """The pass in progress, or a new one."""
        if self.iterator is None:
            self.iterator = iter(self.owner) if self.is_loader else self.owner
        return self.iterator

    def end_pass(self) -> None:
        iterator, self.iterator = self.iterator, None
        if isinstance(iterator, Generator) and self.is_loader:
            iterator.close()

    def close(self) -> None:
        self.end_pass()
        self.made = None
        owner, self.owner = self.owner, None  # PyTorch's loaders stop their workers when they are dropped.
        if callable(close := getattr(owner, "close", None)):
            close()

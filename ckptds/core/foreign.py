"""Other libraries' iterators and loaders, behind one pair of state methods."""

from collections.abc import Iterator
from typing import Any

METHOD_PAIRS = (("save_state", "restore_state"), ("state_dict", "load_state_dict"), ("get_state", "set_state"))


def _methods(value: Any) -> tuple[str, str] | None:
    return next((pair for pair in METHOD_PAIRS if all(callable(getattr(value, name, None)) for name in pair)), None)


class Stateful:
    """An object with state methods, or an iterable whose iterator has them. It copies nothing."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.owner = value if _methods(value) or not hasattr(value, "__iter__") else iter(value)
        methods = _methods(self.owner)
        if methods is None or not (hasattr(self.owner, "__next__") or hasattr(self.owner, "__iter__")):
            pairs = ", ".join("/".join(pair) for pair in METHOD_PAIRS)
            raise TypeError(f"expected an iterator or a loader with one of {pairs}, but got a {type(value).__name__}")
        self.get_state, self._set_state = (getattr(self.owner, name) for name in methods)
        self._iterator: Iterator[Any] | None = None

    def set_state(self, state: Any) -> None:
        self._set_state(state)
        self._iterator = None  # Loaders apply a state to the next pass that they begin.

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = self.owner if hasattr(self.owner, "__next__") else iter(self.owner)
        return next(self._iterator)

    def close(self) -> None:
        self._iterator = None
        if callable(close := getattr(self.owner, "close", None)):
            close()

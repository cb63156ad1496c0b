"""The two lengths that are not counts."""


class _Marker(int):
    """An int, equal to tf.data's constant, that prints by name."""

    def __repr__(self) -> str:
        return "INFINITE" if self == -1 else "UNKNOWN"

    __str__ = __repr__


INFINITE: int = _Marker(-1)
UNKNOWN: int = _Marker(-2)


def shortest(lengths: list[int]) -> int:
    """The length of datasets that are read side by side until one ends."""
    if UNKNOWN in lengths:
        return UNKNOWN
    return min((length for length in lengths if length != INFINITE), default=INFINITE)


def total(lengths: list[int]) -> int:
    """The length of datasets that are each read to their end."""
    if INFINITE in lengths:
        return INFINITE
    return UNKNOWN if UNKNOWN in lengths else sum(lengths)

"""Types that only the overloads of `Dataset`'s methods mention. Nothing imports them at run time."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Literal, Protocol, TypedDict

from ckptds.common.generics import T


class Indexable(Protocol[T]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T: ...


class Table(Protocol):
    """An array or a frame. The annotation of its `[i]` does not describe the rows that `from_sequence` yields."""

    @property
    def shape(self) -> Any: ...


class MapOptions(TypedDict, total=False):
    executor: Literal["thread", "process"] | Executor
    seed: int | None
    init: Callable[[], Any] | None


class InterleaveOptions(TypedDict, total=False):
    executor: Literal["thread", "process"]
    init: Callable[[], Any] | None

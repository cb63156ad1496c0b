"""The type variable of datasets, iterators and loaders."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # Type checkers bring their own typing_extensions. The default makes a bare `Dataset` mean `Dataset[Any]`.
    from typing_extensions import TypeVar

    T = TypeVar("T", covariant=True, default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T", covariant=True)

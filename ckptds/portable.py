"""Datasets, and iterators with their datasets, as values that travel between processes."""

from collections.abc import Callable, Iterable
from typing import Any

from ckptds.codec.envelope import BytesLike, seal, unseal
from ckptds.common import checks
from ckptds.dataset import Dataset
from ckptds.errors import MismatchError
from ckptds.identity.fingerprint import fingerprint
from ckptds.iterator import DatasetIterator
from ckptds.kernel.context import Restore
from ckptds.kernel.stage import stage_of
from ckptds.state.blob import read_state
from ckptds.state.wrapping import pack_pipeline, unpack_pipeline

Functions = Iterable[Callable[..., Any]] | None


def wrap_dataset(ds: Dataset) -> bytes:
    """The dataset `ds` as bytes: its operators, arguments and arrays, and the name and fingerprint of each function.

    >>> def double(x):
    ...     return 2 * x
    >>> blob = ckptds.wrap_dataset(Dataset.range(3).map(double))
    >>> list(ckptds.unwrap_dataset(blob, functions=[double]))
    [0, 2, 4]
    """
    return seal("dataset", pack_pipeline(stage_of("wrap_dataset: ds", ds)))


def unwrap_dataset(blob: BytesLike, *, functions: Functions = None) -> Dataset:
    """The dataset that `wrap_dataset` wrapped.

    Args:
        blob: What `wrap_dataset` returned.
        functions: The functions that the dataset uses. They are looked up here, and nowhere else.

    >>> list(ckptds.unwrap_dataset(ckptds.wrap_dataset(Dataset.range(2).map(str)), functions=[str]))
    ['0', '1']
    """
    return _unpack(unseal(blob, "dataset"), functions)


def resume(blob: BytesLike, *, functions: Functions = None) -> DatasetIterator:
    """An iterator from a standalone state alone.

    Args:
        blob: What `save_state(standalone=True)` returned.
        functions: The functions that the dataset uses. They are looked up here, and nowhere else.

    >>> it = iter(Dataset.range(4))
    >>> next(it)
    0
    >>> list(ckptds.resume(it.save_state(standalone=True)))
    [1, 2, 3]
    """
    state = read_state(blob)
    if state.dataset is None:
        raise MismatchError(
            "cannot resume: the state does not hold its dataset. Save it with save_state(standalone=True), or rebuild "
            "the dataset and call restore_state."
        )
    iterator = _unpack(state.dataset, functions).iterator(epoch=state.epoch)
    iterator._restore(state._replace(dataset=None), Restore())
    return iterator


def _unpack(packed: BytesLike, functions: Functions) -> Dataset:
    if functions is not None and (callable(functions) or not isinstance(functions, Iterable)):
        raise TypeError(f"functions must be a list of functions, but got {functions!r}")
    offered = [(each, fingerprint(checks.function("each of functions", each))) for each in functions or ()]
    return Dataset(unpack_pipeline(packed, offered))

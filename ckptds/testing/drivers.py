"""One way to drive a `Dataset`'s iterator, a foreign iterator and a foreign loader, with the code for each move."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from ckptds.common.foreign import Stateful
from ckptds.dataset import Dataset
from ckptds.errors import CheckpointWarning
from ckptds.iterator import DatasetIterator
from ckptds.loader import Loader
from ckptds.testing.records import END, PASS_END, Record, record


@contextlib.contextmanager
def warnings_as_errors() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("error", CheckpointWarning)
        yield


class Driver:
    """Calls the object's own methods, and copies nothing on the way, so that its own faults show."""

    def __init__(self, made: Any) -> None:
        self.dataset = made if isinstance(made, Dataset) else None
        try:
            self.source = Stateful(made if self.dataset is None else made.iterator())
        except TypeError as error:
            raise TypeError(f"ds_fn must return a Dataset or something with state methods: {error}") from None
        self.owner = self.source.owner
        self.is_loader = self.source.is_loader
        self.is_ours = isinstance(self.owner, DatasetIterator)
        self.can_reset = not self.is_loader and callable(getattr(self.owner, "reset", None))
        self.has_epochs = self.is_loader and callable(getattr(self.owner, "set_epoch", None))
        self.name = "loader" if self.is_loader else "it"
        self.save_call, self.restore_call = (f"{self.name}.{method}" for method in self.source.methods)
        self.passes = 0
        """How many passes of a loader have ended."""
        self.lines: list[str] = []
        """Takes the code for what `next` and `restore` do beside the one call that they stand for."""

    @property
    def make_line(self) -> str:
        if self.dataset is not None:
            return "it = ds_fn().iterator()"
        return f"{self.name} = ds_fn()" if self.source.is_direct else "it = iter(ds_fn())"

    def begin(self) -> None:
        if self.is_loader and self.source.iterator is None:
            self.lines.append("it = iter(loader)")
            self.source.begin_pass()

    def next(self) -> Record:
        try:
            element = next(self.source)
        except StopIteration:
            return PASS_END if self.is_loader else END
        return record(element)

    def next_pass(self, number: int) -> None:
        """Leave a loader's pass, and tell it the number of the next, as a training loop does."""
        self.source.end_pass()
        self.passes = number
        if self.has_epochs:
            self.lines.append(f"loader.set_epoch({number})")
            self.owner.set_epoch(number)

    def restore(self, state: Any, **options: Any) -> None:
        # Only around our own, since a change of filters makes Python show others' once-only warnings again.
        with warnings_as_errors() if isinstance(self.owner, DatasetIterator | Loader) else contextlib.nullcontext():
            self.source.set_state(state, **options)

    def records(self, passes: int) -> Iterator[Record]:
        """All that is left, with the mark of its end. A loader stops when `passes` passes have ended."""
        while True:
            yield (found := self.next())
            if found is PASS_END:
                self.next_pass(self.passes + 1)
            if found is END or self.passes >= passes:
                return

    def close(self) -> None:
        self.source.close()
        self.owner = None

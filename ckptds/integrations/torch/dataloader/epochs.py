"""An epoch that has begun: the tasks that make its batches, and what a restore needs to draw them again."""

from __future__ import annotations

import warnings
from typing import Any

from ckptds.errors import CheckpointWarning, MismatchError
from ckptds.integrations.torch.dataloader.fetching import Fetch
from ckptds.integrations.torch.dataloader.memory import Digests, Memory, Values, epoch_in
from ckptds.integrations.torch.dataloader.order import Cut, Order, Sampling
from ckptds.integrations.torch.dataloader.record import Record
from ckptds.integrations.torch.dataloader.unsaved import Unsaved
from ckptds.kernel.randomness import derive

MAX_AHEAD = 256
"""The most batches that workers are ever given ahead of the trainer."""


class Epoch:
    """One epoch of an `IterableDataset`, and what those of a sampler share with it.

    A restored epoch is drawn again only at its first batch. By then the program has called `set_epoch`, and whatever
    else it does at the start of an epoch.
    """

    def __init__(self, key: int, memory: Memory, saved: Record | None = None, adapt: bool = False) -> None:
        self.key, self.memory, self.adapt = key, memory, adapt
        self.before = saved.before if saved else memory.take()
        self.digest = saved.digest if saved else ""
        self.witness = saved.recent if saved else ()
        self._since = saved.since if saved else {}
        self._seen: Digests | None = memory.digests() if saved else None
        """The attributes at a time after which only the program has changed them, if there is such a time."""
        self._is_just_restored = saved is not None
        self._at_iter: Digests = {}

    def since(self) -> Values:
        return self._since | ({} if self._seen is None else self.memory.changes(self._seen))

    def fields(self) -> dict[str, Any]:
        """Its part of a `Record`."""
        return {"before": self.before, "since": self.since(), "blocks": 1, "digest": self.digest}

    def is_over(self) -> bool:
        """Whether `set_epoch` says that the program has gone on to a later epoch."""
        began, now = epoch_in(self.before), epoch_in(self.since())
        if began is not None and now is not None and now < began:
            warnings.warn(
                f"DataLoader: the restored pass is that of set_epoch({began}), but the program has called "
                f"set_epoch({now}). It finishes the restored pass. Start the loop over epochs at loader.epoch.",
                CheckpointWarning,
                stacklevel=4,
            )
        return began is not None and now is not None and now > began

    def note_iter(self) -> None:
        if self._is_just_restored:
            self._at_iter = self.memory.digests()

    def undo_second_set_up(self) -> None:
        """A resumed program sets the restored epoch up again. A change such as `weights *= 2` must not count twice.

        What it changes after `iter`, and has changed in the middle of the epoch before, belongs to a step, and stays.
        """
        if self._is_just_restored and self._seen is not None and not self.adapt:
            of_a_step = self.memory.changes(self._at_iter).keys() & self._since.keys() if self._at_iter else set()
            again = self.memory.changes(self._seen).keys() & (self.before.keys() | self._since.keys())
            again -= of_a_step | self.memory.always()
            first = self.memory.first_values | self.before
            self.memory.apply({path: first[path] for path in again if path in first})

    def rewind(self) -> Values:
        """Put the attributes as they were at the start. Returns what the program had changed."""
        self._since, self._seen, self._is_just_restored = self.since(), None, False
        self.memory.go_back_to(self.before)
        return self._since

    def leave(self, position: int) -> None:
        """Another epoch is about to begin."""

    def confirm(self, digest: str, what: str, cause: str) -> None:
        """What has been made again must be what the saved run had."""
        if self.digest and digest != self.digest:
            problem = f"{what} differs from the checkpoint's. {cause}"
            if not self.adapt:
                raise MismatchError(
                    f"cannot resume the DataLoader's epoch: {problem} To go on at the same batch number, so that "
                    "samples may repeat or be missed, load the state with adapt=True."
                )
            message = f"DataLoader: {problem} In this epoch samples may repeat or be missed."
            warnings.warn(message, CheckpointWarning, stacklevel=1)
        self.digest = digest


class SampledEpoch(Epoch):
    def __init__(
        self,
        key: int,
        memory: Memory,
        sampling: Sampling,
        unsaved: Unsaved,
        saved: Record | None = None,
        adapt: bool = False,
    ) -> None:
        super().__init__(key, memory, saved, adapt)
        self._sampling, self._unsaved = sampling, unsaved
        self.cut = Cut(*saved.cut) if saved else sampling.cut()
        self._blocks = saved.blocks if saved else 1
        self._order: Order | None = None
        self._objects = memory.mutables() if saved else {}

    def undo_second_set_up(self) -> None:
        if self._is_just_restored:
            now = self.memory.mutables()
            self.memory.set_up_objects = {path: now[path] for path in now if now[path] is not self._objects.get(path)}
        self._objects = {}
        super().undo_second_set_up()

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"blocks": self._blocks, "cut": tuple(self.cut), "recent": self.witness}

    def task(self, step: int) -> Fetch | None:
        """None past the end."""
        sampling, order = self._sampling, self._reach(step)
        if order.length is not None and step >= self.cut.steps(order.length):
            return None
        places = self.cut.places(step, sampling.rank, order.length)
        items = order.at(places)
        # Ranks that draw their own orders must not share their augmentations either.
        key = derive(self.key, order.first_digest)
        stride = places.step if sampling.elastic else 0
        return Fetch(key, places.start, stride, items[0] if sampling.batcher is None else items)

    def steps_up_to(self, step: int) -> int:
        length = self._reach(step).length
        return step if length is None else min(step, self.cut.steps(length))

    def leave(self, position: int) -> None:
        """What the sampler carries into the next epoch must not depend on how far workers had read ahead."""
        self._reach(position + MAX_AHEAD)

    def _reach(self, step: int) -> Order:
        cut, order = self.cut, self._order
        keep_from = cut.start(step - 2 * MAX_AHEAD, None)
        if order is None or order.forgotten > cut.start(step, None):
            order = self._draw(keep_from)
        if order.length is None:
            blocks, self._order = order.blocks, None  # A sampler that raises has to start again.
            order.reach(cut.start(step + 1, None) + 1, keep_from)
            self._order = order
            if order.blocks != blocks:
                self._note(order)
        return order

    def _draw(self, keep_from: int) -> Order:
        self._order = None
        since = self.rewind()
        with self._unsaved.watched(), self.memory.drawing() as moved:
            order = Order(self._sampling, self.key)
            while order.blocks < self._blocks and order.length is None:
                order.go_on(keep_from)
            self.confirm(
                order.digest,
                f"the order that the {type(self._sampling.sampler).__name__} gives",
                "Build the sampler as before, and let it draw from the global generators or from one that is its "
                "attribute.",
            )
        self.before = moved | self.before
        self._note(order)
        self.memory.apply(since)
        self.memory.set_up_objects = {}
        self._since, self._order = {}, order
        return order

    def _note(self, order: Order) -> None:
        self._blocks, self.digest = order.blocks, order.digest
        self._seen = None if order.length is None else self.memory.digests()

"""Where a loader's seed comes from, and how ranks come to have the same one."""

import time
import warnings
from contextlib import suppress
from typing import Any, ClassVar, TypeAlias

import torch

from ckptds.errors import CheckpointWarning
from ckptds.integrations.torch.ranks import next_slot, rank_and_world

_PATIENCE = 20.0
"""How long, in seconds, a rank waits for a loader that rank 0 need not have."""
_ANOTHER_LOADERS = (
    "DataLoader: this program makes a loader for each epoch, and has given one the state of the loader before it, "
    "whose epoch had ended. So its random draws have not been those of an unbroken run. Load a state only into the "
    "loader of the epoch that it was saved in, or make one loader for all epochs."
)
_Kind: TypeAlias = tuple[str, int | None]
"""A loader's name, and the length of its dataset."""
_read: set[int | None] = set()
"""The lengths of the datasets that this process has read. A state for one of those may be its own, as in a test."""
_in_doubt: set[_Kind] = set()
"""Loaders that were given a state which may have been that of the loader for the epoch before."""


def warn_of_one_seed(drawer: str, way_out: str) -> None:
    warnings.warn(
        f"DataLoader: the ranks were seeded differently, but a loader's seed is rank 0's, so each rank's {drawer} "
        f"draws the same numbers. {way_out}",
        CheckpointWarning,
        stacklevel=1,
    )


class _Draws:
    """Seeds from one generator with no other draw and no pass between, as for a training and a validation loader."""

    _latest: ClassVar["_Draws | None"] = None

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._before = self._after = generator.get_state()

    @classmethod
    def on(cls, generator: torch.Generator) -> "_Draws":
        if cls._latest is None or cls._latest._generator is not generator or not cls._latest.are_the_last():
            cls._latest = cls(generator)
        return cls._latest

    def draw(self) -> int:
        value = torch.empty((), dtype=torch.int64, device=self._generator.device).random_(generator=self._generator)
        self._after = self._generator.get_state()
        return int(value)

    def are_the_last(self) -> bool:
        return self._generator.get_state().equal(self._after)

    def undo(self) -> None:
        if self.are_the_last():
            self._generator.set_state(self._before)
            self._after = self._before

    @classmethod
    def end(cls) -> None:
        cls._latest = None


class Seed:
    """Rank 0 leaves its seed in the process group's store, and the others read it there when they first need it."""

    def __init__(self, value: int) -> None:
        self._value = value
        self._store: Any = None
        self._name, self._on_every_rank = "", False
        self.overruled = False
        """This rank drew another seed than rank 0."""
        self._draws: _Draws | None = None
        self._extra: _Draws | None = None
        """Those for loaders that are made between a load and its pass. The saved run had made them before it saved."""
        self._kind: _Kind = "", None

    @classmethod
    def drawn(cls, generator: torch.Generator | None, name: str, size: int | None, *, on_every_rank: bool) -> "Seed":
        """Loaders of several ranks belong together if they have one `name`, and were made in the same order."""
        draws = _Draws.on(torch.default_generator if generator is None else generator)
        seed = cls(draws.draw())
        seed._draws, seed._kind = draws, (name, size)
        if seed._kind in _in_doubt and size in _read:
            _in_doubt.remove(seed._kind)
            warnings.warn(_ANOTHER_LOADERS, CheckpointWarning, stacklevel=4)
        rank, world = rank_and_world()
        if world > 1:
            store, name = next_slot(f"seed/{name}")
            if rank == 0:
                store.set(name, str(seed._value))
            else:
                seed._store, seed._name, seed._on_every_rank = store, name, on_every_rank
        return seed

    def replaced_by(self, saved: int, passes: int, is_within_epoch: bool) -> "Seed":
        """A program that restores its generator and then makes loaders has drawn more than the saved run did.

        The saved run's own draw is not undone, since what the program draws next must be as it was then.
        """
        seed = Seed(saved)
        if self._draws is not None and self._draws.are_the_last() and self.value != saved:
            self._draws.undo()
            seed._extra = self._draws if is_within_epoch else None
            if passes == 1 and not is_within_epoch and self._kind[1] not in _read:
                _in_doubt.add(self._kind)
        return seed

    def begin_pass(self, size: int | None) -> None:
        _read.add(size)
        if self._extra is not None:
            self._extra.undo()
        self._draws = self._extra = None
        _Draws.end()

    @property
    def value(self) -> int:
        if self._store is not None:
            with suppress(torch.distributed.DistNetworkError):  # The store goes with rank 0, which may have finished.
                self._take_rank_0s()
            self._store = None
        return self._value

    def _take_rank_0s(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not (found := self._on_every_rank or self._store.check([self._name])) and time.monotonic() < deadline:
            time.sleep(0.01)
        if found:
            own, self._value = self._value, int(self._store.get(self._name))
            self.overruled = own != self._value

"""Where a loader's seed comes from, and how ranks come to have the same one."""

import time
import warnings
from typing import Any

import torch

from ckptds.errors import CheckpointWarning
from ckptds.integrations.torch.ranks import next_slot, rank_and_world

_PATIENCE = 20.0
"""How long, in seconds, a rank waits for a loader that rank 0 need not have."""


def warn_of_one_seed(drawer: str, way_out: str) -> None:
    warnings.warn(
        f"DataLoader: the ranks were seeded differently, but a loader's seed is rank 0's, so each rank's {drawer} "
        f"draws the same numbers. {way_out}",
        CheckpointWarning,
        stacklevel=1,
    )


class Seed:
    """Rank 0 leaves its seed in the process group's store, and the others read it there when they first need it."""

    def __init__(self, value: int) -> None:
        self._value = value
        self._store: Any = None
        self._name, self._on_every_rank = "", False
        self.overruled = False
        """This rank drew another seed than rank 0."""
        self._draw: tuple[torch.Generator, torch.Tensor, torch.Tensor] | None = None
        """The generator that it came from, with its states before and after."""

    @classmethod
    def drawn(cls, generator: torch.Generator | None, name: str, *, on_every_rank: bool) -> "Seed":
        """Loaders of several ranks belong together if they have one `name`, and were made in the same order."""
        generator = torch.default_generator if generator is None else generator
        before = generator.get_state()
        seed = cls(int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)))
        seed._draw = generator, before, generator.get_state()
        rank, world = rank_and_world()
        if world > 1:
            store, name = next_slot(f"seed/{name}")
            if rank == 0:
                store.set(name, str(seed._value))
            else:
                seed._store, seed._name, seed._on_every_rank = store, name, on_every_rank
        return seed

    def give_way_to(self, saved: int) -> None:
        """A program that restores its generator and then makes a loader has drawn once more than the saved run did.

        The saved run's own draw is not undone, since what the program draws next must be as it was then.
        """
        if self._draw is not None:
            generator, before, after = self._draw
            if generator.get_state().equal(after) and self.value != saved:
                generator.set_state(before)

    @property
    def value(self) -> int:
        if self._store is not None:
            deadline = time.monotonic() + _PATIENCE
            while not (found := self._on_every_rank or self._store.check([self._name])) and time.monotonic() < deadline:
                time.sleep(0.01)
            if found:
                own, self._value = self._value, int(self._store.get(self._name))
                self.overruled = own != self._value
            self._store = None
        return self._value

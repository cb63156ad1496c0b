"""Random generators that are objects: their states, and those that a dataset keeps for its transforms."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ckptds.integrations.torch.dataloader.reachable import reachable
from ckptds.kernel.randomness import derive

_KINDS: dict[str, Any] = {"torch": torch.Generator, "RandomState": np.random.RandomState, "random": random.Random}
_TYPES = (np.random.Generator, *_KINDS.values())
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}


def is_generator(value: Any) -> bool:
    return issubclass(type(value), _TYPES) and not isinstance(value, random.SystemRandom) and not _is_global(value)


def _is_global(generator: Any) -> bool:
    return any(generator is each for each in (torch.default_generator, np.random.mtrand._rand, random._inst))


def kind_of(generator: Any) -> str:
    """For a numpy `Generator`, the name of its bit generator."""
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator).__name__
    return next(name for name, kind in _KINDS.items() if isinstance(generator, kind))


def new_generator(kind: str) -> Any:
    return _KINDS[kind]() if kind in _KINDS else np.random.Generator(_BIT_GENERATORS[kind]())


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.bit_generator.state = state


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed & 0xFFFFFFFF)


class OwnGenerators:
    """The generators that some objects keep in their attributes, or that their code names.

    Each worker has a copy of them, so what they draw would depend on which batches that worker had made before.
    """

    def __init__(self, *roots: Any) -> None:
        self._found = [(path, value) for path, value in reachable(*roots) if is_generator(value)]

    def __len__(self) -> int:
        return len(self._found)

    def seed(self, seed: int) -> None:
        for path, generator in self._found:
            _seed(generator, derive(seed, path))

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Put their states back afterwards, since the trainer or the sampler may draw from them too."""
        states = [(generator, get_state(generator)) for _, generator in self._found]
        try:
            yield
        finally:
            for generator, state in states:
                set_state(generator, state)

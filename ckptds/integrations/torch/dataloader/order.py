"""One epoch's order of samples, and how it is cut into the batches of each rank."""

import copy
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler

from ckptds.identity.content import content_digest
from ckptds.identity.data import element_digest
from ckptds.kernel.randomness import seed_for
from ckptds.ops.seeding import call_seeded

_BLOCK = 4096
_WHOLE = 1 << 22
"""A sampler with a length is read to its end at once, up to this many indices. Any other may be endless."""


class Sampling:
    """What a loader's arguments ask for.

    The order is that of the `sampler` if torch's own `BatchSampler` batches it. Then a restore can cut the rest of it
    in another way. Otherwise each item of the order is the indices of one batch.
    """

    def __init__(self, loader: Any) -> None:
        self.root = self.sampler = loader._index_sampler
        self.batcher = self.root if type(self.root) is BatchSampler else None
        if self.batcher is not None:
            self.sampler = self.batcher.sampler
        maker = next((kind for kind in type(self.sampler).__mro__ if "__iter__" in vars(kind)), object)
        wrapped = maker.__name__ == "DistributedSamplerWrapper" and maker.__module__.startswith("lightning")
        self.elastic = maker is DistributedSampler or wrapped
        """The ranks deal out one order between them, which is the same for any number of them."""

    def cut(self) -> "Cut":
        size, drop_last = (1, False) if self.batcher is None else (self.batcher.batch_size, self.batcher.drop_last)
        if not self.elastic:
            return Cut(size, drop_last)
        return Cut(size, drop_last, self.sampler.num_replicas, not self.sampler.drop_last)

    @property
    def rank(self) -> int:
        return int(self.sampler.rank) if self.elastic else 0

    def length(self) -> int | None:
        """Of the order, if that is known beforehand."""
        return length_of(self.sampler.dataset if self.elastic else self.sampler)

    def items(self) -> Iterable[Any]:
        if not self.elastic:
            return self.sampler  # type: ignore[no-any-return]
        alone = copy.copy(self.sampler)
        alone.num_replicas, alone.rank, alone.drop_last = 1, 0, False
        alone.num_samples = alone.total_size = len(alone.dataset)
        return alone  # type: ignore[no-any-return]


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError, OverflowError):
        return None


class Cut(NamedTuple):
    """Steps take `size * world` items of the order each, and the ranks take these in turn."""

    size: int
    drop_last: bool
    world: int = 1
    pads: bool = True
    """A last round that has too few items for all ranks is filled up from the start. If not, it is dropped."""
    first: int = 0
    offset: int = 0
    """After a change of `size` or `world`: step number `first` begins at this item."""

    def steps(self, length: int) -> int:
        """The number of the step after the last."""
        whole, left = divmod(max(length - self.offset, 0), self.size * self.world)
        if self.drop_last:
            return self.first + whole + (self.pads and left > (self.size - 1) * self.world)
        return self.first + whole + (left >= self.world or (left > 0 and (self.pads or self._borrows(length))))

    def start(self, step: int, length: int | None) -> int:
        """Where a step begins in the order. A length of None stands for one that lies far ahead."""
        start = self.offset + (step - self.first) * self.size * self.world
        if length is None:
            return start
        return start - self.world if self._borrows(length) and start < length < start + self.world else start

    def places(self, step: int, rank: int, length: int | None) -> range:
        """Those of one rank's batch. Any past the end go on at the start."""
        start, stop = self.start(step, length), self.start(step + 1, length)
        if length is not None and stop > length:
            left = length - start
            if self.offset and left >= self.world and not self.drop_last:  # Uneven batches repeat and lose nothing.
                stop = length
            else:
                stop = start + (left + (self.world - 1) * self.pads) // self.world * self.world
        return range(start + rank, stop, self.world)

    def _borrows(self, length: int) -> bool:
        """After a change, a last step with too few items for all ranks takes a round from the step before it."""
        whole, left = divmod(length - self.offset, self.size * self.world)
        return bool(self.offset and self.size > 1 and whole > 0 and 0 < left < self.world and not self.drop_last)


class Order:
    """A sampler's items, drawn a block at a time with the global generators seeded by `key` and the block."""

    def __init__(self, sampling: Sampling, key: int) -> None:
        self._sampling, self._key = sampling, key
        self._source: Iterator[Any] | None = None
        self._items: list[Any] = []
        self.forgotten = 0
        """How many of the first items are no longer held."""
        self.blocks, self.digest, self.first_digest = 0, "", ""
        self.length: int | None = None
        """Known once the sampler has ended."""
        self._draw()
        width = len(self._items[0]) if self._items and isinstance(self._items[0], list | tuple) else 1
        promised = sampling.length()
        if promised is not None and (sampling.elastic or promised * width <= _WHOLE):
            self.reach(promised + 1)

    def reach(self, count: int, keep_from: int = 0) -> None:
        """Draw until `count` items have been seen, or the end. Those before `keep_from` may be let go."""
        while self.length is None and self.forgotten + len(self._items) < count:
            self.go_on(keep_from)

    def go_on(self, keep_from: int) -> None:
        spare = min(max(keep_from - self.forgotten, 0), len(self._items))
        del self._items[:spare]
        self.forgotten += spare
        self._draw()

    def at(self, places: range) -> list[Any]:
        if self.length is not None and places[-1] >= self.length:
            return [self._items[place % self.length] for place in places]
        return self._items[places.start - self.forgotten : places.stop - self.forgotten : places.step]

    def _draw(self) -> None:
        block = call_seeded(seed_for(self._key, self.blocks), self._block, None, None)
        self._items += block
        digest = content_digest(block) if all(type(item) is int for item in block) else element_digest(block).hex()
        self.blocks, self.digest = self.blocks + 1, content_digest([self.digest, digest])
        self.first_digest = self.first_digest or self.digest
        if len(block) < _BLOCK:
            self.length = self.forgotten + len(self._items)

    def _block(self, _: None) -> list[Any]:
        if self._source is None:
            self._source = iter(self._sampling.items())
        # A batch sampler may refill one list.
        return [item.copy() if type(item) is list else item for item in islice(self._source, _BLOCK)]

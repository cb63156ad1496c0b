"""Which rows, or parts, are one rank's."""

from typing import NamedTuple


class Share(NamedTuple):
    world_size: int
    rank: int

    def of(self, count: int) -> range:
        """The rank's contiguous share. The first ranks get one more if `count` does not divide evenly."""
        each, extra = divmod(count, self.world_size)
        return range(self.rank * each + min(self.rank, extra), (self.rank + 1) * each + min(self.rank + 1, extra))

    def kept(self, count: int) -> range:
        """The rows that it makes. A rank without any makes the first, to learn shapes and dtypes."""
        return self.of(count) or range(min(count, 1))

"""Where the elements of a file that is gone are left out, so that no other element loses its place."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from ckptds.kernel.indexing import MAX_INDEX
from ckptds.kernel.stage import Indices, RecordSource, Stage
from ckptds.kernel.stations import AFTER_ALL
from ckptds.ops.combining import Concatenate
from ckptds.ops.counting import AssertCardinality, Shard, Skip, Take
from ckptds.ops.mapping import Mapping
from ckptds.ops.mixing import Sample
from ckptds.ops.repeating import Repeat
from ckptds.ops.shuffling import BufferShuffle, FullShuffle
from ckptds.ops.splitting import IndexSplit, StreamSplit

Clock: TypeAlias = tuple[int, ...]
"""An epoch and a position in it, or a prefix of that."""


def end_of(epoch: Clock) -> Clock:
    """A boundary that holds until the next epoch has begun."""
    return (*epoch, AFTER_ALL + 1)


_FETCHING = (FullShuffle, IndexSplit)
_BLIND = (*_FETCHING, AssertCardinality, BufferShuffle, Concatenate, Repeat, Sample, Shard, Skip, StreamSplit, Take)
"""These hand elements on without looking at them."""


class Gap:
    """Holds the place of an element that is left out. Up to the clock `since`, a replay gets its `value` instead."""

    def __init__(self, value: Any = None, since: Clock = ()) -> None:
        self.value, self.since = value, since


GAP = Gap()


class Listed(RecordSource):
    """A source whose list of files may have changed. Its switches for `paths` lead back to the earlier lists."""

    yields_paths: ClassVar[bool] = False
    yields_gaps = False
    """It yields a `Gap` for each element of a file that is gone, in place of passing over those."""

    def during(self, epoch: Clock) -> "Listed":
        """The source over the list that holds in an epoch."""
        raise NotImplementedError

    def left_out_from(self, epoch: Clock, indices: Indices) -> Indices:
        """Of a source from `during`: for each element, the position in the pass from which on it is left out."""
        return np.full_like(indices, MAX_INDEX)

    def lacks_elements(self) -> bool:
        """Whether some earlier list had elements that this one has not."""
        raise NotImplementedError

    def lasting_paths(self) -> set[str]:
        """Those that no change has taken out."""
        raise NotImplementedError


class Route(NamedTuple):
    """Stages are counted from the source, which is 0."""

    position: int
    """The stage whose snapshot says which of the source's elements have passed."""
    reach: int
    """The stage after which gaps are dropped."""
    late: bool
    """Paths wait in a buffer, so those that have left the source must be dropped too."""


def route(source: type[Listed], downstream: Sequence[type[Stage]], measured: Sequence[bool]) -> Route:
    """`downstream` has no transparent stage. `measured` says which of them have a function to measure elements."""
    numbered = list(enumerate(downstream, 1))
    position = max((number for number, each in numbered if issubclass(each, _FETCHING)), default=0)

    def passed(start: int, allowed: tuple[type[Stage], ...]) -> list[tuple[int, type[Stage]]]:
        stops = (n - 1 for n, each in numbered[start:] if measured[n - 1] or not issubclass(each, allowed))
        return numbered[start : next(stops, None)]

    blind = passed(0, _BLIND) if source.yields_paths else []
    if buffers := [number for number, each in blind if each is BufferShuffle]:
        return Route(position, max(buffers + [number for number, each in blind if each.divides]), True)
    dividing = (number for number, each in passed(position, (*_BLIND, Mapping)) if each.divides)
    return Route(position, max(dividing, default=position), False)

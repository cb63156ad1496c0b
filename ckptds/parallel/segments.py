"""Large results, which a worker lends to its parent in shared memory so that the parent need not copy them.

Each one gets a segment: a file in memory that has no name, so the kernel frees it with the last process that uses it.
The parent maps it copy-on-write, which makes it behave as private memory does, across a fork too. The worker writes to
it again only once the parent has said that its mapping is gone.
"""

from __future__ import annotations

import mmap
import os
import resource
import weakref
from contextlib import suppress
from typing import NamedTuple

SMALLEST = 1 << 20
"""Below this, a copy costs less than a mapping."""
MOST_AT_ONCE = 16
"""How many segments one packet may carry."""
_MOST_REMEMBERED = 64
"""A worker gives up on getting back the oldest of more segments than this."""


def new_memory(size: int) -> int | None:
    """The descriptor of a nameless file in memory, where the system has those. It does not count against /dev/shm."""
    with suppress(AttributeError, OSError):
        descriptor = os.memfd_create("ckptds")
        try:
            os.ftruncate(descriptor, size)
            return descriptor
        except OSError:
            os.close(descriptor)
    return None


class Segment(NamedTuple):
    number: int
    descriptor: int
    memory: mmap.mmap


class Lender:
    """The worker's side."""

    def __init__(self) -> None:
        self._lent: dict[int, Segment] = {}
        self._free: list[Segment] = []
        self._count = 0

    def lend(self, buffer: memoryview) -> Segment | None:
        """A segment that starts with these bytes, if the system gives us one."""
        segment = self._reused(len(buffer)) or self._new(len(buffer))
        if segment:
            segment.memory[: len(buffer)] = buffer
            self._lent[segment.number] = segment
            if len(self._lent) > _MOST_REMEMBERED:
                self.take_back(-next(iter(self._lent)))
        return segment

    def take_back(self, number: int) -> None:
        """A negative number is that of a segment which must not be written again."""
        if segment := self._lent.pop(abs(number), None):
            if number > 0:
                self._free.append(segment)
            else:
                os.close(segment.descriptor)

    def trim(self, keep: int) -> None:
        while len(self._free) > keep:
            os.close(self._free.pop(0).descriptor)

    def _reused(self, size: int) -> Segment | None:
        fitting = [each for each in self._free if size <= len(each.memory) <= 2 * size]
        if not fitting:
            return None
        segment = min(fitting, key=lambda each: len(each.memory))
        self._free.remove(segment)
        return segment

    def _new(self, size: int) -> Segment | None:
        size += size // 2  # Room for a larger batch. Only the pages that are written take up memory.
        if (descriptor := new_memory(size)) is None:
            return None
        try:
            memory = mmap.mmap(descriptor, size)
        except OSError:
            os.close(descriptor)
            return None
        self._count += 1
        return Segment(self._count, descriptor, memory)


_mappings: set[weakref.ref[mmap.mmap]] = set()
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


def room() -> int:
    """How many more segments this process will map. Each holds a descriptor, so further results are copied."""
    _mappings.difference_update([each for each in list(_mappings) if each() is None])
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = 1024 if limit == resource.RLIM_INFINITY else min(1024, limit // 8)
    return max(0, min(MOST_AT_ONCE, most - len(_mappings)))


class Borrower:
    """The parent's side, for one worker. It runs no code when the user lets go of a result: it looks later."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[weakref.ref[mmap.mmap], int]] = {}

    def map(self, number: int, descriptor: int, size: int) -> mmap.mmap:
        forks = _forks
        memory = mmap.mmap(descriptor, size, mmap.MAP_PRIVATE)
        reference = weakref.ref(memory)
        _mappings.add(reference)
        self._held[number] = reference, forks
        return memory

    def released(self) -> list[int]:
        """For `take_back`. A fork may still read what was mapped when it was made."""
        numbers = [number for number, (reference, _) in self._held.items() if reference() is None]
        return [number if self._held.pop(number)[1] == _forks else -number for number in numbers]

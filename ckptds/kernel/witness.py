"""The witness: a digest of the first rows that a run made, by which a restore notices what functions do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from xxhash import xxh3_64_digest

from ckptds.identity.data import element_digest
from ckptds.kernel.context import Context
from ckptds.kernel.hooks import Hook

ROWS = 8
"""How many rows a witness covers. Of batches whose rows it cannot see, it covers the first."""


class CannotCheckError(Exception):
    """A source cannot be started a second time, so a restore does without the check."""


class Witness(NamedTuple):
    epoch: int
    stage: int
    """The number of the stage whose elements these were."""
    length: int
    digests: tuple[tuple[int, bytes], ...]
    """By part, for `partitioned`, of which a rank sees only its own. Any other pipeline has one digest, as part 0."""

    def agrees_with(self, other: Witness) -> bool:
        digests = dict(self.digests)
        return all(digests.get(part, digest) == digest for part, digest in other.digests)


def digest_rows(rows: Iterable[Any], before: bytes = b"") -> bytes:
    for row in rows:
        try:
            digest = element_digest(row)
        except Exception:  # Looking at an element must never stop a run.
            digest = b""
        before = xxh3_64_digest(before + digest)
    return before


class Rows(NamedTuple):
    length: int
    digest: bytes


def first_rows(rows: Iterable[Any]) -> Rows:
    first = list(islice(rows, ROWS))
    return Rows(len(first), digest_rows(first))


class Recorder(Hook):
    """Takes the witness of one run, from the first elements of one stage as they pass.

    `source` says which stage: it is that stage's `token`, or for `partitioned` the function that makes the parts.
    For the last stage, the runner hands the recorder each element. For an earlier one, the cursor that reads it hands
    over the rows of its first batch. So the witness is whole when that batch comes out, whatever reads ahead.
    """

    def __init__(self, source: object = None, number: int = 0, epoch: int = 0, *, steps: int = 0) -> None:
        self.source, self.number, self.epoch = source, number, epoch
        self.steps = steps
        """For the last stage: how many of its elements to take."""
        self.is_check = False
        """The run is a restore's check, so a source must leave things as the real run needs them."""
        self._witness: Witness | None = None

    @classmethod
    def of(cls, ctx: Context) -> Recorder:
        """The run's recorder, or one that wants nothing."""
        return cls.find(ctx) or _IDLE

    def wants(self, source: object) -> bool:
        return source is self.source and self._witness is None and not self.steps

    def take(self, rows: Rows) -> None:
        self._witness = Witness(self.epoch, self.number, rows.length, ((0, rows.digest),))

    def take_parts(self, batches: Mapping[int, Any]) -> None:
        digests = tuple((part, digest_rows([batch])) for part, batch in batches.items())
        self._witness = Witness(self.epoch, self.number, 1, digests)

    def after(self, witness: Witness | None, element: Any) -> Witness | None:
        """The witness of the run once `element` has come out, given the one before."""
        if not self.steps:
            return self._witness
        count, digest = (witness.length, witness.digests[0][1]) if witness else (0, b"")
        return Witness(self.epoch, self.number, count + 1, ((0, digest_rows([element], digest)),))

    def goes_on(self, witness: Witness | None, position: int) -> bool:
        """Whether the element at `position` still belongs to the witness."""
        if witness is None:
            return position == 0
        return witness[:3] == (self.epoch, self.number, position) and position < self.steps


_IDLE = Recorder()

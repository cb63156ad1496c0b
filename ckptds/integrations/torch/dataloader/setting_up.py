"""What a program does to its dataset between passes, as in a curriculum. No state holds that, so it is checked."""

import warnings
from collections.abc import Callable
from typing import Any

from ckptds.errors import CheckpointWarning
from ckptds.integrations.torch.dataloader.record import SETTABLE, Record

ADVICE = (
    "A state holds nothing of the dataset, so set it up in every epoch, from the epoch's number: write `if epoch >= n` "
    "for `if epoch == n`, and seed the draws by the epoch's number."
)


class SetUp:
    """A load comes before the program has set the epoch up. So what depends on that waits for the next pass."""

    def __init__(self, outline: list[Any], arguments: dict[str, Any]) -> None:
        self._as_made, self.first_arguments = outline, arguments
        self.is_as_made = True
        self.settled = outline
        """The dataset's outline when the loader last had a hand in it."""
        self.recent: tuple[Any, ...] = ()
        """The witness of the latest epoch."""
        self.awaited: dict[str, Any] = {}
        self._is_altered = self._verifies = False

    def fields(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Its part of a `Record`."""
        first = self.first_arguments
        as_made = {name: first[name] for name in first if name in SETTABLE and first[name] != arguments.get(name)}
        return {"altered": self._is_altered, "as_made": as_made, "recent": self.recent if self._is_altered else ()}

    @staticmethod
    def to_await(record: Record, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: record.arguments[name] for name, first in record.as_made.items() if arguments.get(name) == first}

    def loaded(self, record: Record, awaited: dict[str, Any], outline: list[Any], verify: bool) -> None:
        self._is_altered, self.recent, self.awaited = record.altered, record.recent, awaited
        self.settled, self._verifies = outline, verify

    def awaits(self, outline: list[Any]) -> bool:
        """Whether nothing has been set up since a load."""
        return bool(self._verifies or self.awaited) and outline == self.settled

    def begin_pass(
        self, outline: list[Any], arguments: Callable[[], dict[str, Any]], is_within_epoch: bool, has_witness: bool
    ) -> bool:
        """Whether `recent` is to be checked. Between epochs it holds only if the program has changed nothing since."""
        has_changed, was_altered, verifies = outline != self.settled, self._is_altered, self._verifies
        self.is_as_made, self.settled = outline == self._as_made, outline
        self._is_altered, self._verifies = was_altered or has_changed, False
        awaited, self.awaited = self.awaited, {}
        if stale := [name for name in awaited if arguments().get(name) == self.first_arguments.get(name)]:
            warnings.warn(
                f"DataLoader: the saved run had come to {stale[0]}={awaited[stale[0]]}, but this one still has "
                f"{self.first_arguments.get(stale[0])}. {ADVICE}",
                CheckpointWarning,
                stacklevel=5,
            )
            return False
        if is_within_epoch:
            return verifies and (has_changed or was_altered or not has_witness)
        return verifies and was_altered and not has_changed

"""The one way in which a stage gets back the elements it holds: it reads them again, from a mark in its input."""

import math
from collections.abc import Callable
from typing import Any

from ckptds.errors import DataError, MismatchError
from ckptds.kernel.changes import Effect
from ckptds.kernel.cursor import END, U, UnaryCursor, require
from ckptds.kernel.positions import position_digest, shows_files
from ckptds.kernel.snapshot import Held, Mark, digest_in_format_1, digest_of, replay_length

FAILED_REPLAY = (MismatchError, DataError, FileNotFoundError)
"""What a replay raises when its input is no longer what it was."""

_SHORT_WALK = 1024
"""During a replay, a saved mark further ahead than this is reached by opening the input anew, if that reads less."""


class Holder(UnaryCursor[U]):
    """A cursor that holds elements of its input.

    It reads them with `pull`, keeps `mark` as it was just after reading the oldest one that it holds, and passes that
    to `held` for its snapshot. In `start` it calls `resume` with a function that reads those elements again.
    """

    stride: float = 1
    """How many elements are read between marks. A mark costs a snapshot, and a longer stride a longer replay."""
    count = 0
    """How many elements of the input have passed."""
    ended = False
    mark: Mark | None = None
    _saved: Held | None = None
    _reach: float = math.inf

    def pull(self) -> Any:
        """The input's next element, or END."""
        if not self.ended:
            mark, count = self.mark, self.count
            if mark is None or count - mark[0] >= self.stride:
                self.mark = (count, self.input.snapshot())
            for element in self.input.elements:
                self.count = count + 1
                return element
            self.ended = True
        return END

    def leave_mark(self) -> Mark:
        self.mark = (self.count, self.input.snapshot())
        return self.mark

    def seek(self, index: int) -> bool:
        """Move forward to element `index`, leaving the mark that reading would have left. False if the input ends."""
        if self._saved is not None:
            nearest = max((mark for mark in self._saved.marks if mark[0] <= index), key=_index, default=None)
            require(nearest is not None and self.count <= index <= nearest[0] + self._reach, self.stage)
            gap = nearest[0] - self.count if nearest else 0
            if nearest and gap > _SHORT_WALK and gap > replay_length(nearest[1]):
                self.rewind(nearest)
        if index > self.count and not self.ended:
            start = (self.mark or self.leave_mark())[0]
            if index - start > self.stride:
                self.pass_over(index - 1 - (index - 1 - start) % int(self.stride) - self.count)
                self.leave_mark()
            self.pass_over(index - self.count)
        return self.count >= index

    def pass_over(self, count: int) -> None:
        passed = self.input.advance(count)
        self.count += passed
        self.ended |= passed < count

    def reread(self, index: int) -> Any:
        """During a replay: element `index`, which must exist."""
        element = self.pull() if self.seek(index) else END
        if element is END:
            raise self.astray()
        return element

    def rewind(self, mark: Mark) -> None:
        self.input.close()
        self.input = self.ctx.open(self.stage.input, mark[1])
        self.count, self.ended = mark[0], False
        self.leave_mark()

    def held(self, marks: tuple[Any, ...], summary: Any = None) -> Held:
        """The snapshot of the input. With no marks nothing is held, and `mark` must be None."""
        return Held(self.count, self.ended and marks != (), summary, marks, self.input.snapshot())

    def resume(self, saved: Held | None, replay: Callable[[], Any], *, reach: float, droppable: bool = True) -> bool:
        """Open the input at `saved`, and say whether there were held elements and `replay` has brought them back.

        `replay` returns the summary. No sound state makes it go more than `reach` elements past a mark.
        """
        if saved is not None and saved.marks:
            self._saved, self._reach = saved, reach
            try:
                self.rewind(saved.marks[0])
                summary = replay()
                arrived = self.seek(saved.count) and (self.pull() is END if saved.ended else not self.ended)
                if arrived and summary == saved.summary and self._stands_at(saved):
                    return True
                raise self.astray()
            except FAILED_REPLAY as error:
                if not (self.ctx.restore.lossy and droppable) or saved.now is None:
                    if not (isinstance(error, MismatchError) or self.ctx.restore.adapt):
                        error.add_note(
                            f"ckptds: {self.stage.op} was reading its input again, to get back the elements it held. "
                            "If the file cannot be brought back as it was, exclude it and restore with adapt=True."
                        )
                    raise
            finally:
                self._saved = None
        self.input.close()
        self.input = self.ctx.open(self.stage.input, saved.now if saved else None)
        self.count, self.ended, self.mark = saved.count if saved else 0, False, None
        return False

    def _stands_at(self, saved: Held) -> bool:
        now = self.input.snapshot()
        if digest_of(now) == saved.digest:
            return True
        if (restore := self.ctx.restore).adapt and shows_files(now):  # A file may have been repaired.
            if saved.now is None:  # The blob has only a digest, so the stage that left the mark checks.
                return True
            if (has_arrived := position_digest(now) == position_digest(saved.now)) and not restore.files_differ:
                restore.warnings.append(
                    f"{self.stage.op} read as many records again as it had, and they end at another place in their "
                    "file. If that has gained or lost any, a buffer's worth of elements may repeat or be missed."
                )
            return has_arrived
        with self.ctx.sharing():  # Where a blob has only the digest, that may be of format 1.
            return saved.now is None and digest_in_format_1(now) == saved.digest

    def astray(self) -> MismatchError:
        restore = self.ctx.restore
        if inner := [text for text, effect in restore.inner if effect not in (Effect.VALUES, Effect.DOUBT)]:
            cause = (
                f"The cause is that {inner[0]}, and a change inside an inner dataset cannot be replayed. "
                f"Rebuild the pipeline as it was, or move {self.stage.op} inside and start a new run."
            )
        elif restore.edit and restore.adapt:
            cause = f"The cause is that {restore.edit}. Rebuild the pipeline as it was, or start a new run."
        else:
            cause = f"Something in {self.stage.input!r} is not deterministic, or has changed. "
            cause += "Draw random numbers through random_map, or give map a seed."
            cause += "" if restore.adapt else " For a deliberate change of a map, a filter or a file, pass adapt=True."
        return MismatchError(
            f"cannot restore: {self.stage.op} read its input again to get back the elements it held, and did not "
            f"arrive where the saved run stood. {cause}"
        )


def _index(mark: Mark) -> int:
    return mark[0]

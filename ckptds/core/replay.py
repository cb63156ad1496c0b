"""The one way in which a stage gets back the elements it holds: it reads them again, from a mark in its input."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ckptds.core.cursor import END, U, UnaryCursor, require
from ckptds.core.snapshot import Held, Mark, digest_of
from ckptds.errors import MismatchError

_LONGEST_WALK = 1024
"""During a replay, a saved mark further ahead than this is reached by opening the input anew."""


class Holder(UnaryCursor[U]):
    """A cursor that holds elements of its input.

    It reads them with `read`, keeps `mark` as it was just after reading the oldest one that it holds, and passes that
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

    def read(self) -> Any:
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

    def stretch(self) -> Iterator[tuple[Any, int]]:
        """Faster than `read`: each element up to the next mark, with the `count` after it, which the caller stores.

        If that runs out, the caller calls `end_stretch`.
        """
        mark = self.mark if self.mark and self.count - self.mark[0] < self.stride else self.leave_mark()
        numbers = range(self.count + 1, mark[0] + int(self.stride) + 1)
        return zip(islice(self.input.elements, len(numbers)), numbers, strict=False)

    def end_stretch(self) -> None:
        assert self.mark
        self.ended = self.count - self.mark[0] < self.stride

    def leave_mark(self) -> Mark:
        self.mark = (self.count, self.input.snapshot())
        return self.mark

    def seek(self, index: int) -> bool:
        """Move forward to element `index`, leaving the mark that reading would have left. False if the input ends."""
        if self._saved is not None:
            nearest = max((mark for mark in self._saved.marks if mark[0] <= index), key=_index, default=None)
            require(nearest is not None and self.count <= index <= nearest[0] + self._reach, self.stage)
            if nearest is not None and nearest[0] - self.count > _LONGEST_WALK:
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

    def read_at(self, offsets: list[int], span: int) -> list[Any]:
        """Of the next `span` elements, those at the ascending `offsets`. It leaves no marks."""
        elements, passed = self.input.pick(offsets, span)
        self.count += passed
        self.ended |= passed < span
        return elements

    def reread(self, index: int) -> Any:
        """During a replay: element `index`, which must exist."""
        element = self.read() if self.seek(index) else END
        if element is END:
            raise self.astray()
        return element

    def rewind(self, mark: Mark) -> None:
        self.input.close()
        self.input = self.stage.input.open(self.ctx, mark[1])
        self.count, self.ended = mark[0], False
        self.leave_mark()

    def held(self, marks: tuple[Any, ...], witness: Any = None) -> Held:
        """The snapshot of the input. With no marks nothing is held, and `mark` must be None."""
        return Held(self.count, self.ended and marks != (), witness, marks, self.input.snapshot())

    def resume(self, saved: Held | None, replay: Callable[[], Any], *, reach: float, droppable: bool = True) -> bool:
        """Open the input at `saved`, and say whether there were held elements and `replay` has brought them back.

        `replay` returns the witness. No sound state makes it go more than `reach` elements past a mark.
        """
        if saved is not None and saved.marks:
            self._saved, self._reach = saved, reach
            try:
                self.rewind(saved.marks[0])
                witness = replay()
                arrived = self.seek(saved.count) and (self.read() is END if saved.ended else not self.ended)
                if arrived and witness == saved.witness and digest_of(self.input.snapshot()) == saved.digest:
                    return True
                raise self.astray()
            except MismatchError:
                if not (self.ctx.restore.lossy and droppable) or saved.now is None:
                    raise
            finally:
                self._saved = None
        self.input.close()
        self.input = self.stage.input.open(self.ctx, saved.now if saved else None)
        self.count, self.ended, self.mark = saved.count if saved else 0, False, None
        return False

    def astray(self) -> MismatchError:
        hint = "" if self.ctx.restore.adapt else " For a deliberate change of a map or a filter, pass adapt=True."
        return MismatchError(
            f"cannot restore: {self.stage.op} read its input again to get back the elements it held, and did not "
            f"arrive where the saved run stood. Something in {self.stage.input!r} is not deterministic, or has "
            f"changed. Draw random numbers through random_map.{hint}"
        )


def _index(mark: Mark) -> int:
    return mark[0]

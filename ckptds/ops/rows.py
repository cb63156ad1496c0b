"""What the cursors of `batch` and of one rank's share of it have in common."""

import math

from ckptds.core.cursor import U, UnaryCursor, saved_or
from ckptds.core.layout import Snapshot


class RowCursor(UnaryCursor[U]):
    """Its snapshot is how many rows of the input have passed, and the input's snapshot."""

    def count_from(self, state: Snapshot, batch_size: int, drop_remainder: bool) -> Snapshot:
        """Take this cursor's part of `state`, and return the input's."""
        self.rows, inner = saved_or(state, 0, None)
        self.sizes = self.ctx.schedule(batch_size)
        self.drop_remainder = drop_remainder
        return inner

    def is_batch(self, rows: int, size: int) -> bool:
        return rows >= (size if self.drop_remainder else 1)

    def snapshot(self) -> Snapshot:
        return self.rows, self.input.snapshot()

    def skip(self, count: int) -> int:
        left = count
        while left:
            until, size = self.sizes.at(self.rows)
            wanted = left if until == math.inf else min(left, -((self.rows - int(until)) // size))
            passed = self.input.advance(wanted * size)
            self.rows += passed
            left -= passed // size if self.drop_remainder else -(-passed // size)
            if passed < wanted * size:
                break
        return count - left

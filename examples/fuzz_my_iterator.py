"""Fuzz an iterator of one's own, which has nothing to do with ckptds. Needs the `testing` extra.

python examples/fuzz_my_iterator.py
"""

import random

from ckptds.testing import fuzz_restore_points


class ShuffledLines:
    """Lines through a shuffle buffer. It passes the usual smoke test: read some, save, restore, read on."""

    def __init__(self, lines, buffer_size=3):
        self.lines, self.buffer_size = lines, buffer_size
        self.read, self.buffer, self.rng = 0, [], random.Random(0)

    def __iter__(self):
        return self

    def __next__(self):
        while len(self.buffer) < self.buffer_size and self.read < len(self.lines):
            self.buffer.append(self.lines[self.read])
            self.read += 1
        if not self.buffer:
            raise StopIteration
        return self.buffer.pop(self.rng.randrange(len(self.buffer)))

    def state_dict(self):
        return {"read": self.read, "buffer": self.buffer, "rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.read, self.buffer = state["read"], list(state["buffer"])
        self.rng.setstate(state["rng"])


class MendedLines(ShuffledLines):
    def state_dict(self):
        return super().state_dict() | {"buffer": list(self.buffer)}


def main():
    for kind in ShuffledLines, MendedLines:
        print(f"== {kind.__name__}")
        try:
            fuzz_restore_points(lambda kind=kind: kind([f"line {number}" for number in range(10)]), seed=0)
        except AssertionError as failure:
            print(failure, end="\n\n")
        else:
            print("resumes exactly")


if __name__ == "__main__":
    main()

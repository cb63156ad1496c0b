"""What is being tested: how to build it, how its states travel, and what it yields when nothing breaks."""

import json
import pickle
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import cached_property
from itertools import islice, zip_longest
from typing import Any, Literal, NamedTuple, TypeAlias

from ckptds import codec
from ckptds.common import checks
from ckptds.dataset import Dataset
from ckptds.testing.drivers import Driver
from ckptds.testing.records import END, PASS_END, Record, contrast, size_of

DsFn: TypeAlias = Callable[[], Any]
Via: TypeAlias = Literal["pickle", "json", "codec"] | None

PASSES = 2
"""How many passes of a loader are read, so that an epoch's edge lies in the middle."""
MAX_UNKNOWN, MAX_KNOWN, MAX_BYTES = 10_000, 100_000, 2**30
"""Without `num_outputs`: the longest stream of unknown length, the longest of known length, and the largest."""


class Transport(NamedTuple):
    """How a state becomes bytes and comes back, as functions and as code."""

    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]
    module: str
    dump_name: str
    load_name: str


TRANSPORTS = {
    "pickle": Transport(pickle.dumps, pickle.loads, "pickle", "pickle.dumps", "pickle.loads"),
    "json": Transport(json.dumps, json.loads, "json", "json.dumps", "json.loads"),
    "codec": Transport(codec.encode, codec.decode, "ckptds", "ckptds.codec.encode", "ckptds.codec.decode"),
}


class Fault(AssertionError):
    """Something that a check found. `reporting` turns it into the message that the user sees."""

    def __init__(self, text: str, *, break_point: int | None = None, lines: Iterable[str] = ()) -> None:
        super().__init__(text)
        self.text = text
        self.break_point = break_point
        self.lines = list(lines)


class Subject:
    def __init__(self, ds_fn: DsFn, num_outputs: int | None = None, via: Via = None) -> None:
        if isinstance(ds_fn, Dataset) or not callable(ds_fn):
            raise TypeError(
                f"ds_fn must be a function that builds what is to be tested, but got a {type(ds_fn).__name__}. "
                "Pass lambda: <the code that builds it>."
            )
        self.ds_fn = ds_fn
        self.num_outputs = checks.optional(checks.natural)("num_outputs", num_outputs)
        self.via = checks.optional(checks.one_of(*TRANSPORTS))("via", via)
        with closing(self.open()) as first, closing(self.open()) as second:
            if first.owner is second.owner:
                raise ValueError("ds_fn must build a new iterator or loader at each call, but returned one twice")
            self.dataset, self.is_loader = first.dataset, first.is_loader
            from_grain = any(kind.__module__.startswith("grain.") for kind in type(first.owner).__mro__)
        # Grain's own checkpoint handlers write states as JSON.
        self.transport = TRANSPORTS[self.via or ("json" if from_grain else "pickle")]

    def open(self) -> Driver:
        return Driver(self.ds_fn())

    @cached_property
    def expected(self) -> list[Record]:
        """The unbroken stream: through the mark of its end, or through the first element past `num_outputs`."""
        return self.read()

    @property
    def ends(self) -> bool:
        return self.expected[-1] is END

    @property
    def last(self) -> int:
        """The last break point, counted in `expected`."""
        return len(self.expected) - 1

    def read(self) -> list[Record]:
        most = self.num_outputs if self.num_outputs is not None else self._most()
        found: list[Record] = []
        size = in_pass = 0
        with closing(self.open()) as driver:
            for each in driver.records(PASSES):
                found.append(each)
                in_pass = 0 if each is PASS_END or each is END else in_pass + 1
                size += size_of(each) if self.num_outputs is None else 0
                if self.num_outputs is None and (in_pass > most or size > MAX_BYTES):
                    raise _too_long(f"it has not ended after {len(found):,} elements")
                if in_pass > most:
                    break
        return found

    def _most(self) -> int:
        if self.dataset is None:
            return MAX_UNKNOWN
        if self.dataset._stage.facts.endless:
            raise _too_long("the dataset has no end")
        if (length := self.dataset.cardinality()) > MAX_KNOWN:
            raise _too_long(f"the dataset has {length:,} elements")
        return MAX_UNKNOWN if length < 0 else length

    def check_deterministic(self) -> None:
        expected = self.expected
        with closing(self.open()) as driver:
            again = list(islice(driver.records(PASSES), len(expected)))
        for index, (one, other) in enumerate(zip_longest(expected, again, fillvalue=END)):
            if one != other:
                raise Fault(
                    f"the pipeline is not deterministic. Two unbroken runs differ at element {index}: "
                    f"{contrast(one, other)}. No state can resume it. Seed every generator inside ds_fn, and in a "
                    "Dataset draw random numbers through random_map."
                )

    def break_points(self, most: int) -> list[int]:
        """Every position or, if there are more than `most`, those near each end and a spread of the others."""
        most = min(most, max(200_000 // (self.last + 1), 8))
        if self.last < most:
            return list(range(self.last + 1))
        edges = [0, self.last, *(index for index, each in enumerate(self.expected) if each is PASS_END)]
        points = {edge + step for edge in edges for step in (-1, 0, 1) if 0 <= edge + step <= self.last}
        # Multiples of the golden ratio fall evenly, and in step with no batch size or epoch length.
        spread = range(1, max(most - len(points), 2) + 1)
        points.update(int(number * 0.6180339887498949 % 1 * self.last) for number in spread)
        return sorted(points)


def _too_long(reason: str) -> ValueError:
    return ValueError(f"cannot read the whole stream: {reason}. Pass num_outputs to say how far to look.")

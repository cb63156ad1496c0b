"""Pipelines with knobs, which a history turns. Each knows its code, and which records a whole run may and must yield.

Every record is an int of its own, which operators move about but never change, except above `MARKS`. 0 is padding.

To add an operator that keeps every record, add a row to `CARRIERS`. For any other, or for a new kind of change,
subclass `Recipe` and add it to `growing.STEPS`. `judging.py` says which outcomes each kind of change may have.
Histories in which the files change are in `changing_files.py`.
"""

from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from typing import NamedTuple

from ckptds import Dataset

IS_RECENT = hasattr(Dataset, "split")
"""Release 0.1.0 lacks some operators."""
MARKS = 10**6
"""Maps add multiples of this."""
WIDEST_BATCH = 7
OVER = -1
"""What a part that may not end yields after its records."""


class Change(Enum):
    SIZE = "a batch size"
    COUNT = "a count"
    MIXTURE = "a mixture"
    FUNCTION = "a map or a filter"


class After(Flag):
    """What lies downstream of a knob, in the terms of docs/adapting.md."""

    NOTHING = 0
    BUFFER = auto()
    INDEX = auto()
    """A shard, a split, a cache or a full shuffle."""
    SEQUEL = auto()
    """A stage that goes on when its input ends."""
    OWNER = auto()
    """The knob is inside an inner dataset or a part."""
    RANKS = auto()
    """Ranks share out parts, which must end together."""
    COUNTER = auto()
    """A `take` or a `skip`."""
    REGROUPING = auto()
    """Between the knob and a stage that goes by index lies one that acts on its input's end."""


@dataclass(eq=False)
class Knob:
    change: Change
    values: list
    """A run starts with the first."""

    def may_turn(self, old, new):
        return old != new


class Bounds(NamedTuple):
    """The records of one pass, on all shards together, whenever the knobs were turned."""

    least: list
    last: list
    """What the last pass must yield. It has met the last change, unless a warning said otherwise."""
    most: list
    ordered: bool = False
    """The stream is a prefix of `most`, and so are the other two."""

    def each(self, function, ordered=False):
        return Bounds(function(self.least), function(self.last), function(self.most), ordered)


def summed(several):
    return Bounds(*([x for each in several for x in each[index]] for index in range(3)))


@dataclass(eq=False)
class Recipe:
    """A `version` maps each knob to its value. Inner datasets are numbered `i0`, `i1`..., each with its own records."""

    input: "Recipe"
    knob: Knob | None = None
    after = After.NOTHING
    keeps_index = False
    holds = 0
    """How many elements of its input it may hold."""

    @property
    def inputs(self):
        return [self.input]

    @property
    def batched(self):
        return self.input.batched

    @property
    def indexable(self):
        return self.keeps_index and self.input.indexable

    @property
    def width(self):
        """The most records in one element."""
        return max(WIDEST_BATCH, self.input.width) if self.batched else 1

    @property
    def capacity(self):
        """The most records in all buffers together."""
        return sum(each.capacity + self.holds * each.width for each in self.inputs)

    def call(self, value):
        raise NotImplementedError

    def code(self, version, depth=0):
        return self.input.code(version, depth) + self.call(version.get(self.knob))

    def bounds(self, versions, numbers=()):
        return self.bound(self.input.bounds(versions, numbers), [each.get(self.knob) for each in versions])

    def bound(self, upstream, values):
        return upstream._replace(ordered=False)

    def write(self, version, folder):
        """Bring the files into the state that this version is to find."""
        for each in self.inputs:
            each.write(version, folder)

    def knobs(self, after=After.NOTHING):
        if self.knob:
            yield self.knob, after
        regroups = self.after & (After.BUFFER | After.SEQUEL | After.OWNER) or isinstance(self, Batch)
        after |= After.REGROUPING if regroups and After.INDEX in after else After.NOTHING
        for each in self.inputs:
            yield from each.knobs(after | self.after)


@dataclass(eq=False, kw_only=True)
class Source(Recipe):
    input: None = None
    first: int
    length: int
    kind: str = "range"
    uneven: bool = False
    """It is one longer in odd inner datasets."""
    inputs = ()
    batched = False

    @property
    def indexable(self):
        return self.kind not in ("generator", "lines")

    def code(self, version, depth=0):
        start = f"{self.first}" + "".join(f" + {1000 * 10**level} * i{level}" for level in range(depth))
        length = f"{self.length}" + f" + i{depth - 1} % 2" * (self.uneven and depth > 0)
        stop = f"{start} + {length}" if depth else self.first + self.length
        return {
            "range": f"Dataset.range({start}, {stop})",
            "generator": f"Dataset.from_generator(lambda: iter(range({start}, {stop})))",
            "sharded": f"Dataset.range(2 * ({length})).shard(2, 0).map(lambda x: {start} + x // 2)",
            "lines": f"ckptds.read_lines(folder / 'numbers.txt').take({length}).map(lambda x: {start} + int(x))",
        }[self.kind]

    def write(self, version, folder):
        if self.kind == "lines" and not (path := folder / "numbers.txt").exists():
            path.write_text("".join(f"{number}\n" for number in range(50)))

    def bounds(self, versions, numbers=()):
        start = self.first + sum(1000 * 10**level * number for level, number in enumerate(numbers))
        records = list(range(start, start + self.length + (numbers[-1] % 2 if self.uneven and numbers else 0)))
        return Bounds(records, records, records, ordered=True)


class Carrier(NamedTuple):
    """An operator that has no knob, and yields each record once."""

    call: str
    after: After = After.NOTHING
    takes: str = "any"
    """Or "records", or "batches"."""
    gives: str = "the same"
    keeps_order: bool = False
    keeps_index: bool = False
    holds: int = 0


DOCUMENTS = ".random_map(lambda x, rng: np.array([0] * rng.integers(4) + [x] + [0] * rng.integers(2)), seed=1)"
CARRIERS = {
    "shuffle": Carrier(".shuffle(4)", After.BUFFER, holds=4),
    "large shuffle": Carrier(".shuffle(11, seed=1)", After.BUFFER, holds=11),
    "full shuffle": Carrier(".shuffle()", After.INDEX, keeps_index=True),
    "cache": Carrier(".cache()", After.INDEX, keeps_order=True, keeps_index=True),
    "shard": Carrier(".shard(shards, shard)", After.INDEX, keeps_index=True),
    "prefetch": Carrier(".prefetch(3)", keeps_order=True),
    "random_map": Carrier(
        f".random_map(lambda x, rng: x + {MARKS} * int(rng.integers(9)), seed=2)", keeps_order=True, keeps_index=True
    ),
    "enumerate": Carrier(".enumerate().map(lambda i, x: x, num_parallel_calls=2)", keeps_order=True, keeps_index=True),
    "scan": Carrier(".scan(0, lambda count, x: (count + 1, x))", keeps_order=True),
    "take_while": Carrier(".take_while(lambda x: True)", keeps_order=True),
    "unbatch": Carrier(".unbatch()", After.BUFFER, "batches", "records", holds=1),
    "pack": Carrier(f"{DOCUMENTS}.pack(4, drop_remainder=False)", After.BUFFER, "records", "batches", holds=1),
    "pack to fit": Carrier(
        f"{DOCUMENTS}.pack(7, mode='fit', drop_remainder=False)", After.BUFFER, "records", "batches", holds=MARKS
    ),
    "window": Carrier(".window(3).flat_map(lambda window: window)", After.BUFFER, keeps_order=True, holds=3),
    "group_by_window": Carrier(".group_by_window(lambda x: int(x) % 3, lambda _, w: w, 2)", After.BUFFER, "records"),
    "interleave": Carrier(".interleave(Dataset.from_tensor_slices, 2)", After.BUFFER, "batches", "records", holds=2),
}
if IS_RECENT:
    CARRIERS |= {
        "split": Carrier(".split([1 / shards] * shards)[shard]", After.INDEX, keeps_index=True),
        "batch_by_size": Carrier(
            ".batch_by_size(lambda x: 1 + x % 2, 4, buffer_size=5)", After.BUFFER, "records", "batches", holds=5
        ),
        "map of lists": Carrier(".map(lambda xs: xs, batch_size=5)", keeps_order=True, keeps_index=True),
    }


@dataclass(eq=False, kw_only=True)
class Carried(Recipe):
    carrier: Carrier

    def __post_init__(self):
        self.after, self.keeps_index, self.holds = self.carrier.after, self.carrier.keeps_index, self.carrier.holds

    @property
    def batched(self):
        return self.input.batched if self.carrier.gives == "the same" else self.carrier.gives == "batches"

    def call(self, value):
        return self.carrier.call

    def bound(self, upstream, values):
        return upstream._replace(ordered=upstream.ordered and self.carrier.keeps_order)


class Map(Recipe):
    """With the value None, this and the filters are left out."""

    keeps_index = True

    def call(self, value):
        return f".map(lambda x: x + {value * MARKS})" if value else ""

    def bound(self, upstream, values):
        return upstream


FILTERS = {
    "filter": ".filter(lambda x: {drops} != 0)",
    "map and filter": ".map(lambda x: x if {drops} else -1).filter(lambda x: x >= 0)",
    "ignore_errors": ".map(lambda x: x + 0 // int({drops})).ignore_errors(log_warning=False, max_consecutive=None)",
}


@dataclass(eq=False, kw_only=True)
class Filter(Recipe):
    """Drops the multiples of its value."""

    form: str

    def call(self, value):
        return FILTERS[self.form].format(drops=f"x % {MARKS} % {value}") if value else ""

    def bound(self, upstream, values):
        def passing(records, quantifier):
            return [x for x in records if quantifier(not value or x % value for value in values)]

        ordered = upstream.ordered and len(set(values)) == 1
        return Bounds(passing(upstream.least, all), passing(upstream.last, all), passing(upstream.most, any), ordered)


@dataclass(eq=False, kw_only=True)
class Batch(Recipe):
    operator: str = "batch"
    options: str = ""
    batched = True

    def __post_init__(self):
        self.after, self.holds = (After.BUFFER, 1) if self.operator == "rebatch" else (After.NOTHING, 0)
        self.keeps_index = self.operator == "batch"

    def call(self, value):
        return f".{self.operator}({value}{self.options})"


class Take(Recipe):
    after = After.COUNTER
    keeps_index = True

    def call(self, value):
        return f".take({value})"

    def bound(self, upstream, values):
        counts = [MARKS if value < 0 else value for value in values]
        least, last, most, ordered = upstream
        if ordered:
            return Bounds(least[: min(counts)], last[: counts[-1]], most[: max(counts)], ordered)
        return Bounds(least * (min(counts) == MARKS), last * (counts[-1] == MARKS), most)


@dataclass(eq=False, kw_only=True)
class Skip(Recipe):
    count: int
    after = After.COUNTER
    keeps_index = True

    def call(self, value):
        return f".skip({self.count})"

    def bound(self, upstream, values):
        if self.count < 0:
            return Bounds([], [], [])
        return upstream.each(lambda xs: xs[self.count :], True) if upstream.ordered else Bounds([], [], upstream.most)


class Repeat(Recipe):
    after = After.SEQUEL
    keeps_index = True

    def call(self, value):
        return f".repeat({value})"

    def bound(self, upstream, values):
        last = upstream.last if values == sorted(values) else upstream.least  # A lower count may end the last pass.
        return Bounds(
            upstream.least * min(values), upstream.least * (values[-1] - 1) + last, upstream.most * max(values)
        )


JOINS = [
    "Dataset.zip({}, Dataset.counter()).map(lambda x, i: x)",
    "Dataset.choose_from_datasets([{}], Dataset.range(1).repeat())",
]


@dataclass(eq=False, kw_only=True)
class Joined(Recipe):
    """One input of an operator whose others add nothing."""

    template: str
    after = After.SEQUEL

    def code(self, version, depth=0):
        return self.template.format(self.input.code(version, depth))

    def bound(self, upstream, values):
        return upstream


@dataclass(eq=False, kw_only=True)
class Concatenate(Recipe):
    second: Recipe
    after = After.SEQUEL

    @property
    def inputs(self):
        return [self.input, self.second]

    def code(self, version, depth=0):
        # Without the skip, two in a row would be one stage, inside which no map or filter can be added.
        return f"{self.input.code(version, depth)}.concatenate({self.second.code(version, depth)}).skip(0)"

    def bounds(self, versions, numbers=()):
        return summed([each.bounds(versions, numbers) for each in self.inputs])


class Weights(Knob):
    """Each value has the weights of the sources by name. A source can be paused, but not removed."""

    def may_turn(self, old, new):
        return old != new and old.keys() <= new.keys()


@dataclass(eq=False, kw_only=True)
class Mixture(Recipe):
    input: None = None
    sources: dict[str, Recipe] = field(default_factory=dict)
    after = After.SEQUEL
    batched = False

    @property
    def inputs(self):
        return list(self.sources.values())

    def code(self, version, depth=0):
        weights = version[self.knob]
        sources = ", ".join(f"{name!r}: {self.sources[name].code(version, depth)}" for name in weights)
        return f"Dataset.sample_from_datasets({{{sources}}}, {weights})"

    def bounds(self, versions, numbers=()):
        found = []
        for name, source in self.sources.items():
            least, last, most, _ = source.bounds(versions, numbers)
            read = [bool(version[self.knob].get(name)) for version in versions]
            found.append(Bounds(least * all(read), last * read[-1], most * any(read)))
        return summed(found)


@dataclass(eq=False, kw_only=True)
class Inner(Recipe):
    """Its input is what each of `count` inner datasets is made from."""

    count: int
    template: str
    after = After.OWNER

    @property
    def capacity(self):
        return self.count * self.input.capacity

    def code(self, version, depth=0):
        return f"Dataset.range({self.count})" + self.template.format(f"lambda i{depth}: {self.inner(version, depth)}")

    def inner(self, version, depth):
        return self.input.code(version, depth + 1)

    def each(self, versions, numbers):
        return summed([self.input.bounds(versions, (*numbers, number)) for number in range(self.count)])

    def bounds(self, versions, numbers=()):
        found = self.each(versions, numbers)
        return found._replace(last=found.least)  # An inner dataset that is over meets no change.


@dataclass(eq=False, kw_only=True)
class Parts(Inner):
    @property
    def width(self):
        return self.count * self.input.width

    def code(self, version, depth=0):
        return f"Dataset.partitioned(lambda i{depth}: {self.inner(version, depth)}, {self.count}{self.template})"

    def bounds(self, versions, numbers=()):
        return self.each(versions, numbers)


class ByEpoch(Recipe):
    after = After.OWNER

    def code(self, version, depth=0):
        return f"Dataset.by_epoch(lambda epoch: {self.input.code(version, depth)})"


class Endless(Recipe):
    """Lets ranks share out parts of any length."""

    after = After.SEQUEL

    def call(self, value):
        return f".concatenate(Dataset.from_sequence([{OVER}]).repeat())"


@dataclass(eq=False, kw_only=True)
class Distribute(Recipe):
    world_sizes: tuple[int, ...]
    after: After = After.NOTHING

    def call(self, value):
        return ".distribute(world_size, rank)"

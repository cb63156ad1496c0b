"""Draws a recipe, and a history of changes to it."""

import random
from functools import partial
from typing import NamedTuple

from tests.adapting import recipes
from tests.adapting.recipes import CARRIERS, IS_RECENT, After, Change, Knob, Recipe

SHARDING = ["shard"] * 4 + ["split"] * IS_RECENT
LONGEST = 250
"""How many records a run may yield."""


class Phase(NamedTuple):
    """A job takes so many steps and saves. The next one is built with these knobs turned, and adapts the state."""

    steps: int
    turns: dict[Knob, object]


class History(NamedTuple):
    seed: str
    recipe: Recipe
    shards: int
    phases: list[Phase]

    @property
    def fullest_code(self):
        """With every optional stage and source."""
        return self.recipe.code({knob: [*filter(None, knob.values)][-1] for knob, _ in self.recipe.knobs()})


class Grower(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.sources = 0
        self.levels = 0
        """How many inner datasets enclose the first source."""
        self.has_parts = False
        self.sharded_by = None

    def knob(self, change, *values):
        return Knob(change, self.sample(values, len(values)))

    def source(self):
        self.sources += 1
        kind = self.choice(["range"] * 4 + ["generator", "sharded", "sharded", "lines"])
        shape = {"length": self.randint(3, 24), "kind": kind, "uneven": self.random() < 0.5}
        return recipes.Source(first=30 * self.sources, **shape)

    def branch(self):
        """Another input for an operator that has several. Where the job is sharded already, so is the branch."""
        recipe = self.source()
        for _ in range(self.choice([0, 0, 1, 1, 2])):
            recipe = STEPS[self.choice([*WITH_KNOBS, "shuffle", "random_map"])](self, recipe)
        recipe = as_records(self, recipe)
        return carried(self.sharded_by, self, recipe) if self.sharded_by else recipe


def as_records(grower, recipe):
    return carried(grower.choice(["unbatch", "unbatch", "interleave"]), grower, recipe) if recipe.batched else recipe


def as_batches(grower, recipe):
    return recipe if recipe.batched else batch(grower, recipe)


def carried(name, grower, recipe):
    carrier = CARRIERS[name]
    if name == "full shuffle" and not recipe.indexable:
        return recipe
    shaped = {"records": as_records, "batches": as_batches, "any": lambda *_: recipe}[carrier.takes](grower, recipe)
    return recipes.Carried(shaped, carrier=carrier)


def batch(grower, recipe):
    operator = "rebatch" if recipe.batched else grower.choice(["batch", "batch", "batch", "padded_batch"])
    options = ", collate=np.array" * (operator == "batch" and IS_RECENT and grower.random() < 0.2)
    return recipes.Batch(recipe, grower.knob(Change.SIZE, 2, 3, 4, 5, 6), operator=operator, options=options)


def take(grower, recipe):
    return recipes.Take(recipe, grower.knob(Change.COUNT, -1, -1, *grower.sample(range(1, 20), 3)))


def filtered(grower, recipe):
    knob = grower.knob(Change.FUNCTION, None, 3, 4, 5, 7, 11)
    return recipes.Filter(as_records(grower, recipe), knob, form=grower.choice(list(recipes.FILTERS)))


def mixture(grower, recipe):
    names = grower.sample("abc", 3)
    sources = dict(zip(names, [as_records(grower, recipe), grower.branch(), grower.branch()], strict=True))

    def weights(count):
        drawn = {name: grower.choice([0, 1, 1, 2, 6]) for name in names[:count]}
        return drawn if any(drawn.values()) else weights(count)

    values = [weights(count) for count in (grower.randint(1, 3), 2, 3, 3)]
    return recipes.Mixture(knob=recipes.Weights(Change.MIXTURE, values), sources=sources)


def concatenate(grower, recipe):
    first, second = grower.sample([as_records(grower, recipe), grower.branch()], 2)
    return recipes.Concatenate(first, second=second)


def skip(grower, recipe):
    skipped = recipes.Skip(recipe, count=grower.choice([1, 3, -1, -1]))
    return skipped if skipped.count > 0 else STEPS[grower.choice(["concatenate", "mixture"])](grower, skipped)


def inner(grower, recipe):
    if grower.levels == 2:
        return recipe
    grower.levels += 1
    template = grower.choice([".flat_map({})", ".interleave({}, 2)", ".interleave({}, 3, 2, num_parallel_calls=2)"])
    return recipes.Inner(recipe, count=grower.randint(2, 3), template=template)


def parts(grower, recipe, count=None):
    if grower.levels == 2 and not count:
        return recipe
    grower.levels += 1
    grower.has_parts = True
    template = grower.choice(["", "", "", ", num_parallel_calls=2"])
    return recipes.Parts(as_batches(grower, recipe), count=count or grower.randint(1, 3), template=template)


WITH_KNOBS = {
    "batch": batch,
    "take": take,
    "repeat": lambda grower, recipe: recipes.Repeat(recipe, grower.knob(Change.COUNT, 1, 2, 3)),
    "map": lambda grower, recipe: recipes.Map(recipe, grower.knob(Change.FUNCTION, None, 1, 2)),
    "filter": filtered,
}
STEPS = {
    **WITH_KNOBS,
    **{name: partial(carried, name) for name in CARRIERS if name not in SHARDING},
    "mixture": mixture,
    "concatenate": concatenate,
    "join": lambda grower, recipe: recipes.Joined(recipe, template=grower.choice(recipes.JOINS)),
    "skip": skip,
    "inner": inner,
    "parts": parts,
    **({"by_epoch": lambda grower, recipe: recipes.ByEpoch(recipe)} if IS_RECENT else {}),
}
CHANGEABLE = [*WITH_KNOBS, "filter", "take", "mixture", "mixture"]
FREQUENT = ["shuffle", "repeat", "repeat", "mixture", "inner", "parts", "pack", "cache", "skip"] * 4


def on_ranks(grower, recipe):
    if grower.random() < 0.3:
        after = After.RANKS if grower.has_parts else After.NOTHING
        return recipes.Distribute(as_batches(grower, recipe), world_sizes=(1, 2, 3), after=after)
    if grower.random() < 0.5:
        recipe = recipes.Endless(as_records(grower, recipe))
    count = grower.choice([2, 2, 4])
    sizes = tuple(size for size in (1, 2, 2, 4) if size <= count)
    return recipes.Distribute(parts(grower, recipe, count), world_sizes=sizes, after=After.RANKS)


def recipe_for(grower, job):
    recipe = STEPS[grower.choice(CHANGEABLE)](grower, grower.source())
    names = grower.choices([*STEPS, *FREQUENT], k=grower.choice([0, 1, 1, 1, 2, 2, 2, 3, 4]))
    if job == "shards":
        names.insert(grower.randint(0, len(names)), grower.choice(SHARDING) if IS_RECENT else "shard")
    for name in names:
        if name in SHARDING:
            recipe, grower.sharded_by = carried(name, grower, recipe), name
        else:
            recipe = STEPS[name](grower, recipe)
    return on_ranks(grower, recipe) if job == "ranks" else recipe


def history(seed):
    grower = Grower(seed)
    job = grower.choice(["alone", "alone", "shards", "shards", "ranks"])
    recipe = recipe_for(grower, job)
    knobs = [knob for knob, _ in recipe.knobs()]
    every_version = [{knob: knob.values[n % len(knob.values)] for knob in knobs} for n in range(6)]
    if grower.sources > 30 or (length := len(recipe.bounds(every_version).most)) > LONGEST:
        return history(f"{seed}+")
    if grower.random() < 0.6:  # An edited function may excuse a loss, so most histories have one kind of change alone.
        change = grower.choice(knobs).change
        knobs = [knob for knob in knobs if knob.change is change]
    phases, version = [], {knob: knob.values[0] for knob in knobs}
    for _ in range(grower.choice([1, 2, 2, 3])):
        turns = {}
        for knob in grower.choices(knobs, k=grower.choice([1, 1, 2])):
            if values := [value for value in knob.values if knob.may_turn(version[knob], value)]:
                turns[knob] = version[knob] = grower.choice(values)
        phases.append(Phase(grower.randint(0, grower.choice([4, 10, length // 4, length // 2])), turns))
    return History(seed, recipe, grower.randint(2, 3) if job == "shards" else 1, phases)

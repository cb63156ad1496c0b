"""What models know of keyed randomness: it is learnt from the one operator over `range`, and checked for its kind.

So a model says where each element must go, whatever lies before and after the operator.
"""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from ckptds.dataset import Dataset
from ckptds.kernel.context import Context, Resources, Restore
from ckptds.testing.strategies.plan import Env, Plan


def _run(ds: Dataset, env: Env) -> Iterator[Any]:
    context = Context(Resources(), Dataset, Restore(), env.epoch, env.place)
    with closing(context.resources), closing(context.open(ds._stage)) as cursor:
        yield from cursor.elements


def _indices(length: int | None) -> Dataset:
    return Dataset.counter() if length is None else Dataset.range(length)


def _insist(sound: bool, complaint: str) -> None:
    if not sound:
        raise AssertionError(complaint)


def shuffled(xs: Iterator[Any], endless: bool, env: Env, size: int | None, seed: int, reshuffle: bool) -> Iterator[Any]:
    read = [] if endless else list(xs)
    seen: set[int] = set()
    for index in _run(_indices(None if endless else len(read)).shuffle(size, seed, reshuffle), env):
        _insist(index not in seen, "shuffle repeats an element")
        _insist(size is None or index < len(seen) + size, "shuffle holds more than its buffer")
        seen.add(index)
        while endless and len(read) <= index:
            read.append(next(xs))
        yield read[index]
    _insist(seen == set(range(len(read))), "shuffle is not a permutation")


def _keyed_like(upstream: Plan) -> Dataset:
    ds = Dataset.range(10**15)
    for count, index in upstream.shards:
        ds = ds.shard(count, index) if count > 0 else ds.split([1 / -count] * -count)[index]
    for _ in range(upstream.maps):
        ds = ds.random_map(lambda x, rng: x, seed=0)
    return ds


def draws(upstream: Plan, env: Env, seed: int) -> Iterator[int]:
    """What `rng.integers(1000)` gives for each element of a `random_map` that follows `upstream`."""
    return _run(_keyed_like(upstream).random_map(lambda x, rng: int(rng.integers(1000)), seed=seed), env)


def global_draws(upstream: Plan, env: Env, seed: int) -> Iterator[int]:
    """The same for the global generators, in a map with a seed."""
    return _run(_keyed_like(upstream).map(lambda x: random.randrange(500) + np.random.randint(500), seed=seed), env)


def split(xs: list[Any], indexable: bool, fractions: list[float], part: int, seed: int) -> list[Any]:
    indices = Dataset.range(len(xs)) if indexable else Dataset.from_generator(lambda: iter(range(len(xs))))
    parts = [list(_run(each, Env())) for each in indices.split(fractions, seed)]
    _insist(sorted(i for each in parts for i in each) == list(range(len(xs))), "a split repeats or loses an element")
    _insist(not indexable or abs(len(parts[part]) - fractions[part] * len(xs)) <= 1, "a split has the wrong size")
    return [xs[index] for index in parts[part]]


def budgeted(xs: Iterator[Any], env: Env, budget: int, block: int, padded: bool, seed: int) -> Iterator[list[Any]]:
    """The batches of `batch_by_size`. Only their order within a block is learnt from the operator."""
    waiting: deque[tuple[int, int]] = deque()

    def fed() -> Iterator[tuple[int, int]]:
        while waiting:
            yield waiting.popleft()

    known = Dataset.from_generator(fed)
    ds = known.batch_by_size(lambda _, size: size, budget, buffer_size=block, padded=padded, collate=list, seed=seed)
    probe = _run(ds, env)
    while documents := list(islice(xs, block)):
        batches: list[list[int]] = [[]]
        for place in sorted(range(len(documents)), key=lambda place: len(documents[place])):
            sizes = [len(documents[each]) for each in (*batches[-1], place)]
            if batches[-1] and (len(sizes) * max(sizes) if padded else sum(sizes)) > budget:
                batches.append([])
            batches[-1].append(place)
        waiting.extend(enumerate(map(len, documents)))
        order = [[place for place, _ in batch] for batch in islice(probe, len(batches))]
        _insist(sorted(order) == sorted(batches), "batch_by_size does not cut its sorted block greedily")
        yield from ([documents[place] for place in batch] for batch in order)


def mixed(
    plans: Sequence[Plan], env: Env, weights: Sequence[float], seed: int, stop: bool, **options: Any
) -> Iterator[Any]:
    """`options` are `schedule`, whose phases pause the same sources, and a `measure` of one element."""
    measure = options.pop("measure", None)
    streams = [iter(plan.model(env)) for plan in plans]
    read: list[list[Any]] = [[] if plan.endless else list(stream) for plan, stream in zip(plans, streams, strict=True)]
    lengths = [None if plan.endless else len(each) for plan, each in zip(plans, read, strict=True)]
    tagged = [Dataset.zip(Dataset.counter(key, 1).take(1).repeat(), _indices(n)) for key, n in enumerate(lengths)]

    def element(key: int, index: int) -> Any:
        read[key] += islice(streams[key], max(index + 1 - len(read[key]), 0))
        return read[key][index]

    if measure:
        options["measure"] = lambda key, index: measure(element(key, index))
    taken = [0] * len(plans)
    for key, index in _run(Dataset.sample_from_datasets(tagged, weights, seed, stop, **options), env):
        _insist(index == taken[key] and weights[key] > 0, "a mixture reads a source out of order, or a paused one")
        taken[key] += 1
        yield element(key, index)
    used_up = [taken[key] == lengths[key] for key, weight in enumerate(weights) if weight]
    _insist(any(used_up) if stop else all(used_up), "a mixture ends before its sources")

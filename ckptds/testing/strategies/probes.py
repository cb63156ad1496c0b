"""What models know of keyed randomness: it is learnt from the one operator over `range`, and checked for its kind.

So a model says where each element must go, whatever lies before and after the operator.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from ckptds.core.context import Context, Resources, Restore
from ckptds.dataset import Dataset
from ckptds.testing.strategies.plan import Env, Plan


def _run(ds: Dataset, env: Env) -> Iterator[Any]:
    context = Context(Resources(), Dataset, Restore(), env.epoch, env.place)
    with closing(context.resources), closing(ds._stage.open(context, None)) as cursor:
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


def draws(upstream: Plan, env: Env, seed: int) -> Iterator[int]:
    """What `rng.integers(1000)` gives for each element of a `random_map` that follows `upstream`."""
    ds = Dataset.counter()
    for shard in upstream.shards:
        ds = ds.shard(*shard)
    for _ in range(upstream.maps):
        ds = ds.random_map(lambda x, rng: x, seed=0)
    return _run(ds.random_map(lambda x, rng: int(rng.integers(1000)), seed=seed), env)


def mixed(plans: Sequence[Plan], env: Env, weights: Sequence[float], seed: int, stop: bool) -> Iterator[Any]:
    inputs: list[Iterable[Any]] = [plan.model(env) if plan.endless else list(plan.model(env)) for plan in plans]
    lengths = [None if plan.endless else len(list(each)) for plan, each in zip(plans, inputs, strict=True)]
    tagged = [Dataset.zip(Dataset.counter(key, 1).take(1).repeat(), _indices(n)) for key, n in enumerate(lengths)]
    streams, taken = [iter(each) for each in inputs], [0] * len(plans)
    for key, index in _run(Dataset.sample_from_datasets(tagged, weights, seed, stop), env):
        _insist(index == taken[key] and weights[key] > 0, "a mixture reads a source out of order, or a paused one")
        taken[key] += 1
        yield next(streams[key])
    used_up = [taken[key] == lengths[key] for key, weight in enumerate(weights) if weight]
    _insist(any(used_up) if stop else all(used_up), "a mixture ends before its sources")

"""A recipe for each operator that has several inputs, or inner datasets."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from ckptds.testing.strategies import models, probes
from ckptds.testing.strategies.plan import INLINE, PREFETCH, SEEDED, WORKERS, Env, Maker, Plan, joined, num
from ckptds.testing.strategies.unary import as_finite, as_never_empty, as_values, in_int_batches, repeated, taken


def _inputs(maker: Maker, plan: Plan, most: int) -> list[Plan]:
    others = [maker.branch() for _ in range(maker.int(1, most - 1))]
    others.insert(maker.int(0, len(others)), plan)
    return [as_values(each) for each in others]


def _codes(plans: list[Plan]) -> list[str]:
    return [plan.code + PREFETCH for plan in plans]


def _zip(maker: Maker, plan: Plan) -> Plan:
    plans, named = _inputs(maker, plan, 3), maker.flag()

    def model(env: Env) -> Iterator[Any]:
        for row in zip(*(each.model(env) for each in plans), strict=False):
            yield dict(zip("cab", row, strict=False)) if named else row

    items = [f'"{name}": {code}' for name, code in zip("cab", _codes(plans), strict=False)]
    return joined(
        f"Dataset.zip({{{', '.join(items)}}})" if named else f"Dataset.zip({', '.join(_codes(plans))})",
        model,
        plans,
        form="fixed" if all(each.form in ("int", "fixed") for each in plans) else "other",
        endless=all(each.endless for each in plans),
        indexable=all(each.indexable for each in plans),
    )


def _concatenate(maker: Maker, plan: Plan) -> Plan:
    plans = _inputs(maker, plan, 2)
    return joined(
        "{}.concatenate({})".format(*_codes(plans)),
        lambda env: chain.from_iterable(each.model(env) for each in plans),
        plans,
        endless=any(each.endless for each in plans),
        indexable=all(each.indexable for each in plans),
    )


def _choose_from_datasets(maker: Maker, plan: Plan) -> Plan:
    plans, stop = _inputs(maker, plan, 3), maker.flag()
    n = len(plans)
    choices = as_finite(maker, maker.branch()).mapped(f"lambda *x: num(x) % {n}", lambda x: num(x) % n, "int")
    code = f"Dataset.choose_from_datasets([{', '.join(_codes(plans))}], {choices.code}, {stop})"

    def model(env: Env) -> Iterator[Any]:
        return models.chosen([iter(each.model(env)) for each in plans], choices.model(env), stop)

    steady = choices.steady_by_value and all(each.steady for each in plans)
    return joined(code, model, [*plans, choices], form=joined(code, model, plans).form, steady=steady)


def _sample_from_datasets(maker: Maker, plan: Plan) -> Plan:
    plans, seed, stop = _inputs(maker, plan, 3), maker.int(0, 3), maker.flag()
    weights = [1.0, *(maker.one_of(1.0, 0.3, 2.0, 0.0) for _ in plans[1:])]
    later = [weight and maker.one_of(0.5, 3.0) for weight in weights]
    arguments, shown = f"[{', '.join(_codes(plans))}], {weights}", f"{later}"
    if maker.flag():
        items = ", ".join(f'"{name}": {code}' for name, code in zip("abc", _codes(plans), strict=False))
        arguments, shown = (
            f"{{{items}}}, {dict(zip('abc', weights, strict=False))}",
            f"{dict(zip('abc', later, strict=False))}",
        )
    options: dict[str, Any] = {}
    if maker.int(0, 2) == 2:
        options["schedule"] = {(start := maker.int(0, 12)): later}
        arguments += f", schedule={{{start}: {shown}}}"
    if maker.int(0, 2) == 2:
        options["measure"] = lambda x: 1 + num(x) % 4
        arguments += ", measure=lambda *x: 1 + num(x) % 4"
    return joined(
        f"Dataset.sample_from_datasets({arguments}, seed={seed}, stop_on_empty_dataset={stop})",
        lambda env: probes.mixed(plans, env, weights, seed, stop, **options),
        plans,
        endless=(all if stop else any)(each.endless for each, weight in zip(plans, weights, strict=True) if weight),
        varies=True,
        steady=not stop and all(each.steady for each in plans),
    )


def _inner(maker: Maker) -> tuple[str, Plan]:
    """The name of a function's argument, and a short, finite pipeline that depends on it."""
    name, k = f"x{maker.depth}", maker.one_of(7, 5, 3, 6)
    start = Plan(
        f"Dataset.range(num({name}), num({name}) + num({name}) % {k})",
        lambda env: range(env.argument, env.argument + env.argument % k),
        indexable=True,
        varies=True,
        steady=False,
    )
    return name, as_values(as_finite(maker, maker.branch(start)))


def _fixed(maker: Maker, inner: Plan) -> str:
    """An inner pipeline's code is part of a function, which may not change between a save and a restore."""
    workers = ", num_parallel_calls=2" if maker.int(0, 7) == 7 else ""
    return inner.code.replace(PREFETCH, "").replace(WORKERS, workers).replace(SEEDED, INLINE)


def _nested(maker: Maker, plan: Plan, call: str, order: Callable[[Iterator[Iterable[Any]]], Iterable[Any]]) -> Plan:
    name, inner = _inner(maker)
    inner = as_never_empty(inner) if plan.endless else inner
    owner = plan.maps, plan.shards

    def change(xs: Iterator[Any], env: Env) -> Iterable[Any]:
        return order(inner.model(env.inside((*owner, i), num(x))) for i, x in enumerate(xs))

    call = call.format(f"lambda *{name}: {_fixed(maker, inner)}")
    return plan.then(call, change, form=inner.form, varies=True, steady=False)


def _interleave(maker: Maker, plan: Plan) -> Plan:
    cycle, block = maker.one_of(2, 3, 1, 4), maker.one_of(2, 1, 3)
    call = f"interleave({{}}, {cycle}, {block}{WORKERS}{maker.init()})"
    return _nested(maker, plan, call, lambda datasets: models.interleaved(datasets, cycle, block))


def partitioned(maker: Maker, num_parts: int | None = None) -> Plan:
    """With `num_parts`, the parts end together or never, so that ranks can share them."""
    name, part = _inner(maker)
    balanced, parts, size = num_parts is not None, num_parts or maker.int(1, 4), maker.int(1, 3)
    part = in_int_batches(maker, repeated(part, None) if balanced else part, size)
    part = taken(part, maker.int(0, 12)) if balanced and maker.flag() else part

    def model(env: Env) -> Iterator[Any]:
        return models.side_by_side([part.model(env.inside((0, (), i), i)) for i in range(parts)])

    code = f"Dataset.partitioned(lambda {name}: {_fixed(maker, part)}, {parts}{WORKERS}{maker.init()})"
    return Plan(code, model, "batch", endless=part.endless, varies=True, steady=False)


def by_epoch(maker: Maker) -> Plan:
    name, inner = _inner(maker)

    def model(env: Env) -> Iterable[Any]:
        return inner.model(env._replace(argument=num(env.epoch_number)))

    code = f"Dataset.by_epoch(lambda {name}: {_fixed(maker, inner)})"
    return Plan(code, model, inner.form, varies=True, steady=False)


def distributed(maker: Maker, plan: Plan) -> Plan:
    rank = maker.int(0, (world_size := maker.int(1, 3)) - 1)
    plan = in_int_batches(maker, plan, maker.int(1, 3) * world_size)
    call = f"distribute({world_size}, {rank})"
    return replace(plan.then(call, lambda xs, _: (np.array_split(x, world_size)[rank] for x in xs)), form="doc")


COMBINING: dict[str, Callable[[Maker, Plan], Plan]] = {
    "zip": _zip,
    "concatenate": _concatenate,
    "choose_from_datasets": _choose_from_datasets,
    "sample_from_datasets": _sample_from_datasets,
    "flat_map": lambda maker, plan: _nested(maker, plan, "flat_map({})", chain.from_iterable),
    "interleave": _interleave,
}

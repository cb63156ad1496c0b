"""A recipe for each operator that has one input and no inner datasets.

An endless plan must keep yielding whatever is read ahead, so recipes never leave it to chance that something passes.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, count, islice, takewhile
from typing import Any

import numpy as np

from ckptds.testing.strategies import models, probes
from ckptds.testing.strategies.plan import SEEDED, WORKERS, Env, Form, Maker, Plan, num

# Bringing a plan into the shape that an operator needs.


def as_ints(plan: Plan) -> Plan:
    return plan if plan.form == "int" else plan.mapped("lambda *x: num(x)", num, "int")


def as_stackable(plan: Plan) -> Plan:
    return plan if plan.form == "fixed" else as_ints(plan)


def as_values(plan: Plan) -> Plan:
    return plan.mapped("lambda window: list(window.iterator())", list, "other") if plan.form == "window" else plan


def as_documents(plan: Plan) -> Plan:
    if plan.form == "batch" or (plan.form == "doc" and not plan.endless):
        return plan
    least = int(plan.endless)
    text = f"lambda *x: num(x) + np.arange(num(x) % 6 + {least})"
    return plan.mapped(text, lambda x: num(x) + np.arange(num(x) % 6 + least), "batch" if least else "doc")


def as_finite(maker: Maker, plan: Plan) -> Plan:
    return taken(plan, maker.int(5, 30)) if plan.endless else plan


def as_never_empty(plan: Plan) -> Plan:
    if plan.endless or (plan.steady and any(True for _ in plan.model(Env()))):
        return plan
    plan = as_ints(plan)
    return plan.then("concatenate(Dataset.range(1))", lambda xs, _: [*xs, 0], indexable=plan.indexable)


def taken(plan: Plan, n: int) -> Plan:
    facts = {"endless": False, "steady": plan.steady or plan.endless, "indexable": plan.indexable}
    return plan.then(f"take({n})", lambda xs, _: islice(xs, n), **facts)


def batched(plan: Plan, size: int, drop: bool = False) -> Plan:
    plan = as_stackable(plan)
    return plan.then(
        f"batch({size}{', drop_remainder=True' * drop})",
        lambda xs, _: map(models.stacked, models.chunks(xs, size, drop)),
        form="batch" if plan.form == "int" else "rows",
        indexable=plan.indexable,
    )


def collated(plan: Plan, size: int, drop: bool = False) -> Plan:
    return plan.then(
        f"batch({size}, {drop}, collate=lambda xs: np.array([num(x) for x in xs], np.int64))",
        lambda xs, _: map(models.stacked, models.chunks(map(num, xs), size, drop)),
        form="batch",
        indexable=plan.indexable,
    )


def in_int_batches(maker: Maker, plan: Plan, size: int, drop: bool = False) -> Plan:
    return collated(plan, size, drop) if maker.int(0, 3) == 3 else batched(as_ints(plan), size, drop)


def repeated(plan: Plan, times: int | None) -> Plan:
    plan = as_never_empty(plan) if times is None else plan

    def model(env: Env) -> Iterator[Any]:
        first = env.epoch_number * (times or 1)
        for number in count() if times is None else range(times):
            yield from plan.model(env._replace(epoch=(*env.epoch, number), number=first + number))

    endless = times is None or (plan.endless and times > 0)
    call = f"repeat({'' if times is None else times})"
    return replace(plan.then(call, lambda xs, _: xs, indexable=plan.indexable, endless=endless), model=model)


# Elements.


def _map(maker: Maker, plan: Plan) -> Plan:
    return maker.one_of(_plain_map, _plain_map, _map_of_lists, _seeded_map if maker.may_seed else _plain_map)(
        maker, plan
    )


def _map_of_lists(maker: Maker, plan: Plan) -> Plan:
    text = f"lambda xs: [5 * num(x) for x in xs], batch_size={maker.one_of(3, 1, 2, 8, 100)}{maker.init()}"
    return plan.mapped(text, lambda x: 5 * num(x), "int")


def _seeded_map(maker: Maker, plan: Plan) -> Plan:
    seed, draw = maker.int(0, 3), "random.randrange(500) + np.random.randint(500)"
    text = maker.one_of(f"lambda *x: num(x) + {draw}", f"lambda xs: [num(x) + {draw} for x in xs], batch_size=3")
    return _drawing(plan, f"map({text}, seed={seed}{maker.init()}{SEEDED})", probes.global_draws, seed)


def _plain_map(maker: Maker, plan: Plan) -> Plan:
    options: list[tuple[str, Callable[[Any], Any], Form]] = [
        ("lambda *x: 3 * num(x) + 1", lambda x: 3 * num(x) + 1, "int"),
        (
            'lambda *x: {"a": num(x), "b": (1, np.full(2, num(x)))}',
            lambda x: {"a": num(x), "b": (1, np.full(2, num(x)))},
            "fixed",
        ),
        ("lambda *x: [num(x)] if num(x) % 3 else None", lambda x: [num(x)] if num(x) % 3 else None, "other"),
    ]
    text, function, form = maker.one_of(*options)
    return plan.mapped(text + maker.init(), function, form)


def _random_map(maker: Maker, plan: Plan) -> Plan:
    seed = maker.int(0, 3)
    call = f"random_map(lambda x, rng: num(x) + int(rng.integers(1000)){WORKERS}, seed={seed}{maker.init()})"
    return _drawing(plan, call, probes.draws, seed)


def _drawing(plan: Plan, call: str, draws: Callable[[Plan, Env, int], Iterator[int]], seed: int) -> Plan:
    return plan.then(
        call,
        lambda xs, env: (num(x) + draw for x, draw in zip(xs, draws(plan, env, seed), strict=False)),
        form="int",
        indexable=plan.indexable,
        varies=True,
        maps=plan.maps + 1,
    )


def _filter(maker: Maker, plan: Plan) -> Plan:
    k = maker.int(2, 4)
    if plan.endless:
        call = f"filter(lambda i, x: i % 4 == 0 or num(x) % {k})"
        return _numbered(plan, 0).then(call, lambda xs, _: ((i, x) for i, x in xs if i % 4 == 0 or num(x) % k))
    call = f"filter(lambda *x: num(x) % {k})"
    return plan.then(call, lambda xs, _: [x for x in xs if num(x) % k], steady=plan.steady_by_value)


def _numbered(plan: Plan, start: int) -> Plan:
    plan = as_values(plan)
    form = "fixed" if plan.form in ("int", "fixed") else "other"
    return plan.then(f"enumerate({start})", lambda xs, _: enumerate(xs, start), form=form, indexable=plan.indexable)


def _scan(maker: Maker, plan: Plan) -> Plan:
    call = maker.one_of(
        "scan(0, lambda total, x: ((3 * total + num(x)) % 1009,) * 2)",
        "scan([0], lambda past, x: (past.append((3 * past[-1] + num(x)) % 1009) or past, past[-1]))",
    )
    return plan.then(call, lambda xs, _: models.running_totals(map(num, xs)), form="int")


def _unique(maker: Maker, plan: Plan) -> Plan:
    plan = as_finite(maker, plan).mapped("lambda *x: num(x) % 13", lambda x: num(x) % 13, "int")
    return plan.then("unique()", lambda xs, _: models.firsts(xs), steady=plan.steady_by_value)


def _ignore_errors(maker: Maker, plan: Plan) -> Plan:
    plan, k = as_finite(maker, plan), maker.int(2, 4)
    call = f"map(lambda *x: num(x) // (num(x) % {k}){WORKERS}).ignore_errors(log_warning=False, max_consecutive=None)"
    facts = {"form": "int", "steady": plan.steady_by_value}
    return plan.then(call, lambda xs, _: [num(x) // (num(x) % k) for x in xs if num(x) % k], **facts)


# Order.


def _shuffle(maker: Maker, plan: Plan) -> Plan:
    seed, again = maker.int(0, 3), maker.one_of(True, True, False)
    size = None if plan.indexable and maker.int(0, 2) < 2 else maker.one_of(3, 1, 2, 5, 8, 100)
    plan = as_finite(maker, plan) if size is None else plan
    return plan.then(
        f"shuffle({size}, seed={seed}{', reshuffle_each_iteration=False' * (not again)})",
        lambda xs, env: probes.shuffled(xs, plan.endless, env, size, seed, again),
        indexable=size is None,
        varies=plan.varies or again,
    )


def _skip(maker: Maker, plan: Plan) -> Plan:
    n = maker.int(0, 6)
    return plan.then(f"skip({n})", lambda xs, _: islice(xs, n, None), indexable=plan.indexable)


def _take_while(maker: Maker, plan: Plan) -> Plan:
    plan, k = as_finite(maker, plan), maker.int(5, 17)
    call = f"take_while(lambda *x: (num(x) + 1) % {k})"
    return plan.then(call, lambda xs, _: takewhile(lambda x: (num(x) + 1) % k, xs), steady=plan.steady_by_value)


def _shard(maker: Maker, plan: Plan) -> Plan:
    index = maker.int(0, (n := maker.int(1, 3)) - 1)
    facts = {"indexable": plan.indexable, "shards": (*plan.shards, (n, index))}
    return plan.then(f"shard({n}, {index})", lambda xs, _: islice(xs, index, None, n), **facts)


def _split(maker: Maker, plan: Plan) -> Plan:
    fractions, seed = maker.one_of([0.75, 0.25], [0.5, 0.5], [0.6, 0.0, 0.4]), maker.int(0, 3)
    plan, part = as_finite(maker, plan), maker.int(0, len(fractions) - 1)
    if not plan.indexable:  # It may have random access all the same, and then be split in the other way.
        plan = plan.then("take_while(lambda *x: True)", lambda xs, _: xs)

    def model(env: Env) -> list[Any]:
        xs = list(plan.model(env._replace(epoch=(0,), number=None)))
        return probes.split(xs, plan.indexable, fractions, part, seed)

    facts: dict[str, Any] = {} if maker.is_inner else {"varies": False, "steady": True}
    facts |= {"indexable": plan.indexable, "shards": (*plan.shards, (-len(fractions), part))}
    return replace(plan.then(f"split({fractions}, {seed})[{part}]", lambda xs, _: xs, **facts), model=model)


def _assert_cardinality(maker: Maker, plan: Plan) -> Plan:
    if not plan.steady and not plan.endless:
        filled = as_ints(plan).then("concatenate(Dataset.counter())", lambda xs, _: chain(xs, count()), endless=True)
        plan = taken(filled, maker.int(5, 30))
    length = "ckptds.INFINITE" if plan.endless else len(list(plan.model(Env())))
    return plan.then(f"assert_cardinality({length})", lambda xs, _: xs, indexable=plan.indexable)


# Grouping.


def _batch(maker: Maker, plan: Plan) -> Plan:
    return maker.one_of(batched, batched, batched, collated)(plan, maker.int(1, 5), maker.flag())


def _padded_batch(maker: Maker, plan: Plan) -> Plan:
    size, drop, side, multiple = maker.int(1, 4), maker.flag(), maker.one_of("right", "left"), maker.one_of(1, 1, 4)

    def padded(chunk: list[Any]) -> Any:
        width = math.ceil(max(map(len, chunk)) / multiple) * multiple
        return (
            models.padded(chunk, -1, width)
            if side == "right"
            else np.fliplr(models.padded([x[::-1] for x in chunk], -1, width)).copy()
        )

    return as_documents(plan).then(
        f'padded_batch({size}, padding_values=-1, drop_remainder={drop}, side="{side}", multiple_of={multiple})',
        lambda xs, _: map(padded, models.chunks(xs, size, drop)),
        form="other",
    )


def _batch_by_size(maker: Maker, plan: Plan) -> Plan:
    budget, block, is_padded, seed = maker.int(3, 12), maker.one_of(7, 1, 3, 20), maker.flag(), maker.int(0, 3)

    def change(xs: Iterator[Any], env: Env) -> Iterator[Any]:
        return (models.padded(batch, 0) for batch in probes.budgeted(xs, env, budget, block, is_padded, seed))

    call = f"batch_by_size(len, {budget}, buffer_size={block}, padded={is_padded}, seed={seed})"
    return as_documents(plan).then(call, change, form="other", varies=True, steady=plan.steady_by_value)


def _with_rows(maker: Maker, plan: Plan) -> Plan:
    if plan.form not in ("batch", "rows"):
        plan = as_documents(plan) if maker.flag() else batched(plan, maker.int(1, 5))
    return replace(plan, steady=plan.steady_by_value)


def _unbatch(maker: Maker, plan: Plan, call: str = "unbatch()") -> Plan:
    plan = _with_rows(maker, plan)
    form = "fixed" if plan.form == "rows" else "int"
    return plan.then(call, lambda xs, _: (row for x in xs for row in models.rows(x)), form=form)


def _rebatch(maker: Maker, plan: Plan) -> Plan:
    plan, size, drop = _with_rows(maker, plan), maker.int(1, 5), maker.flag()
    return plan.then(
        f"rebatch({size}, drop_remainder={drop})",
        lambda xs, _: map(models.stacked, models.chunks((row for x in xs for row in models.rows(x)), size, drop)),
        form="rows" if plan.form == "rows" else "batch",
    )


def _window(maker: Maker, plan: Plan) -> Plan:
    shape = maker.int(1, 4), maker.int(1, 5), maker.int(1, 3), maker.flag()
    return as_ints(plan).then(f"window{shape}", lambda xs, _: models.windows(xs, *shape), form="window")


def _group_by_window(maker: Maker, plan: Plan) -> Plan:
    plan, keys, size, extra = as_ints(plan), maker.int(1, 4), maker.int(1, 4), maker.flag()
    options: list[tuple[str, Callable[[list[Any]], list[Any]], Form]] = [
        ("window", lambda window: window, "int"),
        ("window.batch(2)", lambda window: [np.array(chunk) for chunk in models.chunks(iter(window), 2)], "batch"),
        ("window.repeat(2).filter(lambda x: True).skip(1)", lambda window: (2 * window)[1:], "int"),
    ]
    text, reduce, form = maker.one_of(*options)
    sizes = f"window_size_func=lambda key: key + {size}" if extra else size

    def change(xs: Iterator[Any], _: Env) -> Iterator[Any]:
        for _key, window in models.groups(xs, lambda x: num(x) % keys, lambda key: size + key * extra):
            yield from reduce(window)

    call = f"group_by_window(lambda x: num(x) % {keys}, lambda key, window: {text}, {sizes})"
    return plan.then(call, change, form=form, steady=plan.steady_by_value)


def _bucket_by_sequence_length(maker: Maker, plan: Plan) -> Plan:
    plan, boundaries = as_documents(plan), [2, maker.int(3, 5)]
    sizes, drop = [maker.int(1, 3) for _ in range(3)], maker.flag()

    def change(xs: Iterator[Any], _: Env) -> Iterator[Any]:
        buckets = models.groups(xs, lambda x: bisect_right(boundaries, len(x)), sizes.__getitem__)
        return (models.padded(window, 0) for key, window in buckets if len(window) == sizes[key] or not drop)

    call = f"bucket_by_sequence_length(len, {boundaries}, {sizes}, drop_remainder={drop})"
    return plan.then(call, change, form="other", steady=plan.steady_by_value)


def _pack(maker: Maker, plan: Plan) -> Plan:
    length, mode, drop, segments = maker.int(1, 7), maker.one_of("concat", "fit"), maker.flag(), maker.flag()
    overflow = (
        "split" if mode == "concat" else maker.one_of("split", "truncate", "truncate" if plan.endless else "drop")
    )

    def rows(xs: Iterator[Any], length: int, drop: bool) -> Iterator[Any]:
        if mode == "concat":
            return models.concatenated_rows(xs, length, drop)
        most = {"split": None, "truncate": length, "drop": 0}[overflow]
        return models.fitted_rows((x[:most] if len(x) > length else x for x in xs), length, drop)

    return as_documents(plan).then(
        f'pack({length}, mode="{mode}", drop_remainder={drop}, pad_value=-1, segments={segments}, '
        f'overflow="{overflow}")',
        lambda xs, _: (models.packed(row, length, -1, segments) for row in rows(xs, length, drop)),
        form="other" if segments else "batch",
        steady=plan.steady_by_value,
    )


# Running.


def _cache(maker: Maker, plan: Plan) -> Plan:
    in_file = not maker.is_inner and maker.flag()
    plan = as_values(as_finite(maker, plan))
    call = f"cache({maker.file('.cache') if in_file else ''})"
    facts = {} if maker.is_inner else {"varies": False, "steady": True}
    cached = plan.then(call, lambda xs, _: xs, indexable=plan.indexable and not in_file, **facts)
    return replace(cached, model=lambda env: plan.model(Env(argument=env.argument)))


UNARY: dict[str, Callable[[Maker, Plan], Plan]] = {
    "map": _map,
    "random_map": _random_map,
    "filter": _filter,
    "enumerate": lambda maker, plan: _numbered(plan, maker.int(0, 3)),
    "scan": _scan,
    "unique": _unique,
    "ignore_errors": _ignore_errors,
    "shuffle": _shuffle,
    "repeat": lambda maker, plan: repeated(plan, maker.one_of(2, None, 3, None, 2, 1, 3, 0)),
    "take": lambda maker, plan: taken(plan, maker.one_of(7, maker.int(0, 25))),
    "skip": _skip,
    "take_while": _take_while,
    "shard": _shard,
    "split": _split,
    "assert_cardinality": _assert_cardinality,
    "batch": _batch,
    "padded_batch": _padded_batch,
    "batch_by_size": _batch_by_size,
    "unbatch": _unbatch,
    "rebatch": _rebatch,
    "window": _window,
    "group_by_window": _group_by_window,
    "bucket_by_sequence_length": _bucket_by_sequence_length,
    "pack": _pack,
    "prefetch": lambda maker, plan: plan.then(f"prefetch({maker.int(1, 4)})", lambda xs, _: xs),
    "cache": _cache,
    "apply": lambda maker, plan: _unbatch(maker, plan, "apply(Dataset.unbatch)"),
}

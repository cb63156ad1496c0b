"""Warnings for pipelines that run and resume exactly, but hardly do what their author meant."""

import warnings
import weakref
from collections.abc import Iterable

from ckptds.kernel.context import Context, Key
from ckptds.kernel.stage import Nary, Role, Stage, Unary

_cuts: weakref.WeakValueDictionary[tuple[str, str, int], Unary] = weakref.WeakValueDictionary()
"""The live `take`s and `skip`s over an order that changes with the epoch, by operator, input and count."""


def note_cut(stage: Unary, count: int) -> None:
    if count > 0 and stage.input.facts.reshuffles:
        _cuts[stage.op, repr(stage.input), count] = stage


def warn_of_leak(stage: Unary, count: int, ctx: Context) -> None:
    if not (_cuts and count > 0 and ctx.epoch_key and stage.input.facts.reshuffles):
        return
    if ("take" if stage.op == "skip" else "skip", repr(stage.input), count) in _cuts:
        warnings.warn(
            f"take({count}) and skip({count}) cut a dataset whose order changes with the epoch, so what one has in "
            "this epoch the other has had in another. For disjoint sets use split, and shuffle each afterwards.",
            stacklevel=1,
        )


def warn_of_splitting_late(stage: Stage) -> None:
    repeats = (each for each in stage.walk() if each.op == "repeat" and each.inputs[None].op != "from_tensors")
    if any(each.fields(*Role)["count"] not in (0, 1) for each in repeats):
        warnings.warn(
            "the stages before split repeat their data, so copies of one element will be in several parts. "
            "Split first, then repeat each part.",
            stacklevel=4,
        )
    elif stage.facts.reshuffles or stage.facts.lineage.random_maps:
        warnings.warn(
            "the stages before split always run as in epoch 0, so their order and their random draws will be the "
            "same in every epoch. Split first, then shuffle, mix and augment each part.",
            stacklevel=4,
        )


def repeats_nothing(stage: Stage) -> bool:
    """Whether it begins with the `repeat` of an empty dataset, such as a shard that has lost its only file."""
    while stage.op != "repeat" or stage.facts.cardinality:
        if None not in stage.inputs:
            return False
        stage = stage.inputs[None]
    return True


def warn_of_counting_keys(mixture: Stage) -> None:
    warnings.warn(
        f"{mixture.op}: the elements are dicts, so measure=len counts their keys. To count tokens, name their field, "
        "as in measure=lambda document: len(document['input_ids']).",
        stacklevel=1,
    )


def warn_of_empty_source(mixture: Nary, key: Key) -> None:
    source = mixture.datasets[key]
    hint = " A shard is empty if there are fewer files or elements than shards." * bool(source.facts.lineage.shards)
    warnings.warn(
        f"{mixture.op}: the source {key!r} is empty, so the others take its share. It is {source!r}.{hint}",
        stacklevel=1,
    )


def warn_of_parts_that_draw_alike(parts: Iterable[Stage]) -> None:
    """Mixtures with one seed and the same weights choose the same source at each step."""
    seen: set[tuple[int, str]] = set()
    for part in parts:
        mixtures = [stage.fields(*Role) for stage in part.walk() if stage.op == "sample_from_datasets"]
        drawn = [each for each in mixtures if "measure" not in each and sum(map(bool, each["weights"].values())) > 1]
        own = {(each["seed"], repr(each["weights"])) for each in drawn}
        if shared := own & seen:
            warnings.warn(
                f"partitioned: several parts mix their sources with seed={min(shared)[0]}, so they all choose the same "
                "source at the same step. In a new run, give each part its own seed, such as its number.",
                stacklevel=1,
            )
            return
        seen |= own

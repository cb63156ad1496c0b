"""TRL's trainers take only the datasets of the `datasets` library, and tokenize them with `map` and `filter`.

So they are handed a stand-in, which adds each of those calls to the pipeline.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NoReturn

import datasets

from ckptds.dataset import Dataset
from ckptds.integrations.huggingface.steps import listed


class StandIn(datasets.IterableDataset):  # type: ignore[misc]
    column_names = None
    """Then TRL looks at the first example."""

    def __init__(self, examples: Dataset, first: dict[str, Any] | None = None) -> None:
        if first is None:
            with examples.iterator() as iterator:
                first = next(iterator, None)
            if not isinstance(first, dict):
                found = "it is empty" if first is None else f"its first example is a {type(first).__name__}"
                raise ValueError(f"TRL needs a train_dataset of dicts, but {found}")
        self.examples, self._first = examples, first

    def __iter__(self) -> Iterator[Any]:
        yield dict(self._first)  # TRL looks at it many times, and each start of the pipeline may fill a buffer.
        yield from islice(self.examples.iterator(), 1, None)

    def __len__(self) -> int:
        return len(self.examples)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self.examples)

    def map(
        self,
        function: Callable[..., Any],
        *,
        fn_kwargs: dict[str, Any] | None = None,
        remove_columns: str | Sequence[str] | None = None,
        batched: bool = False,
    ) -> StandIn:
        if batched:
            self._refuse("a batched map")
        removed = [remove_columns] if isinstance(remove_columns, str) else list(remove_columns or ())
        update = functools.partial(_updated, function, fn_kwargs or {}, removed)
        return StandIn(self.examples.map(update), update(self._first))

    def filter(self, function: Callable[[Any], Any]) -> StandIn:
        # SFTTrainer drops only examples that add nothing to the loss. That is not worth the length, which epochs need.
        if function.__qualname__.startswith("SFTTrainer.") and self.examples.cardinality() >= 0:
            return self
        return StandIn(self.examples.filter(function), self._first)

    def shuffle(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError("shuffle_dataset=True does not apply to a ckptds Dataset. Call its shuffle() instead.")

    def select_columns(self, *arguments: Any) -> NoReturn:
        self._refuse("packing")

    def _refuse(self, what: str) -> NoReturn:
        raise ValueError(
            f"TRL cannot apply {what} to a ckptds Dataset. Do that in the pipeline, with map or pack, and yield "
            "input_ids. Or pass a datasets.Dataset, which TRL prepares beforehand, and which resumes exactly too."
        )


def _updated(function: Callable[..., Any], options: dict[str, Any], removed: list[str], example: Any) -> dict[str, Any]:
    """One example, as `datasets` maps it."""
    example = dict(example)
    added = function(example, **options) or {}
    kept = {name: value for name, value in example.items() if name not in removed}
    return kept if added is example else kept | added


def for_trl(
    constructor: Callable[..., None], arguments: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A trainer's arguments, with each `Dataset` in a form that TRL takes."""
    named = dict(named)
    positional = dict(zip(inspect.signature(constructor).parameters, arguments, strict=False))
    for given in (positional, named):
        if isinstance(given.get("train_dataset"), Dataset):
            given["train_dataset"] = StandIn(given["train_dataset"])
        if "eval_dataset" in given:
            given["eval_dataset"] = for_evaluation(given["eval_dataset"])
    return (*positional.values(), *arguments[len(positional) :]), named


def for_evaluation(examples: Any) -> Any:
    if type(examples) is dict:
        return {name: for_evaluation(each) for name, each in examples.items()}
    return datasets.Dataset.from_list(listed(examples)) if isinstance(examples, Dataset) else examples

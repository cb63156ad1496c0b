"""`range(n).map(inc).filter(even)`: the cost of passing one element through a stage."""

from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.workloads.base import Contender, Workload, unbatched, without_threads
from ckptds import Dataset


def inc(x: Any) -> Any:
    return x + 1


def even(x: Any) -> Any:
    return x % 2 == 0


def limit(count: int, seed: int) -> Iterable[int]:
    mapped = (inc(x) for x in range(count))
    return (x for x in mapped if even(x))


def ours(count: int, seed: int) -> Iterable[int]:
    return Dataset.range(count).map(inc).filter(even)


def tf_data(count: int, seed: int) -> Iterable[int]:
    import tensorflow as tf

    return unbatched(tf.data.Dataset.range(count).map(inc).filter(even))


def grain(count: int, seed: int) -> Any:
    import grain

    return without_threads(grain.MapDataset.range(count).map(inc).filter(even))


def torchdata(count: int, seed: int) -> Any:
    from torchdata import nodes

    class Evens(nodes.BaseNode):  # type: ignore[misc]
        def __init__(self, source: Any) -> None:
            super().__init__()
            self.source = source

        def reset(self, initial_state: Any = None) -> None:
            super().reset(initial_state)
            self.source.reset(initial_state)

        def next(self) -> Any:
            while not even(x := next(self.source)):
                pass
            return x

        def get_state(self) -> Any:
            return self.source.state_dict()

    node = Evens(nodes.Mapper(nodes.IterableWrapper(range(count)), inc))
    node.reset()
    return node


def _rows(count: int) -> Iterator[dict[str, int]]:
    return ({"x": x} for x in range(count))


def datasets(count: int, seed: int) -> Iterable[int]:
    from datasets import IterableDataset

    ds = IterableDataset.from_generator(_rows, gen_kwargs={"count": count})
    ds = ds.map(lambda x: {"x": inc(x)}, input_columns="x").filter(even, input_columns="x")
    return (row["x"] for row in ds)


WORKLOAD = Workload(
    name="Elements",
    size=10**6,
    prepare=lambda settings, count: max(count, 2),
    limit=limit,
    contenders={
        "ckptds": Contender(ours),
        "tf.data": Contender(tf_data, divisor=20),
        "Grain": Contender(grain, divisor=10),
        "torchdata": Contender(torchdata),
        "datasets": Contender(datasets, divisor=10),
    },
    unit="elements",
    tally=lambda x: (1, x),
    expected=lambda count: (count // 2, count // 2 * (count // 2 + 1)),
    target=0.50,
    notes=(
        "Grain and datasets run on a tenth of the range, and tf.data on a twentieth. "
        "torchdata has no filter, so one is written for it."
    ),
)

"""`Dataset`, the fluent facade: signatures and docstrings. The operators themselves are in `ops/` and `files/`."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from ckptds.core import checks
from ckptds.core.cardinality import INFINITE
from ckptds.core.context import Context, Resources, Restore
from ckptds.core.cursor import END
from ckptds.core.indexing import MAX_INDEX, why_not_indexable
from ckptds.core.nest import copied
from ckptds.core.spec import spec_of
from ckptds.core.stage import Stage, stage_of
from ckptds.iterator import DatasetIterator
from ckptds.ops.accumulating import Scan, Unique
from ckptds.ops.arrays import FromTensors, FromTensorSlices
from ckptds.ops.batching import Batch, PaddedBatch
from ckptds.ops.cache import Cache
from ckptds.ops.combining import Concatenate, Zip
from ckptds.ops.counting import Enumerate, Shard, Skip, Take
from ckptds.ops.distributing import Distribute, Partitioned
from ckptds.ops.filtering import Filter, IgnoreErrors, TakeWhile
from ckptds.ops.grouping import BucketBySequenceLength, GroupByWindow
from ckptds.ops.interleave import FlatMap, Interleave
from ckptds.ops.mapping import Map, RandomMap
from ckptds.ops.mixing import CHOICES, Choose, Sample, keyed
from ckptds.ops.packing import Pack
from ckptds.ops.prefetch import Prefetch
from ckptds.ops.ranges import Counter, Range
from ckptds.ops.repeating import Repeat
from ckptds.ops.sequences import FromGenerator, FromSequence
from ckptds.ops.shuffling import BufferShuffle, FullShuffle
from ckptds.ops.stateful import FromStateful
from ckptds.ops.unbatching import Rebatch, Unbatch
from ckptds.ops.windows import Window

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from numpy.typing import DTypeLike

T = TypeVar("T")
_Path = str | os.PathLike[str]
_OwnExecutor = Literal["thread", "process"]


def _files() -> Any:
    """The file operators, which are loaded on first use to keep `import ckptds` quick."""
    return importlib.import_module("ckptds.files")


if TYPE_CHECKING:
    _combining = staticmethod
else:

    class _combining(staticmethod):
        """A static method that refuses to be called on a dataset, which it would leave out of the result."""

        def __get__(self, instance: object, owner: type | None = None) -> Any:
            if instance is not None:
                name = self.__name__
                raise AttributeError(f"ds.{name}(...) would leave ds out. Call Dataset.{name} with all the datasets.")
            return self.__func__


class Dataset:
    """An immutable description of a stream of elements. Make one with a source such as `Dataset.range`.

    A plain tuple element is spread over the arguments of the functions that operators call, as in tf.data.

    >>> ds = Dataset.range(10).filter(lambda x: x % 2).batch(2)
    >>> ds
    Dataset.range(10).filter(<lambda>).batch(batch_size=2)
    >>> [batch.tolist() for batch in ds]
    [[1, 3], [5, 7], [9]]
    """

    __slots__ = ("__weakref__", "_ends", "_stage")

    def __init__(self, stage: Stage) -> None:
        if not isinstance(stage, Stage):
            raise TypeError("make a Dataset with a source, such as Dataset.from_tensor_slices or Dataset.from_sequence")
        self._stage = stage
        self._ends = 0

    # Sources

    @staticmethod
    def range(*args: int, output_type: DTypeLike | None = None) -> Dataset:
        """The integers of Python's `range(*args)`, as Python ints or as numpy scalars of `output_type`.

        >>> list(Dataset.range(5, 0, -2))
        [5, 3, 1]
        """
        if not 1 <= len(args) <= 3:
            raise ValueError(f"range takes stop, or start, stop and an optional step, but got {len(args)} arguments")
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        return Dataset(Range(start, step, output_type, stop))

    @staticmethod
    def counter(start: int = 0, step: int = 1, dtype: DTypeLike | None = None) -> Dataset:
        """Integers without end.

        >>> list(Dataset.counter(10, 5).take(3))
        [10, 15, 20]
        """
        return Dataset(Counter(start, step, dtype))

    @staticmethod
    def from_tensors(tensors: Any) -> Dataset:
        """One element. Lists in it become arrays.

        >>> list(Dataset.from_tensors((1, [2, 3])))
        [(1, array([2, 3]))]
        """
        return Dataset(FromTensors(copied(tensors)))

    @staticmethod
    def from_tensor_slices(tensors: Any) -> Dataset:
        """The rows of an array, or of a tuple or dict of arrays. Arrays are not copied, and may be memory maps.

        >>> next(iter(Dataset.from_tensor_slices({"x": np.eye(2), "name": ["a", "b"]})))
        {'x': array([1., 0.]), 'name': 'a'}
        """
        return Dataset(FromTensorSlices(tensors))

    @staticmethod
    def from_sequence(obj: Any, *, identity: Any = None) -> Dataset:
        """The items of anything with `len` and `[i]`, such as a list or a PyTorch dataset.

        A restore compares the length and `identity`: any plain value that names the data, such as its version.

        >>> list(Dataset.from_sequence([[1], None, "three"]))
        [[1], None, 'three']
        """
        return Dataset(FromSequence(obj, identity))

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]], *, args: Sequence[Any] = (), identity: Any = None
    ) -> Dataset:
        """What `generator(*args)` yields. It must yield the same each time: a restore replays it from its start.

        >>> list(Dataset.from_generator(lambda: (word.upper() for word in ["a", "b"])))
        ['A', 'B']
        """
        return Dataset(FromGenerator(generator, args, identity))

    @staticmethod
    def from_stateful(factory: Callable[[], Any], *, identity: Any = None) -> Dataset:
        """What another library's iterator or loader yields, resumed through its own state.

        `factory()` makes a new one, which has `save_state` and `restore_state`, `state_dict` and `load_state_dict`,
        or `get_state` and `set_state`.

        >>> list(Dataset.from_stateful(lambda: iter(Dataset.range(3))))
        [0, 1, 2]
        """
        return Dataset(FromStateful(factory, identity))

    @staticmethod
    def list_files(file_pattern: _Path | Sequence[_Path], shuffle: bool = False, seed: int | None = 0) -> Dataset:
        """The paths that match a glob, or any of a list of them. They are sorted, unless `shuffle` is true.

        >>> for name in "ba":
        ...     open(f"{name}.txt", "w").close()
        >>> [os.path.basename(path) for path in Dataset.list_files("*.txt")]
        ['a.txt', 'b.txt']
        """
        files = Dataset(_files().listing.ListFiles(file_pattern))
        return (
            files.shuffle(seed=seed) if shuffle is not None and checks.flag("list_files: shuffle", shuffle) else files
        )

    @staticmethod
    def load(path: _Path) -> Dataset:
        """The elements that `save` wrote, with random access."""
        return Dataset(_files().saved.Load(path))

    # Elements

    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        *,
        executor: _OwnExecutor | Executor = "thread",
    ) -> Dataset:
        """`map_func` of each element. Workers, which are threads, processes or an executor's, change only the speed.

        >>> list(Dataset.range(3).map(lambda x: x * x, num_parallel_calls=2))
        [0, 1, 4]
        """
        return Dataset(Map(self._stage, map_func, num_parallel_calls, executor))

    def random_map(
        self,
        map_func: Callable[[Any, np.random.Generator], Any],
        num_parallel_calls: int | None = None,
        *,
        seed: int | None,
        executor: _OwnExecutor | Executor = "thread",
    ) -> Dataset:
        """`map_func(element, rng)`, with a generator keyed by the seed, the epoch and the element's place.

        A tuple element is passed whole.

        >>> ds = Dataset.range(3).random_map(lambda x, rng: x + rng.random(), seed=1)
        >>> list(ds) == list(ds) != list(ds.iterator(epoch=1))
        True
        """
        return Dataset(RandomMap(self._stage, map_func, num_parallel_calls, executor, seed))

    def filter(self, predicate: Callable[..., Any]) -> Dataset:
        """The elements for which `predicate` is true.

        >>> list(Dataset.range(5).filter(lambda x: x % 2))
        [1, 3]
        """
        return Dataset(Filter(self._stage, predicate))

    def enumerate(self, start: int = 0) -> Dataset:
        """`(index, element)` pairs.

        >>> list(Dataset.from_sequence("ab").enumerate(1))
        [(1, 'a'), (2, 'b')]
        """
        return Dataset(Enumerate(self._stage, start))

    def scan(self, initial_state: Any, scan_func: Callable[[Any, Any], tuple[Any, Any]]) -> Dataset:
        """A map that carries a state: `scan_func(state, element)` returns `(new_state, output)`. States hold it.

        >>> list(Dataset.range(1, 5).scan(0, lambda total, x: (total + x, total + x)))
        [1, 3, 6, 10]
        """
        return Dataset(Scan(self._stage, initial_state, scan_func))

    def unique(self) -> Dataset:
        """The first of each set of equal elements. States hold a key for every element seen.

        >>> list(Dataset.from_sequence([3, 1, 3, 2, 1]).unique())
        [3, 1, 2]
        """
        return Dataset(Unique(self._stage))

    def ignore_errors(self, log_warning: bool = True, *, max_consecutive: int | None = 100) -> Dataset:
        """Drop, count and log the elements on which the maps, filters or record parsing directly before it fail.

        More than `max_consecutive` failures in a row are an error, as are I/O errors in readers and dead workers.

        >>> list(Dataset.from_sequence(["1", "x", "3"]).map(int).ignore_errors(log_warning=False))
        [1, 3]
        """
        return Dataset(IgnoreErrors(self._stage, log_warning, max_consecutive))

    # Order

    def shuffle(
        self, buffer_size: int | None = None, seed: int | None = 0, reshuffle_each_iteration: bool = True
    ) -> Dataset:
        """The elements in an order that depends on the seed and the epoch alone.

        Without a size it is a full shuffle in constant memory, which needs random access. With one it works on any
        stream, and holds at most that many elements.

        >>> sorted(Dataset.range(5).shuffle(seed=7))
        [0, 1, 2, 3, 4]
        """
        if buffer_size is None:
            return Dataset(FullShuffle(self._stage, seed, reshuffle_each_iteration))
        return Dataset(BufferShuffle(self._stage, seed, reshuffle_each_iteration, buffer_size))

    def repeat(self, count: int | None = None) -> Dataset:
        """`count` passes, each a new epoch; without end if it is None or -1. Repeating an empty dataset ends.

        >>> list(Dataset.range(2).repeat(2))
        [0, 1, 0, 1]
        """
        return Dataset(Repeat(self._stage, count))

    def take(self, count: int) -> Dataset:
        """The first `count` elements, or all if it is -1.

        >>> list(Dataset.counter().take(2))
        [0, 1]
        """
        return Dataset(Take(self._stage, count))

    def skip(self, count: int) -> Dataset:
        """All but the first `count` elements, or none if it is -1.

        >>> list(Dataset.range(4).skip(2))
        [2, 3]
        """
        return Dataset(Skip(self._stage, count))

    def take_while(self, predicate: Callable[..., Any]) -> Dataset:
        """The elements before the first for which `predicate` is false.

        >>> list(Dataset.counter().take_while(lambda x: x < 3))
        [0, 1, 2]
        """
        return Dataset(TakeWhile(self._stage, predicate))

    def shard(self, num_shards: int, index: int) -> Dataset:
        """Every `num_shards`-th element, from `index` on. To resume on another number of ranks, use `distribute`.

        >>> list(Dataset.range(10).shard(4, 1))
        [1, 5, 9]
        """
        return Dataset(Shard(self._stage, num_shards, index))

    # Grouping

    def batch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """Each `batch_size` elements as one, with every leaf stacked into a new array.

        >>> list(Dataset.range(3).batch(2))
        [array([0, 1]), array([2])]
        """
        return Dataset(Batch(self._stage, batch_size, drop_remainder))

    def padded_batch(
        self, batch_size: int, padded_shapes: Any = None, padding_values: Any = None, drop_remainder: bool = False
    ) -> Dataset:
        """Like `batch`, padding each leaf to `padded_shapes`. A size that is None or -1 is the batch's longest.

        >>> next(iter(Dataset.from_sequence([[1], [2, 3]]).padded_batch(2, padding_values=-1)))
        array([[ 1, -1],
               [ 2,  3]])
        """
        return Dataset(PaddedBatch(self._stage, batch_size, drop_remainder, padded_shapes, padding_values))

    def unbatch(self) -> Dataset:
        """The rows of each element.

        >>> [int(x) for x in Dataset.range(3).batch(2).unbatch()]
        [0, 1, 2]
        """
        return Dataset(Unbatch(self._stage))

    def rebatch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """The same rows in batches of another size.

        >>> list(Dataset.range(5).batch(2).rebatch(3))
        [array([0, 1, 2]), array([3, 4])]
        """
        return Dataset(Rebatch(self._stage, batch_size, drop_remainder))

    def window(self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False) -> Dataset:
        """Datasets of `size` elements that lie `stride` apart, one every `shift`. Each leaf gets its own dataset.

        >>> [list(window) for window in Dataset.range(4).window(3, shift=1, drop_remainder=True)]
        [[0, 1, 2], [1, 2, 3]]
        """
        return Dataset(Window(self._stage, size, size if shift is None else shift, stride, drop_remainder))

    def group_by_window(
        self,
        key_func: Callable[..., Any],
        reduce_func: Callable[[Any, Dataset], Dataset],
        window_size: int | None = None,
        window_size_func: Callable[[Any], int] | None = None,
    ) -> Dataset:
        """Collect elements by key, and yield from `reduce_func(key, window)` as each window fills. States hold them.

        >>> list(Dataset.range(6).group_by_window(lambda x: x % 2, lambda key, window: window.batch(3), 3))
        [array([0, 2, 4]), array([1, 3, 5])]
        """
        return Dataset(GroupByWindow(self._stage, key_func, reduce_func, window_size, window_size_func))

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., int],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
    ) -> Dataset:
        """Padded batches of elements of similar length. States hold the elements that wait in the buckets.

        >>> ds = Dataset.from_sequence([[1], [2, 2, 2], [3, 3]]).bucket_by_sequence_length(len, [3], [2, 2])
        >>> [batch.tolist() for batch in ds]
        [[[1, 0], [3, 3]], [[2, 2, 2]]]
        """
        buckets = bucket_boundaries, bucket_batch_sizes
        padding = padded_shapes, padding_values, pad_to_bucket_boundary, no_padding
        return Dataset(BucketBySequenceLength(self._stage, element_length_func, *buckets, *padding, drop_remainder))

    def pack(
        self,
        length: int,
        *,
        mode: Literal["concat", "fit"] = "concat",
        drop_remainder: bool = False,
        pad_value: Any = 0,
        segments: bool = False,
    ) -> Dataset:
        """Rows of `length` tokens from documents, which are 1-D arrays or dicts of them.

        "concat" joins the documents and cuts rows; "fit" keeps whole every document that fits in a row. With
        `segments=True` an element is `(packed, segment_ids, positions)`: in each row, ids count from 1 (0 is padding),
        and positions from 0 in each segment.

        >>> list(Dataset.from_sequence([[1, 2], [3, 4, 5]]).pack(3))
        [array([1, 2, 3]), array([4, 5, 0])]
        """
        return Dataset(Pack(self._stage, length, mode, drop_remainder, pad_value, segments))

    # Combining

    @_combining
    def zip(*args: Any, datasets: Any = None) -> Dataset:
        """One element of each dataset at a time, in the structure of the arguments, until the shortest ends.

        >>> list(Dataset.zip({"a": Dataset.range(2), "b": Dataset.counter(5)}))
        [{'a': 0, 'b': 5}, {'a': 1, 'b': 6}]
        """
        if bool(args) == (datasets is not None):
            raise TypeError("zip takes the datasets either as arguments or as datasets=")
        return Dataset(Zip.of(args[0] if len(args) == 1 else args or datasets))

    def concatenate(self, dataset: Dataset) -> Dataset:
        """This dataset's elements, then the other's.

        >>> list(Dataset.range(2).concatenate(Dataset.range(5, 7)))
        [0, 1, 5, 6]
        """
        return Dataset(Concatenate.of(self._stage, dataset))

    def flat_map(self, map_func: Callable[..., Dataset]) -> Dataset:
        """The elements of the dataset that `map_func` makes of each element, one dataset after another.

        >>> list(Dataset.range(1, 4).flat_map(Dataset.range))
        [0, 0, 1, 0, 1, 2]
        """
        return Dataset(FlatMap(self._stage, map_func))

    def interleave(
        self,
        map_func: Callable[..., Dataset],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        *,
        executor: _OwnExecutor = "thread",
    ) -> Dataset:
        """Like `flat_map`, taking `block_length` elements (1) from each of `cycle_length` open datasets (8) in turn.

        >>> list(Dataset.range(0, 20, 10).interleave(lambda x: Dataset.range(x, x + 2), cycle_length=2))
        [0, 10, 1, 11]
        """
        return Dataset(Interleave(self._stage, map_func, cycle_length, block_length, num_parallel_calls, executor))

    @_combining
    def choose_from_datasets(
        datasets: Sequence[Dataset], choice_dataset: Dataset, stop_on_empty_dataset: bool = True
    ) -> Dataset:
        """For each index in `choice_dataset`, the next element of that dataset.

        >>> choices = Dataset.from_sequence([1, 1, 0])
        >>> list(Dataset.choose_from_datasets([Dataset.counter(), Dataset.counter(10)], choices))
        [10, 11, 0]
        """
        return Dataset(Choose({**keyed("datasets", datasets), CHOICES: choice_dataset}, stop_on_empty_dataset))

    @_combining
    def sample_from_datasets(
        datasets: Sequence[Dataset] | Mapping[str, Dataset],
        weights: Sequence[float] | Mapping[str, float] | None = None,
        seed: int | None = 0,
        stop_on_empty_dataset: bool = False,
    ) -> Dataset:
        """A mixture: each element comes from a dataset drawn by weight. A weight of 0 pauses its source.

        Name the sources, with two dicts, and `adapt=True` can add one later.

        >>> mixed = Dataset.sample_from_datasets({"a": Dataset.range(2), "b": Dataset.range(5, 7)}, {"a": 3, "b": 1})
        >>> sorted(mixed)
        [0, 1, 5, 6]
        """
        sources = keyed("datasets", datasets)
        shares = dict.fromkeys(sources, 1.0) if weights is None else keyed("weights", weights)
        return Dataset(Sample(sources, shares, seed, stop_on_empty_dataset))

    @staticmethod
    def partitioned(
        make_part: Callable[[int], Dataset],
        num_parts: int,
        num_parallel_calls: int | None = None,
        *,
        executor: _OwnExecutor = "thread",
    ) -> Dataset:
        """At each step, one batch of every part joined into one. Under `distribute` a rank reads only its own parts.

        >>> next(iter(Dataset.partitioned(lambda i: Dataset.counter(10 * i).batch(2), num_parts=2)))
        array([ 0,  1, 10, 11])
        """
        return Dataset(Partitioned(make_part, num_parts, num_parallel_calls, executor))

    # Running

    def prefetch(self, buffer_size: int) -> Dataset:
        """The same elements, up to `buffer_size` of them made ahead on a thread. It leaves no trace in a state.

        >>> list(Dataset.range(3).prefetch(ckptds.AUTOTUNE))
        [0, 1, 2]
        """
        return Dataset(Prefetch(self._stage, buffer_size))

    def cache(self, filename: _Path | None = None) -> Dataset:
        """Epoch 0 of this dataset, computed once and kept in memory or in a file. Shuffle after it, not before.

        >>> list(Dataset.range(2).map(print).cache().repeat(2))
        0
        1
        [None, None, None, None]
        """
        return Dataset(
            Cache(self._stage) if filename in (None, "") else _files().cache.FileCache(self._stage, filename)
        )

    def distribute(self, world_size: int, rank: int) -> Dataset:
        """This rank's rows of each batch. The state is the same on every rank, and restores on any world size.

        >>> [next(iter(Dataset.range(8).batch(4).distribute(2, rank))) for rank in range(2)]
        [array([0, 1]), array([2, 3])]
        """
        return Dataset(Distribute(self._stage, world_size, rank))

    # Other

    def apply(self, transformation_func: Callable[[Dataset], Dataset]) -> Dataset:
        """`transformation_func(self)`, for chaining one's own operators.

        >>> len(Dataset.range(6).apply(lambda ds: ds.skip(1).batch(2)))
        3
        """
        result = checks.function("apply: transformation_func", transformation_func)(self)
        return Dataset(stage_of("apply: the result of transformation_func", result))

    def reduce(self, initial_state: T, reduce_func: Callable[[T, Any], T]) -> T:
        """Fold the elements of epoch 0 into one value.

        >>> Dataset.range(5).reduce(0, lambda total, x: total + x)
        10
        """
        checks.function("reduce: reduce_func", reduce_func)
        with self._to_its_end("reduce") as elements:
            return functools.reduce(reduce_func, elements, initial_state)

    def save(self, path: _Path) -> None:
        """Write the elements of epoch 0 to one file, atomically, for `Dataset.load`.

        >>> Dataset.range(3).map(str).save("digits.ckptds")
        >>> Dataset.load("digits.ckptds")[2]
        '2'
        """
        with self._to_its_end("save") as elements:
            _files().saved.save(elements, path)

    def _to_its_end(self, caller: str) -> DatasetIterator:
        if self._stage.endless:
            raise ValueError(f"{caller} would never finish, since the dataset has no end. Call take first.")
        return self.iterator()

    def cardinality(self) -> int:
        """The number of elements, `INFINITE` or `UNKNOWN`. It never runs the pipeline.

        >>> Dataset.range(5).batch(2).cardinality(), Dataset.range(5).repeat().cardinality()
        (3, INFINITE)
        """
        return self._stage.cardinality

    @property
    def element_spec(self) -> Any:
        """The structure of the first element, with each leaf's `shape` and `dtype`. It runs the pipeline that far.

        >>> Dataset.from_tensor_slices({"x": np.zeros((8, 3), np.float32)}).batch(2).element_spec
        {'x': TensorSpec(shape=(2, 3), dtype=float32)}
        """
        with self.iterator() as elements:
            if (element := next(elements, END)) is END:
                raise ValueError("element_spec describes the first element, but the dataset is empty")
        return spec_of(element)

    def iterator(self, *, epoch: int = 0) -> DatasetIterator:
        """An iterator over one epoch: what pass number `epoch` of `repeat()` yields."""
        return DatasetIterator(self._stage, Dataset, checks.natural("iterator: epoch", epoch))

    def __iter__(self) -> DatasetIterator:
        return DatasetIterator(self._stage, Dataset, 0, self._count_end)

    def _count_end(self) -> None:
        self._ends += 1
        if self._ends == 2 and self._stage.reshuffles:
            warnings.warn(
                "this dataset has been read to its end twice in the same order, since iter(ds) is always epoch 0. "
                "For a new order in each epoch use ckptds.Loader(ds), ds.repeat() or ds.iterator(epoch=k).",
                stacklevel=3,
            )

    def __len__(self) -> int:
        length = self.cardinality()
        if length == INFINITE:
            raise TypeError("the dataset has no len(), since it is infinite. Use cardinality(), or take(n).")
        if length < 0:
            cause = next(stage for stage in self._stage.walk() if stage.cardinality == length)
            raise TypeError(f"the dataset has no len(), since after {cause.op} its length is unknown until it is read.")
        return length

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Any:
        """Element `index` of epoch 0, for a dataset with random access."""
        position = checks.whole("a Dataset's index", index)
        if not self._stage.indexable:
            raise TypeError(f"ds[i] needs random access, but {why_not_indexable(self._stage)}. Use skip and take.")
        length = self.cardinality()
        position += length if position < 0 <= length else 0
        if not 0 <= position < (length if 0 <= length <= MAX_INDEX else MAX_INDEX):
            raise IndexError(f"index {index} is out of range for a dataset of length {length}")
        with closing(Resources()) as resources:
            [element] = self._stage.rows(Context(resources, Dataset, Restore()), np.array([position], np.int64))
        return element

    def __deepcopy__(self, memo: object) -> Dataset:
        return self  # It is immutable, and may be an element of another dataset.

    def __repr__(self) -> str:
        text = repr(self._stage)
        return f"{'ckptds' if text.startswith('read_') else 'Dataset'}.{text}"

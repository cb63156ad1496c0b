"""`Dataset`, the fluent facade: signatures and docstrings. The operators themselves are in `ops/` and `files/`."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Generic, Literal, Never, TypeVar, TypeVarTuple, Unpack, cast, overload

import numpy as np

from ckptds import ops, plans
from ckptds.common import checks
from ckptds.common.generics import T
from ckptds.common.progress import Progress
from ckptds.common.spellings import methods_refusing_foreign_names
from ckptds.elements.nest import copied
from ckptds.elements.spec import spec_of
from ckptds.kernel.context import Context, Resources, Restore
from ckptds.kernel.cursor import END
from ckptds.kernel.description import LATE_MODULES
from ckptds.kernel.facts import INFINITE, why_not_indexable
from ckptds.kernel.indexing import MAX_INDEX
from ckptds.kernel.stage import Stage, stage_of

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from numpy.typing import DTypeLike

    from ckptds.common.hints import Indexable, InterleaveOptions, MapOptions, Table
    from ckptds.iterator import DatasetIterator
    from ckptds.storage.access import RequestOptions
    from ckptds.storage.paths import FileOptions

U = TypeVar("U")
V = TypeVar("V")
W = TypeVar("W")
Ts = TypeVarTuple("Ts")
_Path = str | os.PathLike[str]
_OwnExecutor = Literal["thread", "process"]


LATE_MODULES.extend(f"{package.__name__}.{name}" for package in (ops, plans) for name in package.__all__)
LATE_MODULES.append("ckptds.files")


def _files() -> Any:
    """The file operators, which are loaded on first use to keep `import ckptds` quick."""
    return importlib.import_module("ckptds.files")


def _iterator(
    stage: Stage, epoch: int, on_end: Callable[[], None] | None = None, *, profile: bool = False
) -> DatasetIterator[Any]:
    from ckptds.iterator import DatasetIterator  # On first use, as the operators are.

    return DatasetIterator(stage, Dataset, epoch, on_end, profile=profile)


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


@methods_refusing_foreign_names
class Dataset(Generic[T]):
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

    @overload
    @staticmethod
    def range(*args: int, output_type: None = None) -> Dataset[int]: ...
    @overload
    @staticmethod
    def range(*args: int, output_type: DTypeLike) -> Dataset[Any]: ...
    @staticmethod
    def range(*args: int, output_type: DTypeLike | None = None) -> Dataset:
        """The integers of Python's `range`.

        Args:
            *args: `stop`, or `start`, `stop` and an optional `step`.
            output_type: A dtype, for numpy scalars in place of Python ints.

        >>> list(Dataset.range(5, 0, -2))
        [5, 3, 1]
        """
        if not 1 <= len(args) <= 3:
            raise ValueError(f"range takes stop, or start, stop and an optional step, but got {len(args)} arguments")
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        return Dataset(ops.ranges.Range(start, step, output_type, stop))

    @overload
    @staticmethod
    def counter(start: int = 0, step: int = 1, dtype: None = None) -> Dataset[int]: ...
    @overload
    @staticmethod
    def counter(start: int = 0, step: int = 1, dtype: DTypeLike | None = None) -> Dataset[Any]: ...
    @staticmethod
    def counter(start: int = 0, step: int = 1, dtype: DTypeLike | None = None) -> Dataset:
        """Integers without end.

        Args:
            start: The first one.
            step: What is added for each further one.
            dtype: A dtype, for numpy scalars in place of Python ints.

        >>> list(Dataset.counter(10, 5).take(3))
        [10, 15, 20]
        """
        return Dataset(ops.ranges.Counter(start, step, dtype))

    @staticmethod
    def from_tensors(tensors: Any) -> Dataset:
        """A dataset whose only element is `tensors`: an array, or a tuple or dict of arrays. Lists become arrays.

        >>> list(Dataset.from_tensors((1, [2, 3])))
        [(1, array([2, 3]))]
        """
        return Dataset(ops.arrays.FromTensors(copied(tensors)))

    @staticmethod
    def from_tensor_slices(tensors: Any) -> Dataset:
        """The rows of arrays, with random access.

        Args:
            tensors: An array, or a tuple or dict of arrays of one length. They are not copied, and may be memory maps,
                or HDF5 or zarr arrays, which are read by rows.

        >>> next(iter(Dataset.from_tensor_slices({"x": np.eye(2), "name": ["a", "b"]})))
        {'x': array([1., 0.]), 'name': 'a'}
        """
        return Dataset(ops.arrays.FromTensorSlices(tensors))

    @overload
    @staticmethod
    def from_sequence(obj: Table, *, identity: Any = None) -> Dataset[Any]: ...
    @overload
    @staticmethod
    def from_sequence(obj: Indexable[U], *, identity: Any = None) -> Dataset[U]: ...
    @overload
    @staticmethod
    def from_sequence(obj: Any, *, identity: Any = None) -> Dataset[Any]: ...
    @staticmethod
    def from_sequence(obj: Any, *, identity: Any = None) -> Dataset:
        """The items of a sequence, with random access.

        Args:
            obj: Anything with `len` and `[i]`, such as a list or a PyTorch dataset. A pandas frame or a Hugging Face
                dataset gives its rows.
            identity: Any plain value that names the data, such as its version. A restore compares it and the length.
                Without one, it compares the content of a list or a table.

        >>> list(Dataset.from_sequence([[1], None, "three"]))
        [[1], None, 'three']
        """
        return Dataset(ops.sequences.FromSequence(obj, identity))

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[U]], *, args: Sequence[Any] = (), identity: Any = None
    ) -> Dataset[U]:
        """What a generator yields. A restore replays it from its start, so it must yield the same each time.

        Args:
            generator: A function that returns a new iterable at each call.
            args: The arguments to call it with.
            identity: Any plain value that names the data. A restore compares it, or else `args`.

        >>> list(Dataset.from_generator(lambda: (word.upper() for word in ["a", "b"])))
        ['A', 'B']
        """
        return Dataset(ops.generators.FromGenerator(generator, args, identity))

    @staticmethod
    def from_stateful(factory: Callable[[], Any], *, identity: Any = None) -> Dataset:
        """What another library's iterator or loader yields, resumed through its own state.

        Args:
            factory: Returns a new one at each call. It must have `save_state` and `restore_state`, `state_dict` and
                `load_state_dict`, or `get_state` and `set_state`.
            identity: Any plain value that names the data. A restore compares it.

        >>> list(Dataset.from_stateful(lambda: iter(Dataset.range(3))))
        [0, 1, 2]
        """
        return Dataset(ops.stateful.FromStateful(factory, identity))

    @staticmethod
    def list_files(
        file_pattern: _Path | Sequence[_Path],
        shuffle: bool = False,
        seed: int | None = 0,
        **options: Unpack[FileOptions],
    ) -> Dataset[str]:
        """The paths of some files, sorted, with random access.

        Args:
            file_pattern: A path, a glob, a URL, or a list of them.
            shuffle: Yield the paths in a new order in each epoch.
            seed: Decides that order.
            **options: The options below, which every reader takes too.
            exclude: Names or globs of files to leave out.
            storage_options: A dict for fsspec, such as credentials or an endpoint.
            retries: How often a request is repeated after a transient failure. The default is 10.
            cache_dir: A local folder in which readers keep whole remote files.
            cache_size: The most bytes that `cache_dir` may hold.

        >>> for name in "ba":
        ...     open(f"{name}.txt", "w").close()
        >>> [os.path.basename(path) for path in Dataset.list_files("*.txt")]
        ['a.txt', 'b.txt']
        """
        files = Dataset(_files().listing.ListFiles(_files().Wanted(file_pattern, options)))
        return (
            files.shuffle(seed=seed) if shuffle is not None and checks.flag("list_files: shuffle", shuffle) else files
        )

    @staticmethod
    def load(path: _Path | Sequence[_Path], **options: Unpack[FileOptions]) -> Dataset:
        """The elements that `save` wrote, with random access.

        Args:
            path: A path, a glob, a URL, or a list of them.
            **options: `exclude`, `storage_options`, `retries`, `cache_dir` and `cache_size`, as in `list_files`.

        >>> Dataset.range(3).save("numbers.ckptds")
        >>> list(Dataset.load("numbers.ckptds"))
        [0, 1, 2]
        """
        return Dataset(_files().saved.Load(_files().Wanted(path, options)))

    @staticmethod
    def by_epoch(make: Callable[[int], Dataset[U]]) -> Dataset[U]:
        """Another dataset in each epoch: for a curriculum, a sampler or an object with `set_epoch`.

        Args:
            make: Takes the epoch's number k, and returns the dataset whose epoch k is to be read.

        >>> list(Dataset.by_epoch(lambda epoch: Dataset.range(epoch + 1)).repeat(3))
        [0, 0, 1, 0, 1, 2]
        """
        return Dataset(ops.epochs.ByEpoch(make))

    # Elements

    @overload
    def map(
        self: Dataset[Never],
        map_func: Callable[..., U],
        num_parallel_calls: int | None = None,
        *,
        batch_size: None = None,
        **options: Unpack[MapOptions],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self: Dataset[tuple[*Ts]],
        map_func: Callable[[*Ts], U],
        num_parallel_calls: int | None = None,
        *,
        batch_size: None = None,
        **options: Unpack[MapOptions],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self,
        map_func: Callable[[T], U],
        num_parallel_calls: int | None = None,
        *,
        batch_size: None = None,
        **options: Unpack[MapOptions],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self,
        map_func: Callable[[list[T]], Iterable[U]],
        num_parallel_calls: int | None = None,
        *,
        batch_size: int,
        **options: Unpack[MapOptions],
    ) -> Dataset[U]: ...
    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        *,
        executor: _OwnExecutor | Executor = "thread",
        seed: int | None = None,
        batch_size: int | None = None,
        init: Callable[[], Any] | None = None,
    ) -> Dataset:
        """A function's result for each element, in order.

        Args:
            map_func: Takes an element, or the items of a plain tuple. It must give the same result each time.
            num_parallel_calls: The number of workers, or `AUTOTUNE` for one on each CPU. It changes only the speed.
            executor: What the workers are: "thread", "process" or a `concurrent.futures.Executor`.
            seed: Seeds `random`, `np.random` and torch's CPU generator for each element, by the epoch and the element's
                index. Such a map must run inline or in processes.
            batch_size: Call `map_func` with a list of up to this many elements. It returns as many results, each of
                which must depend on its own element alone.
            init: A function without arguments that runs first, once in each process that runs `map_func`.

        >>> list(Dataset.range(3).map(lambda x: x * x, num_parallel_calls=2))
        [0, 1, 4]
        >>> noisy = Dataset.range(3).map(lambda x: x + np.random.rand(), seed=1)
        >>> list(noisy) == list(noisy)
        True
        """
        how = self._stage, map_func, num_parallel_calls, executor
        if seed is None:
            return Dataset(ops.mapping.Map(*how, batch_size=batch_size, init=init))
        return Dataset(ops.mapping.SeededMap(*how, seed=seed, batch_size=batch_size, init=init))

    def random_map(
        self,
        map_func: Callable[[T, np.random.Generator], U],
        num_parallel_calls: int | None = None,
        *,
        seed: int | None,
        executor: _OwnExecutor | Executor = "thread",
        init: Callable[[], Any] | None = None,
    ) -> Dataset[U]:
        """A map whose function draws random numbers: new ones in each epoch, and the same ones after a restore.

        Args:
            map_func: Takes an element, even a tuple, and a `numpy.random.Generator`.
            num_parallel_calls: The number of workers, or `AUTOTUNE` for one on each CPU. It changes only the speed.
            seed: With the epoch and the element's index, it decides what the generator gives.
            executor: What the workers are: "thread", "process" or a `concurrent.futures.Executor`.
            init: A function without arguments that runs first, once in each process that runs `map_func`.

        >>> ds = Dataset.range(3).random_map(lambda x, rng: x + rng.random(), seed=1)
        >>> list(ds) == list(ds) != list(ds.iterator(epoch=1))
        True
        """
        return Dataset(ops.mapping.RandomMap(self._stage, map_func, num_parallel_calls, executor, seed, init=init))

    @overload
    def filter(self: Dataset[Never], predicate: Callable[..., object]) -> Dataset[Any]: ...
    @overload
    def filter(self: Dataset[tuple[*Ts]], predicate: Callable[[*Ts], object]) -> Dataset[T]: ...
    @overload
    def filter(self, predicate: Callable[[T], object]) -> Dataset[T]: ...
    def filter(self, predicate: Callable[..., Any]) -> Dataset:
        """The elements for which `predicate(element)` is true.

        >>> list(Dataset.range(5).filter(lambda x: x % 2))
        [1, 3]
        """
        return Dataset(ops.filtering.Filter(self._stage, predicate))

    def enumerate(self, start: int = 0) -> Dataset[tuple[int, T]]:
        """`(index, element)` pairs, with indices that count from `start`.

        >>> list(Dataset.from_sequence("ab").enumerate(1))
        [(1, 'a'), (2, 'b')]
        """
        return Dataset(ops.counting.Enumerate(self._stage, start))

    def scan(self, initial_state: Any, scan_func: Callable[[Any, T], tuple[Any, U]]) -> Dataset[U]:
        """A map that carries a value from each element to the next. A saved state holds that value, so keep it small.

        Args:
            initial_state: The value for the first element.
            scan_func: Takes the value and an element, and returns `(new_value, output)`.

        >>> list(Dataset.range(1, 5).scan(0, lambda total, x: (total + x, total + x)))
        [1, 3, 6, 10]
        """
        return Dataset(ops.accumulating.Scan(self._stage, initial_state, scan_func))

    def unique(self) -> Dataset[T]:
        """The first of each set of equal elements. States hold a key for every element seen.

        >>> list(Dataset.from_sequence([3, 1, 3, 2, 1]).unique())
        [3, 1, 2]
        """
        return Dataset(ops.accumulating.Unique(self._stage))

    def ignore_errors(self, log_warning: bool = True, *, max_consecutive: int | None = 100) -> Dataset[T]:
        """Drop the elements on which the maps, filters or record parsing directly before this stage fail.

        An I/O error in a reader and a dead worker still raise.

        Args:
            log_warning: Log each drop, with the count so far.
            max_consecutive: Raise after more than this many failures in a row. `None` sets no limit.

        >>> list(Dataset.from_sequence(["1", "x", "3"]).map(int).ignore_errors(log_warning=False))
        [1, 3]
        """
        return Dataset(plans.errors.IgnoreErrors(self._stage, log_warning, max_consecutive))

    # Order

    def shuffle(
        self, buffer_size: int | None = None, seed: int | None = 0, reshuffle_each_iteration: bool = True
    ) -> Dataset[T]:
        """The elements in an order that depends on the seed and the epoch alone.

        Args:
            buffer_size: The most elements to hold, which works on any stream. Without it, the shuffle is a full one in
                constant memory, which needs random access.
            seed: Decides the order. `None` means 0.
            reshuffle_each_iteration: With `False`, every epoch has the same order.

        >>> sorted(Dataset.range(5).shuffle(seed=7))
        [0, 1, 2, 3, 4]
        """
        if buffer_size is None:
            return Dataset(ops.shuffling.FullShuffle(self._stage, seed, reshuffle_each_iteration))
        return Dataset(ops.shuffling.BufferShuffle(self._stage, seed, reshuffle_each_iteration, buffer_size))

    def repeat(self, count: int | None = None) -> Dataset[T]:
        """`count` passes, each a new epoch; without end if it is None or -1. Repeating an empty dataset ends.

        >>> list(Dataset.range(2).repeat(2))
        [0, 1, 0, 1]
        """
        return Dataset(ops.repeating.Repeat(self._stage, count))

    def take(self, count: int) -> Dataset[T]:
        """The first `count` elements, or all if it is -1.

        >>> list(Dataset.counter().take(2))
        [0, 1]
        """
        return Dataset(ops.counting.Take(self._stage, count))

    def skip(self, count: int) -> Dataset[T]:
        """All but the first `count` elements, or none if it is -1.

        >>> list(Dataset.range(4).skip(2))
        [2, 3]
        """
        return Dataset(ops.counting.Skip(self._stage, count))

    @overload
    def take_while(self: Dataset[Never], predicate: Callable[..., object]) -> Dataset[Any]: ...
    @overload
    def take_while(self: Dataset[tuple[*Ts]], predicate: Callable[[*Ts], object]) -> Dataset[T]: ...
    @overload
    def take_while(self, predicate: Callable[[T], object]) -> Dataset[T]: ...
    def take_while(self, predicate: Callable[..., Any]) -> Dataset:
        """The elements before the first for which `predicate(element)` is false.

        >>> list(Dataset.counter().take_while(lambda x: x < 3))
        [0, 1, 2]
        """
        return Dataset(ops.filtering.TakeWhile(self._stage, predicate))

    def shard(self, num_shards: int, index: int) -> Dataset[T]:
        """One of several disjoint shares of the elements. To resume on another number of ranks, use `distribute`.

        Args:
            num_shards: The number of shares, to which the elements are dealt in turn.
            index: Which share to yield, from 0.

        >>> list(Dataset.range(10).shard(4, 1))
        [1, 5, 9]
        """
        return Dataset(ops.counting.Shard(self._stage, num_shards, index))

    @overload
    def split(self, fractions: Mapping[str, float], seed: int | None = 0) -> dict[str, Dataset[T]]: ...
    @overload
    def split(self, fractions: Sequence[float], seed: int | None = 0) -> list[Dataset[T]]: ...
    def split(self, fractions: Any, seed: int | None = 0) -> Any:
        """Disjoint datasets that together hold every element, the same in every epoch.

        The stages before a split always run as in epoch 0, so shuffle and augment after it.

        Args:
            fractions: A list or a dict of numbers that add up to 1. The result has the same form. With random access
                the sizes are exact; in a stream, each element's part is drawn.
            seed: Decides which element goes where.

        >>> train, test = Dataset.range(10).split([0.8, 0.2])
        >>> len(train), sorted([*train, *test]) == list(range(10))
        (8, True)
        """
        named = isinstance(fractions, Mapping)
        shares = (
            list(fractions.values()) if named else fractions.tolist() if hasattr(fractions, "tolist") else fractions
        )
        part = functools.partial(ops.splitting.split, self._stage, shares)
        first = part(0, seed)
        parts = [Dataset(first), *(Dataset(part(n, seed)) for n in range(1, len(shares)))]
        ops.pitfalls.warn_of_splitting_late(self._stage)
        return dict(zip(fractions, parts, strict=True)) if named else parts

    # Grouping

    @overload
    def batch(
        self, batch_size: int, drop_remainder: bool = False, *, collate: Callable[[list[T]], U]
    ) -> Dataset[U]: ...
    @overload
    def batch(self, batch_size: int, drop_remainder: bool = False, *, collate: None = None) -> Dataset[Any]: ...
    def batch(
        self, batch_size: int, drop_remainder: bool = False, *, collate: Callable[[list[Any]], Any] | None = None
    ) -> Dataset:
        """Consecutive elements as one, with every leaf stacked into a new array.

        Args:
            batch_size: The number of elements in a batch. Under `distribute`, it is the number for all ranks together.
            drop_remainder: Leave out a short last batch.
            collate: Makes the batch, in place of stacking. It gets the plain list of elements, or this rank's.

        >>> list(Dataset.range(3).batch(2))
        [array([0, 1]), array([2])]
        """
        return Dataset(ops.batching.Batch(self._stage, batch_size, drop_remainder, collate=collate))

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        *,
        side: Literal["right", "left"] = "right",
        multiple_of: int = 1,
    ) -> Dataset:
        """Like `batch`, for leaves of different sizes, which are padded and never cut.

        Args:
            batch_size: The number of elements in a batch.
            padded_shapes: The shape to pad to, or a tuple or dict of shapes. By default, and where a size is None or
                -1, it is the largest in the batch.
            padding_values: A scalar to pad with, or a tuple or dict of them. The default is 0.
            drop_remainder: Leave out a short last batch.
            side: Where the padding goes along each leaf's first axis: "right" or "left".
            multiple_of: Round the first axis up to a multiple of this, unless `padded_shapes` fixes its size.

        >>> next(iter(Dataset.from_sequence([[1], [2, 3]]).padded_batch(2, padding_values=-1)))
        array([[ 1, -1],
               [ 2,  3]])
        """
        return Dataset(
            ops.batching.PaddedBatch(
                self._stage,
                batch_size,
                drop_remainder,
                padded_shapes,
                padding_values,
                side=side,
                multiple_of=multiple_of,
            )
        )

    @overload
    def batch_by_size(
        self,
        size_func: Callable[..., float],
        max_size: float,
        *,
        buffer_size: int = 1000,
        padded: bool = True,
        collate: Callable[[list[T]], U],
        seed: int | None = 0,
    ) -> Dataset[U]: ...
    @overload
    def batch_by_size(
        self,
        size_func: Callable[..., float],
        max_size: float,
        *,
        buffer_size: int = 1000,
        padded: bool = True,
        collate: None = None,
        seed: int | None = 0,
    ) -> Dataset[Any]: ...
    def batch_by_size(
        self,
        size_func: Callable[..., float],
        max_size: float,
        *,
        buffer_size: int = 1000,
        padded: bool = True,
        collate: Callable[[list[Any]], Any] | None = None,
        seed: int | None = 0,
    ) -> Dataset:
        """Batches under a budget of tokens or seconds, of elements of similar size.

        Args:
            size_func: Gives an element's size, such as `len`.
            max_size: The most that a batch may cost. An element that is larger goes alone.
            buffer_size: How many elements are sorted by size and cut into batches at a time.
            padded: A batch costs its count times its largest size. With `False`, it costs the sum of its sizes.
            collate: Makes a batch from a list of elements. By default they are padded as by `padded_batch`.
            seed: With the epoch, it decides the order of each buffer's batches.

        >>> ds = Dataset.from_sequence([[1], [2, 2, 2], [3, 3]]).batch_by_size(len, 4)
        >>> sorted(batch.tolist() for batch in ds)
        [[[1, 0], [3, 3]], [[2, 2, 2]]]
        """
        return Dataset(
            ops.budgets.BatchBySize(self._stage, size_func, max_size, buffer_size, padded, seed, collate=collate)
        )

    def unbatch(self) -> Dataset:
        """The rows of each element.

        >>> [int(x) for x in Dataset.range(3).batch(2).unbatch()]
        [0, 1, 2]
        """
        return Dataset(ops.unbatching.Unbatch(self._stage))

    def rebatch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """The same rows in batches of another size.

        Args:
            batch_size: The number of rows in a new batch.
            drop_remainder: Leave out a short last batch.

        >>> list(Dataset.range(5).batch(2).rebatch(3))
        [array([0, 1, 2]), array([3, 4])]
        """
        return Dataset(ops.unbatching.Rebatch(self._stage, batch_size, drop_remainder))

    def window(self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False) -> Dataset:
        """Windows over the elements, each a `Dataset`. In a tuple or a dict, each leaf gets a dataset of its own.

        Args:
            size: The number of elements in a window.
            shift: How far each window starts after the one before. The default is `size`.
            stride: How far apart the elements of a window lie.
            drop_remainder: Leave out the short windows at the end.

        >>> [list(window) for window in Dataset.range(4).window(3, shift=1, drop_remainder=True)]
        [[0, 1, 2], [1, 2, 3]]
        """
        return Dataset(ops.windows.Window(self._stage, size, size if shift is None else shift, stride, drop_remainder))

    def group_by_window(
        self,
        key_func: Callable[..., Any],
        reduce_func: Callable[[Any, Dataset[T]], Dataset[U]],
        window_size: int | None = None,
        window_size_func: Callable[[Any], int] | None = None,
    ) -> Dataset[U]:
        """Collect elements by key, and yield what a function makes of each full window. States hold those that wait.

        Args:
            key_func: Gives an element's key.
            reduce_func: Takes a key and its window, which is a `Dataset`, and returns the dataset to yield from.
            window_size: The number of elements that fill a window.
            window_size_func: Gives that number for a key. Pass either this or `window_size`.

        >>> list(Dataset.range(6).group_by_window(lambda x: x % 2, lambda key, window: window.batch(3), 3))
        [array([0, 2, 4]), array([1, 3, 5])]
        """
        return Dataset(ops.grouping.GroupByWindow(self._stage, key_func, reduce_func, window_size, window_size_func))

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

        Args:
            element_length_func: Gives an element's length, such as `len`.
            bucket_boundaries: Increasing lengths, at each of which a new bucket begins.
            bucket_batch_sizes: The batch size for each bucket: one more than there are boundaries.
            padded_shapes: The shape to pad to, as in `padded_batch`.
            padding_values: What to pad with, as in `padded_batch`.
            pad_to_bucket_boundary: Pad to the longest length that the bucket allows, not the longest in the batch.
                Every length must then be below the last boundary.
            no_padding: Stack the elements as they are.
            drop_remainder: Leave out each bucket's short last batch.

        >>> ds = Dataset.from_sequence([[1], [2, 2, 2], [3, 3]]).bucket_by_sequence_length(len, [3], [2, 2])
        >>> [batch.tolist() for batch in ds]
        [[[1, 0], [3, 3]], [[2, 2, 2]]]
        """
        buckets = bucket_boundaries, bucket_batch_sizes
        padding = padded_shapes, padding_values, pad_to_bucket_boundary, no_padding
        return Dataset(
            ops.grouping.BucketBySequenceLength(self._stage, element_length_func, *buckets, *padding, drop_remainder)
        )

    def pack(
        self,
        length: int,
        *,
        mode: Literal["concat", "fit"] = "concat",
        drop_remainder: bool = False,
        pad_value: Any = 0,
        segments: bool = False,
        overflow: Literal["split", "truncate", "drop"] = "split",
    ) -> Dataset:
        """Rows of tokens from documents, which are 1-D arrays or dicts of them.

        Args:
            length: The number of tokens in a row.
            mode: "concat" joins the documents and cuts rows. "fit" keeps whole every document that fits in a row.
            drop_remainder: Leave out the last row, if it would need padding.
            pad_value: What fills a row up. For dicts, it may be a dict too.
            segments: Yield `(packed, segment_ids, positions)`. In each row, ids count from 1 and 0 marks padding.
                Positions count from 0 in each segment.
            overflow: In "fit" mode, what becomes of a document longer than a row: "split", "truncate" or "drop".

        >>> list(Dataset.from_sequence([[1, 2], [3, 4, 5]]).pack(3))
        [array([1, 2, 3]), array([4, 5, 0])]
        """
        return Dataset(
            ops.packing.Pack(self._stage, length, mode, drop_remainder, pad_value, segments, overflow=overflow)
        )

    # Combining

    @overload
    @staticmethod
    def zip(a: Dataset[U], b: Dataset[V], /) -> Dataset[tuple[U, V]]: ...
    @overload
    @staticmethod
    def zip(a: Dataset[U], b: Dataset[V], c: Dataset[W], /) -> Dataset[tuple[U, V, W]]: ...
    @overload
    @staticmethod
    def zip(datasets: dict[str, Dataset[U]]) -> Dataset[dict[str, U]]: ...
    @overload
    @staticmethod
    def zip(*args: Any, datasets: Any = None) -> Dataset[Any]: ...
    @_combining
    def zip(*args: Any, datasets: Any = None) -> Dataset:
        """One element of each dataset at a time, in the structure of the arguments, until the shortest ends.

        Args:
            *args: The datasets, or one tuple or dict of them.
            datasets: That tuple or dict, given by name.

        >>> list(Dataset.zip({"a": Dataset.range(2), "b": Dataset.counter(5)}))
        [{'a': 0, 'b': 5}, {'a': 1, 'b': 6}]
        """
        if bool(args) == (datasets is not None):
            raise TypeError("zip takes the datasets either as arguments or as datasets=")
        return Dataset(ops.combining.Zip.of(args[0] if len(args) == 1 else args or datasets))

    def concatenate(self, dataset: Dataset[U]) -> Dataset[T | U]:
        """This dataset's elements, then those of `dataset`.

        >>> list(Dataset.range(2).concatenate(Dataset.range(5, 7)))
        [0, 1, 5, 6]
        """
        return Dataset(ops.combining.Concatenate.of(self._stage, dataset))

    @overload
    def flat_map(self: Dataset[Never], map_func: Callable[..., Dataset[U]]) -> Dataset[U]: ...
    @overload
    def flat_map(self: Dataset[tuple[*Ts]], map_func: Callable[[*Ts], Dataset[U]]) -> Dataset[U]: ...
    @overload
    def flat_map(self, map_func: Callable[[T], Dataset[U]]) -> Dataset[U]: ...
    def flat_map(self, map_func: Callable[..., Dataset]) -> Dataset:
        """The elements of the dataset that `map_func` makes of each element, one dataset after another.

        >>> list(Dataset.range(1, 4).flat_map(Dataset.range))
        [0, 0, 1, 0, 1, 2]
        """
        return Dataset(ops.interleave.FlatMap(self._stage, map_func))

    @overload
    def interleave(
        self: Dataset[Never],
        map_func: Callable[..., Dataset[U]],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        **options: Unpack[InterleaveOptions],
    ) -> Dataset[U]: ...
    @overload
    def interleave(
        self: Dataset[tuple[*Ts]],
        map_func: Callable[[*Ts], Dataset[U]],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        **options: Unpack[InterleaveOptions],
    ) -> Dataset[U]: ...
    @overload
    def interleave(
        self,
        map_func: Callable[[T], Dataset[U]],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        **options: Unpack[InterleaveOptions],
    ) -> Dataset[U]: ...
    def interleave(
        self,
        map_func: Callable[..., Dataset],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        *,
        executor: _OwnExecutor = "thread",
        init: Callable[[], Any] | None = None,
    ) -> Dataset:
        """Like `flat_map`, but with several datasets open, which take turns.

        Args:
            map_func: Makes a dataset of an element, as a reader does of a path.
            cycle_length: How many datasets are open at a time. The default is 8.
            block_length: How many elements each gives in its turn. The default is 1.
            num_parallel_calls: The number of workers that run whole datasets, or `AUTOTUNE`. It changes only the speed.
            executor: What the workers are: "thread" or "process".
            init: A function without arguments that runs first, once in each process that runs the datasets.

        >>> list(Dataset.range(0, 20, 10).interleave(lambda x: Dataset.range(x, x + 2), cycle_length=2))
        [0, 10, 1, 11]
        """
        return Dataset(
            ops.interleave.Interleave(
                self._stage, map_func, cycle_length, block_length, num_parallel_calls, executor, init=init
            )
        )

    @_combining
    def choose_from_datasets(
        datasets: Sequence[Dataset[U]], choice_dataset: Dataset, stop_on_empty_dataset: bool = True
    ) -> Dataset[U]:
        """Elements of several datasets, in an order that another dataset gives.

        Args:
            datasets: A list of datasets.
            choice_dataset: Indices into that list. Each yields the next element of its dataset.
            stop_on_empty_dataset: End when a chosen dataset has ended. With `False`, such a choice is passed over.

        >>> choices = Dataset.from_sequence([1, 1, 0])
        >>> list(Dataset.choose_from_datasets([Dataset.counter(), Dataset.counter(10)], choices))
        [10, 11, 0]
        """
        inputs = {**ops.mixing.keyed("datasets", datasets), ops.choosing.CHOICES: choice_dataset}
        return Dataset(ops.choosing.Choose(inputs, stop_on_empty_dataset))

    @_combining
    def sample_from_datasets(
        datasets: Sequence[Dataset[U]] | Mapping[str, Dataset[U]],
        weights: Sequence[float] | Mapping[str, float] | None = None,
        seed: int | None = 0,
        stop_on_empty_dataset: bool = False,
        *,
        measure: Callable[..., float] | None = None,
        schedule: Mapping[int, Sequence[float] | Mapping[str, float]] | None = None,
    ) -> Dataset[U]:
        """A mixture: each element comes from a dataset that is drawn by weight.

        Args:
            datasets: A list of sources, or a dict by name. With names, `adapt=True` can add a source later.
            weights: A number for each source, in the same form. They need not sum to 1, and 0 pauses a source. By
                default they are equal.
            seed: With the epoch, it decides the draws.
            stop_on_empty_dataset: End when a source ends. By default its share goes to the others.
            measure: Gives an element's size, such as `len`. The weights are then shares of that, not of elements.
            schedule: `{n: weights}` changes the weights once n elements, or n of the measure, have been drawn.

        >>> mixed = Dataset.sample_from_datasets({"a": Dataset.range(2), "b": Dataset.range(5, 7)}, {"a": 3, "b": 1})
        >>> sorted(mixed)
        [0, 1, 5, 6]
        """
        sources = ops.mixing.keyed("datasets", datasets)
        shares = dict.fromkeys(sources, 1.0) if weights is None else ops.mixing.keyed("weights", weights)
        if isinstance(schedule, Mapping):
            schedule = {start: ops.mixing.keyed("the weights in schedule", step) for start, step in schedule.items()}  # type: ignore[misc]
        return Dataset(
            ops.mixing.Sample(sources, shares, seed, stop_on_empty_dataset, measure=measure, schedule=schedule)
        )

    @staticmethod
    def partitioned(
        make_part: Callable[[int], Dataset],
        num_parts: int,
        num_parallel_calls: int | None = None,
        *,
        executor: _OwnExecutor = "thread",
        init: Callable[[], Any] | None = None,
    ) -> Dataset:
        """At each step, one batch of every part joined into one. Under `distribute` a rank reads only its own parts.

        Args:
            make_part: Takes a part's number, from 0, and returns its dataset of batches.
            num_parts: The number of parts. It cannot change in a run, and every world size must divide it.
            num_parallel_calls: The number of workers that run whole parts, or `AUTOTUNE`. It changes only the speed.
            executor: What the workers are: "thread" or "process".
            init: A function without arguments that runs first, once in each process that runs the parts.

        >>> next(iter(Dataset.partitioned(lambda i: Dataset.counter(10 * i).batch(2), num_parts=2)))
        array([ 0,  1, 10, 11])
        """
        return Dataset(ops.parts.Partitioned(make_part, num_parts, num_parallel_calls, executor, init=init))

    # Running

    def prefetch(self, buffer_size: int) -> Dataset[T]:
        """The same elements, up to `buffer_size` of them made ahead on a thread. It leaves no trace in a state.

        >>> list(Dataset.range(3).prefetch(ckptds.AUTOTUNE))
        [0, 1, 2]
        """
        return Dataset(ops.prefetch.Prefetch(self._stage, buffer_size))

    def cache(self, filename: _Path | None = None, *, verify: bool = True) -> Dataset[T]:
        """Epoch 0 of this dataset, computed once and kept. Shuffle and augment after it, not before.

        Args:
            filename: A local file to keep the elements in. Without one, they stay in memory.
            verify: If the file exists, make its first few elements again, and warn if they differ.

        >>> list(Dataset.range(2).map(print).cache().repeat(2))
        0
        1
        [None, None, None, None]
        """
        if filename in (None, ""):
            checks.flag("cache: verify", verify)
            return Dataset(ops.cache.Cache(self._stage))
        return Dataset(_files().cache.FileCache(self._stage, filename, verify=verify))

    def distribute(self, world_size: int, rank: int) -> Dataset[T]:
        """This rank's rows of each batch. The state is the same on every rank, and restores on any world size.

        Args:
            world_size: The number of ranks.
            rank: This process's number among them, from 0.

        >>> [next(iter(Dataset.range(8).batch(4).distribute(2, rank))) for rank in range(2)]
        [array([0, 1]), array([2, 3])]
        """
        return Dataset(plans.ranks.Distribute(self._stage, world_size, rank))

    # Other

    def apply(self, transformation_func: Callable[[Dataset[T]], Dataset[U]]) -> Dataset[U]:
        """`transformation_func(self)`, for chaining one's own operators.

        >>> len(Dataset.range(6).apply(lambda ds: ds.skip(1).batch(2)))
        3
        """
        result = checks.function("apply: transformation_func", transformation_func)(self)
        return Dataset(stage_of("apply: the result of transformation_func", result))

    def reduce(self, initial_state: U, reduce_func: Callable[[U, T], U]) -> U:
        """Fold the elements of epoch 0 into one value.

        Args:
            initial_state: The value to start from.
            reduce_func: Takes the value so far and an element, and returns the new value.

        >>> Dataset.range(5).reduce(0, lambda total, x: total + x)
        10
        """
        checks.function("reduce: reduce_func", reduce_func)
        with self._to_its_end("reduce") as elements:
            return functools.reduce(reduce_func, elements, initial_state)

    def save(self, path: _Path, **options: Unpack[RequestOptions]) -> None:
        """Write the elements of epoch 0 to one file, atomically, for `Dataset.load`.

        Args:
            path: A local path or a URL.
            **options: For a URL, `storage_options` and `retries`, as in `list_files`.

        >>> Dataset.range(3).map(str).save("digits.ckptds")
        >>> Dataset.load("digits.ckptds")[2]
        '2'
        """
        with self._to_its_end("save") as elements, Progress("saving", self.cardinality, "elements") as progress:
            _files().saved.save(progress.over(elements), path, options)

    def _to_its_end(self, caller: str) -> DatasetIterator[T]:
        if self._stage.facts.endless:
            raise ValueError(f"{caller} would never finish, since the dataset has no end. Call take first.")
        return self.iterator()

    def assert_cardinality(self, expected_cardinality: int) -> Dataset[T]:
        """The same elements, with `expected_cardinality` as their `len`. Reading raises `DataError` if it is wrong.

        >>> len(Dataset.range(10).filter(lambda x: x % 2).assert_cardinality(5).batch(2))
        3
        """
        return Dataset(ops.counting.AssertCardinality(self._stage, expected_cardinality))

    def cardinality(self) -> int:
        """The number of elements, `INFINITE` or `UNKNOWN`. It never runs the pipeline.

        >>> Dataset.range(5).batch(2).cardinality(), Dataset.range(5).repeat().cardinality()
        (3, INFINITE)
        """
        return self._stage.facts.cardinality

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

    def iterator(self, *, epoch: int = 0, profile: bool = False) -> DatasetIterator[T]:
        """An iterator over one epoch: what pass number `epoch` of `repeat()` yields.

        With `profile`, it times each stage for its `stats()`.

        >>> ds = Dataset.range(5).shuffle()
        >>> list(ds.iterator(epoch=1)) == list(ds.repeat(2))[5:]
        True
        """
        epoch, profile = checks.natural("iterator: epoch", epoch), checks.flag("iterator: profile", profile)
        return _iterator(self._stage, epoch, profile=profile)

    def __iter__(self) -> DatasetIterator[T]:
        return _iterator(self._stage, 0, self._count_end)

    def _count_end(self) -> None:
        self._ends += 1
        if self._ends == 2 and self._stage.facts.reshuffles:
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
            cause = next(stage for stage in self._stage.walk() if stage.facts.cardinality == length)
            raise TypeError(
                f"the dataset has no len(), since after {cause.op} its length is unknown until it is read. "
                "If you know it, state it with assert_cardinality."
            )
        return length

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> T:
        """Element `index` of epoch 0, for a dataset with random access."""
        position = checks.whole("a Dataset's index", index)
        if not self._stage.facts.indexable:
            raise TypeError(f"ds[i] needs random access, but {why_not_indexable(self._stage)}. Use skip and take.")
        length = self.cardinality()
        position += length if position < 0 <= length else 0
        if not 0 <= position < (length if 0 <= length <= MAX_INDEX else MAX_INDEX):
            raise IndexError(f"index {index} is out of range for a dataset of length {length}")
        with closing(Resources()) as resources:
            [element] = self._stage.fetch(Context(resources, Dataset, Restore()), np.array([position], np.int64))
        return cast("T", element)

    def __deepcopy__(self, memo: object) -> Dataset[T]:
        return self  # It is immutable, and may be an element of another dataset.

    def __repr__(self) -> str:
        text = repr(self._stage)
        return f"{'ckptds' if text.startswith('read_') else 'Dataset'}.{text}"

"""Other libraries' names for arguments, and the error that says what to write here instead."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)

_IN_PROCESSES = 'Run the slow step in workers with ds.map(f, num_parallel_calls=n, executor="process").'
_WHOLE_BATCHES = "Leave out a short last batch with ds.batch(n, drop_remainder=True)."
_PINNED = "Read the dataset through ckptds.integrations.torch.TorchLoader(ds, pin_memory=True)."
_ORDERED = "Leave it out: results always come in order."

SPELLINGS: dict[str, tuple[str | None, str]] = {
    # PyTorch
    "batch_size": (None, "Make batches with ds.batch(batch_size)."),
    "batch_sampler": (None, "Make batches with ds.batch(n) or ds.batch_by_size(size_func, max_size)."),
    "collate_fn": ("collate", "Make batches your own way with ds.batch(n, collate=f)."),
    "drop_last": ("drop_remainder", _WHOLE_BATCHES),
    "generator": ("seed", "Give a seed to each operator that draws, as in ds.shuffle(seed=0)."),
    "in_order": (None, _ORDERED),
    "multiprocessing_context": (None, _IN_PROCESSES),
    "num_replicas": ("world_size", "Share the batches among ranks with ds.batch(n).distribute(world_size, rank)."),
    "num_workers": (None, _IN_PROCESSES),
    "padding_side": ("side", 'Pad on the left with ds.padded_batch(n, side="left").'),
    "padding_value": ("padding_values", "Pad with ds.padded_batch(n, padding_values=value), or pack's pad_value."),
    "persistent_workers": (None, "Leave it out: workers live until the iterator or loader is closed."),
    "pin_memory": (None, _PINNED),
    "pin_memory_device": (None, _PINNED),
    "prefetch_factor": (None, "Read ahead with ds.prefetch(buffer_size)."),
    "sampler": (None, "Choose the order with ds.shuffle(), Dataset.sample_from_datasets or Dataset.by_epoch."),
    "shuffle": (None, "Shuffle with ds.shuffle(), or a stream with ds.shuffle(buffer_size)."),
    "timeout": (None, "Leave it out: a worker that dies is replaced, and one that is slow is waited for."),
    "worker_init_fn": ("init", "Set workers up with ds.map(f, init=g), and seed their draws with ds.map(f, seed=0)."),
    # Hugging Face datasets
    "batched": (None, "Call a function on lists of elements with ds.map(f, batch_size=n)."),
    "drop_last_batch": ("drop_remainder", _WHOLE_BATCHES),
    "fn_kwargs": (None, "Bind a function's arguments with functools.partial."),
    "num_proc": (None, _IN_PROCESSES),
    "probabilities": ("weights", "Mix datasets with Dataset.sample_from_datasets(datasets, weights)."),
    "remove_columns": (None, "Leave it out: the result of a map's function is the whole new element."),
    # tf.data
    "deterministic": (None, _ORDERED),
    "output_signature": (None, "Leave it out: elements need no declared structure."),
}
"""For each name: ours, if some of our functions have an argument of the same meaning, and the advice for the others."""


def refusing_foreign_names(function: _Function) -> _Function:
    """The function, with advice in the `TypeError` for an argument that another library would have taken."""

    # A default holds the function, since a closure would make the fingerprints of its callers count as partial.
    @functools.wraps(function)
    def checked(*arguments: Any, _function: Any = function, **named: Any) -> Any:
        for name in named:
            if name in SPELLINGS:
                _check(_function, name)
        return _function(*arguments, **named)

    return checked  # type: ignore[return-value]


def methods_refusing_foreign_names(cls: _Class) -> _Class:
    """The class, with `refusing_foreign_names` on each public method."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_"):
            continue
        if isinstance(member, staticmethod):
            setattr(cls, name, type(member)(refusing_foreign_names(member.__func__)))
        elif isinstance(member, FunctionType):
            setattr(cls, name, refusing_foreign_names(member))
    return cls


def _check(function: FunctionType, name: str) -> None:
    code = function.__code__
    taken = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if name not in taken:
        ours, advice = SPELLINGS[name]
        advice = f"Use {ours}= instead." if ours in taken else advice
        raise TypeError(f"{function.__qualname__.removesuffix('.__init__')} has no argument named {name!r}. {advice}")

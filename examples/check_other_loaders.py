"""Run the core checks on loaders from torchdata, Grain and Hugging Face datasets, and print what they find.

    pip install torchdata grain datasets
    python examples/check_other_loaders.py [torchdata] [grain] [datasets]

A library that is not installed is passed over. Nothing is downloaded.
"""

import importlib.metadata
import importlib.util
import sys
import textwrap
import warnings

import numpy as np

from ckptds.testing import run_core_tests


def torchdata_loaders():
    import torch
    from torchdata import nodes
    from torchdata.stateful_dataloader import StatefulDataLoader

    warnings.filterwarnings("ignore", ".*set_vital")  # torchdata calls something that torch has deprecated.
    yield "StatefulDataLoader", lambda: StatefulDataLoader(range(10), batch_size=3)
    yield (
        "StatefulDataLoader, shuffled",
        lambda: StatefulDataLoader(range(10), batch_size=3, shuffle=True, generator=torch.Generator().manual_seed(0)),
    )
    yield "nodes.Loader", lambda: nodes.Loader(nodes.Batcher(nodes.IterableWrapper(range(10)), 3))


def grain_loaders():
    import grain

    def packed():
        documents = [{"tokens": 10 * number + np.arange(length)} for number, length in enumerate([3, 2, 4, 1, 5, 3])]
        source = grain.MapDataset.source(documents).to_iter_dataset()
        return grain.experimental.ConcatThenSplitIterDataset(source, length_struct={"tokens": 4})

    yield "shuffle, repeat and batch", lambda: grain.MapDataset.range(10).shuffle(seed=0).repeat(2).batch(3)
    yield "concat-then-split packing", packed  # The checks write Grain's states as JSON, as its checkpoints do.


def datasets_loaders():
    import datasets

    datasets.logging.set_verbosity_error()  # It logs at each restore that the shuffle buffer is not in the state.
    table = datasets.Dataset.from_dict({"x": range(12)})
    yield "streaming", lambda: table.to_iterable_dataset(num_shards=3)
    yield "streaming shuffle", lambda: table.to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=4)


LIBRARIES = {"torchdata": torchdata_loaders, "grain": grain_loaders, "datasets": datasets_loaders}


def main(libraries):
    if unknown := set(libraries) - set(LIBRARIES):
        sys.exit(f"unknown library {min(unknown)}: choose among {', '.join(LIBRARIES)}")
    for library in libraries or LIBRARIES:
        if not importlib.util.find_spec(library):
            print(f"{library} is not installed")
            continue
        for name, ds_fn in LIBRARIES[library]():
            title = f"{library} {importlib.metadata.version(library)}, {name}"
            try:
                run_core_tests(ds_fn)
            except AssertionError as failure:
                print(f"{title}: FAILS\n{textwrap.indent(str(failure), '    ')}\n")
            else:
                print(f"{title}: passes")


if __name__ == "__main__":
    main(sys.argv[1:])

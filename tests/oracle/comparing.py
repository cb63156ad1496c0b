"""Runs on the working tree, through public names alone: holds it to what the release wrote down."""

import logging
import pickle
import sys
import tempfile
import traceback
import warnings
from itertools import islice
from pathlib import Path

import ckptds
from tests.oracle import surface
from tests.oracle.cases import END, passes_of, stream_of

SHOWN = 3
"""How many failures of each kind are printed."""
NEAR = 6
"""How far most states are followed. Every fifth is followed to the end of the recorded stream."""


def unwarned():
    """Advice on a pipeline, such as that its parts share a seed, is allowed. A warning about a state is not."""
    return warnings.catch_warnings(action="error", category=ckptds.CheckpointWarning)


def expect(it, run, position, count=None):
    count = count or (NEAR if position % 5 else len(run.stream))
    expected = run.stream[position : position + count] or [END]
    for offset, (then, now) in enumerate(zip(expected, stream_of(it, len(expected)), strict=False)):
        assert then == now, f"element {position + offset} was {then}, and is now {now}"


def check_stream(run):
    """On files that this tree writes, so that it fills its own caches."""
    with tempfile.TemporaryDirectory() as scratch:
        run.program.prepare(Path(scratch, "files"))
        with run.program.build(Path(scratch, "files"))[0].iterator(epoch=run.epoch) as it:
            expect(it, run, 0)


def check_run(run, folder):
    """Yields the name of each step before it takes it."""
    ds, functions = run.program.build(folder)
    if not run.adapted_from:
        yield "an unbroken run"
        check_stream(run)
    with ds.iterator() as it:
        for position, blob in run.states.items():
            yield f"the state at {position}"
            restore(it, blob)
            expect(it, run, position)
            if position % 3 == 1 and position + 1 < len(run.stream):
                yield f"a state saved one element after restoring the state at {position}"
                restore(it, blob)
                next(it)
                restore(it, it.save_state())
                expect(it, run, position + 1, NEAR)
        for position, blobs in run.unmerged.items():
            yield f"merging the ranks' states at {position}"
            restore(it, ckptds.merge_states(blobs))
            expect(it, run, position, NEAR)
        if run.adapts_alike:
            yield "adapting the state of the earlier program"
            restore(it, run.adapted_from[1], adapt=True)
            expect(it, run, 0)
    for position, blob in run.standalone.items():
        yield f"the standalone state at {position}"
        with unwarned():
            it = ckptds.resume(blob, functions=functions)
        with it:
            expect(it, run, position, NEAR)


def restore(it, blob, **options):
    with unwarned():
        it.restore_state(blob, **options)


def check_loader(run, folder):
    ds = run.program.build(folder)[0]
    yield "an unbroken run"
    expect(passes_of(ckptds.Loader(ds), 3), run, 0)
    for position, state in run.states.items():
        yield f"the loader's state at {position}"
        loader = ckptds.Loader(ds)
        with unwarned():
            loader.load_state_dict(state)
        expect(passes_of(loader, 3), run, position)


def failure(steps, run):
    step = "building it"
    try:
        for step in steps:  # noqa: B007
            pass
    except Exception as error:
        detail = error if isinstance(error, AssertionError) and str(error) else traceback.format_exc(-4)
        return f"{run}\n{step}: {detail}\n"


def failures_of(kind, recorded, files):
    if kind in ("names", "integrations"):
        return list(surface.losses(recorded, surface.of(kind))), f"{len(recorded)} names"
    check = check_loader if kind == "loader" else check_run
    found = [text for run in recorded if (text := failure(check(run, files / run.folder), run))]
    states = sum(len(run.states) + len(run.standalone) for run in recorded)
    return found or ["the release recorded no run"] * (not recorded), f"{len(recorded)} runs, {states} states"


def main(answers, *kinds):
    assert Path(ckptds.__file__).is_relative_to(Path.cwd()), ckptds.__file__
    logging.disable()
    warnings.simplefilter("ignore")
    failed = False
    for kind in kinds:
        recorded = pickle.loads(Path(answers, f"{kind}.pickle").read_bytes())
        found, extent = failures_of(kind, recorded, Path(answers, kind))
        print(f"{kind}: {extent}, {f'{len(found)} FAILED' if found else 'as in the release'}", flush=True)
        for text in islice(sorted(found, key=len), SHOWN if "runs" in extent else None):
            print(text, flush=True)
        failed |= bool(found)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

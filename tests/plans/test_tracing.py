"""Every record here has a value of its own, so the values of an element say where it came from."""

import json
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ckptds
from ckptds import Dataset, Origin, trace
from ckptds.testing.strategies import combining, models, unary
from ckptds.testing.strategies.pipeline import Pipeline, Running
from ckptds.testing.strategies.plan import WORKERS, Maker, Plan
from tests.golden.pipelines import FOLDER, PIPELINES
from tests.helpers import Counting, read, restored, state_at

PER_FILE = 20


def numbered_file(maker):
    """The code for a file's path, and its values. Record i of file n has the value `PER_FILE * n + i`."""
    path = maker.file(".jsonl")
    values = [PER_FILE * maker.files + i for i in range(maker.int(1, 9))]
    maker.setup.append(f"({path}).write_text({''.join(f'{x}{chr(10) * (1 + x % 2)}' for x in values)!r})")
    return path, values


def source(maker):
    paths, values = zip(*(numbered_file(maker) for _ in range(maker.int(1, 3))), strict=True)
    listed, joined = f"[{', '.join(paths)}]", list(chain(*values))
    options = [
        Plan(f"ckptds.read_jsonl({listed})", lambda _: joined),
        Plan(
            f"Dataset.list_files({listed}).interleave(ckptds.read_jsonl, 2{WORKERS})",
            lambda _: models.interleaved(iter(values), 2, 1),
        ),
    ]
    path = maker.file(".ckptds")
    saved = [PER_FILE * maker.files + i for i in range(11)]
    maker.setup.append(f"Dataset.from_sequence({saved}).save({path})")
    return maker.one_of(*options, *2 * [Plan(f"Dataset.load({path})", lambda _: saved, indexable=True)])


def as_documents(plan):
    return plan.mapped("lambda x: np.full(x % 5, x)", lambda x: np.full(x % 5, x), "doc")


def grow(maker, start, steps):
    """A pipeline of the fuzzer's own recipes, of those that hand values on as they are."""
    plan = source(maker)
    recipes = unary.UNARY | combining.COMBINING | {"distribute": combining.distributed}
    names = "shuffle shuffle filter repeat take skip shard take_while prefetch cache batch rebatch unbatch window "
    names += "group_by_window pack bucket_by_sequence_length padded_batch"
    names += " zip concatenate sample_from_datasets choose_from_datasets" * (maker.depth < 2)
    for _ in range(maker.int(0, steps)):
        name = maker.one_of(*names.split(), *[each for each in ("split", "batch_by_size") if each in recipes])
        before = unary.as_finite(maker, plan)
        if name in ("pack", "bucket_by_sequence_length", "padded_batch", "batch_by_size") and plan.form == "int":
            before = as_documents(before)
        grown = recipes[name](maker, before)
        computes = grown.code.count(".map(lambda *x") - grown.code.count("choose_from_datasets")
        if (
            not computes
            and ".enumerate(" not in grown.code
            and "Dataset.range(1)" not in grown.code
            and "segments=True" not in grown.code
        ):
            plan = grown
    return plan


@st.composite
def traced_pipelines(draw):
    maker = Maker(draw, grow)
    plan = grow(maker, None, 5)
    plan = unary.as_finite(maker, plan)
    if plan.form == "int" and maker.flag():
        plan = combining.distributed(maker, plan.mapped("int", int, "int") if maker.flag() else plan)
    return Pipeline(plan, maker.setup)


def values_in(element):
    if isinstance(element, dict | list | tuple):
        return {x for item in (element.values() if isinstance(element, dict) else element) for x in values_in(item)}
    return {x for x in np.ravel(element).tolist() if x > 0}


def value_of(origin):
    return PER_FILE * int(origin.path.rsplit("/", 1)[1].split(".")[0]) + origin.index


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(traced_pipelines(), st.data())
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_trace_names_the_records_that_the_model_has_in_the_element(tmp_path_factory, pipeline, data):
    ds = pipeline.build(tmp_path_factory.getbasetemp() / "traced", Running(workers=2, prefetch=2))
    expected, code = pipeline.expected(40), pipeline.expression()
    holds_values = "group_by_window" in code or "bucket_by" in code
    is_superset = any(word in code for word in ("unbatch", "rebatch", "pack", "padded_batch", "bucket_by", "by_size"))
    for position in sorted(data.draw(st.sets(st.integers(0, len(expected) - 1), max_size=3))) if expected else ():
        element = expected[position]
        for blob in None, state_at(ds, data.draw(st.integers(0, position))):
            found = trace(ds, position, blob)
            known = [origin for origin in found if origin.path]
            if len(known) < len(found):
                assert blob and holds_values
            else:
                assert set(map(value_of, known)) >= values_in(element)
            for origin in known if not is_superset else ():
                holder = element if origin.row is None or "zip" in code else element[origin.row]
                assert value_of(origin) in values_in(holder)


@pytest.fixture
def corpora(tmp_path):
    for name, first in ("web", 1), ("code", 101):
        for shard in range(2):
            rows = (json.dumps({"id": first + 30 * shard + i}) for i in range(30))
            (tmp_path / f"{name}-{shard}.jsonl").write_text("\n".join(rows))
    return tmp_path


def tokens(document):
    return np.full(document["id"] % 11, document["id"])


@pytest.mark.parametrize("mode", ["concat", "fit"])
@pytest.mark.parametrize("in_parts", [False, True])
def test_each_row_of_a_ranks_packed_batch_is_traced_to_exactly_its_documents(corpora, mode, in_parts):
    def rows(seed):
        sources = {name: ckptds.read_jsonl(corpora / f"{name}-*").repeat() for name in ("web", "code")}
        mixed = Dataset.sample_from_datasets(sources, seed=seed).filter(lambda x: x["id"] % 7).shuffle(9)
        return mixed.map(tokens, 2).pack(12, mode=mode)

    ds = Dataset.partitioned(lambda i: rows(i).batch(1), 4) if in_parts else rows(0).batch(4)
    ds = ds.distribute(2, 1).prefetch(2)
    batches, blob = read(ds, 40), state_at(ds, 17)
    for position in 17, 18, 39:
        found = trace(ds, position, blob)
        assert found == trace(ds, position)
        ids = {(o.row, (1 if o.source == "web" else 101) + 30 * int(o.path[-7]) + o.index) for o in found}
        assert ids == {(row, x) for row, values in enumerate(batches[position]) for x in values if x}
        assert all(o.source in o.path.rsplit("/", 1)[1] for o in found)


@pytest.mark.parametrize("name", [name for name in PIPELINES if (FOLDER / f"states/{name}.state").exists()])
def test_every_operator_is_traced_from_a_state_of_the_first_release(name):
    found = trace(PIPELINES[name](), 5, (FOLDER / f"states/{name}.state").read_bytes())
    known = {origin for origin in found if origin.path or origin.index is not None}
    assert found and known <= set(trace(PIPELINES[name](), 5))
    assert len(known) == len(found) or any(word in repr(PIPELINES[name]()) for word in ("scan", "group", "bucket"))


def test_a_function_over_whole_batches_hides_the_rows_and_nothing_else():
    everything = [Origin(None, None, index, None) for index in (3, 4, 5)]
    assert trace(Dataset.range(9).batch(3).map(np.flip), 1) == everything
    assert trace(Dataset.range(9).batch(3).map(np.flip).unbatch(), 3) == everything
    assert trace(Dataset.range(9).batch(3, collate=sorted), 1) == everything
    assert trace(Dataset.range(9).batch(3).unbatch(), 4) == [Origin(None, None, 4, None)]


def test_what_a_state_holds_by_value_is_unknown():
    ds = Dataset.range(9).group_by_window(lambda x: x % 2, lambda _, window: window.batch(2), 2)
    assert trace(ds, 1) == [Origin(None, None, 1, 0), Origin(None, None, 3, 1)]
    assert trace(ds, 1, state_at(ds, 1)) == [Origin(None, None, None, 0), Origin(None, None, 3, 1)]


def test_bad_records_keep_their_numbers(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\noops\n\n3\n")
    skipping = ckptds.read_jsonl(tmp_path / "a.jsonl", on_error="skip")
    for ds in skipping, ckptds.read_jsonl(tmp_path / "a.jsonl").map(abs).ignore_errors(False):
        assert trace(ds, 1) == [Origin(None, str(tmp_path / "a.jsonl"), 2, None)]


def test_a_trace_goes_on_from_an_adapted_state_and_into_a_later_epoch():
    def pipeline(size):
        return Dataset.range(60).shuffle().batch(size).shuffle(3)

    it = restored(pipeline(3), state_at(pipeline(2), 5), adapt=True)
    blob = it.save_state()
    for position, batch in enumerate(read(it, 6), 5):
        assert [origin.index for origin in trace(pipeline(3), position, blob)] == batch
    later = read(pipeline(3).iterator(epoch=2))[1]
    assert [origin.index for origin in trace(ckptds.Loader(pipeline(3)), 1, blob, epoch=2)] == later


@pytest.mark.parametrize("kind", ["state", "iterator", "named", "url"])
def test_a_trace_starts_from_a_file(tmp_path, kind):
    ds = Dataset.range(60).shuffle().batch(3)
    loader, validation = ckptds.Loader(ds), iter(Dataset.range(50))
    loader.advance(22)
    validation.advance(40)
    if kind == "url":
        pytest.importorskip("fsspec")
    store = ckptds.CheckpointStore(f"memory://{tmp_path.name}" if kind == "url" else tmp_path)
    path = store.save(22, loader if kind == "iterator" else {"validation": validation, "data": loader, "rate": 0.1})
    if kind == "state":
        path.write_bytes(loader.save_state())
    assert [origin.index for origin in trace(ds, 5, path)] == read(ds.iterator(epoch=1))[5]
    with pytest.raises(ckptds.MismatchError):
        trace(Dataset.range(7), 5, path)


def test_a_trace_finds_a_state_inside_another_objects(tmp_path):
    ds = Dataset.range(60).shuffle().batch(3)
    loader = ckptds.Loader(ds)
    loader.advance(22)
    trainer = SimpleNamespace(state_dict=lambda: {"data": loader.state_dict()}, load_state_dict=print)
    path = ckptds.CheckpointStore(tmp_path).save(22, {"trainer": trainer})
    assert [origin.index for origin in trace(ds, 5, path)] == read(ds.iterator(epoch=1))[5]


def test_a_checkpoint_without_a_state_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no iterator or loader"):
        trace(Dataset.range(7), 5, ckptds.CheckpointStore(tmp_path).save(1, {"rate": 0.1}))


def test_a_trace_with_random_access_computes_one_batch():
    function = Counting(abs)
    assert len(trace(Dataset.range(10**12).shuffle().map(function).batch(4), 10**10)) == function.calls == 4


def test_a_position_that_cannot_be_reached_is_an_error():
    ds = Dataset.range(5)
    with pytest.raises(ValueError, match="earlier state"):
        trace(ds, 1, state_at(ds, 3))
    with pytest.raises(IndexError, match="the epoch has 5"):
        trace(ds, 7)


@pytest.mark.parametrize("start", [None, 0, 2, 3, 4])
def test_a_loader_with_epochs_of_a_fixed_length_is_traced_by_its_own_epoch_and_position(start):
    def make():
        return ckptds.Loader(Dataset.range(10).shuffle().batch(2), steps_per_epoch=3)

    loader, states, seen = make(), [], []
    while len(seen) < 9:
        states.append(loader.save_state())
        seen.append((loader.epoch, loader.position, next(iter(loader)).tolist()))
    blob = None if start is None else states[start]
    for epoch, position, batch in seen[start:]:
        assert [origin.index for origin in trace(make(), position, blob, epoch=epoch)] == batch
    assert [origin.index for origin in trace(make(), 2, blob)] == seen[(start or 0) // 3 * 3 + 2][2]
    with pytest.raises(IndexError, match="the epoch has 3"):
        trace(make(), 3, blob)
    with pytest.raises(ValueError, match="at position 1 of epoch 1, which is after position 0 of epoch 1"):
        trace(make(), 0, states[4])


def test_torchs_samples_are_not_taken_for_records():
    pytest.importorskip("torch")
    integration = pytest.importorskip("ckptds.integrations.torch")
    with pytest.raises(TypeError, match="does not know the records behind a DataLoader"):
        trace(integration.DataLoader(range(10), batch_size=2, shuffle=True), 1)

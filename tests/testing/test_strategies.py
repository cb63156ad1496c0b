import inspect
import re
from itertools import islice

import hypothesis
import numpy as np
import pytest
from hypothesis import given, settings

import ckptds
from ckptds import Dataset
from ckptds.kernel.description import all_operators
from ckptds.testing import strategies, verify_run_with_breaks
from ckptds.testing.records import record

quick = settings(derandomize=True, deadline=None, max_examples=12, suppress_health_check=list(hypothesis.HealthCheck))

METHODS = [name for name, member in inspect.getmembers(Dataset, callable) if not name.startswith("_")]
MAKE_NO_DATASET = {"cardinality", "iterator", "reduce", "save"}
PUBLIC = sorted({*METHODS, *(name for name in ckptds.__all__ if name.startswith("read_"))} - MAKE_NO_DATASET)


def test_every_public_method_every_reader_and_every_stage_is_drawn(tmp_path):
    tags = set()

    def draw(name):
        @settings(quick, max_examples=100 if name in ("shuffle", "map", "split") else 12)  # They have two stages each.
        @given(strategies.pipelines(including=name, max_operators=1))
        def uses_it(pipeline):
            assert f".{name}(" in pipeline.expression()
            tags.update(stage.tag for stage in pipeline.build(tmp_path)._stage.walk())

        uses_it()

    for name in PUBLIC:
        draw(name)
    assert {tag for tag, stage in all_operators().items() if stage.__module__.startswith("ckptds.")} == tags


@settings(quick, max_examples=40)
@given(strategies.pipelines())
def test_a_pipeline_prints_as_python_that_builds_it(tmp_path_factory, pipeline):
    namespace = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("pasted")))
        exec(repr(pipeline), namespace)
    with namespace["ds"].iterator() as it:
        assert list(map(record, islice(it, 20))) == list(map(record, pipeline.expected(20)))


def test_a_running_adds_workers_and_prefetch_and_nothing_else():
    pipeline = hypothesis.find(strategies.pipelines(including="map"), lambda _: True, settings=quick)
    codes = [pipeline.expression(strategies.Running(3, "process", 5, where)) for where in range(10)]
    added = r"\.prefetch\(5\)|, num_parallel_calls=3, executor='process'"
    assert len({found for code in codes for found in re.findall(added, code)}) == 2
    assert {re.sub(added, "", code) for code in codes} == {pipeline.expression()}


@quick
@given(strategies.restore_points(7))
def test_restore_points_fit_verify_run_with_breaks(points):
    assert points == sorted(points) and points[0] >= 0 and points[-1] <= 7
    verify_run_with_breaks(lambda: Dataset.range(7).shuffle(3), points)


@settings(quick, max_examples=100)
@given(strategies.tensors())
def test_any_tensor_round_trips(tensor):
    assert record(ckptds.parse_tensor(ckptds.serialize_tensor(tensor))) == record(tensor)


@quick
@given(strategies.tensors(np.float16, (2, 3)))
def test_tensors_take_a_dtype_and_a_shape(tensor):
    assert (tensor.dtype, tensor.shape) == (np.float16, (2, 3))

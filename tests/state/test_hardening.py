import subprocess
import sys
from pathlib import Path
from unittest import mock

import msgpack
import pytest

import ckptds
from ckptds import CheckpointError, CorruptBlobError, Dataset
from ckptds.kernel.description import all_operators
from ckptds.restoring.reading import SnapshotReader
from tests.codec.forging import forge
from tests.sampling import sampled
from tests.state import hostile
from tests.state.fuzz import Targets, closed, fuzz, opened, restore
from tests.state.pipelines import FUNCTIONS, part, same, states

HOSTILE = hostile.cases()


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return Targets(tmp_path_factory.mktemp("fuzz"))


def test_the_fuzzed_pipelines_use_every_operator(targets):
    used = {stage.tag for dataset in targets.datasets.values() for stage in dataset._stage.walk()}
    assert used == {tag for tag, operator in all_operators().items() if operator.__module__.startswith("ckptds.")}


def test_the_states_that_are_mutated_restore_as_they_are(targets):
    pairs = [(targets.datasets[name], bodies[::7]) for name, bodies in targets.states.items()]
    for dataset, bodies in [*pairs, (targets.changed, targets.switched)]:
        for body in bodies:
            assert closed([opened(msgpack.unpackb(body))]) == [msgpack.unpackb(body)]
            restore(dataset, forge("state", body))


@pytest.mark.parametrize("target", sampled(Targets.names, 8))
def test_mutants_with_a_valid_checksum_read_on_or_are_refused(targets, target):
    outcomes = fuzz(targets, target, 250, 1)
    assert min(outcomes["taken"], outcomes["refused"]) > 10


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_content_with_a_valid_checksum_is_refused(name):
    with pytest.raises(CheckpointError) as caught:
        HOSTILE[name]()
    assert "checksum" not in str(caught.value)


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_bad_input_is_refused_under_a_cap_on_memory_and_time():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-m", "tests.state.fuzz", "60"], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == list(Targets.names)


def test_a_pipeline_of_128_stages_restores_and_is_described():
    dataset = Dataset.range(5)
    for _ in range(127):
        dataset = dataset.take(9)
    blob = states(dataset, standalone=True)[2]
    assert list(ckptds.resume(ckptds.merge_states([blob, blob]))) == [2, 3, 4]
    assert ckptds.describe_state(blob)["pipeline"]["number"] == 128


def test_inner_datasets_nest_to_128_stages_and_no_deeper():
    def nested(depth):
        return hostile.state(hostile.parts_within_parts(depth), [hostile.PARTITIONED])

    assert ckptds.describe_state(ckptds.merge_states([nested(128)] * 2))["pipeline"]["op"] == "partitioned"
    with pytest.raises(CorruptBlobError, match="more than 128 stages"):
        ckptds.describe_state(nested(129))


def test_a_wrapped_dataset_cannot_ask_for_endless_workers():
    blob = hostile.rewrapped(Dataset.range(3).map(same, 2), num_parallel_calls=2**40)
    assert repr(ckptds.unwrap_dataset(blob, functions=FUNCTIONS)) == repr(Dataset.range(3).map(same, 256))


def test_a_rank_reads_only_its_own_parts_of_a_state():
    dataset = Dataset.partitioned(part, 1024)
    blob = states(dataset, most=1)[1]
    iterator = iter(dataset.distribute(512, 3))
    with mock.patch.object(SnapshotReader, "_inner", autospec=True, side_effect=SnapshotReader._inner) as read:
        iterator.restore_state(blob)
    assert {call.args[2][0] for call in read.call_args_list} == {6, 7}

"""A restore that is refused names a way on, and that works. tests/files has the same for readers and changed files."""

from collections import UserList

import pytest

import ckptds
from ckptds import CheckpointWarning, Dataset, MismatchError
from tests.helpers import read, restored, state_at


def refused(ds, blob, advice, **options):
    with pytest.raises(MismatchError, match=advice):
        restored(ds, blob, **options)


def in_parts(count=2, size=2, rows=(8, 8)):
    return Dataset.partitioned(lambda part: Dataset.range(10 * part, 10 * part + rows[part % 2]).batch(size), count)


def test_an_argument_is_put_back_to_the_value_that_the_message_gives():
    blob = state_at(Dataset.range(9).shuffle(seed=7), 4)
    refused(Dataset.range(9).shuffle(seed=8), blob, "Rebuild the pipeline with seed=7", adapt=True)
    assert read(restored(Dataset.range(9).shuffle(seed=7), blob)) == read(Dataset.range(9).shuffle(seed=7))[4:]


def test_a_pipeline_of_another_shape_is_rebuilt_as_the_message_shows_it():
    blob = state_at(Dataset.range(9).skip(2), 4)
    refused(Dataset.range(9).take(8), blob, r"the checkpoint's is range\(\)\.skip\(\)\. Rebuild the pipeline as it was")
    assert read(restored(Dataset.range(9).skip(2), blob)) == [6, 7, 8]


def test_a_deliberate_change_takes_adapt():
    blob = state_at(Dataset.range(8).batch(2), 1)
    refused(Dataset.range(8).batch(3), blob, "pass adapt=True")
    assert read(restored(Dataset.range(8).batch(3), blob, adapt=True)) == [[2, 3, 4], [5, 6, 7]]


def test_data_in_memory_is_brought_back():
    blob = state_at(Dataset.from_sequence([1, 2, 3]), 1)
    refused(Dataset.from_sequence([1, 2, 4]), blob, "Bring back the data", adapt=True)
    assert read(restored(Dataset.from_sequence([1, 2, 3]), blob)) == [2, 3]


def test_a_source_is_paused_and_not_removed():
    sources = {"a": Dataset.range(5), "b": Dataset.range(10, 15), "c": Dataset.range(20, 25)}
    it = iter(Dataset.sample_from_datasets(sources, {"a": 1, "b": 1, "c": 1}))
    seen, blob = read(it, 4), it.save_state()
    fewer = Dataset.sample_from_datasets({name: sources[name] for name in "ab"}, {"a": 1, "b": 1})
    refused(fewer, blob, "Keep every source, with weight 0", adapt=True)
    rest = read(restored(Dataset.sample_from_datasets(sources, {"a": 1, "b": 1, "c": 0}), blob, adapt=True))
    assert sorted(rest) == [x for x in [*range(5), *range(10, 15)] if x not in seen]


def test_the_number_of_parts_is_kept_and_the_world_size_changed():
    blob = state_at(in_parts(2), 1)
    refused(in_parts(4).distribute(4, 1), blob, "keep it, and change only the world size", adapt=True)
    assert read(restored(in_parts(2).distribute(2, 1), blob)) == [[12, 13], [14, 15], [16, 17]]


def test_the_states_of_ranks_are_joined():
    ranks = [in_parts().distribute(2, rank) for rank in range(2)]
    first, second, late = state_at(ranks[0], 3), state_at(ranks[1], 3), state_at(ranks[1], 4)
    refused(in_parts(), first, "Join the states of all ranks with merge_states")
    with pytest.raises(MismatchError, match="Pass the state of every rank"):
        ckptds.merge_states([first])
    with pytest.raises(MismatchError, match="Save on every rank after the same step"):
        ckptds.merge_states([first, late])
    assert read(restored(in_parts(), ckptds.merge_states([first, second]))) == [[6, 7, 16, 17]]


def test_a_change_that_would_put_ranks_out_of_step_is_made_between_epochs():
    def ranks(size):
        return [in_parts(2, size, (21, 20)).distribute(2, rank) for rank in range(2)]

    blob = ckptds.merge_states([state_at(each, 1) for each in ranks(8)])
    refused(ranks(6)[0], blob, "Rebuild the pipeline as it was, and change it between epochs", adapt=True)
    assert [len(read(restored(each, blob))) for each in ranks(8)] == [2, 2]
    blob = ckptds.merge_states([each.iterator(epoch=1).save_state() for each in ranks(8)])
    assert [len(read(restored(each, blob, adapt=True))) for each in ranks(6)] == [4, 4]


def test_a_run_on_distribute_moves_to_other_ranks_where_one_on_shard_cannot():
    blob = state_at(Dataset.range(12).shard(2, 0), 2)
    refused(Dataset.range(12).shard(4, 0), blob, "use distribute in place of shard", adapt=True)
    blob = state_at(Dataset.range(12).batch(4).distribute(2, 0), 1)
    assert read(restored(Dataset.range(12).batch(4).distribute(4, 0), blob)) == [[4], [8]]


def test_a_changed_filter_behind_a_buffer_takes_adapt():
    def job(keep):
        return Dataset.range(40).filter(keep).shuffle(4, seed=1)

    blob, edited = state_at(job(lambda x: x % 2), 6), job(lambda x: x % 3)
    refused(edited, blob, "adapt=True")
    with pytest.warns(CheckpointWarning, match="a buffer's worth"):
        assert sorted(restored(edited, blob, adapt=True)) == [x for x in range(18, 40) if x % 3]


def test_a_count_inside_an_inner_dataset_is_changed_from_an_earlier_state():
    def job(count):
        return Dataset.range(1).flat_map(lambda _: Dataset.range(20).take(count).shuffle(3, seed=1))

    refused(job(12), state_at(job(8), 7), "Adapt from a state saved earlier or later", adapt=True)
    it = iter(job(8))
    seen = read(it, 2)
    assert sorted(seen + read(restored(job(12), it.save_state(), adapt=True))) == list(range(12))


def test_a_generator_is_made_to_give_the_same_elements_again():
    rows = list(range(6))
    ds = Dataset.from_generator(rows.__iter__)
    blob = state_at(ds, 4)
    del rows[2:]
    refused(ds, blob, "must make the same elements each time")
    rows += range(2, 6)
    assert read(restored(ds, blob)) == [4, 5]


def test_a_plain_state_is_restored_into_its_dataset_or_saved_standalone():
    ds = Dataset.range(5)
    with pytest.raises(MismatchError, match=r"standalone=True\), or rebuild the dataset and call restore_state"):
        ckptds.resume(state_at(ds, 2))
    assert read(ckptds.resume(state_at(ds, 2, standalone=True))) == read(restored(ds, state_at(ds, 2))) == [2, 3, 4]


def double(x):
    return 2 * x


def test_a_standalone_state_is_given_its_function_or_adapted():
    blob = state_at(Dataset.range(4).map(double), 2, standalone=True)
    with pytest.raises(MismatchError, match=r"Pass it in functions=\[\.\.\.\]"):
        ckptds.resume(blob)
    assert read(ckptds.resume(blob, functions=[double])) == [4, 6]
    refused(Dataset.range(4), blob, "To go on with this pipeline instead, pass adapt=True")
    assert read(restored(Dataset.range(4), blob, adapt=True)) == [2, 3]


def test_a_cache_file_of_another_pipeline_is_deleted(tmp_path):
    list(Dataset.range(3).cache(path := tmp_path / "cache"))
    with pytest.raises(MismatchError, match="Delete the file to have it filled again"):
        list(Dataset.range(4).cache(path))
    path.unlink()
    assert list(Dataset.range(4).cache(path)) == [0, 1, 2, 3]


@pytest.mark.parametrize("in_file", [False, True])
def test_the_data_behind_a_cache_that_is_too_short_is_brought_back(in_file, tmp_path):
    rows, path = UserList(range(30)), tmp_path / "cache"

    def job():
        return Dataset.from_generator(lambda: iter(rows)).cache(*[path] * in_file)

    blob = state_at(job(), 25)
    del rows[20:]
    refused(job(), blob, "Bring back the data that the run was reading, and " + ("delete" if in_file else "build"))
    rows += range(20, 30)
    path.unlink(missing_ok=True)
    assert read(restored(job(), blob)) == [25, 26, 27, 28, 29]


def test_an_iterator_whose_state_methods_lose_elements_is_advanced():
    class Forgetful:
        def __init__(self):
            self.rows = iter(range(30))

        def __iter__(self):
            return self.rows

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            self.rows = iter(())

    ds = Dataset.from_stateful(Forgetful)
    refused(ds, blob := state_at(ds, 28), "advance a new iterator to the saved position")
    it = iter(ds)
    it.advance(ckptds.describe_state(blob)["position"])
    assert list(it) == [28, 29]


def test_a_change_inside_an_inner_dataset_behind_a_buffer_is_undone():
    def job(size):
        return Dataset.range(2).interleave(lambda _: Dataset.range(40).batch(size), 2).shuffle(3, seed=1)

    refused(job(3), blob := state_at(job(2), 9), "cannot be replayed. Rebuild the pipeline as it was", adapt=True)
    assert read(restored(job(2), blob)) == read(job(2))[9:]


def test_ranks_that_built_other_pipelines_go_on_from_the_last_checkpoint():
    checkpoint = state_at(in_parts(), 1)
    unlike = [Dataset.range(8).batch(2 + 2 * rank).distribute(2, rank) for rank in range(2)]
    with pytest.raises(MismatchError, match="Build the same pipeline over the same data on every rank"):
        ckptds.merge_states([state_at(each, 1) for each in unlike])
    ranks = [restored(in_parts().distribute(2, rank), checkpoint) for rank in range(2)]
    assert read(restored(in_parts(), ckptds.merge_states([it.save_state() for it in ranks]))) == read(in_parts())[1:]

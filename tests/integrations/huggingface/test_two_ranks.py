"""The Trainer and `prepare` on two CPU processes, and from one world size to the other."""

import pytest

pytest.importorskip("transformers")

from tests.integrations.huggingface import programs
from tests.integrations.huggingface.programs import accelerate_loop, examples, global_batches, order, train
from tests.integrations.ranks import on_two_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    train(folder / "one", examples(rows=19), rows=4)
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "ACCELERATE_USE_CPU": "true",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    return on_two_ranks([programs.__file__], folder, lambda rank: variables | {"RANK": rank, "LOCAL_RANK": rank})


def joined(ranks, name):
    return [left + right for left, right in zip(*(rank[name]["steps"] for rank in ranks), strict=True)]


def flat(steps):
    return [row for step in steps for row in step]


@pytest.mark.parametrize("length", ["known", "unknown"])
def test_the_ranks_share_each_step_and_resume_with_the_same_weights(ranks, length):
    assert flat(joined(ranks, length)) == order(examples(rows=19), 2)
    for step in (1, 3, 4):
        assert joined(ranks, f"{length} {step}") == joined(ranks, length)[step:]
        assert [rank[f"{length} {step}"]["weights"] for rank in ranks] == [ranks[0][length]["weights"]] * 2


def test_one_process_resumes_on_two_and_two_on_one(ranks, folder):
    assert joined(ranks, "from one") == joined(ranks, "known")[1:]
    for step in (1, 3):
        model = train(folder / "back", examples(rows=19), folder / f"known/checkpoint-{step}", accumulation=4)
        assert model.steps == joined(ranks, "known")[step:]


def test_a_rank_left_without_an_example_takes_the_first(ranks):
    rows = order(examples(rows=9), 1)
    assert joined(ranks, "odd") == [rows[:8], [rows[8], rows[0]]]


def test_a_loop_with_accelerate_resumes_on_two_ranks_and_on_one(ranks, folder):
    batches = [batch.tolist() for batch in global_batches().repeat(2)]
    assert joined(ranks, "loop") == batches
    for done in (2, 5):
        assert joined(ranks, f"loop {done}") == batches[done:]
        assert ranks[0][f"loop {done}"]["weights"] == ranks[0]["loop"]["weights"]
        assert accelerate_loop(folder / "alone", folder / f"loop/{done}").seen == batches[done:]


def test_accelerates_own_prepare_warns_that_the_ranks_get_the_same_batches(ranks):
    for rank in ranks:
        (warning,) = rank["warnings"]
        assert "every rank gets the same batches" in warning and "huggingface.prepare" in warning

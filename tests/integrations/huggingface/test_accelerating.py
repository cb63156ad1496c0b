"""`prepare` on one process."""

import gc

import pytest

import ckptds

accelerate = pytest.importorskip("accelerate")
pytest.importorskip("transformers")

from ckptds.integrations.huggingface import prepare  # noqa: E402
from tests.integrations.huggingface.programs import accelerate_loop, global_batches  # noqa: E402


def test_every_checkpoint_resumes_and_an_epochs_last_batch_ends_a_step(tmp_path):
    unbroken = accelerate_loop(tmp_path / "run")
    assert unbroken.seen == [batch.tolist() for batch in global_batches().repeat(2)]
    assert sorted(int(path.name) for path in (tmp_path / "run").iterdir()) == [2, 4, 5, 7, 9, 10]
    for path in (tmp_path / "run").iterdir():
        resumed = accelerate_loop(tmp_path / "resumed", path)
        assert (resumed.seen, resumed.weights()) == (unbroken.seen[int(path.name) :], unbroken.weights())


def test_a_loader_that_an_evaluation_has_dropped_is_no_part_of_a_checkpoint(tmp_path):
    def start():
        accelerator = accelerate.Accelerator(cpu=True)
        return accelerator, prepare(accelerator, global_batches())

    accelerator, loader = start()
    loader.advance(2)
    gc.disable()
    try:
        list(prepare(accelerator, global_batches()))
        next(iter(prepare(accelerator, global_batches())))
        accelerator.save_state(tmp_path / "dropped")
    finally:
        gc.enable()
    held = prepare(accelerator, global_batches())
    held.advance(5)
    accelerator.save_state(tmp_path / "held")

    accelerator, loader = start()
    accelerator.load_state(str(tmp_path / "dropped"))
    assert loader.position == 2
    with pytest.raises(ckptds.MismatchError, match=r"held 2 .* prepare just those"):
        accelerator.load_state(str(tmp_path / "held"))
    held = prepare(accelerator, global_batches())
    accelerator.load_state(str(tmp_path / "held"))
    assert (loader.position, held.epoch) == (2, 1)


def test_accelerates_own_prepare_warns_unless_the_loader_is_looked_after():
    accelerator = accelerate.Accelerator(cpu=True)
    with pytest.warns(ckptds.CheckpointWarning, match=r"huggingface\.prepare") as caught:
        accelerator.prepare(ckptds.Loader(global_batches()))
    assert [each.filename for each in caught] == [__file__]
    loader = prepare(accelerator, global_batches(), steps_per_epoch=2)
    assert accelerator.prepare(loader) is loader and len(list(loader)) == 2


def test_mistakes_are_refused_with_the_way_out():
    accelerator = accelerate.Accelerator(cpu=True)
    with pytest.raises(ValueError, match="leave distribute out"):
        prepare(accelerator, global_batches().distribute(1, 0))
    with pytest.raises(ValueError, match="batch"):
        prepare(accelerator, ckptds.Dataset.range(4))
    with pytest.raises(TypeError, match="must be an Accelerator"):
        prepare(global_batches(), accelerator)
    with pytest.raises(ckptds.CheckpointError, match="advance"):
        accelerator.skip_first_batches(prepare(accelerator, global_batches()), 2)

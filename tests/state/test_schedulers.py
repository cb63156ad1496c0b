"""A restore to an epoch's last batch, in a loop whose scheduler counts epochs."""

import pytest

from ckptds import CheckpointStore, CheckpointWarning, Dataset, Loader

torch = pytest.importorskip("torch")

from ckptds.integrations.torch import DataLoader  # noqa: E402

LOADERS = {
    "known": lambda: Loader(Dataset.range(3)),
    "unknown": lambda: Loader(Dataset.range(3).filter(lambda _: True)),
    "steps": lambda: Loader(Dataset.range(5), steps_per_epoch=3),
}


def train(folder, make_loader, stepping, stop_at=None):
    """The rate at each step that this call takes."""
    loader, rates = make_loader(), []
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, later = (torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for _ in range(2))
    run = {"data": loader, "optimizer": optimizer, "scheduler": scheduler}
    run |= {"for a later phase": later} if stepping == "before the save" else {}
    store = CheckpointStore(folder)
    step = checkpoint.step if (checkpoint := store.restore(run)) else 0
    for _ in range(loader.epoch, 3):
        for _ in loader:
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            if stepping == "each batch" or (stepping == "before the save" and loader.position == 0):
                scheduler.step()
            store.save(step := step + 1, run)
            if step == stop_at:
                return rates
        if stepping == "after the loop":
            scheduler.step()
    return rates


def resumes(folder, make_loader, stepping, stop_at):
    first = train(folder / str(stop_at), make_loader, stepping, stop_at)
    rest = train(folder / str(stop_at), make_loader, stepping)
    return first + rest == train(folder / f"unbroken {stop_at}", make_loader, stepping)


@pytest.mark.parametrize("name", LOADERS)
def test_a_missed_step_is_warned_of_and_no_other_restore_is(tmp_path, name):
    assert all(resumes(tmp_path, LOADERS[name], "after the loop", step) for step in (1, 2, 4, 5))
    for step in (3, 6):
        with pytest.warns(CheckpointWarning, match=r"'scheduler' .* loader\.position == 0") as caught:
            assert not resumes(tmp_path, LOADERS[name], "after the loop", step)
        assert caught[0].filename == __file__


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("stepping", ["before the save", "each batch"])
def test_a_scheduler_that_steps_before_the_save_resumes(tmp_path, name, stepping):
    assert all(resumes(tmp_path, LOADERS[name], stepping, step) for step in range(1, 7))


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_data_loaders_empty_pass_comes_to_the_end_of_the_epoch(tmp_path):
    assert all(resumes(tmp_path, lambda: DataLoader(range(3)), "after the loop", step) for step in range(1, 7))

"""Under Lightning it gives the epochs that torch's loader gives, and resumes from every checkpoint."""

import pytest
from torch.utils import data

from ckptds.integrations.torch import DataLoader
from tests.integrations.dataloader.subjects import Noisy, Stream
from tests.integrations.test_lightning import check_every_checkpoint, fit

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def noise(samples):
    return data.default_collate(samples)[1]


def numbers(samples):
    return data.default_collate(samples)[0]


CASES = {
    "shuffled": ({"shuffle": True}, {}),
    "distributed": ({"sampler": data.DistributedSampler(range(6), 1, 0)}, {"max_steps": 5}),
    "limited": ({"shuffle": True}, {"limit_train_batches": 2}),
    "one batch an epoch": ({"shuffle": True}, {"limit_train_batches": 1}),
    "iterable": ({"dataset": Stream(), "batch_size": 5}, {}),
    "validated": ({"shuffle": True}, {"validation": DataLoader(range(2)), "val_check_interval": 2}),
}


@pytest.mark.parametrize("name", CASES)
def test_every_checkpoint_resumes_exactly(tmp_path, name):
    arguments, options = CASES[name]
    arguments = {"dataset": Noisy(6), "batch_size": 2, "collate_fn": noise, "seed": 1} | arguments
    seen = check_every_checkpoint(tmp_path, lambda: DataLoader(**arguments), **{"max_epochs": 2} | options)
    assert len({str(batch) for _, _, batch in seen}) == len(seen)


@pytest.mark.parametrize("options", [{}, {"limit_train_batches": 2}, {"overfit_batches": 2}], ids=str)
def test_a_fit_sees_what_it_sees_with_torchs_loader(options):
    def seen(kind):
        sampler = data.DistributedSampler(range(6), 1, 0)
        return fit(kind(Noisy(6), 2, sampler=sampler, collate_fn=numbers), **options).seen

    assert seen(DataLoader) == seen(data.DataLoader)


def test_a_resumed_fit_may_have_another_batch_size(tmp_path):
    def loader(size):
        return DataLoader(Noisy(12), size, shuffle=True, collate_fn=numbers, adapt=True)

    first = fit(loader(4), max_steps=1)
    first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    seen = first.seen + fit(loader(2), tmp_path / "last.ckpt", max_epochs=2).seen
    for epoch in range(2):
        assert sorted(index for each, _, batch in seen if each == epoch for index in batch) == list(range(12))

"""Trainer.fit with a Loader: every checkpoint that Lightning can write resumes as the unbroken run went on."""

import itertools
import logging

import numpy as np
import pytest

import ckptds
from ckptds import Dataset, Loader

torch = pytest.importorskip("torch")
pl = pytest.importorskip("lightning.pytorch")

from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint  # noqa: E402

from ckptds.integrations.torch import TorchLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

BATCHES, EPOCHS = 3, 3


def dataset(length):
    rows = Dataset.range(2 * BATCHES).shuffle(seed=3)
    return {"known": rows, "unknown": rows.filter(lambda x: True), "endless": rows.repeat()}[length].batch(2)


def expected(length):
    """What each step sees: its epoch, its number in the epoch and its batch."""
    return [
        (epoch, index, batch.tolist())
        for epoch in range(EPOCHS)
        for index, batch in enumerate(dataset(length).iterator(epoch=epoch))
    ]


class Model(pl.LightningModule):
    def __init__(self, fail_at=None, estimates=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen, self.validated, self.fail_at, self.estimates = [], [], fail_at, estimates

    def training_step(self, batch, batch_idx):
        if self.global_step == self.fail_at:
            raise ZeroDivisionError
        self.seen.append((self.current_epoch, batch_idx, batch.tolist()))
        return (self.weight - float(batch[0])) ** 2

    def validation_step(self, batch):
        self.validated.append(batch.tolist())

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class SaveEverywhere(pl.Callback):
    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, module, *_):
        if not trainer.sanity_checking:
            path = self.folder / f"{len(self.saved)}.ckpt"
            trainer.save_checkpoint(path)
            self.saved.append((path, trainer.global_step))

    on_train_epoch_start = on_train_batch_end = on_validation_end = on_train_epoch_end = on_train_end = save


def make_trainer(package=pl, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    limits = {} if "max_steps" in options else {"max_epochs": EPOCHS}
    return package.Trainer(**{"accelerator": "cpu", "enable_checkpointing": False} | quiet | limits | options)


def fit(loader, checkpoint=None, model=None, validation=None, **options):
    model = model or Model()
    make_trainer(**options).fit(model, loader, validation, ckpt_path=checkpoint)
    return model


def check_every_checkpoint(folder, make_loader, twice=False, estimates=False, **options):
    """Resume from every checkpoint of a run, and if `twice` again from those of resumed runs. Returns its steps."""

    def run(checkpoint):
        saver = SaveEverywhere(folder / str(next(numbers)))
        return fit(make_loader(), checkpoint, Model(estimates=estimates), callbacks=[saver], **options), saver.saved

    def check(checkpoint, step):
        resumed, saved = run(checkpoint)
        assert resumed.seen == unbroken.seen[step:], f"from {checkpoint} at step {step}"
        assert resumed.weight.item() == unbroken.weight.item()
        return saved

    numbers = itertools.count()
    unbroken, saved = run(None)
    assert {step for _, step in saved} == set(range(len(unbroken.seen) + 1))
    for checkpoint, step in saved:
        again = check(checkpoint, step)
        for second in again[:5] if twice and step in (1, BATCHES) else ():
            check(*second)
    return unbroken.seen


@pytest.mark.parametrize("limit", [{"max_epochs": EPOCHS}, {"max_steps": EPOCHS * BATCHES}], ids=["epochs", "steps"])
@pytest.mark.parametrize("length", ["known", "unknown"])
def test_every_checkpoint_resumes_exactly_twice_in_a_row(tmp_path, length, limit):
    assert check_every_checkpoint(tmp_path, lambda: Loader(dataset(length)), True, **limit) == expected(length)


@pytest.mark.parametrize("interval", [1.0, 2])
@pytest.mark.parametrize("length", ["known", "unknown"])
def test_every_checkpoint_of_a_torch_loader_resumes_with_validation(tmp_path, length, interval):
    options = {"validation": [np.zeros(1)], "val_check_interval": interval}
    assert check_every_checkpoint(tmp_path, lambda: TorchLoader(dataset(length)), **options) == expected(length)


def test_an_endless_stream_resumes(tmp_path):
    seen = check_every_checkpoint(tmp_path, lambda: Loader(dataset("endless").prefetch(2)), max_steps=5)
    assert seen == [(0, index, batch.tolist()) for index, batch in enumerate(dataset("endless").take(5))]


@pytest.mark.parametrize("length", ["known", "unknown", "endless"])
def test_limit_train_batches_goes_on_through_the_stream(tmp_path, length):
    seen = check_every_checkpoint(tmp_path, lambda: Loader(dataset(length)), limit_train_batches=2)
    stream = dataset(length).repeat().take(6 if length == "endless" else 5)  # A pass also ends with the loader's epoch.
    assert [batch for _, _, batch in seen] == [batch.tolist() for batch in stream]


@pytest.mark.parametrize("length", ["known", "unknown"])
def test_it_resumes_when_the_model_asks_for_the_number_of_steps(tmp_path, length):
    seen = check_every_checkpoint(tmp_path, lambda: Loader(dataset(length)), estimates=True, max_steps=5)
    assert seen == expected(length)[:5]


@pytest.mark.parametrize("stop", [2, BATCHES, BATCHES + 1])
@pytest.mark.parametrize("length", ["known", "unknown"])
def test_an_epoch_cut_short_by_max_steps_is_finished_on_resuming(tmp_path, length, stop):
    saver = ModelCheckpoint(tmp_path)
    first = fit(Loader(dataset(length)), max_steps=stop, callbacks=[saver], enable_checkpointing=True)
    assert first.seen + fit(Loader(dataset(length)), saver.best_model_path).seen == expected(length)


@pytest.mark.parametrize("step", range(BATCHES + 1))
@pytest.mark.parametrize("length", ["known", "unknown"])
def test_a_step_that_failed_is_taken_again(tmp_path, length, step):
    model, loader = Model(fail_at=step), Loader(dataset(length))
    with pytest.raises(ZeroDivisionError):
        fit(loader, model=model, callbacks=[OnExceptionCheckpoint(tmp_path)], enable_checkpointing=True)
    assert model.seen + fit(loader, tmp_path / "on_exception.ckpt").seen == expected(length)


def test_a_batch_that_was_only_fetched_is_not_lost_to_a_later_pass():
    loader = Loader(dataset("unknown"))
    fit(loader, max_steps=1)
    assert [batch.tolist() for batch in loader] == [batch for _, _, batch in expected("unknown")[1:BATCHES]]


def test_an_epoch_ended_by_a_hook_loses_no_fetched_batch():
    class Impatient(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.seen.append(batch.tolist())
            return -1

    seen = fit(Loader(dataset("unknown")), model=Impatient(), max_epochs=4).seen
    assert seen == [batch for _, _, batch in expected("unknown")[:4]]


def test_each_validation_sees_the_whole_set_despite_the_sanity_check():
    model = fit(Loader(dataset("known")), validation=TorchLoader(Dataset.range(4).batch(1)), max_epochs=2)
    assert model.validated == [[0], [1]] + [[0], [1], [2], [3]] * 2


def test_a_callback_that_looks_at_the_loader_takes_nothing_from_the_training():
    looks = []

    class Look(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            looks.append((trainer.train_dataloader.epoch, next(iter(trainer.train_dataloader)).tolist()))

    assert fit(Loader(dataset("unknown")), callbacks=[Look()]).seen == expected("unknown")
    assert looks[:-1] == [(epoch, batch) for epoch, _, batch in expected("unknown")[1:]]


@pytest.mark.parametrize("length", ["known", "unknown", "endless"])
def test_epochs_of_so_many_steps_resume(tmp_path, length):
    seen = check_every_checkpoint(tmp_path, lambda: Loader(dataset(length), steps_per_epoch=2))
    assert seen == [(*divmod(step, 2), batch.tolist()) for step, batch in enumerate(dataset(length).repeat().take(6))]


@pytest.mark.parametrize("length", ["known", "unknown"])
def test_a_look_before_fit_costs_no_batch_and_no_validation(length):
    loader = Loader(dataset(length))
    next(iter(loader))
    model = fit(loader, validation=[np.zeros(1)], num_sanity_val_steps=0)
    assert (model.seen, len(model.validated)) == (expected(length), EPOCHS)


def test_a_look_before_fit_keeps_a_position_that_was_set_on_purpose():
    loader = Loader(dataset("unknown"))
    loader.advance(1)
    next(iter(loader))
    assert [batch for _, _, batch in fit(loader).seen] == [batch for _, _, batch in expected("unknown")[1:]]


@pytest.mark.parametrize("as_callback", [False, True])
@pytest.mark.parametrize("length", ["known", "unknown"])
def test_the_learning_rate_finder_costs_no_batch_and_no_validation(tmp_path, length, as_callback):
    class Forget(pl.Callback):
        def on_train_start(self, trainer, model):
            model.seen.clear(), model.validated.clear()

    model, loader, search = Model(), Loader(dataset(length)), {"update_attr": False, "early_stop_threshold": None}
    callbacks = [Forget(), *[pl.callbacks.LearningRateFinder(num_training_steps=4, **search)] * as_callback]
    trainer = make_trainer(default_root_dir=tmp_path, callbacks=callbacks)
    if not as_callback:
        pl.tuner.Tuner(trainer).lr_find(model, loader, [np.zeros(1)], num_training=4, **search)
    trainer.fit(model, loader, [np.zeros(1)])
    assert (model.seen, len(model.validated)) == (expected(length), EPOCHS)


@pytest.mark.parametrize("length", ["known", "unknown"])
def test_overfit_batches_are_the_same_in_each_epoch(tmp_path, length):
    seen = check_every_checkpoint(tmp_path, lambda: Loader(dataset(length)), overfit_batches=2)
    assert seen == [(epoch, index, batch) for epoch in range(EPOCHS) for _, index, batch in expected(length)[:2]]


def test_two_loaders_each_get_their_own_state(tmp_path):
    class Pairs(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(np.concatenate([batch["a"], batch["b"]]), batch_idx)

    def run(checkpoint, **options):
        loaders = {"a": Loader(dataset("known")), "b": Loader(Dataset.range(2).shuffle(seed=1).batch(1))}
        return fit(loaders, checkpoint, Pairs(), **options).seen

    saver = SaveEverywhere(tmp_path)
    unbroken = run(None, callbacks=[saver])
    assert [batch[2] for _, _, batch in unbroken] == list(Dataset.range(2).shuffle(seed=1).repeat().take(9))
    for checkpoint, step in saver.saved:
        assert run(checkpoint) == unbroken[step:]


def test_a_data_module_that_keeps_its_loader_can_be_reloaded(tmp_path):
    class Data(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.loader = Loader(dataset("unknown"))

        def train_dataloader(self):
            return self.loader

    assert check_every_checkpoint(tmp_path, Data, reload_dataloaders_every_n_epochs=1) == expected("unknown")


def test_a_new_loader_in_the_middle_of_a_fit_is_refused():
    class Forgetful(Model):
        def train_dataloader(self):
            return Loader(dataset("known"))

    with pytest.raises(ValueError, match="keep one Loader"):
        fit(None, model=Forgetful(), reload_dataloaders_every_n_epochs=1)


def test_a_wrapped_loader_is_refused_at_the_first_save(tmp_path):
    class Doubling(Loader):
        def __iter__(self):
            for batch in super().__iter__():
                yield 2 * batch

    with pytest.raises(ckptds.CheckpointError, match="Hand the Loader itself"):
        fit(Doubling(dataset("unknown")), callbacks=[SaveEverywhere(tmp_path)])


def test_a_checkpoint_of_other_data_is_refused_even_at_an_epochs_end(tmp_path):
    saver = ModelCheckpoint(tmp_path)
    fit(Loader(dataset("known")), max_epochs=1, callbacks=[saver], enable_checkpointing=True)
    with pytest.raises(ckptds.MismatchError, match="range"):
        fit(Loader(Dataset.range(8).shuffle(seed=3).batch(2)), saver.best_model_path)


def test_a_checkpoint_without_a_state_gives_a_warning(tmp_path):
    saver = ModelCheckpoint(tmp_path)
    fit(torch.utils.data.DataLoader(range(4)), max_epochs=1, callbacks=[saver], enable_checkpointing=True)
    with pytest.warns(ckptds.CheckpointWarning, match="holds no Loader's state"):
        fit(Loader(dataset("known")), saver.best_model_path)


def test_the_package_under_its_older_name_resumes_too(tmp_path):
    old = pytest.importorskip("pytorch_lightning")
    seen = []

    class OldModel(old.LightningModule):
        def training_step(self, batch, batch_idx):
            seen.append((self.current_epoch, batch_idx, batch.tolist()))

        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.zeros(()))])

    trainer = make_trainer(old, max_steps=4)
    trainer.fit(OldModel(), Loader(dataset("unknown")))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    make_trainer(old).fit(OldModel(), Loader(dataset("unknown")), ckpt_path=tmp_path / "last.ckpt")
    assert seen == expected("unknown")

"""The Trainer on one process: each checkpoint resumes as the unbroken run went on."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import ckptds
from ckptds import Dataset

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from ckptds.integrations.huggingface import ResumeMixin, Trainer, last_checkpoint  # noqa: E402
from ckptds.integrations.torch import TorchLoader  # noqa: E402
from tests.integrations.huggingface.programs import QUIET, Model, example, examples, order, train  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def rows_of(model):
    return [row for step in model.steps for row in step]


def check_every_checkpoint(folder, ds, **options):
    unbroken = train(folder / "run", ds, **options)
    checkpoints = list((folder / "run").glob("checkpoint-*"))
    assert len(checkpoints) > 1
    for checkpoint in checkpoints:
        resumed = train(folder / "resumed", ds, checkpoint, **options)
        assert resumed.steps == unbroken.steps[int(checkpoint.name.partition("-")[2]) :], checkpoint
        assert resumed.weights() == unbroken.weights(), checkpoint
    return unbroken


@pytest.mark.parametrize("rows", [9, 11, 12])
@pytest.mark.parametrize("length", ["known", "unknown"])
def test_every_checkpoint_resumes_with_the_same_weights(tmp_path, length, rows):
    ds = examples(length, rows)
    model = check_every_checkpoint(tmp_path, ds, **({"max_steps": 6} if length == "unknown" else {}))
    assert rows_of(model) == order(ds, 2)
    assert [len(step) for step in model.steps] == [4, 4, rows - 8] * 2


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.loaded = 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.loaded += 1
        return example(index + np.random.random() / 2)


def with_transform(start=0):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"row": range(start, start + 7)})
    return rows.with_transform(lambda batch: {"row": [row + np.random.random() / 2 for row in batch["row"]]})


@pytest.mark.parametrize("make", [Augmented, with_transform])
def test_a_dataset_that_augments_at_random_resumes_without_a_warning(tmp_path, make):
    rows = rows_of(check_every_checkpoint(tmp_path, make()))
    assert sorted(map(int, rows)) == sorted(2 * [*range(7)])
    assert len(set(rows)) == 14


def test_other_rows_under_a_transform_are_refused(tmp_path):
    train(tmp_path, with_transform(), max_steps=1)
    with pytest.raises(ckptds.MismatchError):
        train(tmp_path, with_transform(1), resume=True)


def test_an_endless_stream_resumes(tmp_path):
    model = check_every_checkpoint(tmp_path, examples("endless").prefetch(2), max_steps=4, accumulation=3)
    assert rows_of(model) == order(examples(), 3)[:24]


@pytest.mark.parametrize("saving", ["steps", "epoch"])
@pytest.mark.parametrize("length", ["known", "unknown"])
def test_checkpoints_around_an_epochs_evaluation_resume(tmp_path, length, saving):
    options = {"save_strategy": saving, "eval_strategy": "epoch", "trainer": {"eval_dataset": examples(length, 3)}}
    check_every_checkpoint(tmp_path, examples(length, 7), max_steps=4, **options)


def test_drop_last_leaves_out_the_short_step(tmp_path):
    model = check_every_checkpoint(tmp_path, examples(), dataloader_drop_last=True)
    assert rows_of(model) == order(examples().take(8), 2)


def test_a_resume_makes_none_of_the_examples_before_it(tmp_path):
    made = []
    ds = Dataset.range(400).map(lambda row: made.append(row) or example(row))
    train(tmp_path, ds, rows=50, max_steps=4)
    made.clear()
    train(tmp_path, ds, tmp_path / "checkpoint-3", rows=50, max_steps=4)
    assert [row for row in made if row >= 100] == list(range(300, 400))  # A restore may check the first step's values.


def test_a_function_that_now_gives_other_examples_is_warned_of_unless_verify_is_off(tmp_path):
    class Tokenizer:
        shift = np.zeros(1, int)

    tokenizer = Tokenizer()
    ds = Dataset.range(12).shuffle().map(lambda row, tool=tokenizer: example(row + int(vars(type(tool))["shift"][0])))
    train(tmp_path, ds)
    Tokenizer.shift += 1
    with pytest.warns(ckptds.CheckpointWarning):
        train(tmp_path / "x", ds, tmp_path / "checkpoint-4")
    train(tmp_path / "x", ds, tmp_path / "checkpoint-4", trainer={"verify": False})


def test_the_step_may_be_divided_differently_but_another_size_needs_adapt(tmp_path):
    ds, first = examples(rows=12), tmp_path / "checkpoint-1"
    train(tmp_path, ds)
    assert rows_of(train(tmp_path / "x", ds, first, rows=1, accumulation=4)) == order(ds, 2)[4:]
    with pytest.raises(ckptds.MismatchError, match="gradient_accumulation_steps"):
        train(tmp_path / "x", ds, first, rows=1)
    assert rows_of(train(tmp_path / "x", ds, first, rows=1, trainer={"adapt": True})) == order(ds, 2)[4:]
    assert train(tmp_path / "x", ds, first, rows=1, ignore_data_skip=True).steps[0] == order(ds, 1)[:2]


@pytest.mark.parametrize("step", [1, 3, 4])
@pytest.mark.parametrize("size", [{"rows": 4}, {"accumulation": 4}, {"accumulation": 1}], ids=str)
def test_another_step_size_trains_on_all_that_is_left(tmp_path, size, step):
    ds, seen = examples(), 11 * (step // 3) + 4 * (step % 3)
    train(tmp_path, ds)
    options = {"trainer": {"adapt": True}, **size}
    adapted = train(tmp_path / "x", ds, tmp_path / f"checkpoint-{step}", **options)
    assert rows_of(adapted) == order(ds, 2)[seen:]
    assert train(tmp_path / "y", ds, tmp_path / f"x/checkpoint-{step + 1}", **size).steps == adapted.steps[1:]
    counted = train(tmp_path / "z", ds, tmp_path / f"checkpoint-{step}", max_steps=9, save_strategy="no", **options)
    assert len(counted.steps) == 9 - step and rows_of(counted) == order(ds, 6)[seen:][: len(rows_of(counted))]


@pytest.mark.parametrize("saving", [{}, {"save_strategy": "epoch"}, {"eval_on_start": True}], ids=str)
def test_a_scheduler_that_follows_each_epochs_evaluation_resumes(tmp_path, saving):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss", "eval_strategy": "epoch"}
    plateau |= {"lr_scheduler_kwargs": {"patience": 0, "mode": "max"}, "trainer": {"eval_dataset": examples(rows=3)}}
    check_every_checkpoint(tmp_path, examples(rows=7), num_train_epochs=4, **saving, **plateau)


@pytest.mark.parametrize("eval_on_start", [False, True])
def test_a_resumed_run_stops_early_where_the_unbroken_one_did(tmp_path, eval_on_start):
    options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True}
    options |= {"trainer": {"eval_dataset": examples(rows=3)}, "eval_on_start": eval_on_start}

    def patient(evaluations):
        return {"callbacks": lambda _: [transformers.EarlyStoppingCallback(evaluations, 100)]}

    assert len(check_every_checkpoint(tmp_path, examples(), **options, **patient(3)).steps) == 4
    assert len(train(tmp_path / "run", examples(), True, **options, **patient(4)).steps) == 1


def test_a_run_that_has_started_its_data_again_resumes_exactly(tmp_path):
    train(tmp_path, examples(), num_train_epochs=3)
    options = {"ds": examples(), "num_train_epochs": 3}
    again = train(tmp_path / "x", resume=tmp_path / "checkpoint-4", ignore_data_skip=True, **options)
    assert train(tmp_path / "y", resume=tmp_path / "x/checkpoint-5", **options).steps == again.steps[1:]


def test_another_base_may_choose_the_checkpoint(tmp_path):
    class Choosing(transformers.Trainer):
        def train(self, *arguments, **named):
            return super().train(str(tmp_path / "checkpoint-1"))

    class Both(ResumeMixin, Choosing):
        pass

    train(tmp_path, examples())
    sizes = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(str(tmp_path), **sizes, **QUIET)
    Both(model := Model(), arguments, train_dataset=examples()).train()
    assert [row for batch in model.seen for row in batch] == order(examples(), 2)[4:]


def test_a_checkpoint_that_a_kill_cut_short_is_passed_over(tmp_path):
    unbroken = train(tmp_path, examples())
    (tmp_path / "checkpoint-6/trainer_state.json").unlink()
    (tmp_path / "checkpoint-5/trainer_state.json").write_text('{"best')
    assert last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")
    assert train(tmp_path, examples(), True).weights() == unbroken.weights()
    with pytest.raises(ValueError, match="last_checkpoint"):
        train(tmp_path / "new", examples(), True)


def test_a_step_that_is_saved_twice_outlasts_a_kill_in_the_second_write(tmp_path):
    def saving_twice(kills):
        def callbacks(trainer):
            def save_scaler(folder):
                if Path(folder).name == "checkpoint-3" and next(writes) == 2 and kills:
                    Path(folder, "optimizer.pt").write_bytes(b"PK")
                    raise KeyboardInterrupt

            trainer._save_scaler, writes = save_scaler, itertools.count(1)
            return [SaveAtAnEpochsEnd()]

        return {"callbacks": callbacks, "save_total_limit": 1}

    class SaveAtAnEpochsEnd(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **named):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "notes.txt").touch()
            control.should_save = True

    unbroken = train(tmp_path / "unbroken", examples(), **saving_twice(False))
    assert [path.name for path in (tmp_path / "unbroken").iterdir()] == ["checkpoint-6"]
    assert (tmp_path / "unbroken/checkpoint-6/notes.txt").exists()
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, examples(), **saving_twice(True))
    resumed = train(tmp_path, examples(), last_checkpoint(tmp_path))
    assert (resumed.steps, resumed.weights()) == (unbroken.steps[3:], unbroken.weights())
    assert not list(tmp_path.glob("_*"))
    assert (tmp_path / "checkpoint-3/optimizer.pt").stat().st_size > 2  # It may be the best, and so be loaded later.


def test_a_checkpoint_of_the_plain_trainer_resumes_by_its_steps_with_a_warning(tmp_path):
    unbroken = train(tmp_path, examples())
    (tmp_path / "checkpoint-4/ckptds.state").unlink()
    with pytest.warns(ckptds.CheckpointWarning, match="skips 4 steps"):
        assert train(tmp_path, examples(), tmp_path / "checkpoint-4").steps == unbroken.steps[4:]


def test_a_checkpoint_from_inside_a_step_takes_that_step_again_with_the_same_draws(tmp_path):
    class SaveAsOnSigterm(transformers.TrainerCallback):
        def __init__(self, trainer):
            self.trainer = trainer

        def on_pre_optimizer_step(self, args, state, control, **named):
            if state.global_step:
                self.trainer._save_checkpoint(self.trainer.model, trial=None)

    options = {"save_strategy": "no", "callbacks": lambda trainer: [SaveAsOnSigterm(trainer)]}
    unbroken = check_every_checkpoint(tmp_path, examples(), **options)
    assert unbroken.weights() == train(tmp_path / "unsaved", examples(), save_strategy="no").weights()
    train(tmp_path / "again", examples(), tmp_path / "run/checkpoint-1", **options)
    assert train(tmp_path / "x", examples(), tmp_path / "again/checkpoint-1").weights() == unbroken.weights()


def test_a_callback_that_looks_at_the_batches_takes_none(tmp_path):
    looks = []

    class Look(transformers.TrainerCallback):
        def on_step_end(self, *arguments, train_dataloader, **named):
            looks.append(next(iter(train_dataloader))["row"].tolist())

    model = train(tmp_path, examples(), trainer={"callbacks": [Look()]})
    assert rows_of(model) == order(examples(), 2)
    assert looks[:-1] == [step[:2] for step in model.steps[1:]]


def test_a_datasets_dataset_is_shuffled_and_resumes(tmp_path):
    table = pytest.importorskip("datasets").Dataset.from_list([example(row) for row in range(7)])
    rows = rows_of(check_every_checkpoint(tmp_path, table))
    assert sorted(rows[:7]) == sorted(rows[7:]) == list(range(7)) and rows[:7] != rows[7:]
    with pytest.raises(TypeError, match="from_stateful"):
        train(tmp_path, table.to_iterable_dataset(), max_steps=1)


@pytest.mark.parametrize("seed", [None, 3])
def test_the_masks_of_a_masked_language_model_resume(tmp_path, seed):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    ds = Dataset.from_sequence(["a b c d e f g h"] * 6).map(lambda text: dict(tokenizer(text)))

    def run(resume):
        class Noting(Trainer):
            def training_step(self, model, inputs, *arguments):
                masked.append(inputs["input_ids"].tolist())
                return super().training_step(model, inputs, *arguments)

        transformers.set_seed(0)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        model, masked = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(words), **sizes)), []
        options = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "save_steps": 2} | QUIET
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=seed)
        Noting(model, transformers.TrainingArguments(str(tmp_path), **options), collator, ds).train(resume)
        return masked, [each.tolist() for each in model.parameters()]

    masked, weights = run(None)
    assert len(set(map(str, masked))) == 6
    assert run(str(tmp_path / "checkpoint-2")) == (masked[2:], weights)


def test_what_cannot_be_honoured_is_refused(tmp_path):
    class OwnOrder(transformers.Trainer):
        def _get_train_sampler(self): ...

    with pytest.raises(TypeError, match=r"OwnOrder\._get_train_sampler"):
        type("Mixed", (ResumeMixin, OwnOrder), {})(Model())
    with pytest.raises(ValueError, match="leave distribute out"):
        train(tmp_path, examples().batch(2).distribute(1, 0))
    with pytest.raises(ValueError, match="bucket_by_sequence_length"):
        train(tmp_path, examples(), train_sampling_strategy="group_by_length")
    with pytest.raises(ValueError, match="must end"):
        train(tmp_path, examples(), eval_strategy="epoch", trainer={"eval_dataset": examples("endless")})
    with pytest.raises(ValueError, match="split_batches"):
        train(tmp_path, examples(), accelerator_config={"split_batches": True})


def test_a_subclass_that_makes_its_own_batches_is_warned(tmp_path):
    class Overriding(Trainer):
        def get_train_dataloader(self):
            return list(super().get_train_dataloader())

    trainer = Overriding(Model(), transformers.TrainingArguments(str(tmp_path), **QUIET), train_dataset=examples())
    with pytest.warns(ckptds.CheckpointWarning, match="neither kept nor saved"):
        trainer.train()


def test_the_mixin_after_its_base_is_refused():
    with pytest.raises(TypeError, match="ResumeMixin first"):
        type("Wrong", (transformers.Trainer, ResumeMixin), {})


def test_a_plain_trainer_that_is_given_a_loader_warns_and_names_the_integration(tmp_path):
    class Overriding(transformers.Trainer):
        def get_train_dataloader(self):
            return TorchLoader(Dataset.range(4).shuffle().map(lambda row: {"row": row}).batch(2))

    arguments = transformers.TrainingArguments(str(tmp_path), save_steps=1, num_train_epochs=2, **QUIET)
    for resume in (None, str(tmp_path / "checkpoint-2")):
        with pytest.warns(ckptds.CheckpointWarning, match="ckptds.integrations.huggingface.Trainer"):
            Overriding(Model(), arguments).train(resume)
    with pytest.raises(ckptds.CheckpointError, match=r"ckptds\.integrations\.huggingface\.Trainer"):
        Overriding(Model(), arguments).train(str(tmp_path / "checkpoint-1"))


def test_data_stats_has_the_stages_and_the_sources(tmp_path):
    arguments = transformers.TrainingArguments(str(tmp_path), max_steps=3, per_device_train_batch_size=2, **QUIET)
    ds = Dataset.sample_from_datasets({"only": Dataset.range(4).repeat().map(example)})
    trainer = Trainer(Model(), arguments, train_dataset=ds, profile=True)
    with pytest.raises(RuntimeError, match="during or after train"):
        trainer.data_stats()
    trainer.train()
    assert trainer.data_stats().sources["only"][:3] == (6, None, 1.5)
    assert [stage.elements >= 6 for stage in trainer.data_stats() if stage.name == "map(example)"] == [True]

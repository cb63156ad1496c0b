"""Small training programs, which the tests run in their own process and as one of two ranks."""

import json
import os
import random
import sys
import warnings

import accelerate
import numpy as np
import torch
import transformers

import ckptds
from ckptds import Dataset
from ckptds.integrations.huggingface import Trainer, prepare

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}


class Model(torch.nn.Module):
    """Notes the rows of each batch that it is trained on."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
        self.seen = []

    def forward(self, row, noise=0.0, labels=None):
        if self.training:
            self.seen.append(row.tolist())
        return {"loss": self.layers(row[:, None] / 10 + noise).square().mean()}

    def weights(self):
        return [each.tolist() for each in self.parameters()]


def noisy_collator(examples):
    noise = random.random() + np.random.random() + torch.rand(())
    return transformers.default_data_collator(examples) | {"noise": noise}


def example(row):
    return {"row": row, "labels": 0, "unused": "text"}


def examples(length="known", rows=11):
    ds = Dataset.range(rows).shuffle(seed=5).map(example)
    return {"known": ds, "unknown": ds.filter(lambda _: True), "endless": ds.repeat()}[length]


def order(ds, epochs):
    return [each["row"] for epoch in range(epochs) for each in ds.iterator(epoch=epoch)]


def train(folder, ds, resume=None, rows=2, accumulation=2, trainer=None, callbacks=lambda trainer: [], **options):
    """The model after a run, with `steps`: the rows that this rank gave each optimizer step."""

    class NoteSteps(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **named):
            model.steps.append([row for batch in model.seen for row in batch])
            model.seen.clear()

    sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation}
    arguments = {"learning_rate": 0.05, "num_train_epochs": 2, "save_steps": 1} | sizes | QUIET | options
    model = Model()
    model.steps = []
    trainer = Trainer(
        model, transformers.TrainingArguments(str(folder), **arguments), noisy_collator, ds, **trainer or {}
    )
    for callback in callbacks(trainer):
        trainer.add_callback(callback)
    trainer.add_callback(NoteSteps())
    trainer.train(resume_from_checkpoint=resume and (resume is True or str(resume)))
    return model


def global_batches():
    return Dataset.range(20).shuffle(seed=5).batch(4)


def accelerate_loop(folder, resume=None):
    """Two epochs of five batches, two to a step, with a checkpoint after each step."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    plain = Model()
    model, optimizer = accelerator.prepare(plain, torch.optim.Adam(plain.parameters(), 0.05))
    loader = prepare(accelerator, global_batches())
    if resume:
        accelerator.load_state(str(resume))
    for epoch in range(loader.epoch, 2):
        for index, batch in enumerate(loader, loader.position):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                accelerator.save_state(f"{folder}/{5 * epoch + index + 1}")
    accelerator.wait_for_everyone()
    return plain


def run_rank(folder):
    """All that the tests ask of two ranks, since starting them takes longer than any of it."""
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    found = {}

    def note(name, model):
        found[name] = {"steps": getattr(model, "steps", model.seen), "weights": model.weights()}

    for length in ("known", "unknown"):
        options = {"ds": examples(length, 19), "max_steps": 6}
        note(length, train(f"{folder}/{length}", **options))
        for step in (1, 3, 4):
            note(f"{length} {step}", train(f"{folder}/x", resume=f"{folder}/{length}/checkpoint-{step}", **options))
    note("from one", train(f"{folder}/x", examples(rows=19), f"{folder}/one/checkpoint-1"))
    note("odd", train(f"{folder}/x", examples(rows=9), num_train_epochs=1))
    note("loop", accelerate_loop(f"{folder}/loop"))
    for batch in (2, 5):
        note(f"loop {batch}", accelerate_loop(f"{folder}/y", f"{folder}/loop/{batch}"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accelerate.Accelerator(cpu=True).prepare(ckptds.Loader(global_batches()))
    found["warnings"] = [str(each.message) for each in caught if each.category is ckptds.CheckpointWarning]
    with open(f"{folder}/rank{rank}.json", "w") as file:
        json.dump(found, file)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("error", ckptds.CheckpointWarning)
    run_rank(sys.argv[1])

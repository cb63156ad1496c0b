"""TRL's SFTTrainer with ResumeMixin, against what SFTTrainer itself makes of the same examples."""

import pytest

from ckptds import Dataset

trl = pytest.importorskip("trl")

import datasets  # noqa: E402
import transformers  # noqa: E402

from ckptds.integrations.huggingface import ResumeMixin  # noqa: E402
from tests.integrations.huggingface.programs import QUIET  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }} [SEP] "
    "{% endgeneration %}{% else %}{{ m.content }} [SEP] {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
LETTERS = "abcdefg"
FORMS = {
    "text": lambda ask, answer: {"text": f"{ask} {answer}"},
    "completion": lambda ask, answer: {"prompt": f"{ask} ", "completion": answer},
    "chat": lambda ask, answer: {
        "messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": answer}]
    },
}


class Resuming(ResumeMixin, trl.SFTTrainer):
    pass


def rows(form):
    return [FORMS[form](letter, " ".join(LETTERS[: 1 + index])) for index, letter in enumerate(LETTERS)]


def run(folder, ds, resume=None, kind=Resuming, held_out=None, **options):
    """The batches of a run, and the weights at its end."""

    class Noting(kind):
        def training_step(self, model, inputs, *arguments):
            batches.append({name: inputs[name].tolist() for name in ("input_ids", "labels")})
            return super().training_step(model, inputs, *arguments)

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "user", "assistant", *LETTERS]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.BertTokenizer(vocabulary, eos_token="[SEP]", chat_template=TEMPLATE)
    transformers.set_seed(0)
    sizes = {"vocab_size": len(words), "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 2, "eos_token_id": 3}
    model, batches = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), []
    steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2, "save_steps": 1}
    light = {"bf16": False, "gradient_checkpointing": False, "max_length": 9, "pad_to_multiple_of": None}
    arguments = trl.SFTConfig(str(folder), **steps | light | QUIET | options)
    trainer = Noting(model, arguments, None, ds, held_out, processing_class=tokenizer)
    trainer.train(resume and str(resume))
    if held_out is not None:
        assert trainer.evaluate()["eval_loss"] == trainer.evaluate(held_out)["eval_loss"] > 0
    return batches, [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize("form", FORMS)
def test_examples_become_the_batches_that_trl_makes(tmp_path, form):
    options = {"train_sampling_strategy": "sequential", "assistant_only_loss": form == "chat", "save_strategy": "no"}
    theirs, _ = run(tmp_path, datasets.Dataset.from_list(rows(form)), kind=trl.SFTTrainer, **options)
    ours, _ = run(tmp_path, Dataset.from_sequence(rows(form)), **options)
    assert ours == theirs and len(ours) == 8


@pytest.mark.parametrize("source", ["known", "unknown", "packed table"])
def test_it_resumes_with_the_same_weights(tmp_path, source):
    known = Dataset.from_sequence(rows("chat")).shuffle(seed=1)
    ds, options = {
        "known": (known, {"held_out": known}),
        "unknown": (known.filter(lambda _: True), {"max_steps": 4}),
        "packed table": (datasets.Dataset.from_list(rows("chat")), {"packing": True, "packing_strategy": "wrapped"}),
    }[source]
    batches, weights = run(tmp_path, ds, **options)
    for step in (1, 2):
        rest, resumed = run(tmp_path / "resumed", ds, tmp_path / f"checkpoint-{step}", **options)
        assert resumed == weights
        assert 0 < len(rest) < len(batches) and rest == batches[-len(rest) :]


@pytest.mark.parametrize(("option", "advice"), [("packing", "pack"), ("shuffle_dataset", r"shuffle\(\)")])
def test_what_trl_cannot_do_to_a_pipeline_is_refused(tmp_path, option, advice):
    with pytest.raises(ValueError, match=advice):
        run(tmp_path, Dataset.from_sequence(rows("text")), **{option: True})

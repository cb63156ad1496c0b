"""Fine-tune a tiny chat model under the Hugging Face `Trainer`. Kill it, run it again, and it goes on exactly.

    python examples/chat_finetune.py                     # learns sums from made-up conversations
    python examples/chat_finetune.py chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --output chat-run

Each line of the file is {"messages": [{"role": ..., "content": ...}, ...]}. However often a run is killed, it ends with
the same weights, bit for bit. It needs ckptds[huggingface], and downloads a tokenizer from the hub.
"""

import argparse
import functools
import hashlib

import transformers

import ckptds
from ckptds.integrations.huggingface import Trainer, last_checkpoint

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 256
NO_LOSS = -100


def made_up_chat(number):
    a, b = divmod(number, 10)
    turns = ["You add.", f"What is {a} + {b}?", f"It is {a + b}.", "And one more?", f"That makes {a + b + 1}."]
    roles = ["system", "user", "assistant", "user", "assistant"][: 5 if number % 3 else 3]
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]}


def tokenize(tokenizer, chat):
    """The conversation under the tokenizer's chat template, with a loss on what the assistant says alone."""

    def tokens(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]

    messages = chat["messages"]
    input_ids = tokens(messages)
    labels = [NO_LOSS] * len(input_ids)
    for turn, message in enumerate(messages):
        if turn and message["role"] == "assistant":
            start, stop = len(tokens(messages[:turn], add_generation_prompt=True)), len(tokens(messages[: turn + 1]))
            labels[start:stop] = input_ids[start:stop]
    return {"input_ids": input_ids[:MAX_LENGTH], "labels": labels[:MAX_LENGTH]}


def has_a_loss(example):
    return any(label != NO_LOSS for label in example["labels"])


def tiny_model(tokenizer):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": MAX_LENGTH, "vocab_size": len(tokenizer)}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **ends))  # It has dropout.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", help="JSONL files of conversations")
    parser.add_argument("--model", help="a chat model on the hub or in a folder (default: a tiny, untrained one)")
    parser.add_argument("--output", default="chat-finetune", help="the folder for checkpoints")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model or TOKENIZER)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model) if options.model else tiny_model(tokenizer)

    chats = ckptds.read_jsonl(options.files) if options.files else ckptds.Dataset.range(50).map(made_up_chat)
    examples = chats.shuffle(1000, seed=0).map(functools.partial(tokenize, tokenizer)).filter(has_a_loss)

    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=2e-5 if options.model else 2e-2,
        logging_steps=5,
        save_steps=5,
        save_total_limit=2,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=NO_LOSS)
    trainer = Trainer(model, arguments, data_collator=collator, train_dataset=examples)
    trainer.train(resume_from_checkpoint=last_checkpoint(options.output))

    digest = hashlib.sha256()
    for weights in model.parameters():
        digest.update(weights.detach().float().cpu().numpy().tobytes())
    print(f"step {trainer.state.global_step}, weights {digest.hexdigest()[:16]}")


if __name__ == "__main__":
    main()

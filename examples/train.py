"""Train a small byte-level language model. Stop it however you like, run it again, and it goes on exactly.

    python examples/train.py                # learns from Python's standard library
    python examples/train.py book.txt --steps 5000 --checkpoints book-run

However often a run is stopped or killed, it ends with the same weights, bit for bit. It needs ckptds[examples].
"""

import argparse
import hashlib
import os
import signal
import sys
import sysconfig
from pathlib import Path

# The model is too small to gain from threads, and with one its sums do not depend on the number of cores.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", VECLIB_MAXIMUM_THREADS="1")

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tqdm import tqdm

import ckptds

CONTEXT, EMBEDDING, HIDDEN = 8, 16, 128  # The model guesses each byte from the CONTEXT bytes before it.


# The data


def make_dataset(files, encoding):
    """Batches of 16 rows of 48 bytes, without end, in a new order on each pass."""
    lines = ckptds.read_lines(files, encoding=encoding)
    return lines.shuffle(10_000, seed=0).repeat().map(to_bytes).pack(48).batch(16)


def to_bytes(line):
    return np.frombuffer(f"{line}\n".encode(), np.uint8)


def standard_library():
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [path for path in sources if path.read_bytes().isascii()]  # Not all of the others are UTF-8.


# The model: one hidden layer, trained with RMSProp


def new_model():
    """Everything that training changes. It is plain arrays and numbers, so a checkpoint can hold it."""
    rng = np.random.default_rng(0)
    shapes = {"embed": (256, EMBEDDING), "hidden": (CONTEXT * EMBEDDING, HIDDEN), "output": (HIDDEN, 256)}
    weights = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return {"weights": weights, "variances": {name: np.zeros_like(w) for name, w in weights.items()}, "loss": None}


def loss_and_gradients(weights, batch):
    windows = sliding_window_view(batch, CONTEXT + 1, axis=1).reshape(-1, CONTEXT + 1)
    context, answers = windows[:, :-1], (np.arange(len(windows)), windows[:, -1])
    inputs = weights["embed"][context].reshape(len(windows), -1)
    hidden = np.tanh(inputs @ weights["hidden"])
    logits = hidden @ weights["output"]
    chances = np.exp(logits - logits.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    loss = float(-np.log(chances[answers] + 1e-30).mean())

    chances[answers] -= 1
    d_logits = chances / len(windows)
    d_hidden = d_logits @ weights["output"].T * (1 - hidden**2)
    d_embed = np.zeros_like(weights["embed"])
    np.add.at(d_embed, context, (d_hidden @ weights["hidden"].T).reshape(-1, CONTEXT, EMBEDDING))
    return loss, {"embed": d_embed, "hidden": inputs.T @ d_hidden, "output": hidden.T @ d_logits}


def train_step(model, batch):
    loss, gradients = loss_and_gradients(model["weights"], batch)
    for name, gradient in gradients.items():
        variance = model["variances"][name]
        variance += 0.05 * (gradient**2 - variance)
        model["weights"][name] -= 0.003 * gradient / (np.sqrt(variance) + 1e-6)
    model["loss"] = loss if model["loss"] is None else 0.95 * model["loss"] + 0.05 * loss


# The run


def train(dataset, steps, checkpoints, save_every):
    signals = []  # A signal only leaves a note here, so that the step in hand is finished first.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))

    batches = iter(dataset)
    store = ckptds.CheckpointStore(checkpoints)
    if checkpoint := store.restore(batches):  # This moves `batches` to where the saved run stood.
        step, model = checkpoint.step, checkpoint.extra
        print(f"{'Resuming' if step < steps else 'Already finished'} at step {step}, from {checkpoint.path}")
    else:
        step, model = 0, new_model()
        print(f"Starting at step 0, with checkpoints in {store.directory}")

    with tqdm(initial=step, total=steps, unit="step", leave=False, disable=True if step >= steps else None) as bar:
        while step < steps:
            train_step(model, batches.get_next())
            step += 1
            stop = bool(signals) and step < steps
            if stop or step == steps or step % save_every == 0:
                store.save(step, batches, extra=model)  # One atomic file, with both the position and the model.
            if step == 1 or step % 200 == 0:
                bar.write(f"step {step:>5}  loss {model['loss']:.3f}")
            bar.set_postfix_str(f"loss {model['loss']:.3f}", refresh=False)
            bar.update()
            if stop:
                bar.write(f"Stopped and saved at step {step}. Run the same command again to go on.")
                return 128 + signals[0]

    digest = hashlib.sha256(b"".join(w.tobytes() for w in model["weights"].values())).hexdigest()
    print(f"Done: {step} steps, loss {model['loss']:.3f}, weights {digest[:16]}")
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", help="text files (default: Python's standard library)")
    parser.add_argument("--encoding", default="utf-8", help="of the files (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=2000, metavar="N", help="steps in all (default: %(default)s)")
    parser.add_argument("--checkpoints", default="checkpoints", metavar="DIR", help="(default: %(default)s)")
    parser.add_argument("--save-every", type=int, default=50, metavar="N", help="(default: %(default)s steps)")
    args = parser.parse_args()
    if min(args.steps, args.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")
    sys.stdout.reconfigure(line_buffering=True)
    try:
        dataset = make_dataset(args.files or standard_library(), args.encoding)
        return train(dataset, args.steps, args.checkpoints, args.save_every)
    except ckptds.OutOfRangeError:  # Repeating ends only if there is nothing to repeat.
        return f"error: nothing to train on, since there is no text in {', '.join(args.files)}"
    except ckptds.MismatchError as error:
        return f"error: {args.checkpoints} holds a run on other data, so choose other --checkpoints ({error})"
    except (OSError, ValueError) as error:
        return f"error: {error}"


if __name__ == "__main__":
    sys.exit(main())

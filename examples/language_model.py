"""Trains a byte-level LSTM language model on a file, scores it on held-out text and samples it.

Each batch is sharded over all the devices there are, those of other processes included.
"""

import argparse
import contextlib
import os
import re
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from numpy.lib.stride_tricks import sliding_window_view
from rich.progress import Progress, TextColumn

import jaxops
from jaxops.nnx import RNN

VOCABULARY = 256
EMBEDDING = 32
HIDDEN = 256

STEPS = 800
STEPS_PER_ROUND = 10  # A round is one jitted loop, followed by a check on the validation text.
BATCH = 32
TRAINING_WINDOW = 64
LEARNING_RATE = 1e-2

MIN_BYTES = 1000
MAX_BYTES = 100_000_000
MAX_VALIDATION_BYTES = 4096
MAX_HELD_OUT_BYTES = 65_536
SCORING_WINDOW = 256

PROMPT_BYTES = 32
SAMPLE_BYTES = 400
TEMPERATURE = 0.7

Bytes = jax.Array | np.ndarray
Carry = tuple[jax.Array, jax.Array]


class LanguageModel(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        unit_normal = nnx.initializers.normal(1.0)
        self.embed = nnx.Embed(VOCABULARY, EMBEDDING, embedding_init=unit_normal, rngs=rngs)
        # A plain Flax model has nnx.RNN here, and differs in nothing else.
        self.rnn = RNN(nnx.OptimizedLSTMCell(EMBEDDING, HIDDEN, rngs=rngs), time_major=True)
        self.head = nnx.Linear(HIDDEN, VOCABULARY, rngs=rngs)

    def __call__(self, text: Bytes, carry: Carry | None = None) -> tuple[Carry, jax.Array]:
        """Maps bytes [time, batch] to the last carry and the logits of each next byte."""
        embedded = self.embed(jnp.asarray(text, jnp.int32))
        last_carry, hidden = self.rnn(embedded, initial_carry=carry, return_carry=True)
        return last_carry, self.head(hidden)


TrainingState = tuple[LanguageModel, nnx.Optimizer, jax.Array]


def read_text(path: Path | None) -> np.ndarray:
    """The file's bytes, or the standard library's documentation. Exits on a bad file."""
    if path is None:
        return np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    if len(data) < MIN_BYTES:
        problem = f"too short ({len(data)} bytes)" if data else "empty"
        sys.exit(f"{path} is {problem}: training needs at least {MIN_BYTES} bytes.")
    return np.frombuffer(data, np.uint8)


def split_text(text: np.ndarray) -> list[np.ndarray]:
    """Cuts the text into its training, validation and held-out parts, in that order."""
    held_out_start = len(text) - min(len(text) // 10, MAX_HELD_OUT_BYTES)
    validation_start = held_out_start - min(len(text) // 20, MAX_VALIDATION_BYTES)
    return np.split(text, [validation_start, held_out_start])


def scoring_windows(text: np.ndarray) -> np.ndarray:
    """Columns [time, batch] of consecutive text, each starting on the last byte of another."""
    length = min(SCORING_WINDOW, len(text) - 1)
    return sliding_window_view(text, length + 1)[::length].T


def random_batches(text: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A batch of random windows for each step of a round: [steps, time, batch]."""
    windows = sliding_window_view(text, TRAINING_WINDOW + 1)
    return windows[rng.integers(len(windows), size=(STEPS_PER_ROUND, BATCH))].swapaxes(1, 2)


def bigram_bits_per_byte(training: np.ndarray, windows: np.ndarray) -> float:
    """The score of a bigram model that backs off to byte frequencies (Witten-Bell smoothing)."""
    pairs = training[:-1].astype(np.uint16) * VOCABULARY + training[1:]
    counts = np.bincount(pairs, minlength=VOCABULARY**2).reshape(VOCABULARY, VOCABULARY)
    frequencies = (counts.sum(axis=0) + 1) / (counts.sum() + VOCABULARY)
    followers = np.count_nonzero(counts, axis=1, keepdims=True).clip(min=1)
    smoothed = counts + followers * frequencies
    probabilities = smoothed / smoothed.sum(axis=1, keepdims=True)
    return float(-np.log2(probabilities[windows[:-1], windows[1:]]).mean())


def shard_over_devices(windows: Bytes) -> jax.Array:
    """Shards `windows` [time, batch], padding the batch to a multiple of the device count."""
    devices = jax.sharding.get_abstract_mesh().shape["batch"]
    padded = jnp.pad(windows, ((0, 0), (0, -windows.shape[1] % devices)))
    return jax.lax.with_sharding_constraint(padded, jax.P(None, "batch"))


@nnx.jit
def bits_per_byte(model: LanguageModel, windows: Bytes) -> jax.Array:
    padded = shard_over_devices(windows).astype(jnp.int32)
    _, logits = model(padded[:-1])
    nats = optax.softmax_cross_entropy_with_integer_labels(logits, padded[1:]).mean(axis=0)
    return nats.mean(where=jnp.arange(len(nats)) < windows.shape[1]) / jnp.log(2)


@nnx.jit
def train_round(
    model: LanguageModel, optimizer: nnx.Optimizer, batches: Bytes, steps: int
) -> jax.Array:
    """Trains on the first `steps` batches and returns the last loss. Any count compiles once."""

    def step(index: int, state: TrainingState) -> TrainingState:
        model, optimizer, _ = state
        loss, gradients = nnx.value_and_grad(bits_per_byte)(model, batches[index])
        optimizer.update(model, gradients)
        return model, optimizer, loss

    _, _, loss = nnx.fori_loop(0, steps, step, (model, optimizer, jnp.zeros(())))
    return loss


def train(
    model: LanguageModel, training: np.ndarray, validation: np.ndarray, steps: int
) -> LanguageModel:
    """Returns the model as it was at its best validation score: a short text soon overfits."""
    schedule = optax.cosine_decay_schedule(LEARNING_RATE, steps, alpha=0.05)
    update_rule = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    optimizer = nnx.Optimizer(model, update_rule, wrt=nnx.Param)
    rng = np.random.default_rng(0)  # Every process draws the same batches, and takes its shard.
    best_model, best_bits = model, np.inf
    seconds = rate = 0.0

    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[status]}")) as progress:
        bar = progress.add_task("Training", total=steps, status="compiling")
        train_round(model, optimizer, random_batches(training, rng), 0)  # Compiles, off the clock.
        for done in range(0, steps, STEPS_PER_ROUND):
            count = min(STEPS_PER_ROUND, steps - done)
            start = time.perf_counter()
            loss = float(train_round(model, optimizer, random_batches(training, rng), count))
            seconds += time.perf_counter() - start
            rate = (done + count) * BATCH * TRAINING_WINDOW / seconds
            progress.update(bar, advance=count, status=f"loss {loss:.2f}, {rate:,.0f} bytes/s")

            bits = float(bits_per_byte(model, scoring_windows(validation)))
            if bits < best_bits:
                best_model, best_bits = nnx.clone(model), bits

    print(f"Trained for {steps} steps at {rate:,.0f} bytes per second")
    return best_model


@nnx.jit
def sample(model: LanguageModel, prompt: Bytes, key: jax.Array) -> jax.Array:
    """The bytes with which the model continues `prompt`."""

    def step(
        state: tuple[Carry, jax.Array], key: jax.Array
    ) -> tuple[tuple[Carry, jax.Array], jax.Array]:
        carry, logits = state
        byte = jax.random.categorical(key, logits / TEMPERATURE)
        return model(byte, carry), byte

    carry, logits = model(prompt[:, None])
    _, text = jax.lax.scan(step, (carry, logits[-1:]), jax.random.split(key, SAMPLE_BYTES))
    return text.ravel().astype(jnp.uint8)


def printable(text: np.ndarray) -> str:
    """The bytes as text that any terminal shows safely, whatever the file's encoding was."""
    characters = text.tobytes().decode(errors="replace")
    shown = "".join(c for c in characters if c.isprintable() or c in "\n\t")
    return shown.encode(sys.stdout.encoding, errors="replace").decode(sys.stdout.encoding)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text_file",
        metavar="TEXT_FILE",
        nargs="?",
        type=Path,
        help=f"any file, of which the first {MAX_BYTES:,} bytes are used "
        "(default: the standard library's documentation)",
    )
    parser.add_argument(
        "--steps",
        metavar="N",
        type=int,
        default=STEPS,
        help="training steps (default: %(default)s)",
    )
    group = parser.add_argument_group("several processes, each given the same text and steps")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 will listen")
    group.add_argument("--processes", metavar="N", type=int, help="how many there are")
    group.add_argument("--process-id", metavar="I", type=int, help="which one this is, from 0")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, not {arguments.steps}")
    cluster = arguments.coordinator, arguments.processes, arguments.process_id
    if cluster != (None, None, None):
        if None in cluster:
            parser.error("--coordinator, --processes and --process-id go together")
        if not re.fullmatch(r".+:\d+", arguments.coordinator):
            parser.error(f"--coordinator must be HOST:PORT, not {arguments.coordinator}")
        if not 0 <= arguments.process_id < arguments.processes:
            parser.error("--process-id must be at least 0 and less than --processes")
    return arguments


def train_and_report(text: np.ndarray, steps: int) -> None:
    training, validation, held_out = split_text(text)
    print(
        f"Text: {len(training):,} bytes to train on, {len(validation):,} to validate, "
        f"{len(held_out):,} held out"
    )
    print(f"Devices: {jax.device_count()} x {jax.devices()[0].device_kind}")

    model = LanguageModel(nnx.Rngs(0))
    batch = jnp.zeros((TRAINING_WINDOW + 1, BATCH), jnp.uint8)
    (choice,) = jaxops.explain(bits_per_byte, model, batch)
    print(f"LSTM implementation: {choice.implementation} ({choice.reason})")
    model = train(model, training, validation, steps)

    prompt = held_out[:PROMPT_BYTES]
    continuation = sample(model, prompt, jax.random.key(0))
    print(f"\nSample:\n{printable(np.concatenate([prompt, continuation]))}\n")

    windows = scoring_windows(held_out)
    print(
        f"Held-out bits per byte: LSTM {bits_per_byte(model, windows):.3f}, "
        f"bigram {bigram_bits_per_byte(training, windows):.3f}"
    )


def main() -> None:
    arguments = parse_arguments()
    text = read_text(arguments.text_file)
    if arguments.coordinator:
        jax.distributed.initialize(
            arguments.coordinator,
            arguments.processes,
            arguments.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=arguments.coordinator,  # Or it listens on every interface.
        )
    # Every process takes part in every computation and gets the same results. The first prints.
    with (
        jax.set_mesh(Mesh(jax.devices(), "batch")),
        Path(os.devnull).open("w") as nowhere,
        contextlib.redirect_stdout(nowhere if jax.process_index() else sys.stdout),
    ):
        train_and_report(text, arguments.steps)


if __name__ == "__main__":
    main()

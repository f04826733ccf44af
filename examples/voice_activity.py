"""Prints when someone speaks in an audio file, using Silero's pretrained voice detector.

The model and its weights are by the Silero team, under the MIT licence, from the silero-vad
package. It is a PyTorch model: convolutions on each 32 ms of sound, and an LSTM across them.
"""

import argparse
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from av.error import FFmpegError, InvalidDataError
from rich.console import Console
from rich.progress import wrap_file

import jaxops

if __package__:
    from examples.downloads import from_wheel
else:
    from downloads import from_wheel

RATE = 16_000
MIN_RATE = 4000
FRAME = 512  # Samples for each probability.
CONTEXT = 64  # Samples before a frame that the model sees too.
CHUNK = 256 * FRAME  # Samples for each call, so that memory does not grow with the file.

# PyAV 18, the last for Python 3.11, otherwise refuses a file whose tags are not in UTF-8.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}

# The makers' defaults. Speech starts above one probability and lasts until it falls below another.
START_PROBABILITY, END_PROBABILITY = 0.5, 0.35
MIN_PAUSE_SECONDS, MIN_SPEECH_SECONDS = 0.1, 0.25

SHAPES = {
    "stft_conv.weight": (258, 1, 256),
    "conv1.weight": (128, 129, 3),
    "conv1.bias": (128,),
    "conv2.weight": (64, 128, 3),
    "conv2.bias": (64,),
    "conv3.weight": (64, 64, 3),
    "conv3.bias": (64,),
    "conv4.weight": (128, 64, 3),
    "conv4.bias": (128,),
    "lstm_cell.weight_ih": (512, 128),
    "lstm_cell.weight_hh": (512, 128),
    "lstm_cell.bias_ih": (512,),
    "lstm_cell.bias_hh": (512,),
    "final_conv.weight": (1, 128, 1),
    "final_conv.bias": (1,),
}


class Model(NamedTuple):
    tensors: dict[str, jax.Array]
    lstm: jaxops.LSTMWeights


class State(NamedTuple):
    """What one chunk hands to the next."""

    context: jax.Array
    carry: jaxops.LSTMCarry


def load_model(path: Path | None) -> Model:
    """The weights in this file, or else those in the makers' wheel. Exits on a bad file."""
    if path is None:
        try:
            folder = from_wheel("silero-vad", "6.3", "silero_vad/data")
        except OSError as error:
            sys.exit(f"Cannot fetch the weights, so pass --weights FILE. {error}")
        path = folder / "silero_vad_16k.safetensors"
    try:
        tensors = safetensors.numpy.load(path.read_bytes())
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except (safetensors.SafetensorError, KeyError) as error:
        sys.exit(f"{path} is not a safetensors file that NumPy can read: {error}.")
    for name, shape in SHAPES.items():
        if name not in tensors or tensors[name].shape != shape:
            sys.exit(f"{path} is not silero_vad_16k.safetensors: it has no {name} {list(shape)}.")
    tensors = {name: jnp.asarray(tensor, jnp.float32) for name, tensor in tensors.items()}
    ((lstm,),) = jaxops.convert.from_torch(tensors, prefix="lstm_cell.")
    return Model(tensors, lstm)


def initial_state(model: Model) -> State:
    return State(jnp.zeros(CONTEXT, jnp.float32), jaxops.lstm_zero_carry(model.lstm))


@jax.jit
def detect(model: Model, state: State, samples: jax.Array | np.ndarray) -> tuple[State, jax.Array]:
    """The probability of speech in each frame of `samples`, which is a whole number of frames."""

    def convolve(name: str, x: jax.Array, stride: int = 1, padding: int = 0) -> jax.Array:
        weight, pads = model.tensors[f"{name}.weight"], [(padding, padding)]
        y = jax.lax.conv_general_dilated(x, weight, [stride], pads, precision="highest")
        bias = model.tensors.get(f"{name}.bias")
        return y if bias is None else y + bias[:, None]

    frames = jnp.reshape(samples, (-1, FRAME))
    contexts = jnp.concatenate([state.context[None], frames[:, -CONTEXT:]])
    x = jnp.pad(jnp.hstack([contexts[:-1], frames]), ((0, 0), (0, CONTEXT)), mode="reflect")
    x = jnp.hypot(*jnp.split(convolve("stft_conv", x[:, None], stride=128), 2, axis=1))
    for n, stride in enumerate([1, 2, 2, 1], start=1):
        x = jaxops.relu(convolve(f"conv{n}", x, stride, padding=1))
    carry, x = jaxops.lstm(model.lstm, x[..., 0], initial_carry=state.carry, precision="highest")
    logits = convolve("final_conv", jaxops.relu(x)[..., None])
    return State(contexts[-1], carry), jaxops.sigmoid(logits[:, 0, 0])


def speech_probabilities(model: Model, blocks: Iterable[np.ndarray]) -> np.ndarray:
    """A probability for each frame of a stream of samples, which come in blocks of any size."""
    state, waiting, probabilities = initial_state(model), np.zeros(0, np.float32), []
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        while len(waiting) >= CHUNK:
            state, chunk = detect(model, state, waiting[:CHUNK])
            probabilities.append(np.array(chunk))
            waiting = waiting[CHUNK:]
    # Padded, the last chunk needs no compilation of its own.
    _, chunk = detect(model, state, np.pad(waiting, (0, CHUNK - len(waiting))))
    return np.concatenate([*probabilities, np.array(chunk)[: -(-len(waiting) // FRAME)]])


def spoken_intervals(probabilities: np.ndarray, seconds: float) -> list[tuple[float, float]]:
    """When each stretch of speech starts and ends, in a recording this long."""
    intervals, speaking = [], False
    for frame, probability in enumerate(probabilities):
        speaking = probability >= (END_PROBABILITY if speaking else START_PROBABILITY)
        if speaking:
            start, end = frame * FRAME / RATE, min((frame + 1) * FRAME / RATE, seconds)
            if intervals and start - intervals[-1][1] < MIN_PAUSE_SECONDS:
                start, _ = intervals.pop()
            intervals.append((start, end))
    return [(start, end) for start, end in intervals if end - start >= MIN_SPEECH_SECONDS]


def read_blocks(path: Path) -> Iterator[np.ndarray]:
    """The mean of the channels at 16 kHz, a block at a time. Exits on a bad file."""
    # Recordings that were joined may differ in rate or channels, and a resampler takes one kind.
    parts = itertools.groupby(decoded(path), lambda x: (x.rate, x.layout.name, x.format.name))
    for (rate, *_), frames in parts:
        if rate < MIN_RATE:
            sys.exit(f"{path} has a rate of {rate} Hz: speech needs at least {MIN_RATE}.")
        resampler = av.AudioResampler("flt", rate=RATE, frame_size=CHUNK)
        for frame in itertools.chain(frames, [None]):
            for resampled in resampler.resample(frame):
                block = resampled.to_ndarray().reshape(resampled.samples, -1)
                if not (peak := np.abs(block).max()) < 100:  # A loud mix may pass 1 a little.
                    sys.exit(f"{path} has a sample of {peak:.0f}, where full scale is 1.")
                yield block.mean(axis=1)


def decoded(path: Path) -> Iterator[av.AudioFrame]:
    """All the sound that FFmpeg finds in the file, with a progress bar."""
    console, seconds, gaps = Console(stderr=True), 0.0, []
    try:
        with (
            path.open("rb") as file,
            wrap_file(file, path.stat().st_size, description="Listening", console=console) as read,
            av.open(read, "r", **ANY_TAGS) as recording,
        ):
            if not recording.streams.audio:
                sys.exit(f"{path} is not audio: it has no sound track.")
            for packet in recording.demux(recording.streams.audio[0]):
                try:
                    frames = packet.decode()
                except InvalidDataError:  # Damage, or the tags between two joined MP3s.
                    gaps.append(seconds)
                    continue
                for frame in frames:
                    seconds += frame.samples / frame.rate
                    yield frame
    except FFmpegError as error:
        problem = f"cannot be read past {seconds:.2f} s" if seconds else "is not audio"
        sys.exit(f"{path} {problem}. FFmpeg says: {error.strerror}.")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    if gaps:
        print(
            f"Skipped data in {path} that is not sound, first at {gaps[0]:.2f} s.", file=sys.stderr
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", metavar="WAV", type=Path, help="or another format that FFmpeg reads")
    parser.add_argument(
        "--weights",
        metavar="FILE",
        type=Path,
        help="silero_vad_16k.safetensors (default: fetched once from the silero-vad package)",
    )
    arguments = parser.parse_args()

    samples = 0  # Counted, because a header may give the wrong length, or none.

    def counted_blocks() -> Iterator[np.ndarray]:
        nonlocal samples
        for block in read_blocks(arguments.wav):
            samples += len(block)
            yield block

    probabilities = speech_probabilities(load_model(arguments.weights), counted_blocks())
    seconds = samples / RATE
    if samples < FRAME:
        sys.exit(f"{arguments.wav} is too short: it has {1000 * seconds:.0f} ms of the 32 needed.")
    intervals = spoken_intervals(probabilities, seconds)
    for start, end in intervals:
        print(f"{start:9.2f} s to {end:9.2f} s")
    print(f"Speech: {sum(end - start for start, end in intervals):.2f} s of {seconds:.2f} s")


if __name__ == "__main__":
    main()

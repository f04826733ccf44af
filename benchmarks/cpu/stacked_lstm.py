"""Benchmark the training of stacked bidirectional LSTMs on ragged batches against PyTorch."""

from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jaxops.convert
from benchmarks.common.lstm import LSTMInputs, jax_contender
from benchmarks.common.timing import Contender, check_agreement, print_header, print_row
from benchmarks.cpu.command import Timer, parse
from benchmarks.cpu.lstm import set_up

DROPOUT = 0.2


class StackShape(NamedTuple):
    layers: int
    steps: int
    batch: int
    features: int
    hidden: int


MODELS = [
    StackShape(2, 30, 64, 12, 32),
    StackShape(2, 50, 32, 100, 128),
    StackShape(3, 200, 8, 80, 128),
    StackShape(4, 100, 16, 80, 256),
    StackShape(2, 20, 256, 100, 200),
    StackShape(2, 30, 64, 512, 512),
    StackShape(2, 8, 256, 512, 512),
]


def make_inputs(model: StackShape) -> tuple[torch.nn.LSTM, LSTMInputs, np.ndarray]:
    """PyTorch's module, inputs with the same weights, and lengths spread evenly over 1..T."""
    torch.manual_seed(0)
    module = torch.nn.LSTM(model.features, model.hidden, model.layers, bidirectional=True)
    rng = np.random.default_rng(0)
    x, d_outputs = (
        rng.standard_normal((model.steps, model.batch, width), np.float32)
        for width in (model.features, 2 * model.hidden)
    )
    lengths = np.ceil((rng.permutation(model.batch) + 1) / model.batch * model.steps)
    layers: Any = jaxops.convert.from_torch(module.state_dict())
    return module, LSTMInputs(layers, x, d_outputs), lengths.astype(np.int32)


def ours(inputs: LSTMInputs, lengths: np.ndarray | None, **options: Any) -> Contender:
    def outputs(layers: Any, x: jax.Array, lengths: Any, key: jax.Array) -> jax.Array:
        return jaxops.stacked_lstm(
            layers, x, seq_lengths=lengths, key=key, time_major=True, **options
        )[1]

    return jax_contender(outputs, inputs.weights, inputs, True, lengths, jax.random.key(0))


def pytorch(
    module: torch.nn.LSTM, inputs: LSTMInputs, lengths: np.ndarray | None, dropout: float = 0.0
) -> Contender:
    """Sorting and packing are not timed. With no lengths, PyTorch runs oneDNN's fused kernel."""
    x, d_outputs = torch.tensor(inputs.x), torch.tensor(inputs.d_outputs)
    sequences: Any = x
    if lengths is not None:
        sequences = pack_padded_sequence(x, torch.tensor(lengths), enforce_sorted=False)
        x = sequences.data
        d_outputs = pack_padded_sequence(d_outputs, torch.tensor(lengths), False, False).data
    x.requires_grad_()

    def with_gradients() -> Any:
        module.dropout = dropout
        outputs = module(sequences)[0]
        ys = outputs if lengths is None else outputs.data
        return outputs, *torch.autograd.grad(ys, [x, *module.parameters()], d_outputs)

    return with_gradients


@torch.no_grad()
def from_pytorch_result(module: torch.nn.LSTM, result: Any) -> Any:
    """Convert a result of `pytorch` to the form that `ours` returns. This is not timed."""
    ys, d_x, *d_weights = result
    if not isinstance(ys, torch.Tensor):
        ys, d_x = (pad_packed_sequence(ys._replace(data=data))[0] for data in (ys.data, d_x))
    # The two biases have the same gradient, and the converter adds them.
    named = zip(module.state_dict(), d_weights, strict=True)
    d_layers = jaxops.convert.from_torch({k: d / 2 if "bias" in k else d for k, d in named})
    return ys.detach().numpy(), d_x.numpy(), d_layers


def print_model(model: StackShape, timer: Timer) -> None:
    module, inputs, lengths = make_inputs(model)
    for rows in lengths, None:
        theirs = from_pytorch_result(module, pytorch(module, inputs, rows)())
        check_agreement({"PyTorch": theirs, "ours": ours(inputs, rows)()})
    contenders = {
        "ours": ours(inputs, lengths),
        "packed": pytorch(module, inputs, lengths),
        "ours, dropout": ours(inputs, lengths, dropout=DROPOUT),
        "packed, dropout": pytorch(module, inputs, lengths, DROPOUT),
        "padded": pytorch(module, inputs, None),
    }
    times = timer(contenders, tolerance=None)
    print_row(
        ", ".join(map(str, model)),
        1e3 * times.seconds("ours"),
        times.ratio("packed", "ours"),
        times.ratio("packed, dropout", "ours, dropout"),
        times.ratio("padded", "ours"),
    )


def main() -> None:
    model = {"nargs": 5, "type": int, "action": "append", "metavar": tuple("LTBIH")}
    args = parse(__doc__, rounds=11, model=model)
    set_up()
    print_header(
        "Forward and backward: PyTorch's time over ours",
        ["L, T, B, I, H", "Ours, ms", "Packed", "Packed, both with dropout", "Padded"],
    )
    for model in [StackShape(*sizes) for sizes in args.model] if args.model else MODELS:
        print_model(model, args.timer)


if __name__ == "__main__":
    main()

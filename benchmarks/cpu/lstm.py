"""Benchmark the LSTM and the GRU against Flax, PyTorch and onnxruntime."""

import functools
import statistics
import sys
import time
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.common import lstm
from benchmarks.common.lstm import LSTMInputs, LSTMShape, make_inputs, ours
from benchmarks.common.timing import Contender, Jitted, check_agreement, print_header, print_row
from benchmarks.cpu.command import Timer, parse
from benchmarks.cpu.shapes import AWKWARD_SHAPES, SHAPES
from jaxops import convert
from jaxops._simd import library
from jaxops._tuning.pool import CORES

SHAPE = "T, B, I, H"
_MATRIX_SIZE = 1024
_WARM_UP_SECONDS = 3


def matrix_products() -> dict[str, Contender]:
    """A large product in two libraries. The faster gives the machine's matrix rate."""
    a = np.random.default_rng(0).standard_normal((_MATRIX_SIZE, _MATRIX_SIZE), np.float32)
    tensor = torch.tensor(a)
    return {"XLA product": Jitted(jnp.dot, a, a), "PyTorch product": lambda: tensor @ tensor}


def onnx_runtime(inputs: LSTMInputs) -> Contender:
    """The weights are constants of the model, so that the session packs them once, untimed."""
    w, r, b, *_ = convert.to_onnx([(inputs.weights,)])
    hidden = inputs.d_outputs.shape[-1]
    kind, form = ("GRU", {"linear_before_reset": 1}) if inputs.is_gru else ("LSTM", {})
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(kind, ["x", "w", "r", "b"], ["y"], hidden_size=hidden, **form)],
        "lstm",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, inputs.x.shape)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        list(map(onnx.numpy_helper.from_array, (w, r, b), "wrb")),
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model_gen_version(graph, opset_imports=opsets)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    # If onnxruntime's threads kept spinning after a call, they would slow the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda: np.asarray(session.run(None, {"x": inputs.x})[0])[:, 0]


def against_peers(
    shapes: Sequence[LSTMShape], timer: Timer, *, train: bool, gru: bool = False
) -> None:
    names = ["Flax", "PyTorch", "XLA path"] + ([] if train else ["onnxruntime"])
    print_header(
        f"{'Forward and backward' if train else 'Forward'}: their time over ours",
        [SHAPE, "Ours, ms", "GFLOP/s", "Of matrix rate", *names],
    )
    products, over_flax = matrix_products(), []
    for shape in shapes:
        inputs = make_inputs(shape, gru=gru)
        contenders = {
            "Flax": lstm.flax_rnn(inputs, train),
            "XLA path": ours(inputs, train, implementation="xla"),
            "PyTorch": lstm.pytorch(inputs, train),
            "ours": ours(inputs, train, implementation="simd"),
        }
        if not train:
            contenders["onnxruntime"] = onnx_runtime(inputs)
        results = {name: contender() for name, contender in contenders.items()}
        results["PyTorch"] = lstm.from_pytorch_result(results["PyTorch"], shape.steps)
        if train:
            results["Flax"] = lstm.from_flax_result(results["Flax"])
        check_agreement(results)
        del results

        times = timer(contenders | products, tolerance=None)
        rate = (
            (3 if train else 1) * (0.75 if gru else 1) * shape.forward_flops / times.seconds("ours")
        )
        matrix_rate = 2 * _MATRIX_SIZE**3 / min(map(times.seconds, products))
        ratios = [times.ratio(name, "ours") for name in names]
        print_row(
            shape, 1e3 * times.seconds("ours"), rate / 1e9, f"{rate / matrix_rate:.0%}", *ratios
        )
        if shape in SHAPES:
            over_flax.append(ratios[0])
    if len(over_flax) == len(SHAPES):
        print(f"\nGeometric mean over Flax, first five: {statistics.geometric_mean(over_flax):.2f}")


def ragged(shapes: Sequence[LSTMShape], timer: Timer) -> None:
    print_header(
        "Lengths uniform in 1..T: time over that of full rows",
        [SHAPE, "Real steps", "Forward", "Forward and backward"],
    )
    for shape in shapes:
        inputs = make_inputs(shape)
        # Evenly spaced, since a few random lengths could be all short or all long.
        quantiles = np.random.default_rng(0).permutation(shape.batch) + 0.5
        lengths = np.ceil(quantiles / shape.batch * shape.steps).astype(np.int32)
        ratios = []
        for training in False, True:
            padded = ours(inputs, training, lengths, implementation="simd")
            plain = ours(inputs, training, lengths, implementation="xla")
            check_agreement({"XLA path": plain(), "ours": padded()})
            full = ours(inputs, training, implementation="simd")
            times = timer({"ragged": padded, "full": full}, tolerance=None)
            ratios.append(times.ratio("ragged", "full"))
        print_row(shape, lengths.mean() / shape.steps, *ratios)


def options(shapes: Sequence[LSTMShape], timer: Timer) -> None:
    print_header(
        "Forward and backward: time over that of time-major float32",
        [SHAPE, "Batch-major", "checkpoint_every=16", "bfloat16", "bfloat16 on the XLA path"],
    )
    for shape in shapes:
        inputs, narrow = make_inputs(shape), make_inputs(shape, jnp.bfloat16)
        swapped = inputs._replace(
            x=inputs.x.swapaxes(0, 1), d_outputs=inputs.d_outputs.swapaxes(0, 1)
        )
        plain = ours(inputs, True)
        variants = {
            "batch-major": ours(swapped, True, time_major=False),
            "checkpointed": ours(inputs, True, checkpoint_every=16),
            "bfloat16": ours(narrow, True, implementation="simd"),
            "bfloat16, XLA": ours(narrow, True, implementation="xla"),
        }
        results = {name: contender() for name, contender in variants.items()}
        ys, d_x, d_weights = results["batch-major"]
        results["batch-major"] = ys.swapaxes(0, 1), d_x.swapaxes(0, 1), d_weights
        for name, result in results.items():
            check_agreement({"plain": plain(), name: result}, 0.05 if "16" in name else 1e-4)
        times = timer({"plain": plain} | variants, tolerance=None)
        print_row(shape, *(times.ratio(name, "plain") for name in variants))


def length(shapes: Sequence[LSTMShape], timer: Timer) -> None:
    print_header(
        "Ten times the length: time over that at T", [SHAPE, "Forward", "Forward and backward"]
    )
    for shape in shapes:
        short, long = make_inputs(shape), make_inputs(shape._replace(steps=10 * shape.steps))
        ratios = []
        for training in False, True:
            contenders = {"T": ours(short, training), "10 T": ours(long, training)}
            ratios.append(timer(contenders, tolerance=None).ratio("10 T", "T"))
        print_row(shape, *ratios)


def set_up() -> None:
    """Require the SIMD kernel, and bring the cores of an idle machine up to full speed."""
    if reason := library.unavailable():
        sys.exit(reason)
    torch.set_flush_denormal(True)  # As XLA does.
    product, start = matrix_products()["XLA product"], time.perf_counter()
    while time.perf_counter() - start < _WARM_UP_SECONDS:
        product()


def main() -> None:
    tables = {
        "train": functools.partial(against_peers, train=True),
        "forward": functools.partial(against_peers, train=False),
        "gru_train": functools.partial(against_peers, train=True, gru=True),
        "gru_forward": functools.partial(against_peers, train=False, gru=True),
        **{table.__name__: table for table in (ragged, options, length)},
    }
    shape = {"nargs": 4, "type": int, "action": "append", "metavar": tuple("TBIH")}
    args = parse(__doc__, tables, rounds=11, shape=shape)
    set_up()
    shapes = [LSTMShape(*sizes) for sizes in args.shape] if args.shape else SHAPES + AWKWARD_SHAPES
    for table in args.tables:
        table(shapes, args.timer)


if __name__ == "__main__":
    main()

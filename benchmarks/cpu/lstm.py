"""Race the LSTM on a CPU. Run `python -m benchmarks.cpu.lstm --help` in the repository's root."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import flax
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import torch

from benchmarks.common.lstm import (
    Shape,
    flax_cell,
    flax_rnn,
    from_flax_result,
    make_problem,
    our_cell,
    ours,
)
from benchmarks.common.timing import (
    Contender,
    Times,
    check_agreement,
    jitted,
    print_header,
    print_row,
    race,
)
from benchmarks.cpu import lstm_peers as peers
from jaxops._simd import library

Race = Callable[[Mapping[str, Contender]], Times]

SHAPES = [
    Shape(100, 1, 64, 64),
    Shape(1000, 8, 32, 32),
    Shape(128, 16, 128, 128),
    Shape(64, 32, 512, 512),
    Shape(256, 64, 256, 256),
]
AWKWARD_SHAPES = [
    Shape(100, 5, 100, 100),
    Shape(50, 256, 100, 100),
    Shape(35, 5, 650, 650),
    Shape(16, 256, 650, 650),
]
SHAPE = "T, B, I, H"
_MATRIX_SIZE = 1024


def matrix_products() -> dict[str, Contender]:
    """A large product in two libraries. The faster gives the machine's matrix rate."""
    a = np.random.default_rng(0).standard_normal((_MATRIX_SIZE, _MATRIX_SIZE), np.float32)
    tensor = torch.tensor(a)
    return {"XLA product": jitted(jnp.dot, a, a), "PyTorch product": lambda: tensor @ tensor}


def against_peers(shapes: Sequence[Shape], run: Race, *, train: bool) -> None:
    names = ["Flax", "PyTorch", "XLA path"] + ([] if train else ["onnxruntime"])
    print_header(
        f"{'Forward and backward' if train else 'Forward'}: their time over ours",
        [SHAPE, "Ours, ms", "GFLOP/s", "Of matrix rate", *names],
    )
    products, over_flax = matrix_products(), []
    for shape in shapes:
        problem = make_problem(shape)
        contenders = {
            "Flax": flax_rnn(problem, train),
            "XLA path": ours(problem, train, implementation="xla"),
            "PyTorch": peers.pytorch(problem, train),
            "ours": ours(problem, train, implementation="simd"),
        }
        if not train:
            contenders["onnxruntime"] = peers.onnx_runtime(problem)
        results = {name: contender() for name, contender in contenders.items()}
        if train:
            results["Flax"] = from_flax_result(results["Flax"])
        check_agreement(results)
        del results

        times = run(contenders | products)
        rate = (3 if train else 1) * shape.forward_flops / times.seconds("ours")
        matrix_rate = 2 * _MATRIX_SIZE**3 / min(map(times.seconds, products))
        ratios = [times.ratio(name, "ours") for name in names]
        print_row(
            shape, 1e3 * times.seconds("ours"), rate / 1e9, f"{rate / matrix_rate:.0%}", *ratios
        )
        if shape in SHAPES:
            over_flax.append(ratios[0])
    if len(over_flax) == len(SHAPES):
        print(f"\nGeometric mean over Flax, first five: {statistics.geometric_mean(over_flax):.2f}")


def train(shapes: Sequence[Shape], run: Race) -> None:
    against_peers(shapes, run, train=True)


def forward(shapes: Sequence[Shape], run: Race) -> None:
    against_peers(shapes, run, train=False)


def cell(shapes: Sequence[Shape], run: Race) -> None:
    print_header(
        "One step: the time of Flax's cell over ours",
        ["B, I, H", "Flax, µs", "Default", '"simd"', '"xla"'],
    )
    implementations = {"default": None, "simd": "simd", "xla": "xla"}
    for shape in shapes:
        problem = make_problem(shape._replace(steps=2))
        contenders = {"Flax": flax_cell(problem)}
        contenders |= {name: our_cell(problem, how) for name, how in implementations.items()}
        check_agreement({name: contender() for name, contender in contenders.items()})
        times = run(contenders)
        ratios = [times.ratio("Flax", name) for name in implementations]
        print_row(", ".join(map(str, shape[1:])), 1e6 * times.seconds("Flax"), *ratios)


def ragged(shapes: Sequence[Shape], run: Race) -> None:
    print_header(
        "Lengths uniform in 1..T: time over that of full rows",
        [SHAPE, "Real steps", "Forward", "Forward and backward"],
    )
    for shape in shapes:
        problem = make_problem(shape)
        # Evenly spaced, since a few random lengths could be all short or all long.
        quantiles = np.random.default_rng(0).permutation(shape.batch) + 0.5
        lengths = np.ceil(quantiles / shape.batch * shape.steps).astype(np.int32)
        ratios = []
        for training in False, True:
            padded = ours(problem, training, lengths, implementation="simd")
            plain = ours(problem, training, lengths, implementation="xla")
            check_agreement({"XLA path": plain(), "ours": padded()})
            full = ours(problem, training, implementation="simd")
            ratios.append(run({"ragged": padded, "full": full}).ratio("ragged", "full"))
        print_row(shape, lengths.mean() / shape.steps, *ratios)


def options(shapes: Sequence[Shape], run: Race) -> None:
    print_header(
        "Forward and backward: time over that of time-major float32",
        [SHAPE, "Batch-major", "checkpoint_every=16", "bfloat16", "bfloat16 on the XLA path"],
    )
    for shape in shapes:
        problem, narrow = make_problem(shape), make_problem(shape, jnp.bfloat16)
        swapped = problem._replace(
            x=problem.x.swapaxes(0, 1), d_outputs=problem.d_outputs.swapaxes(0, 1)
        )
        plain = ours(problem, True)
        variants = {
            "batch-major": ours(swapped, True, time_major=False),
            "checkpointed": ours(problem, True, checkpoint_every=16),
            "bfloat16": ours(narrow, True, implementation="simd"),
            "bfloat16, XLA": ours(narrow, True, implementation="xla"),
        }
        results = {name: contender() for name, contender in variants.items()}
        ys, d_x, d_weights = results["batch-major"]
        results["batch-major"] = ys.swapaxes(0, 1), d_x.swapaxes(0, 1), d_weights
        for name, result in results.items():
            check_agreement({"plain": plain(), name: result}, 0.05 if "16" in name else 1e-4)
        times = run({"plain": plain} | variants)
        print_row(shape, *(times.ratio(name, "plain") for name in variants))


def length(shapes: Sequence[Shape], run: Race) -> None:
    print_header(
        "Ten times the length: time over that at T", [SHAPE, "Forward", "Forward and backward"]
    )
    for shape in shapes:
        short, long = make_problem(shape), make_problem(shape._replace(steps=10 * shape.steps))
        ratios = []
        for training in False, True:
            contenders = {"T": ours(short, training), "10 T": ours(long, training)}
            ratios.append(run(contenders).ratio("10 T", "T"))
        print_row(shape, *ratios)


def _warm_up(seconds: float = 3) -> None:
    """A machine that was idle takes a while to run all its cores at full speed."""
    product, start = matrix_products()["XLA product"], time.perf_counter()
    while time.perf_counter() - start < seconds:
        product()


def start(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Race]:
    """Read the command line, and make the libraries and the machine ready to race."""
    parser.add_argument("--rounds", type=int, default=11, help="the fewest rounds in each race")
    parser.add_argument("--seconds", type=float, default=0, help="the shortest time for each race")
    args = parser.parse_args()
    if reason := library.unavailable():
        parser.exit(1, f"{reason}\n")

    torch.set_num_threads(peers.THREADS)
    torch.set_flush_denormal(True)  # As XLA does.
    versions = [f"{lib.__name__} {lib.__version__}" for lib in (jax, flax, torch, onnxruntime)]
    print(f"{library.widths()[0]}, {peers.THREADS} threads, {', '.join(versions)}")
    _warm_up()
    return args, functools.partial(race, rounds=args.rounds, seconds=args.seconds)


def main() -> None:
    tables = {table.__name__: table for table in (train, forward, cell, ragged, options, length)}
    parser = argparse.ArgumentParser(description="Race the LSTM on a CPU.")
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--shape", nargs=4, type=int, action="append", metavar=tuple("TBIH"))
    args, run = start(parser)
    shapes = [Shape(*sizes) for sizes in args.shape] if args.shape else SHAPES + AWKWARD_SHAPES
    for name in args.tables:
        tables[name](shapes, run)


if __name__ == "__main__":
    main()

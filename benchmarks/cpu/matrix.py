"""The matrix functions against the obvious JAX lines, on a CPU.

python -m benchmarks.cpu.matrix [sequences | rows | patches | memory | growth] [--help]
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxops
from benchmarks.common import timing as race
from benchmarks.cpu import resident

SHAPES = {"square": (2000, 2000), "tall": (400_000, 10), "wide": (32, 125_000)}
VOLUMES = [  # The shape of x, and the window, stride and padding.
    ((8, 24, 24, 24), 3, 1, 1),
    ((4, 64, 6, 8, 8), 3, 1, 1),
    ((3, 16, 112, 112), 3, 2, 1),
    ((3, 16, 224, 224), 4, 4, 0),
]

random = np.random.default_rng(0)


class Problem(NamedTuple):
    """Two functions that compute the same, from the same floats and then their own other inputs."""

    name: str
    ours: Callable[..., Array]
    theirs: Callable[..., Array]
    floats: tuple[np.ndarray, ...]
    our_inputs: tuple[np.ndarray, ...] = ()
    their_inputs: tuple[np.ndarray, ...] = ()


def normal(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    return random.standard_normal(shape, np.float32).astype(dtype)


def sequence_problems(size: int) -> Iterator[Problem]:
    lengths = {
        "uniform, 1 to 100": random.integers(1, 101, size),
        "skewed (Zipf)": np.minimum(random.zipf(1.5, size), size // 20),
        "very short, 0 to 4": random.integers(0, 5, size),
        "one sequence": np.array([size]),
        "uniform, scores beyond 30": random.integers(1, 101, size),
    }
    for name, drawn in lengths.items():
        ends = np.cumsum(drawn)
        offsets = np.concatenate([[0], ends[ends < size], [size]]).astype(np.int32)
        count = offsets.size - 1
        ids = np.repeat(np.arange(count, dtype=np.int32), np.diff(offsets))

        def recipe(x: Array, ids: Array, count: int = count) -> Array:
            largest = jax.ops.segment_max(lax.stop_gradient(x), ids, count, indices_are_sorted=True)
            weights = jnp.exp(x - largest[ids])
            return weights / jax.ops.segment_sum(weights, ids, count, indices_are_sorted=True)[ids]

        x = normal((size,)) * (20 if "beyond" in name else 1)
        yield Problem(name, jaxops.sequence_softmax, recipe, (x,), (offsets,), (ids,))


def row_problems(shape: tuple[int, int], dtype: Any) -> Iterator[Problem]:
    rows, width = shape
    x, other, shared = normal(shape, dtype), normal(shape, dtype), normal((5,), dtype)
    probs = random.uniform(0.01, 0.99, shape).astype(dtype)
    labels = (random.integers(0, width, rows, np.int32),)
    flags = (random.random(shape) < 0.7,)

    def masked(softmax: Callable[..., Array]) -> Callable[..., Array]:
        return lambda x, where: softmax(x, where=where)

    def picked(p: Array, labels: Array) -> Array:
        return -jnp.log(jnp.take_along_axis(p, labels[:, None], 1)[:, 0])

    def binary(p: Array, positive: Array) -> Array:
        return -jnp.where(positive, jnp.log(p), jnp.log1p(-p)).sum(1)

    def leaky(x: Array, slope: Array) -> Array:
        return jnp.where(x > 0, x, jnp.repeat(slope, width // slope.size) * x)

    def biased(x: Array, bias: Array) -> Array:
        return x + jnp.repeat(bias, width // bias.size)

    def cosine(a: Array, b: Array) -> Array:
        return (a * b).sum(1) / (jnp.linalg.norm(a, axis=1) * jnp.linalg.norm(b, axis=1))

    with_logits = optax.softmax_cross_entropy_with_integer_labels
    for name, theirs, floats, inputs in [
        ("softmax", jax.nn.softmax, (x,), ()),
        ("softmax, masked", masked(jax.nn.softmax), (x,), flags),
        ("cross_entropy", picked, (probs,), labels),
        ("cross_entropy_with_logits", with_logits, (x,), labels),
        ("multi_label_cross_entropy", binary, (probs,), flags),
        ("prelu", leaky, (x, shared), ()),
        ("add_shared_bias", biased, (x, shared), ()),
        ("cosine_similarity", cosine, (x, other), ()),
        ("cosine_similarity, one b", cosine, (x, other[:1]), ()),
        ("batch_transpose", jnp.matrix_transpose, (x.reshape(4, -1, width),), ()),
    ]:
        ours = getattr(jaxops, name.split(",")[0])
        ours = masked(ours) if name.endswith("masked") else ours
        yield Problem(name, ours, theirs, floats, inputs, inputs)


def patch_problems(shape: tuple[int, ...], window: int, stride: int, pad: int) -> Iterator[Problem]:
    def slices(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 3) + [(pad, pad)] * 3)
        taps = [[slice(k, n - window + k + 1, stride) for k in range(window)] for n in x.shape[-3:]]
        patches = jnp.stack([x[..., *tap] for tap in itertools.product(*taps)], -4)
        return patches.reshape(*shape[:-4], shape[-4] * window**3, -1)

    def convolution(x: Array) -> Array:
        volumes = x.reshape(-1, *shape[-4:])
        cols = lax.conv_general_dilated_patches(
            volumes, [window] * 3, [stride] * 3, [(pad, pad)] * 3
        )
        return cols.reshape(*shape[:-4], cols.shape[1], -1)

    def vol2col(x: Array) -> Array:
        return jaxops.vol2col(x, window, strides=stride, padding=pad)

    def col2vol(cols: Array) -> Array:
        return jaxops.col2vol(cols, shape, window, strides=stride, padding=pad)

    x = normal(shape)
    cols = normal(jax.eval_shape(slices, x).shape)
    for peer in slices, convolution:
        transposed = jax.linear_transpose(peer, x)
        yield Problem(f"vol2col, {peer.__name__}", vol2col, peer, (x,))
        yield Problem(
            f"col2vol, {peer.__name__}", col2vol, lambda c, t=transposed: t(c)[0], (cols,)
        )


def contenders(problem: Problem, gradient: bool) -> dict[str, race.Contender]:
    out = jax.eval_shape(problem.ours, *problem.floats, *problem.our_inputs)
    noise = np.random.default_rng(1).integers(-8, 9, out.shape, np.int8)  # The same in any type.
    cotangent = noise.astype(out.dtype) if gradient else None

    def contender(function: Callable[..., Array], inputs: tuple) -> race.Contender:
        def run(floats: tuple, inputs: tuple, cotangent: Array | None) -> Any:
            if cotangent is None:
                return function(*floats, *inputs)
            y, pullback = jax.vjp(lambda *floats: function(*floats, *inputs), *floats)
            return y, pullback(cotangent)

        return race.jitted(run, problem.floats, inputs, cotangent)

    return {
        "ours": contender(problem.ours, problem.our_inputs),
        "theirs": contender(problem.theirs, problem.their_inputs),
    }


def compare(problem: Problem, rounds: int) -> str:
    """Our milliseconds and the speed-up, forward and then with the gradient."""
    cells = []
    for gradient in False, True:
        pair = contenders(problem, gradient)
        judges, tolerance = pair, 2e-3
        if problem.floats[0].dtype != np.float32:  # The peer's 16-bit sums may be far off.
            wide = problem._replace(floats=tuple(x.astype(np.float32) for x in problem.floats))
            judges, tolerance = pair | {"theirs": contenders(wide, gradient)["theirs"]}, 2e-2
        race.check_agreement({name: run() for name, run in judges.items()}, tolerance)
        times = race.race(pair, rounds)
        cells.append(f"{1e3 * times.seconds('ours'):.2g} ms, {times.ratio('theirs', 'ours'):.2f}x")
    return " / ".join(cells)


def sequences(options: argparse.Namespace) -> None:
    sizes = 10_000, 2**20, 1_000_003
    race.print_header("sequence_softmax", ["Lengths", *(f"{size:,} scores" for size in sizes)])
    for problems in zip(*map(sequence_problems, sizes), strict=True):
        race.print_row(problems[0].name, *(compare(p, options.rounds) for p in problems))


def rows(options: argparse.Namespace) -> None:
    race.print_header(options.dtype, ["Function", *(f"{m} x {n}" for m, n in SHAPES.values())])
    by_shape = [row_problems(shape, jnp.dtype(options.dtype)) for shape in SHAPES.values()]
    for problems in zip(*by_shape, strict=True):
        if problems[0].name.startswith(tuple(options.only)):
            race.print_row(problems[0].name, *(compare(p, options.rounds) for p in problems))


def patches(options: argparse.Namespace) -> None:
    columns = [f"{shape}, window {window}, stride {step}" for shape, window, step, _ in VOLUMES]
    race.print_header("Patches", ["Function, peer", *columns])
    for problems in zip(*itertools.starmap(patch_problems, VOLUMES), strict=True):
        if problems[0].name.startswith(tuple(options.only)):
            race.print_row(problems[0].name, *(compare(p, options.rounds) for p in problems))


def memory(options: argparse.Namespace) -> None:
    title = "cross_entropy_with_logits: peak MiB, forward / with the gradient"
    race.print_header(title, ["Logits", "Their size", "jaxops", "Optax"])
    for dtype in "float32", "bfloat16":
        logits, labels = (
            normal((1024, 32_003), jnp.dtype(dtype)),
            (np.arange(1024, dtype=np.int32),),
        )
        functions = (
            jaxops.cross_entropy_with_logits,
            optax.softmax_cross_entropy_with_integer_labels,
        )
        problem = Problem(dtype, *functions, (logits,), labels, labels)
        passes = [contenders(problem, gradient) for gradient in (False, True)]
        peaks = [
            " / ".join(f"{resident.peak_mebibytes(pair[name]):.0f}" for pair in passes)
            for name in ("ours", "theirs")
        ]
        race.print_row(f"{dtype} {logits.shape}", logits.nbytes / 2**20, *peaks)


def growth(options: argparse.Namespace) -> None:
    def problems(scale: int) -> Iterator[Problem]:
        # Even the smaller size is past the caches, and past the memory that the allocator keeps.
        skewed = next(itertools.islice(sequence_problems(scale * 9_000_000), 1, None))
        yield skewed._replace(name="sequence_softmax")
        yield from row_problems((scale * 4500, 2000), np.float32)
        yield from itertools.islice(patch_problems((3 * scale, 8, 24, 24, 24), 3, 1, 1), 2)

    title = "Time with the gradient at ten times the size, over that at the usual size"
    race.print_header(title, ["Function", "Ratio"])
    for small, large in zip(problems(1), problems(10), strict=True):
        if small.name.startswith(tuple(options.only)):
            runs = {"1": contenders(small, True)["ours"], "10": contenders(large, True)["ours"]}
            race.print_row(small.name, race.race(runs, options.rounds).ratio("10", "1"))


def main() -> None:
    tables = {table.__name__: table for table in (sequences, rows, patches, memory, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=tables, help="all of them by default")
    parser.add_argument("--dtype", default="float32", help="for the table of rows")
    parser.add_argument("--only", nargs="+", default=[""], help="how the functions' names begin")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if options.table in (None, "memory"):
        resident.set_up()
    print(f"jax {jax.__version__}. Our time and the speed-up, forward / with the gradient.")
    for table in [tables[options.table]] if options.table else tables.values():
        table(options)


if __name__ == "__main__":
    main()

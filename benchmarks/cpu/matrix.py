"""Benchmark the losses, the row-wise functions and the patches against plain JAX."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxops
from benchmarks.common.timing import Contender, Jitted, check_agreement, print_header, print_row
from benchmarks.cpu.command import Timer, parse
from benchmarks.cpu.memory import peak_mebibytes, set_up

SHAPES = (2000, 2000), (400_000, 10), (32, 125_000)
VOLUMES = [  # The shape of x, and the window, stride and padding.
    ((8, 24, 24, 24), 3, 1, 1),
    ((4, 64, 6, 8, 8), 3, 1, 1),
    ((3, 16, 112, 112), 3, 2, 1),
    ((3, 16, 224, 224), 4, 4, 0),
]

random = np.random.default_rng(0)


class FunctionPair(NamedTuple):
    """Two functions with equal results. Each takes `floats`, then its own further inputs."""

    name: str
    ours: Callable[..., Array]
    theirs: Callable[..., Array]
    floats: tuple[np.ndarray, ...]
    our_inputs: tuple[np.ndarray, ...] = ()
    their_inputs: tuple[np.ndarray, ...] = ()


def normal(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    return random.standard_normal(shape, np.float32).astype(dtype)


def sequence_pairs(size: int) -> Iterator[FunctionPair]:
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
        yield FunctionPair(name, jaxops.sequence_softmax, recipe, (x,), (offsets,), (ids,))


def row_pairs(shape: tuple[int, int], dtype: Any) -> Iterator[FunctionPair]:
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
        yield FunctionPair(name, ours, theirs, floats, inputs, inputs)


def product_pairs(dtype: Any) -> Iterator[FunctionPair]:
    def head(loss: Callable[..., Array]) -> Callable[..., Array]:
        return lambda h, w, labels: loss(h @ w, labels).mean()

    def one_hot_loss(logits: Array, labels: Array) -> Array:
        targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, 0.1))

    def all_pairs(a: Array, b: Array) -> Array:
        return jaxops.cosine_similarity(a[:, None], b)

    def normalised(a: Array, b: Array) -> Array:
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        return a @ b.T

    plain = jaxops.cross_entropy_with_logits, optax.softmax_cross_entropy_with_integer_labels
    smoothed = functools.partial(plain[0], label_smoothing=0.1), one_hot_loss
    for name, batch, (ours, theirs) in [
        ("cross_entropy_with_logits", (24, 32), plain),
        ("cross_entropy_with_logits", (768,), plain),
        ("cross_entropy_with_logits, smoothed", (24, 32), smoothed),
    ]:
        h, w = normal((*batch, 256), dtype), (normal((256, 16_000)) / 16).astype(dtype)
        labels = (random.integers(0, 16_000, batch, np.int32),)
        name = f"{name}, {list(h.shape)} @ {list(w.shape)}"
        yield FunctionPair(name, head(ours), head(theirs), (h, w), labels, labels)
    for queries, count in (16, 100_000), (2000, 2000):
        floats = normal((queries, 128), dtype), normal((count, 128), dtype)
        name = f"cosine_similarity, {queries:,} x {count:,} pairs of 128"
        yield FunctionPair(name, all_pairs, normalised, floats)


def patch_pairs(
    shape: tuple[int, ...], window: int, stride: int, pad: int
) -> Iterator[FunctionPair]:
    # On a CPU, `lax.conv_general_dilated_patches` is a far slower peer than this.
    def slices(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 3) + [(pad, pad)] * 3)
        taps = [[slice(k, n - window + k + 1, stride) for k in range(window)] for n in x.shape[-3:]]
        patches = jnp.stack([x[..., *tap] for tap in itertools.product(*taps)], -4)
        return patches.reshape(*shape[:-4], shape[-4] * window**3, -1)

    def vol2col(x: Array) -> Array:
        return jaxops.vol2col(x, window, strides=stride, padding=pad)

    def col2vol(cols: Array) -> Array:
        return jaxops.col2vol(cols, shape, window, strides=stride, padding=pad)

    x = normal(shape)
    cols = normal(jax.eval_shape(slices, x).shape)
    transposed = jax.linear_transpose(slices, x)
    yield FunctionPair("vol2col", vol2col, slices, (x,))
    yield FunctionPair("col2vol", col2vol, lambda cols: transposed(cols)[0], (cols,))


def contenders(pair: FunctionPair, gradient: bool) -> dict[str, Contender]:
    out = jax.eval_shape(pair.ours, *pair.floats, *pair.our_inputs)
    noise = np.random.default_rng(1).integers(-8, 9, out.shape, np.int8)  # The same in any type.
    cotangent = noise.astype(out.dtype) if gradient else None

    def contender(function: Callable[..., Array], inputs: tuple) -> Contender:
        def run(floats: tuple, inputs: tuple, cotangent: Array | None) -> Any:
            if cotangent is None:
                return function(*floats, *inputs)
            y, pullback = jax.vjp(lambda *floats: function(*floats, *inputs), *floats)
            return y, pullback(cotangent)

        return Jitted(run, pair.floats, inputs, cotangent)

    return {
        "ours": contender(pair.ours, pair.our_inputs),
        "theirs": contender(pair.theirs, pair.their_inputs),
    }


def compare(pair: FunctionPair, timer: Timer) -> str:
    """Our milliseconds and the speed-up, forward and then with the gradient."""
    cells = []
    for gradient in False, True:
        both = contenders(pair, gradient)
        checked, tolerance = both, 2e-3
        if pair.floats[0].dtype != np.float32:  # The peer's 16-bit sums may be far off.
            wide = pair._replace(floats=tuple(x.astype(np.float32) for x in pair.floats))
            checked, tolerance = both | {"theirs": contenders(wide, gradient)["theirs"]}, 2e-2
        check_agreement({name: run() for name, run in checked.items()}, tolerance)
        times = timer(both, tolerance=None)
        cells.append(f"{1e3 * times.seconds('ours'):.2g} ms, {times.ratio('theirs', 'ours'):.2f}x")
    return " / ".join(cells)


def print_table(
    title: str, columns: Mapping[str, Iterator[FunctionPair]], args: argparse.Namespace
) -> None:
    print_header(f"{title}: our time and the speed-up, forward / with the gradient", ["", *columns])
    for pairs in zip(*columns.values(), strict=True):
        if pairs[0].name.startswith(tuple(args.only)):
            print_row(pairs[0].name, *(compare(pair, args.timer) for pair in pairs))


def sequences(args: argparse.Namespace) -> None:
    columns = {f"{size:,} scores": sequence_pairs(size) for size in (10_000, 2**20, 1_000_003)}
    print_table("sequence_softmax", columns, args)


def rows(args: argparse.Namespace) -> None:
    columns = {f"{m} x {n}": row_pairs((m, n), jnp.dtype(args.dtype)) for m, n in SHAPES}
    print_table(args.dtype, columns, args)


def products(args: argparse.Namespace) -> None:
    print_table("With a matrix product", {args.dtype: product_pairs(jnp.dtype(args.dtype))}, args)


def patches(args: argparse.Namespace) -> None:
    columns = {"{}, window {}, stride {}".format(*sizes): patch_pairs(*sizes) for sizes in VOLUMES}
    print_table("Patches", columns, args)


def memory(args: argparse.Namespace) -> None:
    title = "cross_entropy_with_logits: peak MiB, forward / with the gradient"
    print_header(title, ["Logits", "Their size", "jaxops", "Optax"])
    functions = jaxops.cross_entropy_with_logits, optax.softmax_cross_entropy_with_integer_labels
    for dtype in "float32", "bfloat16":
        logits, labels = normal((1024, 32_003), jnp.dtype(dtype)), np.arange(1024, dtype=np.int32)
        pair = FunctionPair(dtype, *functions, (logits,), (labels,), (labels,))
        passes = [contenders(pair, gradient) for gradient in (False, True)]
        peaks = [
            " / ".join(f"{peak_mebibytes(both[name]):.0f}" for both in passes)
            for name in ("ours", "theirs")
        ]
        print_row(f"{dtype} {logits.shape}", logits.nbytes / 2**20, *peaks)


def growth(args: argparse.Namespace) -> None:
    def pairs(scale: int) -> Iterator[FunctionPair]:
        # Even the smaller size exceeds the caches, and the memory that the allocator keeps.
        skewed = next(itertools.islice(sequence_pairs(scale * 9_000_000), 1, None))
        yield skewed._replace(name="sequence_softmax")
        yield from row_pairs((scale * 4500, 2000), np.float32)
        yield from patch_pairs((3 * scale, 8, 24, 24, 24), 3, 1, 1)

    title = "Time with the gradient at ten times the size, over that at the usual size"
    print_header(title, ["Function", "Ratio"])
    for small, large in zip(pairs(1), pairs(10), strict=True):
        if small.name.startswith(tuple(args.only)):
            runs = {"1": contenders(small, True)["ours"], "10": contenders(large, True)["ours"]}
            print_row(small.name, args.timer(runs, tolerance=None).ratio("10", "1"))


def main() -> None:
    dtype = {"default": "float32", "help": "for the tables of rows and products"}
    only = {"nargs": "+", "default": [""], "help": "prefixes of the rows' names"}
    tables = sequences, rows, products, patches, memory, growth
    args = parse(__doc__, tables, rounds=5, dtype=dtype, only=only)
    if memory in args.tables:
        set_up()
    for table in args.tables:
        table(args)


if __name__ == "__main__":
    main()

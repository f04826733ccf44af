"""Benchmark the LSTM and the GRU as programs call them: in a scan, under vmap, frame by frame."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from benchmarks.common import lstm
from benchmarks.common.lstm import LSTMInputs, LSTMShape, make_inputs
from benchmarks.common.timing import Jitted, check_agreement, print_header, print_row
from benchmarks.cpu.command import Timer, parse
from benchmarks.cpu.lstm import onnx_runtime, set_up
from benchmarks.cpu.memory import temporary_mebibytes
from examples import recurrent_ppo
from jaxops import convert

KINDS = {"LSTM": False, "GRU": True}


def flax_params(inputs: LSTMInputs) -> Any:
    return convert.to_flax([(inputs.weights,)])


def acting(timer: Timer) -> None:
    print_header(
        "32 steps in a scan, with I = H: the time of Flax's cell over ours",
        ["Weight sets, B, H", *(f"{kind}, {how}" for kind in KINDS for how in ("cell", "RNN"))],
    )
    sizes = [(1, 32), (1, 256), (4, 128), (5, 650), (16, 32), (16, 128), (64, 64), (256, 256)]
    for sets, (batch, hidden) in [
        *itertools.product([1], sizes),
        *itertools.product([8], sizes[1:7]),
    ]:
        ratios = []
        for gru in KINDS.values():
            inputs = make_inputs(LSTMShape(32, batch, hidden, hidden), gru=gru)
            times = timer(_actors(inputs, sets))
            ratios += [times.ratio("Flax", name) for name in ("cell", "RNN")]
        print_row(f"{sets}, {batch}, {hidden}", *ratios)


def _actors(inputs: LSTMInputs, sets: int) -> dict[str, Jitted]:
    cell = lstm.flax_cell(inputs)
    rnn = jaxops.linen.RNN(cell, time_major=True, return_carry=True)

    def flax_step(params: Any, carry: Any, x: Array, reset: Array) -> Any:
        carry = jax.tree.map(lambda a: jnp.where(reset[:, None], 0, a), carry)
        return cell.apply({"params": params}, carry, x)

    def cell_step(weights: Any, carry: Any, x: Array, reset: Array) -> Any:
        function = jaxops.gru_cell if inputs.is_gru else jaxops.lstm_cell
        carry, y = function(weights, carry, x, reset=reset)
        return carry if inputs.is_gru else tuple(carry), y

    def rnn_step(params: Any, carry: Any, x: Array, reset: Array) -> Any:
        variables = {"params": {"cell": params}}
        carry, ys = rnn.apply(variables, x[None], initial_carry=carry, resets=reset[None])
        return carry, ys[0]

    def contender(step: Callable[..., Any], params: Any) -> Jitted:
        def rollout(params: Any, x: Array) -> Array:
            carry = cell.initialize_carry(jax.random.key(0), x.shape[1:])
            return lax.scan(lambda c, x: step(params, c, x, x[:, 0] > 2), carry, x)[1]

        if sets == 1:
            return Jitted(rollout, params, inputs.x)
        return Jitted(
            jax.vmap(rollout), *jax.tree.map(lambda a: np.stack([a] * sets), (params, inputs.x))
        )

    return {
        "Flax": contender(flax_step, flax_params(inputs)),
        "cell": contender(cell_step, inputs.weights),
        "RNN": contender(rnn_step, flax_params(inputs)),
    }


def streaming(timer: Timer) -> None:
    frames = 1, 4, 8
    print_header(
        "A few frames a call, with I = H and constant weights: onnxruntime's time over ours",
        ["B, H", *(f"{kind}, {count}" for kind in KINDS for count in frames)],
    )
    for batch, hidden in (1, 128), (4, 128), (1, 256), (1, 400), (4, 512):
        ratios = []
        for gru, count in itertools.product(KINDS.values(), frames):
            inputs = make_inputs(LSTMShape(count, batch, hidden, hidden), gru=gru)
            run = functools.partial(inputs.layer, jax.device_put(inputs.weights), time_major=True)
            ours = Jitted(lambda x, run=run: run(x)[1], inputs.x)
            times = timer({"onnxruntime": onnx_runtime(inputs), "ours": ours})
            ratios.append(times.ratio("onnxruntime", "ours"))
        print_row(f"{batch}, {hidden}", *ratios)


def narrow(timer: Timer) -> None:
    passes = {"forward": False, "both": True}
    types = "bfloat16", "float16"
    print_header(
        "The LSTM's time in float32 over that in 16 bits",
        ["T, B, I, H", *(f"{dtype}, {name}" for dtype in types for name in passes)],
    )
    for sizes in (
        (50, 1, 1024, 1024),
        (1, 1, 512, 512),
        (1000, 8, 32, 32),
        (128, 16, 128, 128),
        (32, 32, 512, 512),
    ):
        shape, ratios = LSTMShape(*sizes), []
        for dtype, train in itertools.product(types, passes.values()):
            contenders = {
                t: lstm.ours(make_inputs(shape, jnp.dtype(t)), train) for t in ("float32", dtype)
            }
            ratios.append(timer(contenders, tolerance=0.05).ratio("float32", dtype))
        print_row(shape, *ratios)


def _total(layer: Callable[..., Array]) -> Callable[..., Array]:
    return lambda params, x: jnp.sum(layer(params, x) ** 2)


def _mean_of_gradients(layer: Callable[..., Array]) -> Callable[..., Any]:
    each = jax.vmap(jax.grad(_total(layer)), (None, 1))
    return lambda params, x: jax.tree.map(lambda g: g.mean(0), each(params, x))


def _penalty_gradient(layer: Callable[..., Array]) -> Callable[..., Any]:
    return jax.grad(lambda params, x: jnp.sum(jax.grad(_total(layer), 1)(params, x) ** 2))


def _hessian_product(layer: Callable[..., Array]) -> Callable[..., Array]:
    gradient = jax.grad(_total(layer), 1)
    return lambda params, x: jax.jvp(functools.partial(gradient, params), (x,), (x,))[1]


# Name -> the shape, and a transform of `layer(params, x) -> outputs`.
DERIVATIVES = {
    "jacrev of the last output, in x": (
        LSTMShape(16, 1, 64, 512),
        lambda layer: jax.jacrev(lambda params, x: layer(params, x)[-1], 1),
    ),
    "vmap of grad, in x": (
        LSTMShape(32, 64, 256, 256),
        lambda layer: jax.vmap(jax.grad(_total(layer), 1), (None, 1)),
    ),
    "Mean of vmap of grad, in the weights": (LSTMShape(8, 64, 256, 256), _mean_of_gradients),
    "jvp": (
        LSTMShape(128, 16, 128, 128),
        lambda layer: lambda *args: jax.jvp(layer, args, args),
    ),
    "grad of grad": (LSTMShape(64, 16, 128, 128), _penalty_gradient),
    "jvp of grad, in x": (LSTMShape(64, 16, 128, 128), _hessian_product),
}


def derivatives(timer: Timer) -> None:
    print_header(
        "Their time over ours, and MiB of temporaries as XLA counts them",
        ["Work", "T, B, I, H", "Flax", "XLA path", "MiB", "Flax, MiB", "XLA path, MiB"],
    )
    for (name, (shape, transform)), (kind, gru) in itertools.product(
        DERIVATIVES.items(), KINDS.items()
    ):
        inputs = make_inputs(shape, gru=gru)
        programs = _layers(inputs)
        contenders = {
            k: Jitted(transform(f), params, inputs.x) for k, (f, params) in programs.items()
        }
        results = {k: contender() for k, contender in contenders.items()}
        if isinstance(results["Flax"], dict):
            results["Flax"] = convert.from_flax(results["Flax"])[0][0]
        check_agreement(results, 1e-3)
        times = timer(contenders, tolerance=None)
        sizes = [
            temporary_mebibytes(transform(f), params, inputs.x) for f, params in programs.values()
        ]
        print_row(
            f"{kind}: {name}",
            shape,
            *(times.ratio(k, "ours") for k in ("Flax", "XLA path")),
            *sizes,
        )


def _layers(inputs: LSTMInputs, result: int = 1) -> dict[str, tuple[Callable[..., Any], Any]]:
    """Functions of `(params, x)`, with their parameters. `result` 0 is the carry, 1 the outputs."""
    rnn = nn.RNN(lstm.flax_cell(inputs), time_major=True, return_carry=True)

    def ours(implementation: Any, weights: Any, x: Array) -> Any:
        return inputs.layer(weights, x, time_major=True, implementation=implementation)[result]

    return {
        "ours": (functools.partial(ours, None), inputs.weights),
        "Flax": (lambda p, x: rnn.apply({"params": {"cell": p}}, x)[result], flax_params(inputs)),
        "XLA path": (functools.partial(ours, "xla"), inputs.weights),
    }


def last_carry(_: Timer) -> None:
    shape = LSTMShape(365, 256, 32, 256)
    print_header(
        f"Only the last carry of {shape}: MiB of temporaries", ["", "Ours", "Flax", "XLA path"]
    )
    for kind, gru in KINDS.items():
        inputs = make_inputs(shape, gru=gru)
        print_row(
            kind,
            *(
                temporary_mebibytes(f, params, inputs.x)
                for f, params in _layers(inputs, 0).values()
            ),
        )


class FlaxScannedRNN(nn.Module):
    """What the example's `ScannedRNN` replaces."""

    @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
    @nn.compact
    def __call__(self, carry: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        inputs, resets = step
        return nn.GRUCell(recurrent_ppo.HIDDEN)(jnp.where(resets[:, None], 0, carry), inputs)


def ppo(timer: Timer) -> None:
    print_header("Three updates of the PPO example", ["Seeds", "Ours, ms", "Flax's time over ours"])
    for seeds in 1, 4:
        keys, contenders = jax.random.split(jax.random.key(0), seeds), {}
        for name, memory in ("Flax", FlaxScannedRNN()), ("ours", recurrent_ppo.ScannedRNN()):
            train = functools.partial(
                recurrent_ppo.train, recurrent_ppo.Agent(memory), 3, lambda: None
            )
            contenders[name] = Jitted(jax.vmap(train), keys)
        times = timer(contenders, tolerance=0.05)  # Rounding may change a sampled action.
        print_row(seeds, times.milliseconds("ours"), times.ratio("Flax", "ours"))


def main() -> None:
    args = parse(__doc__, [acting, streaming, narrow, derivatives, last_carry, ppo], rounds=7)
    set_up()
    for table in args.tables:
        table(args.timer)


if __name__ == "__main__":
    main()

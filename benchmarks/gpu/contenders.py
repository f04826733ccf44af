"""Benchmark one case of a kernel against XLA and its peers, by the GPU's clock.

Each kernel's module in this package has `CASES`, and a `SMOKE_TEST` case that is small enough to
interpret. A case's `str` labels its row. A cell's module also has `row`, and any other has
`contenders(case)`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._tuning import agreement, gpu_clock
from jaxops._tuning.agreement import ContenderSpec, compile_and_check
from jaxops._tuning.clock import Contender, Jitted
from jaxops._tuning.jobs import Step, Steps, gpu_step

_PEER_SLACK = 4  # Multiplies a peer's tolerance, because some peers sum in the 16-bit type.
_COPIES = 8


class Contenders(NamedTuple):
    """Every contender returns the same arrays in the same order.

    Attributes:
        function: `function(implementation, *args)` runs both as the kernel and as XLA.
        args: Pytrees of arrays on the device.
        bytes_moved: The fewest bytes that any contender must read and write.
        jax_peers: Further functions of `args`.
        torch_peers: Each takes `args` as tensors, sets up, and returns the call to be timed.
        select: The part of a result in which the peers have to agree.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    bytes_moved: int
    jax_peers: Mapping[str, Callable[..., Any]] = {}
    torch_peers: Mapping[str, Callable[..., Callable[[], Any]]] = {}
    select: Callable[[Any], Any] = lambda result: result


def row(make: Callable[[Any], Contenders], case: Any, kernel: str, *, autotune: bool) -> Steps:
    """A job that returns one row of the report. `kernel` is "pallas" or "interpret"."""
    yield Step("starting the profiler", exclusive=True)
    gpu_clock.warm_up()
    yield Step("making the inputs")
    function, args, bytes_moved, jax_peers, torch_peers, select = make(case)
    args = jax.device_put(args)
    tolerance = agreement.TOLERANCES[_narrowest_float(args)]

    def ours(implementation: str) -> Jitted:
        return Jitted(functools.partial(function, implementation), *args)

    def peer(*build: Any) -> ContenderSpec:
        how = {"convert": functools.partial(jax.tree.map, _as_array), "select": select}
        return ContenderSpec(functools.partial(*build), _PEER_SLACK * tolerance, **how)

    specs = {"kernel": ContenderSpec(lambda: ours(kernel), tolerance, is_kernel=True)}
    specs |= {name: peer(Jitted, f, *args) for name, f in jax_peers.items()}
    specs |= {name: peer(_in_torch, set_up, args) for name, set_up in torch_peers.items()}
    copy = Jitted(_copy, gpu_clock.large_buffer())
    copied_bytes = 2 * _COPIES * copy().nbytes

    passed, dropped = yield from compile_and_check(ours("xla"), specs, autotune=autotune)
    yield gpu_step("timing")
    times = gpu_clock.benchmark({**passed, "copy": copy})
    copy_rate, figures = copied_bytes / times.seconds("copy"), {}
    if "kernel" in passed:
        figures["kernel, µs"] = 1e6 * times.seconds("kernel")
        figures["Of a copy's rate"] = f"{bytes_moved / times.seconds('kernel') / copy_rate:.0%}"
        figures |= {f"{n} / kernel": times.ratio(n, "kernel") for n in passed if n != "kernel"}
    return {**figures, "Copy, TB/s": copy_rate / 1e12, "dropped": dropped, "seconds": times.samples}


def _copy(x: Array) -> Array:
    for _ in range(_COPIES):
        x = lax.optimization_barrier(x + 1)
    return x


def _narrowest_float(args: Any) -> str:
    types = {x.dtype.name for x in jax.tree.leaves(args)} & agreement.TOLERANCES.keys()
    return min(types, key=lambda name: jnp.finfo(name).nmant)


def _in_torch(set_up: Callable[..., Callable[[], Any]], args: Any) -> Contender:
    import torch

    call = set_up(*jax.tree.map(torch.from_dlpack, args))

    def contender(after: Array) -> Any:
        torch.from_dlpack(after)  # Makes PyTorch's stream wait for `after`, but not the host.
        result = call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return list(result) if isinstance(result, tuple) else result

    return gpu_clock.OnAnotherStream(contender)


def _as_array(x: Any) -> Array:
    return x if isinstance(x, Array) else jax.device_put(jnp.from_dlpack(x.detach().contiguous()))

"""One heat of a GPU kernel's race, timed on the device.

Each `gpu_<kernel>.py` but the LSTM's has `HEATS`, a `REHEARSAL` that is small enough to interpret,
and `lineup(heat)`. A *heat* is one problem to race on: a record whose `str` labels its row.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.common.timing import Contender, Times, best_ratio, jitted
from benchmarks.gpu.compare import Entrant, Kernel, as_it_is, compare
from jaxops._tuning import agreement, gpu_clock
from jaxops._tuning.jobs import Step, Steps

_SLACK = 4  # On the tolerance, for peers: some keep their sums in the 16-bit type.


class Lineup(NamedTuple):
    """Every contender returns the same arrays in the same order.

    Attributes:
        function: `function(implementation, *args)` runs both as the kernel and as XLA.
        args: Pytrees of arrays on the device.
        bytes_moved: The least that must be read and written.
        jax_peers: Further functions of `args`. Of "name: this" and "name: that", the faster counts.
        torch_peers: Each takes `args` as tensors, sets up, and returns the call to be timed.
        compared: The part of a result in which the peers have to agree.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    bytes_moved: int
    jax_peers: Mapping[str, Callable[..., Any]] = {}
    torch_peers: Mapping[str, Callable[..., Callable[[], Any]]] = {}
    compared: Callable[[Any], Any] = lambda result: result


def row(lineup: Callable[[Any], Lineup], heat: Any, kernel: Kernel, *, autotune: bool) -> Steps:
    """A job, which returns the row's figures."""
    yield Step("starting the profiler", alone=True)
    gpu_clock.warm_up()
    yield Step("making the inputs")
    function, args, bytes_moved, jax_peers, torch_peers, compared = lineup(heat)
    args = jax.device_put(args)
    tolerance = agreement.TOLERANCES[_narrowest_float(args)]

    def ours(implementation: str) -> Contender:
        return jitted(functools.partial(function, implementation), *args)

    def peer(build: Callable[..., Contender], *inputs: Any) -> Entrant:
        def in_order(result: Any) -> Any:
            return jax.tree.map(_as_array, compared(result))

        return Entrant(lambda: (build(*inputs), in_order), _SLACK * tolerance, compared)

    entrants = {"kernel": Entrant(lambda: as_it_is(ours(kernel)), tolerance)}
    entrants |= {name: peer(jitted, f, *args) for name, f in jax_peers.items()}
    entrants |= {name: peer(_in_torch, set_up, args) for name, set_up in torch_peers.items()}
    copy, copied_bytes = gpu_clock.copying()

    def race(contenders: Mapping[str, Contender]) -> Times:
        return gpu_clock.race({**contenders, "copy": copy})

    times, notes = yield from compare(ours("xla"), entrants, race, autotune=autotune)
    copy_rate, figures = copied_bytes / times.seconds("copy"), {}
    if "kernel" in times.turns:
        figures["kernel, µs"] = 1e6 * times.seconds("kernel")
        figures["Of a copy's rate"] = f"{bytes_moved / times.seconds('kernel') / copy_rate:.0%}"
        peers = (name.partition(":")[0] for name in times.turns if name not in ("kernel", "copy"))
        figures |= {f"{name} / kernel": best_ratio(times, name, "kernel") for name in peers}
    return {**figures, "Copy, TB/s": copy_rate / 1e12, "notes": notes, "seconds": times.turns}


def _narrowest_float(args: Any) -> str:
    types = {x.dtype.name for x in jax.tree.leaves(args)} & agreement.TOLERANCES.keys()
    return min(types, key=lambda name: jnp.finfo(name).nmant)


def _in_torch(set_up: Callable[..., Callable[[], Any]], args: Any) -> Contender:
    import torch

    call = set_up(*jax.tree.map(torch.from_dlpack, args))

    def contender(after: Array) -> Any:
        torch.from_dlpack(after)  # PyTorch's stream now waits for it, and the host does not.
        result = call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return list(result) if isinstance(result, tuple) else result

    return gpu_clock.OnAnotherStream(contender)


def _as_array(x: Any) -> Array:
    return x if isinstance(x, Array) else jax.device_put(jnp.from_dlpack(x.detach().contiguous()))

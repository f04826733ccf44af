"""One heat of a GPU kernel's race, timed on the device, and the table of several.

Each `gpu_<kernel>.py` but the LSTM's has `HEATS`, a `REHEARSAL` that is small enough to interpret,
and `lineup(heat)`. A *heat* is one problem to race on: a record whose `str` labels its row.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.race import Times, best_ratio, print_header, print_row
from jaxops._tuning import agreement, gpu_clock
from jaxops._tuning.children import Failure
from jaxops._tuning.gpu_clock import Contender
from jaxops._tuning.trial import checked_pair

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


class Result(NamedTuple):
    times: Times
    rate: float  # The kernel's bytes a second.
    copy_rate: float


def prepare(lineup: Callable[[Any], Lineup], heat: Any, rehearse: bool) -> Callable[[], Result]:
    """Compile the contenders and check that they agree. The result times them."""
    entrants = lineup(heat)
    args = jax.device_put(entrants.args)
    dtype = _narrowest_float(args)
    kernel = "interpret" if rehearse else "pallas"
    contenders, result = checked_pair(entrants.function, args, kernel, dtype)
    contenders["XLA"] = contenders.pop("xla")
    tolerance = _SLACK * agreement.TOLERANCES[dtype]

    def enter(name: str, build: Callable[[], Contender]) -> None:
        """A peer that fails or disagrees loses its own figure, and the others keep theirs."""
        try:
            contender = build()
            theirs = entrants.compared(contender(gpu_clock.warm_up()))
            agreement.check(jax.tree.map(_as_array, theirs), entrants.compared(result), tolerance)
        except Exception as error:
            print(f"{name} is left out of {heat}: {error}", file=sys.stderr)
        else:
            contenders[name] = contender

    for name, function in entrants.jax_peers.items():
        enter(name, functools.partial(gpu_clock.jitted, function, *args))
    for name, set_up in {} if rehearse else entrants.torch_peers.items():
        enter(name, functools.partial(_in_torch, set_up, args))
    copy, copied_bytes = gpu_clock.copying()
    bytes_moved = entrants.bytes_moved

    def measure() -> Result:
        times = gpu_clock.race(contenders | {"copy": copy})
        rates = bytes_moved / times.seconds("kernel"), copied_bytes / times.seconds("copy")
        return Result(times, *rates)

    return measure


def print_table(kernel: str, results: Sequence[tuple[Any, Result | Failure]]) -> None:
    names = [name for _, r in results if isinstance(r, Result) for name in r.times.turns]
    peers = [*dict.fromkeys(n.partition(":")[0] for n in names if n not in ("kernel", "copy"))]
    print_header(f"## {kernel}", ["Problem", "Ours, µs", "Of a copy's rate", *peers, "Copy, TB/s"])
    for heat, result in results:
        if isinstance(result, Failure):
            print_row(heat, result.reason)
            continue
        times, rate, copy_rate = result
        ratios = [best_ratio(times, peer, "kernel") for peer in peers]
        ours = 1e6 * times.seconds("kernel"), f"{rate / copy_rate:.0%}"
        print_row(heat, *ours, *ratios, copy_rate / 1e12)


def _narrowest_float(args: Any) -> str:
    types = {x.dtype.name for x in jax.tree.leaves(args)} & agreement.TOLERANCES.keys()
    return min(types, key=lambda name: jnp.finfo(name).nmant)


def _in_torch(set_up: Callable[..., Callable[[], Any]], args: Any) -> Contender:
    import torch

    call = set_up(*jax.tree.map(torch.from_dlpack, args))

    def contender(after: Array) -> Any:
        torch.from_dlpack(after)  # PyTorch's stream now waits for it, and the host does not.
        result = call()
        torch.cuda.synchronize()
        return list(result) if isinstance(result, tuple) else result

    return contender


def _as_array(x: Any) -> Array:
    return x if isinstance(x, Array) else jax.device_put(jnp.from_dlpack(x.detach().contiguous()))

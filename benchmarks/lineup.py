"""The contenders in one heat of a GPU kernel's race.

Each `gpu_<kernel>.py` has `HEATS`, a `REHEARSAL` that is small enough to interpret, and
`lineup(heat)`. A heat is a record whose `str` labels its row.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Lineup(NamedTuple):
    """Every contender returns the same arrays in the same order.

    Attributes:
        function: `function(implementation, *args)` runs both as the kernel and as XLA.
        args: Pytrees of arrays on the device.
        bytes_moved: The least that must be read and written.
        jax_peers: Further functions of `args`. Of "name: this" and "name: that", the faster counts.
        torch_peers: Each takes `args` as tensors, sets up, and returns the call to be timed.
        compared: The part of a result in which PyTorch has to agree.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    bytes_moved: int
    jax_peers: Mapping[str, Callable[..., Any]] = {}
    torch_peers: Mapping[str, Callable[..., Callable[[], Any]]] = {}
    compared: Callable[[Any], Any] = lambda result: result

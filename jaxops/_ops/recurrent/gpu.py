"""Hand a `Step` to the GPU kernel."""

from typing import Any

from jaxops._cell.graph import Operands, Step, Wanted
from jaxops._dispatch.plan import Offer


def offer(step: Step, steps: int, batch: int) -> Offer | str:
    """The offer, or why the kernel cannot take this step."""
    raise NotImplementedError


def recurrent(
    kernel: Any, operands: Operands, *, step: Step, reverse: bool, wanted: Wanted | None
) -> Any:
    """`xla.recurrent`, with the time loops in `kernel`."""
    raise NotImplementedError

"""Hand a `Step` to the GPU kernel. Only running it imports Pallas."""

from jaxops._ops.recurrent.gpu.loop import recurrent
from jaxops._ops.recurrent.gpu.offers import GPU_RULE, offer

__all__ = ["GPU_RULE", "offer", "recurrent"]

"""A persistent time loop for Hopper GPUs. `docs/contributing/gpu-kernels.md` has the design."""

from pallas_kernels.recurrent.config import Demands, LoopConfig, candidates, plan
from pallas_kernels.recurrent.op import pad, recurrent, unpad
from pallas_kernels.recurrent.steps import BackwardStep, ForwardStep, LoopOperands, Stack

__all__ = [
    "BackwardStep",
    "Demands",
    "ForwardStep",
    "LoopConfig",
    "LoopOperands",
    "Stack",
    "candidates",
    "pad",
    "plan",
    "recurrent",
    "unpad",
]

"""A persistent LSTM for Hopper GPUs. `docs/gpu-kernels.md` explains the design."""

from pallas_kernels.lstm.config import LSTMConfig, candidates, plan
from pallas_kernels.lstm.op import lstm

__all__ = ["LSTMConfig", "candidates", "lstm", "plan"]

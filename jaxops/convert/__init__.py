"""LSTM and GRU weights from and to PyTorch, Keras, ONNX, Flax and the block layout.

Each `from_*` gives the `layers` of `jaxops.stacked_lstm` or `jaxops.stacked_gru`: a tuple with
`(forward,)` or `(forward, backward)` for each layer. Each `to_*` takes them. No other framework is
imported, except that `from_onnx_model` imports `onnx`.
"""

from jaxops.convert._block import from_block, to_block
from jaxops.convert._flax import from_flax, to_flax
from jaxops.convert._keras import from_keras, to_keras
from jaxops.convert._onnx import from_onnx, to_onnx
from jaxops.convert._onnx_model import ONNXNode, from_onnx_model
from jaxops.convert._torch import from_torch, to_torch

__all__ = [
    "ONNXNode",
    "from_block",
    "from_flax",
    "from_keras",
    "from_onnx",
    "from_onnx_model",
    "from_torch",
    "to_block",
    "to_flax",
    "to_keras",
    "to_onnx",
    "to_torch",
]

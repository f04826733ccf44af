"""Fast LSTMs and other neural-network operations for JAX.

The Flax modules are in `jaxops.nnx` and `jaxops.linen`, which load Flax when first used.
"""

import importlib
from typing import TYPE_CHECKING

from jaxops._dispatch.choice import Choice, explain
from jaxops._ops.dense.activations import ACTIVATIONS, Activation, linear, relu, sigmoid, tanh
from jaxops._ops.dense.batch_fc import batch_fc
from jaxops._ops.dense.cosine_similarity import cosine_similarity
from jaxops._ops.dense.per_channel import add_shared_bias, prelu
from jaxops._ops.losses.cross_entropy import cross_entropy, cross_entropy_with_logits
from jaxops._ops.losses.linear_cross_entropy import linear_cross_entropy
from jaxops._ops.losses.multi_label import multi_label_cross_entropy
from jaxops._ops.losses.sequence_softmax import sequence_softmax
from jaxops._ops.losses.softmax import softmax
from jaxops._ops.recurrent.block import LSTMBlock, lstm_block_cell, lstm_block_time_loop
from jaxops._ops.recurrent.gru import gru, gru_cell, gru_init, stacked_gru
from jaxops._ops.recurrent.lstm import lstm, lstm_cell, lstm_init, lstm_zero_carry, stacked_lstm
from jaxops._ops.recurrent.recurrent import recurrent
from jaxops._ops.recurrent.weights import GRUWeights, LSTMCarry, LSTMWeights
from jaxops._ops.reduce.mapping import aggregate, apply
from jaxops._ops.reduce.reductions import reduce_max, reduce_min, reduce_sum
from jaxops._ops.sparse.entries import sparse_add_stored, sparse_top_k
from jaxops._ops.sparse.matrix import CSC, CSR
from jaxops._ops.sparse.products import sampled_matmul, sparse_matmul
from jaxops._ops.tables.bags import embedding_bag, embedding_scatter_add
from jaxops._ops.tables.gradients import row_sparse
from jaxops._ops.tables.hashing import hash_ids
from jaxops._ops.tables.lookup import embedding_lookup
from jaxops._ops.tables.training import table_optimizer
from jaxops._ops.tables.update import update_rows
from jaxops._ops.tensors.arrays import (
    add_n,
    batch_transpose,
    concat,
    fill_any_like,
    fill_zeros_like,
)
from jaxops._ops.tensors.patches import col2vol, vol2col
from jaxops._ops.top_k.classification_error import classification_error
from jaxops._ops.top_k.matmul import matmul_top_k
from jaxops._ops.top_k.top_k import top_k
from jaxops._simd import loading as _loading

__version__ = "0.2.0.dev0"

_loading.register_early()

__all__ = [
    "ACTIVATIONS",
    "CSC",
    "CSR",
    "Activation",
    "Choice",
    "GRUWeights",
    "LSTMBlock",
    "LSTMCarry",
    "LSTMWeights",
    "add_n",
    "add_shared_bias",
    "aggregate",
    "apply",
    "batch_fc",
    "batch_transpose",
    "classification_error",
    "col2vol",
    "concat",
    "cosine_similarity",
    "cross_entropy",
    "cross_entropy_with_logits",
    "embedding_bag",
    "embedding_lookup",
    "embedding_scatter_add",
    "explain",
    "fill_any_like",
    "fill_zeros_like",
    "gru",
    "gru_cell",
    "gru_init",
    "hash_ids",
    "linear",
    "linear_cross_entropy",
    "lstm",
    "lstm_block_cell",
    "lstm_block_time_loop",
    "lstm_cell",
    "lstm_init",
    "lstm_zero_carry",
    "matmul_top_k",
    "multi_label_cross_entropy",
    "prelu",
    "recurrent",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "relu",
    "row_sparse",
    "sampled_matmul",
    "sequence_softmax",
    "sigmoid",
    "softmax",
    "sparse_add_stored",
    "sparse_matmul",
    "sparse_top_k",
    "stacked_gru",
    "stacked_lstm",
    "table_optimizer",
    "tanh",
    "top_k",
    "update_rows",
    "vol2col",
]

if TYPE_CHECKING:
    from jaxops import convert as convert
    from jaxops import linen as linen
    from jaxops import nnx as nnx
else:

    def __getattr__(name: str) -> object:
        if name in ("convert", "linen", "nnx"):
            return importlib.import_module(f"jaxops.{name}")
        raise AttributeError(f"module 'jaxops' has no attribute {name!r}")

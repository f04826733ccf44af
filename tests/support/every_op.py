"""One small call of every public operation on arrays, for the tests that must leave none out.

The inputs are valid, but have what trips a careless implementation: padding, and empty rows.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from tests.support.matrix_cases import normal
from tests.support.programs import quick_jit, small_tiles

BATCH = 8


class Call(NamedTuple):
    """`function(*batched, *shared)`. The batch is the first axis of `batched` and each result."""

    function: Callable
    batched: tuple
    shared: tuple = ()

    @property
    def args(self):
        return *self.batched, *self.shared


def with_gradients(function):
    """`function`'s results, and the gradient of their squares for each float in its argument."""

    def run(args):
        def loss(args):
            results = function(args)
            floats = [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.floating)]
            return sum(jnp.sum(y * y).astype("float32") for y in floats), results

        grads, results = jax.grad(loss, has_aux=True, allow_int=True)(args)
        return results, jax.tree.map(lambda g: None if g.dtype == jax.float0 else g, grads)

    return run


X, CUBE, STATE = normal(BATCH, 6), normal(BATCH, 2, 6), normal(BATCH, 2)
PROBS = 0.5 + 0.4 * np.tanh(X)
LABELS, LENGTHS = np.int32([5, -1, 0, 3, 1, 1, 4, 2]), np.int32([2, 0, 1, 2, 2, 1, 0, 2])
IDS, TABLE = np.arange(2 * BATCH, dtype=np.int32).reshape(BATCH, 2) * 3 % 11 - 1, normal(10, 6)
EMPTY = np.arange(BATCH)[:, None] == 1
WEIGHTS = normal(6, 8), normal(2, 8), normal(8)
BLOCK_WEIGHTS = normal(8, 8), normal(8)


def _lstm(x, lengths, *weights):
    return jaxops.lstm(jaxops.LSTMWeights(*weights), x, seq_lengths=lengths)


def _lstm_with_options(x, mask, peephole, *weights):
    options = {"forget_bias": 1.0, "cell_clip": 0.5, "reverse": True, "checkpoint_every": 2}
    weights = jaxops.LSTMWeights(*weights, jnp.concatenate([peephole, peephole[:1]]))
    return jaxops.lstm(weights, x, mask=mask[..., 0], resets=mask[..., 1], **options)


def _stacked_lstm(x, lengths, *weights):
    return jaxops.stacked_lstm([(jaxops.LSTMWeights(*weights),) * 2], x, seq_lengths=lengths)


def _gru_weights(kernel, recurrent_kernel, bias):
    return jaxops.GRUWeights(kernel[:, :6], recurrent_kernel[:, :6], bias[:6], bias[6:])


def _gru(x, lengths, *weights):
    return jaxops.gru(_gru_weights(*weights), x, seq_lengths=lengths)


def _gru_cell(x, h, *weights):
    return jaxops.gru_cell(
        _gru_weights(*weights), h, x, reset=x.sum(1) > 0, reset_carry=weights[2][:2]
    )


def _stacked_gru(x, lengths, *weights):
    before = _gru_weights(*weights)._replace(recurrent_bias=None)
    # At this rate the masks, which differ under shard_map, keep every unit.
    dropout = {"recurrent_dropout": 1e-9, "key": jax.random.key(0)}
    return jaxops.stacked_gru([(before,)], x, seq_lengths=lengths, **dropout)


def _recurrent(x, h, lengths, kernel, recurrent_kernel, bias):
    def cell(h, x):
        gate, candidate = jnp.split((x @ kernel + h @ recurrent_kernel + bias)[:4], 2)
        new = h + jax.nn.sigmoid(gate) * (jnp.tanh(candidate) - h)
        return new.astype(h.dtype), new

    return jaxops.recurrent(cell, h, x, seq_lengths=lengths)


def _lstm_cell(x, c, *weights):
    return jaxops.lstm_cell(jaxops.LSTMWeights(*weights), (c, c), x, reset=x.sum(1) > 0)


def _lstm_block_time_loop(x, c, w, b):
    return jaxops.lstm_block_time_loop(x, c, c, w, b, data_format="NTS")


def _sequence_softmax(x):
    return jax.vmap(jaxops.sequence_softmax, (0, None))(x, np.int32([0, 2, 2, 5]))


def _sparse(dense):
    """A matrix with a row for each example, as a device would build from its part of a batch."""
    return jaxops.CSR.fromdense(dense * (dense > -0.5).astype(dense.dtype), capacity=dense.size)


def _sampled_matmul(a, b):
    return jaxops.sampled_matmul(a, b, _sparse(a)).todense()


def _embedding_scatter_add(ids, rows, table):
    return jax.vmap(jaxops.embedding_scatter_add, (None, 0, 0))(table, ids, rows)


def _update_rows(ids, rows, table):
    tx = optax.adagrad(0.1)
    table, _ = jaxops.update_rows(tx, table, tx.init(table.astype("float32")), ids, rows)
    return jaxops.embedding_lookup(table, ids)


def _row_sparse_step(ids, weights, table):
    def loss(table):
        pooled = jaxops.embedding_bag(table, ids, weights=weights)
        return jnp.sum(pooled * jaxops.embedding_lookup(table, ids).sum(0))

    # A table of this example's own, or `shard_map` would sum the devices' gradients.
    table = jaxops.embedding_scatter_add(table, ids, jaxops.embedding_lookup(table, ids))
    tx = jaxops.table_optimizer(optax.adagrad(0.1))
    updates, _ = tx.update(jaxops.row_sparse(jax.grad(loss))(table), tx.init(table), table)
    return jaxops.embedding_lookup(optax.apply_updates(table, updates), ids)


def _sparse_methods(x, w):
    s = _sparse(x).tocsc()
    again = jaxops.CSR.from_coo(*s.to_coo(), s.shape, capacity=s.capacity + 1)
    return again.todense(), s.sum(1), s @ w


def _linear_cross_entropy(x, labels, kernel, bias):
    return jaxops.linear_cross_entropy(x, kernel, labels, bias=bias, label_smoothing=0.1)


def _matmul_top_k(queries, items):
    return jaxops.matmul_top_k(queries, items, 2)


def _sparse_softmax(x, scale):
    s = (2 * _sparse(x) * scale).astype(x.dtype)
    return jaxops.softmax(s).todense(), jaxops.softmax(s.tocsc()).todense()


CALLS = {
    "add_n": Call(lambda x, y: jaxops.add_n([x, y]), (X, PROBS)),
    "add_shared_bias": Call(jaxops.add_shared_bias, (X,), (normal(2),)),
    "aggregate": Call(lambda *xs: jaxops.aggregate(jnp.multiply, *xs, axis=1), (X,), (X[0],)),
    "apply": Call(lambda *xs: jaxops.apply(jnp.multiply, *xs), (X,), (X[0],)),
    "batch_fc": Call(
        lambda *args: jaxops.batch_fc(*args, activation="tanh", slot_axis=1),
        (CUBE,),
        (normal(2, 6, 2), normal(2, 2)),
    ),
    "batch_transpose": Call(jaxops.batch_transpose, (CUBE,)),
    "classification_error": Call(lambda *args: jaxops.classification_error(*args, 3), (X, LABELS)),
    "col2vol": Call(lambda x: jaxops.col2vol(x, (1, 1, 2, 4), (1, 1, 2)), (CUBE,)),
    "concat": Call(lambda x, y: jaxops.concat([x, y], 1), (X, STATE)),
    "cosine_similarity": Call(jaxops.cosine_similarity, (X * ~EMPTY, PROBS)),
    "cosine_similarity of all pairs": Call(
        lambda a, b: jaxops.cosine_similarity(a[:, None], b), (X,), (TABLE,)
    ),
    "cross_entropy": Call(jaxops.cross_entropy, (PROBS, LABELS)),
    "cross_entropy_with_logits": Call(jaxops.cross_entropy_with_logits, (X, LABELS)),
    "cross_entropy_with_logits, smoothed": Call(
        lambda *args: jaxops.cross_entropy_with_logits(*args, label_smoothing=0.1), (X, LABELS)
    ),
    "embedding_bag": Call(
        lambda ids, w, table: jaxops.embedding_bag(table, ids, weights=w), (IDS, STATE), (TABLE,)
    ),
    "embedding_bag's mean": Call(
        lambda ids, table: jaxops.embedding_bag(table, ids, combiner="mean"),
        (np.where(EMPTY, -1, IDS),),
        (TABLE,),
    ),
    "embedding_lookup": Call(lambda ids, t: jaxops.embedding_lookup(t, ids), (IDS,), (TABLE,)),
    "embedding_scatter_add": Call(_embedding_scatter_add, (IDS, CUBE), (TABLE,)),
    "fill_any_like": Call(lambda x: jaxops.fill_any_like(x, 3), (X,)),
    "fill_zeros_like": Call(jaxops.fill_zeros_like, (X,)),
    "linear": Call(jaxops.linear, (X,)),
    "linear_cross_entropy": Call(_linear_cross_entropy, (X, LABELS), (normal(6, 8), normal(8))),
    "linear_cross_entropy in tiles": Call(
        small_tiles()(_linear_cross_entropy), (STATE, LABELS), (normal(2, 12), normal(12))
    ),
    "gru": Call(_gru, (CUBE, LENGTHS), WEIGHTS),
    "gru_cell": Call(_gru_cell, (X, STATE), WEIGHTS),
    "stacked_gru": Call(_stacked_gru, (CUBE, LENGTHS), WEIGHTS),
    "lstm": Call(_lstm, (CUBE, LENGTHS), WEIGHTS),
    "lstm with options": Call(
        _lstm_with_options, (normal(BATCH, 4, 6), normal(BATCH, 4, 2) > 0), (normal(2, 2), *WEIGHTS)
    ),
    "lstm_block_cell": Call(
        lambda x, c, w, b: jaxops.lstm_block_cell(x, c, c, w, b), (X, STATE), BLOCK_WEIGHTS
    ),
    "lstm_block_time_loop": Call(_lstm_block_time_loop, (CUBE, STATE), BLOCK_WEIGHTS),
    "lstm_cell": Call(_lstm_cell, (X, STATE), WEIGHTS),
    "recurrent": Call(_recurrent, (CUBE, STATE, LENGTHS), WEIGHTS),
    "matmul_top_k": Call(_matmul_top_k, (X,), (TABLE,)),
    "matmul_top_k in tiles": Call(small_tiles()(_matmul_top_k), (STATE,), (normal(12, 2),)),
    "multi_label_cross_entropy": Call(jaxops.multi_label_cross_entropy, (PROBS, X > 0)),
    "prelu": Call(jaxops.prelu, (X,), (normal(2),)),
    "reduce_max": Call(lambda x: jaxops.reduce_max(x, 1), (CUBE,)),
    "reduce_min": Call(lambda x: jaxops.reduce_min(x, 2), (CUBE,)),
    "reduce_sum": Call(lambda x: jaxops.reduce_sum(x, 1), (CUBE,)),
    "relu": Call(jaxops.relu, (X,)),
    "row_sparse": Call(jax.vmap(_row_sparse_step, (0, 0, None)), (IDS, STATE), (TABLE,)),
    "sampled_matmul": Call(_sampled_matmul, (X,), (normal(6, 6),)),
    "sequence_softmax": Call(_sequence_softmax, (X,)),
    "sigmoid": Call(jaxops.sigmoid, (X,)),
    "softmax": Call(lambda x, where: jaxops.softmax(x, where=where), (X, (X > -1) & ~EMPTY)),
    "sparse_add_stored": Call(
        lambda x, bias: jaxops.sparse_add_stored(_sparse(x), bias).todense(), (X,), (X[0],)
    ),
    "sparse_matmul": Call(lambda x, w: (x @ _sparse(w), _sparse(x) @ w), (X,), (normal(6, 2),)),
    "sparse_matrix methods": Call(_sparse_methods, (X,), (normal(6, 2),)),
    "sparse_matrix softmax": Call(_sparse_softmax, (X,), (X[0],)),
    "sparse_top_k": Call(lambda x: jaxops.sparse_top_k(_sparse(abs(x)), 2), (X,)),
    "stacked_lstm": Call(_stacked_lstm, (CUBE, LENGTHS), WEIGHTS),
    "tanh": Call(jaxops.tanh, (X,)),
    "top_k": Call(lambda x: jaxops.top_k(x, 2), (CUBE,)),
    "update_rows": Call(jax.vmap(_update_rows, (0, 0, None)), (IDS, CUBE), (TABLE,)),
    "vol2col": Call(lambda x: jaxops.vol2col(x, (1, 2, 2)), (normal(BATCH, 2, 2, 2, 4),)),
}
ARGS = {name: call.args for name, call in CALLS.items()}


def call_all(args):
    """One program for all is much the cheapest to compile."""
    return {name: CALLS[name].function(*args[name]) for name in args}


@functools.cache
def on_one_device():
    """The results and the gradients under JAX's default settings."""
    return jax.device_get(quick_jit(with_gradients(call_all))(ARGS))


def assert_leaves_close(found, expected):
    def check(path, x, y):
        np.testing.assert_allclose(x, y, rtol=2e-5, atol=2e-5, err_msg=str(path), strict=True)

    jax.tree.map_with_path(check, found, expected)

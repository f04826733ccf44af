"""What each original operation computes, in NumPy, for the sections of docs/upstream.md.

A section gives the operands that its rows use, and the right result under each row's name.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from tests.support import oracle

_RANDOM = np.random.default_rng(0)


def normal(*shape):
    return _RANDOM.normal(size=shape).astype(np.float32)


class Sparse(NamedTuple):
    format: str
    dense: np.ndarray

    @property
    def arrays(self):
        matrix = scipy.sparse.coo_array(self.dense).asformat(self.format.lower())
        return matrix.data, matrix.indices, matrix.indptr


M, N = 4, 6
A, B, C, D, g, old = normal(6, M, N)
row, col = 3 * normal(N), normal(M, 1)
p, p1, p2, alpha, beta, scale = 0.1, 0.7, 1.3, 1.5, -0.5, 2.5
labels = np.int32([A[0].argmax(), A[1].argmin(), A[2].argsort()[-2], 5])
stored = np.array([[1, 0, 1, 1, 0, 1], [0] * 6, [0, 0, 0, 0, 1, 0], [1, 1, 0, 1, 0, 0]], bool)
dense = normal(M, N) * stored
s, t = Sparse("CSR", dense), Sparse("CSC", dense)

_COMMON = "M N A B C D g old row col p p1 p2 alpha beta scale labels s t"
SECTIONS = {}


def section(title):
    """Register a function that returns its own operands, and the results."""

    def register(function):
        def with_common_operands():
            operands, results = function()
            return {name: globals()[name] for name in _COMMON.split()} | operands, results

        SECTIONS[title] = with_common_operands

    return register


@section("Activations")
def _():
    y = B
    return {"y": y}, {
        "sigmoid": 1 / (1 + np.exp(-A)),
        "relu": A * (A > 0),
        "tanh": 2 / (1 + np.exp(-2 * A)) - 1,
        "linear": A,
        "sigmoid (backward)": g * y * (1 - y),
        "relu (backward)": g * (y > 0),
        "tanh (backward)": g * (1 - y**2),
        "linear (backward)": g,
    }


@section("Element functions and aggregators")
def _():
    return {}, {
        "identity": A,
        "add": A + B,
        "add2": p1 * A + p2 * B,
        "sub": A - B,
        "mul": A * B,
        "div": A / B,
        "squaredDiff": (A - B) ** 2,
        "first": A,
        "second": B,
        "classificationError": 1.0 * ((p < A) ^ (p < B)),
        "sum": A.sum(1),
        "max": A.max(1),
        "min": A.min(1),
        "HL_FLOAT_MAX": np.inf,
    }


@section("Map and reduce")
def _():
    return {}, {
        "DEFINE_MATRIX_UNARY_OP": A * A,
        "DEFINE_MATRIX_UNARY_PARAMETER_OP": A * p,
        "DEFINE_MATRIX_BINARY_OP": (A + B, A - B),
        "DEFINE_MATRIX_BINARY_PARAMETER_OP": A + p * B,
        "DEFINE_MATRIX_TERNARY_OP": A + B * C,
        "DEFINE_MATRIX_TERNARY_PARAMETER_OP": p1 * A + p2 * B * C,
        "DEFINE_MATRIX_QUATERNARY_OP": A * B + C * D,
        "DEFINE_MATRIX_QUATERNARY_PARAMETER_OP": (A + p * B, C * D),
        "hl_cpu_apply_unary_op": np.exp(A),
        "hl_cpu_apply_binary_op": np.maximum(A, row),
        "hl_cpu_apply_ternary_op": A + B * col,
        "hl_cpu_apply_quaternary_op": A - B * C * D,
        "hl_cpu_matrix_row_op": p1 * col + p2 * (A * B).sum(1, keepdims=True),
        "hl_cpu_matrix_column_op": row + (A - B).max(0),
        "hl_sse_matrix_row_op": abs(A).sum(1),
        "hl_sse_matrix_column_op": abs(A).sum(0),
        "hl_sse_column_op_with_rem": abs(A).sum(0)[:5],
        "hl_matrix_column_op": abs(A).min(0),
        "hl_agg_op": row[:4].sum(),
        "hl_check_align": abs(A)[:, 1:].sum(1),
    }


@section("Fixed reductions")
def _():
    results = {"hl_vector_abs_sum": abs(row).sum()}
    for name, reduce in {"sum": np.sum, "max": np.max, "min": np.min}.items():
        results[f"hl_matrix_row_{name}"] = reduce(A, 1)[:, None]
        results[f"hl_matrix_column_{name}"] = reduce(A, 0)[None]
        results[f"hl_vector_{name}"] = reduce(row)
    return {}, results


@section("Arithmetic and layout")
def _():
    bias, volume = normal(2), normal(2, 3, 4, 5)
    geometry = {"window": (2, 3, 2), "strides": (1, 2, 3), "padding": (0, 1, 1)}
    window, strides, padding = map(np.array, geometry.values())
    counts = (volume.shape[1:] + 2 * padding - window) // strides + 1
    cols = normal(2 * window.prod(), counts.prod())
    patches, adjoint = np.zeros_like(cols), np.zeros_like(volume)
    for i, (channel, *offset) in enumerate(np.ndindex(2, *window)):
        for j, place in enumerate(np.ndindex(*counts)):
            at = place * strides - padding + offset
            if ((at >= 0) & (at < volume.shape[1:])).all():
                patches[i, j] = volume[channel, *at]
                adjoint[channel, *at] += cols[i, j]
    return {"bias": bias, "volume": volume, "cols": cols, "num": 2, **geometry}, {
        "hl_matrix_add": alpha * A + beta * B,
        "hl_matrix_zero_mem": row * (np.arange(N) >= 2),
        "hl_matrix_rotate (clockwise)": A[::-1].T,
        "hl_matrix_rotate (anticlockwise)": A[:, ::-1].T,
        "batchTranspose": volume[0].transpose(0, 2, 1),
        "hl_matrix_add_shared_bias": A + scale * bias[np.arange(N) // 3],
        "hl_matrix_collect_shared_bias": bias + scale * g.reshape(M, 2, 3).sum((0, 2)),
        "hl_vector_cast2int": np.trunc(row).astype(int),
        "hl_matrix_vol2Col": patches,
        "hl_matrix_col2Vol": alpha * adjoint + beta * volume,
    }


@section("Softmax, losses, PReLU and cosine")
def _():
    def softmax(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    def cosine(a, b):
        return scale * (a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(-1))

    def d_cosine(a, b):
        aa, bb = (a * a).sum(1, keepdims=True), (b * b).sum(1, keepdims=True)
        return gm[:, None] * (scale * b / np.sqrt(aa * bb) - cosine(a, b)[:, None] * a / aa)

    y, probs, slopes, gm = softmax(A), softmax(B), normal(2), normal(M)
    is_label, slope = np.arange(N) == labels[:, None], np.where(A > 0, 1, slopes.repeat(3))
    likelihood = np.where(stored, probs, 1 - probs)
    return {"P": probs, "slopes": slopes, "gm": gm, "offsets": np.int32([0, 2, 2, 5])}, {
        "hl_matrix_softmax": y,
        "hl_matrix_softmax_derivative": y * (g - (g * y).sum(1, keepdims=True)),
        "hl_sequence_softmax_forward": np.hstack([softmax(row[:2]), softmax(row[2:5]), 0]),
        "hl_matrix_cross_entropy": -np.log(probs[is_label]),
        "hl_matrix_cross_entropy_bp": old - is_label / probs,
        "hl_matrix_multi_binary_cross_entropy": col[:, 0] - np.log(likelihood).sum(1),
        "hl_matrix_multi_binary_cross_entropy_bp": old + np.where(stored, -1, 1) / likelihood,
        "hl_param_relu_forward": A * slope,
        "hl_param_relu_backward_diff": old + g * slope,
        "hl_param_relu_backward_w": (g * A * (A < 0)).reshape(M, 2, 3).sum((0, 2)),
        "hl_cossim": cosine(A, B),
        "hl_cossim (shared row)": cosine(A, row),
        "hl_cossim_derivative": (d_cosine(A, B), d_cosine(B, A)),
    }


@section("Top-k and tables")
def _():
    def best_two(x):
        order = np.argsort(-x, 1, kind="stable")[:, :2]
        values = np.take_along_axis(x, order, 1)
        return values, np.where(values > -np.inf, order, -1)

    table, ids = normal(5, N), np.int32([3, -1, 3, 9])
    chooses = 1.0 * (ids[:, None] == np.arange(N))
    misses = best_two(A)[1] != labels[:, None]
    return {"table": table, "ids": ids, "k": 2}, {
        "hl_matrix_top_k": best_two(A),
        "hl_sparse_matrix_top_k": best_two(np.where(stored, dense, -np.inf)),
        "hl_matrix_classification_error": 1.0 * misses.all(1),
        "hl_matrix_classification_error (early)": 1.0 * misses[:, 0],
        "hl_matrix_select_rows": old + chooses[:, :5] @ table,
        "hl_matrix_add_to_rows": table + chooses[:, :5].T @ A,
        "hl_vector_select_from": chooses @ row,
    }


@section("Sparse storage")
def _():
    (data, indices, indptr), (t_data, t_indices, t_indptr) = s.arrays, t.arrays
    packed = np.hstack([data.view(np.int32), indptr, indices])
    arrays = {"data": data, "indices": indices, "indptr": indptr, "packed": packed}
    return {**arrays, "nnz": data.size}, {
        "hl_malloc_sparse_matrix": np.zeros((M, N)),
        "hl_construct_sparse_matrix": dense,
        "hl_construct_sparse_matrix (one buffer)": dense,
        "HL_NO_VALUE": 1.0 * stored,
        "sparsity": stored.mean(),
        "hl_free_sparse_matrix": True,
        "hl_destruct_sparse_matrix": True,
        "hl_memcpy_csr_matrix": 2 * dense,
        "hl_memcpy_csc_matrix": 2 * dense,
        "hl_memcpy_from_csr_matrix": (data, indptr, indices),
        "hl_memcpy_from_csc_matrix": (t_data, t_indices, t_indptr),
        "hl_memcpy_sparse_matrix": 1.0 * stored,
        "hl_sparse_matrix_get_rows": (indptr, t_indices),
        "hl_sparse_matrix_get_cols": (indices, t_indptr),
        "hl_sparse_matrix_get_value": dense[stored],
    }


@section("Sparse arithmetic")
def _():
    left, right = normal(M, M), normal(N, N)
    return {"L": left, "R": right}, {
        "hl_matrix_csr2dense": dense,
        "hl_matrix_csc2dense": dense,
        "hl_matrix_csr_mul_dense": alpha * dense @ right + beta * C,
        "hl_matrix_csc_mul_dense": alpha * dense @ right + beta * C,
        "hl_matrix_dense_mul_csr": alpha * left @ dense + beta * C,
        "hl_matrix_dense_mul_csc": alpha * left @ dense + beta * C,
        "hl_sparse_matrix_mul (CSR)": stored * (alpha * left.T @ B + beta * dense),
        "hl_sparse_matrix_mul (CSC)": stored * (alpha * A @ right.T + beta * dense),
        "hl_sparse_matrix_column_sum": row + scale * dense.sum(0),
        "hl_sparse_matrix_add_bias": stored * (dense + scale * row),
        "hl_sparse_matrix_add_dense": stored * (alpha * D + beta * dense),
    }


@section("`batch_fc`")
def _():
    x, w, b, g = normal(2, 3, 4), normal(2, 4, 5), normal(2, 5), normal(2, 3, 5)
    y = x @ w + b[:, None]
    packed = {"xp": np.hstack(x), "wp": np.hstack(w), "bp": np.hstack(b)[None]}
    return {"x": x, "w": w, "b": b, "g": g, **packed, "S": 2, "N": 3, "I": 4, "O": 5}, {
        "batch_fc": y,
        "batch_fc (the layer's act)": y * (y > 0),
        "batch_fc (backward)": (g @ w.mT, x.mT @ g, g.sum(1)),
        "batch_fc (batchcount)": np.hstack(y),
        "batch_fc (transpose_weight)": y,
    }


@section("The block LSTM")
def _():
    def loop(w, b, **options):
        return list(oracle.block_time_loop(x, c0, y0, w, b, **options))

    x, c0, y0, w, b = normal(4, 3, 5), 4 * normal(3, 2), normal(3, 2), normal(7, 8), normal(8)
    peephole, lengths = tuple(normal(3, 2)), np.int32([4, 0, 2])
    ifzo = np.int32([0, 1, 4, 5, 2, 3, 6, 7])
    _, c, *_, y = loop(w[:, ifzo], b[ifzo])
    _, fused_c, *_, fused_y = loop(w, b, forget_bias=1)
    last = [
        np.vstack([[a], steps])[lengths, range(3)] for a, steps in [(c0, fused_c), (y0, fused_y)]
    ]
    first_step = loop(w, b, peephole=peephole, forget_bias=p1, cell_clip=p2)
    operands = {"x": x, "c0": c0, "y0": y0, "w": w, "b": b, "peephole": peephole}
    return {**operands, "lengths": lengths, "ifzo": ifzo, "n": 3, "I": 5}, {
        "lstmBlockCell": [steps[0] for steps in first_step],
        "lstmBlockTimeLoop": loop(w, b, peephole=peephole, max_seq_length=3),
        "lstmCell": (c[0], y[0]),
        "LSTMBlockCell": [steps[0] for steps in loop(w, b, forget_bias=1, cell_clip=3)],
        "BlockLSTM": loop(w, b, max_seq_length=3, forget_bias=1, cell_clip=3),
        "BlockLSTMV2": y,
        "LSTMBlockFusedCell": (last, fused_y * (np.arange(4)[:, None] < lengths)[..., None]),
    }


@section("Paddle-Lite")
def _():
    x, y = _RANDOM.integers(-(2**29), 2**29, (2, 2, 3, 4), np.int32)
    return {"X": x, "Y": y, "dim": (-1, 0), "keep_dim": True, "AxisTensor": [1]}, {
        "reduce_max": x.max((0, 2), keepdims=True),
        "reduce_max (reduce_all)": x.max(),
        "fill_any_like": np.full(x.shape, 16777217),
        "fill_any_like (dtype)": np.full(x.shape, -2),
        "fill_zeros_like": np.zeros_like(x),
        "sum": x + y + x,
        "concat": np.concatenate([x, y], 2),
        "concat (AxisTensor)": np.concatenate([x, y], 1),
    }

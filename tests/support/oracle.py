"""The LSTM and its gradients in float64 NumPy, sharing no code and no method with the package.

It takes one row at a time, drops the padding, cuts the rest into segments and runs each alone.
"""

from typing import NamedTuple

import numpy as np

# Name -> the function, and its derivative given its output.
ACTIVATIONS = {
    "sigmoid": (lambda x: 0.5 + 0.5 * np.tanh(x / 2), lambda y: y * (1 - y)),
    "relu": (lambda x: np.maximum(x, 0), lambda y: y > 0),
    "tanh": (np.tanh, lambda y: 1 - y**2),
    "linear": (lambda x: x, np.ones_like),
}


class Step(NamedTuple):
    x: np.ndarray
    old_c: np.ndarray
    old_h: np.ndarray
    i: np.ndarray
    f: np.ndarray
    g: np.ndarray
    o: np.ndarray
    unclipped: np.ndarray
    c: np.ndarray
    activated_c: np.ndarray
    h: np.ndarray


def float64(array):
    return None if array is None else np.asarray(array).astype(np.float64)


class OracleCell:
    """One step for one row, forwards and backwards."""

    def __init__(
        self, weights, forget_bias=0.0, cell_clip=None, gate_fn="sigmoid", activation_fn="tanh"
    ):
        self.kernel, self.recurrent, self.bias, peephole = map(float64, weights)
        self.peephole = np.zeros((3, len(self.recurrent))) if peephole is None else peephole
        self.forget_bias = forget_bias
        self.clip = cell_clip if cell_clip and cell_clip > 0 else np.inf
        self.gate, self.gate_slope = ACTIVATIONS[gate_fn]
        self.activate, self.activation_slope = ACTIVATIONS[activation_fn]
        self.grads = [
            np.zeros_like(w) for w in (self.kernel, self.recurrent, self.bias, self.peephole)
        ]

    def forward(self, x, c, h):
        i, f, g, o = np.split(x @ self.kernel + h @ self.recurrent + self.bias, 4)
        i = self.gate(i + self.peephole[0] * c)
        f = self.gate(f + self.peephole[1] * c + self.forget_bias)
        g = self.activate(g)
        unclipped = f * c + i * g
        new_c = np.clip(unclipped, -self.clip, self.clip)
        o = self.gate(o + self.peephole[2] * new_c)
        activated_c = self.activate(new_c)
        return Step(x, c, h, i, f, g, o, unclipped, new_c, activated_c, o * activated_c)

    def backward(self, s, dc, dh):
        """Add to `grads`, and return the gradients of the step's x, c and h."""
        do = dh * s.activated_c * self.gate_slope(s.o)
        dc = dc + dh * s.o * self.activation_slope(s.activated_c) + do * self.peephole[2]
        dc = dc * (np.abs(s.unclipped) < self.clip)
        di = dc * s.g * self.gate_slope(s.i)
        df = dc * s.old_c * self.gate_slope(s.f)
        dg = dc * s.i * self.activation_slope(s.g)
        d = np.concatenate([di, df, dg, do])
        dpeephole = np.stack([di * s.old_c, df * s.old_c, do * s.c])
        terms = np.outer(s.x, d), np.outer(s.old_h, d), d, dpeephole
        for total, term in zip(self.grads, terms, strict=True):
            total += term
        dc = dc * s.f + di * self.peephole[0] + df * self.peephole[1]
        return self.kernel @ d, dc, self.recurrent @ d


def segments(real, resets, reverse):
    """One row's steps as lists, in running order. Only the first list gets the initial carry."""
    runs = [[]]
    for t in np.flatnonzero(real):
        if resets[t] and (runs[-1] or not reverse):
            runs.append([])
        runs[-1].append(t)
    return [run[::-1] for run in runs[::-1]] if reverse else runs


def lstm(weights, x, **options):
    """`jaxops.lstm` for x [B, T, I]. Returns `((c, h), ys)`."""
    return lstm_vjp(weights, x, **options)[0]


def lstm_vjp(
    weights,
    x,
    *,
    initial_carry=None,
    seq_lengths=None,
    mask=None,
    resets=None,
    reverse=False,
    **cell_options,
):
    """The results, and a function from their cotangents to those of `(weights, x, carry)`."""
    cell, x = OracleCell(weights, **cell_options), float64(x)
    batch, steps, hidden = *x.shape[:2], len(cell.recurrent)
    real = np.ones((batch, steps), bool) if mask is None else np.asarray(mask)
    if seq_lengths is not None:
        real = real & (np.arange(steps) < np.asarray(seq_lengths)[:, None])
    resets = np.zeros_like(real) if resets is None else np.asarray(resets)
    c, h = map(float64, initial_carry or np.zeros((2, batch, hidden)))
    ys = np.zeros((batch, steps, hidden))

    history = []  # In running order: (row, t, step), or (row, None, None) for a reset.
    for row in range(batch):
        for n, segment in enumerate(segments(real[row], resets[row], reverse)):
            if n > 0:
                c[row] = h[row] = 0
                history.append((row, None, None))
            for t in segment:
                step = cell.forward(x[row, t], c[row].copy(), h[row].copy())
                c[row], h[row], ys[row, t] = step.c, step.h, step.h
                history.append((row, t, step))

    def pullback(cotangents):
        (dc, dh), dys = map(float64, cotangents[0]), float64(cotangents[1])
        dx = np.zeros_like(x)
        for row, t, step in reversed(history):
            if step is None:
                dc[row] = dh[row] = 0
            else:
                dx[row, t], dc[row], dh[row] = cell.backward(step, dc[row], dh[row] + dys[row, t])
        dweights = (*cell.grads[:3], None if weights[3] is None else cell.grads[3])
        return dweights, dx, None if initial_carry is None else (dc, dh)

    return ((c, h), ys), pullback


def block_time_loop(x, c, y, w, b, *, peephole=None, max_seq_length=None, **cell_options):
    """The seven outputs i, c, f, o, z, h, y for x [T, B, I], stacked as [7, T, B, H]."""
    x, c, y, w, b = map(float64, (x, c, y, w, b))
    steps, batch, in_features = x.shape
    hidden = c.shape[1]
    order = np.arange(4 * hidden).reshape(4, hidden)[[0, 2, 1, 3]].ravel()
    cell = OracleCell(
        (w[:in_features, order], w[in_features:, order], b[order], peephole), **cell_options
    )
    outputs = np.zeros((7, steps, batch, hidden))
    for row in range(batch):
        state = c[row], y[row]
        for t in range(steps if max_seq_length is None else max_seq_length):
            s = cell.forward(x[t, row], *state)
            state = s.c, s.h
            outputs[:, t, row] = s.i, s.c, s.f, s.o, s.g, s.activated_c, s.h
    return outputs

"""A user's program, which `test_typing.py` checks and nothing runs.

Each `ignore` marks a mistake that an editor must report: an unnecessary one is an error here.
"""

from typing import Any, assert_type

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from jax import Array

import jaxops

x, key, rngs = jnp.ones((2, 5, 3)), jax.random.key(0), nnx.Rngs(0)
WithCarry = tuple[Any, Array]


def linen_rnn(flag: bool, either: jaxops.linen.RNN):
    from jaxops.linen import RNN

    cell = nn.GRUCell(8)
    plain, carrying = RNN(cell, unroll=2, name="rnn"), RNN(cell, return_carry=True)
    assert_type(plain(x, seq_lengths=[5, 2], init_key=key, implementation="xla"), Array)
    assert_type(plain(x, return_carry=True), WithCarry)
    assert_type(carrying(x, resets=x[..., 0] > 0), WithCarry)
    assert_type(carrying(x, return_carry=False), Array)
    assert_type(RNN(cell, False, True)(x), WithCarry)
    assert_type(RNN(cell, return_carry=flag)(x), Any)
    assert_type(plain(x, return_carry=flag), Any)
    assert_type(either(x), Any)
    linen_rnn(flag, carrying)
    nn.Bidirectional(plain, carrying)

    RNN(cell, time_mayor=True)  # pyright: ignore[reportCallIssue]
    RNN(cell, implementation="fast")  # pyright: ignore[reportArgumentType]
    plain(x, seq_lenghts=[5, 2])  # pyright: ignore[reportCallIssue]
    either(x, rngs=rngs)  # pyright: ignore[reportCallIssue]


def nnx_rnn(flag: bool, either: jaxops.nnx.RNN):
    from jaxops.nnx import RNN

    cell = nnx.GRUCell(3, 8, rngs=rngs)
    plain, carrying = RNN(cell, unroll=2, rngs=rngs), RNN(cell, return_carry=True)
    assert_type(plain(x, seq_lengths=[5, 2], rngs=rngs, implementation="xla"), Array)
    assert_type(plain(x, return_carry=True), WithCarry)
    assert_type(carrying(x, resets=x[..., 0] > 0), WithCarry)
    assert_type(carrying(x, return_carry=False), Array)
    assert_type(RNN(cell, return_carry=flag)(x), Any)
    assert_type(plain(x, return_carry=flag), Any)
    assert_type(either(x), Any)
    nnx_rnn(flag, carrying)
    nnx.Bidirectional(plain, carrying)

    RNN(cell, time_mayor=True)  # pyright: ignore[reportCallIssue]
    RNN(cell, implementation="fast")  # pyright: ignore[reportArgumentType]
    plain(x, seq_lenghts=[5, 2])  # pyright: ignore[reportCallIssue]
    either(x, init_key=key)  # pyright: ignore[reportCallIssue]


class Subclass(jaxops.nnx.RNN):
    def last(self) -> Array:
        return self(x, return_carry=True)[0]


def stacks():
    layers = jaxops.convert.from_torch({})
    model = jaxops.nnx.LSTM.from_weights(layers, forget_bias=1.0, deterministic=True)
    twin, _ = jaxops.linen.GRU.from_weights(layers, dtype=jnp.bfloat16, name="encoder")
    assert_type(model, jaxops.nnx.LSTM)
    assert_type(twin, jaxops.linen.GRU)
    assert_type(model(x)[1], Array)
    print(model.forward_0.kernel, model.time_major)
    assert_type(twin.step(None, x)[1], Array)
    assert_type(jaxops.convert.to_torch(model.to_weights()), dict[str, np.ndarray])

    jaxops.nnx.LSTM(3, 8, num_layer=2, rngs=rngs)  # pyright: ignore[reportCallIssue]
    jaxops.linen.LSTM(8, num_layer=2)  # pyright: ignore[reportCallIssue]
    jaxops.nnx.GRU.from_weights(layers, drop_out=0.1)  # pyright: ignore[reportCallIssue]
    jaxops.linen.GRU.from_weights(layers, drop_out=0.1)  # pyright: ignore[reportCallIssue]
    twin(x, seq_lenghts=[5, 2])  # pyright: ignore[reportCallIssue]


def layers():
    assert_type(jaxops.nnx.Embed(9, 4, dtype=jnp.bfloat16, rngs=rngs).bag(x), Array)
    assert_type(jaxops.nnx.PReLU(dtype=jnp.bfloat16)(x), Array)
    assert_type(jaxops.linen.BatchFC(4)(x), Array)

    jaxops.nnx.Embed(9, 4)  # pyright: ignore[reportCallIssue]
    jaxops.nnx.Embed(9, 4, d_type=jnp.bfloat16, rngs=rngs)  # pyright: ignore[reportCallIssue]
    jaxops.nnx.PReLU(num_slope=2)  # pyright: ignore[reportCallIssue]
    jaxops.linen.Embed(9, 4, d_type=jnp.bfloat16)  # pyright: ignore[reportCallIssue]
    jaxops.linen.PReLU(num_slope=2)  # pyright: ignore[reportCallIssue]


def functions():
    def cell(h: Array, x: Array) -> tuple[Array, dict[str, Array]]:
        return h + x, {"h": h}

    assert_type(jaxops.recurrent(cell, x[:, 0], x), tuple[Array, dict[str, Array]])
    assert_type(jaxops.lstm(jaxops.lstm_init(key, 3, 8), x)[0].h, Array)
    assert_type(jaxops.gru(jaxops.gru_init(key, 3, 8), x), tuple[Array, Array])

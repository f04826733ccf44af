"""The inputs of an LSTM or a GRU, and the contenders: jaxops, Flax and PyTorch.

Everything is time-major, the native layout of PyTorch and onnxruntime. A forward contender returns
the outputs. A training contender returns the outputs, then the gradients of x and of each of our
weights. Flax and PyTorch need their `from_*_result` to reach that form.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

import jaxops
from benchmarks.common.timing import Contender, Jitted
from jaxops import convert


class LSTMShape(NamedTuple):
    steps: int
    batch: int
    features: int
    hidden: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    @property
    def forward_flops(self) -> int:
        return 8 * self.steps * self.batch * self.hidden * (self.features + self.hidden)


class LSTMInputs(NamedTuple):
    weights: Any
    x: np.ndarray
    d_outputs: np.ndarray

    @property
    def is_gru(self) -> bool:
        return isinstance(self.weights, jaxops.GRUWeights)

    @property
    def layer(self) -> Callable[..., Any]:
        return jaxops.gru if self.is_gru else jaxops.lstm


def make_inputs(shape: LSTMShape, dtype: Any = np.float32, *, gru: bool = False) -> LSTMInputs:
    rng = np.random.default_rng(0)

    def normal(*dims: int, scale: float = 1.0) -> Any:
        return (scale * rng.standard_normal(dims, np.float32)).astype(dtype)

    steps, batch, features, hidden = shape
    width = (3 if gru else 4) * hidden
    arrays = (
        normal(features, width, scale=features**-0.5),
        normal(hidden, width, scale=hidden**-0.5),
        normal(width, scale=0.1),
    )
    weights = (
        jaxops.GRUWeights(*arrays, normal(hidden, scale=0.1))
        if gru
        else jaxops.LSTMWeights(*arrays)
    )
    return LSTMInputs(weights, normal(steps, batch, features), normal(steps, batch, hidden))


def jax_contender(
    outputs: Callable[..., jax.Array], params: Any, inputs: LSTMInputs, train: bool, *more: Any
) -> Jitted:
    def with_gradients(params: Any, x: jax.Array, d_outputs: jax.Array, *more: Any) -> Any:
        ys, pullback = jax.vjp(lambda params, x: outputs(params, x, *more), params, x)
        d_params, d_x = pullback(d_outputs)
        return ys, d_x, d_params

    if train:
        return Jitted(with_gradients, params, inputs.x, inputs.d_outputs, *more)
    return Jitted(outputs, params, inputs.x, *more)


def ours(
    inputs: LSTMInputs,
    train: bool,
    lengths: np.ndarray | None = None,
    resets: np.ndarray | None = None,
    **options: Any,
) -> Jitted:
    options = {"time_major": True} | options

    def outputs(weights: Any, x: jax.Array, lengths: Any, resets: Any) -> jax.Array:
        return inputs.layer(weights, x, seq_lengths=lengths, resets=resets, **options)[1]

    return jax_contender(outputs, inputs.weights, inputs, train, lengths, resets)


def from_flax_result(result: Any) -> Any:
    ys, d_x, d_params = result
    ((d_weights,),) = convert.from_flax(d_params)
    return ys, d_x, d_weights


def flax_cell(inputs: LSTMInputs) -> nn.RNNCellBase:
    return (nn.GRUCell if inputs.is_gru else nn.OptimizedLSTMCell)(
        inputs.d_outputs.shape[-1],
        param_dtype=inputs.x.dtype,
        # `apply` traces the initialiser, and the default one refuses 16-bit types.
        recurrent_kernel_init=nn.initializers.zeros,
    )


def flax_rnn(inputs: LSTMInputs, train: bool, unroll: int = 1) -> Contender:
    rnn = nn.RNN(flax_cell(inputs), time_major=True, unroll=unroll)

    def outputs(params: Any, x: jax.Array) -> Any:
        return rnn.apply({"params": {"cell": params}}, x)

    return jax_contender(outputs, convert.to_flax([(inputs.weights,)]), inputs, train)


def pytorch(
    inputs: LSTMInputs, train: bool, lengths: np.ndarray | None = None, device: str = "cpu"
) -> Contender:
    """On a GPU, this is cuDNN. Packing and unpacking ragged rows is not timed.

    Both 16-bit types run as float16: PyTorch gives bfloat16 cuDNN's slow algorithm from H = 256.
    """
    import torch

    dtype = torch.float16 if inputs.x.dtype.itemsize == 2 else torch.float32

    def tensor(array: Any) -> Any:
        return torch.tensor(np.asarray(array, np.float32), dtype=dtype, device=device)

    sizes = inputs.x.shape[-1], inputs.d_outputs.shape[-1]
    module = torch.nn.GRU if inputs.is_gru else torch.nn.LSTM
    lstm = module(*sizes, device=device, dtype=dtype).train(train)
    state_dict = convert.to_torch([(inputs.weights,)])
    lstm.load_state_dict({key: tensor(array) for key, array in state_dict.items()})
    lstm.flatten_parameters()
    x, d_outputs, packed = tensor(inputs.x), tensor(inputs.d_outputs), None
    if device == "cuda" and not torch.backends.cudnn.is_acceptable(x):
        raise RuntimeError("PyTorch would not use cuDNN")
    if lengths is not None:
        packed, d_packed = (
            torch.nn.utils.rnn.pack_padded_sequence(array, lengths.tolist(), enforce_sorted=False)
            for array in (x, d_outputs)
        )
        x, d_outputs = packed.data, d_packed.data
    leaves = x.requires_grad_(train), *list(lstm.parameters())[: 4 if inputs.is_gru else 3]

    def contender() -> Any:
        with torch.inference_mode(not train):
            ys = lstm(x)[0] if packed is None else lstm(packed)[0].data
        gradients = torch.autograd.grad(ys, leaves, d_outputs) if train else ()
        if device == "cuda":
            torch.cuda.synchronize()
        return packed, ys, *gradients

    contender()  # Load cuDNN now. It takes seconds, during which no other job has to be paused.
    return contender


def from_pytorch_result(result: Any, steps: int) -> list[np.ndarray]:
    from torch.nn.utils.rnn import pad_packed_sequence as unpack

    packed, sequences, d_weights = result[0], [x.detach() for x in result[1:3]], result[3:]
    if packed is not None:
        sequences = [unpack(packed._replace(data=x), total_length=steps)[0] for x in sequences]
    d_recurrent_bias = (d.chunk(3)[2] for d in d_weights[3:])
    arrays = *sequences, *(d.t() for d in d_weights[:3]), *d_recurrent_bias
    return [x.float().cpu().numpy() for x in arrays]

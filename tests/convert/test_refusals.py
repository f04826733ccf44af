"""What cannot be converted is refused by name, and no weight is left behind."""

import re

import numpy as np
import pytest

from jaxops import convert
from tests.convert.stacks import random_grus, random_layers, zeroed

pytestmark = [pytest.mark.optimize(False), pytest.mark.version_independent]

ONE, BOTH, STACK = random_layers(1), random_layers(2), random_layers(2, 2)
PEEPHOLES = random_layers(1, peephole=True)
UNEVEN = [ONE[0] + random_layers(1, hidden=2)[0]]
AFTER, BEFORE = random_grus(1), random_grus(1, reset_after=False)
ONLY_RECURRENT_BIAS = zeroed(AFTER, "bias")


def refused(message, kind=ValueError):
    return pytest.raises(kind, match=re.escape(message))


def zeros(*shapes):
    return [np.zeros(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("prefix", ["", "encoder.", "encoder.lstm", "decoder.lstm."])
def test_a_wrong_prefix_lists_the_lstm_keys(prefix):
    state_dict = convert.to_torch(ONE, "encoder.lstm.") | convert.to_torch(ONE, "cell.", cell=True)
    with refused(f"no LSTM or GRU at prefix {prefix!r}. Try 'encoder.lstm.', 'cell.'") as error:
        convert.from_torch(state_dict | {"head.weight": 0}, prefix)
    assert all(key in str(error.value) for key in state_dict)
    assert "head" not in str(error.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"weight_hr_l0": (2, 5)},
            "projection (proj_size), which LSTMWeights cannot hold: 'weight_hr",
        ),
        ({"weight_hh_l0": None, "weight_hh_l0_orig": (20, 5)}, "not have: 'weight_hh_l0_orig'"),
        ({"norm.weight": (20,)}, "not have: 'norm.weight'"),
        ({"weight_ih": (20, 3)}, "not have: 'weight_ih'"),
        ({"weight_ih_l7": (20, 10)}, "not have: 'weight_ih_l7'"),
        ({"bias_hh_l1": None}, "lacks 'bias_hh_l1'"),
        ({"weight_ih_l1_reverse": None}, "lacks 'weight_ih_l1_reverse'"),
        ({"weight_hh_l0": (5, 5)}, "got (5, 5), as in a plain RNN"),
        (
            {"weight_ih_l0": (3, 20)},
            "weight_ih_l0 must have shape (20, 20) (weight_hh_l0 has H = 5)",
        ),
        ({"bias_hh_l0": (1,)}, "bias_hh_l0 must have shape (20,)"),
        ({"weight_ih_l1": (20, 5)}, "to take the outputs of layers[0]"),
    ],
)
def test_from_torch(changes, message):
    changed = {key: shape and np.zeros(shape, np.float32) for key, shape in changes.items()}
    state_dict = {k: v for k, v in (convert.to_torch(STACK) | changed).items() if v is not None}
    with refused(message):
        convert.from_torch(state_dict)


@pytest.mark.parametrize("prefix", ["rnns.0.module.", "rnns.0."])
@pytest.mark.parametrize(
    "raw",
    [
        "weight_hh_l0_raw",
        "weight_ih_l0_reverse_orig",
        "weight_hh_l0_g",
        "weight_hh_raw",
        "raw_weight_hh_l0",
        "parametrizations.weight_hh_l0.original",
    ],
)
def test_raw_weights_in_a_wrapper_are_named(prefix, raw):
    state_dict = convert.to_torch(BOTH, "rnns.0.module.") | convert.to_torch(BOTH, "rnns.1.")
    state_dict[f"rnns.0.{raw}"] = state_dict["rnns.0.module.weight_hh_l0"]
    with refused(f"raw weights, which a plain LSTM or GRU does not have: 'rnns.0.{raw}'"):
        convert.from_torch(state_dict, prefix)
    assert len(convert.from_torch(state_dict, "rnns.1.")[0]) == 2


def test_a_checkpoint_without_an_lstm_lists_its_keys():
    with refused("No key is an LSTM's or a GRU's; it has 'epoch', 'model'"):
        convert.from_torch({"epoch": 3, "model": convert.to_torch(ONE)})
    with refused("'10', '11' and 88 more"):
        convert.from_torch(dict.fromkeys(range(100)))


LSTM = (3, 20), (5, 20), (20,)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([], "has none until it is built"),
        (
            zeros(*LSTM, (5, 2), (2,)),
            "arrays[4] must have shape [H, gates x H], got (2,); leave out",
        ),
        (zeros(*LSTM, (5, 2)), "arrays[3] has no recurrent kernel after it; leave out"),
        (zeros((9, 3), *LSTM), "leave out the weights of other kinds of layer"),
        (zeros((3, 5), (5, 5), (5,)), "as in a plain RNN. jaxops.recurrent runs any cell: docs/"),
        (zeros((3, 15), (5, 15)), "arrays[0] starts a GRU with no bias, which does not show"),
        (zeros((3, 15), (5, 15), (30,)), "a bias of 6H = 30, as in the layout of CuDNNGRU"),
        (zeros(*LSTM, (5, 15), (5, 15), (2, 15)), "arrays holds both LSTMs and GRUs"),
        ([zeros(*LSTM), zeros((5, 15), (5, 15), (15,))], "arrays holds both LSTMs and GRUs"),
        (zeros((3, 6), *[(2, 6)] * 5), "could be a GRU's bias or the next GRU's kernel"),
        (
            zeros(*LSTM, *LSTM, (5, 20), (5, 20)),
            "3 -> 5, 3 -> 5, 5 -> 5, which do not form a stack",
        ),
        (zeros(*LSTM[:2], (40,)), "arrays[2] is a bias of 8H = 40, as in the layout of CuDNNLSTM"),
        ([zeros(*LSTM * 3)], "arrays[0] must be one layer, but holds 3 LSTMs"),
    ],
)
def test_from_keras(arrays, message):
    with refused(message):
        convert.from_keras(arrays)


W, R = (1, 20, 3), (1, 20, 5)


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (convert.from_onnx, [(20, 3), R], "w must have shape [D, G, I]"),
        (convert.from_onnx, [(2, 20, 3), R], "both have 1 direction or both 2"),
        (convert.from_onnx, [(3, 20, 3), (3, 20, 5)], "both have 1 direction or both 2"),
        (convert.from_onnx, [W, R, (2, 40)], "b must have shape (1, 40)"),
        (convert.from_onnx, [W, R, (1, 40), (3, 5)], "p must have shape (1, 15)"),
        (convert.from_onnx, [(1, 15, 3), (1, 15, 5)], "pass reset_after=True if the node has"),
        (convert.from_onnx, [(1, 5, 3), (1, 5, 5)], "as in a plain RNN"),
        (convert.from_block, [(8, 21), (21,)], "w must have shape [I + H, 4H], got (8, 21)"),
        (convert.from_block, [(4, 20), (20,)], "w must have shape [I + H, 4H], got (4, 20)"),
        (convert.from_block, [(8, 20), (5,)], "b must have shape (20,)"),
        (convert.from_block, [(8, 20), (20,), (2, 5)], "peephole must have shape (3, 5)"),
    ],
)
def test_wrong_shapes(function, shapes, message):
    with refused(message):
        function(*zeros(*shapes))


def test_reset_after_must_fit_the_arrays():
    with refused("reset_after=False, but arrays[2] is the bias of a GRU with reset_after=True"):
        convert.from_keras(convert.to_keras(AFTER), reset_after=False)
    with refused("reset_after is for a GRU"):
        convert.from_keras(zeros(*LSTM), reset_after=True)
    with refused("reset_after is for a GRU"):
        convert.from_onnx(*zeros(W, R), reset_after=False)
    with refused("reset_after must be True or False, got 'no'", TypeError):
        convert.from_onnx(*convert.to_onnx(AFTER), reset_after="no")
    with refused("p must be None: w and r are a GRU's"):
        convert.from_onnx(*convert.to_onnx(AFTER)[:3], *zeros((1, 15)), reset_after=True)


def test_from_flax_for_a_gru():
    params = convert.to_flax(AFTER)
    with refused("params has 'hr/bias', which Flax's GRU cells do not have"):
        convert.from_flax(params | {"hr": params["hn"]})
    with refused("hn/bias in params must have shape (5,)"):
        convert.from_flax(params | {"hn": params["hn"] | {"bias": zeros((1,))[0]}})
    for gates, message in [(5, "as in a plain RNN"), (20, "(5, 15) (as in Flax's GRU)")]:
        kernel, recurrent_kernel, bias = zeros((3, gates), (5, gates), (gates,))
        dense = {"kernel": kernel, "bias": bias}
        with refused(message):
            convert.from_flax({"dense_i": dense, "dense_h": {"kernel": recurrent_kernel}})


def test_from_flax():
    params = convert.to_flax(ONE)
    kernel, bias = zeros((3, 4), (5,))
    with refused("'LSTMCell_0/ii/kernel'"):
        convert.from_flax({"params": {"LSTMCell_0": params}})
    with refused("params has 'ii/bias', which Flax's LSTM cells do not have"):
        convert.from_flax(params | {"ii": params["ii"] | {"bias": bias}})
    with refused("params['backward_rnn'] lacks 'ho/kernel', 'ho/bias'"):
        convert.from_flax({"forward_rnn": params, "backward_rnn": params | {"ho": {}}})
    with refused("ig/kernel in params must have shape (3, 5)"):
        convert.from_flax(params | {"ig": {"kernel": kernel}})


@pytest.mark.parametrize(
    ("function", "layers", "options", "message"),
    [
        (convert.to_torch, PEEPHOLES, {}, "layers[0][0] has peepholes, which PyTorch's LSTM"),
        (convert.to_keras, PEEPHOLES, {}, "layers[0][0] has peepholes, which Keras's LSTM"),
        (convert.to_flax, PEEPHOLES, {}, "layers[0][0] has peepholes, which Flax's LSTM"),
        (convert.to_torch, ONE, {"bias": False}, "bias is not zero, and bias=False"),
        (convert.to_keras, ONE, {"use_bias": False}, "bias is not zero, and use_bias=False"),
        (convert.to_torch, BOTH, {"cell": True}, "one direction of one layer, but layers has 2"),
        (convert.to_torch, random_layers(2, 1), {}, "got the sizes [[5, 5], [5]]"),
        (convert.to_torch, UNEVEN, {}, "got the sizes [[5, 2]]"),
        (convert.to_onnx, UNEVEN, {}, "one hidden size for ONNX, got [5, 2]"),
        (convert.to_onnx, STACK, {}, "one layer for an ONNX node, got 2"),
        (convert.to_flax, STACK, {}, "one layer for a Flax cell, got 2"),
        (convert.to_block, STACK, {}, "one layer for the block layout, got 2"),
        (convert.to_block, BOTH, {}, "layers[0] has a backward direction"),
        (convert.to_flax, ONE, {"cell": "GRUCell"}, "cell must be one of 'linen.LSTMCell'"),
        (convert.to_flax, ONE, {"cell": "nnx.GRUCell"}, "cell must be one of 'linen.LSTMCell'"),
        (convert.to_flax, AFTER, {"cell": "nnx.LSTMCell"}, "cell must be one of 'linen.GRUCell'"),
        (convert.to_flax, AFTER, {"cell": "nnx.GRUCell"}, "[0].recurrent_bias is not zero"),
        (convert.to_flax, BEFORE, {}, "layers[0][0] resets before the recurrent product"),
        (convert.to_torch, BEFORE, {}, "recurrent_bias is None), which PyTorch's GRU cannot do"),
        (convert.to_torch, ONLY_RECURRENT_BIAS, {"bias": False}, "recurrent_bias is not zero"),
        (convert.to_keras, ONLY_RECURRENT_BIAS, {"use_bias": False}, "recurrent_bias is not zero"),
        (convert.to_keras, BEFORE, {"reset_after": True}, "a Keras GRU with reset_after=False"),
        (convert.to_onnx, AFTER, {"reset_after": False}, "a node with linear_before_reset=1"),
        (convert.to_onnx, [AFTER[0] + BEFORE[0]], {}, "both directions must have one form"),
        (convert.to_block, AFTER, {}, "layers holds a GRU"),
    ],
)
def test_what_the_other_framework_cannot_hold(function, layers, options, message):
    with refused(message):
        function(layers, **options)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (convert.from_torch, [object()], "such as model.state_dict(), got object"),
        (convert.from_torch, [{}, None], "prefix must be a string"),
        (convert.from_torch, [{"_all_weight_values.0.param": 0}], "has quantized weights"),
        (convert.from_keras, [object()], "such as layer.get_weights(), got object"),
        (convert.from_flax, [object()], "nnx.state(module), got object"),
        (convert.from_onnx, [object(), *zeros(R)], "w must be an array of numbers, got object"),
        (convert.from_onnx, [np.zeros(W, np.int8), *zeros(R)], "w must be a floating-point"),
        (convert.to_torch, [ONE[0][0]], "layers must be a list"),
    ],
)
def test_wrong_types(function, arguments, message):
    with refused(message, TypeError):
        function(*arguments)

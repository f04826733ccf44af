"""The signatures that editors see, against Flax's and against the code that runs."""

import inspect
import typing

import pytest
from flax import linen as nn
from flax import nnx

import jaxops


def parameters(function):
    """Each parameter's default, with the keys of `**options: Unpack[...]` spelled out."""
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            [options] = typing.get_args(parameter.annotation)
            found |= dict.fromkeys(options.__annotations__)
        else:
            found[name] = parameter.default
    return found


@pytest.mark.parametrize("method", ["__init__", "__call__"])
@pytest.mark.parametrize(("ours", "theirs"), [(jaxops.linen, nn), (jaxops.nnx, nnx)])
def test_rnn_has_every_parameter_of_flaxs_with_its_default(ours, theirs, method):
    ours, theirs = (parameters(getattr(api.RNN, method)) for api in (ours, theirs))
    assert {name: ours[name] for name in theirs} == theirs


@pytest.mark.parametrize("api", [jaxops.linen, jaxops.nnx])
def test_each_overload_of_rnn_has_the_parameters_of_the_call(api):
    call = inspect.unwrap(api.RNN.__call__)
    assert {frozenset(parameters(f)) for f in typing.get_overloads(call)} == {
        frozenset(parameters(call))
    }


@pytest.mark.parametrize(("name", "added"), [("Embed", "implementation"), ("PReLU", "num_slopes")])
def test_an_nnx_layer_lists_the_parameters_of_flaxs(name, added):
    ours, theirs = (parameters(getattr(api, name).__init__) for api in (jaxops.nnx, nnx))
    assert ours.keys() == {*theirs, added}


@pytest.mark.parametrize("api", [jaxops.linen, jaxops.nnx])
def test_from_weights_lists_the_options_that_weights_do_not_set(api):
    sizes = {"features", "in_features", "hidden_features", "num_layers", "bidirectional"}
    options = {*parameters(api.LSTM.__init__), *parameters(api.GRU.__init__)}
    options -= {"self", "peephole", "reset_after", *sizes}
    assert parameters(api.LSTM.from_weights).keys() == {"layers", *options}

"""Random layers and inputs of few sizes, so that the converters' tests share compilations."""

import numpy as np

import jaxops
from tests.support.cases import make_case

BATCH, STEPS, FEATURES, HIDDEN = 4, 6, 3, 5
X = np.random.default_rng(0).normal(size=(BATCH, STEPS, FEATURES)).astype(np.float32)
LENGTHS = np.array([6, 1, 4, 3], np.int32)


def random_layers(*directions, in_features=FEATURES, hidden=HIDDEN, **options):
    """A layer for each number of directions. The options are those of `make_case`."""
    layers = []
    for n, count in enumerate(directions):
        sizes = {"in_features": in_features, "hidden": hidden}
        cases = [make_case(seed=2 * n + d, **sizes, **options) for d in range(count)]
        layers.append(tuple(case.weights for case in cases))
        in_features = count * hidden
    return tuple(layers)


def random_grus(*directions, reset_after=True, **options):
    """As `random_layers`, so that no bias is zero."""

    def gru(lstm):
        *arrays, peephole = lstm
        arrays = [array[..., : 3 * len(lstm.recurrent_kernel)] for array in arrays]
        return jaxops.GRUWeights(*arrays, peephole[0] if reset_after else None)

    layers = random_layers(*directions, peephole=True, **options)
    return tuple(tuple(map(gru, layer)) for layer in layers)


def zeroed(layers, *fields):
    """The layers with zeros in those of these fields that are not None."""

    def zero(weights):
        arrays = {name: a for name, a in weights._asdict().items() if a is not None}
        return weights._replace(**{n: np.zeros_like(a) for n, a in arrays.items() if n in fields})

    return tuple(tuple(map(zero, layer)) for layer in layers)


def run(layers, x=X, **options):
    is_gru = isinstance(layers[0][0], jaxops.GRUWeights)
    return (jaxops.stacked_gru if is_gru else jaxops.stacked_lstm)(layers, x, **options)


def outputs(layers, x=X, **options):
    return run(layers, x, **options)[1]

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


def outputs(layers, x=X, **options):
    return jaxops.stacked_lstm(layers, x, **options)[1]

"""vol2col and col2vol."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import matrix_oracles
from tests.support.matrix_cases import with_gradients
from tests.support.outside import onnx_cases
from tests.support.programs import quick_jit

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]


@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding"),
    [
        ((2, 3, 4, 5), (2, 3, 2), 1, (1, 0, 2)),
        ((1, 5, 7, 6), (1, 2, 3), (3, 4, 2), (2, 0, 1)),  # Gaps, and places that no patch reaches.
        ((2, 0, 1, 2), (2, 1, 2), 1, (1, 0, 0)),  # Nothing but padding.
    ],
)
@pytest.mark.version_independent
def test_exact_on_integers_and_with_nan(shape, window, strides, padding):
    options = {"window": window, "strides": strides, "padding": padding}
    random = np.random.default_rng(0)
    x = random.integers(-(2**26), 2**26, (2, 3, *shape), np.int32)
    cols = random.integers(-(2**26), 2**26, matrix_oracles.vol2col(x, **options).shape, np.int32)
    special = np.float32([np.nan, np.inf, *range(60)])
    for pair in (x, cols), (special[x % 62], special[cols % 62]):
        found = quick_jit(
            lambda x, cols: (jaxops.vol2col(x, **options), jaxops.col2vol(cols, x.shape, **options))
        )(*pair)
        np.testing.assert_array_equal(
            found[0], matrix_oracles.vol2col(pair[0], **options), strict=True
        )
        expected = matrix_oracles.col2vol(pair[1], shape, **options)
        np.testing.assert_array_equal(found[1], expected, strict=True)


@pytest.mark.version_independent
def test_overlaps_of_bfloat16_are_added_up_in_float32():
    x, cols = np.ones((1, 7, 7, 7), jnp.bfloat16), np.full((343, 343), 1 + 2**-7, jnp.bfloat16)
    _, grad = with_gradients(lambda x: jaxops.vol2col(x, 7, padding=3))(cols, x)
    volume = quick_jit(lambda cols: jaxops.col2vol(cols, x.shape, 7, padding=3))(cols)
    overlaps = np.array([4, 5, 6, 7, 6, 5, 4])
    expected = np.einsum("d,h,w", *[overlaps] * 3) * (1 + 2**-7)
    np.testing.assert_array_equal([grad[0], volume[0]], [expected.astype(jnp.bfloat16)] * 2)


@pytest.mark.version_independent
def test_onnx_col2im():
    cases = [case for case in onnx_cases("Col2Im") if "dilations" not in case.attributes]
    assert cases
    for case in cases:
        cols, image, block = case.inputs
        flat = 3 - len(image)  # An image is a volume of depth 1.
        strides = [1] * flat + case.attributes.get("strides", [1] * len(image))
        padding = [0] * flat + case.attributes.get("pads", [0] * len(image))[: len(image)]
        shape, window = [1] * flat + [*image], [1] * flat + [*block]
        volume = jaxops.col2vol(cols, shape, window, strides=strides, padding=padding)
        np.testing.assert_array_equal(np.ravel(volume), case.outputs[0].ravel(), err_msg=case.name)

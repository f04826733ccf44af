"""Label smoothing against PyTorch's."""

import functools

import numpy as np
import pytest
import torch

import jaxops
from tests.support.matrix_cases import assert_close, normal, with_gradients


@pytest.mark.parametrize("share", [0.1, 1.0])
@pytest.mark.parametrize(("classes", "ruled_out"), [(7, 0), (300, 0), (300, 40)])
def test_smoothing_is_pytorch_s_over_the_classes_that_are_not_ruled_out(classes, ruled_out, share):
    logits, labels, cotangent = 3 * normal(4, classes), np.array([6, -100, 0, 3]), normal(4)
    theirs = torch.tensor(logits, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        theirs, torch.tensor(labels), reduction="none", label_smoothing=share
    )
    expected.backward(torch.tensor(cotangent))

    padding = (0, 0), (0, ruled_out)
    loss = functools.partial(jaxops.cross_entropy_with_logits, label_smoothing=share)
    wider = np.pad(logits, padding, constant_values=-np.inf)
    losses, grad = with_gradients(loss)(cotangent, wider, labels)
    assert_close(losses, expected.detach())
    assert_close(grad, np.pad(theirs.grad.numpy(), padding))

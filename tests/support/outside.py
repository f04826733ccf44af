"""Test cases from other projects, read from their installed packages."""

import importlib
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case import node

_MODULES = {"SoftmaxCrossEntropyLoss": "softmax_cross_entropy_loss"}


class OnnxCase(NamedTuple):
    name: str
    attributes: dict
    inputs: list
    outputs: list


def onnx_cases(operator):
    """ONNX's own tests (Apache-2.0) of one operator, such as "TopK"."""
    # Importing a module builds its cases. The public loader would build those of every operator.
    with np.errstate(divide="ignore"):  # Some make an infinity that way.
        importlib.import_module(f"{node.__name__}.{_MODULES.get(operator, operator.lower())}")
    cases = []
    for case in node._NodeTestCases:
        first, *others = case.model.graph.node
        if first.op_type == operator and not others:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in first.attribute}
            cases.append(OnnxCase(case.name, attributes, *map(list, case.data_sets[0])))
    assert cases, f"ONNX has no tests of {operator}"
    return cases

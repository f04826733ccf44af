"""Every row of docs/upstream.md runs as written, and agrees with NumPy."""

import dataclasses
import re
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.programs import quick_jit
from tests.support.upstream import SECTIONS, Sparse

pytestmark = [
    pytest.mark.usefixtures("cpu"),
    pytest.mark.optimize(False),
    pytest.mark.version_independent,
]

PAGE = Path(__file__).parents[2] / "docs" / "upstream.md"
NAMES = {name: getattr(jaxops, name) for name in jaxops.__all__}
NAMES |= {"jax": jax, "jnp": jnp, "replace": dataclasses.replace}
ON_THE_HOST = {"Sparse storage"}


def read_page():
    """Each section's expressions, by the first name in their row."""
    sections = {}
    for text in PAGE.read_text("utf-8").split("\n## ")[1:]:
        rows = sections[text.splitlines()[0]] = {}
        for table in re.findall(r"^\| Original .*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE):
            for line in table.splitlines():
                original, expression, _ = (cell.strip() for cell in line.split("|")[1:-1])
                name = original.split(",")[0].replace("`", "")
                assert name not in rows, f"{name} has two rows"
                rows[name] = expression.strip("`")
    return sections


def on_device(value):
    if isinstance(value, Sparse):
        return getattr(jaxops, value.format)(*value.arrays, value.dense.shape)
    return jnp.asarray(value)


def evaluate(code, operands):
    """A sparse result is made dense. For `del s`, the result is whether that freed the values."""
    if code == "del s":
        scope = {"s": jax.tree.map(jnp.copy, operands["s"])}
        values = weakref.ref(scope["s"].data)
        exec(code, scope)
        return values() is None
    result = eval(code, NAMES | operands)
    return result.todense() if isinstance(result, jaxops.CSR | jaxops.CSC) else result


def test_rows_and_oracles_are_the_same_set():
    oracles = {title: set(section()[1]) for title, section in SECTIONS.items()}
    assert {title: set(rows) for title, rows in read_page().items()} == oracles


@pytest.mark.parametrize("title", SECTIONS)
def test_section(title):
    rows, (operands, oracles) = read_page()[title], SECTIONS[title]()
    arrays = {k: on_device(v) for k, v in operands.items() if isinstance(v, np.ndarray | Sparse)}

    def run(arrays):
        return {name: evaluate(code, operands | arrays) for name, code in rows.items()}

    results = run(arrays) if title in ON_THE_HOST else quick_jit(run)(arrays)
    for name, result in results.items():
        for pair in zip(jax.tree.leaves(result), jax.tree.leaves(oracles[name]), strict=True):
            found, expected = map(np.asarray, pair)
            assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind), name
            tolerance = 2e-5 if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(
                found, expected, tolerance, tolerance, equal_nan=False, err_msg=name
            )

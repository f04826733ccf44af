"""The package as a whole: its imports, its docstrings' examples and its command line."""

import ast
import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops.__main__ import main

ROOT = Path(__file__).parents[1]

# A module may import its own layer and those after it. Anything else in jaxops is above them all.
LAYERS = [("jaxops._ops",), ("jaxops._dispatch",), ("jaxops._simd", "pallas_kernels")]


def layer(module):
    """The depth and the name of the package that a module belongs to."""
    for depth, packages in enumerate(LAYERS):
        for package in packages:
            if f"{module}.".startswith(f"{package}."):
                return depth, package
    return -1, "jaxops"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way_and_use_no_private_jax():
    paths = [*ROOT.glob("jaxops/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]
    assert paths
    for path in paths:
        depth, package = layer(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for module in imports(path):
            complaint = f"{path} imports {module}"
            assert not module.startswith("jax._src"), complaint
            assert depth < 0 or not module.startswith(("flax", "optax")), complaint
            if module.startswith(("jaxops", "pallas_kernels")):
                assert layer(module)[0] > depth or layer(module)[1] == package, complaint


def test_importing_jaxops_loads_no_flax_no_kernel_and_no_backend():
    program = (
        "import sys, jax, jaxops\n"
        "heavy = {'flax', 'optax', 'pallas_kernels', 'jaxops._simd', 'jax.experimental.pallas'}\n"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)\n"
        "jax.config.update('jax_num_cpu_devices', 2)  # This raises once a backend has started.\n"
        "assert jaxops.nnx.RNN\n"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


FUNCTIONS = [name for name in jaxops.__all__ if inspect.isfunction(getattr(jaxops, name))]


def test_public_functions_are_undecorated():
    """`jit` and `custom_vjp` hide a signature from editors and type checkers."""
    assert [name for name in jaxops.__all__ if name.islower()] == FUNCTIONS


@pytest.mark.parametrize("name", [*FUNCTIONS, "Activation"])
@pytest.mark.optimize(False)
def test_docstring_example(name):
    names = {"jax": jax, "jnp": jnp, "jaxops": jaxops}
    docstring = inspect.getdoc(getattr(jaxops, name))
    test = doctest.DocTestParser().get_doctest(docstring, names, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test)
    assert attempted
    assert not failed


def test_info_names_the_versions_and_the_kernel(simd, capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert re.search(rf"^jax +{re.escape(jax.__version__)}$", output, re.MULTILINE)
    assert re.search(r"^float32 +simd: ", output, re.MULTILINE)


def test_no_command_prints_the_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "usage: python -m jaxops" in capsys.readouterr().err

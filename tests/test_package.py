"""The package as a whole: its imports, its docstrings' examples and its command line."""

import ast
import doctest
import graphlib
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

# A package may import itself and those in later rows.
LAYERS = [
    ("jaxops.__main__",),
    ("jaxops.nnx", "jaxops.linen", "jaxops._tuning"),
    ("jaxops._flax", "jaxops.convert"),
    ("jaxops",),
    ("jaxops._ops",),
    ("jaxops._checks",),
    ("jaxops._dispatch", "jaxops._display"),
    ("jaxops._simd", "pallas_kernels"),
    ("jaxops._cell",),
]
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}
WITH_FLAX = {"jaxops.nnx", "jaxops.linen", "jaxops._flax"}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("jaxops/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]
}


def package_of(module):
    return "pallas_kernels" if module.startswith("pallas") else ".".join(module.split(".")[:2])


def imports(module):
    """The modules that it names, inside functions too, but not just for a type checker."""
    tree = ast.parse(MODULES[module].read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body.clear()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_imports_run_one_way_and_use_no_private_jax():
    graph = {module: set(imports(module)) for module in MODULES}
    assert {package_of(module) for module in graph} == set(DEPTH)
    graphlib.TopologicalSorter(graph).prepare()  # Raises if there is a cycle.
    for module, imported in graph.items():
        own = package_of(module)
        for name in imported:
            complaint = f"{module} imports {name}"
            assert not name.startswith("jax._src"), complaint
            assert own in WITH_FLAX or not name.startswith(("flax", "optax")), complaint
            if name in MODULES and package_of(name) != own:
                assert DEPTH[package_of(name)] > DEPTH[own], complaint


def test_every_operation_is_in_a_family():
    assert [path.name for path in ROOT.glob("jaxops/_ops/*.py")] == ["__init__.py"]


def test_importing_jaxops_loads_no_flax_no_kernel_module_and_no_backend():
    program = (
        "import sys, jax, jaxops\n"
        "heavy = {'flax', 'optax', 'pallas_kernels', 'jax.experimental.pallas'}\n"
        "heavy |= {'jaxops._simd.call'}  # Each CPU kernel's module imports it.\n"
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
@pytest.mark.version_independent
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
    for module in jaxops, jax:
        assert re.search(rf"(?m)^{module.__name__} +{re.escape(module.__version__)}$", output)
    assert re.search(r"^float32 +simd: ", output, re.MULTILINE)


def test_no_command_prints_the_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "usage: python -m jaxops" in capsys.readouterr().err

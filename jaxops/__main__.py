"""The command line: `python -m jaxops info` and `python -m jaxops tune`."""

import argparse
import importlib.metadata
import platform
import sys
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp

import jaxops
from jaxops._simd import library
from jaxops._tuning import command as tuning


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status."""
    parser = argparse.ArgumentParser(prog="python -m jaxops", description="Tools for jaxops.")
    commands = parser.add_subparsers(title="commands", required=True, dest="command")
    info = commands.add_parser("info", help="show the versions, devices and kernels in use")
    info.set_defaults(run=_info)
    tune = commands.add_parser("tune", help="measure the kernels on this GPU")
    tuning.add_options(tune, time_limit=300)
    tune.set_defaults(run=tuning.run)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)


def _info(arguments: argparse.Namespace) -> int:
    rows = {"jaxops": jaxops.__version__}
    rows |= {name: _version(name) for name in ("jax", "jaxlib", "flax")}
    rows["Python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    try:
        devices = jax.devices()
        rows["devices"] = f"{len(devices)} x {devices[0].device_kind}"
    except RuntimeError as error:
        devices, rows["devices"] = [], f"none: {error}"
    rows["SIMD kernel"] = library.describe()
    for name, value in rows.items():
        print(f"{name:12} {value}")
    if not devices:
        return 1

    print("\nAn LSTM with T = 256, B = 16 and I = H = 128 runs on:")
    for dtype in jnp.float32, jnp.bfloat16:
        choice = _typical_choice(dtype)
        print(f"{jnp.dtype(dtype).name:12} {choice.implementation}: {choice.reason}")
    return 0


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _typical_choice(dtype: jax.typing.DTypeLike) -> jaxops.Choice:
    weights = jax.eval_shape(lambda: jaxops.lstm_init(jax.random.key(0), 128, 128, dtype=dtype))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jaxops runs on XLA")  # The choice says as much.
        return jaxops.explain(jaxops.lstm, weights, jax.ShapeDtypeStruct((16, 256, 128), dtype))[0]


if __name__ == "__main__":
    sys.exit(main())

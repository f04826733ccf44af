"""The `tune` subcommand."""

import argparse
import os
import sys

import jax

from jaxops._dispatch import table
from jaxops._tuning.children import default_workers


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("tune", help="measure the GPU kernels on this card")
    parser.add_argument(
        "--workers",
        type=_positive,
        default=default_workers(),
        help="configurations to compile at once (default: %(default)s)",
    )
    parser.add_argument(
        "--time-limit",
        type=_positive,
        default=300,
        metavar="SECONDS",
        help="for each configuration (default: %(default)s)",
    )
    parser.set_defaults(run=_run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _run(arguments: argparse.Namespace) -> int:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Leave the card to the children.
    if jax.default_backend() != "gpu":
        sys.exit("There is nothing to tune: JAX finds no GPU.")
    if jax.__version_info__ < (0, 11, 2):
        sys.exit(f"The GPU kernels need jax 0.11.2 and Python 3.12; this is jax {jax.__version__}.")
    from jaxops._tuning.tune import Grid, tune

    kind = jax.devices()[0].device_kind
    path = table.user_path(kind)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # Fail now, not after minutes of work.
        entries = tune(Grid(), workers=arguments.workers, seconds=arguments.time_limit)
        if not any(entry.config for entry in entries):
            sys.exit(f"No configuration works on {kind}. Nothing was written.")
        table.update(path, kind, {"lstm": entries})
    except OSError as error:
        sys.exit(f"Nothing was written: {error}. XDG_CACHE_HOME chooses the folder.")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Nothing was written.")
    wins = sum(map(table.kernel_wins, entries))
    print(f"The kernel beats XLA at {wins} of {len(entries)} sizes. Wrote {path}")
    return 0

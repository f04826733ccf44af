"""The `tune` subcommand."""

import argparse
import sys

import jax

from jaxops._dispatch import table
from jaxops._dispatch.decision import too_old_for_pallas
from jaxops._tuning.children import default_workers, share_the_card


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("tune", help="measure the GPU kernels on this card")
    add_kernels_option(parser)
    parser.add_argument(
        "--workers",
        type=_positive,
        default=default_workers(),
        help="trials to compile at once (default: %(default)s)",
    )
    parser.add_argument(
        "--time-limit",
        type=_positive,
        default=300,
        metavar="SECONDS",
        help="for each trial (default: %(default)s)",
    )
    parser.set_defaults(run=_run)


def add_kernels_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernels",
        nargs="+",
        choices=table.KERNELS,
        default=table.KERNELS,
        help="the others keep their entries (default: all)",
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _run(arguments: argparse.Namespace) -> int:
    share_the_card()
    if jax.default_backend() != "gpu":
        sys.exit("There is nothing to tune: JAX finds no GPU.")
    if too_old := too_old_for_pallas():
        sys.exit(f"There is nothing to tune: {too_old}.")
    from jaxops._tuning.gpu_clock import NoTraceError
    from jaxops._tuning.tune import trials_of, tune

    kind = jax.devices()[0].device_kind
    path = table.user_path(kind)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # Fail now, not after minutes of work.
        trials = trials_of(arguments.kernels)
        lists = tune(trials, workers=arguments.workers, seconds=arguments.time_limit)
    except NoTraceError as error:
        sys.exit(f"Nothing was written: {error}. `--kernels lstm` does without it.")
    except OSError as error:
        sys.exit(f"The table cannot be written: {error}. XDG_CACHE_HOME chooses the folder.")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The kernels that were finished are saved.")
    print(f"Wrote {path}")
    if not any(entry.kernel_ms for entries in lists.values() for entry in entries):
        sys.exit(f"No kernel passed its checks on {kind}, so XLA will run.")
    return 0

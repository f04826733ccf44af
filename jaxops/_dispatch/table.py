"""The measured tables that say where a GPU kernel is right, and faster than XLA.

There is one JSON file for each kind of GPU, with a list of entries for each kernel. A list in the
user's cache, written by `python -m jaxops tune`, takes the place of that list in `tables/`.
"""

import functools
import json
import logging
import math
import os
import re
import tempfile
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

VERSION = 1
KERNELS = ("lstm", "reduce", "batch_fc", "top_k", "sparse")
_REACH = 4  # By this factor a size may lie outside those that were measured.
_SHIPPED = Path(__file__).with_name("tables")
_TUNE = "`python -m jaxops tune`"

_logger = logging.getLogger("jaxops")

Problem = dict[str, int | str | bool]  # The integers are sizes, and the rest must match exactly.


class Entry(NamedTuple):
    """One timing of the LSTM, forward and backward."""

    dtype: str
    hidden: int
    batch: int
    steps: int
    config: dict[str, int] | None  # The fastest of those that were right, if any was.
    kernel_ms: float | None
    xla_ms: float | None


class Measurement(NamedTuple):
    """One timing of any other kernel. There are no times if it failed its checks."""

    problem: Problem
    kernel_ms: float | None
    xla_ms: float | None


Table = Mapping[str, Sequence[Any]]  # For each kernel, its `Entry` or `Measurement` records.


def kernel_wins(entry: Entry | Measurement, margin: float = 1) -> bool:
    return entry.kernel_ms is not None and margin * entry.kernel_ms < (entry.xla_ms or 0)


def lookup_lstm(
    device_kind: str, *, dtype: str, hidden: int, batch: int, steps: int
) -> dict[str, int] | str:
    """The kernel's configuration for these sizes, or the reason why XLA should run instead.

    The kernel saves a fixed cost at each step, which counts most in a long, small problem. So an
    entry speaks for every problem at least as long and no larger, and the nearest one decides.
    """
    covering = [
        entry
        for entry in _entries(device_kind).get("lstm", ())
        if entry.dtype == dtype
        and entry.hidden >= hidden
        and entry.batch >= batch
        and entry.steps <= steps
    ]
    if not covering:
        return _not_measured(device_kind, "lstm")
    nearest = min(covering, key=lambda entry: (entry.hidden, entry.batch, -entry.steps))
    return _objection(device_kind, nearest) or nearest.config


def reason_against(
    device_kind: str,
    kernel: str,
    problem: Mapping[str, Any],
    streamed: Collection[str] = (),
    margin: float = 1,
) -> str | None:
    """Why XLA should run instead of this kernel, or None if the kernel should.

    Of the entries with the same type and variants, the one with the nearest sizes on a log scale
    decides. They do not speak for a size far outside all of theirs, unless it is larger and
    `streamed`. The kernel must have been `margin` times as fast as XLA.
    """
    sizes, variants = _split({**problem, "dtype": np.dtype(problem["dtype"]).name})
    alike = [
        entry
        for entry in _entries(device_kind).get(kernel, ())
        if entry.problem.keys() == problem.keys() and _split(entry.problem)[1] == variants
    ]

    def within_reach(name: str) -> bool:
        measured = [entry.problem[name] for entry in alike]
        most = math.inf if name in streamed else max(measured) * _REACH
        return min(measured) / _REACH <= sizes[name] <= most

    def distance(entry: Measurement) -> float:
        measured, _ = _split(entry.problem)
        return math.hypot(*(math.log(size / measured[name]) for name, size in sizes.items()))

    if not alike or not all(map(within_reach, sizes)):
        return _not_measured(device_kind, kernel)
    return _objection(device_kind, min(alike, key=distance), margin)


def _split(problem: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, str | bool]]:
    """The sizes, with none counted as one, and the variants."""
    variants = {name: x for name, x in problem.items() if isinstance(x, str | bool)}
    return {name: max(x, 1) for name, x in problem.items() if name not in variants}, variants


def _not_measured(device_kind: str, kernel: str) -> str:
    if kernel in _entries(device_kind):
        return f"the GPU kernel has not been measured at these sizes and types on {device_kind}"
    return f"the GPU kernel has not been measured on {device_kind}: run {_TUNE}"


def _objection(device_kind: str, nearest: Entry | Measurement, margin: float = 1) -> str | None:
    if nearest.kernel_ms is None or (isinstance(nearest, Entry) and nearest.config is None):
        return f"the GPU kernel failed its checks at these sizes on {device_kind}"
    if not kernel_wins(nearest):
        return f"XLA was measured to be faster at these sizes on {device_kind}"
    if not kernel_wins(nearest, margin):
        return (
            f"XLA was measured to be nearly as fast at these sizes on {device_kind}, and can fuse"
        )
    return None


def user_path(device_kind: str) -> Path:
    """Where `tune` keeps this user's table."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(cache, "jaxops", re.sub(r"[^a-z0-9]+", "-", device_kind.lower()) + ".json")


def update(path: Path, device_kind: str, lists: Table) -> None:
    """Replace these kernels' lists in one step, so that an interruption leaves the table whole."""
    merged = {**_read_or_ignore(path), **lists}
    text = json.dumps({"version": VERSION, "device": device_kind, "jax": jax.__version__})[:-1]
    for kernel in sorted(merged, key=KERNELS.index):
        rows = ",\n".join(f"  {json.dumps(entry._asdict())}" for entry in merged[kernel])
        text += f', "{kernel}": [\n{rows}\n]'
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(text + "}\n")
        draft.replace(path)
    _entries.cache_clear()


def read(path: Path) -> Table:
    """The lists that a table has. Raises `ValueError` if it is damaged."""
    try:
        table = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(table, dict) or "version" not in table:
        raise ValueError("it has no version")
    if (version := table["version"]) != VERSION:
        raise ValueError(f"its format is version {version!r}, and this jaxops reads {VERSION}")
    lists = {kernel: table[kernel] for kernel in KERNELS if kernel in table}
    if not lists or not all(isinstance(rows, list) for rows in lists.values()):
        raise ValueError(f"it needs a list of entries for one or more of {', '.join(KERNELS)}")
    return {kernel: [_parse(kernel, row) for row in rows] for kernel, rows in lists.items()}


def _parse(kernel: str, row: Any) -> Entry | Measurement:
    record = Entry if kernel == "lstm" else Measurement
    if not isinstance(row, dict) or not all(
        name in row and _is_valid(name, row[name]) for name in record._fields
    ):
        raise ValueError(f"this is not an entry for {kernel}: {row!r}")
    return record(*(row[name] for name in record._fields))


def _is_valid(field: str, value: Any) -> bool:
    match field, value:
        case ("dtype", str()) | ("config" | "kernel_ms" | "xla_ms", None):
            return True
        case ("hidden" | "batch" | "steps", int()) | ("kernel_ms" | "xla_ms", int() | float()):
            return 0 <= value < math.inf
        case "config", dict():
            return bool(value) and all(isinstance(x, int) for x in value.values())
        case "problem", {"dtype": str()}:
            return all(isinstance(x, int | str) for x in value.values())
    return False


def _read_or_ignore(path: Path) -> Table:
    try:
        return read(path)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        warnings.warn(f"jaxops is ignoring {path}: {error}. Run {_TUNE}.", stacklevel=1)
        return {}


@functools.cache
def _entries(device_kind: str) -> Table:
    users = user_path(device_kind)
    table = {**_read_or_ignore(_SHIPPED / users.name), **_read_or_ignore(users)}
    if not table and re.search(r"H[128]00|H20\b", device_kind):
        _logger.warning("jaxops has no table for %s: run %s for more speed.", device_kind, _TUNE)
    return table

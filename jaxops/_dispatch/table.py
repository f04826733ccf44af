"""The measured tables that say where a GPU kernel is right, and faster than XLA.

There is one JSON file for each kind of GPU. One in the user's cache, written by
`python -m jaxops tune`, takes the place of the one that ships in `tables/`.
"""

import functools
import json
import logging
import os
import re
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

VERSION = 1
_SHIPPED = Path(__file__).with_name("tables")
_TUNE = "`python -m jaxops tune`"

_logger = logging.getLogger("jaxops")


class Entry(NamedTuple):
    """One timing of the LSTM, forward and backward."""

    dtype: str
    hidden: int
    batch: int
    steps: int
    config: dict[str, int] | None  # The fastest of those that were right, if any was.
    kernel_ms: float | None
    xla_ms: float | None

    @property
    def kernel_wins(self) -> bool:
        return self.kernel_ms is not None and self.kernel_ms < (self.xla_ms or 0)


def lookup_lstm(
    device_kind: str, *, dtype: str, hidden: int, batch: int, steps: int
) -> dict[str, int] | str:
    """The kernel's configuration for these sizes, or the reason why XLA should run instead.

    The kernel saves a fixed cost at each step, which counts most in a long, small problem. So an
    entry speaks for every problem at least as long and no larger, and the nearest one decides.
    """
    entries = _entries(device_kind)
    if entries is None:
        return f"the GPU kernel has not been measured on {device_kind}: run {_TUNE}"
    covering = [
        entry
        for entry in entries
        if entry.dtype == dtype
        and entry.hidden >= hidden
        and entry.batch >= batch
        and entry.steps <= steps
    ]
    if not covering:
        return f"the GPU kernel has not been measured at these sizes on {device_kind}"
    nearest = min(covering, key=lambda entry: (entry.hidden, entry.batch, -entry.steps))
    if nearest.config is None:
        return f"the GPU kernel failed its checks at these sizes on {device_kind}"
    if not nearest.kernel_wins:
        return f"XLA was measured to be faster at these sizes on {device_kind}"
    return nearest.config


def user_path(device_kind: str) -> Path:
    """Where `tune` keeps this user's table."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(cache, "jaxops", re.sub(r"[^a-z0-9]+", "-", device_kind.lower()) + ".json")


def write(path: Path, device_kind: str, entries: Sequence[Entry]) -> None:
    """Replace the table in one step, so that an interruption leaves the old one whole."""
    head = json.dumps({"version": VERSION, "device": device_kind, "jax": jax.__version__})
    rows = ",\n".join(f"  {json.dumps(entry._asdict())}" for entry in entries)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(f'{head[:-1]}, "lstm": [\n{rows}\n]}}\n')
        draft.replace(path)
    _entries.cache_clear()


def read(path: Path) -> list[Entry]:
    """The entries of a table. Raises `ValueError` if it is damaged."""
    table = json.loads(path.read_bytes())
    match table:
        case {"version": version} if version != VERSION:
            raise ValueError(f"its format is version {version!r}, and this jaxops reads {VERSION}")
        case {"version": _, "lstm": list(rows)}:
            return [_parse(row) for row in rows]
    raise ValueError("it has no version or no list of entries")


def _parse(row: Any) -> Entry:
    match row:
        case {
            "dtype": str(),
            "hidden": int(),
            "batch": int(),
            "steps": int(),
            "config": None | {"chunk": int(), "weight_registers": int()},
            "kernel_ms": None | float() | int(),
            "xla_ms": None | float() | int(),
        }:
            return Entry(*(row[name] for name in Entry._fields))
    raise ValueError(f"this is not an entry: {row!r}")


@functools.cache
def _entries(device_kind: str) -> list[Entry] | None:
    users = user_path(device_kind)
    for path in users, _SHIPPED / users.name:
        try:
            return read(path)
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            warnings.warn(f"jaxops is ignoring {path}: {error}. Run {_TUNE}.", stacklevel=1)
    if re.search(r"H[128]00|H20\b", device_kind):
        _logger.warning("jaxops has no table for %s: run %s for a faster LSTM.", device_kind, _TUNE)
    return None

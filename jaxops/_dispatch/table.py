"""Read and write the tables that say where a GPU kernel was right, and how fast.

There is one JSON file for each kind of GPU, with a stamped list of entries for each kernel.
"""

import functools
import json
import math
import os
import re
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxops._dispatch.stamp import Stamp

VERSION = 2
TUNE = "`python -m jaxops tune`"
_SHIPPED = Path(__file__).with_name("tables")

# Integers are sizes. The rest are variants, which must match exactly, or match a string in a list.
Problem = dict[str, Any]
# "unfinished" is no verdict on the kernel: time or memory ran out, or the profiler was missing.
Status = Literal["passed", "failed", "unfinished"]


class Entry(NamedTuple):
    """One problem. If it passed, this has the fastest configuration and the times."""

    problem: Problem
    status: Status
    kernel_ms: float | None = None
    xla_ms: float | None = None
    config: Mapping[str, int] = {}

    def wins(self, margin: float = 1) -> bool:
        return self.kernel_ms is not None and margin * self.kernel_ms < (self.xla_ms or 0)


class Tuned(NamedTuple):
    """One kernel's list."""

    stamp: Stamp
    entries: Sequence[Entry]


Table = Mapping[str, Tuned]


def user_path(device_kind: str) -> Path:
    """Where `tune` keeps this user's table."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(cache, "jaxops", re.sub(r"[^a-z0-9]+", "-", device_kind.lower()) + ".json")


def shipped_path(device_kind: str) -> Path:
    return _SHIPPED / user_path(device_kind).name


def update(path: Path, device_kind: str, lists: Table) -> None:
    """Replace these kernels' lists in one step, so that an interruption cannot damage the table."""
    kernels = {
        kernel: {**stamp._asdict(), "entries": [entry._asdict() for entry in entries]}
        for kernel, (stamp, entries) in {**read_or_ignore(path), **lists}.items()
    }
    text = json.dumps({"version": VERSION, "device": device_kind, "kernels": kernels}, indent=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(text + "\n")
        draft.replace(path)


def read(path: Path) -> Table:
    """The lists that a table has. Raises `ValueError` if it is damaged."""
    return _parse(path.read_bytes())


def read_or_ignore(path: Path) -> Table:
    """`read`, but a table that is missing or damaged has no lists."""
    try:
        return read(path)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        _warn_once(f"jaxops is ignoring {path}: {error}. Run {TUNE}.")
        return {}


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


@functools.lru_cache(maxsize=4)
def _parse(data: bytes) -> Table:
    try:
        table = json.loads(data)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    match table:
        case {"version": 1}:
            kernels = _from_version_1(table)
        case {"version": 2}:
            kernels = table.get("kernels")
        case {"version": version}:
            raise ValueError(f"its format is version {version!r}, and this jaxops reads {VERSION}")
        case _:
            raise ValueError("it has no version")
    if not kernels or not isinstance(kernels, dict):
        raise ValueError("it has no kernel's list")
    return {kernel: _parse_list(kernel, tuned) for kernel, tuned in kernels.items()}


def _parse_list(kernel: str, tuned: Any) -> Tuned:
    match tuned:
        case {"jax": str(jax), "source": str(source), "program": str(program), "entries": [*rows]}:
            return Tuned(Stamp(jax, source, program), [_parse_entry(kernel, row) for row in rows])
    raise ValueError(f"{kernel} needs a stamp and a list of entries")


def _parse_entry(kernel: str, row: Any) -> Entry:
    if not isinstance(row, dict) or not all(
        n in row and _is_valid(n, row[n]) for n in Entry._fields
    ):
        raise ValueError(f"this is not an entry for {kernel}: {row!r}")
    return Entry(*(row[name] for name in Entry._fields))


def _is_valid(field: str, value: Any) -> bool:
    match field, value:
        case ("status", "passed" | "failed" | "unfinished") | ("kernel_ms" | "xla_ms", None):
            return True
        case "kernel_ms" | "xla_ms", int() | float():
            return 0 <= value < math.inf
        case "config", dict():
            return all(isinstance(x, int) for x in value.values())
        case "problem", {"dtype": str()}:
            return all(isinstance(x, int | str) or _is_strings(x) for x in value.values())
    return False


def _is_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(x, str) for x in value)


def _from_version_1(table: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no stamps, so it opens as stale. Some entries have their problem inline."""

    def entry(row: Any) -> Any:
        if not isinstance(row, dict):
            return row
        inline = {name: value for name, value in row.items() if name not in Entry._fields}
        status = "failed" if row.get("kernel_ms") is None else "passed"
        return {"problem": inline, **row, "status": status, "config": row.get("config") or {}}

    stamp = Stamp(str(table.get("jax", "")), source="", program="")._asdict()
    return {
        kernel: {**stamp, "entries": list(map(entry, rows)) if isinstance(rows, list) else rows}
        for kernel, rows in table.items()
        if kernel not in ("version", "device", "jax")
    }

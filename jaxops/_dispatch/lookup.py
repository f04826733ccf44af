"""Ask a card's table whether a GPU kernel should run on a problem, and in which configuration."""

import functools
import logging
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._dispatch import stamp, table
from jaxops._dispatch.table import TUNE, Entry

_REACH = 4  # An entry applies to sizes up to this factor outside the measured range.

_logger = logging.getLogger("jaxops")


class Rule(NamedTuple):
    """Which entries apply to a kernel's problem, and by how much the kernel must have won.

    Attributes:
        streamed: The sizes that only add more of the same work, and so have no upper limit.
        capped: The sizes whose growth costs the kernel more than XLA. An entry applies to any
            smaller one, and to no larger one.
        margin: How many times as fast as XLA the kernel must have been, to make up for a fusion
            that it would prevent.
        activations: Those that the kernel may be handed. A change in one makes entries stale.
        builders: The packages of jaxops that build the kernel's code, if any do. See `stamp.py`.
        lists: The names of the kernel's lists in a table, if they are not just its own.
    """

    streamed: Collection[str] = ()
    capped: Collection[str] = ()
    margin: float = 1
    activations: stamp.Activations = ()
    builders: stamp.Builders = ()
    lists: Sequence[str] = ()


def find(
    device_kind: str, kernel: str, problem: Mapping[str, Any], rule: Rule
) -> Mapping[str, int] | str:
    """The fields of the kernel's fastest configuration, or the reason why XLA should run."""
    entries = _entries_for(device_kind, kernel, problem, rule)
    if isinstance(entries, str):
        return entries
    entry = _nearest(entries, {**problem, "dtype": np.dtype(problem["dtype"]).name}, rule)
    where = f"at these sizes on {device_kind}"
    if entry is None:
        return f"the GPU kernel has not been measured for this type {where}"
    if entry.status == "failed":
        return f"the GPU kernel failed its checks {where}"
    if entry.status == "unfinished":
        return f"tuning did not finish {where}: run {TUNE} again"
    if not entry.wins():
        return f"XLA was measured to be faster {where}"
    if not entry.wins(rule.margin):
        return f"XLA was measured to be nearly as fast {where}, and can fuse"
    return entry.config


def _entries_for(
    device_kind: str, kernel: str, problem: Mapping[str, Any], rule: Rule
) -> Sequence[Entry] | str:
    """The current entries that may apply to the problem, or the reason why there are none."""
    lists = [_current_entries(device_kind, kernel, name, rule) for name in rule.lists or [kernel]]
    current = [entry for found in lists if isinstance(found, list) for entry in found]
    if entries := [narrow for entry in current if (narrow := _narrowed(entry, problem))]:
        return entries
    if stale := next((found for found in lists if isinstance(found, str)), None):
        return stale
    unchecked = "what it has not checked runs on the GPU kernel only on request"
    if not current:
        return f"the GPU kernel has not been measured on {device_kind}: run {TUNE}; {unchecked}"
    variant = " and ".join(_listed_variants(current[0]))
    return f"{TUNE} has no entry for this {variant} on {device_kind}, and {unchecked}"


def _narrowed(entry: Entry, problem: Mapping[str, Any]) -> Entry | None:
    """`entry` with the problem's value in place of each list, or None if a list lacks the value."""
    own = {name: problem.get(name) for name in _listed_variants(entry)}
    if all(value in entry.problem[name] for name, value in own.items()):
        return entry._replace(problem=entry.problem | own)
    return None


def _listed_variants(entry: Entry) -> list[str]:
    return [name for name, value in entry.problem.items() if isinstance(value, list)]


def _current_entries(
    device_kind: str, kernel: str, name: str, rule: Rule
) -> list[Entry] | str | None:
    """The list in the user's table, or else in the shipped one, or why it is stale."""
    paths = table.user_path(device_kind), table.shipped_path(device_kind)
    tables = [table.read_or_ignore(path) for path in paths]
    stale = None
    for tuned in (lists[name] for lists in tables if name in lists):
        if not (change := stamp.change_since(tuned.stamp, kernel, rule.activations, rule.builders)):
            return list(tuned.entries)
        stale = stale or change
    if stale:
        _advise(device_kind, f"jaxops's table for {device_kind} is stale")
        return f"the table for {device_kind} is stale, because {stale}: run {TUNE} again"
    if not any(tables):
        _advise(device_kind, f"jaxops has no table for {device_kind}")
    return None


@functools.cache
def _advise(device_kind: str, problem: str) -> None:
    if re.search(r"H[128]00|H20\b", device_kind):  # The cards that the kernels are for.
        _logger.warning("%s: run %s for more speed.", problem, TUNE)


def _nearest(entries: Sequence[Entry], problem: Mapping[str, Any], rule: Rule) -> Entry | None:
    """Of the entries with the same type and variants, the one nearest on a log scale."""
    sizes, variants = _sizes_and_variants(problem)
    alike = [
        (_sizes_and_variants(entry.problem)[0], entry)
        for entry in entries
        if entry.problem.keys() == problem.keys()
        and _sizes_and_variants(entry.problem)[1] == variants
    ]

    def within_reach(name: str) -> bool:
        measured = [own[name] for own, _ in alike]
        least = 0 if name in rule.capped else min(measured) / _REACH
        most = math.inf if name in rule.streamed else max(measured) * _REACH
        return least <= sizes[name] <= most

    def distance(own: Mapping[str, int]) -> float:
        return math.hypot(*(math.log(size / own[name]) for name, size in sizes.items()))

    usable = [(own, e) for own, e in alike if all(own[n] >= sizes[n] for n in rule.capped)]
    if not usable or not all(map(within_reach, sizes)):
        return None
    return min(usable, key=lambda pair: distance(pair[0]))[1]


def _sizes_and_variants(problem: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, str | bool]]:
    """A size of 0 counts as 1."""
    variants = {name: x for name, x in problem.items() if isinstance(x, str | bool)}
    return {name: max(x, 1) for name, x in problem.items() if name not in variants}, variants

"""Bitonic networks over the registers of neighbouring threads.

An *entry* is one or two int32 values that compare as the words of one number, the larger being the
better. A *run* is a list of entries in each thread of a *team*. It is sorted if the team's first
thread holds the best entries, best first, the second thread the next best, and so on.
"""

import functools
from collections.abc import Callable, Iterator

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import lanes
from pallas_kernels.launch import interpreted

Entry = tuple[Array, ...]
Run = list[Entry]


def best(fetch: Callable[[Array], Run], count: Array, blank: Run, team: int, threads: int) -> Run:
    """The best entries of `fetch(0)` to `fetch(count - 1)` in each group of `threads` threads.

    Every team of the group ends with the same sorted run. `blank` is any run of that form.
    """

    def take_in(step: Array, kept: Run) -> Run:
        run = _merge_threads(_sort(fetch(step)), 1, team, team)
        return lax.cond(step == 0, lambda: run, lambda: _better_half(kept, run, team))

    kept = lax.fori_loop(jnp.int32(0), count, take_in, blank)
    return _merge_threads(kept, team, threads, team)


def _better_half(a: Run, b: Run, team: int) -> Run:
    """Of two sorted runs, as a sorted run."""
    mirrored = _from_partner(b[::-1], jnp.int32(team - 1), team) if team > 1 else b[::-1]
    return _settle(list(map(_better, a, mirrored)), _log2(team), team)


def _merge_threads(run: Run, start: int, stop: int, team: int) -> Run:
    """From runs sorted over `start` threads to runs over `stop`, cut to the length of a team."""

    def double(level: Array, run: Run) -> Run:
        half = 1 << level
        mirrored = _from_partner(run[::-1], 2 * half - 1, stop)
        leads = (lanes.index() & half & (team - 1)) == 0  # Between teams, both keep the better.
        run = [_keep(leads, own, other) for own, other in zip(run, mirrored, strict=True)]
        return _settle(run, jnp.minimum(level, _log2(team)), team)

    return lax.fori_loop(_log2(start), _log2(stop), double, run) if start < stop else run


def _settle(run: Run, levels: Array, team: int) -> Run:
    """Sort runs that are bitonic over `2 ** levels` threads."""

    def across(step: Array, run: Run) -> Run:
        distance = 1 << (levels - 1 - step)
        leads = (lanes.index() & distance) == 0
        return list(map(functools.partial(_keep, leads), run, _from_partner(run, distance, team)))

    if team > 1:
        run = lax.fori_loop(jnp.int32(0), levels, across, run)
    slots = range(len(run))
    distances = [len(run) >> n for n in range(1, len(run).bit_length())]
    return _exchange(run, ((i, i + d) for d in distances for i in slots if not i & d))


def _sort(run: Run) -> Run:
    """Sort each thread's own entries, with Batcher's odd-even network."""

    def pairs(size: int) -> Iterator[tuple[int, int]]:
        for half in (1 << n for n in range(size.bit_length() - 1)):
            for distance in (half >> n for n in range(half.bit_length())):
                for i in range(distance % half, size - distance):
                    in_one_merge = i // (2 * half) == (i + distance) // (2 * half)
                    if in_one_merge and not (i - distance % half) & distance:
                        yield i, i + distance

    return _exchange(run, pairs(len(run)))


def _exchange(run: Run, pairs: Iterator[tuple[int, int]]) -> Run:
    """Put the better entry of each pair of slots in the first."""
    run = list(run)
    for i, j in pairs:
        a, b = run[i], run[j]
        if len(a) == 1:
            run[i], run[j] = (lax.max(*a, *b),), (lax.min(*a, *b),)
        else:
            ahead = _ahead(a, b)
            run[i], run[j] = _select(ahead, a, b), _select(ahead, b, a)
    return run


def _better(a: Entry, b: Entry) -> Entry:
    return (lax.max(*a, *b),) if len(a) == 1 else _select(_ahead(a, b), a, b)


def _keep(better: Array, a: Entry, b: Entry) -> Entry:
    """The better entry in some threads, and the worse in the others."""
    if len(a) == 1:
        return (lax.select(better, lax.max(*a, *b), lax.min(*a, *b)),)
    return _select(lax.bitwise_xor(_ahead(a, b), better), b, a)


def _ahead(a: Entry, b: Entry) -> Array:
    """For entries of two words, whose second words are both negative."""
    if interpreted():
        return (a[0] > b[0]) | (a[0] == b[0]) & (a[1] > b[1])
    text = "{ .reg .b64 a, b; mov.b64 a, {$2, $1}; mov.b64 b, {$4, $3}; setp.gt.s64 $0, a, b; }"
    return lanes.instruction(text, jnp.bool_, *a, *b)


def _select(condition: Array, a: Entry, b: Entry) -> Entry:
    return tuple(map(functools.partial(lax.select, condition), a, b))


def _from_partner(run: Run, difference: Array, threads: int) -> Run:
    """The run of the thread whose number differs in these bits, within a group of `threads`."""
    partner = lanes.index() ^ difference
    words = [word for entry in run for word in entry]
    if threads <= lanes.WARP:
        theirs = lanes.shuffle(words, partner)
    else:
        (theirs,) = lanes.exchange(words, [partner])
    return [tuple(theirs[n : n + len(run[0])]) for n in range(0, len(words), len(run[0]))]


def _log2(n: int) -> Array:
    return jnp.int32(n.bit_length() - 1)

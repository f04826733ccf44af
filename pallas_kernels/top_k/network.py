"""Bitonic sorting networks over the registers of adjacent threads.

An *item* is one or two int32 values that compare as one number, and larger is better. A *run* is a
list of items in each of `width` adjacent threads. A sorted run descends through the first thread's
list, then through the second thread's, and so on.
"""

import functools
from collections.abc import Callable, Iterator

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import lanes
from pallas_kernels.launch import interpreted

Item = tuple[Array, ...]
Run = list[Item]


def best(
    fetch: Callable[[Array], Run], count: Array, initial: Run, width: int, threads: int
) -> Run:
    """The best items of `fetch(0)` to `fetch(count - 1)`, over each `threads` adjacent threads.

    Every `width` of those threads get the same sorted run. `initial` only gives the run's shape.
    """

    def merge_next(step: Array, kept: Run) -> Run:
        run = _merge_threads(_sort(fetch(step)), 1, width, width)
        return lax.cond(step == 0, lambda: run, lambda: _better_half(kept, run, width))

    kept = lax.fori_loop(jnp.int32(0), count, merge_next, initial)
    return _merge_threads(kept, width, threads, width)


def _better_half(a: Run, b: Run, width: int) -> Run:
    """The better half of two sorted runs, as a sorted run."""
    mirrored = _from_partner(b[::-1], jnp.int32(width - 1), width) if width > 1 else b[::-1]
    return _bitonic_merge(list(map(_better, a, mirrored)), _log2(width), width)


def _merge_threads(run: Run, start: int, stop: int, width: int) -> Run:
    """Merge runs of `start` threads up to `stop` threads, keeping at most `width` threads."""

    def double(level: Array, run: Run) -> Run:
        half = 1 << level
        mirrored = _from_partner(run[::-1], 2 * half - 1, stop)
        leads = (lanes.thread_idx() & half & (width - 1)) == 0  # Across runs, both keep the better.
        run = [_keep(leads, own, other) for own, other in zip(run, mirrored, strict=True)]
        return _bitonic_merge(run, jnp.minimum(level, _log2(width)), width)

    return lax.fori_loop(_log2(start), _log2(stop), double, run) if start < stop else run


def _bitonic_merge(run: Run, levels: Array, width: int) -> Run:
    """Sort runs that are bitonic over `2 ** levels` threads."""

    def across(step: Array, run: Run) -> Run:
        distance = 1 << (levels - 1 - step)
        leads = (lanes.thread_idx() & distance) == 0
        return list(map(functools.partial(_keep, leads), run, _from_partner(run, distance, width)))

    if width > 1:
        run = lax.fori_loop(jnp.int32(0), levels, across, run)
    indices = range(len(run))
    distances = [len(run) >> n for n in range(1, len(run).bit_length())]
    return _compare_exchange(run, ((i, i + d) for d in distances for i in indices if not i & d))


def _sort(run: Run) -> Run:
    """Sort each thread's own items, with Batcher's odd-even merge sort."""

    def pairs(size: int) -> Iterator[tuple[int, int]]:
        for half in (1 << n for n in range(size.bit_length() - 1)):
            for distance in (half >> n for n in range(half.bit_length())):
                for i in range(distance % half, size - distance):
                    in_one_merge = i // (2 * half) == (i + distance) // (2 * half)
                    if in_one_merge and not (i - distance % half) & distance:
                        yield i, i + distance

    return _compare_exchange(run, pairs(len(run)))


def _compare_exchange(run: Run, pairs: Iterator[tuple[int, int]]) -> Run:
    """For each pair of indices, put the better item at the first index."""
    run = list(run)
    for i, j in pairs:
        a, b = run[i], run[j]
        if len(a) == 1:
            run[i], run[j] = (lax.max(*a, *b),), (lax.min(*a, *b),)
        else:
            greater = _greater(a, b)
            run[i], run[j] = _select(greater, a, b), _select(greater, b, a)
    return run


def _better(a: Item, b: Item) -> Item:
    return (lax.max(*a, *b),) if len(a) == 1 else _select(_greater(a, b), a, b)


def _keep(better: Array, a: Item, b: Item) -> Item:
    """The better item in the threads where `better` is true, and the worse item in the others."""
    if len(a) == 1:
        return (lax.select(better, lax.max(*a, *b), lax.min(*a, *b)),)
    return _select(lax.bitwise_xor(_greater(a, b), better), b, a)


def _greater(a: Item, b: Item) -> Array:
    """`a > b` for items of two words. Both low words must be negative."""
    if interpreted():
        return (a[0] > b[0]) | (a[0] == b[0]) & (a[1] > b[1])
    text = "{ .reg .b64 a, b; mov.b64 a, {$2, $1}; mov.b64 b, {$4, $3}; setp.gt.s64 $0, a, b; }"
    return lanes.instruction(text, jnp.bool_, *a, *b)


def _select(condition: Array, a: Item, b: Item) -> Item:
    return tuple(map(functools.partial(lax.select, condition), a, b))


def _from_partner(run: Run, difference: Array, threads: int) -> Run:
    """The items of thread `thread_idx ^ difference`, where `difference` is below `threads`."""
    partner = lanes.thread_idx() ^ difference
    words = [word for item in run for word in item]
    if threads <= lanes.WARP:
        theirs = lanes.shuffle(words, partner)
    else:
        (theirs,) = lanes.exchange(words, [partner])
    return [tuple(theirs[n : n + len(run[0])]) for n in range(0, len(words), len(run[0]))]


def _log2(n: int) -> Array:
    return jnp.int32(n.bit_length() - 1)

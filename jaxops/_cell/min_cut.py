"""The cheapest set of vertices that separates sources from sinks, by Edmonds and Karp's method."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def min_cut(
    costs: Mapping[Vertex, int],
    edges: Iterable[tuple[Vertex, Vertex]],
    sources: Iterable[Vertex],
    sinks: Iterable[Vertex],
    *,
    near_sources: bool,
) -> list[Vertex]:
    """Of equally cheap cuts, the one nearest to the sources, or else to the sinks."""
    # Each vertex becomes an edge, from (vertex, "in") to (vertex, "out").
    links: list[tuple[Any, Any, float]] = [((v, "in"), (v, "out"), c) for v, c in costs.items()]
    links += [((a, "out"), (b, "in"), math.inf) for a, b in edges]
    links += [("source", (v, "in"), math.inf) for v in sources]
    links += [((v, "out"), "sink", math.inf) for v in sinks]
    room: dict[Any, dict[Any, float]] = collections.defaultdict(dict)
    for a, b, capacity in links:
        room[a][b], room[b][a] = capacity, 0

    def search(start: Any, is_open: Callable[[Any, Any], float]) -> dict[Any, Any]:
        came_from, queue = {start: None}, [start]
        for a in queue:
            for b in room[a]:
                if b not in came_from and is_open(a, b):
                    came_from[b] = a
                    queue.append(b)
        return came_from

    while "sink" in (reached := search("source", lambda a, b: room[a][b])):
        path = ["sink"]
        while path[-1] != "source":
            path.append(reached[path[-1]])
        flow = min(room[a][b] for b, a in itertools.pairwise(path))
        for b, a in itertools.pairwise(path):
            room[a][b] -= flow
            room[b][a] += flow

    if near_sources:
        return [v for v in costs if (v, "in") in reached and (v, "out") not in reached]
    reaching = search("sink", lambda b, a: room[a][b])
    return [v for v in costs if (v, "out") in reaching and (v, "in") not in reaching]

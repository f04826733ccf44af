"""The steps that every row of the GPU report takes: compile, check against XLA, and time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from benchmarks.common.timing import Contender, Times
from jaxops._tuning import agreement
from jaxops._tuning.clock import Jitted
from jaxops._tuning.jobs import Step, Steps, failure_from, on_the_card

Kernel = Literal["pallas", "interpret"]  # The latter in a rehearsal.


class Entrant(NamedTuple):
    """`build` returns a contender, and a function that makes its result comparable with XLA's."""

    build: Callable[[], tuple[Contender, Callable[[Any], Any]]]
    tolerance: float
    expected: Callable[[Any], Any] = lambda result: result  # The part of XLA's that must agree.


def as_it_is(contender: Contender) -> tuple[Contender, Callable[[Any], Any]]:
    return contender, lambda result: result


def compare(
    xla: Contender,
    entrants: Mapping[str, Entrant],
    race: Callable[[Mapping[str, Contender]], Times],
    *,
    autotune: bool = True,
    norm: float = 2,
) -> Steps:
    """Returns the `Times` of "XLA" and the entrants, and a note on each that was left out.

    XLA is the reference. An entrant that fails or disagrees with it loses only its own figure. The
    products around our "kernel" are never autotuned, which can only count against it.
    """
    built, notes = {"XLA": as_it_is(xla)}, []

    @contextlib.contextmanager
    def or_left_out(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failure = failure_from(error)
            if name == "XLA" or (name == "kernel" and failure.fatal):
                raise
            notes.append(f"{name} is left out: {failure.reason}")
            built.pop(name, None)

    waiting = {}
    for name in "XLA", *entrants:
        yield Step(f"compiling {name}")
        with or_left_out(name):
            contender, _ = built[name] = built.get(name) or entrants[name].build()
            if isinstance(contender, Jitted) and autotune and name != "kernel":
                contender.lower()
                waiting[name] = contender
            elif isinstance(contender, Jitted):
                contender.compile()
    if isinstance(xla, Jitted):
        agreement.compile_for(xla.lower(), norm)
    for name, contender in waiting.items():
        yield Step(f"autotuning {name}", alone=True)
        with or_left_out(name):
            contender.compile(autotune=True)

    yield on_the_card("running XLA")
    expected = xla()
    for name in [name for name in entrants if name in built]:
        yield on_the_card(f"running {name}")
        (contender, in_order), entrant = built[name], entrants[name]
        with or_left_out(name):
            result = in_order(contender())
            agreement.check(result, entrant.expected(expected), entrant.tolerance, norm)
    yield on_the_card("timing")
    return race({name: contender for name, (contender, _) in built.items()}), notes

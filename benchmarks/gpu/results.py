"""The GPU report's results: a line of JSON for each, added as it comes, and Markdown tables."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common.timing import format_row
from jaxops._tuning.jobs import Failure

_TITLES = {
    "launch": "each kernel's first launch, checked against XLA",
    "headline": "T, B, I, H, with no autotuning for anyone, and Flax at unroll=8",
    "survey": "no autotuning for anyone, and a peer counts at its best setting",
    "cpu": "the C++ kernels on this machine, and LSTM training in float32 at T, B, I, H",
    "test": "only the tests that did not pass",
    "tune": "only the trials that did not pass",
    "race": "XLA and the peers in JAX are autotuned, and a peer counts at its best setting",
}


class Key(NamedTuple):
    stage: str
    kernel: str
    name: str


class Journal:
    """One card's results. Those for another version of a kernel stay in the file, and do not count.

    Args:
        path: The file of lines. The tables go beside it, under `heading`.
        stamps: What identifies each kernel now.
        retry: Whether to forget the failures so far.
    """

    def __init__(self, path: Path, heading: str, stamps: Mapping[str, str], *, retry: bool) -> None:
        self._path, self._heading, self._stamps = path, heading, stamps
        self.outcomes: dict[Key, Any] = {}
        for line in path.read_text("utf-8-sig").splitlines() if path.exists() else ():
            with contextlib.suppress(json.JSONDecodeError):  # A kill can cut a line short.
                self._load(json.loads(line))
        if retry:
            self.outcomes = {key: x for key, x in self.outcomes.items() if not _trouble(x)}

    def add(self, key: Key, outcome: Any) -> None:
        self.outcomes[key] = outcome
        value = (
            {"failure": outcome._asdict()} if isinstance(outcome, Failure) else {"result": outcome}
        )
        line = json.dumps({**key._asdict(), "stamp": self._stamps.get(key.kernel), **value})
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n{line}")  # It never continues a line that was cut short.
        draft = self._path.with_suffix(".draft")
        draft.write_text("\n".join(self._lines()) + "\n", "utf-8")
        draft.replace(self._path.with_suffix(".md"))
        print(f"{key.stage} {key.kernel}: {key.name}: {_summary(outcome)}", flush=True)

    def of(self, stage: str, kernel: str) -> dict[str, Any]:
        return {key.name: x for key, x in self.outcomes.items() if key[:2] == (stage, kernel)}

    def _load(self, line: Mapping[str, Any]) -> None:
        key = Key(*(line[field] for field in Key._fields))
        if line["stamp"] == self._stamps.get(key.kernel, line["stamp"]):
            self.outcomes[key] = Failure(**line["failure"]) if "failure" in line else line["result"]

    def _lines(self) -> Iterator[str]:
        yield f'# {self._heading}\n\n"A / B" is the time of A over that of B. XLA is our XLA path.'
        sections: dict[tuple[str, str], dict[str, Any]] = {}
        for (stage, kernel, name), outcome in self.outcomes.items():
            section, label = ("", f"{kernel}: {name}") if stage == "launch" else (kernel, name)
            sections.setdefault((stage, section), {})[label] = outcome
        for (stage, kernel), rows in sections.items():
            yield f"\n## {' '.join(filter(None, (stage, kernel)))}: {_TITLES[stage]}\n"
            if stage in ("test", "tune"):
                count, rows = len(rows), {name: x for name, x in rows.items() if _trouble(x)}
                yield f"{count - len(rows)} of {count} jobs so far passed.\n"
            yield from _table(rows)


def _table(rows: Mapping[str, Any]) -> Iterator[str]:
    figures = {name: _figures(outcome) for name, outcome in rows.items()}
    columns = [*dict.fromkeys(column for row in figures.values() for column in row)]
    if rows:
        yield format_row("Job", *columns, "Outcome")
        yield "|---" * (len(columns) + 2) + "|"
    for name, outcome in rows.items():
        cells: Sequence[Any] = [figures[name].get(column, "") for column in columns]
        yield format_row(name, *cells, (_trouble(outcome) or "passed").replace("|", "/"))


def _figures(outcome: Any) -> dict[str, Any]:
    """Lists and mappings, such as each round's times, are only for the file of lines."""
    items = () if isinstance(outcome, Failure) else outcome.items()
    return {column: value for column, value in items if isinstance(value, float | str)}


def _trouble(outcome: Any) -> str:
    if isinstance(outcome, Failure):
        return f"{outcome.status} {outcome.reason}"
    return "; ".join(outcome.get("notes", ()))


def _summary(outcome: Any) -> str:
    cells = (cell for pair in _figures(outcome).items() for cell in pair)
    return f"{_trouble(outcome) or 'passed'} {format_row(*cells) if _figures(outcome) else ''}"

"""The GPU report's results: a line of JSON for each, added as it comes, and Markdown tables."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common.timing import format_row
from jaxops._tuning.jobs import Failure

_TITLES = {
    "launch": "each kernel's first launch, checked against XLA",
    "headline": "T, B, I, H, with no autotuning, and Flax at unroll=8",
    "survey": "no autotuning, and a peer counts at its best setting",
    "cpu": "the C++ kernels on this machine, and LSTM training in float32 at T, B, I, H",
    "test": "only the tests that did not pass",
    "tune": "only the trials that did not pass",
    "autotuned": "XLA and the peers in JAX are autotuned, and a peer counts at its best setting",
}


class JobKey(NamedTuple):
    stage: str
    kernel: str
    name: str


class ResultLog:
    """One GPU's results. Results for another version of a kernel stay in the file but are ignored.

    Args:
        path: The JSON Lines file. The Markdown file is written beside it.
        heading: The title of the Markdown file.
        stamps: The current stamp of each kernel.
        retry: Whether to forget the failures so far.
    """

    def __init__(self, path: Path, heading: str, stamps: Mapping[str, str], *, retry: bool) -> None:
        self._path, self._heading, self._stamps = path, heading, stamps
        self.outcomes: dict[JobKey, Any] = {}
        for line in path.read_text("utf-8-sig").splitlines() if path.exists() else ():
            with contextlib.suppress(json.JSONDecodeError):  # A kill can cut a line short.
                self._load(json.loads(line))
        if retry:
            self.outcomes = {key: x for key, x in self.outcomes.items() if not _error_text(x)}

    def add(self, key: JobKey, outcome: Any) -> None:
        self.outcomes[key] = outcome
        value = (
            {"failure": outcome._asdict()} if isinstance(outcome, Failure) else {"result": outcome}
        )
        line = json.dumps({**key._asdict(), "stamp": self._stamps.get(key.kernel), **value})
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n{line}")  # The newline comes first, in case the last line was cut short.
        draft = self._path.with_suffix(".draft")
        draft.write_text("\n".join(self._lines()) + "\n", "utf-8")
        draft.replace(self._path.with_suffix(".md"))
        cells = [cell for pair in _figures(outcome).items() for cell in pair]
        summary = _error_text(outcome) or "passed", format_row(*cells) if cells else ""
        print(f"{key.stage} {key.kernel}: {key.name}:", *summary, flush=True)

    def has_failure(self) -> bool:
        """Whether a job failed or our kernel was dropped from a row. Peers do not count."""
        outcomes = self.outcomes.values()
        return any(isinstance(x, Failure) or "kernel" in x.get("dropped", ()) for x in outcomes)

    def of(self, stage: str, kernel: str) -> dict[str, Any]:
        return {key.name: x for key, x in self.outcomes.items() if key[:2] == (stage, kernel)}

    def _load(self, line: Mapping[str, Any]) -> None:
        key = JobKey(*(line[field] for field in JobKey._fields))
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
                count, rows = len(rows), {name: x for name, x in rows.items() if _error_text(x)}
                yield f"{count - len(rows)} of {count} jobs so far passed.\n"
            yield from _table(rows)


def _table(rows: Mapping[str, Any]) -> Iterator[str]:
    figures = {name: _figures(outcome) for name, outcome in rows.items()}
    columns = [*dict.fromkeys(column for row in figures.values() for column in row)]
    if rows:
        yield format_row("Job", *columns, "Outcome")
        yield "|---" * (len(columns) + 2) + "|"
    for name, outcome in rows.items():
        cells = [figures[name].get(column, "") for column in columns]
        yield format_row(name, *cells, (_error_text(outcome) or "passed").replace("|", "/"))


def _figures(outcome: Any) -> dict[str, Any]:
    """Lists and mappings, such as each round's times, go only in the JSON Lines file."""
    items = () if isinstance(outcome, Failure) else outcome.items()
    return {column: value for column, value in items if isinstance(value, float | str)}


def _error_text(outcome: Any) -> str:
    if isinstance(outcome, Failure):
        return f"{outcome.status} {outcome.reason}"
    dropped = (f"{name} is dropped: {why}" for name, why in outcome.get("dropped", {}).items())
    return "skipped" if outcome.get("skipped") else "; ".join(dropped)

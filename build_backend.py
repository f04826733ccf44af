"""scikit-build-core, except that a failure of the C++ build does not fail the install.

The package then runs on XLA, and holds the build's log so that it can tell its user why.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scikit_build_core import build

Settings = dict[str, Any] | None

build_sdist = build.build_sdist
get_requires_for_build_editable = build.get_requires_for_build_editable
get_requires_for_build_sdist = build.get_requires_for_build_sdist
get_requires_for_build_wheel = build.get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _build(build.build_wheel, wheel_directory, config_settings or {})


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _build(build.build_editable, wheel_directory, config_settings or {})


def _build(hook: Callable[[str, Settings], str], directory: str, settings: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "failed-build.log")
        # scikit-build-core exits when CMake or the compiler fails.
        with contextlib.suppress(SystemExit), _output_through(log):
            return hook(directory, settings)
        include = {f"wheel.force-include.{scratch}": "jaxops/_simd/lib"}
        return hook(directory, settings | {"wheel.cmake": "false"} | include)


@contextlib.contextmanager
def _output_through(log: Path) -> Iterator[None]:
    """Collect the output of this process and its children in `log`, and print it at the end."""
    streams = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with log.open("wb") as file:
        for stream in streams:
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, original in streams.items():
            stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)
        sys.stdout.buffer.write(log.read_bytes())
        sys.stdout.flush()

"""A hash of the C++ sources, which tells whether a library was built from them.

CMakeLists.txt runs this file before JAX is installed, so it imports only the standard library.
"""

import functools
import hashlib
from pathlib import Path


@functools.cache
def digest(folder: Path = Path(__file__).parent / "src") -> str:
    """Twelve hex digits, which depend on neither line endings nor an editor's own files."""
    paths = [*folder.rglob("[!.]*.cc"), *folder.rglob("[!.]*.h")]
    files = {path.relative_to(folder).as_posix(): path.read_bytes().splitlines() for path in paths}
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:12]


if __name__ == "__main__":
    print(digest(), end="")

"""MkDocs hooks that lay the site out as the repository is, so that one link works in both."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
PAGES = (
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "benchmarks/README.md",
    "docs/**/*.md",
    "notebooks/*.ipynb",
)
IMAGES = "docs/**/*.svg"

_LINK_TARGET = re.compile(r"\]\(([^)#\s]+)")
# In api.md: a heading that links a name to its source, and a paragraph that sums it up.
_API_ENTRY = re.compile(r"^### \[`(.+)`\]\((.+)\)\n\n(?:.+\n?)+", re.MULTILINE)


class _SourcePage(File):
    """A source file, shown as a page. A browser would only download the file itself."""

    def is_documentation_page(self) -> bool:
        return True


@event_priority(100)  # Before the plugin that converts the notebooks.
def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages, their images, and the source files that they link to."""
    pages = [file for pattern in PAGES for file in _find(pattern, config)]
    for file in *pages, *_find(IMAGES, config):
        files.append(file)
    for page in pages:
        for target in _LINK_TARGET.findall(page.content_string):
            uri = posixpath.normpath(posixpath.join(posixpath.dirname(page.src_uri), target))
            is_ours = not uri.startswith(("/", "../")) and (ROOT / uri).is_file()
            if is_ours and uri not in files.src_uris:
                files.append(_source_page(uri, config))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """In the API reference, replace each summary by the signature and the docstring."""

    def entry(match: re.Match[str]) -> str:
        name, source = match.groups()
        anchor = name.lower().replace(".", "")  # The one that GitHub gives the heading.
        return f'<a id="{anchor}"></a>\n\n::: jaxops.{name}\n\n[Source]({source})\n'

    return _API_ENTRY.sub(entry, markdown) if page.file.src_uri == "docs/api.md" else markdown


def _find(pattern: str, config: MkDocsConfig) -> list[File]:
    uris = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob(pattern))
    return [File(uri, str(ROOT), config.site_dir, config.use_directory_urls) for uri in uris]


def _source_page(uri: str, config: MkDocsConfig) -> File:
    path = ROOT / uri
    code = f"````{path.suffix.removeprefix('.')}\n{path.read_text('utf-8')}\n````"
    content = f"---\nsearch: {{exclude: true}}\n---\n# `{uri}`\n\n{code}"
    page = _SourcePage.generated(config, uri, content=content, inclusion=InclusionLevel.NOT_IN_NAV)
    page.dest_uri = f"source/{uri}.html"
    return page

"""Make the sidebar from the contents page, which is plain Markdown so that GitHub shows it too.

Each `##` heading of that page is a section of the sidebar, and the link that begins a table row is
an entry. A page that it does not list fails the build.
"""

import posixpath
import re
import shutil
from pathlib import Path

from sphinx.application import Sphinx

CONTENTS = "docs/README"


def toctrees(contents: str) -> str:
    trees = []
    for section in re.split(r"^## ", contents, flags=re.MULTILINE)[1:]:
        lines = ["```{toctree}", ":hidden:", f":caption: {section.splitlines()[0]}"]
        for title, path in re.findall(r"^\| \[(.+?)\]\((.+?)\.md\)", section, re.MULTILINE):
            page = posixpath.normpath(f"docs/{path}")
            lines.append(f"{title} <{'self' if page == 'README' else page}>")
        trees.append("\n".join([*lines, "```"]))
    return "\n\n".join(trees)


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    if page == app.config.root_doc:
        contents = Path(app.srcdir, f"{CONTENTS}.md").read_text(encoding="utf-8")
        source[0] += f"\n\n{toctrees(contents)}\n"
    elif page.endswith("/README"):  # The contents and the notes on data are reached by links.
        app.env.metadata[page]["orphan"] = True


def write_index(app: Sphinx, error: Exception | None) -> None:
    """Let a web server find the start page."""
    if error is None:
        shutil.copyfile(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("build-finished", write_index)

"""Render two habits of our docstrings, which are written to be read in `help()` as well."""

import re
from typing import Any

from sphinx.application import Sphinx

BEFORE_NAPOLEON = 400


def link_pages(text: str) -> str:
    """Make a path such as docs/metrics.md a link, which the build then checks."""
    return re.sub(r"\b(docs/[\w/-]+)\.md\b", r":doc:`/\1`", text)


def mark_example(text: str) -> str:
    """Show an example without `>>>` as code. It must be its docstring's last section."""
    before, heading, example = text.partition("Example:\n")
    if not heading or example.lstrip().startswith(">>>"):
        return text
    language = "sh" if example.lstrip().startswith("stability-gap ") else "python"
    return f"{before}.. rubric:: Example\n\n.. code-block:: {language}\n\n{example}"


def rewrite(app: Sphinx, what: str, name: str, obj: Any, options: Any, lines: list[str]) -> None:
    lines[:] = mark_example(link_pages("\n".join(lines))).split("\n")


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", rewrite, priority=BEFORE_NAPOLEON)

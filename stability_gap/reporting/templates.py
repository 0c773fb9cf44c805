"""Each page of results has its prose in a Markdown template, with a `$name` for each part."""

from collections.abc import Mapping
from pathlib import Path
from string import Template

from stability_gap.reporting.tables import Table, to_markdown

Parts = Mapping[str, Table | str]


def fill(template: Path, parts: Parts) -> str:
    texts = {
        name: (part if isinstance(part, str) else to_markdown(part)).rstrip()
        for name, part in parts.items()
    }
    return Template(template.read_text(encoding="utf-8")).substitute(texts)

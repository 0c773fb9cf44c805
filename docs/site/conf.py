"""Sphinx's settings for `make site`.

The source folder is the whole repository, so that a relative link means what it does on GitHub.
"""

import os
import sys
from pathlib import Path

from stability_gap import __version__

sys.path.insert(0, str(Path(__file__).parent))
# The callbacks import their trainers, and those import libraries that would call home.
os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")

project = "stability-gap"
release = __version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "site_docstrings",
    "site_mathml",
    "site_navigation",
]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md", "stability_gap/**/README.md"]
include_patterns += ["studies/**/README.md"]
exclude_patterns = [".*", "build", "*outputs", "results", "reproduction*", "tests"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
smartquotes = False  # It would turn the two hyphens of a flag into a dash.
highlight_language = "python"

default_role = "literal"  # Docstrings put code in single backticks.
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_math_renderer = "mathml"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_copy_source = False
html_show_copyright = False

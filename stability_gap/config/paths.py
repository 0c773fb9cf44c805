"""Let paths be typed as they are, although Hydra's grammar would read some as something else."""

import shlex

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from stability_gap.errors import InputError

PATH_KEYS = ("output_dir", "init_weights", "data.path", "data.root")


def quote_path(override: str, is_sweep: bool) -> str:
    """Quote a path that Hydra would refuse, or read as a number such as 2025_01_15.

    In a sweep, commas separate several paths. Elsewhere they are refused, since either was meant.
    """
    key, equals, text = override.partition("=")
    if key.lstrip("+") not in PATH_KEYS or not equals or text.startswith(("'", '"')):
        return override
    if "," not in text:
        return override if _reads_as_typed(text) else f"{key}={_quoted(text)}"
    if "${" in text or "'" in text or '"' in text:  # The user is writing Hydra's grammar.
        return override
    if not is_sweep:
        raise InputError(
            f"{key} has several values. To sweep, add --multirun. For one path with a comma, "
            f"write {shlex.quote(f'{key}={_quoted(text)}')}."
        )
    if text.startswith(("choice(", "range(")):
        return override
    paths = (path.strip() for path in text.split(","))
    return f"{key}={','.join(path if _reads_as_typed(path) else _quoted(path) for path in paths)}"


def _reads_as_typed(text: str) -> bool:
    try:
        value = OverridesParser.create().parse_override(f"path={text}").value()
    except HydraException:
        return False
    return value is None or isinstance(value, str) or (type(value) is int and str(value) == text)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()

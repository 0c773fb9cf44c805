"""A digest of a user's data files, since their path alone does not say what they hold."""

import hashlib
from pathlib import Path


def fingerprint(path: Path) -> str | None:
    """Of a file, or of the names and contents of a folder's visible files. None if unreadable."""
    digest = hashlib.sha256()
    try:
        for file in sorted(path.glob("*/*/**/[!.]*")) if path.is_dir() else [path]:
            if not file.is_dir():
                digest.update(file.relative_to(path).as_posix().encode(errors="replace"))
                with file.open("rb") as content:
                    digest.update(hashlib.file_digest(content, "sha256").digest())
    except OSError:
        return None
    return digest.hexdigest()

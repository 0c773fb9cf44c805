"""Write files whole or not at all, and replace only those that we wrote.

A figure, table or page goes where the user says, and so may meet a file of theirs. Each one that we
write ends in a comment with the digest of the rest. A file without that comment is not ours, and
neither is one that was edited since.
"""

import hashlib
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stability_gap.errors import InputError

_SIGNATURE = b"Written by stability-gap, which replaces it unless it is edited. SHA-256: "
# How each kind of output spells a comment. That of a PNG is the type and content of a chunk.
_COMMENTS = {
    **dict.fromkeys((".html", ".htm", ".md", ".svg"), b"\n<!-- %b -->\n"),
    **dict.fromkeys((".pdf", ".tex"), b"%% %b\n"),
    ".png": b"tEXtComment\0%b",
}
_ENDINGS = {".pdf": b"startxref", ".png": b"\0\0\0\0IEND"}  # These must follow the comment.


@contextmanager
def staged(path: Path, content: str | bytes) -> Iterator[Path]:
    """Write `content` to disk beside `path`, and yield that file for the caller to rename."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        try:
            with temporary.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(f"Cannot write {path}: {error.strerror or error}.") from error
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file in a folder of our own, such as a run's. Elsewhere, use `write_outputs`."""
    with staged(path, content) as temporary:
        temporary.replace(path)


def write_outputs(files: Mapping[Path, str | bytes]) -> None:
    """Write figures, tables and pages, with their folders: all of them, or none.

    Raises `InputError` if one would replace a file that is not ours. A symbolic link is followed.
    """
    check_outputs(files)
    with ExitStack() as stack:
        renames = {}
        for path, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            target = Path(os.path.realpath(path)) if path.is_symlink() else path
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary = stack.enter_context(staged(target, _signed(data, path.suffix.lower())))
            renames[temporary] = target
        for temporary, target in renames.items():
            temporary.replace(target)


def check_outputs(paths: Iterable[Path]) -> None:
    """Raise the error that `write_outputs` would, for a command to call before its slow work."""
    foreign = []
    for path in paths:
        if path.suffix.lower() not in _COMMENTS:
            raise InputError(f"Cannot write {path}: it must end in one of {', '.join(_COMMENTS)}.")
        if path.exists() and not _may_replace(path):
            foreign.append(str(path))
    if foreign:
        raise InputError(
            f"Nothing was written, because that would replace {', '.join(foreign)}. stability-gap "
            "replaces only files that it wrote, and that were not edited since. "
            "Move or delete what is in the way, or write to another place."
        )


def _may_replace(path: Path) -> bool:
    """Return whether a file is as we wrote it, or is empty and so has nothing to lose."""
    if not path.is_file():
        return False
    data = path.read_bytes()
    suffix = path.suffix.lower()
    end = _place_of_comment(data, suffix)
    start = end - len(_comment(b"", suffix))
    return not data or data == _signed(data[:start] + data[end:], suffix)


def _signed(content: bytes, suffix: str) -> bytes:
    place = _place_of_comment(content, suffix)
    return content[:place] + _comment(content, suffix) + content[place:]


def _place_of_comment(data: bytes, suffix: str) -> int:
    return data.rfind(_ENDINGS[suffix]) if suffix in _ENDINGS else len(data)


def _comment(content: bytes, suffix: str) -> bytes:
    comment = _COMMENTS[suffix] % (_SIGNATURE + hashlib.sha256(content).hexdigest().encode())
    if suffix == ".png":  # A chunk lies between the length of its content and its checksum.
        return (len(comment) - 4).to_bytes(4) + comment + zlib.crc32(comment).to_bytes(4)
    return comment

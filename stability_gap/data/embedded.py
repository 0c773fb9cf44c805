"""The MNIST database that ships inside the package."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from stability_gap.data.idx import NAMES, Pairs, read_idx

FOLDER = Path(__file__).parent / "mnist"
_MD5 = (
    "1d473e58ef44e25f798984071547abb4",
    "1609bf896b655359423ad367a6da51b2",
    "78e7617d39dd0f4605369b825dfce8e6",
    "ef198d564bed981685c30c7da017ac89",
)


_pending_reads: list[Future[Pairs]] = []


def read_ahead() -> None:
    """Unpack the files on another core, for the next call of `embedded_mnist`."""
    pool = ThreadPoolExecutor(1)
    _pending_reads.append(pool.submit(_read))
    pool.shutdown(wait=False)


def embedded_mnist() -> Pairs:
    """Read the copy of MNIST inside the package.

    Returns:
        The training images and labels, and the test images and labels.

    Example:
        >>> (images, labels), (test_images, test_labels) = embedded_mnist()
    """
    return _pending_reads.pop().result() if _pending_reads else _read()


def _read() -> Pairs:
    images, labels, test_images, test_labels = (
        read_idx(FOLDER / f"{name}.gz", [digest], "Install the package again.")
        for name, digest in zip(NAMES, _MD5, strict=True)
    )
    return (images, labels), (test_images, test_labels)

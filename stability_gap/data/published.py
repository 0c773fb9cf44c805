"""The datasets that torchvision knows, from a folder or through its downloads."""

import socket
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from stability_gap.config.targets import TargetConfig
from stability_gap.data.cifar import read_batch
from stability_gap.data.idx import NAMES, Pairs, read_idx
from stability_gap.errors import InputError
from stability_gap.utils.checks import check_bool

TIMEOUT = 20.0  # Seconds that a mirror may stay silent.
_CACHE = Path("~/.cache/stability-gap")
_DEBIAN = Path("/usr/share/datasets")
_FASHION = (  # Of the unpacked files, since Debian packs them anew.
    "f4a8712d7a061bf5bd6d2ca38dc4d50a",
    "9018921c3c673c538a1fc5bad174d6f9",
    "8181f5470baa50b63fa0f6fddb340f0a",
    "15d484375f8d13e6eb1aabb0c3f46965",
)
_ADVICE = "Replace it, or set data.verify=false if it differs on purpose."


def lacks_checksums(config: TargetConfig) -> bool:
    """Say whether other files could pass for this dataset. Unpacked KMNIST has no checksums."""
    is_unverified = not config.arguments.get("verify", True)
    return is_unverified or config.target.endswith((".kmnist", ".dataset_list"))


def _torchvision_class(name: str) -> Any:
    from torchvision import datasets  # Takes seconds to import.

    return getattr(datasets, name)


def _locate(folders: Sequence[Path], names: Sequence[str]) -> list[Path] | None:
    for folder in folders:
        packed = [folder / f"{name}.gz" for name in names]
        paths = [path if path.is_file() else path.with_suffix("") for path in packed]
        if all(path.is_file() for path in paths):
            return paths
    return None


def _find_or_download(
    name: str, root: Any, places: Sequence[str], names: Sequence[str], download: bool
) -> list[Path]:
    """Find or download the files in `places` below `root`. torchvision uses the first."""
    base = Path(_CACHE if root is None else str(root)).expanduser()
    folders = [base / place for place in (*places, ".")]
    if found := _locate(folders + [_DEBIAN / place for place in places if root is None], names):
        return found
    wanted = f"Put {', '.join(names)} into {base / places[0]}, or name their folder in data.root."
    if not check_bool("data.download", download):
        raise InputError(f"{name} is missing, in whole or in part, from {base}. {wanted}")
    try:
        base.mkdir(parents=True, exist_ok=True)
        with FileLock(base / f".{name}.lock"):
            if not _locate(folders, names):
                _download(name, base, places[0])
    except (OSError, RuntimeError, EOFError, tarfile.TarError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"Cannot download {name} ({cause}). {wanted}") from error
    return _find_or_download(name, base, places, names, download=False)


def _download(name: str, base: Path, place: str) -> None:
    """Download to `place`, which only files that pass torchvision's checksums reach."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT)
    try:
        with tempfile.TemporaryDirectory(dir=base, prefix=".download-") as scratch:
            _torchvision_class(name)(scratch, download=True)
            (base / place).mkdir(parents=True, exist_ok=True)
            for file in (Path(scratch) / place).iterdir():
                file.replace(base / place / file.name)
    finally:
        socket.setdefaulttimeout(before)


def _read_mnist_format(
    name: str, alias: str, unpacked: Sequence[str], root: Any, download: bool, verify: bool
) -> Pairs:
    paths = _find_or_download(name, root, [f"{name}/raw", name, alias], NAMES, download)
    arrays = []
    for index, path in enumerate(paths):
        digests = list(unpacked[index : index + 1])
        if not digests and path.suffix == ".gz":
            digests = [dict(_torchvision_class(name).resources)[path.name]]
        arrays.append(read_idx(path, digests if check_bool("data.verify", verify) else (), _ADVICE))
    return (arrays[0], arrays[1]), (arrays[2], arrays[3])


def fashion_mnist(root: str | None = None, download: bool = True, verify: bool = True) -> Pairs:
    """Read Fashion-MNIST.

    Args:
        root: torchvision's root, or the folder with the files. By default ~/.cache/stability-gap.
        download: Whether to fetch the files if they are missing.
        verify: Whether the files must have the published checksums.

    Returns:
        The training and the test pair of images and labels.

    Example:
        (images, labels), (test_images, test_labels) = fashion_mnist()
    """
    return _read_mnist_format("FashionMNIST", "fashion-mnist", _FASHION, root, download, verify)


def kmnist(root: str | None = None, download: bool = True, verify: bool = True) -> Pairs:
    """Read Kuzushiji-MNIST. The arguments are those of `fashion_mnist`."""
    return _read_mnist_format("KMNIST", "kmnist", (), root, download, verify)


def _read_cifar(name: str, key: str, root: Any, download: bool, verify: bool) -> Pairs:
    source = _torchvision_class(name)
    digests = dict(source.train_list + source.test_list)
    paths = _find_or_download(name, root, [source.base_folder], list(digests), download)
    checked = check_bool("data.verify", verify)
    *train, test = (
        read_batch(path, key, digests.get(path.name) if checked else None, _ADVICE)
        for path in paths
    )
    for path, (images, _) in zip(paths, train, strict=False):
        if (images.dtype.kind == "f") != (test[0].dtype.kind == "f"):
            raise InputError(f"{path} holds {images.dtype}, but {paths[-1]} {test[0].dtype}.")
    images, labels = map(np.concatenate, zip(*train, strict=True))
    return (images, labels), test


def cifar10(root: str | None = None, download: bool = True, verify: bool = True) -> Pairs:
    """Read CIFAR-10. The arguments are those of `fashion_mnist`."""
    return _read_cifar("CIFAR10", "labels", root, download, verify)


def cifar100(root: str | None = None, download: bool = True, verify: bool = True) -> Pairs:
    """Read CIFAR-100, with its 100 fine labels. The arguments are those of `fashion_mnist`."""
    return _read_cifar("CIFAR100", "fine_labels", root, download, verify)

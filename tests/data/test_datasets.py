"""Datasets from files. Only Fashion-MNIST is the real one, where Debian's package is installed."""

import gzip
import hashlib
import os
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import config
from PIL import Image
from targets import blobs
from torchvision import datasets

from stability_gap import InputError, train
from stability_gap.config.schema import parse_settings
from stability_gap.data import published
from stability_gap.data.embedded import FOLDER
from stability_gap.data.idx import NAMES
from stability_gap.data.loading import load
from stability_gap.training.run import Job

(X, Y), (TEST_X, TEST_Y) = ([part.numpy() for part in pair] for pair in blobs())
QUICK = ("scenario.steps_per_task=2", "scenario.batch_size=8", "model.hidden=[8]")


def loaded(*overrides):
    return load(parse_settings(config(*overrides)).data, "test", torch.device("cpu"))


def assert_blobs(task):
    assert (task.classes, task.train.shape) == (10, (1, 9, 9))
    for ours, images, labels in ((task.train, X, Y), (task.test, TEST_X, TEST_Y)):
        found = {(bytes(x.numpy()), int(y)) for x, y in zip(ours.pixels, ours.labels, strict=True)}
        assert found == {(x.tobytes(), y) for x, y in zip(images, labels, strict=True)}


def write_idx(folder, packed=True):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(NAMES, (X[:, 0], Y, TEST_X[:, 0], TEST_Y), strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        content = header + array.astype(np.uint8).tobytes()
        path = folder / (f"{name}.gz" if packed else name)
        path.write_bytes(gzip.compress(content) if packed else content)
    return sorted(folder.iterdir())


def test_real_fashion_mnist():
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        assert not os.environ.get("SYSTEM_TESTS")
        pytest.skip("needs Debian's dataset-fashion-mnist")
    task = loaded("data=fashion_mnist", "data.download=false")
    assert task.train.labels.bincount().tolist() == [6000] * 10
    assert task.train.pixels.double().mean() / 255 == pytest.approx(0.2860, abs=1e-4)


@pytest.mark.parametrize(("place", "packed"), [("KMNIST/raw", False), (".", True)])
def test_idx_files_from_a_folder(tmp_path, place, packed):
    write_idx(tmp_path / place, packed)
    offline = f"data.root={tmp_path}", "data.download=false"
    assert_blobs(loaded("data=kmnist", *offline, "data.verify=false"))


def test_other_data_under_a_datasets_name_and_cut_files_are_refused(tmp_path):
    for name in ("fashion_mnist", "kmnist"):
        with pytest.raises(InputError, match="fails its checksum"):
            loaded(f"data={name}", f"data.root={FOLDER}", "data.download=false")
    for packed, cause in ((False, "is cut off"), (True, "Cannot read")):
        path = write_idx(tmp_path / str(packed), packed)[0]
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(InputError, match=cause):
            published.kmnist(path.parent, download=False, verify=False)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """torchvision's KMNIST, pointed at made-up files on a server of our own."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    requests, files = [], write_idx(tmp_path / "mirror")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "mirror"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    digests = [(file.name, hashlib.md5(file.read_bytes()).hexdigest()) for file in files]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(datasets.KMNIST, "resources", digests)
    monkeypatch.setattr(datasets.KMNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    yield files, requests
    server.shutdown()
    server.server_close()


def test_parallel_first_runs_download_once(tmp_path, mirror):
    published.kmnist(tmp_path / "alone")
    once = len(mirror[1])
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(published.kmnist, [tmp_path / "shared"] * 3))
    assert all(np.array_equal(labels, Y) for (_, labels), _ in results)
    assert len(mirror[1]) == 2 * once


def test_a_bad_download_leaves_nothing_and_says_what_to_do(tmp_path, mirror, monkeypatch):
    mirror[0][-1].write_bytes(b"cut")
    with pytest.raises(InputError, match=r"Cannot download.*Put train-images"):
        published.kmnist(tmp_path / "data")
    assert not list((tmp_path / "data").rglob("*ubyte*"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(published, "TIMEOUT", 0.2)
        address = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        monkeypatch.setattr(datasets.KMNIST, "mirrors", [address])
        with pytest.raises(InputError, match="timed out"):
            published.kmnist(tmp_path / "data")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(("name", "key"), [("CIFAR10", "labels"), ("CIFAR100", "fine_labels")])
def test_cifar_files_read_as_torchvision_reads_them(tmp_path, monkeypatch, name, key):
    monkeypatch.chdir(tmp_path)
    source, rng = getattr(datasets, name), np.random.default_rng(0)
    (folder := tmp_path / source.base_folder).mkdir()
    for file, _ in source.train_list + source.test_list:
        batch = {"data": rng.integers(256, size=(40, 3072), dtype="u1"), key: [*range(10)] * 4}
        (folder / file).write_bytes(pickle.dumps(batch, protocol=2))
    given = f"data={name.lower()}", f"data.root={tmp_path}", "data.download=false"
    with pytest.raises(InputError, match="fails its checksum"):
        loaded(*given)
    monkeypatch.setattr(source, "_check_integrity", lambda self: True)
    monkeypatch.setattr(source, "_load_meta", lambda self: None)
    theirs, ours = source(tmp_path), loaded(*given, "data.verify=false").train
    assert np.array_equal(ours.take(torch.arange(len(ours))).permute(0, 2, 3, 1), theirs.data)
    assert ours.labels.tolist() == theirs.targets
    (folder / file).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match="no CIFAR batch"):
        getattr(published, name.lower())(tmp_path, download=False, verify=False)
    assert not (tmp_path / "unpickled").exists()


def write_npz(folder, **changes):
    arrays = {"x_train": X, "y_train": Y, "x_test": TEST_X, "y_test": TEST_Y} | changes
    np.savez(folder / "mine.npz", **{key: a for key, a in arrays.items() if a is not None})
    return "data=npz", f"data.path={folder / 'mine.npz'}"


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"x_train": X[:, 0].astype(int), "y_train": Y[:, None].astype(float)},
        {"x_train": None, "Train_Images": np.moveaxis(X, 1, 3)},
    ],
)
def test_npz_files(tmp_path, changes):
    assert_blobs(loaded(*write_npz(tmp_path, **changes)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"y_test": None}, "needs one array y_test"),
        ({"y_train": Y[:-1]}, "400 training images, but 399 labels"),
        ({"y_train": Y + 1}, "without a hole"),
        ({"y_train": Y - 1}, "from 0 on"),
        ({"y_train": np.eye(10)[Y]}, "one class number per image"),
        ({"y_test": TEST_Y + 1}, "test label 10"),
        ({"x_test": TEST_X / 255}, "the test images"),
        ({"x_test": np.full(TEST_X.shape, np.nan)}, "NaN"),
        ({"x_test": TEST_X.astype(int) + 255}, "beyond 0 to 255"),
        ({"y_test": np.array([Trap()])}, "pickle"),
    ],
)
def test_mislabelled_npz_files(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        loaded(*write_npz(tmp_path, **changes))


def test_float_vectors_train_but_cannot_be_rotated_and_changed_data_are_noticed(tmp_path, call):
    vectors = {"x_train": X.reshape(400, -1) / 99 - 1, "x_test": TEST_X.reshape(100, -1) / 99 - 1}
    given = *write_npz(tmp_path, **vectors), *QUICK
    assert "cannot be rotated" in call(train.main, *given).err
    job = Job(config(*given, "scenario=permuted", "accelerate=false"))
    run = job.run(job.prepare())
    assert Job(job.config).finished()
    write_npz(tmp_path, **vectors, y_test=TEST_Y[::-1])
    assert "has changed since" in Job(job.config).change_since(run)
    (tmp_path / "mine.npz").write_bytes((tmp_path / "mine.npz").read_bytes()[:-500])
    assert "cut off" in call(train.main, *given).err


def test_image_folders(tmp_path):
    for part, images, labels in (("train", X, Y), ("Test", TEST_X, TEST_Y)):
        for i, (image, label) in enumerate(zip(images, labels, strict=True)):
            (folder := tmp_path / part / str(5 * label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0]).convert("RGB" if i % 3 else "L").save(folder / f"{i}.PNG")
    for stray in (".DS_Store", "._0.png", "Thumbs.db"):
        (folder / stray).write_text("not an image")
    given = "data=folder", f"data.path={tmp_path}"
    assert_blobs(loaded(*given))
    for file in tmp_path.glob("*/*/???.PNG"):
        file.unlink()

    Image.new("RGB", (20, 30), "red").save(odd := folder / "odd.jpg")
    with pytest.raises(InputError, match=r"odd\.jpg differs in size"):
        loaded(*given)
    assert loaded(*given, "data.size=6").train.shape == (3, 6, 6)
    odd.write_bytes(odd.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"odd\.jpg is cut off"):
        loaded(*given, "data.size=6")
    folder.rename(folder.with_name("typo"))
    with pytest.raises(InputError, match="in only one of"):
        loaded(*given)

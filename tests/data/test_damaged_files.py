"""Whatever a data file holds, it gives its arrays or a refusal that names it."""

import gzip
import io
import pickle
import random
import struct
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from stability_gap import InputError
from stability_gap.data import cifar10, image_folder, npz
from stability_gap.data.cifar import read_batch
from stability_gap.data.fingerprint import fingerprint
from stability_gap.data.idx import read_idx

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(256, size=(200, 9, 9), dtype=np.uint8), np.arange(200) % 2
ARRAYS = {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": LABELS}
ROWS = RNG.integers(256, size=(2, 3072), dtype=np.uint8)


def idx(shape, content=b""):
    return bytes([0, 0, 8, 3]) + struct.pack(">3I", *shape) + content


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def damaged(content, count=150):
    """Copies with one byte changed near either end, where the headers are, or cut off there."""
    rng = random.Random(0)
    for _ in range(count):
        copy, place = bytearray(content), rng.randrange(-250, 250) % len(content)
        copy[place] = rng.randrange(256)
        yield copy if rng.random() < 0.9 else copy[:place]


@contextmanager
def may_refuse(path):
    try:
        yield
    except InputError as error:
        assert path.name in str(error)


def test_a_damaged_packed_idx_file_never_gives_other_images(tmp_path):
    path = tmp_path / "train-images.gz"
    for content in damaged(gzip.compress(idx(IMAGES.shape, IMAGES.tobytes()), mtime=0)):
        path.write_bytes(content)
        with may_refuse(path):
            np.testing.assert_array_equal(read_idx(path, (), ""), IMAGES)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (idx((0, 2**32 - 1, 2**32 - 1)), "empty"),
        (idx((2**32 - 1,) * 3), "too much for the memory"),
        (gzip.compress(idx((1, 2, 2), bytes(10**6))), "longer than its header says"),
    ],
    ids=["empty", "huge", "long"],
)
def test_an_idx_header_that_is_not_true(tmp_path, content, cause):
    (path := tmp_path / "train-images").write_bytes(content)
    with pytest.raises(InputError, match=f"train-images.*{cause}"):
        read_idx(path, (), "")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_file_never_gives_other_arrays(tmp_path, save):
    path = tmp_path / "mine.npz"
    for content in damaged(saved(save, **ARRAYS)):
        path.write_bytes(content)
        with may_refuse(path):
            train, test = npz(path)
            np.testing.assert_equal([*train, *test], list(ARRAYS.values()))


@pytest.mark.parametrize("header", [b"(200, 9, 5)", b"(200, 9, 9 ", b"(999, 9, 9)"])
def test_an_array_whose_header_is_not_true(tmp_path, header):
    with zipfile.ZipFile(path := tmp_path / "mine.npz", "w") as archive:
        for name, array in ARRAYS.items():
            archive.writestr(f"{name}.npy", saved(np.save, array).replace(b"(200, 9, 9)", header))
    with pytest.raises(InputError, match=r"mine\.npz is cut off, or no"):
        npz(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["png", "gif", "tiff", "webp", "qoi"])
def test_a_damaged_image(tmp_path, kind):
    for folder in ("train/a", "test/a"):
        (tmp_path / folder).mkdir(parents=True)
    Image.fromarray(IMAGES[0]).save(tmp_path / "train/a/0.png")
    Image.fromarray(np.dstack(IMAGES[:4])).save(path := tmp_path / f"test/a/odd.{kind}")
    for content in damaged(path.read_bytes(), 40):
        path.write_bytes(content)
        assert fingerprint(tmp_path)
        with may_refuse(path):
            assert image_folder(tmp_path, size=4)[1][0].shape[2:] == (4, 4)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_tiff_file_that_claims_more_rows_than_it_has(tmp_path, compression):
    for folder in ("train/a", "test/a"):
        (tmp_path / folder).mkdir(parents=True)
        Image.fromarray(IMAGES[0]).save(
            path := tmp_path / folder / "0.tif", compression=compression
        )
    np.testing.assert_array_equal(image_folder(tmp_path)[1][0][0, 0], IMAGES[0])
    content = bytearray(path.read_bytes())
    content[content.index(b"\x01\x01", int.from_bytes(content[4:8], "little") + 14) + 8] = 170
    path.write_bytes(content)
    assert Image.open(io.BytesIO(content)).size == (9, 170)
    with pytest.raises(InputError, match=r"test.a.0\.tif is"):
        image_folder(tmp_path, size=4)


def as_python_2_pickles(rows, state=b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00"):
    """A batch with the labels 0 and 1, in the opcodes of the published files."""
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        b"K\x00\x85U\x01b\x87R(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|%btb\x89T%b%btbU\x06labels](K\x00K\x01eu."
    ) % (state, struct.pack("<I", rows.size), rows.tobytes())


def assert_batch(path):
    images, labels = read_batch(path, "labels", None, "")
    np.testing.assert_array_equal(images, ROWS.reshape(2, 3, 32, 32))
    assert labels.tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore")
def test_a_cifar_batch_as_published(tmp_path):
    content = as_python_2_pickles(ROWS)
    np.testing.assert_array_equal(pickle.loads(content, encoding="latin1")["data"], ROWS)
    (path := tmp_path / "batch").write_bytes(content)
    assert_batch(path)
    # NumPy's own unpickling of a dtype with this state ends the process.
    path.write_bytes(as_python_2_pickles(ROWS, b"NJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00"))
    assert_batch(path)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        (ROWS, np.array([0, 1], ">i4")),
        (np.asfortranarray(ROWS), list(np.arange(2))),
        (list(ROWS), (0, 1)),
        (np.moveaxis(np.moveaxis(ROWS.reshape(2, 3, 32, 32), 1, 3).copy(), 3, 1), [[0], [1]]),
    ],
)
def test_a_cifar_batch_pickled_anew(tmp_path, protocol, rows, labels):
    batch = {b"data": rows, b"labels": labels, b"filenames": np.array(["a", None])}
    (path := tmp_path / "batch").write_bytes(pickle.dumps(batch, protocol))
    assert_batch(path)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_cifar_batch(tmp_path):
    path = tmp_path / "data_batch_1"
    for content in damaged(pickle.dumps({"data": ROWS, "labels": np.arange(2)}, 4), 400):
        path.write_bytes(content)
        with may_refuse(path):
            images, labels = read_batch(path, "labels", None, "")
            assert (images.shape, labels.shape) == ((2, 3, 32, 32), (2,))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": ROWS.reshape(2, 32, 32, 3)}, r"shape \[2, 32, 32, 3\]"),
        ({"data": ROWS / 255}, "float64, but"),
        ({"labels": [0]}, "2 images, but as labels"),
        ({"labels": 0}, "2 images, but as labels"),
    ],
)
def test_a_cifar_batch_unlike_the_others(tmp_path, change, cause):
    batch = {"data": ROWS, "labels": [0, 1]}
    for name in ["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]:
        (tmp_path / name).write_bytes(pickle.dumps(batch | change if "3" in name else batch))
    with pytest.raises(InputError, match=f"data_batch_3 holds.*{cause}"):
        cifar10(tmp_path, download=False, verify=False)

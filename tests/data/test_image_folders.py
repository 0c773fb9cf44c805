"""Folders of images are read whole and right, or refused by the name of a file."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT
from PIL import Image, features

from stability_gap import InputError, RunWarning
from stability_gap.data import image_folder
from stability_gap.data.fingerprint import fingerprint

pytestmark = pytest.mark.filterwarnings("error::stability_gap.RunWarning")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")


def stroke(label, ink, ground, dtype=np.uint8):
    """8 by 8, with `ink` in row 1 for class 0, and in row 5 for class 1."""
    pixels = np.full((8, 8, *np.shape(ink)), ground, dtype)
    pixels[1 + 4 * label] = ink
    return pixels


def plain(label):
    return Image.fromarray(stroke(label, 200, 40))


def write(root, draw=plain, name="0.png", **options):
    """Add a file to each class of each part. `draw(label)` gives an image, or the file's bytes."""
    for part in ("train", "test"):
        for label, folder in enumerate("ab"):
            (path := root / part / folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content := draw(label), bytes):
                path.write_bytes(content)
            else:
                content.save(path, **options)
    return root


def assert_strokes(root, inks, ground, copies=1, tolerance=0, layout=None):
    expected = np.array([stroke(label, ink, ground) for label, ink in enumerate(inks)], int)
    expected = np.moveaxis(expected.reshape(2, 8, 8, -1), 3, 1).repeat(copies, axis=0)
    for images, labels in image_folder(root, layout=layout):
        assert labels.tolist() == [0] * copies + [1] * copies
        np.testing.assert_allclose(images, expected, atol=tolerance)


def digest_in_0_2(root):
    """The digest that release 0.2.0 stored with a run."""
    digest = hashlib.sha256()
    for file in sorted(path for path in root.glob("*/*/**/[!.]*") if path.is_file()):
        digest.update(file.relative_to(root).as_posix().encode())
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def assert_new_digest(root):
    assert fingerprint(root) not in (None, digest_in_0_2(root))


@pytest.mark.parametrize(
    ("ink", "ground", "read_ink", "read_ground", "as_before"),
    [
        ((0, 0, 0, 255), (0, 0, 0, 0), 0, 255, False),
        ((0, 255), (0, 0), 0, 255, False),
        ((0, 0, 0, 204), (0, 0, 0, 0), 51, 255, False),
        ((255, 255, 255, 255), (255, 255, 255, 0), 255, 0, False),
        ((200, 0, 0, 255), (200, 0, 0, 0), (200, 0, 0), 255, False),
        ((255, 255, 255, 255), (0, 0, 0, 0), 255, 0, True),
        ((200, 0, 0, 255), (0, 0, 0, 0), (200, 0, 0), 0, True),
        ((0, 0, 0, 255), (255, 255, 255, 0), 0, 255, True),
        ((9, 9, 9, 255), (70, 70, 70, 255), 9, 70, True),
        ((9, 9, 9, 0), (70, 70, 70, 0), 9, 70, True),
    ],
)
def test_transparent_images_get_a_background(
    tmp_path, ink, ground, read_ink, read_ground, as_before
):
    write(tmp_path, lambda label: Image.fromarray(stroke(label, ink, ground)))
    assert_strokes(tmp_path, [read_ink] * 2, read_ground)
    assert (fingerprint(tmp_path) == digest_in_0_2(tmp_path)) == as_before


@pytest.mark.parametrize("name", ["0.png", "0.gif"])
def test_a_palette_with_a_transparent_colour(tmp_path, name):
    def draw(label):
        image = Image.fromarray(stroke(label, 1, 0))
        image.putpalette([0, 0, 0, 1, 1, 1])
        return image

    assert_strokes(write(tmp_path, draw, name, transparency=0), [1, 1], 255)
    assert_new_digest(tmp_path)


def test_black_and_white_drawings_share_a_grey_background_and_faint_ones_are_named(tmp_path):
    write(tmp_path, lambda label: Image.fromarray(stroke(label, (255 * label, 255), 0)))
    assert_strokes(tmp_path, [0, 255], 128)
    Image.fromarray(stroke(0, (130, 255), 0)).save(tmp_path / "test/a/grey.png")
    with pytest.warns(RunWarning, match=r"Hardly visible.*grey\.png\.$"):
        image_folder(tmp_path)


def test_a_black_stroke_beside_larger_coloured_parts_is_kept(tmp_path):
    def draw(label):
        pixels = stroke(label, (0, 255), 0)
        pixels[6:] = 90, 255
        return Image.fromarray(pixels)

    (images, _), _ = image_folder(write(tmp_path, draw))
    assert images[0, 0, :, 0].tolist() == [255, 0, 255, 255, 255, 255, 90, 90]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("1.jfif", "JPEG"),
        ("1.JPE", "JPEG"),
        ("1.avif", "AVIF"),
        ("1.jp2", "JPEG2000"),
        ("1.tga", "TGA"),
        ("1.pnm", "PPM"),
        ("1.sgi", "SGI"),
        ("1.jpg_large", "JPEG"),
        ("without an ending", "PNG"),
    ],
)
def test_no_format_is_left_out(tmp_path, name, kind):
    if kind == "AVIF" and not features.check("avif"):
        pytest.skip("this Pillow was built without AVIF")
    write(write(tmp_path), name=name, format=kind, quality=100)
    assert_strokes(tmp_path, [200, 200], 40, copies=2, tolerance=2)
    assert_new_digest(tmp_path)


@pytest.mark.parametrize("name", ["1.heic", "1.dcm", "1.npy", "1.svg", "1.NEF", "1.avif"])
def test_an_image_that_cannot_be_read_is_refused_by_name(tmp_path, name):
    write(write(tmp_path), lambda label: b"unknown to Pillow", name)
    with pytest.raises(InputError, match=name):
        image_folder(tmp_path)
    assert_new_digest(tmp_path)


@pytest.mark.parametrize("name", ["0.nef", "1.png.bak", "boxes.mat"])
def test_other_files_are_left_out_by_name(tmp_path, name):
    write(write(tmp_path), plain if name != "boxes.mat" else lambda _: b"?", name, format="TIFF")
    with pytest.warns(RunWarning, match=f"Left out.*{name} and 1 more"):
        assert_strokes(tmp_path, [200, 200], 40)
    assert fingerprint(tmp_path) == digest_in_0_2(tmp_path)


@pytest.mark.parametrize("hidden", [".ipynb_checkpoints", "deeper/.git/x", "@eaDir", "../@eaDir"])
def test_hidden_folders_are_skipped_at_any_depth(tmp_path, hidden):
    assert_strokes(write(write(tmp_path), name=f"{hidden}/0.png"), [200, 200], 40)
    assert_new_digest(tmp_path)


def test_folders_within_classes_are_searched_unless_they_could_be_the_classes(tmp_path):
    write(write(tmp_path, name="day/0.png"), name="night/0.png")
    with pytest.raises(InputError, match=r"unclear.*\(a, b\).*\(day, night\).*scenario=domains"):
        image_folder(tmp_path)
    assert_strokes(tmp_path, [200, 200], 40, copies=2, layout="class")
    for folder in list(tmp_path.glob("*/*/*")):
        folder.rename(folder.with_name(f"{folder.parent.name}_{folder.name}"))
    assert_strokes(tmp_path, [200, 200], 40, copies=2)


def test_ordinary_folders_keep_their_digest_wherever_they_lie(tmp_path):
    root = write(write(tmp_path / ".cache" / "pets"), name="more/0.bmp")
    for name in ("0.txt", ".DS_Store", "../.ipynb_checkpoints/0.png", "../../spare/a/0.png"):
        write(root, lambda label: b"no image", name)
    assert_strokes(root, [200, 200], 40, copies=2)
    assert fingerprint(root) == digest_in_0_2(root)


@posix
def test_links_to_folders_are_followed_once(tmp_path):
    root = write(tmp_path / "data")
    for part in ("train", "test"):
        for name in "ab":
            (root / part / name / "more").symlink_to(write(tmp_path / "other") / part / name)
            (root / part / name / "again").symlink_to(tmp_path / "other" / part / name)
            (root / part / name / "up").symlink_to("..")
    assert_strokes(root, [200, 200], 40, copies=2)
    before = fingerprint(root)
    plain(1).save(tmp_path / "other/train/a/0.png")
    assert fingerprint(root) != before != digest_in_0_2(root)


@posix
@pytest.mark.parametrize("place", ["train/a/odd.png", "train/odd"])
def test_a_link_to_nothing_is_refused(tmp_path, place):
    (write(tmp_path) / place).symlink_to("gone")
    with pytest.raises(InputError, match=r"odd.*link to nothing"):
        image_folder(tmp_path)
    assert_new_digest(tmp_path)


@posix
def test_a_pipe_is_refused_unread(tmp_path):
    os.mkfifo(write(tmp_path) / "train/a/pipe.png")
    with pytest.raises(InputError, match=r"pipe\.png is no regular file"):
        image_folder(tmp_path)
    assert_new_digest(tmp_path)


def pgm(maximum, ink, ground, as_text=False):
    def draw(label):
        pixels = stroke(label, ink, ground, ">u2")
        if as_text:
            return f"P2 8 8 {maximum} {' '.join(map(str, pixels.flat))}\n".encode()
        return f"P5 8 8 {maximum}\n".encode() + pixels.tobytes()

    return draw


def deep(ink, ground, dtype=np.uint16):
    return lambda label: Image.fromarray(stroke(label, ink, ground, dtype))


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("0.pgm", pgm(65535, 52428, 13107)),
        ("0.pgm", pgm(4095, 3276, 819)),
        ("0.pgm", pgm(1000, 800, 200, as_text=True)),
        ("0.png", deep(52428, 13107)),
        ("0.tif", deep(52428, 13107, ">u2")),
    ],
)
def test_16_bits_are_scaled_to_8(tmp_path, name, draw):
    """The values are 80% and 20% of the range."""
    assert_strokes(write(tmp_path, draw, name), [204, 204], 51)
    assert fingerprint(tmp_path) == digest_in_0_2(tmp_path)


@pytest.mark.parametrize(
    ("name", "draw", "cause"),
    [
        ("0.png", deep(200, 40), r"0\.png and the other 16-bit images have no value above 200"),
        ("0.tif", deep(0.5, 0, np.float32), r"0\.tif has signed or 32-bit pixels"),
        ("0.pgm", lambda label: pgm(65535, 9999, 0)(label)[:-9], r"0\.pgm is cut off"),
    ],
)
def test_deep_images_that_cannot_be_scaled_are_refused(tmp_path, name, draw, cause):
    with pytest.raises(InputError, match=cause):
        image_folder(write(tmp_path, draw, name))


@pytest.mark.parametrize("name", ["0.gif", "0.tif"])
def test_further_frames_are_named(tmp_path, name):
    write(tmp_path, name=name, save_all=True, append_images=[Image.new("L", (8, 8))])
    with pytest.warns(RunWarning, match=f"first frame.*{name}"):
        assert_strokes(tmp_path, [200, 200], 40)


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    write(tmp_path, lambda label: plain(label).rotate(90), exif=exif)
    assert_strokes(tmp_path, [200, 200], 40)


def test_the_digest_needs_no_torch(tmp_path):
    script = (
        "import pathlib, sys; from stability_gap.data.fingerprint import fingerprint; "
        "print(fingerprint(pathlib.Path('.')), 'torch' in sys.modules)"
    )
    settings = {"cwd": write(tmp_path), "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
    printed = subprocess.check_output([sys.executable, "-c", script], **settings)
    assert printed.split() == [digest_in_0_2(tmp_path), "False"]

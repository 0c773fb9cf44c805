"""Which image of a folder gets which class, domain and split, and when it is decoded."""

import shutil

import numpy as np
import pytest
import torch
from helpers import config, trained
from PIL import Image

from stability_gap import InputError, RunWarning, train
from stability_gap.data import images
from stability_gap.data.fingerprint import data_digest
from stability_gap.data.images import read_folder
from stability_gap.runs import store
from stability_gap.training.run import Job
from stability_gap.training.tasks import make_tasks

pytestmark = pytest.mark.filterwarnings("error::stability_gap.RunWarning")
QUICK = ("scenario.steps_per_task=4", "scenario.batch_size=2", "model.hidden=[8]", "threads=1")


def write(root, *names, start=0):
    """Write an image for each name. Its first pixel is its number, counted from `start`."""
    for number, name in enumerate(names, start):
        pixels = np.random.default_rng(number).integers(256, size=(4, 4, 3), dtype=np.uint8)
        pixels[0, 0] = number
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name)
    return root


def content(task):
    """The training and the test images, as {number: class}."""

    def of(part):
        numbers = part.take(torch.arange(len(part)))[:, 0, 0, 0].tolist()
        return dict(zip(numbers, (task.class_names[label] for label in part.labels), strict=True))

    return of(task.train), of(task.test)


def only(root, **keys):
    (task,) = read_folder(root, **keys).values()
    return content(task)


def two_domains(root):
    names = (
        f"{d}/{c}/{n}.png" for d in ("drawn", "shot") for c in ("cup", "pan") for n in range(5)
    )
    return write(root, *names)


@pytest.mark.parametrize(
    ("pattern", "layout"),
    [
        ("{split}/{domain}/{label}", "domain/class"),
        ("{domain}/{split}/{label}", "domain/class"),
        ("{split}/{label}/{domain}", "class/domain"),
    ],
)
def test_domains_with_a_split_of_their_own(tmp_path, pattern, layout):
    places = [
        pattern.format(domain=domain, split=split, label=label)
        for domain in ("10", "9")
        for split in ("train", "Test")
        for label in ("cup", "pan")
    ]
    write(tmp_path, *(f"{place}/x.png" for place in places))
    tasks = read_folder(tmp_path, layout=layout, by_domain=True)
    assert [task.name for task in tasks.values()] == ["9", "10"]
    assert content(tasks["9"]) == ({4: "cup", 5: "pan"}, {6: "cup", 7: "pan"})
    assert only(tmp_path, layout=layout)[1] == {2: "cup", 3: "pan", 6: "cup", 7: "pan"}
    with pytest.raises(InputError, match=r"unclear.*scenario=domains"):
        read_folder(tmp_path)


def test_a_class_that_a_domain_lacks_keeps_its_number(tmp_path):
    shutil.rmtree(two_domains(tmp_path) / "shot/cup")
    with pytest.warns(RunWarning, match="missing from a domain: cup in shot"):
        tasks = read_folder(tmp_path, layout="domain/class", by_domain=True)
    assert tasks["shot"].train.labels.tolist() == [1] * 4


def test_the_held_out_part_is_stratified_and_stable(tmp_path):
    names = [f"bus/{n}.png" for n in range(40)] + [f"train/{n}.png" for n in range(10)]
    _, test = only(write(tmp_path, *names))
    assert sorted(test.values()) == ["bus"] * 8 + ["train"] * 2
    assert len(only(tmp_path, test_share=0.5)[1]) == 25
    for file in tmp_path.glob("*/*.png"):
        Image.open(file).save(file.with_name(f"{99 - int(file.stem)}.bmp"))
        file.unlink()
    assert only(tmp_path, in_memory=False)[1] == test
    for number in range(50, 55):
        _, before = only(tmp_path)
        _, after = only(write(tmp_path, f"bus/new{number}.png", start=number))
        assert len((before.keys() ^ after.keys()) - {number}) <= 1


def test_no_copy_of_a_test_image_is_trained_on_in_any_domain(tmp_path):
    two_domains(tmp_path)
    for file in list(tmp_path.glob("drawn/*/*.png")):
        Image.open(file).save(tmp_path / "shot" / file.parent.name / f"copy{file.stem}.tif")
        shutil.copy(file, file.with_name(f"again{file.name}"))
    tasks = read_folder(tmp_path, layout="domain/class", by_domain=True)
    (train_1, test_1), (train_2, test_2) = map(content, tasks.values())
    assert test_1
    assert not (train_1 | train_2).keys() & (test_1 | test_2).keys()
    assert len(train_1 | train_2 | test_1 | test_2) == 20

    keys = "scenario=domains", "data=folder", f"data.path={tmp_path}", "eval.split=validation"
    for file in tmp_path.glob("drawn/*/again*"):
        file.unlink()
    write(tmp_path, *(f"drawn/cup/more{n}.png" for n in range(12)), start=20)
    tasks, _ = make_tasks(Job(config(*keys)).settings, torch.device("cpu"))
    (train_1, held_1), (train_2, held_2) = map(content, tasks)
    assert not (train_1 | train_2).keys() & (held_1 | held_2).keys()


@pytest.mark.parametrize("unlabelled", ["test/images/0.png", "test/0.png"])
def test_val_takes_the_place_of_a_test_folder_without_classes(tmp_path, unlabelled):
    write(tmp_path, "train/a/0.png", "train/b/0.png", "val/a/0.png", "val/b/0.png", unlabelled)
    with pytest.warns(RunWarning, match=r"no classes.*test\.$"):
        assert only(tmp_path) == ({0: "a", 1: "b"}, {2: "a", 3: "b"})


@pytest.mark.parametrize(
    "tables",
    [
        {
            "train/labels.csv": "filename,label\n0.png,cup\n1.png,pan\n",
            "test/labels.csv": "\ufeffMy labels\r\n\r\nKind; File\r\n pan ;0.png\r\ncup;1.png\r\n",
        },
        {"train.csv": ",id,class\n0,1,pan\n1,0,cup", "test.csv": "0.png\tpan\n1.png\tcup"},
        {
            "all.csv": "path,label,width\n./train/0.png,cup,4\ntrain\\1.png,pan,4\n"
            "/old/test/0.png,pan,4\ntest/1.png,cup,4",
            "sample_submission.csv": "path,label\ntest/0.png,cup",
        },
    ],
)
def test_labels_in_csv_files(tmp_path, tables):
    write(tmp_path, "train/0.png", "train/1.png", "test/0.png", "test/1.png")
    for name, text in tables.items():
        (tmp_path / name).write_bytes(text.encode())
    assert only(tmp_path) == ({0: "cup", 1: "pan"}, {2: "pan", 3: "cup"})


@pytest.mark.parametrize("split", ["split", "Usage"])
def test_a_table_may_give_the_split_and_the_domain(tmp_path, split):
    write(tmp_path, *(f"images/{n}.png" for n in range(9)))
    rows = [f"{n},{'ab'[n % 2]},{['train', 'val'][n // 2 % 2]},d{n // 4}" for n in range(8)]
    (tmp_path / "t.csv").write_text("\n".join([f"id,kind,{split},domain", *rows]))
    with pytest.warns(RunWarning, match=r"no classes.*8\.png"):
        tasks = read_folder(tmp_path, layout="domain/class", by_domain=True)
    assert content(tasks["d1"]) == ({4: "a", 5: "b"}, {6: "a", 7: "b"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,label\n0.png,a\n7.png,b", r"Line 3 of .*t\.csv names '7\.png', but there is no"),
        ("file,label,size\n,,px\n0.png,a,4", r"Line 2 .* names '\.', but"),
        ("file,label\n0.png,a\n1.png,", r"Line 3 .* has no label"),
        ("file,label\n0.png,a\n1.png,NA", r"Line 3 .* has no label"),
        ("file,label\n0.png,a\n0.png,b", r"lists .*0\.png again"),
        ("file,a,b\n0.png,1,0\n1.png,0,1", "Set data.label_column to one of its columns: file, a"),
        ("file,label\n0.png,café", "Save it as CSV in UTF-8"),
        ("file,label\nx.png,a", "No column of .* names the images"),
    ],
)
def test_a_table_that_cannot_be_followed_is_refused(tmp_path, text, cause):
    (write(tmp_path, "0.png", "1.png") / "t.csv").write_bytes(text.encode("cp1252"))
    with pytest.raises(InputError, match=cause):
        read_folder(tmp_path)


def test_scenario_domains_refuses_a_table_that_gives_no_domain_or_only_one(tmp_path):
    table = write(tmp_path, *(f"{n}.png" for n in range(4))) / "t.csv"
    settings = Job(config("scenario=domains", "data=folder", f"data.path={tmp_path}")).settings
    for last, cause in (("", "Line 5 .* has no domain"), ("x", "only the domain 'x'")):
        table.write_text(f"file,label,domain\n0.png,a,x\n1.png,a,x\n2.png,b,x\n3.png,b,{last}")
        with pytest.raises(InputError, match=cause):
            make_tasks(settings, torch.device("cpu"))


def test_folders_are_not_taken_for_classes_against_a_table(tmp_path):
    write(tmp_path, *(f"part{n // 2}/{n}.png" for n in range(4)))
    (table := tmp_path / "t.csv").write_text("file,label\n0.png,a\n1.png,b\n2.png,a\n3.png,b")
    with pytest.raises(InputError, match=r"different classes.*data\.label_column=label"):
        read_folder(tmp_path)
    train_part, test_part = only(tmp_path, label_column="label")
    assert train_part | test_part == {0: "a", 1: "b", 2: "a", 3: "b"}
    settings = Job(
        config("data=folder", f"data.path={tmp_path}", "data.label_column=label")
    ).settings
    before = data_digest(settings)
    table.write_text("file,label\n0.png,a\n1.png,a\n2.png,b\n3.png,b")
    assert data_digest(settings) != before
    assert set(only(tmp_path)[0].values()) == {"part0", "part1"}


def test_large_images_are_decoded_as_needed_and_a_damaged_one_is_refused_first(
    tmp_path, monkeypatch
):
    (task,) = read_folder(two_domains(tmp_path), size=80, layout="domain/class").values()
    read = []
    read_picture = images.read_picture
    monkeypatch.setattr(images, "read_picture", lambda *a: read.append(a[0]) or read_picture(*a))
    assert task.train[task.train.labels == 1].fetch(np.arange(3), None).inputs.shape[0] == 3
    assert [file.parent.name for file in read] == ["pan"] * 3
    test = task.test.applied()
    pictures = [test.take(torch.tensor(rows)) for rows in ([1, 0], [2, 1, 0], [0, 1, 2])]
    assert len(read) == 3 + 3
    assert torch.equal(pictures[1].flip(0), task.test.take(torch.arange(3)))
    file = tmp_path / "shot/pan/4.png"
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"pan.4\.png is cut off"):
        read_folder(tmp_path, size=80, layout="domain/class")


@pytest.mark.parametrize(
    "keys",
    [
        ("scenario=domains", "method=replay", "normalise=true", "data.augment=[crop]"),
        ("scenario=split_class", "scenario.tasks=2", "eval.split=validation"),
        ("scenario.angles=[0,90]", "mitigation=ncm"),
    ],
)
def test_a_run_is_the_same_whether_its_images_are_held_or_not(tmp_path, keys):
    folder = "data=folder", f"data.path={two_domains(tmp_path)}", "data.layout=domain/class"
    results = []
    for in_memory in (True, False):
        given = *keys, *folder, *QUICK, "accelerate=false", f"data.in_memory={in_memory}"
        experiment = Job(config(*given)).prepare()
        assert experiment.tasks[0].train.in_memory == in_memory
        results.append(trained(experiment))
    assert results[0].record["weights_sha256"] == results[1].record["weights_sha256"]
    np.testing.assert_array_equal(results[0].curves.values, results[1].curves.values)


def test_an_own_scenario_gets_the_pixels_of_large_images(tmp_path):
    folder = "data=folder", f"data.path={two_domains(tmp_path)}", "data.layout=class"
    own = "scenario._target_=tests.data.own_parts.first_rows"
    assert Job(config(*folder, "data.size=80", own, *QUICK)).prepare().tasks[0].train.in_memory


def test_from_a_folder_of_domains_to_a_verdict(tmp_path, call):
    given = "scenario=domains", "data=folder", "data.path=pics", "accelerate=false", *QUICK
    two_domains(tmp_path / "pics")
    done = call(train.main, *given, "scenario.order=[shot,drawn]")
    assert done.status == 0, done.err
    assert "2 classes: cup, pan" in done.out
    (folder,) = store.find_runs([tmp_path / "outputs"])
    assert store.read_run(folder).curves.names == ("shot", "drawn")
    assert store.read_run(folder).record["class_names"] == ["cup", "pan"]
    assert "'scenario.order=[drawn,shot]'" in call(train.main, *given, "scenario.order=[x]").err

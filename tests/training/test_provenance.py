"""Results follow the code and data that made them."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLES, SMALL, config, killed_at, small
from targets import blobs

import stability_gap
from stability_gap import InputError, RunWarning, aggregate, train
from stability_gap.runs import corrections, migrations, store
from stability_gap.training.run import Job

BASE = (*SMALL, "scenario.angles=[0,50]", "model.hidden=[12]", "accelerate=false")
SWEEP = ("-m", "hydra/launcher=basic")
METHOD = "method._target_=mine.Scaled"
MINE = '''
from dataclasses import replace
import numpy as np
import torch
from stability_gap import Hook, methods, mitigations, models
from stability_gap.probes.base import Probe
from my_tools.numbers import SCALE

class Scaled(methods.Method):
    """A docstring."""
    def loss(self, model, batch):
        return SCALE * super().loss(model, batch)

class Damped(mitigations.Mitigation):
    def transform(self, gradient, context):
        return SCALE * gradient

class Shrink(Hook):
    def on_update(self, context):
        context.model[1].weight.data *= SCALE

class Constant(Probe):
    def measure(self, context):
        yield "scale", context.step, SCALE

def optimizer(parameters, lr, momentum):
    return torch.optim.SGD(parameters, SCALE * lr)

def activation():
    return torch.nn.LeakyReLU(SCALE)

def model(shape, classes, hidden):
    return models.mlp(shape, classes, [int(SCALE * 20)])

def rows():
    return torch.from_numpy(np.load("rows.npy"))[: int(SCALE * 400)]

def data():
    x, y, test_x, test_y = np.load("blobs.npz").values()
    return (x[rows()], y[rows()]), (test_x, test_y)

def scenario(data, angles):
    return [data, replace(data, train=data.train[rows()])]
'''
PARTS = {
    "method": [METHOD],
    "mitigation": ["mitigation.damped._target_=mine.Damped"],
    "hook": ["hooks.shrink._target_=mine.Shrink"],
    "probe": ["probe.constant._target_=mine.Constant", "probe.constant.every=1"],
    "optimizer": ["optimizer._target_=mine:optimizer"],
    "branch": [
        "branch.task=2",
        "optimizer@branch.optimizer=sgd",
        "branch.optimizer._target_=mine.optimizer",
    ],
    "model": ["model._target_=mine.model"],
    "argument": [
        "model._target_=targets.with_activation",
        "model._recursive_=true",
        "model.activation._target_=mine.activation",
    ],
    "dataset": ["data._target_=mine.data"],
    "scenario": ["scenario._target_=mine.scenario"],
}

pytestmark = pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")


def set_scale(scale):
    Path("my_tools/numbers.py").write_text(f"SCALE = {scale}\n")


def write_data(shift=0):
    (x, y), (test_x, test_y) = blobs()
    np.savez("blobs.npz", x_train=x, y_train=y, x_test=test_x, y_test=(test_y + shift) % 10)


def forget_modules():
    for name in [name for name in sys.modules if name.startswith(("mine", "my_"))]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("mine.py").write_text(MINE)
    Path("my_tools").mkdir()
    set_scale(0.9)
    write_data()
    np.save("rows.npy", np.arange(400))
    yield
    forget_modules()


def run(*overrides):
    return stability_gap.run(*BASE, *overrides, progress=False)


def outcome(result):
    stored = store.read_run(result.folder)
    return stored.record["weights_sha256"], stored.curves.values.tobytes(), stored.probes


def superseded():
    folders = store.find_runs([Path("outputs", corrections.SUPERSEDED)])
    return [store.read_run(folder) for folder in folders]


def code_digest(*overrides):
    return small(*overrides).origin.code.digest


def table(call, *arguments):
    """The number of runs in each row."""
    done = call(aggregate.main, *arguments, "--format=json")
    return [row["n"] for row in json.loads(done.out)["configurations"]]


@pytest.mark.parametrize("part", PARTS)
def test_an_edit_to_a_module_that_a_part_imports_trains_the_run_again(part):
    before = outcome(run(*PARTS[part]))
    assert not run(*PARTS[part]).trained
    set_scale(0.5)
    with pytest.warns(RunWarning, match="your code has changed"):
        after = outcome(run(*PARTS[part]))
    forget_modules()
    assert before != after == outcome(run(*PARTS[part], "output_dir=fresh"))
    assert [kept.curves.values.tobytes() for kept in superseded()] == [before[1]]


@pytest.mark.parametrize(
    ("overrides", "edit"),
    [
        (PARTS["dataset"], lambda: write_data(shift=1)),
        (PARTS["scenario"], lambda: np.save("rows.npy", np.arange(400)[::-1])),
        (["data._target_=stability_gap.data.npz", "data.path=blobs.npz"], lambda: write_data(1)),
    ],
)
def test_other_data_train_the_run_again_and_are_not_pooled(call, overrides, edit):
    before = outcome(run(*overrides))
    run(*overrides, "seed=1")
    assert table(call, "outputs") == [2]
    edit()
    assert before != outcome(run(*overrides)) == outcome(run(*overrides, "output_dir=fresh"))
    assert table(call, "outputs") == [1, 1]
    assert len(superseded()) == 1


def test_a_sweep_after_each_edit_has_only_the_new_code_and_loses_nothing(call):
    for scale, seeds in ((0.9, "0,1"), (0.7, "0"), (0.5, "0,1,2")):
        set_scale(scale)
        assert "0 skipped" in call(train.main, *SWEEP, *BASE, METHOD, f"seed={seeds}").out
    assert "3 skipped" in call(train.main, *SWEEP, *BASE, METHOD, "seed=0,1,2").out
    assert table(call, "outputs") == [3]
    assert table(call, "outputs/.superseded") == [2, 1]


def test_a_stopped_overwrite_leaves_old_and_new_code_apart(call):
    call(train.main, *SWEEP, *BASE, METHOD, "seed=0,1,2")
    set_scale(0.5)
    for _ in range(3):  # Each gets as far as the first seed.
        call(train.main, *SWEEP, *BASE, METHOD, "seed=0", "overwrite=true")
    assert table(call, "outputs") == [1, 2]
    backups = sorted(path.name for path in Path("outputs").glob("*/run.json.*"))
    assert backups == ["run.json.replaced", "run.json.replaced.2"]
    assert len(superseded()) == 1


def test_the_trunk_of_other_code_is_not_used():
    shutil.rmtree(run(METHOD, "branch.task=2").folder)
    set_scale(0.5)
    assert outcome(run(METHOD, "branch.task=2")) == outcome(run(METHOD))


@pytest.mark.parametrize("edit", [lambda: set_scale(0.5), lambda: write_data(shift=1)])
def test_the_checkpoint_of_other_code_or_data_is_kept_and_not_resumed(edit):
    given = *BASE, METHOD, *PARTS["dataset"], "checkpoint_every=2"
    killed_at(small(*given), 7)
    edit()
    job = small(*given)
    with pytest.warns(RunWarning, match="cannot resume .* has changed since"):
        assert job.run(job.prepare()).record["resumed_at"] is None
    assert (job.folder / "checkpoint.pt.unused").exists()


def test_a_stored_runs_model_is_not_made_from_other_code():
    run(METHOD)
    stored = run(METHOD)
    set_scale(0.5)
    with pytest.raises(InputError, match="your code has changed"):
        _ = stored.model


def test_a_command_keeps_its_code_while_the_files_are_edited():
    def finish(*overrides):
        job = Job(config(*BASE, *overrides), invocation=f"sweep in {Path.cwd()}")
        return job.run(job.prepare()).record

    first = finish(METHOD)
    set_scale(0.5)
    finish(*PARTS["hook"])
    again = finish(METHOD, "output_dir=later")
    assert all(again[key] == first[key] for key in ("code_sha256", "weights_sha256"))


def test_a_module_is_reloaded_only_if_it_was_edited_after_its_import():
    imported = importlib.import_module("mine").Scaled
    run(METHOD)
    assert sys.modules["mine"].Scaled is imported

    Path("my_own.py").write_text(MINE.replace("SCALE *", "0.25 * 2 *"))
    importlib.import_module("my_own")
    Path("my_own.py").write_text(MINE)
    with pytest.warns(RunWarning, match="Reloaded to match the files: my_own"):
        assert outcome(run("method._target_=my_own.Scaled")) == outcome(run(METHOD))


@pytest.mark.parametrize(
    "statement",
    [
        "def later():\n    from my_tools import extra",
        "def later():\n    import my_tools.extra as renamed",
        "import importlib\nimportlib.import_module('my_tools.extra')",
        "import my_tools.relative",
        "import sys\nsys.path.append('my_tools')\nimport extra",
    ],
)
def test_each_way_to_import_is_followed(statement):
    Path("mine.py").write_text(f"{MINE}\n{statement}\n")
    Path("my_tools/relative.py").write_text("from . import extra\n")
    digests = set()
    for value in (1, 1, 2):
        Path("my_tools/extra.py").write_text(f"VALUE = {value}\n")
        digests.add(code_digest(METHOD))
    sys.modules.pop("extra", None)
    assert len(digests) == 2


def test_a_constant_that_is_set_from_outside_its_module_counts_as_an_edit():
    digest = code_digest(METHOD)
    sys.modules["my_tools.numbers"].SCALE = 0.5
    assert code_digest(METHOD) != digest
    sys.modules["my_tools.numbers"].SCALE = 0.9
    assert code_digest(METHOD) == digest


def test_what_cannot_change_a_result_does_not_change_the_digest(tmp_path_factory, monkeypatch):
    digest = code_digest(METHOD)
    Path("my_tools/unrelated.py").write_text("VALUE = 1\n")
    importlib.import_module("my_tools.unrelated")
    reworded = MINE.replace("A docstring.", "Another.").replace("\n\n", "  # A comment.\n\n\n")
    Path("mine.py").write_text(reworded)
    assert code_digest(METHOD) == digest

    elsewhere = shutil.copytree(".", tmp_path_factory.mktemp("moved") / "project")
    forget_modules()
    monkeypatch.syspath_prepend(elsewhere)
    assert code_digest(METHOD) == digest
    assert Path(sys.modules["mine"].__file__).parent == elsewhere


def test_built_in_parts_have_no_digest_and_import_no_torch():
    program = """
        import sys
        from stability_gap.config.composer import compose
        from stability_gap.training.run import Job
        for name in ("sgd", "soap", "sam"):
            print(Job(compose([f"optimizer={name}"])).origin.record())
        print("torch" in sys.modules)
    """
    out = subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], text=True)
    versions = {"versions": {"pytorch-optimizer": importlib.metadata.version("pytorch-optimizer")}}
    assert out.splitlines() == ["{}", str(versions), str(versions), "False"]


def rewrite(folder, change):
    path = folder / store.RECORD
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def test_another_version_of_a_targets_package_is_neither_reused_nor_pooled(call):
    older = run("optimizer=schedulefree")
    rewrite(older.folder, lambda record: record["versions"].update(schedulefree="1.0"))
    newer = run("optimizer=schedulefree", "seed=1")
    rewrite(newer.folder, lambda record: record["versions"].update(torch="2.9.0"))
    assert table(call, "outputs") == [1, 1]
    with pytest.warns(RunWarning, match="made with schedulefree 1.0"):
        assert run("optimizer=schedulefree").trained
    assert not run("optimizer=schedulefree", "seed=1").trained
    assert table(call, "outputs") == [2]


@pytest.mark.parametrize(
    ("direct_url", "versions", "has_digest"),
    [
        (None, {"my-package": "1.2"}, False),
        ({"vcs_info": {"commit_id": "abc"}}, {"my-package": "1.2@abc"}, False),
        ({"dir_info": {}}, {}, True),
    ],
)
def test_a_package_counts_by_its_version_unless_it_was_installed_from_a_folder(
    monkeypatch, direct_url, versions, has_digest
):
    info = Path("site-packages/my_package-1.2.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: My_Package\nVersion: 1.2\n")
    if direct_url:
        (info / "direct_url.json").write_text(json.dumps(direct_url))
    Path("site-packages/my_package.py").write_text("class Method: ...\n")
    monkeypatch.syspath_prepend(info.parent.absolute())
    code = small("data=mnist", "data._target_=my_package.Method").origin.code
    assert (code.versions, code.digest is not None) == (versions, has_digest)


def as_of_release_0_5(*overrides):
    def strip(record):
        for key in ("code_sha256", "code_edited_at", "data_sha256", "invocation", "task_names"):
            del record[key]
        record["format_version"] = 1

    folder = run(*overrides).folder
    rewrite(folder, strip)
    return folder


def test_a_run_without_digests_counts_until_its_code_or_data_change(call):
    given = METHOD, *PARTS["dataset"]
    folder = as_of_release_0_5(*given)
    stored = (folder / store.RECORD).read_bytes()
    run(*given, "seed=1")
    assert table(call, "outputs") == [2]
    assert not run(*given).trained
    assert (folder / store.RECORD).read_bytes() == stored
    os.utime("mine.py", (0, time.time() + 100))  # The command has seen the run, so times are moot.
    assert not run(*given).trained
    write_data(shift=1)
    assert run(*given).trained


def test_a_run_without_digests_does_not_count_for_newer_code(call):
    folder = as_of_release_0_5(METHOD)
    os.utime(folder / store.RECORD, (0, time.time() - 100))
    run(METHOD, "seed=1")
    assert table(call, "outputs") == [1, 1]
    assert run(METHOD).trained
    assert table(call, "outputs") == [2]


def test_the_sample_of_first_seen_digests_is_read():
    folder = as_of_release_0_5(METHOD)
    shutil.copy(SAMPLES / "first_seen_1.json", folder / migrations.FIRST_SEEN)
    with pytest.warns(RunWarning, match="your code has changed"):
        assert run(METHOD).trained


NOTEBOOK = """
import functools, logging, threading
import torch
import my_tools.numbers
from stability_gap.methods import Method

weights = {"loss": torch.tensor(0.5)}
losses, lock, log = [], threading.Lock(), logging.getLogger("mine")

@functools.cache
def factor(power=1):
    return my_tools.numbers.SCALE ** power

class Base(Method):
    offset = 0.0

class Mine(Base):
    def loss(self, model, batch):
        loss = super().loss(model, batch) * factor() * weights["loss"] + self.offset
        with lock:
            losses.append(loss.item())
        log.debug("a loss")
        return loss
"""


@pytest.fixture
def cell(monkeypatch):
    """Run code as a notebook does: in a `__main__` that has no file."""
    main = type(sys)("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    return lambda text: exec(text, vars(main))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ self.offset", "- self.offset"),
        ("offset = 0.0", "offset = 1.0"),
        ("power=1", "power=2"),
        ("tensor(0.5)", "tensor(0.6)"),
        ("", ""),
    ],
)
def test_an_edit_in_a_notebook_changes_the_digest(cell, old, new):
    cell(NOTEBOOK)
    digest = code_digest("method._target_=__main__.Mine")
    cell(f"\n\nloss, model = 1, 2  # Not those of the class.\n{NOTEBOOK}")
    assert code_digest("method._target_=__main__.Mine") == digest
    cell(NOTEBOOK.replace(old, new))
    set_scale(0.9 if old else 0.5)
    assert code_digest("method._target_=__main__.Mine") != digest


def test_what_a_run_leaves_in_a_notebooks_variables_is_no_edit(call, cell):
    given = "method._target_=__main__.Mine"
    cell(NOTEBOOK)
    assert [run(given, f"seed={seed}").trained for seed in (0, 1, 0)] == [True, True, False]
    assert len(sys.modules["__main__"].losses) == 16
    assert table(call, "outputs") == [2]
    cell("weights['loss'] *= 2")
    assert run(given).trained

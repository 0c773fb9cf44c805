import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import targets
import torch
from helpers import ROOT, SAMPLES, SMALL, small

import stability_gap
from stability_gap import InputError, RunWarning, train
from stability_gap.data.examples import as_inputs
from stability_gap.runs import store
from stability_gap.training import api

BASE = (*SMALL, "scenario.angles=[0,50]", "model.hidden=[12]")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*overrides):
    return stability_gap.run(*BASE, *overrides, progress=False)


def accuracy(model):
    test = small(*BASE).prepare().tasks[0].test
    return int((model(as_inputs(test.take(torch.arange(100)))).argmax(1) == test.labels).sum())


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_a_run_from_python_is_that_of_the_command(call, tmp_path):
    result = run("optimizer=adam", "seed=1")
    call(train.main, *BASE, "optimizer=adam", "seed=1", "output_dir=command")
    theirs = store.read_run(tmp_path / "command" / result.folder.name)
    assert result.folder.parent == tmp_path / "outputs"
    assert store.without_nan(result.metrics) == theirs.record["metrics"]["equations"]
    assert next(iter(result.metrics)) == "depth"
    assert result.curves.equals(stability_gap.load_curves(theirs.folder))
    assert (result.trained, result.diverged, result.model.training) == (True, False, False)
    (verdict,) = result.verdicts
    assert verdict["depth"] == result.metrics["depth"]
    assert verdict["text"].startswith("Task 1 during task 2: ")


@pytest.mark.parametrize(
    ("more", "saved"),
    [
        ("eval.average=0.9", "save_weights=true"),
        ("eval.average=0.9", "save_weights=false"),
        ("optimizer=schedulefree", "save_weights=true"),
        ("normalise=true", "save_weights=true"),
    ],
)
def test_the_model_is_the_one_that_the_curves_end_on_also_for_a_stored_run(more, saved):
    first, again = run(more, saved), run(more)
    assert accuracy(first.model) == first.curves.query("task == 1").accuracy.iloc[-1]
    assert not again.trained
    assert_same_weights(again.model, first.model)


def test_a_model_is_the_measured_one_whatever_its_state_dict_lacks_or_a_last_hook_does():
    counting = "model._target_=targets.altered", "+model.how=counter", "optimizer.lr=0.01"
    for more in (counting, ["+hooks.a._target_=targets.NewHead", "scenario.angles=[0]"]):
        for result in [run(*more, "scenario.steps_per_task=10", "save_weights=true") for _ in "12"]:
            assert accuracy(result.model) == result.curves.query("task == 1").accuracy.iloc[-1] > 30


def test_the_summary_is_what_the_command_prints(call):
    still = "optimizer.lr=0", "scenario.steps_per_task=40", "eval.samples=50", "eval.resample=true"
    result = run(*still)
    assert result.summary() in call(train.main, *BASE, *still).out
    assert result.summary(brief=False) in call(train.main, *BASE, *still, "--details").out
    assert "Verdict: undecided" in result.summary()
    assert "Verdict: no gap" in result.summary(tolerance=50)
    assert result.summary(tolerance=50) in call(train.main, *BASE, *still, "--tolerance=50").out


def test_a_scenario_may_name_its_tasks():
    assert store.read_run(run().folder).curves.names == (None, None)
    result = run("scenario._target_=targets.named", "scenario.angles=[90,0]")
    assert store.read_run(result.folder).curves.names == ("90 degrees", None)
    assert result.verdicts[0]["text"].startswith("90 degrees during task 2: ")


@pytest.mark.filterwarnings("error")
def test_a_users_pretrained_model_is_loaded_once_and_without_warnings(monkeypatch):
    loads = []
    load = torch.nn.Module.load_state_dict
    monkeypatch.setattr(
        torch.nn.Module, "load_state_dict", lambda *given: loads.append(load(*given))
    )
    assert small("model._target_=targets.pretrained").prepare().model[1].weight.min() == 1
    assert len(loads) == 1


def test_a_hook_may_unfreeze_a_parameter():
    given = "hooks.a._target_=targets.Unfreeze", "optimizer.dampening=0.5"
    fused, unfused = run(*given), run(*given, "optimizer.fused=false")
    torch.testing.assert_close(fused.model.state_dict(), unfused.model.state_dict())


def test_saved_weights_spare_a_second_training(monkeypatch):
    first = run("save_weights=true")
    monkeypatch.setattr(api, "train", None)
    assert_same_weights(run().model, first.model)


def test_a_model_that_trains_to_other_weights_says_so():
    path = run().folder / store.RECORD
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weights_sha256": "0"}))
    with pytest.warns(RunWarning, match="other weights"):
        assert run().model is not None


def test_saved_weights_start_another_run(tmp_path):
    first = run("save_weights=true", "scenario.steps_per_task=20")
    path = first.folder / "weights.pt"
    torch.testing.assert_close(torch.load(path), first.model.state_dict())
    second = run(f"init_weights={path}", "seed=3")
    assert second.curves.accuracy[0] == accuracy(first.model) > 50
    assert second.folder.name != run("seed=3").folder.name
    assert run(f"init_weights={path}", "normalise=true").trained
    with pytest.raises(InputError, match=r"does not fit the model.*size mismatch"):
        run(f"init_weights={path}", "model.hidden=[5]")

    torch.save(run().model.state_dict(), path)
    with pytest.warns(RunWarning, match="init_weights has changed since"):
        assert run(f"init_weights={path}", "seed=3").trained


def test_the_sample_of_saved_weights_loads():
    result = run(f"init_weights={SAMPLES / 'weights_1' / 'weights.pt'}")
    assert result.curves.accuracy[0] > 90
    assert not result.diverged  # The new task's loss is many times the first.


def test_a_finished_run_is_trained_again_for_its_weights_or_on_request():
    first = run()
    before = (first.folder / store.RECORD).read_bytes()
    assert run("save_weights=true").trained and not run("save_weights=true").trained
    assert (first.folder / "run.json.replaced").read_bytes() == before
    again = run("overwrite=true")
    assert (again.trained, again.folder) == (True, first.folder)
    assert not (first.folder / "weights.pt").exists()
    assert run("overwrite=true").trained and not run().trained


def test_a_failed_overwrite_keeps_the_stored_run(monkeypatch):
    given = "+hooks.a._target_=targets.Diary"
    first = run(given)
    monkeypatch.setattr(targets.Diary, "on_update", targets.Careless.on_update)
    with pytest.raises(FileNotFoundError):
        run(given, "overwrite=true")
    assert run(given).curves.equals(first.curves)


def test_hooks_are_called_in_order_and_one_that_only_watches_changes_nothing():
    targets.Diary.events.clear()
    watched = run("+hooks.a._target_=targets.Diary", "scenario.steps_per_task=[2,1]")
    assert targets.Diary.events == [
        *(("start", 1, 0), (16, 1, 1), (16, 1, 2), ("end", 1, 2)),
        *(("start", 2, 2), (32, 2, 3), ("end", 2, 3)),
    ]
    assert_same_weights(watched.model, run("scenario.steps_per_task=[2,1]").model)


def test_a_hook_may_change_the_weights():
    still = "optimizer.lr=0"
    shrunk = run(still, "+hooks.a._target_=targets.Shrink", "+hooks.a.factor=0.5")
    torch.testing.assert_close(shrunk.model[1].weight, run(still).model[1].weight / 4)


def test_the_callers_state_neither_reaches_the_run_nor_changes():
    def state():
        draws = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        backends = torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype()
        return draws, backends, modes, torch.get_num_threads(), sys.float_info.min / 2

    plain = run("output_dir=plain", "accelerate=false")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), torch.autocast("cpu"):
            before = state()
            result = run("accelerate=false")
            assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_weights(result.model, plain.model)


def test_threads_get_the_runs_that_they_would_get_alone():
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, ["seed=1", "seed=2"]))
    for seed, result in enumerate(results, 1):
        assert_same_weights(result.model, run(f"seed={seed}", "output_dir=alone").model)


def test_a_diverged_run_warns():
    with pytest.warns(RunWarning, match="diverged"):
        result = run("optimizer.lr=1e9")
    assert result.diverged
    assert result.verdicts[0]["kind"] == "broken"


@pytest.mark.parametrize(
    ("override", "message"),
    [("experiment=benchmark", "a sweep"), ("seed=0,1", "several"), (["seed=1"], "as text")],
)
def test_what_is_no_single_run_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        run(override)


APPLICATION = """
from dataclasses import dataclass
import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
import stability_gap

@dataclass
class Theirs:
    rate: float = 0.002

ConfigStore.instance().store("config", Theirs)
ConfigStore.instance().store("adam", Theirs, group="optimizer")

@hydra.main(None, "config", version_base="1.2")
def main(config):
    given = "optimizer=adam", f"optimizer.lr={config.rate}", "scenario.steps_per_task=2"
    name = stability_gap.run(*given).folder.name
    print(name[:12], HydraConfig.get().job.num, hydra.compose("config"), hydra.version.getbase())

main()
"""


def test_a_run_inside_another_hydra_application(tmp_path):
    (tmp_path / "theirs.py").write_text(APPLICATION)
    out = subprocess.check_output(
        [sys.executable, "theirs.py", "-m", "rate=0.003,0.004"], text=True
    )
    assert [line for line in out.splitlines() if line.startswith("adam")] == [
        "adam_lr0.003 0 {'rate': 0.002} 1.2",
        "adam_lr0.004 1 {'rate': 0.002} 1.2",
    ]


def test_the_optuna_example(tmp_path):
    command = [sys.executable, ROOT / "examples" / "with_optuna.py", "--trials=3", "--steps=8"]
    out = subprocess.check_output(command, text=True)
    runs = stability_gap.load_runs(tmp_path)
    assert len(runs) == 3
    assert f"min-ACC {runs['min-ACC'].max():.2f}" in out

import os
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import TINY, config, curves_of, start_training, wait_until

from stability_gap import train
from stability_gap.metrics.definitions import METRICS
from stability_gap.runs import store
from stability_gap.runs.corrections import REVISION
from stability_gap.runs.writer import RunWriter
from stability_gap.training.run import Job


def only_run(folder):
    (found,) = store.find_runs([folder])
    return store.read_run(found)


def test_a_run_reports_and_stores_its_results(call, tmp_path):
    result = call(train.main, "optimizer=rmsprop", *TINY)
    run = only_run(tmp_path / "outputs")
    assert result.status == 0
    assert "Task 2/2: 100%" in result.err and "12/12 [" in result.err
    assert "Verdict: " in result.out and run.folder.name in result.out
    assert f"{run.record['metrics']['equations']['ACC']:.2f}" in result.out
    assert sorted(os.listdir(run.folder)) == ["curves.csv", "curves.png", "run.json", "summary.txt"]
    assert run.record["switches"] == [6]
    assert run.record["versions"]["torch"] == torch.__version__
    assert run.config["optimizer"]["alpha"] == 0.9

    again = call(train.main, "optimizer=rmsprop", *TINY, "threads=1", "--details")
    assert "nothing was trained" in again.out
    assert only_run(tmp_path / "outputs").record == run.record
    for word in (*METRICS, "never recovered", "Task 1 during task 2"):
        assert word in again.out
    assert (run.folder / "summary.txt").read_text(encoding="utf-8") in again.out


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "optimizer.lr=1e9",
        "scenario.angles=[0,20,40,60,80,100,120,140,160,180] scenario.steps_per_task=30 "
        "scenario.batch_size=4 scenario.growing=false eval.every=2 optimizer.lr=0.3 probe=loss "
        "save_weights=true",
    ],
)
def test_a_run_fits_a_screen_of_80_by_24(call, overrides):
    lines = call(train.main, *TINY, *overrides.split()).out.splitlines()
    assert len(lines) + 1 <= 24  # With the progress bar.
    assert all(len(line) <= 80 for line in lines if not line.startswith(("The run is", "For the")))


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer=adam", "optimizer.betas=[0,0.999]", "optimizer.lr=1e-3", "seed=0"],
        ["optimizer=adagrad", "optimizer.lr=1", "eval.split=validation", "device=auto"],
        ["scenario.angles=[30]", "+optimizer.weight_decay=1e-4"],
        ["scenario.steps_per_task=1", "eval.samples=1", "scenario.batch_size=1"],
    ],
)
def test_unusual_settings_work(call, tmp_path, overrides):
    assert call(train.main, *TINY, *overrides).status == 0
    run = only_run(tmp_path)
    scenario = run.config["scenario"]
    assert run.config == config(*TINY, *overrides)
    assert run.record["steps"] == len(scenario["angles"]) * scenario["steps_per_task"]
    assert run.curves.values.shape == (run.record["steps"] + 1, len(scenario["angles"]))
    assert np.isfinite(run.curves.values[-1]).all()


@pytest.mark.parametrize("drop", [10, 0])
def test_a_gap_leads_to_the_diagnosis_of_its_switch_with_the_same_settings(call, drop):
    given = "scenario.angles=[0,10,90]", "scenario.steps_per_task=30"
    old = [90] * 61 + [90 - drop] * 5 + [90] * 25
    job = Job(config(*given))
    with RunWriter(job.folder, job.config) as writer:
        curves = curves_of(old, [90] * 61, [90] * 31, switches=[30, 60])
        writer.finish(curves, {"revision": REVISION})
    command = shlex.join(["stability-gap", "diagnose", *given, "--task", "3"])
    out = call(train.main, *given).out
    assert out.endswith(f"{command}\n") if drop else "diagnose" not in out


def test_a_diverged_run_says_so(call, tmp_path):
    assert "DIVERGED at step" in call(train.main, *TINY, "optimizer.lr=1e9").out
    assert only_run(tmp_path).diverged


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.lr=-1", "optimizer.lr must not be negative"),
        ("optimizer.lr=nan", "optimizer.lr must be finite"),
        ("optimizer.lr=fast", "optimizer.lr must be a number"),
        ("optimizer.lr=[1", "Cannot read 'optimizer.lr=[1'"),
        ("optimizer.lr=0.1,0.2", "add --multirun"),
        ("optimizer=nag optimizer.momentum=0", "Nesterov momentum requires"),
        ("optimizer=adam optimizer.betas=[0.9,1.5]", "Invalid beta"),
        ("optimizer=adam optimizer.betas=[0.9]", "two numbers"),
        ("optimizer=adam optimizer.betas=[0.9,0.9,0.9]", "two numbers"),
        ("optimizer=adam optimizer.betas=0.9,0.99", "'optimizer.betas=[0.9,0.99]'"),
        ("optimizer=adam optimizer.momentum=0.5", "optimizer=adam has no setting"),
        ("+optimizer.weight_decy=1", "Did you mean 'optimizer.weight_decay'"),
        ("optimizer._target_=no.Such", "Cannot import optimizer._target_"),
        ("optimizer=rmsprp", "Did you mean 'rmsprop'"),
        ("optimiser=adam", "Did you mean 'optimizer'"),
        ("optimizer.lrr=1", "Did you mean 'optimizer.lr'"),
        ("lr=1", "Did you mean 'optimizer.lr'"),
        ("adam", "key=value"),
        ("+sed=1", "Did you mean 'seed'"),
        ("+eval.evry=1", "Did you mean 'eval.every'"),
        ("~eval.every", "'eval.every' is missing"),
        ("scenario.angles=[]", "scenario.angles is empty"),
        ("scenario.angles=50", "in brackets"),
        ("scenario.angles=[0,inf]", "must be finite"),
        ("scenario.steps_per_task=0", "at least 1"),
        ("scenario.steps_per_task=2.5", "whole number"),
        ("scenario.batch_size=60001", "only 60000 training examples"),
        ("eval.samples=0", "at least 1"),
        ("eval.every=0", "at least 1"),
        ("eval.engine=referense", "Did you mean 'reference'"),
        ("eval.resample=maybe", "true or false"),
        ("model.hidden=[400,0]", "at least 1"),
        ("model.hidden=[1000000,1000000]", "largest part is the model"),
        ("model=cnn model.channels=[1000000] model.hidden=[1]", "largest part is a batch"),
        ("scenario.steps_per_task=1000000000000", "largest part is the curves"),
        ("switch=reset_second", "no second moment"),
        ("optimizer=rmsprop switch=reset_first", "no first moment"),
        ("optimizer=soap switch=reset_first", "no first moment"),
        ("switch=rest", "Did you mean 'reset'"),
        ("optimizer=schedulefree schedule.decay=cosine", "in place of a schedule"),
        ("schedule.warmup=501", "outlasts"),
        ("clip=0", "clip must be above 0"),
        ("eval.average=1", "below 1"),
        ("scenario.steps_per_task=[5,5]", "2 values for 4 tasks"),
        ("scenario=split_class scenario.tasks=11", "10 classes cannot give 11"),
        ("scenario=split_task scenario.tasks=10", "leaves no choice"),
        ("scenario=split_class method=finetune scenario.batch_size=5000", "Task 3 trains on"),
        ("method=replay method.buffer=0", "method.buffer must be at least 1"),
        ("method=replay method.alpha=2", "at most 1"),
        ("method._target_=fractions.Fraction", "is no stability_gap.methods.Method"),
        ("model=cnn model.channels=[2,2,2,2,2]", "at least 32"),
        ("model._target_=targets.three_classes", "must give scores of shape [2, 10]"),
        ("data=npz", "data.path"),
        ("data=kmnist data.root=. data.download=false", "Put train-images-idx3-ubyte"),
        ("branch.switch=reset", "needs branch.task"),
        ("branch.task=5", "there are 4 tasks"),
        ("branch.task=2 branch.switch=reset_second", "no second moment"),
        ("branch.task=2 branch.optimizer.momentun=0", "Write +branch.optimizer.momentun"),
        ("probe=los", "Did you mean 'loss'"),
        ("probe=loss probe.loss.every=0", "at least 1"),
        ("seed=-1", "seed must be at least 0"),
        ("seed=${nothing}", "nothing"),
        ("threads=0", "threads must be at least 1"),
        ("device=cuda", "no such GPU"),
        ("device=gpu", "Did you mean 'cpu'"),
        ("output_dir=file/below", "Cannot write to file/below"),
        ("device=cuda:1", "no such GPU"),
        ("init_weights=none.pt", "Cannot read init_weights=none.pt"),
        ("init_weights=file", "no state dict"),
        ("hooks.a.factor=1", "Write +hooks.a.factor"),
        ("method=replay method.sumed=true", "Did you mean 'method.summed'"),
        ("method.summed=true", "There is no setting 'method.summed'"),
        ("optimizer=lion optimizer.momentum=0.5", "optimizer=lion has no setting"),
        ("data=[mnist,fashion_mnist]", "data takes one option"),
        ("-m model=[mlp,cnn],mlp3", "model takes one option"),
        ("optimizer@branch.optimizer=[sgd,adam]", "optimizer takes one option"),
        ("branch.task=2 branch.method=[joint,replay]", "method takes one option"),
        ("--tolerance=-1", "tolerance must be"),
        ("-m --tolerance=1", "verdict of one run"),
        ("+hooks.a._target_=fractions.Fraction", "is no stability_gap.Hook"),
        ("+hooks.a._target_=stability_gap.Hook", "overrides none of"),
        ("data=npz data.path=a,b/d.npz", """write 'data.path="a,b/d.npz"'"""),
        ("optimizer.name=r&d", """write 'optimizer.name="r&d"'"""),
        ("hydra.run.dir=x", "Set output_dir"),
        ("--config-dir=nowhere", "does not exist"),
    ],
)
def test_bad_input_gets_one_message(call, tmp_path, monkeypatch, overrides, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "file").touch()
    result = call(train.main, *overrides.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert len(result.err.splitlines()) == 1
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_is_unfinished_and_can_be_redone(call, tmp_path, stop):
    arguments = *TINY, "optimizer._target_=targets.Troubled", "optimizer.lr=0.5"
    process = start_training(tmp_path, *arguments)
    wait_until(lambda: list(tmp_path.glob("waiting-*")), process)
    process.send_signal(stop)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    with pytest.raises(store.UnreadableRun, match="unfinished"):
        only_run(tmp_path)
    (tmp_path / "go").touch()
    assert call(train.main, *arguments).status == 0
    assert only_run(tmp_path).record["steps"] == 12


def test_hydras_own_flags_work():
    command = [sys.executable, "-m", "stability_gap.train"]
    assert "adagrad, adam" in subprocess.check_output([*command, "--help"], text=True)
    assert "alpha: 0.9" in subprocess.check_output(
        [*command, "optimizer=rmsprop", "-c", "job"], text=True
    )


@pytest.mark.parametrize(
    ("overrides", "status", "place"),
    [
        (["scenario._target_=targets.broken_scenario"], 2, "in broken_scenario"),
        (["model._target_=targets.altered", "+model.how=broken"], 2, "in broken_forward"),
        (["+hooks.a._target_=targets.Careless"], 1, "in on_update"),
        (["-m", "hydra/launcher=basic", "+hooks.a._target_=targets.Careless"], 1, "in on_update"),
    ],
)
def test_an_error_in_a_users_own_code_keeps_its_traceback(call, overrides, status, place):
    result = call(train.main, *TINY, *overrides)
    assert result.status == status
    assert "targets.py" in result.err and place in result.err


def test_output_survives_an_encoding_without_its_signs():
    code = "from stability_gap.cli.terminal import command_line\nwith command_line(): print('μ ±')"
    narrow = os.environ | {"PYTHONIOENCODING": "cp1252"}
    out = subprocess.check_output([sys.executable, "-c", code], env=narrow)
    assert out.decode("cp1252").strip() == r"\u03bc ±"

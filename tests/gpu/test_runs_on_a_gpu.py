"""Every part of a run gives on a GPU what it gives on the CPU, and resumes there exactly."""

import numpy as np
import pytest
import tiny_models
import torch
from helpers import SMALL, config, killed_at, options

from stability_gap.__main__ import main
from stability_gap.runs import store
from stability_gap.training.run import Job

GPU = "cuda"
BASE = *SMALL, "model.hidden=[20]"
SPLIT = "scenario=split_class scenario.tasks=2"
PARTS = [
    *(f"optimizer={name}" for name in options("optimizer")),
    *(f"method={name} {SPLIT}" for name in options("method")),
    *(f"mitigation={name} method=replay {SPLIT}" for name in options("mitigation")),
    *(f"scenario={name}" for name in ("permuted", "split_task", "more_data")),
    "probe=all",
    "scenario.ramp=3 accumulate=2 clip=0.5 normalise=true",
    "data.augment=[crop,flip] eval.average=0.5 eval.resample=true eval.samples=30",
    "optimizer=adam switch=reset_second schedule.warmup=2 schedule.decay=cosine",
    "branch.task=2 optimizer@branch.optimizer=rmsprop branch.mitigation=guard",
    "model=cnn model.channels=[3]",
    "model=resnet18 ~model.hidden model.width=4 optimizer.lr=0.01 probe=all",
]


def stored(folder, *overrides):
    job = Job(config(*overrides), folder)
    return job.run(job.prepare())


def assert_tracks_the_cpu(folder, *overrides, tolerance=1e-3):
    watched = any(override.startswith("probe=") for override in overrides)
    overrides += () if watched else ("probe=loss",)
    overrides += ("probe.loss.every=1",)
    cpu, gpu = (stored(folder / name, *overrides, f"device={name}") for name in ("cpu", GPU))
    assert gpu.record["hardware"]["device"] == torch.cuda.get_device_name()
    for probe, readings in cpu.probes.items():
        for name, series in readings.items():
            # The probe of a class counts few images, and one of them may tip over.
            if probe != "classes":
                found = gpu.probes[probe][name]
                assert found == pytest.approx(series, rel=10 * tolerance, abs=tolerance), name
    assert np.isclose(gpu.curves.values, cpu.curves.values, tolerance, equal_nan=True).mean() > 0.9


def assert_resumes_exactly(folder, *overrides):
    overrides += f"device={GPU}", "checkpoint_every=3"
    whole = stored(folder / "whole", *overrides)
    killed_at(Job(config(*overrides), folder / "broken"), whole.curves.steps[-1] - 1)
    resumed = stored(folder / "broken", *overrides)
    assert resumed.record["resumed_at"]
    assert resumed.record["weights_sha256"] == whole.record["weights_sha256"]
    np.testing.assert_array_equal(resumed.curves.values, whole.curves.values)


def words(part):
    given = part.split()
    if "~model.hidden" in given:
        return *SMALL, *(word for word in given if word != "~model.hidden")
    return *BASE, *given


@pytest.mark.parametrize("part", PARTS)
def test_a_part_tracks_the_cpu(tmp_path, part):
    assert_tracks_the_cpu(tmp_path, *words(part))


@pytest.mark.parametrize("part", [*PARTS, "model._target_=remedies.normed", "precision=bf16"])
def test_a_part_resumes_exactly(tmp_path, part):
    assert_resumes_exactly(tmp_path, *words(part))


def pretrained(folder, name):
    model = getattr(tiny_models, name)(folder / name)
    if name in ("gpt2", "llama"):
        files = ",".join(map(str, tiny_models.text_files(folder, lines=60)))
        data = "data=text", f"data.files=[{files}]"
    else:
        data = "data=folder", f"data.path={tiny_models.image_domains(folder / 'pictures')}"
    kind = "timm" if name.startswith("timm") else "hf"
    short = "scenario=domains", "scenario.batch_size=4", "scenario.steps_per_task=4", "threads=1"
    return f"model={kind}", f"model.id={model}", *data, *short


@pytest.mark.parametrize(
    ("name", "more", "tolerance"),
    [
        ("timm_resnet", "mitigation=head_warmup", 1e-3),
        ("timm_vit", "adapter=lora", 1e-3),
        ("hf_vit", "mitigation=guard", 1e-3),
        ("gpt2", "adapter=lora probe=[loss,update,angles,path]", 1e-3),
        ("llama", "precision=bf16", 2e-2),
    ],
)
def test_a_pretrained_model_tracks_the_cpu_and_resumes(tmp_path, name, more, tolerance):
    given = *pretrained(tmp_path, name), *more.split()
    assert_tracks_the_cpu(tmp_path, *given, tolerance=tolerance)
    assert_resumes_exactly(tmp_path, *given)


def test_saved_weights_open_without_a_gpu(tmp_path):
    run = stored(tmp_path, *BASE, f"device={GPU}", "save_weights=true")
    weights = torch.load(run.folder / store.WEIGHTS)
    assert {tensor.device.type for tensor in weights.values()} == {"cpu"}


def test_a_diagnosis_names_the_same_cause_as_on_the_cpu(call):
    def cause(device):
        given = "scenario.angles=[0,90]", "scenario.steps_per_task=30", f"device={device}"
        done = call(main, "diagnose", *BASE, *given, f"output_dir={device}")
        assert done.status == 0, done.err
        return [line for line in done.out.splitlines() if "ause" in line][:1]

    assert cause(GPU) == cause("cpu") != []

import multiprocessing

import pytest
import torch

from stability_gap import InputError
from stability_gap.utils import hardware, machine


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:cpu,memory:/slurm/job/step", "memory/slurm/memory.limit_in_bytes"),
    ],
)
def test_the_memory_limit_of_an_enclosing_control_group_counts(
    tmp_path, monkeypatch, membership, file
):
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).parent.mkdir(parents=True)
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    assert machine.free_memory() > 0
    (tmp_path / file).write_text("1000\n")
    assert machine.free_memory() == 0


def test_workers_share_out_the_gpus_unless_one_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    found = []
    for worker in (1, 2, 3):
        monkeypatch.setattr(multiprocessing.current_process(), "name", f"LokyProcess-{worker}")
        found += [hardware.choose_device(name).index for name in ("auto", "cuda:1")]
    assert found == [1, 1, 0, 1, 1, 1]
    with pytest.raises(InputError, match="no such GPU"):
        hardware.choose_device("cuda:2")


def test_training_is_deterministic_and_without_tf32():
    cudnn = torch.backends.cudnn
    assert cudnn.conv.fp32_precision == "tf32"
    with hardware.torch_settings(1):
        assert (cudnn.deterministic, cudnn.allow_tf32) == (True, False)
        assert cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert (cudnn.deterministic, cudnn.conv.fp32_precision) == (False, "tf32")

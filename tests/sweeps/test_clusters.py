"""Hydra's launchers for real: a Ray cluster of two nodes on loopback, and submitit's local one."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ROOT, TINY, experiment, start_training, trained, wait_until

from stability_gap.runs import store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests use /proc")
SWEEP = ("-m", *TINY, "optimizer._target_=targets.Troubled", "threads=1")
CLUSTER = """
import json, sys
from ray.cluster_utils import Cluster
node = dict(num_cpus=1, node_ip_address="127.0.0.1", object_store_memory=80_000_000)
cluster = Cluster(True, head_node_args=node | dict(include_dashboard=False))
cluster.add_node(**node)
print(json.dumps(cluster.address), flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def assert_like_local_runs(root, count):
    runs = [store.read_run(folder) for folder in store.find_runs([root])]
    assert len(runs) == count
    for run in runs:
        same = f"optimizer.lr={run.config['optimizer']['lr']}", f"seed={run.config['seed']}"
        local = trained(experiment("optimizer._target_=targets.Closed", *same, "threads=1"))
        np.testing.assert_array_equal(run.curves.values, local.curves.values)
        assert run.record["weights_sha256"] == local.record["weights_sha256"]
    return runs


def waiting(folder):
    return [int(path.name.partition("-")[2]) for path in folder.glob("waiting-*")]


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def cluster(tmp_path, monkeypatch, closed_port):
    """Its address, and its working directory, which is not the sweep's."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Even so, Ray sends one report, which says that they are off. It goes to a closed local port.
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", f"http://127.0.0.1:{closed_port}/")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps Ray on loopback.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
    (nodes := tmp_path / "nodes").mkdir()
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:
        monkeypatch.setenv("RAY_TMPDIR", short)  # The paths of its sockets must be short.
        monkeypatch.setenv("HOME", short)
        # Without this file, Ray asks cloud metadata addresses who hosts it, even with its usage
        # statistics off (get_cluster_config_to_report in its usage_lib.py).
        Path(short, "ray_bootstrap_config.yaml").write_text("{}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", CLUSTER], cwd=nodes, **pipes) as head:
            yield json.loads(head.stdout.readline()), nodes
            head.communicate()


def test_ray_sends_results_back_and_a_killed_sweep_is_finished_by_the_same_command(
    tmp_path, cluster
):
    address, nodes = cluster
    (home := tmp_path / "home").mkdir()
    command = (
        *(*SWEEP, "optimizer.lr=0.1,0.5", "seed=0,1", "probe=update"),
        "output_dir=/proc/self/cwd/outputs",  # Another folder on the nodes: no shared disk.
        *("hydra/launcher=ray", f"hydra.launcher.ray.init.address={address}"),
    )
    process = start_training(home, *command)
    wait_until(lambda: len(waiting(nodes)) == 2, process)
    workers = [psutil.Process(pid) for pid in waiting(nodes)]
    assert len({worker.ppid() for worker in workers}) == 2  # One on each node.
    workers[0].kill()
    wait_until(lambda: len(waiting(nodes)) == 3, process)  # Ray tries that run again.
    process.kill()
    process.communicate()
    (nodes / "go").touch()

    out, errors = (again := start_training(home, *command)).communicate()
    assert again.returncode == 0 and "4 of 4 runs finished" in out, errors
    assert all(run.probes for run in assert_like_local_runs(home, 4))


def test_submitit_requeues_a_preempted_job_which_resumes(tmp_path):
    launcher = "hydra/launcher=submitit_local", "checkpoint_every=4", "+optimizer.after=7"
    process = start_training(tmp_path, *SWEEP, "optimizer.lr=0.1,0.5", *launcher)
    wait_until(lambda: waiting(tmp_path), process)
    (first,) = waiting(tmp_path)
    os.kill(first, signal.SIGUSR2)  # What Slurm sends ahead of a pre-emption.
    wait_until(lambda: not Path(f"/proc/{first}").exists(), process)
    (tmp_path / "go").touch()
    out, errors = process.communicate()
    assert process.returncode == 0 and "2 of 2 runs finished" in out, errors
    assert "all runs at once" in errors
    assert [run.record["resumed_at"] for run in assert_like_local_runs(tmp_path, 2)] == [None, 4]

import gc

import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """Each training of Hugging Face collects garbage, which is slow among all imported objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def loopback(monkeypatch):
    """Keep gloo on loopback, and torch to one thread, since OpenMP's do not survive a fork."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "1")  # Unused, but Lightning would look for a free one.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def in_two_processes(loopback):
    """Run `function(rank)` in two processes, and raise what either raises."""

    def run(function):
        torch.multiprocessing.start_processes(function, nprocs=2, start_method="fork")

    return run

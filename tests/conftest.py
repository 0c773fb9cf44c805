import gc
import os
from typing import NamedTuple

import pytest
from hypothesis import settings

# Avalanche and the Hugging Face trainer import these libraries, which must not call home.
os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
# Tests run side by side, so a thread that waits must leave its core to the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the longest tests first, so that no core waits for them at the end."""
    items.sort(key=lambda item: item.path.name != "test_walkthroughs.py")


def pytest_collection_finish():
    """Keep the libraries' millions of objects out of every later garbage collection."""
    gc.freeze()


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    """Run a command's `main` in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(main, *arguments):
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Finished(status, *capsys.readouterr())

    return run

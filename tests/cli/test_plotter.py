import subprocess
import sys

import pytest
from helpers import TINY

# A command as on two cores, where the second process starts with a given Python.
COMMAND = """
import sys, psutil
from stability_gap import train
from stability_gap.cli import plotter
plotter.cores, sys.executable = lambda: 2, sys.argv.pop(1)
try:
    train.main(sys.argv[1:])
finally:
    print("matplotlib" in sys.modules, len(psutil.Process().children()))
"""


def command(folder, python, *overrides):
    words = sys.executable, "-c", COMMAND, python, *TINY, *overrides
    return subprocess.run(words, cwd=folder, text=True, capture_output=True, check=False)


@pytest.mark.parametrize(
    ("python", "by_itself"), [(sys.executable, False), ("false", True), ("no such program", True)]
)
def test_another_process_plots_or_else_the_run_does(tmp_path, python, by_itself):
    result = command(tmp_path, python, "output_dir='ü b'")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, f"{by_itself} 0")
    (picture,) = tmp_path.glob("ü b/*/curves.png")
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_a_refused_run_leaves_no_process(tmp_path):
    result = command(tmp_path, sys.executable, "+optimizer.nonsense=1")
    assert "takes no" in result.stderr
    assert result.stdout == "False 0\n"

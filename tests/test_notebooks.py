import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_to_a_table_and_a_figure(path, tmp_path):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "multirun_outputs").symlink_to(ROOT / "multirun_outputs")
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:  # The tutorial's test checks what such commands find.
        cell.source = cell.source.replace("steps_per_task=100", "steps_per_task=20")
        cell.source = cell.source.replace("_gap diagnose", "_gap diagnose --steps 10")
    place = {"metadata": {"path": tmp_path / "notebooks"}}
    NotebookClient(notebook, timeout=600, resources=place).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert {"text/html", "image/png"} <= {kind for o in outputs for kind in o.get("data", {})}
    printed = "".join(output.get("text", "") for output in outputs)
    assert "error:" not in printed and "Traceback" not in printed  # A command fails silently.

import re
import shlex

import pytest
import yaml
from helpers import ROOT, options

import stability_gap
import stability_gap.mitigations
from stability_gap import train
from stability_gap.config.composer import Composer
from stability_gap.config.identity import folder_name
from stability_gap.metrics.definitions import METRICS
from stability_gap.runs import store
from studies.findings.pages import PAGES, render

DOCS = {
    p: p.read_text(encoding="utf-8") for p in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
}
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", DOCS[ROOT / "docs" / "extending.md"], re.DOTALL)
STORED = ROOT / "multirun_outputs"
NOT_RUN = "de_lange_cifar"  # A preset, as the docs say.


@pytest.mark.parametrize("command", [text for kind, text in BLOCKS if kind == "sh"])
def test_the_examples_of_extending_it(call, tmp_path, monkeypatch, command):
    for text in (text for kind, text in BLOCKS if kind != "sh"):
        path = tmp_path / text.split()[1]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    done = call(
        train.main, *shlex.split(command)[2:], "scenario.steps_per_task=20", "eval.every=20"
    )
    assert done.status == 0, done.err
    (folder,) = store.find_runs([tmp_path / "outputs"])
    run = store.read_run(folder)
    assert "'my_" in str(run.config)
    assert run.curves.values[run.curves.steps == 20, 0] > run.curves.values[0, 0] + 15


@pytest.mark.parametrize("page", PAGES)
def test_the_generated_pages_are_what_the_runs_give(page):
    assert DOCS[ROOT / "docs" / "results" / page].startswith(
        render(page, STORED)[0] + "\n<!-- Written by"
    )


@pytest.mark.parametrize("name", options("experiment"))
def test_the_stored_runs_are_those_of_the_experiment_file(name):
    entries = Composer([f"experiment={name}"]).sweep()
    stored = sorted(record.parent.name for record in STORED.glob(f"{name}/*/{store.RECORD}"))
    planned = sorted(folder_name(entry.config) for entry in entries)
    assert planned and stored == ([] if name == NOT_RUN else planned)


def test_every_link_leads_somewhere():
    for page, text in DOCS.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), (page, target)
            titles = re.findall(r"^#+ (.*)", DOCS.get(path, ""), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, (page, target, anchor)


def test_every_option_and_public_name_is_in_the_manual():
    manual = "\n".join(DOCS.values())
    groups = (
        "optimizer",
        "scenario",
        "method",
        "model",
        "adapter",
        "data",
        "mitigation",
        "probe",
        "experiment",
    )
    names = [*stability_gap.__all__, *(name for group in groups for name in options(group))]
    assert [name for name in names if not re.search(rf"([`=.]|`make ){name}\b", manual)] == []


def test_the_api_pages_have_every_public_name_and_the_glossary_every_metric():
    api = "".join(text for page, text in DOCS.items() if page.parent.name == "api")
    for module in (stability_gap, stability_gap.mitigations):
        assert [name for name in module.__all__ if f" {module.__name__}.{name}\n" not in api] == []
    terms = re.findall(r"^\| (.+?) \|", DOCS[ROOT / "docs" / "glossary.md"], re.MULTILINE)
    assert set(METRICS) <= {term.strip("`") for cell in terms for term in cell.split(", ")}


def test_the_citation_names_this_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == stability_gap.__version__

"""We replace only files that we wrote, and write no secret into any."""

import base64
import json
import re
import shutil
import subprocess
import zlib
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import SAMPLES, system_program
from matplotlib.figure import Figure
from PIL import Image
from scored_runs import scored_run

import stability_gap
from stability_gap import InputError, aggregate, compare, plot, report
from stability_gap.reporting.plots import save
from stability_gap.runs import store
from stability_gap.utils.files import write_outputs

SECRETS = ("hf_" + "a1B2" * 9, "correct-horse", "battery-staple")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def figure_of(title):
    figure = Figure(figsize=(1, 1))
    figure.suptitle(title)
    return figure


@pytest.mark.parametrize(
    ("command", "name"),
    [(plot, "figures/table.tex"), (plot, "figures/switch.svg"), (report, "report.html")],
)
def test_a_command_refuses_a_users_file_before_it_writes_any(call, tmp_path, command, name):
    scored_run(tmp_path / "runs")
    (tmp_path / "figures").mkdir()
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    flags = ["--kind=switch,table", "--format=svg"] if command is plot else []
    done = call(command.main, "runs", *flags)
    assert done.status == 2 and name in done.err
    assert contents(tmp_path) == before

    (tmp_path / name).unlink()
    assert call(command.main, "runs", *flags).status == 0
    first = (tmp_path / name).read_bytes()
    scored_run(tmp_path / "runs", "b")
    assert call(command.main, "runs", *flags).status == 0
    assert (tmp_path / name).read_bytes() != first


@pytest.mark.parametrize("kind", ["png", "pdf", "svg"])
def test_a_figure_is_replaced_only_while_it_is_as_we_wrote_it(tmp_path, kind):
    path = tmp_path / f"figure.{kind}"
    save(figure_of("first"), path)
    first = path.read_bytes()
    save(figure_of("second"), path)
    assert path.read_bytes() != first

    path.write_bytes(first.replace(b"Matplotlib", b"MyOwnTools"))
    with pytest.raises(InputError, match=f"figure.{kind}"):
        save(figure_of("third"), path)
    figure_of("mine").savefig(path)
    with pytest.raises(InputError, match=f"figure.{kind}"):
        save(figure_of("third"), path)


@pytest.mark.parametrize("edit", [lambda text: text + "mine\n", lambda text: "mine" + text])
def test_an_edited_table_is_the_users(tmp_path, edit):
    path = tmp_path / "table.tex"
    write_outputs({path: "ours\n"})
    path.write_text(edited := edit(path.read_text()))
    with pytest.raises(InputError, match="edited"):
        write_outputs({path: "again\n"})
    assert path.read_text() == edited


def test_links_folders_and_empty_files(tmp_path):
    link, empty, folder = (tmp_path / f"{name}.tex" for name in ("link", "empty", "folder"))
    link.symlink_to(tmp_path / "paper.tex")
    empty.touch()
    for text in ("one\n", "two\n"):
        write_outputs({link: text, empty: text})
    assert link.is_symlink() and (tmp_path / "paper.tex").read_text().startswith("two\n")
    folder.mkdir()
    with pytest.raises(InputError, match=r"folder\.tex"):
        write_outputs({empty: "three\n", folder: "three\n"})
    assert empty.read_text().startswith("two\n")


def test_other_programs_read_our_figures(tmp_path):
    for kind in ("png", "svg", "pdf"):
        save(figure_of("Gap"), tmp_path / f"ours.{kind}")
    figure_of("Gap").savefig(tmp_path / "plain.png", dpi=200)
    with Image.open(tmp_path / "ours.png") as ours, Image.open(tmp_path / "plain.png") as plain:
        np.testing.assert_array_equal(ours, plain)
    with Image.open(tmp_path / "ours.png") as ours:
        ours.verify()  # The checksum of each chunk.
    assert ElementTree.parse(tmp_path / "ours.svg").getroot().tag.endswith("svg")
    command = [system_program("pdftotext"), tmp_path / "ours.pdf", "-"]
    read = subprocess.run(command, capture_output=True, text=True)
    assert (read.stdout.strip(), read.stderr) == ("Gap", "")


@pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
@pytest.mark.parametrize("version", [1, 2])
def test_the_secrets_of_an_old_recording_are_in_no_output(call, tmp_path, version):
    records = (SAMPLES / ("format_1_kinds" if version == 1 else "format_2")).rglob(store.RECORD)
    sample = next(path for path in records if '"recorder"' in path.read_text())
    token, password, argument = SECRETS
    for user in ("ann", "bob"):  # Only settings that differ are shown.
        path = shutil.copytree(sample.parent, tmp_path / "runs" / user) / store.RECORD
        record = json.loads(path.read_text())
        assert record["format_version"] == version
        record["command"] = f"python train.py --hf_token {token} -p {argument}"
        record["config"] |= {
            "hub": {"token": token + user},
            "db_password": password + user,
            "url": f"https://me:{password}@example.org/{user}",
        }
        path.write_text(json.dumps(record))

    runs, texts = tmp_path / "runs", []
    for command in (aggregate, compare):
        for form in ("text", "csv", "json"):
            texts += call(command.main, runs, "--format", form)[1:]
    texts += call(aggregate.main, runs, "--columns", "hub.token,db_password,url")[1:]
    texts += call(aggregate.main, runs, "--where", "db_password=other")[1:]
    texts += call(plot.main, runs, "--kind=curves,table", "--format=svg")[1:]
    texts += [(tmp_path / "figures" / name).read_text() for name in ("curves.svg", "table.tex")]
    loads = (stability_gap.load_summary, stability_gap.load_runs, stability_gap.load_curves)
    texts += [load(runs).to_csv() for load in loads]
    texts += call(report.main, runs)[1:]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    packed = re.search(r'id="data">([^<]*)<', page)[1]
    unpacked = zlib.decompress(base64.b64decode(packed)).decode()
    assert "example.org/bob" in unpacked and "example.org/bob" in texts[0]
    assert not [s for s in SECRETS for text in (*texts, page, unpacked) if s[3:] in text]

"""Tables with chosen columns and names, and what LaTeX makes of them."""

import math
import subprocess

import pytest
from helpers import fake_run, pdf_text, system_program
from scored_runs import HOSTILE, scored_run, two_rivals

from stability_gap import InputError, RunWarning, aggregate, compare, format_table, plot
from stability_gap.reporting.tables import Number, Table, to_latex


@pytest.fixture
def runs(tmp_path):
    for seed, final in enumerate((90, 92)):
        fake_run(tmp_path / "runs", final, seed=seed)
        fake_run(tmp_path / "runs", final + 4, seed=seed, overrides=["optimizer=adam"])
    return tmp_path / "runs"


def cells(markdown):
    head, _, *rows = markdown.splitlines()
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in (head, *rows)]


def test_columns_headings_and_names_are_the_users(call, runs):
    flags = ["--columns", "configuration=Method,ACC=Accuracy (mean, SE),optimizer.lr,n"]
    flags += ["--name", "Heavy ball", "optimizer=sgd optimizer.momentum=0.9"]
    done = call(aggregate.main, runs, "--format", "markdown", *flags)
    assert cells(done.out) == [
        ["Method", "Accuracy (mean, SE)", "optimizer.lr", "n"],
        ["Heavy ball", "91.00 ± 1.00", "0.1", "2"],
        ["adam", "**95.00 ± 1.00**", "0.001", "2"],
    ]
    columns = {"configuration": "Method", "ACC": "Accuracy (mean, SE)"}
    columns |= {"optimizer.lr": "optimizer.lr", "n": "n"}
    names = {"Heavy ball": {"optimizer": "sgd"}}
    assert format_table(runs, format="markdown", columns=columns, names=names) == done.out


def test_a_name_that_fits_several_rows_keeps_them_apart(runs):
    for seed in (0, 1):
        fake_run(runs, 80 + seed, seed=seed, overrides=["optimizer.lr=0.5"])
    table = format_table(runs, format="markdown", columns="n", names={"SGD": {"optimizer": "sgd"}})
    assert [row[0] for row in cells(table)[1:]] == ["SGD lr=0.1", "SGD lr=0.5", "adam"]


def test_a_choice_that_hides_something_is_pointed_out(runs):
    with pytest.warns(RunWarning, match="do not tell all rows apart"):
        format_table(runs, columns=["ACC"])
    fake_run(runs, seed=2, diverged_at=15)
    with pytest.warns(RunWarning) as caught:
        format_table(runs, columns=["configuration", "ACC"])
    assert "does not show that sgd has: 1 diverged" in str([str(w.message) for w in caught])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--columns", "acc"], "Did you mean 'ACC'"),
        (["--columns", "n,n"], "names a column twice"),
        (["--columns", "n", "--metrics", "ACC"], "Leave out --metrics"),
        (["--columns", "n", "--format", "csv"], "not 'csv'"),
        (["--name", "A", "optimiser=sgd"], "Did you mean 'optimizer'"),
        (["--name", "A", "optimizer=sgd", "--name", "B", "optimizer=sgd"], "narrower name first"),
    ],
)
def test_bad_choices_are_refused(call, runs, flags, message):
    done = call(aggregate.main, runs, *flags)
    assert (done.status, done.out) == (2, "") and message in done.err


def test_names_must_map_to_settings(runs):
    with pytest.raises(InputError, match="must map each name to settings"):
        format_table(runs, names={"sgd": "SGD"})


def test_tables_and_figures_compile_and_a_users_words_stay_text(call, tmp_path):
    two_rivals(tmp_path / "runs", HOSTILE)
    scored_run(tmp_path / "runs", "[single]", score=HOSTILE, names=("50% $en_", None))
    name = r"\input{secret} 50% & #1"
    call(plot.main, "runs", "--name", name, "name=a", "--columns", "final=Größe β,depth=$d$")
    flags = ["--format", "latex", "--metrics", "depth,TBP"]
    (tmp_path / "all.tex").write_text(call(aggregate.main, "runs", *flags, "--noise-floor").out)
    compared = call(compare.main, "runs", *flags, "--baseline", "name=a")
    (tmp_path / "compared.tex").write_text(compared.out)
    ends = [(0.5, math.inf), (-math.inf, 2), (-math.inf, math.inf)]
    bounds = Table(["TBP"], [[Number(1, decimals=1, ends=own)] for own in ends])
    (tmp_path / "bounds.tex").write_text(to_latex(bounds))
    (tmp_path / "paper.tex").write_text(
        r"""\documentclass{article}
        \usepackage{booktabs, graphicx}
        \usepackage[paperwidth=90cm]{geometry}
        \begin{document}
        \input{figures/table} \par \input{all} \par \input{compared} \par \input{bounds}
        \includegraphics{figures/switch} \includegraphics{figures/tradeoff}
        \end{document}"""
    )
    command = [system_program("pdflatex"), "-interaction=nonstopmode", "-halt-on-error", "paper"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    text = pdf_text("paper.pdf")
    (row,) = [line for line in text.splitlines() if "3.010" in line and "secret" in line]
    assert " ".join(row.split()) == f"{name} 3.0100 ± 0.0058 0.5100 ± 0.0058"
    assert "Updates since task 2 began" in text and "[single]" in text and "$d$" in text
    assert "−0.290" in text and "50% $en" in text and "≥ 1.0 [0.5, ∞)" in text

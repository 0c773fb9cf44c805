"""Tables, comparisons and data frames carry any score, and never mix two."""

import csv
import io
import json
import math

import pytest
from scipy import stats
from scored_runs import HOSTILE, scored_run, two_rivals

import stability_gap
from stability_gap import InputError, Score, aggregate, compare, report
from stability_gap.metrics.definitions import SPARSE_BIAS
from stability_gap.metrics.scores import ACCURACY, PERPLEXITY

pytestmark = pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")

SCORE_COLUMNS = ["score", "higher_is_better", "unit"]
FRAMES = (
    stability_gap.load_runs,
    stability_gap.load_summary,
    stability_gap.load_curves,
    stability_gap.compare_runs,
)


@pytest.fixture
def mixed(tmp_path):
    two_rivals(tmp_path)
    two_rivals(tmp_path, ACCURACY, scale=22)
    return tmp_path


def rows(call, *arguments):
    done = call(aggregate.main, ".", "--format=json", *arguments)
    return json.loads(done.out)["configurations"]


def test_people_see_the_unit_the_headings_and_the_best_of_each_score(call, mixed):
    out = call(aggregate.main, ".", "--format=markdown", "--metrics=final,worst,depth").out
    assert out.splitlines() == [
        "Score: accuracy (%), higher is better. A gap, in points, is positive when it got worse.",
        "",
        "Means of all tasks, old and new: ACC.",
        "",
        "| name | n | ACC | min-ACC | depth | never recovered |",
        "| --- | --: | --: | --: | --: | --- |",
        "| a | 3 | 66.22 ± 0.13 | 55.00 ± 0.00 | 11.22 ± 0.13 | 0 of 3 |",
        "| b | 3 | **88.44 ± 0.25** | **83.60 ± 0.00** | **4.84 ± 0.25** | 0 of 3 |",
        "",
        "Score: loss (nats), lower is better. A gap, in nats, is positive when it got worse.",
        "",
        "Means of all tasks, old and new: final.",
        "",
        "| name | n | final | worst | depth | never recovered |",
        "| --- | --: | --: | --: | --: | --- |",
        "| a | 3 | **3.0100 ± 0.0058** | **3.5200 ± 0.0115** | 0.5100 ± 0.0058 | 0 of 3 |",
        "| b | 3 | 4.0200 ± 0.0115 | 4.2400 ± 0.0231 | **0.2200 ± 0.0115** | 0 of 3 |",
    ]


def test_programs_get_the_same_keys_and_the_score_beside_them(call, mixed):
    both, plain = rows(call), rows(call, "--where=score=accuracy")
    assert list(both[0]) == [*plain[0], *SCORE_COLUMNS]
    assert [[row[key] for key in ("name", "ACC", *SCORE_COLUMNS)] for row in both] == [
        ["a", pytest.approx(66.22), "accuracy", True, "%"],
        ["b", pytest.approx(88.44), "accuracy", True, "%"],
        ["a", pytest.approx(3.01), "loss", False, "nats"],
        ["b", pytest.approx(4.02), "loss", False, "nats"],
    ]
    for load in FRAMES:
        frame = load(mixed)
        assert list(frame)[-3:] == SCORE_COLUMNS
        assert not any(column.startswith("eval") for column in frame)
        assert "score" not in load(mixed, where={"score": "accuracy"})


def test_a_loss_is_never_in_a_column_named_accuracy(mixed):
    for where in ({}, {"score": "loss"}):
        curves = stability_gap.load_curves(mixed, where=where)
        assert "accuracy" not in curves
        spike = curves.query("score == 'loss' and name == 'a' and seed == 0 and step == 105")
        assert list(spike["value"]) == [3.5, 3]


def test_scores_that_share_a_name_are_not_pooled(call, tmp_path):
    for seed, (higher, unit) in enumerate([(False, "cm"), (False, "m"), (True, "m")]):
        scored_run(tmp_path, seed=seed, score=Score("error", higher_is_better=higher, unit=unit))
    assert [(row["n"], row["depth"]) for row in rows(call)] == [(1, 0.5)] * 3


def test_best_follows_the_direction_of_each_score(call, tmp_path):
    for score in (PERPLEXITY, ACCURACY):
        for seed, level in [(0, 70), (1, 70), (0, 80), (1, 80)]:
            settings = {"optimizer": {"lr": level}}
            scored_run(tmp_path, seed=seed, score=score, level=level + seed, settings=settings)
    best = [(row["score"], row["ACC"]) for row in rows(call, "--by=final")]
    assert best == [("accuracy", 80.5), ("perplexity", 70.5)]
    scored_run(tmp_path, unseen_last=True)
    assert "undefined for all of the runs of loss (nats)" in call(aggregate.main, ".", "--best").err


def test_a_users_own_setting_named_score(call, tmp_path):
    for own in ("loss", "other"):
        scored_run(tmp_path, score=ACCURACY, level=90, settings={"score": own})
    assert [row["score"] for row in rows(call)] == ["loss", "other"]
    scored_run(tmp_path, settings={"score": "other"})
    scored_run(tmp_path, "without")
    for key in ("score", "settings.score"):
        assert [row["ACC"] for row in rows(call, f"--where={key}=loss")] == [90]
    assert [row["ACC"] for row in rows(call, "--where=eval.score.name=loss")] == [3, 3]
    for load in FRAMES[:2]:
        assert load(tmp_path)[["settings.score", "score"]].values.tolist()[:3] == [
            ["loss", "accuracy"],
            ["other", "accuracy"],
            ["other", "loss"],
        ]


def test_each_score_is_its_own_family_of_tests(call, mixed):
    found = stability_gap.compare_runs(mixed, metrics=["ACC"], baseline={"name": "b"})
    assert list(found["score"]) == ["accuracy", "loss"]
    assert list(found["difference"]) == pytest.approx([-22.22, -1.01])
    p = stats.ttest_rel([3, 3.01, 3.02], [4, 4.02, 4.04]).pvalue
    assert list(found["p_holm"]) == pytest.approx([p, p])
    out = call(compare.main, ".", "--metrics=ACC", "--format=markdown").out
    assert "| ACC | name=a | name=b | 3 | -22.22 [-22.77, -21.67] |" in out
    assert "| final | name=a | name=b | 3 | -1.0100 [-1.0348, -0.9852] |" in out


def test_a_tiny_score_keeps_its_digits_and_its_tests(call, tmp_path):
    two_rivals(tmp_path, scale=1e-10)
    assert "0.00000000030100" in call(aggregate.main, ".", "--metrics=ACC").out
    p = stats.ttest_rel([3, 3.01, 3.02], [4, 4.02, 4.04]).pvalue
    assert stability_gap.compare_runs(tmp_path, metrics=["ACC"])["p"][0] == pytest.approx(p)


def test_a_comparison_across_scores_is_refused(call, mixed):
    with pytest.raises(InputError, match="Different scores cannot be compared"):
        stability_gap.compare_runs(mixed, where={"name": "a"})
    scored_run(mixed, "c")
    for command in (compare, report):
        done = call(command.main, ".", "--baseline=name=c")
        assert done.status and "no configuration with the score accuracy (%)" in done.err
    assert call(compare.main, ".", "--baseline=name=c", "--where=score=loss").status == 0


def test_name_and_unit_stay_text(call, tmp_path):
    scored_run(tmp_path, score=HOSTILE)

    def out(form):
        return call(aggregate.main, ".", f"--format={form}").out

    (row,) = csv.DictReader(io.StringIO(out("csv")))
    assert (row["score"], row["unit"]) == (f"'{HOSTILE.name}", f"'{HOSTILE.unit}")
    assert r"=&lt;b&gt;a&lt;/b&gt; \$\\x{\$ \*\_\| (@&lt;i&gt;&amp;amp;%\$)" in out("markdown")
    assert r"\$\textbackslash{}x\{\$ {*}\_\textbar{} (@\textless{}i" in out("latex")


@pytest.mark.parametrize("switches", [(0,), (0, 0), (0, 100), (100,)])
@pytest.mark.parametrize("unseen_last", [False, True])
def test_past_tasks_unseen_tasks_and_divergence(call, tmp_path, switches, unseen_last):
    shape = {"switches": switches, "unseen_last": unseen_last, "schedule": "near_switch"}
    two_rivals(tmp_path, **shape)
    scored_run(tmp_path, seed=3, diverged_at=7, **shape)
    first, second = rows(call)
    assert [(row["n"], row["diverged"]) for row in (first, second)] == [(3, 1), (3, 0)]
    assert first["depth"] == pytest.approx(0.51)
    assert first["ACC"] == (None if unseen_last else pytest.approx(3.01))
    assert rows(call, "--task=1")[0]["ACC"] == pytest.approx(3.01)
    assert math.isnan(stability_gap.load_runs(tmp_path).query("diverged")["ACC"].item())
    last = call(aggregate.main, ".", f"--task={len(switches) + 1}", "--include-diverged")
    assert ("has no curve of task" in last.err) == bool(last.status) == unseen_last
    found = stability_gap.compare_runs(tmp_path, metrics=["depth"])
    assert found[["difference", "caution"]].values.tolist() == [
        [pytest.approx(0.29), "first: 1 diverged"]
    ]


def test_an_unseen_task_does_not_hide_that_test_sets_differ(call, tmp_path):
    for seed, size in enumerate((100, 200)):
        scored_run(tmp_path, seed=seed, unseen_last=True, test_size=size)
    assert [(row["test_size"], row["n"]) for row in rows(call)] == [(100, 1), (200, 1)]


def test_schedules_are_kept_apart_and_sparse_ones_name_their_bias(call, tmp_path):
    scored_run(tmp_path)
    assert SPARSE_BIAS not in call(aggregate.main, ".").err
    scored_run(tmp_path, seed=1, schedule="near_switch")
    assert SPARSE_BIAS in call(aggregate.main, ".").err
    assert [(row["eval.schedule"], row["n"]) for row in rows(call)] == [
        (None, 1),
        ("near_switch", 1),
    ]

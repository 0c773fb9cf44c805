import pytest
from helpers import fake_run

from stability_gap import aggregate, compare
from stability_gap.analysis.summary import summarise_runs

FINALS = {
    (): 80,
    ("mitigation=balanced",): 82,
    ("mitigation=curriculum",): 84,
    ("mitigation=curriculum", "mitigation.curriculum.steps=50"): 86,
    ("mitigation=[lpr,curriculum]",): 88,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for overrides, final in FINALS.items():
        for seed in range(2):
            fake_run(root, final + seed, overrides=overrides, seed=seed)
    return root


@pytest.mark.parametrize("best", [None, "ACC"])
def test_mitigations_are_kept_apart_and_named(runs, best):
    summary = summarise_runs([runs], best=best)
    assert [group.label(summary.keys) for group in summary.groups] == [
        "optimizer=sgd mitigation=balanced",
        "optimizer=sgd mitigation=curriculum mitigation.curriculum.steps=50",
        "optimizer=sgd mitigation=curriculum mitigation.curriculum.steps=100",
        "optimizer=sgd mitigation=curriculum+lpr mitigation.curriculum.steps=100",
        "optimizer=sgd mitigation=none",
    ]


def test_their_names_serve_as_filter_and_baseline(call, runs):
    table = call(aggregate.main, runs, "--where", "mitigation=curriculum+lpr,none").out
    assert "88.5" in table and "80.5" in table and "82.5" not in table
    done = call(compare.main, runs, "--baseline", "mitigation=none", "--metrics", "ACC")
    assert done.status == 0, done.err
    assert "8.00" in done.out and "_target_" not in done.out

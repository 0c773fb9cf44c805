from dataclasses import replace

from helpers import small, trained

from stability_gap.evaluation.evaluator import AlternatingEvaluator
from stability_gap.runs.csv_files import curves_to_csv


def test_evaluating_in_rounds_changes_neither_curves_nor_weights():
    given = "accelerate=false", "scenario.angles=[0,50]", "model.hidden=[64]"
    rounds, direct = (small(*given).prepare() for _ in range(2))
    evaluator = replace(rounds, threads=2).make_evaluator()  # Training stays on one thread.
    assert isinstance(evaluator, AlternatingEvaluator)
    rounds.make_evaluator = lambda: evaluator
    ours, theirs = trained(rounds), trained(direct)  # Two whole rounds, and one evaluation more.
    assert curves_to_csv(ours.curves) == curves_to_csv(theirs.curves)
    assert ours.record["weights_sha256"] == theirs.record["weights_sha256"]

"""A sweep's configs and errors are those of Hydra's own composition."""

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from stability_gap.config.composer import Composer
from stability_gap.config.sweep_loader import SweepLoader
from stability_gap.errors import InputError

FILES = {
    "experiment/linked.yaml": """# @package _global_
defaults: [{override /optimizer: adam}]
init_seed: ${seed}
eval: {every: '${scenario.steps_per_task}'}
output_dir: out/${optimizer.name}/${oc.env:PLACE}
grid: ['seed=1,2', 'seed=3 optimizer.lr=0.5 hydra.job.name=other']
""",
    "optimizer/child.yaml": "defaults: [sgd]\nname: child\nmomentum: ${.lr}\n",
    "optimizer/unset.yaml": "defaults: [sgd]\nextra: ???\n",
    "experiment/good.yaml": "# @package _global_\nclip: 1\n",
    "experiment/bad.yaml": "# @package _global_\nhydra: {no_such_key: 1}\n",
}


@pytest.fixture
def both_ways(tmp_path, monkeypatch):
    """Return our result, Hydra's, and the number of whole compositions that ours took."""
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PLACE", "here")
    calls, load = [], ConfigLoaderImpl.load_sweep_config
    monkeypatch.setattr(
        ConfigLoaderImpl, "load_sweep_config", lambda *given: calls.append(1) or load(*given)
    )

    def result(composer):
        try:  # As text, so that the order of the keys and the types of the values count.
            return repr([(entry.overrides, entry.config) for entry in composer.sweep()])
        except InputError as error:
            return f"error: {error}"

    def compose(overrides):
        composer = Composer(overrides.split(), True, tmp_path)
        ours, count = result(composer), len(calls)
        monkeypatch.setattr(SweepLoader, "load_run", lambda *given: None)
        return ours, result(composer), count

    return compose


@pytest.mark.parametrize(
    ("overrides", "whole", "text"),
    [
        ("seed=0,1 output_dir=2025_01 hydra.launcher.n_jobs=1", 0, "'output_dir': '2025_01'"),
        ("optimizer=child,adam model=mlp,cnn optimizer.lr=0.25", 3, "'momentum': 0.25"),
        ("experiment=linked scenario.steps_per_task=7", 2, "'init_seed': 2"),
        ("seed=4,5 probe=[loss,update] optimizer@branch.optimizer=adam ~device", 1, "'loss': {"),
        ("seed=1,2 ~optimizer.momentum +optimizer.eps=${seed} ++eval={every:2}", 0, "'eps': 2"),
        ("model.hidden=[1,2],[3] optimizer={lr:1.0}", 0, "'hidden': [3]"),
    ],
)
def test_configs_are_hydras(both_ways, overrides, whole, text):
    ours, theirs, count = both_ways(overrides)
    assert ours == theirs
    assert text in ours and count == whole


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer=sgd,adma", "There is no optimizer 'adma'"),
        ("sead=1,2", "There is no setting 'sead'"),
        ("+seed=1,2", "already at 'seed'"),
        ("optimizer=sgd,unset", "optimizer.extra has no default"),
        ("clip=1,${nothing}", "'nothing' not found"),
        ("experiment=good,bad", "experiment/bad"),
    ],
)
def test_errors_are_hydras(both_ways, overrides, message):
    ours, theirs, _ = both_ways(overrides)
    assert ours == theirs
    assert ours.startswith("error: ") and message in ours

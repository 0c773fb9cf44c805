import re

import pytest
import torch
from helpers import ROOT, config, small

from stability_gap import train
from stability_gap.config.composer import Composer
from stability_gap.config.fields import walk
from stability_gap.config.identity import folder_name, without_score
from stability_gap.config.schema import Settings, parse_settings
from stability_gap.runs import store


def test_every_key_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    keys = [name for name, _ in walk(Settings)]
    assert len(keys) > 30
    assert [key for key in keys if not re.search(rf"`\+?{re.escape(key)}[`=.]", manual)] == []


def test_keys_on_how_a_run_is_made_keep_its_name():
    how = "accelerate=false", "save_weights=true", "overwrite=true", "device=cuda:1", "stack=2"
    released = "optimizer=rmsprop", "eval.samples=2048", "eval.resample=true"
    assert folder_name(config(*released, *how)).endswith("_seed0_7d282fb7693e")


def test_every_stored_run_keeps_its_name_and_its_config_is_accepted():
    for folder in store.find_runs([ROOT / "multirun_outputs"]):
        stored = store.read_run(folder).config
        if "source" not in stored:  # A recording has no settings of ours.
            stored = without_score(stored)
            assert parse_settings(stored).seed == stored["seed"]
        assert folder_name(stored) == folder.name


@pytest.mark.parametrize(
    "path", ["2025_01_15", "1e3", "0.10", "true", "lr=1/a", "copy (2)/a", "données", "r&d", "[a]"]
)
def test_a_path_is_read_as_typed(path):
    composed = config(f"output_dir={path}", "data=npz", f"data.path={path}", f"init_weights={path}")
    assert [composed["output_dir"], composed["data"]["path"], composed["init_weights"]] == [
        path
    ] * 3
    entries = Composer([f"output_dir={path},b"], multirun=True).sweep()
    assert [entry.config["output_dir"] for entry in entries] == [path, "b"]


def test_paths_keep_hydras_quotes_interpolations_and_null():
    assert config('output_dir="a,b"')["output_dir"] == "a,b"
    assert config("output_dir=r&d/${seed}", "seed=4")["output_dir"] == "r&d/4"
    assert config("data=kmnist", "data.root=null")["data"]["root"] is None


def test_an_argument_may_have_a_target_of_its_own():
    given = "model._target_=targets.with_activation", "+model.activation._target_=torch.nn.Tanh"
    assert type(small(*given, "+model._recursive_=true").prepare().model[-1]) is torch.nn.Tanh


def test_a_whole_config_of_an_earlier_release_works(call, tmp_path):
    (sample,) = store.find_runs([ROOT / "tests" / "samples" / "format_1"])
    old = store.read_run(sample).config | {"output_dir": "here"}
    (tmp_path / "old.yaml").write_text(str(old).replace("None", "null"))
    assert call(train.main, "--config-path=.", "--config-name=old").status == 0
    assert (tmp_path / "here" / sample.name / store.RECORD).exists()

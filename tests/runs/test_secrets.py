import json
import shutil

import pytest
from helpers import ROOT, curves_of

from stability_gap.config.secrets import HIDDEN, without_secrets
from stability_gap.runs import store
from stability_gap.runs.writer import RunWriter

TOKEN = "hf_" + "aB3" * 11  # Shaped like a token, and no one's.


@pytest.mark.parametrize(
    "name",
    ["token", "hf_token", "HUB_TOKEN", "apiKey", "api-key", "wandb_key", "key", "db_password"],
)
def test_any_text_under_the_name_of_a_secret_is_hidden(name):
    settings = {"outer": {name: "abc"}, name: ["abc", {"inner": "abc"}]}
    hidden = {"outer": {name: HIDDEN}, name: [HIDDEN, {"inner": HIDDEN}]}
    assert without_secrets(settings) == hidden


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (TOKEN, HIDDEN),
        (f"run --login {TOKEN} --lr 1", f"run --login {HIDDEN} --lr 1"),
        ("postgres://me:abc@db/runs", f"postgres://{HIDDEN}@db/runs"),
        ("https://host/a.zip?sig=abc&page=2", f"https://host/a.zip?sig={HIDDEN}&page=2"),
        ("--set hub_token=abc lr=1", f"--set hub_token={HIDDEN} lr=1"),
    ],
)
def test_a_secret_is_hidden_under_any_name(text, left):
    assert without_secrets({"note": text}) == {"note": left}


def test_settings_that_tell_runs_apart_stay():
    settings = {"tokenizer": "gpt2", "max_tokens": 512, "first_token": 3, "eos_token": "</s>"}
    settings |= {"text_key": "body", "author": "me", "path": "data/task-a_very_long_name_of_a_task"}
    settings |= {"revision": "0123456789abcdef" * 2 + "01234567", "hub_token": None}
    assert without_secrets(settings) == settings


def test_no_file_of_a_run_holds_a_secret(tmp_path):
    config = {"source": "recorder", "name": "a", "seed": 0, "login": TOKEN}
    with pytest.raises(RuntimeError), RunWriter(tmp_path / "failed", config) as writer:
        writer.begin()
        raise RuntimeError(f"{TOKEN} was refused")
    with RunWriter(tmp_path / "finished", config) as writer:
        writer.finish(curves_of([10, 20, 30], [40, 50], switches=[1]), {})
    texts = [path.read_text() for path in tmp_path.rglob("*.json")]
    assert [(HIDDEN in text, TOKEN in text) for text in texts] == [(True, False)] * 2


def test_an_old_recording_is_read_without_its_secrets_and_left_as_it_is(tmp_path):
    (sample,) = (ROOT / "tests" / "samples" / "format_1_kinds").glob("recorded_*")
    path = shutil.copytree(sample, tmp_path / sample.name) / store.RECORD
    record = json.loads(path.read_text()) | {"command": "python train.py -p opensesame"}
    record["config"] |= {"hf_token": "opensesame", "lr": 0.1}
    path.write_text(text := json.dumps(record))
    run = store.read_run(path.parent)
    assert "opensesame" not in str(run.record)
    assert (run.config["lr"], path.read_text()) == (0.1, text)

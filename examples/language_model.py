"""Measure the gap of a pretrained language model that goes on from English to German.

    python examples/language_model.py [--model NAME_OR_FOLDER] [--seeds 0 1 2]

Each seed trains on English, and then branches into one run per share of German. A second call
skips finished runs and resumes the others. docs/results/language-model.md has the results. It needs
`pip install '.[transformers]'`, and the texts of Debian's `fortunes` and `fortunes-de`.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from stability_gap.integrations.transformers import GapCallback

FILES = {
    "english": "cookie computers people science politics work men-women art wisdom law literature "
    "education",
    "german": "de/zitate",
}
TEST_ROWS = {"english": 24, "german": 8}
BATCH = 8
GERMAN_ROWS = (0, 4, 7)  # Of each batch after the switch. 0 is the control.
LEARNING_RATE = 1e-4


def read_rows(options: argparse.Namespace, language: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a language's training and test rows. No quotation is in both."""
    paths = [options.texts / name for name in FILES[language].split()]
    if missing := [str(path) for path in paths if not path.exists()]:
        sys.exit(
            f"error: {missing[0]} is missing. Install fortunes and fortunes-de, or pass --texts."
        )
    entries = (entry for path in paths for entry in path.read_text("utf-8").split("\n%\n"))
    quotations = sorted({" ".join(entry.split()) for entry in entries} - {""})
    np.random.default_rng(0).shuffle(quotations)
    tokenizer = AutoTokenizer.from_pretrained(options.model)

    def rows(texts: list[str]) -> torch.Tensor:
        tokens = tokenizer("\n".join(texts), verbose=False)["input_ids"]
        whole = len(tokens) - len(tokens) % options.tokens
        return torch.tensor(tokens[:whole]).view(-1, options.tokens)

    held_out = len(quotations) // 20
    return rows(quotations[held_out:]), rows(quotations[:held_out])[: TEST_ROWS[language]]


def training_rows(
    train: dict[str, torch.Tensor], german_rows: int, seed: int, options: argparse.Namespace
) -> list[dict[str, torch.Tensor]]:
    """Lay out every batch in order. No row comes twice, and a seed's runs share their rows."""
    rng, steps = np.random.default_rng(seed), options.before + options.after
    shuffled = {}
    for language, rows in train.items():
        if len(rows) < steps * BATCH:
            sys.exit(f"error: {len(rows)} rows of {language} are too few for {steps} steps.")
        shuffled[language] = rows[rng.permutation(len(rows))[: steps * BATCH]].view(
            steps, BATCH, -1
        )
    batches = shuffled["english"]
    batches[options.before :, :german_rows] = shuffled["german"][options.before :, :german_rows]
    return [{"input_ids": row, "labels": row} for row in batches.flatten(0, 1)]


class SaveAtSwitch(TrainerCallback):
    """Save the checkpoint that a seed's runs branch from."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        control.should_save = state.global_step == self.step


def find_stored(output_dir: Path, name: str, seed: int, settings: dict[str, Any]) -> Path | None:
    """Return the folder of a finished run with this name and seed, and these settings."""
    for path in output_dir.glob(f"{name}_seed{seed}_*/run.json"):
        if settings.items() <= json.loads(path.read_text("utf-8"))["config"].items():
            return path.parent
    return None


def run_seed(seed: int, data: dict[str, Any], options: argparse.Namespace) -> None:
    train = {language: rows for language, (rows, _) in data.items()}
    test = {language: {"input_ids": rows} for language, (_, rows) in data.items()}
    shared = {
        "model": Path(options.model).name,
        "precision": options.precision,
        "steps": [options.before, options.after],
        "tokens": options.tokens,
    }
    checkpoints = options.checkpoints / "_".join(map(str, [*shared.values(), seed]))
    at_switch = checkpoints / f"checkpoint-{options.before}"
    for german_rows in GERMAN_ROWS:
        name = f"german_{german_rows}_of_{BATCH}"
        if folder := find_stored(options.output_dir, name, seed, shared):
            print(f"\n{folder} is finished.")
            continue
        arguments = TrainingArguments(
            str(checkpoints),
            max_steps=options.before + options.after,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="sequential",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            bf16=options.precision == "bf16",
            use_cpu=not torch.cuda.is_available(),
            seed=seed,
            report_to="none",
        )
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(options.model),
            arguments,
            train_dataset=training_rows(train, german_rows, seed, options),
            callbacks=[SaveAtSwitch(options.before)],
        )
        gap = GapCallback(
            test,
            switches=[options.before],
            trainer=trainer,
            score="loss",
            schedule="near_switch",
            output_dir=options.output_dir,
            name=name,
            settings=shared,
        )
        trainer.add_callback(gap)
        is_saved = (at_switch / "trainer_state.json").exists()  # The trainer writes it last.
        trainer.train(resume_from_checkpoint=str(at_switch) if is_saved else None)
        print(f"\n{gap.folder}\n{gap.summary()}")
    shutil.rmtree(checkpoints, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
    parser.add_argument("--texts", type=Path, default="/usr/share/games/fortunes")
    parser.add_argument("--output-dir", type=Path, default="multirun_outputs/language_model")
    parser.add_argument("--checkpoints", type=Path, default="outputs/checkpoints")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--before", type=int, default=200, help="steps on English alone")
    parser.add_argument("--after", type=int, default=80, help="steps after the switch")
    parser.add_argument("--tokens", type=int, default=64, help="in a row")
    parser.add_argument(
        "--precision",
        choices=["bf16", "float32"],
        default="bf16" if torch.cpu._is_avx512_bf16_supported() else "float32",
        help="by default bf16 if the CPU computes in it",
    )
    options = parser.parse_args()
    data = {language: read_rows(options, language) for language in FILES}
    for seed in options.seeds:
        run_seed(seed, data, options)


if __name__ == "__main__":
    main()

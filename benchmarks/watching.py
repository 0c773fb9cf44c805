"""What the callback adds to the training of distilgpt2, and what its sparse schedule misses.

The model learns English, and then mostly German. The steps that the callback skips after the switch
are evaluated apart, for the depth of the dense curve. All times are CPU times.
"""

import argparse
import tempfile
import time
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

from stability_gap import gap_metrics
from stability_gap.evaluation.steps import StepRule
from stability_gap.integrations.transformers import GapCallback
from stability_gap.runs.store import read_run

TEST_ROWS = {"english": 24, "german": 8}
TOKENS = 64  # In a row.
BATCH = 8
GERMAN_ROWS = 7  # Of each batch after the switch.


def read_rows(path: Path, model: str) -> torch.Tensor:
    """Return a text's rows of tokens, in a fixed random order."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(" ".join(path.read_text("utf-8").split()), verbose=False)["input_ids"]
    rows = torch.tensor(tokens[: len(tokens) - len(tokens) % TOKENS]).view(-1, TOKENS)
    return rows[np.random.default_rng(0).permutation(len(rows))]


class Reference(TrainerCallback):
    """Time the updates, and take the English loss at the steps that `rule` skips."""

    def __init__(self, english: torch.Tensor, rule: StepRule, switch: int) -> None:
        self.english = english
        self.rule = rule
        self.switch = switch
        self.losses: dict[int, float] = {}
        self.training_seconds = 0.0
        self.own_seconds = 0.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.began = time.process_time()

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        ended = time.process_time()
        self.training_seconds += ended - self.began
        step = state.global_step
        if step > self.switch and not self.rule.due_tasks(step, self.switch, state.max_steps, 2):
            model = given["model"].eval()
            losses = [float(model(rows, labels=rows).loss) for rows in self.english.split(BATCH)]
            self.losses[step] = float(np.mean(losses))
            model.train()
        self.own_seconds += time.process_time() - ended


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
    parser.add_argument("--texts", type=Path, default="downloads", help="english.txt, german.txt")
    parser.add_argument("--before", type=int, default=200, help="updates on English alone")
    parser.add_argument("--after", type=int, default=80, help="updates after the switch")
    parser.add_argument("--schedule", default="light")
    parser.add_argument("--new-every", type=int, default=100)
    options = parser.parse_args()
    switch = options.before
    steps = switch + options.after
    rows = {name: read_rows(options.texts / f"{name}.txt", options.model) for name in TEST_ROWS}
    tests = {name: {"input_ids": rows[name][-count:]} for name, count in TEST_ROWS.items()}
    batches, german = (own[: steps * BATCH].view(steps, BATCH, TOKENS) for own in rows.values())
    batches[switch:, :GERMAN_ROWS] = german[switch:, :GERMAN_ROWS]
    rule = StepRule(options.schedule, 1, new_every=options.new_every)
    reference = Reference(tests["english"]["input_ids"], rule, switch)

    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="sequential",
            learning_rate=1e-4,
            lr_scheduler_type="constant",
            save_strategy="no",
            use_cpu=True,
            report_to="none",
        )
        gap = GapCallback(
            tests,
            switches=[switch],
            score="loss",
            schedule=options.schedule,
            new_every=options.new_every,
            output_dir=scratch,
        )
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(options.model),
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in batches.flatten(0, 1)],
            callbacks=[reference, gap],
        )
        start = time.process_time()
        trainer.train()
        seconds = time.process_time() - start - reference.own_seconds
        curves = read_run(gap.folder).curves

    sparse = np.full((steps + 1, 2), np.nan)
    sparse[curves.steps] = curves.values
    dense = sparse.copy()
    dense[list(reference.losses), 0] = list(reference.losses.values())
    depths = [gap_metrics(values, [switch], score="loss")["depth"] for values in (sparse, dense)]
    training = reference.training_seconds
    print(gap.summary())
    print(f"The updates took {training:.0f} s. All else added {seconds / training - 1:.1%}.")
    print(f"Evaluations of English and of German: {np.isfinite(curves.values).sum(0)}")
    print(f"depth: {depths[0]:.4f} nats, and {depths[1]:.4f} at every step.")


if __name__ == "__main__":
    main()

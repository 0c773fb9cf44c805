"""Train the head of a pretrained backbone on two domains: our command, and then a plain loop.

Both decode the same images, make as many updates and evaluate as much. Times are CPU times.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import timm
import torch
from commands import measure, output_dir
from torch.nn.functional import cross_entropy
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler, random_split
from torchvision.datasets import ImageFolder

from stability_gap.metrics.curves import Curves
from stability_gap.runs import store

DOMAINS = "photo", "sketch"
BATCH = 32
SAMPLES = 128


def plain_loop(options: argparse.Namespace, curves: Curves) -> None:
    """Train jointly, and evaluate wherever `curves` has a value."""
    model: Any = timm.create_model(options.model, pretrained=True, num_classes=7).eval()
    model.requires_grad_(False)
    head = model.get_classifier().requires_grad_(True)
    optimizer = torch.optim.AdamW(head.parameters(), 0.001)
    data = timm.data.resolve_model_data_config(model, {"input_size": (3, *[options.size] * 2)})
    transform = timm.data.create_transform(**data)
    trains = []
    tests: list[list[torch.Tensor]] = []

    @torch.no_grad()
    def evaluate(step: int) -> list[float]:
        due = [test for task, test in enumerate(tests) if step in curves.task(task)[0]]
        return [float((model(x).argmax(1) == y).float().mean()) for x, y in due]

    for task, domain in enumerate(DOMAINS):
        train, test = random_split(ImageFolder(options.path / domain, transform), [0.8, 0.2])
        trains.append(train)
        tests.append(next(iter(DataLoader(test, SAMPLES))))
        start = task * options.steps
        evaluate(start)
        joint: ConcatDataset[Any] = ConcatDataset(trains)
        sampler = RandomSampler(joint, num_samples=options.steps * BATCH)
        for step, (images, labels) in enumerate(DataLoader(joint, BATCH, sampler=sampler), 1):
            optimizer.zero_grad()
            cross_entropy(model(images), labels).backward()
            optimizer.step()
            accuracies = evaluate(start + step)
    print("The plain loop ends at", accuracies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--path", type=Path, default="downloads/PACS")
    parser.add_argument("--steps", type=int, default=100, help="updates per task")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        ours = measure(
            *("-m", "stability_gap.train", "threads=1", output_dir(scratch)),
            *("model=timm", f"model.id={options.model}", f"model.size={options.size}"),
            *("data=folder", f"data.path={options.path}", f"eval.samples={SAMPLES}"),
            *("scenario=domains", f"scenario.order=[{','.join(DOMAINS)}]"),
            *(f"scenario.steps_per_task={options.steps}", f"scenario.batch_size={BATCH}"),
            *("freeze=[backbone]", "freeze_batch_norm=true"),
        )
        curves = store.read_run(*store.find_runs([Path(scratch)])).curves
    print("Our run ends at", curves.values[-1])
    torch.set_num_threads(1)
    plain_loop(options, curves)
    plain = time.process_time()  # With its imports, as ours is.
    ratio = plain / ours.cpu_seconds
    print(f"Plain: {plain:.0f} s. Ours: {ours.cpu_seconds:.0f} s, {ratio:.1f} times as fast.")


if __name__ == "__main__":
    main()

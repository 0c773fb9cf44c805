"""Plant each cause of a gap in three small models, and count what `diagnose` names.

    python benchmarks/planted_causes.py [--seeds 5,6,7,8,9] [--only momentum] [--show]

Each case's docstring says why it has its cause and no other. The new data are of these kinds:
`old` is more of the old task, and `near` almost that. `apart` is a task that the model has yet to
learn, on other inputs. `conflict` gives nearly the old inputs other labels. `offset` moves them.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.optim import SGD, Adam, Optimizer
from torch.optim.lr_scheduler import LambdaLR

import stability_gap

FEATURES = 16
CLASSES = 8
TOKENS = 12  # Of one language. The vocabulary holds two.
EXAMPLES = 2000
STEPS = 30


class Clusters:
    """Noisy points around a centre per class, for a perceptron with or without batch norm."""

    batch = 64  # Of each task.
    test_examples = 300
    long_rate = 4.0  # The old task still trains stably at it.
    scale = 1.0  # Of the rates that are to be large.

    def __init__(self, batch_norm: bool) -> None:
        norm = nn.BatchNorm1d(32) if batch_norm else nn.Identity()
        self.model = nn.Sequential(nn.Linear(FEATURES, 32), norm, nn.ReLU(), nn.Linear(32, CLASSES))
        self.head = self.model[-1]
        directions = 3 * torch.linalg.qr(torch.randn(FEATURES, FEATURES)).Q
        self._centres = {"old": directions[:CLASSES], "apart": directions[CLASSES:]}

    def data(self, kind: str, count: int) -> Any:
        labels = torch.randint(CLASSES, (count,))
        centres = self._centres["apart" if kind == "apart" else "old"]
        if kind in ("near", "conflict"):
            centres = 0.9 * centres + 0.4 * self._centres["apart"]
        inputs = (centres - centres.mean(0))[labels] + 0.6 * torch.randn(count, FEATURES)
        if kind == "conflict":
            labels = (labels + 1) % CLASSES
        if kind == "offset":
            inputs += 3 * centres[:3].sum(0)
        return inputs, labels

    def loss(self, data: Any, rows: Tensor) -> Tensor:
        return cross_entropy(self.model(data[0][rows]), data[1][rows])


class LanguageModel(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2 * TOKENS, width)
        self.attention = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.head = nn.Linear(width, 2 * TOKENS)

    def forward(self, input_ids: Tensor) -> Tensor:
        states = self.embedding(input_ids)
        query, key, value = self.attention(states).chunk(3, dim=-1)
        states = states + scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.head(self.mix(states).relu())


class Texts:
    """Markov chains of tokens, for a language model with one attention layer."""

    batch = 16
    test_examples = 32
    long_rate = 1.1
    scale = 0.4

    def __init__(self) -> None:
        self.model = LanguageModel()
        self.head = self.model.head
        self._successors = torch.randperm(TOKENS)

    def data(self, kind: str, count: int) -> Any:
        successors = self._successors.roll(1) if kind == "conflict" else self._successors
        surprise = 0.12 if kind == "near" else 0.1
        columns = [torch.randint(TOKENS, (count,))]
        for _ in range(7):
            is_random = torch.rand(count) < surprise
            columns.append(
                torch.randint(TOKENS, (count,)).where(is_random, successors[columns[-1]])
            )
        return {"input_ids": torch.stack(columns, 1) + TOKENS * (kind == "apart")}

    def loss(self, data: Any, rows: Tensor) -> Tensor:
        tokens = data["input_ids"][rows]
        return cross_entropy(self.model(tokens)[:, :-1].transpose(1, 2), tokens[:, 1:])


World = Clusters | Texts
WORLDS: dict[str, Callable[[], World]] = {
    "perceptron": lambda: Clusters(batch_norm=False),
    "batch norm": lambda: Clusters(batch_norm=True),
    "language": Texts,
}


def train(world: World, optimizer: Optimizer, steps: int, decay: bool = False) -> Optimizer:
    """Train on the old task, and return the optimizer with the state that it then has."""
    data = world.data("old", EXAMPLES)
    scheduler = LambdaLR(optimizer, lambda step: 1 - decay * step / steps)
    for _ in range(steps):
        optimizer.zero_grad()
        world.loss(data, torch.randint(EXAMPLES, (2 * world.batch,))).backward()
        optimizer.step()
        scheduler.step()
    return optimizer


def sgd(world: World, rate: float, momentum: float = 0.0) -> Optimizer:
    return train(world, SGD(world.model.parameters(), rate, momentum), 30)


def more_data(world: World) -> dict[str, Any]:
    """Nothing changes at the switch."""
    return {"optimizer": train(world, Adam(world.model.parameters(), 0.003), 30), "new": "old"}


def small_shift(world: World) -> dict[str, Any]:
    """The model has all but learnt the new task already, and its steps are short."""
    return {"optimizer": sgd(world, 0.01, momentum=0.9), "new": "near"}


def rewarmed(world: World) -> dict[str, Any]:
    """The data stay the same, and only the rate rises, from near 0 to far above the old peak."""
    optimizer = train(world, Adam(world.model.parameters(), 0.001), 30)
    scheduler = LambdaLR(optimizer, lambda step: 1 + 400 * world.scale * min(step / 5, 1))
    return {"optimizer": optimizer, "scheduler": scheduler, "new": "old"}


def long_steps(world: World) -> dict[str, Any]:
    """The rate is too large for an unlearnt task. It stays the same, and SGD has no state."""
    return {"optimizer": sgd(world, world.long_rate), "new": "apart"}


def heavy_ball(world: World) -> dict[str, Any]:
    """Steps are about half those of `long_steps`, but lag behind the gradient by 50 updates."""
    return {"optimizer": sgd(world, 0.032 * world.scale, momentum=0.98), "new": "apart"}


def stale_adam(world: World) -> dict[str, Any]:
    """Adam has no momentum, and its long memory has seen only a learnt task's tiny gradients."""
    optimizer = Adam(world.model.parameters(), 0.02, betas=(0.0, 0.9999))
    return {"optimizer": train(world, optimizer, 600), "new": "apart"}


def few_old(world: World) -> dict[str, Any]:
    """Steps are about half those of `long_steps`, but a batch of 32 has a single old example."""
    return {"optimizer": sgd(world, 1.6 * world.scale), "new": "apart", "batch_size": (1, 31)}


def moved_inputs(world: World) -> dict[str, Any]:
    """The inputs' mean moves far, while the rate is too small to change the weights."""
    return {"optimizer": sgd(world, 0.002), "new": "offset"}


def moving_head(world: World) -> dict[str, Any]:
    """The head learns other labels in short steps, and the features a thousand times slower."""
    head = list(world.head.parameters())
    features = list(set(world.model.parameters()) - set(head))
    groups: list[dict[str, Any]] = [{"params": head}, {"params": features, "lr": 0.0001}]
    return {"optimizer": SGD(groups, 0.1), "new": "conflict"}


def opposed_gradient(world: World) -> dict[str, Any]:
    """The new gradient opposes the old task. Steps are short, and the head cannot move."""
    world.head.requires_grad_(False)
    return {"optimizer": sgd(world, 0.3 * world.scale), "new": "conflict"}


PLANTED = {
    more_data: "none",
    small_shift: "none",
    rewarmed: "restart",
    long_steps: "overshoot",
    heavy_ball: "momentum",
    stale_adam: "second_moment",
    few_old: "replay_noise",
    moved_inputs: "batch_norm",
    moving_head: "head",
    opposed_gradient: "path",
}


def planted_arguments(plant: Any, world_name: str, seed: int) -> dict[str, Any]:
    """Return the arguments of `diagnose` for one case."""
    torch.manual_seed(seed)
    world = WORLDS[world_name]()
    train(world, Adam(world.model.parameters(), 0.02), 150, decay=True)
    arguments = {"batch_size": (world.batch, world.batch), "steps": STEPS} | plant(world)
    for task, kind in (("old", "old"), ("new", arguments.pop("new"))):
        arguments[f"{task}_train"] = world.data(kind, EXAMPLES)
        arguments[f"{task}_test"] = [world.data(kind, world.test_examples)]  # One batch.
    return {"model": world.model, **arguments}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="5,6,7,8,9")
    parser.add_argument("--only", nargs="+", default=PLANTED.values(), help="planted causes")
    parser.add_argument("--show", action="store_true", help="print each finding")
    options = parser.parse_args()
    torch.set_num_threads(1)
    outcomes: Counter[str] = Counter()
    print("| planted | case | model | named |\n| --- | --- | --- | --- |")
    for plant, cause in PLANTED.items():
        for world in ["batch norm"] if cause == "batch_norm" else WORLDS:
            if cause not in options.only:
                continue
            named: Counter[str] = Counter()
            for seed in map(int, options.seeds.split(",")):
                arguments = planted_arguments(plant, world, seed)
                found = stability_gap.diagnose(**arguments, output_dir=None, progress=False)
                named[found.cause] += 1
                outcomes[{cause: "right", "undecided": "undecided"}.get(found.cause, "wrong")] += 1
                if options.show:
                    print(found)
            cells = ", ".join(f"{name} {count}" for name, count in named.most_common())
            print(f"| {cause} | {plant.__name__} | {world} | {cells} |", flush=True)
    counts = ", ".join(f"{outcomes[key]} {key}" for key in ("right", "undecided", "wrong"))
    print(f"\nOf {outcomes.total()}: {counts}. {time.process_time():.0f} s of CPU time.")


if __name__ == "__main__":
    main()

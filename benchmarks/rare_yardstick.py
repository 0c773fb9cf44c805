"""The yardstick's loop, evaluating only at the steps that `eval.every` names.

Takes an optimizer, the steps per task, and `eval.every`. Prints its seconds without start-up.
"""

import sys
import time

import torch
from torch import nn
from yardstick import ANGLES, OPTIMIZERS, batches, rotated

from stability_gap.utils.machine import cores


def run(optimizer_name: str, steps: int, every: int) -> float:
    """Return the final accuracy in percent, as the mean over the tasks."""
    (train_x, train_y), (test_x, test_y) = rotated("train"), rotated("t10k")
    hidden = nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(400, 10))
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())

    @torch.inference_mode()
    def evaluate(seen: int) -> float:
        accuracy = 0.0
        for task in range(seen):
            pick = torch.randperm(len(test_y))[:2048]
            guess = model(test_x[task].index_select(0, pick)).argmax(1)
            accuracy += 100 * (guess == test_y[pick]).double().mean().item() / seen
        return accuracy

    for seen in range(1, len(ANGLES) + 1):
        pool, own_steps = train_x[:seen].flatten(0, 1), range((seen - 1) * steps, seen * steps)
        for step, pick in zip(own_steps, batches(len(pool), 128 * seen), strict=False):
            if step % every == 0 or step in (own_steps[0], own_steps[-1]):
                evaluate(seen)
            optimizer.zero_grad()
            logits = model(pool.index_select(0, pick))
            nn.functional.cross_entropy(logits, train_y[pick % len(train_y)]).backward()
            optimizer.step()
    return evaluate(len(ANGLES))


def main() -> None:
    torch.set_flush_denormal(True)
    torch.set_num_threads(cores())
    torch.manual_seed(0)
    start = time.perf_counter()
    accuracy = run(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    print(f"ACC {accuracy:.2f}  seconds {time.perf_counter() - start:.1f}")


if __name__ == "__main__":
    main()

"""Record the stability gap of an ordinary PyTorch loop. The lines to add are marked.

python examples/plain_pytorch.py [STEPS_PER_TASK]
"""

import sys
from itertools import islice

import torch
from rotated_digits import rotated_digits
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader

from stability_gap import Recorder  # +

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200
torch.manual_seed(0)
train_sets, test_sets = rotated_digits([0, 80])
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

with Recorder(model, "outputs", name="plain", samples=2000, overwrite=True) as recorder:  # +
    for task, test_set in enumerate(test_sets):
        recorder.start_task(test_set)  # +
        seen: ConcatDataset = ConcatDataset(train_sets[: task + 1])
        for images, labels in islice(DataLoader(seen, 128, shuffle=True), steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            recorder.step()  # +
print(f"{recorder.summary()}\n\nThe run is in {recorder.folder}")  # +

"""Record the stability gap of an Avalanche strategy. Needs `pip install avalanche-lib`.

python examples/with_avalanche.py [IMAGES_PER_TASK]
"""

import sys

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.models import SimpleMLP
from avalanche.training import Cumulative
from avalanche.training.plugins import EvaluationPlugin
from rotated_digits import rotated_digits

from stability_gap.integrations.avalanche import GapCallback

torch.manual_seed(0)
train, test = rotated_digits([0, 80], int(sys.argv[1]) if len(sys.argv) > 1 else 20_000)
for dataset in (*train, *test):
    vars(dataset)["targets"] = dataset.tensors[1].tolist()  # Avalanche asks for them.
benchmark = benchmark_from_datasets(
    train=[as_classification_dataset(dataset) for dataset in train],
    test=[as_classification_dataset(dataset) for dataset in test],
)
model = SimpleMLP(num_classes=10)

gap = GapCallback(benchmark.test_stream, name="avalanche", overwrite=True, samples=2000)
strategy = Cumulative(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    criterion=torch.nn.CrossEntropyLoss(),
    train_mb_size=128,
    eval_mb_size=1000,
    evaluator=EvaluationPlugin(),
    plugins=[gap],
)
for experience in benchmark.train_stream:
    strategy.train(experience)
print(f"{gap.summary()}\n\nThe run is in {gap.folder}")

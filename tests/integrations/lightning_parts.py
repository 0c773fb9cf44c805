"""What test_lightning.py trains."""

import copy
from datetime import timedelta

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.nn import functional


class Classifier(lightning.LightningModule):
    def __init__(self, dropout=0.3):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 3)
        )

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Copies(lightning.Callback):
    """Copy the network at the start and after each update, and save the copies if given a path."""

    def __init__(self, path=None):
        self.nets, self.path = [], path

    def on_train_start(self, trainer, module):
        self.step = trainer.global_step
        self.nets = self.nets or [copy.deepcopy(module.net)]

    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            self.nets.append(copy.deepcopy(module.net))

    def on_train_end(self, trainer, module):
        if self.path and trainer.is_global_zero:
            torch.save(self.nets, self.path)


class FileDDP(DDPStrategy):
    """DDP whose processes meet in a file, since torch's TCP store listens on every interface."""

    def __init__(self, path, **options):
        super().__init__(**options)
        self.path = path

    def setup_distributed(self):
        self.set_world_ranks()
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group(
                "gloo", f"file://{self.path}", timedelta(seconds=100), 2, self.global_rank
            )
        super().setup_distributed()


class JoinedModelParallel(ModelParallelStrategy):
    """FSDP2 in processes that have met already."""

    def __init__(self):
        super().__init__(2, 1)
        self.cluster_environment = LightningEnvironment()

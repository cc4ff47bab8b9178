"""Lightning with its default logger and progress bar, keeping the best checkpoint."""

import itertools
import math

import lightning
import torch
from workloads import LEARNING_RATE

from contenders.torch_loop import build, tensors  # noqa: F401


class Loader:
    """The NumPy batches that the others get, which are faster than a DataLoader's."""

    def __init__(self, data, batch_size):
        self.data, self.batch_size, self.epochs = data, batch_size, itertools.count()

    def __len__(self):
        return math.ceil(len(self.data[0]) / self.batch_size)

    def __iter__(self):
        return tensors(self.data, self.batch_size, next(self.epochs))


class Classifier(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("accuracy", (self.network(batch[0]).argmax(-1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), LEARNING_RATE)


def train(model, workload, train, test, tick):
    keep_best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="accuracy", mode="max")
    trainer = lightning.Trainer(max_epochs=workload.epochs, callbacks=[keep_best], accelerator="cpu")
    trainer.fit(Classifier(model), Loader(train, workload.batch_size), Loader(test, workload.batch_size))
    return float(trainer.callback_metrics["accuracy"])

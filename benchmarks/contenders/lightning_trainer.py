"""Lightning with its default logger and progress bar, keeping the best checkpoint."""

import itertools
import math

import lightning
import torch

from contenders.torch_loop import build, tensors  # noqa: F401


class Loader:
    """The NumPy batches that the others get, which are faster than a DataLoader's."""

    def __init__(self, job, data):
        self.job = job
        self.data = data
        self.epochs = itertools.count()

    def __len__(self):
        return math.ceil(len(self.data[0]) / self.job.batch_size)

    def __iter__(self):
        return tensors(self.job.shuffled_batches(self.data, next(self.epochs)))


class Classifier(lightning.LightningModule):
    def __init__(self, network, learning_rate):
        super().__init__()
        self.network = network
        self.learning_rate = learning_rate

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("accuracy", (self.network(batch[0]).argmax(-1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.learning_rate)


def train(model, job, data, test, tick):
    keep_best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="accuracy", mode="max")
    trainer = lightning.Trainer(max_epochs=job.epochs, callbacks=[keep_best], accelerator="cpu")
    trainer.fit(Classifier(model, job.learning_rate), Loader(job, data), Loader(job, test))
    return {"test/accuracy": float(trainer.callback_metrics["accuracy"])}

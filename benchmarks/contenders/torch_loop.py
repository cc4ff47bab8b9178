"""A plain PyTorch loop that keeps the best weights and logs nothing."""

import torch
from torch import nn
from workloads import (
    DEEP_BLOCKS,
    DEEP_WIDTH,
    LEARNING_RATE,
    TRANSFORMER_BLOCKS,
    TRANSFORMER_HEADS,
    TRANSFORMER_WIDTH,
    shuffled_batches,
)


class Scale(nn.Module):
    def forward(self, images):
        return images.permute(0, 3, 1, 2) / 255


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x) / DEEP_BLOCKS


class Transformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.positions = nn.Linear(28, width), nn.Parameter(0.02 * torch.randn(28, width))
        settings = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        blocks = (
            nn.TransformerEncoderLayer(width, TRANSFORMER_HEADS, 2 * width, **settings)
            for _ in range(TRANSFORMER_BLOCKS)
        )
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x):
        return self.blocks(self.embed(x[:, 0]) + self.positions).mean(1)


def build(name):
    torch.manual_seed(0)
    if name == "linear":
        body, width = [nn.Flatten()], 784
    elif name == "mlp":
        body, width = [nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()], 128
    elif name == "cnn":
        convs = [x for a, b in ((1, 32), (32, 64)) for x in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2))]
        body, width = [*convs, nn.Flatten(), nn.Linear(7 * 7 * 64, 256), nn.ReLU()], 256
    elif name == "transformer":
        body, width = [Transformer(TRANSFORMER_WIDTH)], TRANSFORMER_WIDTH
    else:
        width = DEEP_WIDTH
        blocks = [Residual(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)) for _ in range(DEEP_BLOCKS)]
        body = [nn.Flatten(), nn.Linear(784, width), *blocks]
    return nn.Sequential(Scale(), *body, nn.Linear(width, 10))


def tensors(data, batch_size, epoch):
    for images, labels in shuffled_batches(data, batch_size, epoch):
        yield torch.from_numpy(images), torch.from_numpy(labels).long()


def train(model, workload, train, test, tick):
    best = 0.0
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for epoch in range(workload.epochs):
        for images, labels in tensors(train, workload.batch_size, epoch):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        with torch.no_grad():
            score = sum(int((model(x).argmax(-1) == y).sum()) for x, y in tensors(test, workload.batch_size, 0)) / len(
                test[0]
            )
        if score > best:
            best = score
            torch.save(model.state_dict(), "best.pt")
    return score

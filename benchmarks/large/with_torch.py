"""The PyTorch contenders, with autocast, channels last, fused attention and fused Adam."""

import torch
from torch import nn
from torch.nn import functional

from large.jobs import EPOCHS, LEARNING_RATE, bottlenecks, serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def convolution(inputs, outputs, window, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, inner, stride):
        super().__init__()
        self.down, self.mix = convolution(inputs, inner, 1, 1), convolution(inner, inner, 3, stride)
        self.up = convolution(inner, 4 * inner, 1, 1)
        self.skip = convolution(inputs, 4 * inner, 1, stride) if inputs != 4 * inner else nn.Identity()

    def forward(self, x):
        return (self.up(self.mix(self.down(x).relu()).relu()) + self.skip(x)).relu()


class ResNet(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.stem = convolution(3, size.width, 7, 2)
        self.blocks = nn.Sequential(*(Bottleneck(*block) for block in bottlenecks(size)))
        self.head = nn.Linear(2 * size.width << len(size.depths), size.classes)

    def forward(self, images):
        x = functional.max_pool2d(self.stem(images.permute(0, 3, 1, 2) / 255).relu(), 3, 2, 1)
        return self.head(self.blocks(x).mean((2, 3)))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.words, self.places = (nn.Parameter(0.02 * torch.randn(n, size.width)) for n in (size.classes, size.length))
        self.blocks = nn.Sequential(*(Block(size.width, size.heads) for _ in range(*size.depths)))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, tokens):
        x = self.blocks(functional.embedding(tokens, self.words) + self.places)
        return functional.linear(self.norm(x), self.words)


def train(name, job, size, batches, tick):
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    model = {"resnet": ResNet, "gpt": GPT}[job](size).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    # Pinned, as a DataLoader gives them.
    tensors = [[torch.from_numpy(x) for x in batch] for batch in batches]
    tensors = [[x.pin_memory() for x in batch] for batch in tensors] if DEVICE == "cuda" else tensors

    def objective(inputs, labels):
        with torch.autocast(DEVICE, torch.bfloat16):
            return functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten().long())

    loss_of = torch.compile(objective) if "compiled" in name else objective

    def step(batch):
        loss = loss_of(*(x.to(DEVICE, non_blocking=True) for x in batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for _ in range(EPOCHS):
        loss = torch.stack([step(batch) for batch in tensors]).mean().item()
        tick()
    return loss


if __name__ == "__main__":
    serve(train, torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu")

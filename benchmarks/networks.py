"""The workloads' models in NNX."""

from flax import nnx
from workloads import DEEP_BLOCKS, DEEP_WIDTH, TRANSFORMER_BLOCKS, TRANSFORMER_HEADS, TRANSFORMER_WIDTH

from nnxfit.models import MLP


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.conv1 = nnx.Conv(1, 32, (3, 3), rngs=rngs)
        self.conv2 = nnx.Conv(32, 64, (3, 3), rngs=rngs)
        self.hidden = nnx.Linear(7 * 7 * 64, 256, rngs=rngs)
        self.head = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, images):
        x = images / 255
        for conv in (self.conv1, self.conv2):
            x = nnx.avg_pool(nnx.relu(conv(x)), (2, 2), (2, 2))
        return self.head(nnx.relu(self.hidden(x.reshape(len(x), -1))))


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(TRANSFORMER_HEADS, width, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 2 * width, rngs=rngs), nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm1(x))
        return x + self.down(nnx.relu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    """An image's rows are its tokens."""

    def __init__(self, rngs):
        self.embed = nnx.Linear(28, TRANSFORMER_WIDTH, rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((28, TRANSFORMER_WIDTH)))
        self.blocks = nnx.Sequential(*(Block(TRANSFORMER_WIDTH, rngs) for _ in range(TRANSFORMER_BLOCKS)))
        self.head = nnx.Linear(TRANSFORMER_WIDTH, 10, rngs=rngs)

    def __call__(self, images):
        return self.head(self.blocks(self.embed(images[..., 0] / 255) + self.positions[...]).mean(1))


class Deep(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Linear(784, DEEP_WIDTH, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(DEEP_WIDTH, DEEP_WIDTH, rngs=rngs) for _ in range(2 * DEEP_BLOCKS)])
        self.head = nnx.Linear(DEEP_WIDTH, 10, rngs=rngs)

    def __call__(self, images):
        x = self.embed(images.reshape(len(images), -1) / 255)
        for first, second in zip(self.layers[::2], self.layers[1::2], strict=True):
            x += second(nnx.relu(first(x))) / DEEP_BLOCKS
        return self.head(x)


def build(name, seed=0):
    rngs = nnx.Rngs(seed)
    if name in ("linear", "mlp"):
        return MLP((784, 10) if name == "linear" else (784, 128, 128, 10), rngs=rngs)
    return {"cnn": CNN, "transformer": Transformer, "deep": Deep}[name](rngs)

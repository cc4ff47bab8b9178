"""Wide residual networks (Zagoruyko and Komodakis, 2016)."""

import jax
from flax import nnx

from nnxfit._base import checks
from nnxfit.models._common import as_float, batch_norm, conv


class WideResNet(nnx.Module):
    """The wide residual network WRN-`depth`-`width`, with pre-activation blocks in three groups.

    Args:
        channels: the number of channels in the images.
        classes: the number of logits.
        depth: 6n + 4, where n is the number of blocks in each group.
        width: multiplies the three groups' widths, which are 16, 32 and 64.
        rngs: the random streams that initialise the layers.

    >>> from nnxfit.models import WideResNet
    >>> model = nnx.eval_shape(lambda: WideResNet(3, 10, depth=10, width=2, rngs=nnx.Rngs(0)))
    >>> model.head.kernel.shape  # from the last group's 2 * 64 features to 10 logits
    (128, 10)
    """

    def __init__(self, channels: int, classes: int, *, depth: int = 28, width: int = 2, rngs: nnx.Rngs) -> None:
        per_group, rest = divmod(checks.whole("depth", depth, 10) - 4, 6)
        if rest:
            raise ValueError(f"depth must be 6n + 4, such as 16, 22 or 28, got {depth}.")
        features, blocks = 16, []
        self.stem = conv(channels, features, rngs)
        for group in range(3):
            for block in range(per_group):
                outputs = 16 * checks.whole("width", width) << group
                blocks.append(WideBlock(features, outputs, 2 if group and not block else 1, rngs))
                features = outputs
        self.blocks = nnx.Sequential(*blocks)
        self.norm = batch_norm(features, rngs)
        self.head = nnx.Linear(features, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.blocks(self.stem(as_float(images)))
        return self.head(nnx.relu(self.norm(x)).mean((1, 2)))


class WideBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.norm1, self.conv1 = batch_norm(inputs, rngs), conv(inputs, outputs, rngs, stride=stride)
        self.norm2, self.conv2 = batch_norm(outputs, rngs), conv(outputs, outputs, rngs)
        self.shortcut = conv(inputs, outputs, rngs, size=1, stride=stride) if inputs != outputs else None

    def __call__(self, x: jax.Array) -> jax.Array:
        activated = nnx.relu(self.norm1(x))
        residual = self.conv2(nnx.relu(self.norm2(self.conv1(activated))))
        return residual + (x if self.shortcut is None else self.shortcut(activated))


_Block = WideBlock  # pickles of whole models from earlier releases use this name

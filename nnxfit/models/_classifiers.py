"""Plain classifiers."""

import itertools
from collections.abc import Sequence
from typing import Literal

import jax
from flax import nnx

from nnxfit._base import checks
from nnxfit.models._common import ConvBlock, as_float


class MLP(nnx.Module):
    """Dense layers with ReLU between them, on flattened inputs.

    Args:
        sizes: the widths from input to output, such as `(784, 256, 128, 10)`.
        dropout: the rate of dropout after each hidden layer.
        rngs: the random streams that initialise the layers.

    >>> from nnxfit.models import MLP
    >>> MLP((4, 2, 2), rngs=nnx.Rngs(0))(np.ones((5, 2, 2))).shape
    (5, 2)
    """

    def __init__(self, sizes: Sequence[int], *, dropout: float = 0.0, rngs: nnx.Rngs) -> None:
        if len(sizes) < 2:
            raise ValueError(f"sizes needs at least the input and the output width, got {sizes}.")
        widths = [checks.whole("each of sizes", size) for size in sizes]
        self.layers = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(widths)])
        self.dropout = nnx.Dropout(dropout, rngs=rngs if checks.decay("dropout", dropout) else None)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = as_float(inputs).reshape(inputs.shape[0], -1)
        *hidden, last = self.layers
        for layer in hidden:
            x = self.dropout(nnx.relu(layer(x)))
        return last(x)


class ConvNet(nnx.Module):
    """An image classifier. Each scale has two 3x3 convolutions with BatchNorm and ReLU, and then 2x2 pooling.

    The width doubles from scale to scale. A mean over positions and a dense layer give the logits.

    Args:
        channels: the number of channels in the images.
        classes: the number of logits.
        filters: the width of the first scale, usually 32 or 64.
        scales: the number of scales.
        pooling: "max" or "mean".
        rngs: the random streams that initialise the layers.

    >>> from nnxfit.models import ConvNet
    >>> def logits(images):
    ...     return ConvNet(3, 10, filters=4, scales=2, rngs=nnx.Rngs(0))(images)
    >>> jax.eval_shape(logits, np.ones((5, 8, 8, 3), np.uint8)).shape
    (5, 10)
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        filters: int = 32,
        scales: int = 3,
        pooling: Literal["max", "mean"] = "max",
        rngs: nnx.Rngs,
    ) -> None:
        if pooling not in ("max", "mean"):
            raise ValueError(f"pooling must be 'max' or 'mean', got {pooling!r}.")
        widths = [checks.whole("filters", filters) << scale for scale in range(checks.whole("scales", scales))]
        pairs = itertools.pairwise([channels, *widths])
        self.scales = nnx.List([nnx.Sequential(ConvBlock(a, b, rngs), ConvBlock(b, b, rngs)) for a, b in pairs])
        self.head = nnx.Linear(widths[-1], classes, rngs=rngs)
        self.pooling = pooling

    def __call__(self, images: jax.Array) -> jax.Array:
        if images.ndim != 4 or min(images.shape[1:3]) < 2 ** len(self.scales):
            raise ValueError(
                f"Expected images shaped (N, H, W, C) with sides of at least {2 ** len(self.scales)}, "
                f"got {images.shape}."
            )
        x = as_float(images)
        for scale in self.scales:
            x = (nnx.max_pool if self.pooling == "max" else nnx.avg_pool)(scale(x), (2, 2), (2, 2))
        return self.head(x.mean((1, 2)))

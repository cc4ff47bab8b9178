"""ResNet (He et al., 2016), with its wide and grouped (ResNeXt) variants."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.task import USUAL, CarriedTask
from nnxfit.models._common import batch_norm

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Preprocessing:
    """How the model's images were prepared: resized to `size / crop_fraction`, cropped to `size`, and normalised."""

    size: int
    crop_fraction: float
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, image: "Image") -> np.ndarray:
        """Resizes and crops a Pillow image. The result is uint8, which the model normalises."""
        from PIL.Image import Resampling

        image, short = image.convert("RGB" if len(self.mean) == 3 else "L"), int(self.size / self.crop_fraction)
        width, height = (short * side // min(image.size) for side in image.size)
        left, top = (width - self.size) // 2, (height - self.size) // 2
        image = image.resize((width, height), Resampling[self.interpolation.upper()])
        return np.atleast_3d(image.crop((left, top, left + self.size, top + self.size)))

    def normalize(self, images: jax.Array) -> jax.Array:
        """From integers up to 255, or floats up to 1, to what the model takes. Grey images get all the channels."""
        images = images / 255 if jnp.issubdtype(images.dtype, jnp.integer) else images
        return (images - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)


@dataclass(frozen=True)
class Layer:
    """One convolution."""

    outputs: int
    size: int
    stride: int = 1
    groups: int = 1


class ResNet(nnx.Module):
    """Takes NHWC images and returns logits, or without a head, pooled features.

    Integer images are normalised as `preprocessing` says. Float images must be normalised already, as in PyTorch.
    """

    head: nnx.Linear | None
    task = CarriedTask["ResNet"](lambda model: USUAL["other" if model.head is None else "classes"])

    def __init__(
        self,
        channels: int,
        stem: int,
        stages: Sequence[Sequence[Sequence[Layer]]],
        *,
        classes: int | None,
        preprocessing: Preprocessing | None,
        rngs: nnx.Rngs,
    ) -> None:
        self.preprocessing = preprocessing if preprocessing and len(preprocessing.mean) == channels else None
        self.stem = ConvNorm(channels, Layer(stem, 7, 2), rngs)
        self.stages, width = nnx.List[nnx.List[ResidualBlock]](), stem
        for stage in stages:
            self.stages.append(nnx.List())
            for layers in stage:
                self.stages[-1].append(ResidualBlock(width, layers, rngs))
                width = layers[-1].outputs
        self.head = nnx.Linear(width, classes, rngs=rngs) if classes else None

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.features(images)
        return x if self.head is None else self.head(x)

    def features(self, images: jax.Array) -> jax.Array:
        """The last feature map, averaged over its height and width."""
        x, channels = jnp.asarray(images), self.stem.conv.in_features
        if x.ndim not in (3, 4) or x.shape[-1] not in (1, channels):
            raise ValueError(f"images must have the shape (batch, height, width, {channels}), got {x.shape}.")
        if jnp.issubdtype(x.dtype, jnp.integer):
            if self.preprocessing is None:
                raise ValueError("The model came without its preprocessing, so it takes only normalised floats.")
            x = self.preprocessing.normalize(x)
        x = nnx.relu(self.stem(jnp.broadcast_to(x, (*x.shape[:-1], channels))))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return x.mean((-3, -2))


class ResidualBlock(nnx.Module):
    def __init__(self, inputs: int, layers: Sequence[Layer], rngs: nnx.Rngs) -> None:
        widths, stride = [inputs, *(layer.outputs for layer in layers)], max(layer.stride for layer in layers)
        self.layers = nnx.List([ConvNorm(widths[i], layer, rngs) for i, layer in enumerate(layers)])
        changes_shape = stride > 1 or inputs != widths[-1]
        self.shortcut = ConvNorm(inputs, Layer(widths[-1], 1, stride), rngs) if changes_shape else None

    def __call__(self, x: jax.Array) -> jax.Array:
        skipped = x if self.shortcut is None else self.shortcut(x)
        *first, last = self.layers
        for layer in first:
            x = nnx.relu(layer(x))
        return nnx.relu(last(x) + skipped)


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, layer: Layer, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            inputs,
            layer.outputs,
            (layer.size, layer.size),
            layer.stride,
            padding=layer.size // 2,  # with a stride, "SAME" pads other sides than PyTorch does
            feature_group_count=layer.groups,
            use_bias=False,
            rngs=rngs,
        )
        self.norm = batch_norm(layer.outputs, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


Block = ResidualBlock  # pickles of whole models from earlier releases use this name

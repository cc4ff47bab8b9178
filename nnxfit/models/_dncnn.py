"""DnCNN (Zhang et al., "Beyond a Gaussian Denoiser", 2017)."""

import jax
from flax import nnx

from nnxfit._base import checks
from nnxfit.models._common import ConvBlock, as_float, conv


class DnCNN(nnx.Module):
    """A denoiser that estimates the noise and subtracts it from its input.

    Args:
        channels: the number of channels in the images.
        depth: the number of 3x3 convolutions. All but the first and the last have BatchNorm.
        filters: the number of channels between the convolutions.
        rngs: the random streams that initialise the layers.

    >>> from nnxfit.models import DnCNN
    >>> def denoise(images):
    ...     return DnCNN(depth=3, filters=4, rngs=nnx.Rngs(0))(images)
    >>> jax.eval_shape(denoise, np.ones((5, 8, 8, 1), np.float32)).shape
    (5, 8, 8, 1)
    """

    def __init__(self, channels: int = 1, *, depth: int = 17, filters: int = 64, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(channels, filters, (3, 3), rngs=rngs)
        self.blocks = nnx.List([ConvBlock(filters, filters, rngs) for _ in range(checks.whole("depth", depth, 2) - 2)])
        self.last = conv(filters, channels, rngs)
        self.last.kernel[...] *= 0.01  # start close to the identity, which is already a fair denoiser

    def __call__(self, images: jax.Array) -> jax.Array:
        images = as_float(images)
        x = nnx.relu(self.first(images))
        for block in self.blocks:
            x = block(x)
        return images - self.last(x)

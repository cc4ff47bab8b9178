"""Image augmentation that runs on the device, inside the step."""

import jax
import jax.numpy as jnp

from nnxfit._base import checks


def mirror(key: jax.Array, images: jax.Array) -> jax.Array:
    """Flips each image of an (N, H, W) or (N, H, W, C) batch left to right, with probability 1/2."""
    _check_images(images)
    flip = jax.random.bernoulli(key, shape=(len(images),) + (1,) * (images.ndim - 1))
    return jnp.where(flip, images[:, :, ::-1], images)


def shift(key: jax.Array, images: jax.Array, pixels: int = 4) -> jax.Array:
    """Moves each image by up to `pixels` along each axis, and fills the gap by reflection."""
    _check_images(images)
    pixels = checks.whole("pixels", pixels, 0)
    if pixels >= min(images.shape[1:3]):
        raise ValueError(f"pixels must be below the images' size, {images.shape[1:3]}, got {pixels}.")
    channels = images.ndim - 3
    padded = jnp.pad(images, [(0, 0), *[(pixels, pixels)] * 2, *[(0, 0)] * channels], mode="reflect")
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * pixels + 1)

    def crop(image: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (corner[0], corner[1], *[0] * channels), images.shape[1:])

    return jax.vmap(crop)(padded, corners)


def _check_images(images: jax.Array) -> None:
    if images.ndim not in (3, 4):
        raise ValueError(f"Expected images shaped (N, H, W) or (N, H, W, C), got {images.shape}.")

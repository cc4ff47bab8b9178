"""Augmentation that runs on the device, inside the step."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from nnxfit._base import checks
from nnxfit._base.devices import unsplit

_CROP_DRAWS = 10


def mirror(key: jax.Array, images: jax.Array) -> jax.Array:
    """Flips each image left to right, with probability 1/2.

    Args:
        key: a random key, such as `clock.key`.
        images: a batch shaped (N, H, W) or (N, H, W, C).

    Returns:
        The images, with the same shape and dtype.

    >>> from nnxfit.data import mirror
    >>> images = np.tile([1, 2, 3], (16, 1, 1))
    >>> np.unique(mirror(jax.random.key(0), images)[:, 0], axis=0).tolist()
    [[1, 2, 3], [3, 2, 1]]
    """
    _check_images(images)
    flip = jax.random.bernoulli(key, shape=(len(images),) + (1,) * (images.ndim - 1))
    return jnp.where(flip, images[:, :, ::-1], images)


def shift(key: jax.Array, images: jax.Array, pixels: int = 4) -> jax.Array:
    """Moves each image by a random number of pixels along each axis, and fills the gap by reflection.

    Args:
        key: a random key, such as `clock.key`.
        images: a batch shaped (N, H, W) or (N, H, W, C).
        pixels: the largest move in each direction. It must be less than the height and the width.

    Returns:
        The images, with the same shape and dtype.

    >>> from nnxfit.data import shift
    >>> images = np.tile([1, 2, 3], (32, 2, 1))
    >>> np.unique(jax.jit(shift, static_argnums=2)(jax.random.key(0), images, 1)[:, 0], axis=0).tolist()
    [[1, 2, 3], [2, 1, 2], [2, 3, 2]]
    """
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


def random_resized_crop(
    key: jax.Array,
    images: jax.Array,
    size: int | tuple[int, int],
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
) -> jax.Array:
    """Cuts a random part out of each image, and resizes it bilinearly, with antialiasing.

    As in torchvision, it takes the first of ten draws that fits, and if none does, the largest part in the centre.

    Args:
        key: a random key, such as `clock.key`.
        images: a batch shaped (N, H, W) or (N, H, W, C).
        size: the size of the result: one number for a square, or `(height, width)`.
        scale: the part's share of the image's area is uniform between these two.
        ratio: the logarithm of the part's width over its height is uniform between those of these two.

    Returns:
        The parts, with the images' dtype. Integers are rounded.

    >>> from nnxfit.data import random_resized_crop
    >>> crops = jax.eval_shape(lambda: random_resized_crop(jax.random.key(0), np.ones((2, 9, 9, 3), "uint8"), 4))
    >>> crops.shape, crops.dtype.name
    ((2, 4, 4, 3), 'uint8')
    """
    _check_images(images := jnp.asarray(images))
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    wanted, whole = [checks.whole("size", side) for side in sides], np.array(images.shape[1:3], np.float32)
    scale, ratio = _range("scale", scale, 1), _range("ratio", ratio, math.inf)
    area_key, ratio_key, place_key = jax.random.split(key, 3)
    draws = (len(images), _CROP_DRAWS, 1)
    area = whole.prod() * jax.random.uniform(area_key, draws, minval=scale[0], maxval=scale[1])
    wideness = jax.random.uniform(ratio_key, draws, minval=math.log(ratio[0]), maxval=math.log(ratio[1]))
    drawn = jnp.maximum(jnp.round(jnp.sqrt(area * jnp.exp(jnp.concatenate([-wideness, wideness], -1)))), 1)
    fits = (drawn <= whole[None, None]).all(-1, keepdims=True)
    central = np.minimum(whole, np.round([whole[1] / ratio[0], whole[0] * ratio[1]]).clip(1), dtype=np.float32)[None]
    parts = jnp.where(fits.any(1), jnp.take_along_axis(drawn, fits.argmax(1, keepdims=True), 1)[:, 0], central)
    place = jnp.where(fits.any(1), jax.random.uniform(place_key, parts.shape), 0.5)
    corners = jnp.minimum(jnp.floor(place * (whole[None] - parts + fits.any(1))), whole[None] - parts)

    rows, columns = (_resampling(corners[:, i], parts[:, i], wanted[i], images.shape[1 + i]) for i in (0, 1))
    resized = jnp.einsum("nrh,nhw...->nrw...", rows, images, precision="highest")
    resized = jnp.einsum("ncw,nrw...->nrc...", columns, resized, precision="highest")
    return (resized if jnp.issubdtype(images.dtype, jnp.inexact) else resized.round()).astype(images.dtype)


def _resampling(start: jax.Array, length: jax.Array, size: int, whole: int) -> jax.Array:
    """For each image, the matrix that resizes the pixels from `start` to `start + length` along one axis to `size`."""
    step, pixels = (length / size)[:, None, None], jnp.arange(whole)[None, None] + 0.5 - start[:, None, None]
    distances = jnp.abs(pixels - (jnp.arange(size)[None, :, None] + 0.5) * step) / jnp.maximum(step, 1)
    weights = jnp.maximum(1 - distances, 0) * ((pixels > 0) & (pixels < length[:, None, None]))
    return weights / weights.sum(-1, keepdims=True)


def _range(name: str, ends: tuple[float, float], most: float) -> tuple[float, float]:
    if np.shape(ends) != (2,) or not 0 < ends[0] <= ends[1] <= most:
        limit = f" and at most {most}" * (most < math.inf)
        raise ValueError(f"{name} must be (least, most), both above 0{limit}, got {ends!r:.80}.")
    return ends


def mixup(
    key: jax.Array, inputs: jax.Array, labels: jax.Array, classes: int | None = None, *, alpha: float = 0.2
) -> tuple[jax.Array, jax.Array]:
    """Blends each example and its label with a random example of the same batch.

    Args:
        key: a random key, such as `clock.key`.
        inputs: a row for each example. uint8 pixels stay uint8, so that a model scales them as it does when it is
            scored. Other integers become floats.
        labels: class numbers, one-hot rows, multi-label tags or regression targets. All but class numbers must be
            floats.
        classes: the number of classes. It is needed if the labels are class numbers.
        alpha: each blend's ratio is drawn from Beta(alpha, alpha). A larger value blends more.

    Returns:
        `(inputs, labels)`, blended. Class numbers become rows of probabilities. If either of two blended labels is not
        a class, their row is filled with -100. The default loss and `metrics.cross_entropy` accept both kinds of row.

    >>> from nnxfit.data import mixup
    >>> def blend(key):
    ...     return mixup(key, np.ones((4, 8, 8), np.uint8), np.array([0, 2, 1, 0]), classes=3)
    >>> [(array.shape, array.dtype.name) for array in jax.eval_shape(blend, jax.random.key(0))]
    [((4, 8, 8), 'uint8'), ((4, 3), 'float32')]
    """
    alpha, inputs, labels = checks.positive("alpha", alpha), jnp.asarray(inputs), jnp.asarray(labels)
    if not inputs.ndim or inputs.shape[:1] != labels.shape[:1]:
        raise ValueError(f"mixup needs a label for each input, got the shapes {inputs.shape} and {labels.shape}.")
    are_floats = jnp.issubdtype(labels.dtype, jnp.inexact)
    if not are_floats and (classes is None or labels.shape[1:] == (classes,)):
        raise ValueError("To blend class numbers, mixup needs classes=. Give one-hot rows, tags or targets as floats.")
    if classes is not None and are_floats and labels.ndim > 1 and labels.shape[-1] == classes:
        classes = None
    ratio_key, order_key = jax.random.split(key)
    ratio = jax.random.beta(ratio_key, alpha, alpha, inputs.shape[:1])
    order = jax.random.permutation(order_key, len(inputs))

    def partner(x: jax.Array) -> jax.Array:
        spec, rows = jax.typeof(x).sharding.spec, unsplit(x)[order]
        return jax.sharding.reshard(rows, spec) if any(spec) else rows

    def blend(x: jax.Array) -> jax.Array:
        part = ratio.reshape(-1, *[1] * (x.ndim - 1)).astype(jnp.result_type(x, 0.5))
        return part * x + (1 - part) * partner(x)

    if classes is None:
        left_out = labels == -100
    else:
        numbers = labels[:, 0] if labels.shape[1:] == (1,) else labels
        labels = numbers[..., None] == jnp.arange(checks.whole("classes", classes, 2))
        left_out = ~labels.any(-1, keepdims=True)
    blended = blend(inputs).round().astype(jnp.uint8) if inputs.dtype == jnp.uint8 else blend(inputs)
    return blended, jnp.where(left_out | partner(left_out), -100, blend(labels))


def _check_images(images: jax.Array) -> None:
    if images.ndim not in (3, 4):
        raise ValueError(f"Expected images shaped (N, H, W) or (N, H, W, C), got {images.shape}.")

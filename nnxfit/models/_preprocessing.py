"""How a pretrained image model's images are prepared, as its processor in Transformers or timm does it."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
import numpy as np

from nnxfit._base import text
from nnxfit._base.graph import values_of
from nnxfit._types import Json
from nnxfit.models._hub import Config, Repository

if TYPE_CHECKING:
    from PIL.Image import Image

Size = int | tuple[int, int]  # of a square, or (height, width)

_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}  # Pillow's codes
_LONGEST_SIDE = 2**14
_MOST_RESIZED_PIXELS = 2**28
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
# What each of Transformers' processors takes for a setting that its file leaves out.
_PROCESSORS: dict[str, dict[str, Json]] = {
    "ViT": _HALVES | {"size": 224, "resample": 2},
    "DeiT": _HALVES | {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "Bit": _CLIP | {"size": 224, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "ConvNext": _HALVES | {"size": 384, "resample": 3, "crop_pct": 0.875},
}
_FOLLOWED = """
    image_processor_type feature_extractor_type processor_class do_resize size resample crop_pct do_center_crop
    crop_size do_rescale rescale_factor do_normalize image_mean image_std do_convert_rgb default_to_square data_format
    device input_data_format return_tensors disable_grouping
"""


@dataclass(frozen=True)
class Preprocessing:
    """How the model's images were prepared: resized, cropped at the centre to `size`, and normalised.

    Attributes:
        size: None means no crop.
        resize: what an image is resized to. None means `size / crop_fraction`.
        mode: "cover" keeps an image's proportions, "stretch" does not, and "none" does not resize it.
        library: timm and Transformers round the crop's place in different ways.
        lacking: a setting that nnxfit cannot follow, for which it refuses to resize and crop.
    """

    size: Size | None
    crop_fraction: float
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: Size | None = None
    mode: Literal["cover", "stretch", "none"] = "cover"
    library: Literal["transformers", "timm"] = "transformers"
    lacking: str | None = None

    def __call__(self, image: "Image") -> np.ndarray:
        """Resizes and crops a Pillow image. The result is uint8, which the model normalises."""
        from PIL.Image import Resampling

        if self.lacking:
            raise ValueError(
                f"The model's processor has {self.lacking}, which nnxfit lacks. Prepare the images with it."
            )
        image = image.convert("RGB" if len(self.mean) == 3 else "L")
        if self.mode != "none":
            if math.prod(size := self._resized(*image.size)) > _MOST_RESIZED_PIXELS:
                raise ValueError(
                    f"An image of {image.width} x {image.height} would be resized to {size}. Crop it first."
                )
            image = image.resize(size, Resampling[self.interpolation.upper()])
        if self.size is not None:
            (height, width), rounded = _pair(self.size), _as_torchvision if self.library == "timm" else math.floor
            left, top = rounded((image.width - width) / 2), rounded((image.height - height) / 2)
            image = image.crop((left, top, left + width, top + height))
        return np.atleast_3d(image)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        rows, columns = _pair(self.resize) if self.resize else (int(s / self.crop_fraction) for s in _pair(self.size))
        if self.mode == "stretch":
            return columns, rows
        if rows == columns:
            return rows * width // min(width, height), rows * height // min(width, height)
        ratio = min(height / rows, width / columns)
        return round(width / ratio), round(height / ratio)

    def normalize(self, images: jax.Array) -> jax.Array:
        """From integers up to 255, or floats up to 1, to what the model takes. Grey images get all the channels."""
        images = images / 255 if jnp.issubdtype(images.dtype, jnp.integer) else images
        return (images - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)


def as_inputs(images: jax.Array, channels: int, preprocessing: Preprocessing | None) -> jax.Array:
    """Normalised floats with all the channels. Integer images are normalised, and floats are taken as they are."""
    x = jnp.asarray(images)
    if x.ndim not in (3, 4) or x.shape[-1] not in (1, channels):
        raise ValueError(f"images must have the shape (batch, height, width, {channels}), got {x.shape}.")
    if jnp.issubdtype(x.dtype, jnp.integer):
        if preprocessing is None:
            raise ValueError("The model came without its preprocessing, so it takes only normalised floats.")
        x = preprocessing.normalize(x)
    elif preprocessing is not None and (values := values_of(images)) is not None:
        with jax.ensure_compile_time_eval():
            _warn_unless_normalised(values if hasattr(values, "dtype") else x, preprocessing)
    return jnp.broadcast_to(x, (*x.shape[:-1], channels))


def _warn_unless_normalised(images: np.ndarray | jax.Array, wanted: Preprocessing) -> None:
    """Normalised images have negative values, wherever a pixel is darker than the mean."""
    if not images.size or not any(wanted.mean):
        return
    low, high, brightest = images.min(), images.max(), (1 - min(wanted.mean)) / min(wanted.std)
    if 0 <= low < high and not 1.001 < high <= brightest:
        warnings.warn(
            f"The images are floats from 0 to {1 if high < 2 else 255}, and the model takes floats as normalised "
            "already, so its accuracy will be poor. Give it uint8 images, or model.preprocessing.normalize(images) "
            "of floats from 0 to 1.",
            stacklevel=1,
        )


def _pair(size: Size | None) -> tuple[int, int]:
    assert size is not None
    return size if isinstance(size, tuple) else (size, size)


def _as_torchvision(margin: float) -> int:
    """It rounds a crop's margin to the nearest even number, and pads less at the start than at the end."""
    return round(margin) if margin >= 0 else math.ceil(margin)


def _size(height: Json, width: Json) -> Size:
    if not all(isinstance(side, int) and 0 < side <= _LONGEST_SIDE for side in (height, width)):
        raise ValueError(f"a side must be from 1 to {_LONGEST_SIDE}, got {(height, width)!r:.80}")
    return height if height == width else (height, width)


def _checked(name: str, channels: int, read: Callable[[], Preprocessing]) -> Preprocessing | None:
    try:
        found = read()
        if found.interpolation not in _INTERPOLATIONS.values() or not found.crop_fraction > 0 or not all(found.std):
            raise ValueError(found)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"Cannot read how {name} preprocesses its images ({error!r:.300}).") from None
    return found if len(found.mean) == channels else None


def from_timm(config: Config, channels: int) -> Preprocessing | None:
    settings: Json = config.options.get("pretrained_cfg")

    def read() -> Preprocessing:
        mode = settings.get("crop_mode") or "center"
        return Preprocessing(
            size=_size(*settings["input_size"][-2:]),
            crop_fraction=float(settings["crop_pct"]),
            interpolation=str(settings["interpolation"]),
            mean=tuple(map(float, settings["mean"])),
            std=tuple(map(float, settings["std"])),
            mode="stretch" if mode == "squash" else "cover",
            library="timm",
            lacking=None if mode in ("center", "squash") else f"crop_mode={mode!r:.80}",
        )

    return _checked(config.name, channels, read) if settings else None


def from_processor(repository: Repository, usual: str, channels: int) -> Preprocessing | None:
    """`usual` is the processor of a file that names none."""
    config = repository.optional_config("preprocessor_config.json")
    if config is None:
        return None
    return _checked(repository.name, channels, lambda: _of_processor(config, usual, channels))


def _of_processor(config: Config, usual: str, channels: int) -> Preprocessing:
    given = {key: value for key, value in config.options.items() if value is not None}
    name = str(given.get("image_processor_type") or given.get("feature_extractor_type") or usual)
    kind = name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    settings = _PROCESSORS.get(kind, _PROCESSORS[usual]) | given
    mean, std = (
        np.full(channels, x) if np.ndim(x) == 0 else np.array(x)
        for x in (settings["image_mean"], settings["image_std"])
    )
    if not settings.get("do_normalize", True):
        mean, std = np.zeros(channels), np.ones(channels)
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    found = Preprocessing(
        size=None,
        crop_fraction=1.0,
        interpolation=_INTERPOLATIONS[settings["resample"]],
        mean=tuple((mean / scale).tolist()),
        std=tuple((std / scale).tolist()),
    )
    config.ignore(_FOLLOWED)
    if lacking := [key for key in config.unread() if given[key]] + [f"the class {name}"] * (kind not in _PROCESSORS):
        return replace(found, lacking=text.some(lacking))
    return _with_sizes(found, kind, settings)


def _with_sizes(found: Preprocessing, kind: str, settings: dict[str, Json]) -> Preprocessing:
    size = _sides(settings["size"], is_square=settings.get("default_to_square", kind in ("ViT", "DeiT")))
    crop = _sides(settings.get("crop_size"), is_square=True) if settings.get("do_center_crop") else {}
    known = [{"shortest_edge"}] + [{"height", "width"}] * (kind != "ConvNext")
    if set(size) not in known or (crop and (kind == "ConvNext" or set(crop) != {"height", "width"})):
        return replace(found, lacking=f"size={size!s:.80}" + f" and crop_size={crop!s:.80}" * bool(crop))
    cropped = _size(crop["height"], crop["width"]) if crop else None
    if not settings.get("do_resize", True):
        return replace(found, size=cropped, mode="none")
    if "height" in size:
        resized = _size(size["height"], size["width"])
        return replace(found, size=cropped or resized, resize=cropped and resized, mode="stretch")
    short = _size(size["shortest_edge"], size["shortest_edge"])
    if kind != "ConvNext":
        return replace(found, size=cropped, resize=short)
    if size["shortest_edge"] >= 384:  # this processor crops only smaller images
        return replace(found, size=short, mode="stretch")
    return replace(found, size=short, crop_fraction=float(settings["crop_pct"]))


def _sides(size: Json, *, is_square: bool) -> dict[str, Json]:
    if isinstance(size, dict):
        return {key: value for key, value in size.items() if value is not None}
    if isinstance(size, list):
        return dict(zip(("height", "width"), size, strict=True))
    return {"height": size, "width": size} if is_square else {"shortest_edge": size}

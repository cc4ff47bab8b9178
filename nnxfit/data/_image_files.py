"""Decoding an image file to upright 8-bit RGB, with Pillow."""

import numpy as np
from PIL import ExifTags, Image

from nnxfit._base.text import printable

SUFFIXES = tuple(f".{name}" for name in "jpg jpeg jpe jfif png bmp gif tif tiff webp avif ppm pgm".split())  # noqa: SIM905
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_MOST_PIXELS = 2**26
# By EXIF's orientation. Pillow's exif_transpose also writes all tags out again, and fails on one of an unusual type.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(path: str) -> Image.Image:
    try:
        # Given a name, Pillow maps an uncompressed file into memory, and then scrambles a rotated TIFF.
        with open(path, "rb") as file:
            image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > _MOST_PIXELS:
                raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {_MOST_PIXELS:,}")
            image.load()  # this turns a TIFF upright, and removes its orientation
            turn, rgb = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1)), _as_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)
    except Exception as error:  # Pillow's decoders fail in many ways
        raise ValueError(
            f"Cannot read the image {printable(path)}: {error}. Replace the file, or remove it."
        ) from error


def _as_rgb(image: Image.Image) -> Image.Image:
    tags = getattr(image, "tag_v2", {})
    bits = max(tags.get(ExifTags.Base.BitsPerSample, (16,)))
    if image.mode == "F" or bits > 16 or set(tags.get(ExifTags.Base.SampleFormat, (1,))) != {1}:
        raise ValueError("its signed or 32-bit pixels have no known range, so it must be saved with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip these at 255
        values, clear = np.asarray(image), image.info.get("transparency")
        grey = np.round(values * (255 / (2**bits - 1))).astype(np.uint8)
        grey = 255 - grey if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else grey  # where 0 is white
        image = Image.fromarray(grey if clear is None else np.where(values == clear, np.uint8(255), grey))
    if image.has_transparency_data:  # the colours below transparent pixels are arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")

"""A folder of images for each class."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from nnxfit._base import checks
from nnxfit._base.files import PathLike, local_path
from nnxfit._base.text import counted, printable, some
from nnxfit.data._batches import Examples

Transform = Callable[[Image.Image], Image.Image | np.ndarray]

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_SYSTEM_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"})
_SPLIT_NAMES = frozenset({"train", "training", "val", "valid", "validation", "test", "testing"})
_MOST_PIXELS = 2**26
_MOST_DEPTH = 16
_MOST_THREADS = 16


@dataclass(frozen=True, eq=False)
class ImageFolder(Examples):
    """Examples `{"image": ..., "label": ...}`. A label is a position in `classes`."""

    classes: list[str]
    paths: list[str] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    transform: Transform = field(repr=False)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        image = _decode(self.paths[index])
        return {"image": np.asarray(self.transform(image)), "label": self.labels[index]}

    def __getitems__(self, indices: list[int]) -> list[dict[str, np.ndarray]]:
        # Pillow decodes and resizes outside Python's lock. A thread gets many images, since small ones are quick.
        parts = np.array_split(indices, max(min(os.cpu_count() or 1, _MOST_THREADS, len(indices)), 1))
        with ThreadPoolExecutor(len(parts)) as pool:
            return [example for part in pool.map(lambda part: [self[i] for i in part], parts) for example in part]

    def select(self, indices: Sequence[int] | np.ndarray) -> "ImageFolder":
        """The examples at these positions."""
        return replace(self, paths=[self.paths[i] for i in indices], labels=self.labels[np.asarray(indices, int)])


def image_folder(
    path: PathLike,
    size: int | tuple[int, int] | None = None,
    *,
    transform: Transform | None = None,
    classes: Sequence[str] | None = None,
) -> ImageFolder:
    """Opens a folder of images as a data set. Several threads decode the images when they are read.

    Args:
        path: a folder that has one subfolder for each class.
        size: one number for a square, or `(height, width)`. Each image is scaled to cover that size, and then cropped
            at its centre.
        transform: replaces `size`. A function from an upright RGB PIL image to an image or an array, such as the
            `preprocessing` of a pretrained model. Without `size` or `transform`, images keep their own sizes.
        classes: the class names in the order of their labels. None means the subfolders' names, sorted. For a
            validation folder, pass the training set's `classes`.

    Returns:
        Examples `{"image": uint8 (height, width, 3), "label": int32}`, with `len`, indexing, and the attributes
        `classes`, `paths` and `labels`.

    >>> import os
    >>> from PIL import Image
    >>> from nnxfit.data import image_folder
    >>> for name in ("dog", "cat"):
    ...     os.makedirs(f"pets/{name}")
    ...     Image.new("RGB", (12, 8)).save(f"pets/{name}/1.png")
    >>> pets = image_folder("pets", size=4)
    >>> pets.classes, pets[0]["image"].shape
    (['cat', 'dog'], (4, 4, 3))
    """
    root = local_path("path", path)
    if not root.is_dir():
        raise FileNotFoundError(f"path must be a folder with a folder of images for each class, got {str(path)!r}.")
    transform = _transform(size, transform)
    folders = {folder.name: list(_files(folder)) for folder in _folders(root)}
    images = {name: [file for file in files if file.lower().endswith(_SUFFIXES)] for name, files in folders.items()}
    if not any(images.values()):
        raise ValueError(
            f"{printable(root)} has no folder with images in it. Expected a folder for each class, as in "
            f"{printable(root.name)}/cat/1.jpg, and files that end in {some(_SUFFIXES, len(_SUFFIXES))}."
        )
    if classes is None and _holds_splits(root):
        raise ValueError(
            f"{printable(root)} holds the splits {list(folders)}. Pick one of those folders. If they are classes, "
            f"pass classes={list(folders)}."
        )
    if classes is None:
        _warn_of_classes(root, images)
    names = list(folders) if classes is None else _given_classes(root, classes, images)
    loose = [entry.path for entry in _entries(root) if entry.name.lower().endswith(_SUFFIXES) and not entry.is_dir()]
    if others := [file for files in folders.values() for file in files if not file.lower().endswith(_SUFFIXES)]:
        _warn(f"Left out {counted(len(others), 'file')} without an image extension: {some(others, 3)}.")
    if loose:
        _warn(f"Left out {counted(len(loose), 'image')} in no class's folder: {some(loose, 3)}.")
    listed = [images.get(name, []) for name in names]
    labels = np.repeat(np.arange(len(names), dtype=np.int32), list(map(len, listed)))
    return ImageFolder(
        classes=names, paths=[file for files in listed for file in files], labels=labels, transform=transform
    )


def _transform(size: int | tuple[int, int] | None, transform: Transform | None) -> Transform:
    if transform is not None:
        checks.function("transform", transform, "transform(image)")
        if size is not None:
            raise ValueError("Pass size or transform, and not both: transform alone decides an image's size.")
        return transform
    if size is None:
        return np.asarray
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return partial(ImageOps.fit, size=(checks.whole("size", width), checks.whole("size", height)))


def _decode(path: str) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {_MOST_PIXELS:,}")
            return _as_rgb(ImageOps.exif_transpose(image))
    except Exception as error:  # Pillow's decoders fail in many ways
        raise ValueError(
            f"Cannot read the image {printable(path)}: {error}. Replace the file, or remove it."
        ) from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its 32-bit pixels have no known range, so it must be saved with 8 or 16 bits")
        image = Image.fromarray(np.round(values / 257).astype(np.uint8))
    if image.has_transparency_data:  # the colours below transparent pixels are arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_NAMES]
    return sorted(shown, key=lambda entry: entry.name)


def _folders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    if (real := folder.resolve()) in above or len(above) >= _MOST_DEPTH:
        raise ValueError(f"{printable(folder)} links to a folder above it, or lies over {_MOST_DEPTH} folders deep.")
    for entry in _entries(folder):
        yield from _files(Path(entry.path), (*above, real)) if entry.is_dir() else [entry.path]


def _holds_splits(root: Path) -> bool:
    splits = [folder for folder in _folders(root) if folder.name.lower() in _SPLIT_NAMES and _folders(folder)]
    return len(splits) > 1 or (len(splits) == 1 and all(f.name.lower() in _SPLIT_NAMES for f in _folders(root)))


def _given_classes(root: Path, classes: Sequence[str], images: dict[str, list[str]]) -> list[str]:
    names = list(classes)
    if isinstance(classes, str) or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"classes must be a list of different folder names, got {classes!r:.120}.")
    if unknown := [repr(name) for name, files in images.items() if files and name not in names]:
        raise ValueError(f"{printable(root)} has folders that are not in classes: {some(unknown)}. Add or move them.")
    return names


def _warn_of_classes(root: Path, images: dict[str, list[str]]) -> None:
    if empty := [repr(name) for name, files in images.items() if not files]:
        _warn(f"These classes of {printable(root)} have no images, and keep their labels: {some(empty)}.")
    if len(images) == 1:
        _warn(f"{printable(root)} has one class, {some(images)}. If the classes lie inside it, pass that folder.")
    splits = _folders(root.parent) if root.name.lower() in _SPLIT_NAMES else []
    for other in (folder for folder in splits if folder.name.lower() in ("train", "training")):
        if differing := sorted({folder.name for folder in _folders(other)} ^ images.keys()):
            _warn(
                f"{printable(root)} and {printable(other)} do not both have the classes {some(map(repr, differing))}, "
                "so their labels may differ in meaning. Pass the training set's, as in classes=train.classes."
            )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)

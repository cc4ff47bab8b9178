"""Folders of images as data sets."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from nnxfit._base import checks
from nnxfit._base.files import PathLike, local_path
from nnxfit._base.text import counted, printable, some
from nnxfit.data._examples import Seeded
from nnxfit.data._image_files import SUFFIXES, decode

Transform = Callable[..., Image.Image | np.ndarray]  # of an image, and perhaps a generator

_SYSTEM_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"})
_SPLIT_NAMES = frozenset({"train", "training", "val", "valid", "validation", "test", "testing"})
_MOST_DEPTH = 16
_MOST_THREADS = 16
_IMAGES_READ_TWICE = 16


@dataclass(frozen=True, eq=False)
class ImageFolder(Seeded):
    """Examples `{"image": ..., "label": ...}`. A label is a position in `classes`, if the folder has labels."""

    classes: list[str]
    paths: list[str] = field(repr=False)
    labels: np.ndarray | None = field(repr=False)
    transform: Transform = field(repr=False)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return self._example(index, None)

    def __getitems__(self, indices: list[int]) -> list[dict[str, np.ndarray]]:
        return self.read(np.array(indices, int), [None] * len(indices))

    def read(self, indices: np.ndarray, seeds: Sequence[tuple[int, ...] | None]) -> list[dict[str, np.ndarray]]:
        # Pillow decodes and resizes outside Python's lock. A thread gets many images, since small ones are quick.
        parts = np.array_split(range(len(indices)), max(min(os.cpu_count() or 1, _MOST_THREADS, len(indices)), 1))
        with ThreadPoolExecutor(len(parts)) as pool:
            found = pool.map(lambda part: [self._example(indices[i], seeds[i]) for i in part], parts)
            return [example for part in found for example in part]

    def _example(self, index: int, seed: tuple[int, ...] | None) -> dict[str, np.ndarray]:
        image, extra = decode(self.paths[index]), self._generator_argument
        if extra is None:
            changed = self.transform(image)
        else:
            rng = np.random.default_rng(seed)
            changed = (
                self.transform(image, **{extra.name: rng})
                if extra.kind == extra.KEYWORD_ONLY
                else self.transform(image, rng)
            )
        example = {"image": np.asarray(changed)}
        return example if self.labels is None else example | {"label": self.labels[index]}

    @cached_property
    def _generator_argument(self) -> inspect.Parameter | None:
        """The transform's second argument, if it has no default."""
        try:
            _, *others = inspect.signature(self.transform).parameters.values()
        except ValueError:  # it has no signature to read
            return None
        named = (each for each in others if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        return next((each for each in named if each.default is each.empty), None)

    def warn_of_randomness(self, name: str, *, trains: bool) -> None:
        if self.transform is np.asarray or getattr(self.transform, "func", None) is ImageOps.fit:
            return
        rows = np.linspace(0, len(self) - 1, _IMAGES_READ_TWICE).astype(int)
        one, other = (self.read(rows, [(i, 0 if trains else n) for i in range(len(rows))]) for n in (0, 1))
        if all(np.array_equal(a["image"], b["image"], equal_nan=True) for a, b in zip(one, other, strict=True)):
            return
        _warn(
            f"The transform of {name} is random, and has no seed, so the run neither repeats nor resumes bit for bit. "
            "Write it as transform(image, rng), with no default, and draw from that NumPy generator."
            if trains
            else f"The transform of {name} is random, so its results are not those of the images as they are. Give "
            "only the training part that transform, with train.with_transform(...)."
        )

    def with_transform(self, transform: Transform) -> "ImageFolder":
        """The same examples with another transform."""
        return replace(self, transform=_transform(None, transform))

    def select(self, indices: Sequence[int] | np.ndarray) -> "ImageFolder":
        """The examples at these positions."""
        labels = None if self.labels is None else self.labels[np.asarray(indices, int)]
        return replace(self, paths=[self.paths[i] for i in indices], labels=labels)


def image_folder(
    path: PathLike,
    size: int | tuple[int, int] | None = None,
    *,
    transform: Transform | None = None,
    classes: Sequence[str] | None = None,
    labelled: bool = True,
) -> ImageFolder:
    """Opens a folder of images as a data set. Several threads decode the images when they are read.

    Args:
        path: a folder that has one subfolder for each class.
        size: one number for a square, or `(height, width)`. Each image is scaled to cover that size, and then cropped
            at its centre.
        transform: replaces `size`. A function from an upright RGB PIL image to an image or an array, such as the
            `preprocessing` of a pretrained model. Without `size` or `transform`, images keep their own sizes. A random
            one is `transform(image, rng)`, and gets a NumPy generator that follows from the run's seed and the epoch.
        classes: the class names in the order of their labels. None means the subfolders' names, sorted. For a
            validation folder, pass the training set's `classes`.
        labelled: False reads all images in the folder and below it, with no labels, for `predict`.

    Returns:
        Examples `{"image": uint8 (height, width, 3), "label": int32}`, with `len`, indexing, and the attributes
        `classes`, `paths` and `labels`. `with_transform(transform)` gives the same examples with another transform.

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
    if not labelled:
        if classes is not None:
            raise ValueError("An unlabelled folder has no classes. Leave classes out.")
        found = list(_files(root))
        _warn_of_other_files(found)
        if not (paths := [file for file in found if file.lower().endswith(SUFFIXES)]):
            raise ValueError(f"{printable(root)} has no file that ends in {some(SUFFIXES, len(SUFFIXES))}.")
        return ImageFolder(classes=[], paths=paths, labels=None, transform=transform)
    folders = {folder.name: list(_files(folder)) for folder in _folders(root)}
    images = {name: [file for file in files if file.lower().endswith(SUFFIXES)] for name, files in folders.items()}
    if not any(images.values()):
        raise ValueError(
            f"{printable(root)} has no folder with images in it. Expected a folder for each class, as in "
            f"{printable(root.name)}/cat/1.jpg, and files that end in {some(SUFFIXES, len(SUFFIXES))}. For a folder "
            "without classes, pass labelled=False."
        )
    if classes is None and _holds_splits(root):
        raise ValueError(
            f"{printable(root)} holds the splits {list(folders)}. Pick one of those folders. If they are classes, "
            f"pass classes={list(folders)}."
        )
    if classes is None:
        _warn_of_classes(root, images)
    names = list(folders) if classes is None else _given_classes(root, classes, images)
    loose = [entry.path for entry in _entries(root) if entry.name.lower().endswith(SUFFIXES) and not entry.is_dir()]
    _warn_of_other_files([file for files in folders.values() for file in files])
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
    known = set(names)
    if unknown := [repr(name) for name, files in images.items() if files and name not in known]:
        raise ValueError(f"{printable(root)} has folders that are not in classes: {some(unknown)}. Add or move them.")
    return names


def _warn_of_other_files(files: list[str]) -> None:
    if others := [file for file in files if not file.lower().endswith(SUFFIXES)]:
        _warn(f"Left out {counted(len(others), 'file')} without an image extension: {some(others, 3)}.")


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

"""Batching, splitting, data set readers and augmentation."""

from nnxfit.data._augment import mirror, mixup, random_resized_crop, shift
from nnxfit.data._batches import Batches
from nnxfit.data._datasets import load, read_idx
from nnxfit.data._images import image_folder
from nnxfit.data._shares import own_share, same_everywhere
from nnxfit.data._split import split
from nnxfit.data._tokenize import tokenize

__all__ = [
    "Batches",
    "image_folder",
    "load",
    "mirror",
    "mixup",
    "own_share",
    "random_resized_crop",
    "read_idx",
    "same_everywhere",
    "shift",
    "split",
    "tokenize",
]

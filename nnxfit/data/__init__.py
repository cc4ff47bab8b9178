"""Batching, data set readers and augmentation."""

from nnxfit.data._augment import mirror, shift
from nnxfit.data._batches import Batches
from nnxfit.data._idx import read_idx
from nnxfit.data._tfds import load

__all__ = ["Batches", "load", "mirror", "read_idx", "shift"]

"""How PyTorch names and lays out the arrays of a layer, in both directions."""

import math
from typing import NamedTuple

import numpy as np
from flax import nnx

from nnxfit._types import Shape

PYTORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}
OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # of LayerNorm's arrays, in files that came from TensorFlow


class Conversion(NamedTuple):
    """Between one of our arrays and PyTorch's.

    Attributes:
        shape: ours.
        merged: ours, with the axes that PyTorch has as one merged, such as attention's heads and their width.
        order: for each axis of `merged`, which of PyTorch's axes it is.
        flipped: those of PyTorch's axes that run the other way.
    """

    shape: Shape
    merged: Shape
    order: tuple[int, ...]
    flipped: tuple[int, ...] = ()

    @staticmethod
    def none(shape: Shape) -> "Conversion":
        return Conversion(shape, shape, tuple(range(len(shape))))

    @property
    def saved_shape(self) -> Shape:
        return tuple(self.merged[axis] for axis in np.argsort(self.order))

    def to_ours(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array, self.flipped).transpose(self.order).reshape(self.shape)

    def to_saved(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array.reshape(self.merged).transpose(np.argsort(self.order)), self.flipped)


def conversion(layer: nnx.Module | None, name: str, shape: Shape) -> Conversion | None:
    """None for an array that has the same layout in both, or that PyTorch has no layout for, as a stack has."""
    if isinstance(layer, nnx.Linear | nnx.LinearGeneral):
        inputs, outputs = np.size(layer.in_features), np.size(layer.out_features)
        if name == "kernel" and len(shape) == inputs + outputs:
            return Conversion(shape, (math.prod(shape[:inputs]), math.prod(shape[inputs:])), (1, 0))
        if name == "bias" and len(shape) == outputs:
            return Conversion(shape, (math.prod(shape),), (0,))
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose) and name == "kernel":
        window = tuple(range(2, len(shape)))
        if isinstance(layer, nnx.ConvTranspose) and not layer.transpose_kernel:
            return Conversion(shape, shape, (*window, 0, 1), window)
        return Conversion(shape, shape, (*window, 1, 0))
    return None

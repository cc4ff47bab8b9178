"""The examples that an audit is about."""

import numpy as np
from flax import nnx

from nnxfit._steps.fields import CallReader
from nnxfit._types import Data, PyTree


def inputs_and_labels(data: Data) -> tuple[PyTree, np.ndarray]:
    """Whole arrays, read as they are for a model of one input. Each shadow model is built only later."""
    batch = CallReader(nnx.Sequential(lambda inputs: inputs)).whole_set(data)
    return batch.inputs["inputs"], batch.labels

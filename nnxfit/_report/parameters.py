"""A model's parameters, counted and tabulated."""

import numpy as np
from flax import nnx

from nnxfit._base import checks, devices, text
from nnxfit._base.graph import by_path, name_of


def count_parameters(model: nnx.Module, only: nnx.filterlib.Filter = nnx.Param) -> int:
    return sum(int(np.size(array)) for array in by_path(nnx.state(model, only)).values())


def parameter_table(model: nnx.Module, only: nnx.filterlib.Filter = nnx.Param) -> str:
    """Lists the model's arrays, with the path, shape, count, mean and standard deviation of each.

    Args:
        model: any NNX module.
        only: an NNX filter that picks the arrays.

    Returns:
        The table, as text.

    >>> from nnxfit import parameter_table
    >>> print(parameter_table(nnx.Linear(2, 3, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))))
    path    shape   count  mean    deviation
    ------  ------  -----  ------  ---------
    bias    (3,)    3      0.0000  0.0000
    kernel  (2, 3)  6      1.0000  0.0000
    total           9
    """
    checks.model(model, "parameter_table(model)")
    rows = []
    for path, array in by_path(nnx.state(model, nnx.All(only, nnx.Not(nnx.RngKey)))).items():
        values = devices.to_host([array])[0].astype(np.float64)
        moments = [text.number(values.mean()), text.number(values.std())] if values.size else ["", ""]
        rows.append([name_of(path), values.shape, f"{values.size:,}", *moments])
    rows.append(["total", "", f"{count_parameters(model, only):,}", "", ""])
    return text.table(["path", "shape", "count", "mean", "deviation"], rows)

"""Aliases for the types that Python's annotations cannot express exactly."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

# Arrays, alone or nested in tuples and dicts.
PyTree: TypeAlias = Any
# A data set in any of the forms that docs/data.md lists.
Data: TypeAlias = Any
# What a data set holds or yields, before it is converted: whole arrays, a batch or an example.
RawItem: TypeAlias = Any
Json: TypeAlias = Any  # what `json` can write
Shape: TypeAlias = tuple[int, ...]
Metric: TypeAlias = Any  # a float, or an array or a list of them
# One array of a state: a JAX or NumPy array, a tracer, a Python number, or only a shape and a dtype.
Leaf: TypeAlias = Any
# NNX objects, alone or in tuples and dicts. Users read attributes of their own classes, so any attribute is allowed.
Node: TypeAlias = Any

if TYPE_CHECKING:
    from flax.nnx import Optimizer
else:  # the `nnxfit` command imports this module, and must not wait for JAX
    Optimizer = Any
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]

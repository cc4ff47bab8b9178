"""Finding things in an optimizer's state, and the weights that they belong to."""

from typing import TypeVar

import jax
from flax import nnx

from nnxfit._base.graph import Graph, KeyPath
from nnxfit._types import Leaf

T = TypeVar("T")


def states_of_type(optimizer: nnx.Optimizer, kind: type[T]) -> list[T]:
    """The states of one type within an optimizer's, holding plain arrays."""
    found = jax.tree.leaves(optimizer.opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [nnx.as_pure(state) for state in found if isinstance(state, kind)]


def owner(model: nnx.Module, weights: dict[KeyPath, Leaf]) -> tuple[nnx.Module, Graph]:
    """The module that has weights of these paths and shapes: the model, or else one part of it."""
    matches = []
    for _, module in [((), model), *nnx.iter_modules(model)]:
        graph = Graph(module)
        shapes = {path: jax.numpy.shape(array) for path, array in zip(graph.paths, graph.arrays, strict=True)}
        if all(shapes.get(path) == weight.shape for path, weight in weights.items()):
            if module is model:
                return module, graph
            matches.append((module, graph))
    if len(matches) != 1:
        raise ValueError(
            f"Cannot tell which weights the optimizer trains: they fit {len(matches)} parts of the model. "
            "Build it on the whole model and pick the part with wrt=, as in "
            "nnx.Optimizer(model, tx, wrt=nnx.All(nnx.Param, nnx.PathContains('generator')))."
        )
    return matches[0]


def replace_weights(module: nnx.Module, graph: Graph, weights: dict[KeyPath, Leaf]) -> None:
    pairs = zip(graph.paths, graph.arrays, strict=True)
    graph.write(module, [weights[path].astype(old.dtype) if path in weights else old for path, old in pairs])

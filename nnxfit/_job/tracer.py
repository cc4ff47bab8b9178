"""Looking at what the user's code does with the model, without computing anything."""

from collections.abc import Callable
from functools import cached_property

import jax
import jax.numpy as jnp
from flax import nnx

from nnxfit._base.graph import Graph, eval_graph, types_of, without_sown
from nnxfit._engine.layout import Layout
from nnxfit._steps.clock import Clock
from nnxfit._types import PyTree
from nnxfit.data._fields import spec_of


class Tracer:
    """Traces functions of a copy of the model, on the mesh that the job will run on."""

    def __init__(self, model: nnx.Module, layout: Layout, set_train_mode: Callable[[nnx.Module], None]) -> None:
        self._model, self.layout, self._set_train_mode = model, layout, set_train_mode

    def graph(self, *, training: bool) -> Graph:
        return self._train_graph if training else self._eval_graph

    def output_types(self, fn: Callable[[nnx.Module, PyTree], PyTree], batch: PyTree, *, training: bool) -> PyTree:
        """The types of the arrays that `fn(model, batch)` returns, for a batch on the host."""
        graph, types = self.graph(training=training), spec_of(batch).types()
        with self.layout.active():
            if not jax.config.jax_disable_jit:
                return graph.trace(fn, types)[1]
            # Code that is being debugged may need real values.
            batch = jax.tree.map(lambda x, t: jnp.asarray(x, t.dtype), batch, types)
            return types_of(graph.apply(fn, graph.arrays, batch))

    @cached_property
    def _eval_graph(self) -> Graph:
        return eval_graph(self._model)

    @cached_property
    def _train_graph(self) -> Graph:
        model = without_sown(self._model)
        self._set_train_mode(model)
        return Graph(model)


def some_clock() -> Clock:
    """A moment in the middle of a run, when any weight that grows or fades with the clock is above 0."""
    return Clock(jnp.int32(1), jnp.int32(1), jnp.float32(0.5), jax.random.key(0))


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types_of(tree))

"""What a job has to go by: its data sets, and traces of the user's code."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.graph import Graph, eval_graph, types_of, with_values, without_sown
from nnxfit._compiler import jaxprs
from nnxfit._engine.layout import Layout
from nnxfit._steps.clock import Clock
from nnxfit._types import PyTree
from nnxfit.data._fields import count_examples, label_key, spec_of
from nnxfit.data._source import Source
from nnxfit.data._stream import Stream

_EXAMPLES_READ_AHEAD = 10_000


class Use(NamedTuple):
    """A data set, and what the job does with it."""

    source: Source
    trains: bool
    max_batches: int | None = None
    augmented: PyTree = None  # the first batch after `augment`
    key: Hashable = 1  # of the labels in `first`. They are the second field of a `Batch`.

    @property
    def first(self) -> PyTree:
        """The first batch, as the step gets it."""
        return self.source.first if self.augmented is None else self.augmented

    def at_hand(self) -> Iterator[PyTree]:
        """The batches that are cheap to read: all if in memory, many if the set is indexable, or a stream's first."""
        if self.source.in_memory:
            return self.source.read_through()
        if isinstance(self.source, Stream):
            return iter([self.source.first])
        most = -(-_EXAMPLES_READ_AHEAD // count_examples(self.source.first))
        return itertools.islice(self.source.read_through(), min(most, self.max_batches or most))

    def as_stepped(self) -> Iterator[PyTree]:
        """The batches at hand that are known as the step gets them."""
        return self.at_hand() if self.augmented is None else iter([self.augmented])

    def in_memory(self) -> Iterator[PyTree]:
        return self.source.read_through() if self.source.in_memory else iter([self.source.first])

    def in_full(self) -> Iterator[PyTree]:
        """Every batch that is scored. Of a training set, the batches in memory."""
        source = self.source
        if source.rereadable and not self.trains:
            return itertools.islice(source.read_through(), None if source.arrays is not None else self.max_batches)
        return self.in_memory() if source.in_memory or not self.trains else iter(())

    def labels(self, batches: Iterable[PyTree]) -> Iterator[PyTree]:
        """The labels in batches of the source. Mixing would hide what they are, so `augment` counts only by shape."""
        key, task = self.key, self.source.reader.task
        if self.augmented is not None:
            key = label_key(self.source.first, task and task.labels, by_exclusion=True)
            if key is None or _shapes(self.source.first[key]) != _shapes(self.augmented[self.key]):
                return iter([self.augmented[self.key]])
        return (batch[key] for batch in batches)


def by_form(uses: Sequence[Use]) -> list[list[Use]]:
    """Groups of data sets whose batches differ only in their number of examples and their dtypes."""
    groups: dict[Hashable, list[Use]] = {}
    for use in uses:
        spec = spec_of(use.first)
        groups.setdefault((spec.treedef, *(shape[1:] for shape in spec.shapes)), []).append(use)
    return list(groups.values())


class Traced(NamedTuple):
    """The types of the arrays that a function returns."""

    types: PyTree
    sigmoids: Sequence[jax.ShapeDtypeStruct] = ()  # those of them that come out of a sigmoid

    def is_sigmoid(self, output: PyTree) -> bool:
        return any(output is each for each in self.sigmoids)


class Tracer:
    """Traces functions of a copy of the model, on the mesh that the job will run on."""

    def __init__(self, model: nnx.Module, layout: Layout, set_train_mode: Callable[[nnx.Module], None]) -> None:
        self._model, self.layout, self._set_train_mode = model, layout, set_train_mode

    def graph(self, *, training: bool) -> Graph:
        return self._train_graph if training else self._eval_graph

    def trace(self, fn: Callable[[nnx.Module, PyTree], PyTree], use: Use) -> Traced:
        """`fn(model, batch)` for the first batch."""
        graph, types = self.graph(training=use.trains), spec_of(use.first).types()

        def knowing_values(model: nnx.Module, batch: PyTree) -> PyTree:
            with with_values(batch, use.first):
                return fn(model, batch)

        with self.layout.active():
            if jax.config.jax_disable_jit:  # code that is being debugged may need real values
                batch = jax.tree.map(lambda x, t: jnp.asarray(x, t.dtype), use.first, types)
                return Traced(types_of(graph.apply(fn, graph.arrays, batch)))
            program, outputs = graph.trace(knowing_values, types)
        return Traced(outputs, list(itertools.compress(jax.tree.leaves(outputs), jaxprs.sigmoids(program))))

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


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(np.shape, tree)

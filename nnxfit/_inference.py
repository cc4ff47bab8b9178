"""Using a model: scores and predictions, on the same engine and devices as training."""

from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from nnxfit._base import checks, devices
from nnxfit._base.graph import Arrays, Graph, eval_graph, require_concrete, with_values
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._base.task import Kind, Task, as_task
from nnxfit._engine.inference import Moment, Scorer, outputs
from nnxfit._engine.layout import BatchAxis, Layout
from nnxfit._engine.runner import FastRunner, Runner, why_not_fast
from nnxfit._job.declared import Declaration
from nnxfit._job.fields import CallReader, InputsReader
from nnxfit._job.job import Planner, Scored
from nnxfit._types import Data, Metric, Node, PyTree
from nnxfit.data._open import open_source


def evaluate(
    model: nnx.Module,
    data: Data,
    eval_step: Callable[..., PyTree] | None = None,
    *,
    batch_size: int | None = None,
    max_batches: int | None = None,
    loss_fn: Callable[..., PyTree] | None = None,
    mesh: Mesh | None = None,
    batch_axis: BatchAxis = None,
    task: Task | Kind | None = None,
) -> dict[str, Metric]:
    """Computes metrics over a whole data set, with the model in eval mode. The model is not changed.

    Args:
        model: any NNX module.
        data: the data set, in any form that `fit` accepts.
        eval_step: `eval_step(model, batch)` as for `fit`, or an `objective(model, batch, clock)`. An objective's clock
            has step 0, epoch 1 and progress 1. None gives "loss", and also "accuracy" if the labels are classes.
        batch_size: as for `fit`.
        max_batches: evaluates only this many batches from the start. None means all.
        loss_fn: as for `fit`. None means the task's default loss. It cannot be combined with `eval_step`.
        mesh: the devices to run on, as for `fit`.
        batch_axis: the mesh axis that splits each batch, as for `fit`.
        task: as for `fit`.

    Returns:
        The value of each metric, by name.

    >>> from nnxfit import evaluate
    >>> model = nnx.Sequential(nnx.identity)  # its inputs are its logits
    >>> evaluate(model, (np.eye(4), np.array([0, 1, 2, 0])))["accuracy"]
    0.75
    """
    checks.model(model, "evaluate(model, data)")
    if max_batches is not None:
        max_batches = checks.whole("max_batches", max_batches)
    if eval_step is not None:
        checks.function("eval_step", eval_step, "eval_step(model, batch)")
    if loss_fn is not None:
        checks.function("loss_fn", loss_fn, "loss_fn(outputs, labels)")
        if eval_step is not None:
            raise ValueError("Pass eval_step or loss_fn, and not both: eval_step alone decides what is scored.")
    graph, state, layout = _placed(model, mesh, batch_axis)
    planner = Planner(model, layout, batch_size, Declaration.of(model, as_task(task)))
    job = planner.describe(None, [Scored(data, "data", eval_step, max_batches)], loss_fn)
    ((source, step, check),) = job.scoring
    scorer = Scorer(source, (Runner if why_not_fast() else FastRunner)(step, check, layout, Stopwatch()), max_batches)
    scorer.prepare(graph, state)
    return scorer(graph, state, Moment())


def predict(
    model: nnx.Module,
    inputs: Data,
    *,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    batch_axis: BatchAxis = None,
    fn: Callable[[Node, PyTree], PyTree] | None = None,
) -> PyTree:
    """Runs the model in eval mode on all the inputs, one batch at a time.

    Args:
        model: any NNX module. It is not changed.
        inputs: the model's inputs alone, or any form of data that `fit` accepts. Labels are ignored.
        batch_size: as for `fit`.
        mesh: the devices to run on, as for `fit`.
        batch_axis: the mesh axis that splits each batch, as for `fit`.
        fn: `fn(model, inputs)` runs in place of the model's call, as in `lambda model, x: model.features(x)`. It gets a
            dict without its labels and weights, or the array itself if only one is left. Of a pair, it gets the first.

    Returns:
        The outputs, as NumPy arrays in the order of the inputs.

    >>> from nnxfit import predict
    >>> predict(nnx.Sequential(jnp.square), np.arange(4.0), batch_size=2).tolist()
    [0.0, 1.0, 4.0, 9.0]
    """
    checks.model(model, "predict(model, inputs)")
    graph, state, layout = _placed(model, mesh, batch_axis)
    task = Task("other", labels=getattr(Declaration.of(model, None).task, "labels", None))
    if fn is not None:
        checks.function("fn", fn, "fn(model, inputs)")
    reader = (
        InputsReader(model, task) if fn else CallReader(model, task=task, needs_labels=False, on_mesh=layout.active)
    )
    source = open_source(inputs, "inputs", batch_size, reader, whole=True)
    if source.endless:
        raise ValueError("inputs never ends. Remove its .repeat().")

    def call(model: nnx.Module, inputs: dict[str, PyTree], key: jax.Array, *, training: bool) -> PyTree:
        with with_values(inputs, source.first.inputs):
            return (
                fn(model, *inputs.values())
                if fn
                else cast(CallReader, reader).call(model, inputs, key, training=training)
            )

    return _joined(list(outputs(graph, state, call, source, layout)))


def _joined(batches: list[PyTree]) -> PyTree:
    rows = dict.fromkeys(str(jax.tree.map(lambda output: output.shape[1:], batch)) for batch in batches)
    if len(rows) > 1:
        raise ValueError(
            f"predict cannot join the batches' outputs into one array, since an example's output has the shape "
            f"{' in one batch and '.join(list(rows)[:2])} in another. Pad the inputs to one length, or call predict "
            "on each batch."
        )
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def _placed(model: nnx.Module, mesh: Mesh | None, batch_axis: BatchAxis) -> tuple[Graph, Arrays, Layout]:
    graph = eval_graph(model)
    require_concrete(graph)
    layout = Layout(mesh, graph.arrays, batch_axis)
    return graph, devices.place(graph.arrays, layout.shardings(graph)), layout

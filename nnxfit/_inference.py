"""Using a model: scores and predictions, on the same engine and devices as training."""

from collections.abc import Callable

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from nnxfit._base import checks, devices
from nnxfit._base.graph import Arrays, Graph, eval_graph, require_concrete
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._base.types import Data, PyTree
from nnxfit._engine.axes import BatchAxis
from nnxfit._engine.fast_runner import FastRunner, why_not_fast
from nnxfit._engine.layout import Layout
from nnxfit._engine.predictor import outputs
from nnxfit._engine.runner import Runner
from nnxfit._engine.scorer import Moment, Scorer
from nnxfit._job.job import Planner, Scored
from nnxfit._steps.fields import CallReader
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
) -> dict[str, float]:
    """Whole-set metrics of the model in eval mode. The model is not changed.

    Args:
        data: any form that `fit` takes.
        eval_step: `eval_step(model, batch)` as for `fit`, or an `objective(model, batch, clock)`, whose clock is at
            step 0 of epoch 1 with a progress of 1. None gives "loss", and "accuracy" where the labels are classes.
        batch_size: as for `fit`.
        max_batches: scores only the first batches.
        loss_fn: as for `fit`, in the place of `eval_step`. None means cross-entropy.
        mesh, batch_axis: as for `fit`.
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
    job = Planner(model, layout, batch_size).describe(None, [Scored(data, "data", eval_step, max_batches)], loss_fn)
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
) -> PyTree:
    """The outputs of the model in eval mode, as NumPy arrays in the order of the inputs.

    Args:
        inputs: the inputs that `fit` took, alone or in any form of data. Labels are ignored.
        batch_size, mesh, batch_axis: as for `fit`.
    """
    checks.model(model, "predict(model, inputs)")
    graph, state, layout = _placed(model, mesh, batch_axis)
    reader = CallReader(model, needs_labels=False, on_mesh=layout.active)
    source = open_source(inputs, "inputs", batch_size, reader, whole=True)
    if source.endless:
        raise ValueError("inputs never ends. Remove its .repeat().")
    return _joined(list(outputs(graph, state, reader.call, source, layout)))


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

"""Using a model: scores and predictions, on the same engine and devices as training."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnxfit._base import checks, devices
from nnxfit._base.graph import Arrays, Graph, eval_graph, require_concrete
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._engine.layout import Layout
from nnxfit._engine.predictor import outputs
from nnxfit._engine.runner import Runner
from nnxfit._engine.scorer import Moment, Scorer
from nnxfit._steps.scoring import plan_scoring
from nnxfit.data._fields import inputs_only
from nnxfit.data._sources import open_source


def evaluate(
    model: nnx.Module,
    data: Any,
    eval_step: Callable[[Any, Any], Any] | None = None,
    *,
    batch_size: int | None = None,
    max_batches: int | None = None,
) -> dict[str, float]:
    """Whole-set metrics of the model in eval mode. The model is not changed.

    Args:
        data: any form that `fit` takes.
        eval_step: as for `fit`. None gives "accuracy" and the cross-entropy as "loss".
        batch_size: as for `fit`.
        max_batches: scores only the first batches.
    """
    checks.model(model, "evaluate(model, data)")
    if max_batches is not None:
        max_batches = checks.whole("max_batches", max_batches)
    if eval_step is not None:
        checks.function("eval_step", eval_step, "eval_step(model, batch)")
    source, step, check = plan_scoring(data, "data", batch_size, eval_step)
    graph, state, layout = _placed(model)
    scorer = Scorer(source, Runner(step, layout, Stopwatch(), trains=False, check=check), max_batches)
    scorer.prepare(graph, state)
    return scorer(graph, state, Moment())


def predict(model: nnx.Module, inputs: Any, *, batch_size: int | None = None) -> Any:
    """The outputs of the model in eval mode, as NumPy arrays in the order of the inputs.

    Args:
        inputs: an array, or any form of data that `fit` takes. Labels are ignored. Of a tuple, the first
            element is the input, so a model that takes a tuple gets `((a, b),)`.
        batch_size: as for `fit`.
    """
    checks.model(model, "predict(model, inputs)")
    source = open_source(inputs, "inputs", batch_size, lambda batch: (inputs_only(batch),), whole=True)
    if source.endless:
        raise ValueError("inputs never ends. Remove its .repeat().")
    graph, state, layout = _placed(model)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs(graph, state, source, layout))


def _placed(model: nnx.Module) -> tuple[Graph, Arrays, Layout]:
    graph = eval_graph(model)
    require_concrete(graph)
    layout = Layout(None, graph.arrays)
    return graph, devices.place(graph.arrays, layout.shardings(graph)), layout

"""What the user's own objective or `eval_step` computes, as far as the job must know it."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.graph import Graph
from nnxfit._compiler import jaxprs
from nnxfit._job.next_token import TOKENS, warn_of_own_step
from nnxfit._job.probe import compile_apart, rows_to_try
from nnxfit._job.tasks import OwnLoss, Use, try_loss
from nnxfit._job.tracer import Tracer, some_clock, zeros_like
from nnxfit._steps import defaults
from nnxfit._steps.gradient import Objective
from nnxfit._steps.objective import label_key
from nnxfit._steps.readings import Mean, loss_and_metrics, scalar_loss
from nnxfit._steps.spy import noting_calls
from nnxfit._types import PyTree
from nnxfit.data._fields import spec_of
from nnxfit.data._source import Source

EvalStep = Callable[..., PyTree]

_WILD = 1e6


class Classifier(NamedTuple):
    """An objective whose first `model(...)` gives logits for the batch's labels."""

    loss: OwnLoss
    key: Hashable  # of the labels in a batch
    # False if the objective scales, augments or masks the data, since its outputs might then not fit the labels.
    has_accuracy: bool


def is_objective(function: EvalStep) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # it has no signature to read
        return False
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 3


def find_classifier(
    tracer: Tracer, objective: Objective, uses: Sequence[Use], *, wants_accuracy: bool
) -> Classifier | None:
    """The objective as a `Classifier`, or None if it is not one. The batches of all `uses` have the same structure."""
    source, training = uses[-1].source, uses[-1].trains
    if (key := label_key(source.first)) is None or not isinstance(source.first[key], np.ndarray):
        return None
    plain: list[bool] = []
    gets_tokens: list[bool] = []

    def first_outputs(model: nnx.Module, batch: PyTree) -> PyTree:
        with noting_calls(model) as calls:
            objective(model, batch, some_clock())
        inputs = [field for field in jax.tree.leaves(batch) if field is not batch[key]]
        plain.extend(len(inputs) == len(c.arguments) == 1 and c.arguments[0] is inputs[0] for c in calls[:1])
        tokens = batch.get(TOKENS) if isinstance(batch, Mapping) else None
        gets_tokens.extend(x is tokens for c in calls[:1] for x in jax.tree.leaves((c.arguments, c.named)))
        return calls[0].outputs if calls else None

    outputs = tracer.output_types(first_outputs, source.first, training=training)
    if not getattr(outputs, "shape", ()):
        return None
    batch = spec_of(source.first).resized(rows_to_try(outputs)).types()

    def loss(outputs: jax.Array, labels: jax.Array) -> jax.Array:
        ones = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), batch)  # so that masks and weights let all through
        given = {**ones, key: labels} if isinstance(ones, Mapping) else _with_second(ones, labels)
        result = _given_outputs(tracer.graph(training=training), outputs, objective, given, some_clock())
        return scalar_loss(loss_and_metrics(result)[0])

    own = try_loss(loss, outputs, uses, lambda batch: batch[key], wants_accuracy=wants_accuracy)
    if own.task and own.aligns and any(gets_tokens):
        for use in uses:
            warn_of_own_step(use, "the objective does not shift them", own.task.left_out)
    has_accuracy = own.task is not None and own.task.form in ("index", "one-hot") and len(outputs.shape) == 2
    return Classifier(own, key, has_accuracy and plain[0])


def name_of_bare_value(tracer: Tracer, eval_step: EvalStep, source: Source, *, wants_accuracy: bool) -> str:
    """The name for what `eval_step` returns, if that is not a dict: "accuracy", unless it behaves as a loss."""
    graph, batch = tracer.graph(training=False), spec_of(source.first).types()
    noted: list[PyTree] = []

    def bare_value(model: nnx.Module, batch: PyTree) -> jax.Array | None:
        with noting_calls(model) as calls:
            value = eval_step(model, batch)
        noted.extend(jax.tree.map(jax.typeof, call.outputs) for call in calls[:1])
        return scalar_loss(value) if isinstance(value, Mean | jax.Array) else None

    try:
        with tracer.layout.active():
            program, value = (None, None) if eval_step is defaults.eval_step else graph.trace(bare_value, batch)
    except Exception:  # a real mistake is raised when the step itself is traced
        return "accuracy"
    weights = [i < len(graph.arrays) for i in range(len(graph.arrays) + len(jax.tree.leaves(batch)))]
    # An accuracy counts decisions, so a comparison or a rounding lies between it and the weights.
    if value is None or not jaxprs.are_known() or not jaxprs.varies_smoothly(program, weights)[0]:
        return "accuracy"
    if noted and not wants_accuracy and _grows_with_wild_outputs(graph, eval_step, noted[0], source.first):
        source.reader.warn_once(
            "eval_step returns a bare number that behaves as a loss, so it is named 'loss', and lower is better. "
            "To name it yourself, return a dict, such as {'loss': value}."
        )
        return "loss"
    source.reader.warn_once(
        "eval_step returns a bare number that is not an accuracy. It is still named 'accuracy', and higher is "
        "better. If it is a loss, return {'loss': value}. If not, return a dict with its name."
    )
    return "accuracy"


def _grows_with_wild_outputs(graph: Graph, eval_step: EvalStep, outputs: PyTree, batch: PyTree) -> bool:
    def value(scale: jax.Array, batch: PyTree) -> jax.Array:
        def made_up(kind: jax.ShapeDtypeStruct) -> jax.Array:
            return (0.25 + scale * jnp.sin(1.0 + jnp.arange(kind.size)).reshape(kind.shape)).astype(kind.dtype)

        return scalar_loss(_given_outputs(graph, jax.tree.map(made_up, outputs), eval_step, batch))

    types = spec_of(batch).types()
    if (program := compile_apart(value, jax.ShapeDtypeStruct((), np.float32), types)) is None:
        return False
    batch = jax.tree.map(lambda x, kind: np.asarray(x, kind.dtype), batch, types)
    tame, *wild = (program[0](np.float32(scale), batch) for scale in (0, _WILD, -_WILD))
    return all(each > tame + 1 for each in wild)


def _given_outputs(graph: Graph, outputs: PyTree, step: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """What a step returns if the model's first call gives `outputs`. The weights are zeros, so that none is copied."""
    model = graph.merge(zeros_like(graph.arrays))
    with noting_calls(model, outputs):
        return step(model, *arguments)


def _with_second(fields: tuple[PyTree, ...], second: PyTree) -> tuple[PyTree, ...]:
    changed = (fields[0], second, *fields[2:])
    return type(fields)(*changed) if hasattr(fields, "_fields") else changed

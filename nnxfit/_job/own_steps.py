"""What the user's own objective or `eval_step` computes, as far as the job must know it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.graph import Graph, types_of
from nnxfit._base.task import PADDING, Task
from nnxfit._compiler import jaxprs, means
from nnxfit._engine.layout import Check
from nnxfit._job import declared, defaults
from nnxfit._job.declared import Declaration
from nnxfit._job.fields import missing_labels
from nnxfit._job.inferred import Trial, try_loss, warn_of_scores
from nnxfit._job.labels import warn_if_none_counts
from nnxfit._job.next_token import warn_of_own_step
from nnxfit._job.probe import compile_apart, rows_to_try
from nnxfit._job.uses import Tracer, Use, by_form, some_clock
from nnxfit._steps.classes import Convention, Head, convention, label_form
from nnxfit._steps.complete import Step, for_scoring
from nnxfit._steps.gradient import GradientStep
from nnxfit._steps.objective import Objective, noting_calls, parameters_of, refuse_a_loss
from nnxfit._steps.readings import Mean, as_mean, logits_in, loss_and_metrics, scalar_loss, tracing_a_step
from nnxfit._types import PyTree
from nnxfit.data._fields import SEGMENTS, TOKENS, count_examples, is_packed, label_key, spec_of
from nnxfit.data._source import Source

EvalStep = Callable[..., PyTree]

_WILD = 1e6


class Classifier(NamedTuple):
    """An objective that returns logits for the batch's labels, or whose first `model(...)` gives them."""

    trial: Trial
    key: Hashable  # of the labels in a batch
    # False if the objective scales, augments or masks the data, since its outputs might then not fit the labels.
    has_accuracy: bool


class OwnScore(NamedTuple):
    """What the trace of an `eval_step(model, batch)` shows."""

    is_objective: bool = False  # whether it takes a clock or rngs, or returns a pair
    bare_name: str = "accuracy"  # for what it returns, if that is not a dict
    gives_probabilities: bool = False


@dataclass(frozen=True, kw_only=True)
class OwnStep:
    """What is known of a data set that goes to the user's own code. `score` is its eval step, if it is scored."""

    head: Head | None = None
    check: Check | None = None
    score: Step | None = None


def describe(
    tracer: Tracer, said: Declaration, functions: Sequence[tuple[Use, EvalStep | None]], trained_head: Head | None
) -> dict[Source, OwnStep]:
    """Describes each data set, given its objective or `eval_step`. A `train_step` of the user's is given as None.

    Args:
        trained_head: that of the training set, if it goes to a default step.
    """
    task, scores, objectives = said.task, dict[Source, OwnScore](), dict[int, tuple[Objective, list[Use]]]()
    with convention(Convention.of(task, None)):
        for use, function in functions:
            if task and task.labels is not None and label_key(use.first, task.labels) is None:
                raise missing_labels(task.labels, use.first)
            if function is None:
                continue
            if is_packed(use.first):
                _warn_of_unused_segments(tracer, function, use)
            objective = function if isinstance(function, Objective) else None
            key = id(objective.function if objective else function)  # since a callable may not be hashable
            if not (
                objective or key in objectives or (found := _read_eval_step(tracer, function, use, said)).is_objective
            ):
                scores[use.source] = found
            else:
                objectives.setdefault(key, (objective or Objective(function), []))[1].append(use)
        described: dict[Source, OwnStep] = {}
        for objective, uses in objectives.values():
            for group in by_form(uses):
                classifier = _find_classifier(tracer, objective, group, said)
                described |= {use.source: _of_objective(tracer, objective, use, classifier, task) for use in group}

    for use, function in functions:
        if use.source not in described and not (task and function is defaults.eval_step):
            _warn_of_unshifted(use, task)
        described.setdefault(use.source, OwnStep())
        if use.trains:
            trained_head = described[use.source].head
            _warn_if_all_padding(use, label_key(use.first, task and task.labels))
        if function and (found_score := scores.get(use.source)):
            known = Convention.of(task, trained_head)
            known = known._replace(
                are_probabilities=known.are_probabilities or (found_score.gives_probabilities and not task)
            )
            described[use.source] = OwnStep(
                score=for_scoring(partial(_without_clock, function), known, found_score.bare_name)
            )
    return described


def _of_objective(
    tracer: Tracer, objective: Objective, use: Use, found: Classifier | None, task: Task | None
) -> OwnStep:
    if found is None:
        _warn_of_unshifted(use, task)
    trial, key, has_accuracy = found or Classifier(Trial(), None, has_accuracy=False)
    known = Convention.of(task, trial.head)
    if not use.trains and not task:
        with convention(known):
            obstacle = _obstacle(tracer, objective, use) if use.source.steps != 1 else None
        warn_of_scores(use.source.reader, "the objective", trial.doubt * has_accuracy, obstacle)
    may_be_masked = len(jax.tree.leaves(use.first)) > 2  # a further field may hide any label
    return OwnStep(
        head=trial.head,
        check=None if may_be_masked or not found else lambda batch: trial.warn_of_strays(batch[key], use.source.reader),
        score=for_scoring(
            partial(
                Objective(objective.function, training=False).score, labels=key if has_accuracy and trial.head else None
            ),
            known,
        ),
    )


def _warn_of_unshifted(use: Use, task: Task | None) -> None:
    if task is None:
        warn_of_own_step(use, f"nnxfit does not shift them for {'a train' if use.trains else 'an eval'}_step")
    elif task.kind == "next_token" and task.shift and use.trains:
        use.source.reader.warn_once(
            "nnxfit does not shift the labels for an objective or a step of your own. Compare logits[:, :-1] with "
            "labels[:, 1:] in it, and say so with Task('next_token', shift=False)."
        )
    elif task.kind == "next_token" and task.shift:
        warn_of_own_step(use, "nnxfit does not shift them for an eval_step")


def _warn_of_unused_segments(tracer: Tracer, function: EvalStep, use: Use) -> None:
    if not jaxprs.are_known() or jax.config.jax_disable_jit:
        return
    step, types = function if isinstance(function, Objective) else Objective(function), spec_of(use.first).types()
    with tracer.layout.active(), tracing_a_step():
        program, _ = tracer.graph(training=False).trace(
            lambda model, fields: step(model, fields[0] | {SEGMENTS: fields[1]}, some_clock()), (types, types[SEGMENTS])
        )
    if not jaxprs.reads_last_input(program):
        use.source.reader.warn_once(
            f"The rows of {use.source.name} are packed, and your step does not use their {SEGMENTS!r}, so examples see "
            f"each other. Call the model with {SEGMENTS}=batch[{SEGMENTS!r}], or use Batches(..., pad=True)."
        )


def _warn_if_all_padding(use: Use, key: Hashable | None) -> None:
    if key is not None and isinstance(use.first[key], np.ndarray):
        warn_if_none_counts(use, lambda batch: bool((batch[key] != PADDING).any()))


def _without_clock(eval_step: EvalStep, model: nnx.Module, batch: PyTree, clock: object) -> PyTree:
    return eval_step(model, batch)


def _find_classifier(tracer: Tracer, objective: Objective, uses: Sequence[Use], said: Declaration) -> Classifier | None:
    """The objective as a `Classifier`, or None if it is not one. The batches of all `uses` have the same structure."""
    first, training, task = uses[-1].first, uses[-1].trains, said.task
    key = label_key(first, task and task.labels)
    if key is None or not isinstance(first[key], np.ndarray) or (task and task.kind not in ("classes", "tags")):
        return None
    seen = dict.fromkeys(("returned", "plain", "tokens"), False)

    def logits_and_outputs(model: nnx.Module, batch: PyTree) -> PyTree:
        result, logits, calls = objective.with_logits(model, batch, some_clock())
        inputs = [field for field in jax.tree.leaves(batch) if field is not batch[key]]
        given = jax.tree.leaves([(call.arguments, call.named) for call in calls[:1]])
        seen["returned"] = logits_in(result) is not None
        seen["plain"] = any(len(inputs) == len(c.arguments) == 1 and c.arguments[0] is inputs[0] for c in calls[:1])
        seen["tokens"] = isinstance(batch, Mapping) and any(x is batch.get(TOKENS) for x in given)
        return logits, calls[0].outputs if calls else None

    traced = tracer.trace(logits_and_outputs, uses[-1])
    logits, outputs = traced.types
    if task:
        head = declared.require_head(task, logits, first[key]) if seen["returned"] else None
        head = head or declared.head_for(task, logits, first[key])
        has_accuracy = head is not None and (seen["returned"] or seen["plain"])
        if not has_accuracy and not training:
            uses[-1].source.reader.warn_once(
                "No accuracy is reported. To get it, return (loss, logits) from the objective."
            )
        return Classifier(Trial(head), key, has_accuracy)
    if not getattr(outputs, "shape", ()):
        may_be = seen["returned"] and label_form(logits.shape, first[key].shape) == "index"
        doubt = "does not call the model itself. If the labels are classes, pass task='classes'"
        return Classifier(Trial(doubt=doubt), key, has_accuracy=True) if may_be else None
    batch = spec_of(first).resized(rows_to_try(outputs)).types()

    def loss(outputs: jax.Array, labels: jax.Array) -> jax.Array:
        ones = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), batch)  # so that masks and weights let all through
        given = {**ones, key: labels} if isinstance(ones, Mapping) else _with_second(ones, labels)
        result = _given_outputs(tracer.graph(training=training), outputs, objective, given, some_clock())
        return scalar_loss(loss_and_metrics(result)[0])

    uses = [use._replace(key=key) for use in uses]
    trial = try_loss(loss, outputs, uses, is_sigmoid=traced.is_sigmoid(outputs), wants_accuracy=said.wants_accuracy)
    if trial.head and trial.aligns and seen["tokens"]:
        for use in uses:
            warn_of_own_step(use, "the objective does not shift them", trial.head.left_out)
    if trial.probe and trial.probe.works and not seen["returned"]:  # such as an autoencoder, on data that has labels
        trial = replace(trial, doubt="")
    form = label_form(outputs.shape, first[key].shape)
    is_usual = (trial.head.form if trial.head else form) in ("index", "one-hot") and len(outputs.shape) == 2
    returns_them = seen["returned"] and label_form(logits.shape, first[key].shape) == form
    return Classifier(trial, key, returns_them if seen["returned"] else is_usual and seen["plain"])


def _obstacle(tracer: Tracer, objective: Objective, use: Use) -> str | None:
    """Why an objective's score depends on the size of the batches, if it does."""
    graph = tracer.graph(training=False)

    @tracing_a_step()
    def loss(arrays: PyTree, batch: PyTree) -> jax.Array:
        return as_mean(loss_and_metrics(objective(graph.merge(arrays), batch, some_clock()))[0], count_examples(batch))

    with tracer.layout.active():
        return means.obstacle(loss, graph.arrays, spec_of(use.first).types(), count_examples(use.first))


def _read_eval_step(tracer: Tracer, eval_step: EvalStep, use: Use, said: Declaration) -> OwnScore:
    """A bare value is named "accuracy", unless it behaves as a loss."""
    if isinstance(eval_step, GradientStep):
        raise TypeError("eval_step got gradient_step(objective), which trains. To score, pass the objective itself.")
    refuse_a_loss("eval_step", eval_step, is_suspect=False)
    if (
        sum(
            p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            for p in parameters_of(eval_step).values()
        )
        > 2
    ):
        return OwnScore(is_objective=True)
    graph, pairs = tracer.graph(training=False), []

    def value_and_outputs(model: nnx.Module, batch: PyTree) -> PyTree:
        with noting_calls(model) as calls:
            value = eval_step(model, batch)
        pairs.append(isinstance(value, tuple) and len(value) == 2)
        outputs = [
            call.outputs for call in calls[:1] if all(isinstance(x, jax.Array) for x in jax.tree.leaves(call.outputs))
        ]
        return scalar_loss(value) if isinstance(value, Mean | jax.Array) else None, outputs

    try:
        with tracer.layout.active():
            program, (value, outputs) = graph.trace(value_and_outputs, spec_of(use.first).types())
    except Exception:  # a real mistake is raised when the step itself is traced
        refuse_a_loss("eval_step", eval_step, is_suspect=True)
        return OwnScore()
    sigmoids = jaxprs.sigmoids(program)[value is not None :]
    found = OwnScore(is_objective=pairs[0], gives_probabilities=bool(sigmoids) and all(sigmoids))
    weights = [i < len(graph.arrays) for i in range(len(program.in_avals))]
    if value is None or eval_step is defaults.eval_step or not jaxprs.are_known():
        return found
    # An accuracy counts decisions, so a comparison or a rounding lies between it and the weights.
    if not jaxprs.varies_smoothly(program, weights)[0]:
        return found
    if outputs and not said.wants_accuracy and _grows_with_wild_outputs(graph, eval_step, outputs[0], use.first):
        use.source.reader.warn_once(
            "eval_step returns a bare number that behaves as a loss, so it is named 'loss', and lower is better. "
            "To name it yourself, return a dict, such as {'loss': value}."
        )
        return found._replace(bare_name="loss")
    use.source.reader.warn_once(
        "eval_step returns a bare number that is not an accuracy. It is still named 'accuracy', and higher is "
        "better. If it is a loss, return {'loss': value}. If not, return a dict with its name."
    )
    return found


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
    model = graph.merge(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types_of(graph.arrays)))
    with noting_calls(model, outputs):
        return step(model, *arguments)


def _with_second(fields: tuple[PyTree, ...], second: PyTree) -> tuple[PyTree, ...]:
    changed = (fields[0], second, *fields[2:])
    return type(fields)(*changed) if hasattr(fields, "_fields") else changed

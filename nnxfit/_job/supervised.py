"""Working out the task of data sets that have inputs and labels."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.graph import types_of
from nnxfit._base.types import PyTree
from nnxfit._job.labels import by_name, counted, label_problem, outside, survey
from nnxfit._job.probe import LossProbe, compile_apart
from nnxfit._job.tasks import Use, by_form, find_task
from nnxfit._job.tracer import Tracer
from nnxfit._steps import classes
from nnxfit._steps.classes import PADDING, Task
from nnxfit._steps.fields import CallReader, source_of
from nnxfit._steps.losses import LossFn
from nnxfit._steps.readings import scalar_loss
from nnxfit._steps.supervised import Supervised, heads, require_equal_lengths
from nnxfit.data._fields import Batch, count_examples, spec_of
from nnxfit.data._source import Source
from nnxfit.data._stream import Stream

# Tags are told from one-hot rows by this many examples of a set that is slow to read.
_EXAMPLES_READ_FOR_TAGS = 10_000
_ROWS_FOR_WEIGHTS = 8
_MOST_STRAYS = 4


@dataclass(frozen=True)
class Described:
    """The steps for data sets of one form, with the check of their labels and their lines in the banner."""

    steps: Supervised
    reader: CallReader
    probe: LossProbe | None = None
    padded: bool = False  # whether labels of -100 were seen

    def check(self, batch: Batch) -> None:
        """Refuses what the job cannot take, and warns of what it may misread. `batch` is on the host."""
        if batch.weights is not None and not (np.isfinite(batch.weights) & (batch.weights >= 0)).all():
            raise ValueError("sample_weight must be finite and not negative.")
        for name, labels in by_name(batch.labels).items():
            if (task := self.steps.tasks.get(name)) is None:
                continue
            if self.steps.loss_fn is None and (problem := label_problem(task, counted(labels, batch.weights))):
                raise ValueError(f"{name}: {problem}" if name else problem)
            if task.form == "index":
                self._warn_of_strays(task, counted(labels, batch.weights))
                self._warn_of_masked(task, labels, batch)

    def facts(self) -> dict[str, str]:
        fields, tasks, loss_fn = self.reader.fields, self.steps.tasks, self.steps.loss_fn
        parts = [describe_task(task, name) for name, task in tasks.items()] or ["targets that are no classes"]
        parts.append(f"labels in {source_of(fields.labels or ())}")
        parts.append(f"loss: {loss_fn.name if loss_fn else 'cross-entropy'}")
        if fields.weights:
            parts.append(f"weighted by {source_of(fields.weights)}")
        if self.padded:
            parts.append("labels of -100 are left out")
        call = self.reader.call.describe({name: source_of(place) for name, place in fields.inputs.items()})
        return {"call": call, "task": "; ".join(parts)}

    def _warn_of_strays(self, task: Task, labels: np.ndarray) -> None:
        if self.probe is None or not self.probe.works:
            return
        for label in outside(labels, task.classes)[:_MOST_STRAYS].tolist():
            if not (label == PADDING and self.steps.padding) and not self.probe.leaves_out(label):
                self.reader.warn_once(
                    f"The label {label} is none of the {task.classes} classes, so accuracy leaves it out, but loss_fn "
                    "counts it. Leave it out there too, by returning Mean(losses * counted, counted)."
                )

    def _warn_of_masked(self, task: Task, labels: np.ndarray, batch: Batch) -> None:
        mask = batch.inputs.get("attention_mask")
        if getattr(mask, "shape", None) != labels.shape or batch.weights is not None:
            return
        masked = labels[mask == 0]
        if ((masked >= 0) & (masked < task.classes) & ~np.isin(masked, task.left_out)).any():
            self.reader.warn_once(
                "Some labels count in the loss and the accuracy although attention_mask is 0 there. If they are "
                "padding, make them -100."
            )


def describe_task(task: Task, name: str = "") -> str:
    kinds = {
        "index": f"{task.classes:,} classes",
        "one-hot": f"{task.classes:,} classes, one-hot",
        "binary": "2 classes, from one output",
        "tags": f"{task.classes:,} tags, several an example",
    }
    left_out = f", of which the loss leaves out {list(task.left_out)!s:.60}" if task.left_out else ""
    return (f"{name}: " if name else "") + kinds[task.form] + left_out


def describe(
    tracer: Tracer, reader: CallReader, loss_fn: LossFn | None, uses: Sequence[Use]
) -> dict[Source, Described]:
    """Data sets whose batches have one form share a description, which comes from the labels of them all."""
    found: dict[Source, Described] = {}
    for group in by_form(uses):
        outputs = _output_types(tracer, reader, group[-1], loss_fn)
        if loss_fn is None:
            described = _for_cross_entropy(reader, outputs, group)
        else:
            described = _for_own_loss(reader, loss_fn, outputs, group)
        found |= {use.source: described for use in group}
    return found


def _output_types(tracer: Tracer, reader: CallReader, use: Use, loss_fn: LossFn | None) -> PyTree:
    """For the default loss, the logits by name. For the user's, the outputs as they are."""

    def forward(model: nnx.Module, batch: Batch) -> PyTree:
        try:
            outputs = reader.call(model, batch.inputs, jax.random.key(0), training=use.trains)
        except Exception as error:
            inputs = {name: str(jax.tree.map(jnp.shape, each)) for name, each in batch.inputs.items()}
            error.add_note(f"nnxfit gave the model these shapes from {use.source.name}: {reader.call.describe(inputs)}")
            raise
        require_equal_lengths(outputs, batch)
        if loss_fn is not None:
            return outputs
        pairs = heads(outputs, batch.labels)
        for pair in pairs.values():
            classes.require_form(*pair)
        if "" not in pairs and len(jax.tree.leaves(outputs)) > len(pairs):
            reader.warn_once(f"Only the outputs {list(pairs)} have labels, so the loss ignores the model's others.")
        return {name: logits for name, (logits, _) in pairs.items()}

    return tracer.output_types(forward, use.source.first, training=use.trains)


def _for_cross_entropy(reader: CallReader, logits: dict[str, jax.ShapeDtypeStruct], group: list[Use]) -> Described:
    labels = by_name(group[-1].source.first.labels)
    forms = {name: classes.require_form(logits[name], labels[name]) for name in logits}
    may_be_tags = "one-hot" in forms.values()

    def batches() -> Iterator[Batch]:
        for source, _, limit in group:
            if source.arrays is not None or (may_be_tags and source.in_memory):
                yield from source.read_through()
            elif may_be_tags and not isinstance(source, Stream):
                most = -(-_EXAMPLES_READ_FOR_TAGS // count_examples(source.first))
                yield from itertools.islice(source.read_through(), min(most, limit or most))
            else:
                yield source.first

    seen = survey((batch.labels for batch in batches()), lambda seen: seen.padding and not may_be_tags)
    all_seen = all(use.source.arrays is not None for use in group)
    tasks = {}
    for name, form in forms.items():
        are_tags = form == "one-hot" and seen[name].several and not seen[name].others
        padded = seen[name].padding or not (all_seen or labels[name].dtype.kind in "bu")
        tasks[name] = Task("tags" if are_tags else form, classes.count_classes(logits[name].shape), (), padded)
    return Described(Supervised(reader.call, None, tasks), reader, padded=any(each.padding for each in seen.values()))


def _for_own_loss(reader: CallReader, loss_fn: LossFn, outputs: PyTree, group: list[Use]) -> Described:
    first = group[-1].source.first
    labels, task, probe = spec_of(first).types().labels, None, None
    if hasattr(outputs, "shape") and hasattr(labels, "shape"):

        def loss(outputs: jax.Array, labels: jax.Array) -> jax.Array:
            return scalar_loss(loss_fn(outputs, labels, jnp.int32(1))[0])

        task, probe = find_task(loss, outputs, labels, group, lambda batch: batch.labels)

    padding: Literal["weight", "mask"] | None = None
    padded = False
    if task and task.form == "index" and labels.dtype.kind in "if":
        at_hand = (batch.labels for use in group for batch in _at_hand(use.source))
        padded = survey(at_hand, lambda seen: seen.padding)[""].padding
        may_come = any(use.source.arrays is None for use in group)
        if probe and probe.works and not probe.leaves_out(PADDING):
            if (padded or first.weights is not None) and _is_mean(loss_fn, outputs, first, by_label=True):
                padding = "weight"
            elif may_come and _has_loss_for_each_label(loss_fn, outputs, labels):
                padding = "mask"
        padded = padded and bool(padding or (probe and probe.leaves_out(PADDING)))
    if first.weights is not None and padding != "weight" and not _is_mean(loss_fn, outputs, first, by_label=False):
        raise ValueError(
            f"sample_weight cannot be applied to {loss_fn.name}: its value for a batch is not the mean of its values "
            "for the examples alone. Return a loss for each example or a Mean, or apply the weights yourself in "
            "train_step=gradient_step(objective)."
        )
    return Described(Supervised(reader.call, loss_fn, {"": task} if task else {}, padding), reader, probe, padded)


def _at_hand(source: Source) -> Iterator[Batch]:
    return iter([source.first]) if source.arrays is None else source.read_through()


def _has_loss_for_each_label(loss_fn: LossFn, outputs: jax.ShapeDtypeStruct, labels: jax.ShapeDtypeStruct) -> bool:
    loss = jax.eval_shape(lambda outputs, labels: loss_fn(outputs, labels, jnp.int32(1))[0], outputs, labels)
    return getattr(loss, "shape", None) in (outputs.shape[:-1], labels.shape)


def _is_mean(loss_fn: LossFn, outputs: PyTree, first: Batch, *, by_label: bool) -> bool:
    """Whether weights of 1 leave the loss as it is, on made-up outputs for a few examples of the first batch."""
    size, random = count_examples(first), np.random.default_rng(0)

    def cut(x: PyTree) -> PyTree:
        return x.update(shape=(min(size, _ROWS_FOR_WEIGHTS), *x.shape[1:])) if x.shape[:1] == (size,) else x

    def both(outputs: PyTree, labels: PyTree) -> jax.Array:
        ones = jnp.ones(labels.shape if by_label else cut(types_of(first.weights)).shape)
        results = (loss_fn(outputs, labels, jnp.int32(1)), loss_fn.weighted(outputs, labels, jnp.int32(1), ones))
        return jnp.stack([scalar_loss(loss) for loss, _ in results])

    types = jax.tree.map(cut, (outputs, spec_of(first).types().labels))
    labels = jax.tree.map(lambda x, t: np.asarray(x[: t.shape[0]], t.dtype), first.labels, types[1])
    if (program := compile_apart(both, *types)) is None:
        return not by_label  # the step's own trace will say what is wrong
    made_up = jax.tree.map(lambda t: random.uniform(0.1, 0.9, t.shape).astype(t.dtype), types[0])
    whole, weighted = program[0](made_up, np.maximum(labels, 0) if by_label else labels)
    return bool(np.isclose(whole, weighted, rtol=1e-2) or not np.isfinite(whole))

"""Working out the task of data sets that have inputs and labels."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.graph import types_of
from nnxfit._job.labels import by_name, counted, label_problem, survey
from nnxfit._job.next_token import Shifted, find_shift
from nnxfit._job.probe import compile_apart
from nnxfit._job.tasks import OwnLoss, Use, at_hand, by_form, try_loss
from nnxfit._job.tracer import Tracer
from nnxfit._steps import classes
from nnxfit._steps.classes import Task
from nnxfit._steps.fields import CallReader, source_of
from nnxfit._steps.losses import LossFn
from nnxfit._steps.readings import Mean, scalar_loss
from nnxfit._steps.supervised import Supervised, heads, require_equal_lengths
from nnxfit._types import PyTree
from nnxfit.data._fields import Batch, count_examples
from nnxfit.data._source import Source

_LABELS_FOR_WEIGHTS = 256


@dataclass(frozen=True)
class Described:
    """The steps for data sets of one form, with the check of their labels and their lines in the banner."""

    steps: Supervised
    reader: CallReader
    own: Mapping[str, OwnLoss] = field(default_factory=dict)  # for each array of labels, with a loss_fn
    padded: bool = False  # whether labels of -100 were seen
    check_tokens: Callable[[Batch], None] | None = None

    def check(self, batch: Batch) -> None:
        """Refuses what the job cannot take, and warns of what it may misread. `batch` is on the host."""
        if batch.weights is not None and not (np.isfinite(batch.weights) & (batch.weights >= 0)).all():
            raise ValueError("sample_weight must be finite and not negative.")
        if self.check_tokens:
            self.check_tokens(batch)
        for name, labels in by_name(batch.labels).items():
            if name in self.own:
                kept = counted(labels, batch.weights if self.steps.takes_weights else None)
                self.own[name].warn_of_strays(kept, self.reader, drops_padding=self.steps.padding is not None)
            if (task := self.steps.tasks.get(name)) is None:
                continue
            if self.steps.loss_fn is None and (problem := label_problem(task, counted(labels, batch.weights))):
                raise ValueError(f"{name}: {problem}" if name else problem)
            if task.form == "index":
                self._warn_of_masked(task, labels, batch)

    def facts(self) -> dict[str, str]:
        fields, tasks, loss_fn = self.reader.fields, self.steps.tasks, self.steps.loss_fn
        parts = [describe_task(task, name) for name, task in tasks.items()] or ["targets that are not classes"]
        shifted = ", shifted by one to predict the next token" if isinstance(self.steps, Shifted) else ""
        parts.append(f"labels in {source_of(fields.labels or ())}{shifted}")
        parts.append(f"loss: {loss_fn.name if loss_fn else 'cross-entropy'}")
        if fields.weights and self.steps.takes_weights:
            parts.append(f"weighted by {source_of(fields.weights)}")
        if self.padded:
            parts.append("labels of -100 are left out")
        call = self.reader.call.describe({name: source_of(place) for name, place in fields.inputs.items()})
        return {"call": call, "task": "; ".join(parts)}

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
    tracer: Tracer, reader: CallReader, loss_fn: LossFn | None, uses: Sequence[Use], *, wants_accuracy: bool
) -> dict[Source, Described]:
    """Describes each data set. Sets with the same form of batch share a description, made from all their labels."""
    found: dict[Source, Described] = {}
    for group in by_form(uses):
        outputs = _output_types(tracer, reader, group[-1], loss_fn)
        alike = [use for use in uses if use not in group and _label_form(use) == _label_form(group[-1])] + group
        if loss_fn is None:
            described = _for_cross_entropy(reader, outputs, alike)
        else:
            described = _for_own_loss(reader, loss_fn, outputs, alike, wants_accuracy)
        own_loss = None if loss_fn is None else described.own.get("", OwnLoss())
        for use in group:
            steps, check = find_shift(tracer, reader, described.steps, use, own_loss)
            found[use.source] = replace(described, steps=steps, check_tokens=check)
    return found


def _label_form(use: Use) -> list[tuple[str, int, tuple[int, ...]]]:
    return [(name, x.ndim, x.shape[1:][-1:]) for name, x in by_name(use.source.first.labels).items()]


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
        for use in group:
            yield from at_hand(use) if may_be_tags or use.source.arrays is not None else [use.source.first]

    seen = survey((batch.labels for batch in batches()), lambda seen: seen.padding and not may_be_tags)
    all_seen = all(use.source.arrays is not None for use in group)
    tasks = {}
    for name, form in forms.items():
        are_tags = form == "one-hot" and seen[name].several and not seen[name].others
        padded = seen[name].padding or not (
            all_seen or all(by_name(use.source.first.labels)[name].dtype.kind in "bu" for use in group)
        )
        tasks[name] = Task("tags" if are_tags else form, classes.count_classes(logits[name].shape), (), padded)
    padded = _pad_labels(group) or any(each.padding for each in seen.values())
    return Described(Supervised(reader.call, None, tasks), reader, padded=padded)


def _for_own_loss(
    reader: CallReader, loss_fn: LossFn, outputs: PyTree, uses: list[Use], wants_accuracy: bool
) -> Described:
    first = uses[-1].source.first
    own = {name: _try_head(loss_fn, outputs, uses, name, wants_accuracy) for name in by_name(first.labels)}
    only, labels = own.get("", OwnLoss()), types_of(first.labels)
    is_plain = hasattr(outputs, "shape")
    if is_plain and only.probe and not only.task and not uses[-1].trains and first.labels.max() < outputs.shape[-1]:
        reader.warn_once(
            f"No accuracy is reported, since {loss_fn.name} does not favour the logit of each label. If the labels "
            "really are classes, pass best=Best('accuracy') or eval_step=nnxfit.eval_step."
        )

    padding: Literal["weight", "mask"] | None = None
    if only.task and any(use.source.first.labels.dtype.kind in "if" for use in uses) and only.counts_padding():
        in_memory = (batch.labels for use in uses for batch in _in_memory(use.source))
        padded = _pad_labels(uses) or survey(in_memory, lambda seen: seen.padding)[""].padding
        if (padded or first.weights is not None) and _is_mean(loss_fn, outputs, first, only.task, by_label=True):
            padding = "weight"
        elif is_plain and not all(use.source.in_memory for use in uses) and _has_each_loss(loss_fn, outputs, labels):
            padding = "mask"
    elif _pad_labels(uses) and not (only.task and isinstance(_loss_type(loss_fn, outputs, labels), Mean)):
        # Even a loss that leaves -100 out would count each batch by its examples, and not by its labels.
        if hasattr(labels, "shape") and _is_mean(loss_fn, outputs, first, only.task, by_label=True):
            padding = "weight"
        elif not any(each.probe for each in own.values()):
            reader.warn_once(
                f"The labels are padded with -100, and nnxfit cannot leave those out of {loss_fn.name}, which is not "
                "a mean over single labels. Leave them out of the loss, by returning Mean(losses * counted, counted)."
            )
    takes_weights = first.weights is None or padding == "weight" or _is_mean(loss_fn, outputs, first, only.task)
    if not takes_weights:
        reader.warn_once(
            f"sample_weight is ignored. It cannot be applied to {loss_fn.name}, whose value for a batch is not the "
            "mean of its values for the examples alone. Return a loss for each example or a Mean, or apply the "
            "weights yourself in train_step=gradient_step(objective)."
        )
    tasks = {name: each.task for name, each in own.items() if each.task}
    steps = Supervised(reader.call, loss_fn, tasks, padding, takes_weights, has_accuracy=is_plain)
    return Described(steps, reader, own, padded=padding == "weight")


def _try_head(loss_fn: LossFn, outputs: PyTree, uses: list[Use], name: str, wants_accuracy: bool) -> OwnLoss:
    """Tries the loss on one array of labels, and on the output of its name or else the first that fits it."""
    labels = types_of(uses[-1].source.first.labels)
    own, named = by_name(labels)[name], by_name(outputs)
    fitting = (x for x in (named.get(name or "logits"), *named.values()) if x is not None)
    if (logits := next((x for x in fitting if classes.label_form(x.shape, own.shape)), None)) is None:
        return OwnLoss()

    def loss(given_logits: jax.Array, given_labels: jax.Array) -> jax.Array:
        def fill(kind: jax.ShapeDtypeStruct, value: float) -> jax.Array:
            if kind is logits or kind is own:
                return given_logits if kind is logits else given_labels
            rows = given_labels.shape[:1] if kind.shape[:1] == own.shape[:1] else kind.shape[:1]
            return jnp.full((*rows, *kind.shape[1:]), value, kind.dtype)

        made_up = jax.tree.map(lambda x: fill(x, 0.25), outputs), jax.tree.map(lambda x: fill(x, 1), labels)
        return scalar_loss(loss_fn(*made_up, jnp.int32(1))[0])

    return try_loss(loss, logits, uses, lambda batch: by_name(batch.labels)[name], wants_accuracy=wants_accuracy)


def _pad_labels(uses: Sequence[Use]) -> bool:
    return any(use.source.padding and use.source.padding.pads_labels for use in uses)


def _in_memory(source: Source) -> Iterator[Batch]:
    return source.read_through() if source.in_memory else iter([source.first])


def _loss_type(loss_fn: LossFn, outputs: PyTree, labels: PyTree) -> PyTree:
    return jax.eval_shape(lambda outputs, labels: loss_fn(outputs, labels, jnp.int32(1))[0], outputs, labels)


def _has_each_loss(loss_fn: LossFn, outputs: jax.ShapeDtypeStruct, labels: jax.ShapeDtypeStruct) -> bool:
    loss = _loss_type(loss_fn, outputs, labels)
    return getattr(loss, "size", None) == labels.size and loss.shape[:1] == labels.shape[:1]


def _is_mean(loss_fn: LossFn, outputs: PyTree, first: Batch, task: Task | None, *, by_label: bool = False) -> bool:
    """Whether weights of 1 leave the loss as it is, on made-up outputs and labels."""
    size, random = count_examples(first), np.random.default_rng(0)

    def resized(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        rows = max(min(_LABELS_FOR_WEIGHTS // math.prod(jax.tree.leaves(first.labels)[0].shape[1:]), 256), 2)
        return x.update(shape=(rows, *x.shape[1:])) if x.shape[:1] == (size,) else x

    def both(outputs: PyTree, labels: PyTree) -> jax.Array:
        ones = jnp.ones(labels.shape if by_label else resized(types_of(first.weights)).shape)
        results = (loss_fn(outputs, labels, jnp.int32(1)), loss_fn.weighted(outputs, labels, jnp.int32(1), ones))
        return jnp.stack([scalar_loss(loss) for loss, _ in results])

    def made_up_labels(kind: jax.ShapeDtypeStruct, given: np.ndarray) -> np.ndarray:
        if task and task.form == "index":
            return random.permutation(np.arange(kind.size) % task.classes).reshape(kind.shape).astype(kind.dtype)
        return np.resize(np.maximum(given, 0) if task else given, kind.shape).astype(kind.dtype)

    types = jax.tree.map(resized, (outputs, types_of(first.labels)))
    if (program := compile_apart(both, *types)) is None:
        return False
    labels = jax.tree.map(made_up_labels, types[1], first.labels)
    for low, high in ((0.05, 0.95), (-8, 8), (-1e4, 1e4)):  # as probabilities, as logits, and as wild guesses
        made_up = jax.tree.map(
            lambda t, low=low, high=high: random.uniform(low, high, t.shape).astype(t.dtype), types[0]
        )
        whole, weighted = program[0](made_up, labels)
        precise = all(kind.dtype.itemsize != 2 for kind in jax.tree.leaves(types))
        if np.isfinite(whole) and not np.isclose(whole, weighted, rtol=1e-4 if precise else 5e-2):
            return False
    return True

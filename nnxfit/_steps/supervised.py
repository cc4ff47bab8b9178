"""The steps of a job with inputs, labels and a loss function."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from nnxfit._base.graph import by_path, name_of, replaced
from nnxfit._base.task import PADDING
from nnxfit._base.text import some
from nnxfit._compiler.means import Guard
from nnxfit._steps import classes, token_loss
from nnxfit._steps.classes import Form, Head
from nnxfit._steps.clock import Clock
from nnxfit._steps.losses import Loss, LossFn, Result
from nnxfit._steps.readings import (
    Sum,
    SumOfMeans,
    as_mean,
    is_a_mean,
    over_batches,
    scalar_loss,
    standing_for,
    total_and_count,
    with_loss,
)
from nnxfit._types import PyTree
from nnxfit.data._fields import MASK, SEGMENTS, TOKENS, Batch, count_examples, lengths

_DECODER = "decoder_"


@dataclass(frozen=True, kw_only=True)
class Supervised:
    """How one data set is trained on and scored.

    Attributes:
        call: `call(model, inputs, key, training=)` gives the outputs.
        loss_fn: None means the default loss of each head.
        heads: by the name of the output, which is "" for a single one. The user's own kind of labels has none.
        shifts: whether the output at each position is scored against the label at the next.
        masks: whether positions that are padding are left out, as a language model's are.
        masks_loss: False for a `loss_fn` that they cannot be kept out of.
        pad_tokens: what is padding at the start of a text that has no mask.
        padding: how `ignored` labels are kept out of a `loss_fn` that would count them. "weight" gives them the
            weight 0. "mask" drops their losses, and needs a loss for each label.
        takes_weights: False for a `loss_fn` that they cannot be applied to.
        has_accuracy: False where it is not known that the highest output is the predicted class.
    """

    call: Callable[..., PyTree]
    loss_fn: LossFn | None
    heads: Mapping[str, Head] = field(default_factory=dict)
    shifts: bool = False
    masks: bool = False
    masks_loss: bool = True
    pad_tokens: tuple[int, ...] = ()
    ignored: tuple[int, ...] = (PADDING,)
    padding: Literal["weight", "mask"] | None = None
    takes_weights: bool = True
    has_accuracy: bool = True

    def objective(self, model: nnx.Module, batch: Batch, clock: Clock) -> Result:
        if deferred := self._deferred(model, batch):
            mean = token_loss.loss(*self.aligned(deferred, batch, self.masks), self.heads[""].classes)
            return scalar_loss(mean) if self._all_count("", batch.weights) else mean, {}
        return self.loss(self.call(model, batch.inputs, clock.key, training=True), batch, clock.epoch)

    def score(self, model: nnx.Module, batch: Batch, clock: Clock) -> dict[str, PyTree]:
        if deferred := self._deferred(model, batch):
            mean, accuracy = token_loss.scores(*self.aligned(deferred, batch, self.masks), self.heads[""].classes)
            return ({"accuracy": accuracy} if self.has_accuracy else {}) | with_loss(mean, {})
        outputs = self.call(model, batch.inputs, clock.key, training=False)
        (loss, metrics), exact = self.loss(outputs, batch, clock.epoch), None
        if self.loss_fn and not is_a_mean(loss):
            exact = over_batches(*self.loss_of_outputs(outputs, clock.epoch), batch, count_examples(batch))
        return self._accuracies(*self.aligned(outputs, batch, self.masks)) | with_loss(loss, metrics, exact)

    def _deferred(self, model: nnx.Module, batch: Batch) -> token_loss.DeferredLogits | None:
        """Our language models can leave their logits to the default loss, which takes a part at a time."""
        shape, head = getattr(batch.inputs.get(TOKENS), "shape", ()), self.heads.get("")
        if self.loss_fn is None and head and head.form == "index" and len(shape) == 2 and batch.labels.shape == shape:
            return token_loss.deferred_logits(model, batch.inputs)
        return None

    def loss_of_outputs(self, outputs: PyTree, epoch: jax.Array) -> tuple[Callable[..., jax.Array], list[PyTree]]:
        """The loss as a function of a list of arrays and the batch, and the outputs as such a list."""
        leaves, structure = jax.tree.flatten(outputs)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

        def loss(given: list[jax.Array], batch: Batch) -> jax.Array:
            rebuilt = jax.tree.unflatten(structure, replaced(leaves, dict(zip(arrays, given, strict=True))))
            return as_mean(self.loss(rebuilt, batch, epoch)[0], count_examples(batch))

        return loss, list(arrays.values())

    def loss(self, outputs: PyTree, batch: Batch, epoch: jax.Array) -> Result:
        require_equal_lengths(outputs, batch)
        outputs, labels, weights = self.aligned(outputs, batch, self.masks and self.masks_loss)
        if self.loss_fn is None:
            return self._default_loss(outputs, labels, weights)
        if self.padding == "weight":
            form = self._form("", *paired(outputs, labels)[""]) if self.has_accuracy and self.heads else None
            kept = classes.is_kept(labels, form, self.ignored)
            weights = kept * (1.0 if weights is None else classes.spread(weights, kept.shape))
        if weights is not None:
            return self.loss_fn.weighted(outputs, labels, epoch, weights)
        loss, metrics = self.loss_fn(outputs, labels, epoch)
        if self.padding == "mask" and isinstance(loss, jax.Array) and loss.size == labels.size:
            masked = classes.weighted_mean(loss, classes.is_kept(labels, None, self.ignored).reshape(loss.shape), None)
            return masked, {name: masked if value is loss else value for name, value in metrics.items()}
        return loss, metrics

    def aligned(self, outputs: PyTree, batch: Batch, masks: bool) -> tuple[PyTree, PyTree, jax.Array | None]:
        """The outputs, the labels that they are scored against, and the weights of those."""
        labels, weights = batch.labels, batch.weights if self.takes_weights else None
        if not (masks or self.shifts):
            return outputs, labels, weights
        shape, left_out, labels = labels.shape, self.heads[""].left_out, labels.astype(jnp.int32)
        # A loss that leaves out a token of its own may not know -100.
        fill = left_out[0] if left_out and self.loss_fn and not self.padding else PADDING
        if masks and self.shifts and getattr(batch.inputs.get(SEGMENTS), "shape", None) == shape:
            segments = batch.inputs[SEGMENTS]
            labels = jnp.where(segments == jnp.roll(segments, 1, -1), labels, fill)
        if masks and (real := real_positions(batch, self.pad_tokens)) is not None:
            labels = jnp.where(real & jnp.roll(real, 1, -1) if self.shifts else real, labels, fill)
        if not self.shifts:
            return outputs, labels, weights
        labels, weights = labels[:, 1:], None if weights is None else classes.spread(weights, shape)[:, 1:]
        if self.loss_fn is not None:
            return jax.tree.map(lambda x: x[:, :-1] if jnp.shape(x)[:2] == shape else x, outputs), labels, weights
        after = [(0, 0), (0, 1)]  # padding the labels is cheaper than slicing the logits, which copies them
        return (
            outputs,
            jnp.pad(labels, after, constant_values=PADDING),
            None if weights is None else jnp.pad(weights, after),
        )

    def _form(self, name: str, outputs: jax.Array, labels: jax.Array) -> Form:
        """Shapes tell class numbers from one-hot rows at each step, since `augment` may turn the one into the other."""
        form = self.heads[name].form if name in self.heads else None
        return form if form in ("tags", "values") else classes.known_form(outputs, labels)

    def _all_count(self, name: str, weights: jax.Array | None) -> bool:
        """Such a loss is added up by examples and not by labels. Resume points hold those sums."""
        return name in self.heads and not self.heads[name].may_be_padded and not self.masks and weights is None

    def _default_loss(self, outputs: PyTree, labels: PyTree, weights: jax.Array | None) -> Result:
        means: dict[str, Loss] = {}
        for name, pair in paired(outputs, labels).items():
            losses, kept = classes.default_loss(*pair, self._form(name, *pair))
            means[name] = (
                losses.mean() if self._all_count(name, weights) else classes.weighted_mean(losses, kept, weights)
            )
        if "" in means:
            return means[""], {}
        size = len(jax.tree.leaves(labels)[0])
        sums = tuple(value for mean in means.values() for value in total_and_count(mean, size))
        loss = standing_for(
            jnp.stack(list(map(scalar_loss, means.values()))).sum(), Sum(sums, SumOfMeans((Guard(),) * len(means)))
        )
        return loss, {f"{name}/loss": mean for name, mean in means.items()}

    def _accuracies(self, outputs: PyTree, labels: PyTree, weights: jax.Array | None) -> dict[str, PyTree]:
        pairs = paired(outputs, labels) if self.heads and self.has_accuracy else {}
        return {
            f"{name}/accuracy".removeprefix("/"): classes.accuracy(*pair, self.heads[name].form, weights)
            for name, pair in pairs.items()
            if self.heads[name].form != "values"
        }


def real_positions(batch: Batch, pad_tokens: tuple[int, ...] = ()) -> PyTree:
    """Which positions of a language model's labels are not padding, or None if nothing tells."""
    shape, inputs = batch.labels.shape, batch.inputs
    if any(name.startswith(_DECODER) for name in inputs):  # the other inputs are then those of an encoder
        inputs = {name.removeprefix(_DECODER): x for name, x in inputs.items() if name.startswith(_DECODER)}
    for mask in (inputs.get(MASK), batch.mask):
        if getattr(mask, "shape", None) == shape:
            return mask != 0
    tokens = inputs.get(TOKENS, next(iter(inputs.values())))
    if not pad_tokens or getattr(tokens, "shape", None) != shape:
        return None
    return reduce(operator.and_, (tokens != each for each in pad_tokens)).cumsum(-1) > 0


def paired(outputs: PyTree, labels: PyTree) -> dict[str, tuple[PyTree, PyTree]]:
    """Each array of labels with the output of the same name or position. A single one goes with "logits"."""
    if hasattr(labels, "shape"):
        named = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)
        return {"": (outputs if named is None else named, labels)}
    available, wanted = by_path(outputs), by_path(labels)
    if missing := [repr(name_of(path)) for path in wanted if path not in available]:
        raise ValueError(
            f"The labels {some(missing)} have no output of the same name or position. The model returns "
            f"{some(repr(name_of(path)) if path else 'one array' for path in available)}. Match them, or pass loss_fn=."
        )
    return {name_of(path): (available[path], each) for path, each in wanted.items()}


def require_equal_lengths(outputs: PyTree, batch: Batch) -> None:
    """Inputs may have lengths of their own, as a graph's nodes do, if the model gives a row for each label."""
    inputs, labels = lengths(batch.inputs), lengths(batch.labels)
    if inputs.keys() & labels.keys():
        return
    # One example of a vector, given as a batch, would pass for a batch with one logit each.
    least_rank = 1 if inputs.total() > 1 else 2
    if not any(len(shape := jnp.shape(x)) >= least_rank and shape[0] in labels for x in jax.tree.leaves(outputs)):
        raise ValueError(
            "Inputs and labels must have equal length, with one row for each example, but the inputs have "
            f"{some(map(str, inputs))} and the labels {some(map(str, labels)) or 'are a single number'}. If the items "
            "of the data are single examples, pass batch_size=."
        )

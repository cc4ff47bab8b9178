"""What the labels are, where nobody has declared it. The answer needs evidence, from the labels or from the loss."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from nnxfit._base.graph import types_of
from nnxfit._base.task import PADDING
from nnxfit._job import declared
from nnxfit._job.labels import Seen, by_name, has_label, outside, survey
from nnxfit._job.probe import LossProbe, is_mean, takes_probabilities
from nnxfit._job.uses import Traced, Use
from nnxfit._steps import classes
from nnxfit._steps.classes import Head
from nnxfit._steps.losses import LossFn
from nnxfit._steps.readings import Mean, scalar_loss
from nnxfit._steps.supervised import Supervised
from nnxfit._types import PyTree
from nnxfit.data._reader import BatchReader

_MOST_STRAYS = 4


@dataclass(frozen=True)
class Trial:
    """What the user's loss makes of one array of labels. `head` is None unless they are known to be classes."""

    head: Head | None = None
    probe: LossProbe | None = None  # where labels may be left out
    aligns: bool = False  # whether it was seen to compare each output with the label at its own position
    doubt: str = ""  # if they may be classes all the same: why that is not sure, and what to pass

    def counts_padding(self) -> bool:
        return self.probe is not None and self.probe.works and not self.probe.leaves_out(PADDING)

    def warn_of_strays(self, labels: np.ndarray, reader: BatchReader, *, drops_padding: bool = False) -> None:
        """Warns of labels that are not a class, but that the loss still counts."""
        if self.probe is None or not self.probe.works:
            return
        count = self.head.classes if self.head and self.head.form == "index" else np.inf
        for label in outside(labels, count)[:_MOST_STRAYS].tolist():
            is_stray = not drops_padding if label == PADDING else self.head is not None
            if is_stray and not self.probe.leaves_out(label):
                reader.warn_once(
                    f"The label {label:g} is not a class, so class metrics leave it out, but the loss counts it. Leave "
                    "it out of the loss too, by returning Mean(losses * counted, counted)."
                )


def warn_of_scores(reader: BatchReader, loss: str, doubt: str, obstacle: str | None) -> None:
    """One warning of what a scored set will lack."""
    said = []
    if doubt:
        said.append(
            f"No accuracy is reported, and the lowest loss is best, since {loss} {doubt}. Else pass task='other'."
        )
    if obstacle:
        said.append(
            f"The score depends on the batch size, since {loss} {obstacle}. Compare scores at one batch size only."
            + " If that is meant, declare the job with task=." * (not doubt)
        )
    if said:
        reader.warn_once(" ".join(said))


def heads_by_labels(
    logits: dict[str, PyTree], uses: Sequence[Use], left_out: tuple[int, ...], *, in_full: bool
) -> tuple[dict[str, Head], bool]:
    """The heads for a cross-entropy of our own, and whether labels of -100 were seen."""
    labels = by_name(uses[-1].first.labels)
    forms = {name: classes.require_form(logits[name], labels[name]) for name in logits}
    may_be_tags = "one-hot" in forms.values()

    def batches(use: Use) -> Iterator[PyTree]:
        if may_be_tags and in_full and not use.trains:
            return use.in_full()
        return use.at_hand() if may_be_tags or use.source.arrays is not None else iter([use.source.first])

    seen = survey((each for use in uses for each in use.labels(batches(use))), lambda s: s.padding and not may_be_tags)
    all_seen = all(use.source.arrays is not None and use.augmented is None for use in uses)
    heads = {}
    for name, form in forms.items():
        are_tags = form == "one-hot" and seen[name].several and not seen[name].others
        unsigned = all(by_name(use.first.labels)[name].dtype.kind in "bu" for use in uses)
        heads[name] = Head(
            form="tags" if are_tags else form,
            classes=classes.count_classes(logits[name].shape),
            left_out=left_out,
            may_be_padded=seen[name].padding or not (all_seen or unsigned),
        )
    return heads, any(each.padding for each in seen.values())


def heads_of_a_regression(outputs: jax.ShapeDtypeStruct, uses: Sequence[Use]) -> dict[str, Head]:
    """A regression on labels of 0 and 1 is a way to train a classifier, whose outputs estimate probabilities."""
    form = classes.label_form(outputs.shape, uses[-1].first.labels.shape)
    seen = _seen(uses, "", lambda seen: bool(seen.others)) if form in ("binary", "one-hot") else None
    if form is None or seen is None or seen.others or not jax.dtypes.issubdtype(outputs.dtype, np.floating):
        return {}
    form = "tags" if form == "one-hot" and not seen.distributions else form
    return {"": Head(form=form, classes=classes.count_classes(outputs.shape), are_probabilities=form != "one-hot")}


def try_loss(
    loss: Callable[[jax.Array, jax.Array], jax.Array],
    outputs: jax.ShapeDtypeStruct,
    uses: Sequence[Use],
    name: str = "",
    *,
    is_sigmoid: bool,
    wants_accuracy: bool,
) -> Trial:
    """Finds out how the user's loss treats the array of labels of this name.

    `outputs` belong to the first batch of the last use. With `wants_accuracy`, what may be classes counts as classes.
    """
    first = by_name(uses[-1].first[uses[-1].key])[name]
    labels, count = types_of(first), classes.count_classes(outputs.shape)
    form = classes.label_form(outputs.shape, labels.shape)
    if form is None or labels.dtype.kind == "c" or not jax.dtypes.issubdtype(outputs.dtype, np.floating):
        return Trial()

    def as_classes(probe: LossProbe, may_be: bool, strays: LossProbe | None) -> Trial:
        is_debugged = jax.config.jax_disable_jit and may_be and not probe.works  # such a loss may need real values
        if (left_out := probe.left_out_classes()) is not None or wants_accuracy or is_debugged:
            return Trial(Head(form=form, classes=count, left_out=left_out or ()), strays, left_out is not None)
        why = "does not favour the output of each label" if probe.works else "could not be tried on made-up labels"
        return Trial(probe=strays, doubt=f"{why}. If the labels are classes, pass task='classes'" * may_be)

    if form == "index":
        probe, are_integers = LossProbe(loss, outputs, labels, form), labels.dtype.kind in "biu"
        trial = as_classes(probe, bool(are_integers and first.max() < count), probe)
        return trial if trial.head or are_integers else Trial()

    # By shape, these labels could also be regression targets, so their values decide.
    def has_many_values(seen: Seen) -> bool:
        return seen.many_values and not (form == "one-hot" and seen.distributions)

    if (seen := _seen(uses, name, has_many_values)) is None or has_many_values(seen):
        return Trial()
    for use in uses:
        if not use.trains and not use.source.rereadable:
            use.source.reader.warn_once(
                f"{use.source.name} can be read only once, so its first batch decides whether its labels are classes "
                "and get an accuracy. To decide by all of them, pass a list. To say it yourself, pass task=."
            )
    if form == "one-hot" and seen.distributions:
        return as_classes(LossProbe(loss, outputs, labels, form), not seen.others, None)
    probe = LossProbe(loss, outputs, labels, "tags")
    if not all(map(probe.leaves_out, seen.others)):
        return Trial()
    # A softmax loss leaves rows of zeros out, and a sigmoid loss takes them for examples with no tag.
    if form == "one-hot" and not seen.several and probe.leaves_out(0):
        rows = LossProbe(loss, outputs, labels, form)
        if rows.left_out_classes() is not None:
            return Trial(Head(form=form, classes=count), probe)
    are_probabilities = is_sigmoid or takes_probabilities(loss, outputs, labels)
    if are_probabilities is None and not wants_accuracy:
        kind = "classes" if form == "binary" else "tags"
        advice = f"Pass task={kind!r} for logits, or Task({kind!r}, outputs='probabilities')"
        return Trial(doubt=f"does not show whether the outputs are logits or probabilities. {advice}")
    head = Head(form="tags" if form == "one-hot" else form, classes=count, are_probabilities=bool(are_probabilities))
    return Trial(head, probe)


def try_outputs(
    loss_fn: LossFn, outputs: Traced, uses: list[Use], name: str, *, wants_accuracy: bool
) -> tuple[Trial, PyTree]:
    """Tries the loss on one array of labels, with each output that fits it. That of its name comes first."""
    labels = types_of(uses[-1].first.labels)
    own, named = by_name(labels)[name], by_name(outputs.types)

    def loss(logits: PyTree, given_logits: jax.Array, given_labels: jax.Array) -> jax.Array:
        def fill(kind: jax.ShapeDtypeStruct, value: float) -> jax.Array:
            if kind is logits or kind is own:
                return given_logits if kind is logits else given_labels
            rows = given_labels.shape[:1] if kind.shape[:1] == own.shape[:1] else kind.shape[:1]
            return jnp.full((*rows, *kind.shape[1:]), value, kind.dtype)

        made_up = jax.tree.map(lambda x: fill(x, 0.25), outputs.types), jax.tree.map(lambda x: fill(x, 1), labels)
        return scalar_loss(loss_fn(*made_up, jnp.int32(1))[0])

    tried = []
    for _, x in sorted(named.items(), key=lambda item: item[0] != (name or "logits")):
        if classes.label_form(x.shape, own.shape):
            known = {"is_sigmoid": outputs.is_sigmoid(x), "wants_accuracy": wants_accuracy}
            tried.append((try_loss(partial(loss, x), x, uses, name, **known), x))
            if tried[-1][0].head:
                return tried[-1]
    return tried[0] if tried else (Trial(), None)


def around_a_loss(
    steps: Supervised, trials: dict[str, Trial], outputs: PyTree, uses: list[Use], pads: bool, masked: bool
) -> Supervised:
    """How weights are applied to a loss that was tried, and -100 kept out of it.

    Args:
        pads: whether `Batches` pads the labels.
        masked: whether a language model's positions were seen to be padding.
    """
    loss_fn, first, only = steps.loss_fn, uses[-1].first, trials.get("", Trial())
    assert loss_fn is not None
    labels, padding = types_of(first.labels), None
    if only.head and (masked or any(use.first.labels.dtype.kind in "if" for use in uses)) and only.counts_padding():
        padded = (masked and not only.head.left_out) or has_label(uses, (PADDING,))
        if (padded or first.weights is not None) and is_mean(loss_fn, outputs, first, only.head, by_label=True):
            padding = "weight"
        elif not all(use.source.in_memory for use in uses) and declared.has_each_loss(loss_fn, outputs, labels):
            padding = "mask"
    elif pads and not (only.head and isinstance(loss_fn.type_for(outputs, labels), Mean)):
        # Even a loss that leaves -100 out would count each batch by its examples, and not by its labels.
        if hasattr(labels, "shape") and is_mean(loss_fn, outputs, first, only.head, by_label=True):
            padding = "weight"
        elif not any(each.probe for each in trials.values()):
            uses[-1].source.reader.warn_once(
                f"The labels are padded with -100, and nnxfit cannot leave those out of {loss_fn.name}, which is "
                "not a mean over single labels. Return Mean(losses * counted, counted) from it."
            )
    takes_weights = first.weights is None or padding == "weight" or is_mean(loss_fn, outputs, first, only.head)
    return replace(steps, padding=padding, takes_weights=takes_weights)  # type: ignore[arg-type]


def _seen(uses: Sequence[Use], name: str, enough: Callable[[Seen], bool]) -> Seen | None:
    return survey((by_name(each)[name] for use in uses for each in use.labels(use.in_full())), enough).get("")

"""Whether the labels are classes, where the loss is the user's own."""

import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from nnxfit._base.graph import types_of
from nnxfit._job.labels import Seen, outside, survey
from nnxfit._job.probe import LossProbe
from nnxfit._steps import classes
from nnxfit._steps.classes import PADDING, Task
from nnxfit._types import PyTree
from nnxfit.data._fields import count_examples, spec_of
from nnxfit.data._reader import BatchReader
from nnxfit.data._source import Source
from nnxfit.data._stream import Stream

_MOST_STRAYS = 4
_EXAMPLES_READ_AHEAD = 10_000


class Use(NamedTuple):
    """A data set, and what the job does with it."""

    source: Source
    trains: bool
    max_batches: int | None = None


def at_hand(use: Use) -> Iterator[PyTree]:
    """The batches that are cheap to read: all if in memory, many if the set is indexable, or a stream's first."""
    if use.source.in_memory:
        return use.source.read_through()
    if isinstance(use.source, Stream):
        return iter([use.source.first])
    most = -(-_EXAMPLES_READ_AHEAD // count_examples(use.source.first))
    return itertools.islice(use.source.read_through(), min(most, use.max_batches or most))


def by_form(uses: Sequence[Use]) -> list[list[Use]]:
    """Groups of data sets whose batches differ only in their number of examples and their dtypes."""
    groups: dict[Hashable, list[Use]] = {}
    for use in uses:
        spec = spec_of(use.source.first)
        groups.setdefault((spec.treedef, *(shape[1:] for shape in spec.shapes)), []).append(use)
    return list(groups.values())


@dataclass(frozen=True)
class OwnLoss:
    """What the user's loss makes of one array of labels. `task` is None where they are not classes."""

    task: Task | None = None
    probe: LossProbe | None = None  # where labels may be left out
    aligns: bool = False  # whether it was seen to compare each output with the label at its own position

    def counts_padding(self) -> bool:
        return self.probe is not None and self.probe.works and not self.probe.leaves_out(PADDING)

    def warn_of_strays(self, labels: np.ndarray, reader: BatchReader, *, drops_padding: bool = False) -> None:
        """Warns of labels that are not a class, but that the loss still counts."""
        if self.probe is None or not self.probe.works:
            return
        count = self.task.classes if self.task and self.task.form == "index" else sys.maxsize
        for label in outside(labels, count)[:_MOST_STRAYS].tolist():
            is_stray = not drops_padding if label == PADDING else self.task is not None
            if is_stray and not self.probe.leaves_out(label):
                reader.warn_once(
                    f"The label {label:g} is not a class, so class metrics leave it out, but the loss counts it. Leave "
                    "it out of the loss too, by returning Mean(losses * counted, counted)."
                )


def try_loss(
    loss: Callable[[jax.Array, jax.Array], jax.Array],
    outputs: jax.ShapeDtypeStruct,
    uses: Sequence[Use],
    labels_of: Callable[[PyTree], np.ndarray],
    *,
    wants_accuracy: bool,
) -> OwnLoss:
    """Finds out how the user's loss treats the labels.

    `outputs` belong to the first batch of the last use. With `wants_accuracy`, class numbers count as classes.
    """
    source = uses[-1].source
    labels = types_of(labels_of(source.first))
    form, count = classes.label_form(outputs.shape, labels.shape), classes.count_classes(outputs.shape)
    if form is None or labels.dtype.kind == "c" or not jax.dtypes.issubdtype(outputs.dtype, np.floating):
        return OwnLoss()
    if form == "index":
        probe, are_integers = LossProbe(loss, outputs, labels, form), labels.dtype.kind in "biu"
        left_out = probe.left_out_classes()
        if (left_out is not None and (probe.works or are_integers)) or wants_accuracy:
            return OwnLoss(Task(form, count, left_out or ()), probe, left_out is not None and probe.works)
        return OwnLoss(None, probe if are_integers else None)

    # By shape, these labels could also be regression targets, so their values decide.
    def has_many_values(seen: Seen) -> bool:
        return seen.many_values and not (form == "one-hot" and seen.distributions)

    seen = survey(map(labels_of, _all_that_can_be_seen(uses)), has_many_values).get("")
    if seen is None or has_many_values(seen):
        return OwnLoss()
    for use in uses:
        if not use.trains and not use.source.rereadable:
            source.reader.warn_once(
                f"{use.source.name} can be read only once, so its first batch decides whether its labels are classes "
                "and get an accuracy. To decide by all of them, pass a list, or a function that returns an iterator."
            )
    if form == "one-hot" and seen.distributions:
        return OwnLoss(Task(form, count, LossProbe(loss, outputs, labels, form).left_out_classes() or ()))
    probe = LossProbe(loss, outputs, labels, "tags")
    if not all(map(probe.leaves_out, seen.others)):
        return OwnLoss()
    # A softmax loss leaves rows of zeros out, and a sigmoid loss takes them for examples with no tag.
    is_padded_one_hot = form == "one-hot" and not seen.several and probe.leaves_out(0)
    return OwnLoss(Task("tags" if form == "one-hot" and not is_padded_one_hot else form, count), probe)


def _all_that_can_be_seen(uses: Sequence[Use]) -> Iterator[PyTree]:
    """Every batch that is scored, and those of the training set if it is in memory."""
    for source, trains, limit in uses:
        if source.in_memory or (source.rereadable and not trains):
            yield from itertools.islice(source.read_through(), None if source.arrays is not None else limit)
        elif not trains:
            yield source.first

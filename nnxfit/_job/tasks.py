"""Whether the labels are classes, where the loss is the user's own."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from nnxfit._base.types import PyTree
from nnxfit._job.labels import Seen, survey
from nnxfit._job.probe import LossProbe
from nnxfit._steps import classes
from nnxfit._steps.classes import PADDING, Task
from nnxfit.data._fields import spec_of
from nnxfit.data._source import Source


class Use(NamedTuple):
    """A data set, and what the job does with it."""

    source: Source
    trains: bool
    max_batches: int | None = None


def by_form(uses: Sequence[Use]) -> list[list[Use]]:
    """Groups of data sets whose batches differ only in their number of examples."""
    groups: dict[Hashable, list[Use]] = {}
    for use in uses:
        spec = spec_of(use.source.first)
        fields = ((shape[1:], dtype.kind) for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True))
        groups.setdefault((spec.treedef, *fields), []).append(use)
    return list(groups.values())


def find_task(
    loss: Callable[[jax.Array, jax.Array], jax.Array],
    outputs: jax.ShapeDtypeStruct,
    labels: jax.ShapeDtypeStruct,
    uses: Sequence[Use],
    labels_of: Callable[[PyTree], np.ndarray],
) -> tuple[Task | None, LossProbe | None]:
    """The task, if the labels are classes. With class numbers, also the probe that can be asked about others."""
    form, count = classes.label_form(outputs.shape, labels.shape), classes.count_classes(outputs.shape)
    if form is None or labels.dtype.kind == "c" or not jax.dtypes.issubdtype(outputs.dtype, np.floating):
        return None, None
    if form == "index":
        probe = LossProbe(loss, outputs, labels, form)
        left_out = probe.left_out_classes()
        are_classes = left_out is not None and (probe.works or labels.dtype.kind in "biu")
        return (Task(form, count, left_out or ()), probe) if are_classes else (None, None)

    # Shapes cannot tell these from a regression's targets, so their values must.
    def has_many_values(seen: Seen) -> bool:
        return seen.many_values and not (form == "one-hot" and seen.distributions)

    if (seen := survey(map(labels_of, _all_that_can_be_seen(uses)), has_many_values).get("")) is None:
        return None, None
    if form == "one-hot" and seen.distributions:
        return Task(form, count, LossProbe(loss, outputs, labels, form).left_out_classes() or ()), None
    if seen.many_values:
        return None, None
    strays, may_be_padded_rows = (*seen.others, *[PADDING] * seen.padding), form == "one-hot" and not seen.several
    if strays or may_be_padded_rows:
        probe = LossProbe(loss, outputs, labels, "tags")
        if not all(map(probe.leaves_out, strays)):
            return None, None
        if may_be_padded_rows and probe.leaves_out(0):  # as a softmax loss does with rows of zeros
            return Task(form, count), None
    return Task("tags" if form == "one-hot" else form, count), None


def _all_that_can_be_seen(uses: Sequence[Use]) -> Iterator[PyTree]:
    """Every batch that is scored, and those of the training set if it is in memory."""
    for source, trains, limit in uses:
        if source.in_memory or (source.rereadable and not trains):
            yield from itertools.islice(source.read_through(), None if source.arrays is not None else limit)
        elif not trains:
            yield source.first

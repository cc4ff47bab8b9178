"""The labels' values on the host: what they show about the task, and whether they fit it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass

import jax
import numpy as np

from nnxfit._base import cluster
from nnxfit._base.graph import by_path, name_of
from nnxfit._base.task import PADDING
from nnxfit._job.uses import Use
from nnxfit._steps.classes import Head
from nnxfit._steps.supervised import Supervised
from nnxfit._types import PyTree
from nnxfit.data._fields import TOKENS, Batch

_MOST_OTHERS = 4
_REGRESSION = "For regression, pass task='regression'."


@dataclass(frozen=True)
class Seen:
    """Facts about labels that do not depend on their order. A row is the last axis."""

    padding: bool = False
    others: tuple[float, ...] = ()  # the values other than 0, 1 and -100, or the first few of many
    distributions: bool = True  # every row sums to 1
    several: bool = False  # some row has several 1s

    @staticmethod
    def of(labels: np.ndarray) -> "Seen":
        real = labels != PADDING
        rest = labels[real & (labels != 0) & (labels != 1)]
        others: list[float] = []
        while rest.size and len(others) <= _MOST_OTHERS:
            others.append(float(rest[0].real))
            rest = rest[rest != rest[0]]
        several = bool(((labels == 1).sum(-1) > 1).any())
        return Seen(not real.all(), tuple(others), _are_distributions(labels[real.any(-1)]), several)

    def __or__(self, other: "Seen") -> "Seen":
        others = tuple(dict.fromkeys(self.others + other.others))[: _MOST_OTHERS + 1]
        distributions = self.distributions and other.distributions
        return Seen(self.padding or other.padding, others, distributions, self.several or other.several)

    @property
    def many_values(self) -> bool:
        return len(self.others) > _MOST_OTHERS


def survey(batches: Iterable[PyTree], enough: Callable[[Seen], bool]) -> dict[str, Seen]:
    """Summarises each array of labels over all processes. It stops reading when every summary is `enough`."""

    def read() -> dict[str, tuple[object, ...]]:
        seen: dict[str, Seen] = {}
        for batch in batches:
            for name, labels in by_name(batch).items():
                seen[name] = seen.get(name, Seen()) | Seen.of(labels)
            if all(map(enough, seen.values())):
                break
        return {name: astuple(each) for name, each in seen.items()}

    total: dict[str, Seen] = {}
    for found in cluster.together(read):
        for name, (padding, others, *rest) in found.items():
            total[name] = total.get(name, Seen()) | Seen(padding, tuple(others), *rest)
    return total


def by_name(tree: PyTree) -> dict[str, PyTree]:
    """The arrays of labels or outputs. A single one has an empty name."""
    return {"": tree} if hasattr(tree, "shape") else {name_of(path): leaf for path, leaf in by_path(tree).items()}


def counted(labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The labels whose weight is not 0. They keep their rows, unless each label has its own weight."""
    if weights is None or weights.all():
        return labels
    while weights.shape != labels.shape[: weights.ndim] and weights.shape[-1] == 1:
        weights = weights[..., 0]
    return labels[weights != 0]


def has_label(uses: Sequence[Use], wanted: tuple[int, ...]) -> bool:
    """Whether one of these labels is in the data that is in memory, or comes with its padding."""
    if PADDING in wanted and any(use.source.padding and use.source.padding.pads_labels for use in uses):
        return True
    seen = (each for use in uses for each in (use.first.labels, *use.labels(use.in_memory())))
    return any(cluster.together(lambda: any(np.isin(x, wanted).any() for each in seen for x in jax.tree.leaves(each))))


def pad_tokens(use: Use, left_out: tuple[int, ...]) -> tuple[int, ...]:
    """The tokens that are padding at the start of a text. One that starts every text, just once, is not."""
    tokens = use.first.inputs.get(TOKENS, next(iter(use.first.inputs.values())))
    if not left_out or np.shape(tokens) != use.first.labels.shape:
        return ()
    is_left_out = np.isin(tokens, left_out)
    starts_all = is_left_out[:, 0].all() and not is_left_out[~is_left_out.all(1), 1].any()
    return () if all(cluster.gather(bool(starts_all))) else left_out


def any_counts(steps: Supervised, batch: Batch) -> bool:
    for name, labels in by_name(batch.labels).items():
        kept = ~np.isin(labels, (*steps.ignored, *(steps.heads[name].left_out if name in steps.heads else ())))
        if steps.shifts:
            kept[:, 0] = False
        if counted(kept, batch.weights if steps.takes_weights else None).any():
            return True
    return False


def warn_if_none_counts(use: Use, has_any: Callable[[PyTree], bool]) -> None:
    if not any(cluster.together(lambda: has_any(use.first) or any(map(has_any, use.as_stepped())))):
        where = use.source.name if use.source.in_memory and use.augmented is None else f"the start of {use.source.name}"
        use.source.reader.warn_once(
            f"No label in {where} counts, so nothing is learnt from it. Each is -100, is ignored or has the weight 0. "
            "If the texts were truncated, check that more than their prompts is left."
        )


def label_problem(
    head: Head, labels: np.ndarray, ignored: tuple[int, ...], *, soft: bool, zero_rows: bool
) -> str | None:
    """Why these labels do not go with the head, if they do not.

    Args:
        soft: whether a yes or no may be a probability.
        zero_rows: whether a one-hot row may be all zeros.
    """
    if head.form == "values":
        return None
    if head.form == "one-hot":
        if _are_distributions(labels):
            return None
        if _are_distributions(labels[(labels != PADDING).any(-1) & (labels.any(-1) | (not zero_rows))]):
            return None
        return (
            "Labels with the logits' shape must be one-hot rows or probabilities, which sum to 1, and these do not. "
            f"If they are tags, pass task='tags'. {_REGRESSION}"
        )
    may_be_fractions = labels.dtype.kind in "biu" or (soft and head.form != "index")
    if not may_be_fractions and not (is_whole := labels == np.round(labels)).all():
        return f"Labels must be class numbers, got {labels[~is_whole].flat[0]}. {_REGRESSION}"
    count = head.classes if head.form == "index" else 2
    if (wrong := np.setdiff1d(outside(labels, count), ignored)).size:
        outputs = {"index": f"a model with {count} logits", "binary": "a model with one logit", "tags": "tags"}
        return (
            f"Labels must lie in 0..{count - 1} for {outputs[head.form]}, got {wrong[0]}. Number the classes from 0, "
            f"and give the model an output for each. To leave a label out, make it -100, or pass "
            f"task=Task(..., ignore={wrong[0]:g}). {_REGRESSION}"
        )
    return None


def outside(labels: np.ndarray, classes: float) -> np.ndarray:
    """The distinct values that are not class numbers."""
    if not labels.size or (labels.min() >= 0 and labels.max() <= classes - 1):
        return labels[:0]
    return np.unique(labels[(labels < 0) | (labels > classes - 1)])


def _are_distributions(rows: np.ndarray) -> bool:
    if np.iscomplexobj(rows):
        return False
    return not rows.size or bool(rows.min() >= 0 and np.abs(rows.sum(-1, dtype=np.float32) - 1).max() < 0.02)

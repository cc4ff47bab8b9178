"""The labels' values on the host: what they show about the task, and whether they fit it."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass

import numpy as np

from nnxfit._base import cluster
from nnxfit._base.graph import by_path, name_of
from nnxfit._steps.classes import PADDING, Task
from nnxfit._types import PyTree

_MOST_OTHERS = 4
_REGRESSION = "For regression, pass a loss_fn such as nnxfit.metrics.mse."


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


def label_problem(task: Task, labels: np.ndarray) -> str | None:
    """What keeps the default loss from taking these labels, if anything."""
    if task.form == "one-hot":
        if _are_distributions(labels) or _are_distributions(labels[(labels != PADDING).any(-1)]):
            return None
        return (
            "Labels with the logits' shape must be one-hot rows or probabilities, which sum to 1, and these do not. "
            f"If they are tags, pass loss_fn=optax.sigmoid_binary_cross_entropy. {_REGRESSION}"
        )
    if labels.dtype.kind not in "biu" and not (is_whole := labels == np.round(labels)).all():
        return f"Labels must be class numbers, got {labels[~is_whole].flat[0]}. {_REGRESSION}"
    count = task.classes if task.form == "index" else 2
    if (wrong := outside(labels, count)).size and (wrong := wrong[wrong != PADDING]).size:
        outputs = {"index": f"a model with {count} logits", "binary": "a model with one logit", "tags": "tags"}
        return (
            f"Labels must lie in 0..{count - 1} for {outputs[task.form]}, got {wrong[0]}. Number the classes from 0, "
            f"and give the model an output for each. To leave a label out, make it -100. {_REGRESSION}"
        )
    return None


def outside(labels: np.ndarray, classes: int) -> np.ndarray:
    """The distinct values that are not class numbers."""
    if not labels.size or (labels.min() >= 0 and labels.max() < classes):
        return labels[:0]
    return np.unique(labels[(labels < 0) | (labels >= classes)])


def _are_distributions(rows: np.ndarray) -> bool:
    if np.iscomplexobj(rows):
        return False
    return not rows.size or bool(rows.min() >= 0 and np.abs(rows.sum(-1, dtype=np.float32) - 1).max() < 0.02)

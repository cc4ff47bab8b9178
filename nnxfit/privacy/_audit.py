"""From the scores of shadow models to an audit: the membership tests, their ROC curves, and the report."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from flax import nnx

from nnxfit._base import checks, text
from nnxfit._base.files import PathLike
from nnxfit._inference import predict
from nnxfit._job.fields import CallReader
from nnxfit._report.figures import figure
from nnxfit._types import Data, PyTree

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_FPRS = (0.001, 0.01)
_ONLINE_FIXED = "online, fixed variance"
_MIN_DEVIATION = 1e-6
_MODELS_FOR_OWN_VARIANCES = 64  # Carlini et al. find a fixed variance better below this
_FALSE_POSITIVES_FOR_A_STEADY_RATE = 10


class Audit:
    """How well each membership test tells a model's training examples from other examples. It prints as a table.

    `audit` and `audit_scores` return one. A target is a model that the tests attack.

    Args:
        masks: see the attribute.
        scores: see the attribute.
        fprs: the false positive rates at which to report the true positive rate.
        target: `(members, scores)` of one model, each with a value for each example. None makes each shadow model the
            target in turn.

    Attributes:
        results: `results[test][figure]` has a value for each target. The figures are "auc" and, for each
            false positive rate, "tpr@0.001" and so on; NaN where there are too few examples to measure it.
        notes: what limits these figures.
        masks: `(models, examples)`, true where a shadow model trained on an example.
        scores: `(models, examples)`, each shadow model's log-odds of the true class.

    >>> from nnxfit import privacy
    >>> masks = privacy.membership_masks(6, 40)
    >>> scores = np.random.default_rng(0).normal(10 * masks)  # members score much higher
    >>> report = privacy.Audit(masks, scores, fprs=[0.1])
    >>> report.results["global threshold"]["tpr@0.1"].tolist()
    [1.0, 1.0, 1.0, 1.0, 1.0, 1.0]
    """

    def __init__(
        self,
        masks: np.ndarray,
        scores: np.ndarray,
        fprs: Sequence[float],
        target: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.masks, self.scores, self._fprs = masks, scores, fprs
        members = masks if target is None else target[0][None]
        if not (members.any(axis=1) & ~members.all(axis=1)).all():
            raise ValueError("Each audited model needs examples that it trained on, and others that it did not.")
        self._outsiders = outsiders = int((~members).sum(axis=1).min())
        self._grid = np.geomspace(1 / outsiders, 1, 200)
        self._curves: dict[str, list[np.ndarray]] = {}
        figures: dict[str, dict[str, list[float]]] = {}
        exposure = np.zeros(masks.shape[1])
        for i, truth in enumerate(members):
            others = np.arange(len(masks)) != i if target is None else slice(None)
            tests = membership_tests(scores[i] if target is None else target[1], masks[others], scores[others])
            exposure += np.where(truth, tests[_ONLINE_FIXED], 0)
            for name, evidence in tests.items():
                curve = roc(truth, evidence)
                self._curves.setdefault(name, []).append(_tpr_at(curve, self._grid))
                found = {f"tpr@{f:g}": _tpr_at(curve, f) if f * outsiders >= 1 else math.nan for f in fprs}
                for key, value in {"auc": np.trapezoid(curve[1], curve[0]), **found}.items():
                    figures.setdefault(name, {}).setdefault(key, []).append(float(value))
        self.results = {name: {key: np.array(v) for key, v in found.items()} for name, found in figures.items()}
        self._exposure = np.where(members.any(axis=0), exposure / np.maximum(members.sum(axis=0), 1), -np.inf)
        self._targets = len(members)
        self.notes = self._limits()

    def most_exposed(self, count: int = 10) -> list[tuple[int, float]]:
        """Finds the examples whose membership is easiest to detect.

        Args:
            count: the largest number of examples to return.

        Returns:
            Pairs `(index, log-likelihood ratio)`, the highest ratio first. The ratio comes from the online test with
            fixed variance, and is averaged over the targets that trained on the example.

        >>> from nnxfit import privacy
        >>> masks = privacy.membership_masks(6, 40)
        >>> scores = np.random.default_rng(0).normal(10 * masks)  # members score much higher
        >>> scores[:, 7] += 100 * masks[:, 7]  # the models memorise example 7
        >>> [index for index, ratio in privacy.audit_scores(masks, scores).most_exposed(1)]
        [7]
        """
        order = np.argsort(-self._exposure, kind="stable")[: checks.whole("count", count)]
        return [(int(i), float(self._exposure[i])) for i in order if self._exposure[i] > -np.inf]

    def of(self, model: nnx.Module, data: Data, members: np.ndarray) -> "Audit":
        """Audits your own model against these shadow models.

        Args:
            model: a trained classifier.
            data: the arrays that the shadow models' subsets were drawn from.
            members: a boolean for each example, true if the model trained on it.

        Returns:
            A new `Audit`, whose only target is `model`.

        >>> from nnxfit import privacy
        >>> masks = privacy.membership_masks(6, 40)
        >>> scores = np.random.default_rng(0).normal(10 * masks)  # members score much higher
        >>> members = np.arange(40) < 20
        >>> data = (10.0 * members[:, None], np.ones(40, int))  # logits that are high for the members alone
        >>> report = privacy.audit_scores(masks, scores).of(nnx.Sequential(nnx.identity), data, members)
        >>> report.results["global threshold"]["auc"].tolist()
        [1.0]
        """
        members, examples = np.asarray(members), self.masks.shape[1]
        inputs, labels = inputs_and_labels(data)
        if members.dtype != bool or members.shape != labels.shape[:1] or len(members) < examples:
            raise ValueError(
                f"members must be a boolean mask over data, which has the shadows' {examples} examples first. Got "
                f"{members.dtype} of shape {members.shape} for {len(labels)} examples."
            )
        scores = confidence(predict(model, (inputs,)), labels)
        return Audit(self.masks, self.scores, self._fprs, (members[:examples], _finite(scores[:examples])))

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Draws each test's mean ROC curve on log-log axes. Needs the extra `plot`.

        Args:
            path: a file to save the picture to. None saves nothing.

        Returns:
            The matplotlib figure.

        >>> from nnxfit import privacy
        >>> masks = privacy.membership_masks(6, 40)
        >>> scores = np.random.default_rng(0).normal(10 * masks)  # members score much higher
        >>> privacy.audit_scores(masks, scores).plot().axes[0].lines[-2].get_label()
        'global threshold (AUC 1.000)'
        """
        with figure(path, size=(5.2, 4.6)) as drawn:
            (axes,) = drawn.axes
            for name, curves in self._curves.items():
                axes.loglog(
                    self._grid, np.mean(curves, axis=0), label=f"{name} (AUC {self.results[name]['auc'].mean():.3f})"
                )
            axes.loglog(self._grid, self._grid, color="grey", linestyle=":", label="chance")
            limits = (self._grid[0] / 1.2, 1)
            axes.set(xlabel="false positive rate", ylabel="true positive rate", xlim=limits, ylim=limits)
            axes.legend(frameon=False, fontsize="small", loc="lower right")
        return drawn

    def __repr__(self) -> str:
        def cell(key: str, values: np.ndarray) -> str:
            style = ".3f" if key == "auc" else ".2%"
            spread = f" +- {values.std(ddof=1):{style}}" if len(values) > 1 else ""
            return "n/a" if np.isnan(values).any() else f"{values.mean():{style}}{spread}"

        header = ["test", "AUC", *(f"TPR at {100 * fpr:g}% FPR" for fpr in self._fprs)]
        rows = [[name, *(cell(*each) for each in found.items())] for name, found in self.results.items()]
        models, examples = self.masks.shape
        targets = "each the target in turn (mean +- deviation)" if self._targets > 1 else "against one target"
        exposed = ", ".join(str(index) for index, _ in self.most_exposed())
        lines = [f"{models} shadow models on {examples:,} examples, {targets}", text.table(header, rows)]
        return "\n".join([*lines, f"Most exposed examples: {exposed}", *self.notes])

    def _limits(self) -> list[str]:
        notes = []
        for fpr in self._fprs:
            needed = math.ceil(_FALSE_POSITIVES_FOR_A_STEADY_RATE / fpr)
            if self._outsiders < needed:
                verdict = "cannot be measured" if fpr * self._outsiders < 1 else "is noisy"
                notes.append(
                    f"TPR at {100 * fpr:g}% FPR {verdict}: a target has as few as {self._outsiders:,} non-members, "
                    f"and a reliable figure needs {needed:,}."
                )
        if len(self.masks) < _MODELS_FOR_OWN_VARIANCES:
            notes.append(
                f"With under {_MODELS_FOR_OWN_VARIANCES} models, per-example variances are rough: at low FPR, "
                "trust the tests with fixed variance."
            )
        return notes


def audit_scores(masks: np.ndarray, scores: np.ndarray, *, fprs: Sequence[float] = DEFAULT_FPRS) -> Audit:
    """Audits each model in turn against all the others.

    Args:
        masks: boolean `(models, examples)`, true where a model trained on an example.
        scores: the same shape. Each is higher where a model fits an example better, and roughly Gaussian.
        fprs: the false positive rates at which to report the true positive rate.

    Returns:
        An `Audit`, with a result for each model.

    >>> from nnxfit import privacy
    >>> masks = privacy.membership_masks(6, 40)
    >>> scores = np.random.default_rng(0).normal(10 * masks)  # members score much higher
    >>> float(privacy.audit_scores(masks, scores).results["global threshold"]["auc"].mean().round(3))
    1.0
    """
    masks, scores = np.asarray(masks), np.asarray(scores, np.float64)
    if masks.dtype != bool or masks.ndim != 2 or scores.shape != masks.shape:
        raise ValueError(
            f"Expected boolean masks and scores, both shaped (models, examples), got {masks.dtype} {masks.shape} "
            f"and {scores.shape}."
        )
    return Audit(masks, _finite(scores), checked_fprs(fprs))


def checked_fprs(fprs: Sequence[float]) -> list[float]:
    if not all(0 < fpr < 1 for fpr in fprs):
        raise ValueError(f"fprs must lie between 0 and 1, as 0.001 does for 0.1%, got {fprs}.")
    return list(dict.fromkeys(fprs))


def inputs_and_labels(data: Data) -> tuple[PyTree, np.ndarray]:
    """Whole arrays, read as they are for a model of one input. Each shadow model is built only later."""
    batch = CallReader(nnx.Sequential(lambda inputs: inputs)).whole_set(data)
    return batch.inputs["inputs"], batch.labels


def confidence(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """log(p / (1 - p)) for the true class. From logits, since p itself often rounds to 1."""
    logits = np.asarray(logits, np.float64).reshape(len(logits), -1)
    if logits.shape[1] == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    classes = labels.argmax(-1) if labels.shape == logits.shape else labels.reshape(-1).astype(int)
    is_true = classes[:, None] == np.arange(logits.shape[1])
    if len(classes) != len(logits) or not is_true.any(axis=1).all():
        raise ValueError(f"An audit needs one class in 0..{logits.shape[1] - 1} for each example.")
    return logits[is_true] - np.logaddexp.reduce(np.where(is_true, -np.inf, logits), axis=1)


def membership_tests(target: np.ndarray, masks: np.ndarray, scores: np.ndarray) -> dict[str, np.ndarray]:
    """For each test, a value for each example. It is higher if the target more likely trained on the example."""
    inside, outside = _equal_counts(masks, scores), _equal_counts(~masks, scores)
    if min(len(inside), len(outside)) < 2:
        raise ValueError(
            "Too few shadow models: beside the target, each example needs 2 that trained on it and 2 that did "
            f"not, and some have {len(inside)} and {len(outside)}. With pkeep=0.5 that takes 6 models; 16 is usual."
        )
    tests = {}
    for suffix, fixed in (("", False), (", fixed variance", True)):
        (z_in, deviation_in), (z_out, deviation_out) = (_standardise(target, x, fixed) for x in (inside, outside))
        tests["online" + suffix] = (z_out**2 - z_in**2) / 2 + np.log(deviation_out / deviation_in)
        tests["offline" + suffix] = z_out
    return dict(sorted(tests.items(), key=lambda test: "offline" in test[0])) | {"global threshold": target}


def roc(members: np.ndarray, evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates at every threshold. Equal values fall on one side together."""
    order = np.argsort(-evidence, kind="stable")
    cuts = np.append(np.flatnonzero(np.diff(evidence[order])), len(order) - 1)
    false, true = (np.append(0, np.cumsum(side[order])[cuts]) / side.sum() for side in (~members, members))
    return false, true


def _tpr_at(curve: tuple[np.ndarray, np.ndarray], fpr: float | np.ndarray) -> np.ndarray:
    """The highest true positive rate at which the false positive rate is at most `fpr`."""
    return curve[1][np.searchsorted(curve[0], fpr, side="right") - 1]


def _equal_counts(masks: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The same number of picked scores for every example.

    When the target is left out of balanced masks, each of its training examples is in one shadow model fewer than
    the other examples. If all scores were used, that count alone would reveal membership.
    """
    picked_first = np.argsort(~masks, axis=0, kind="stable")[: masks.sum(axis=0).min()]
    return np.take_along_axis(scores, picked_first, axis=0)


def _standardise(target: np.ndarray, shadows: np.ndarray, fixed: bool) -> tuple[np.ndarray, np.ndarray]:
    variance = shadows.var(axis=0, ddof=1)
    deviation = np.maximum(np.sqrt(variance.mean() if fixed else variance), _MIN_DEVIATION)
    return (target - shadows.mean(axis=0)) / deviation, deviation


def _finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise ValueError("Some scores are NaN or infinite. Compute them from logits, and leave out diverged models.")
    return scores

"""Membership tests and their ROC curves, in NumPy."""

import numpy as np

ONLINE_FIXED = "online, fixed variance"
_MIN_DEVIATION = 1e-6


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


def tpr_at(curve: tuple[np.ndarray, np.ndarray], fpr: float | np.ndarray) -> np.ndarray:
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

"""Cross-entropy with label smoothing, class weights and an ignored label, as PyTorch defines it."""

import jax
import jax.numpy as jnp
import numpy as np

from nnxfit._steps import classes
from nnxfit._steps.classes import PADDING
from nnxfit._steps.readings import Mean, widen


def cross_entropy(
    logits: jax.Array, labels: jax.Array, smoothing: float, class_weights: np.ndarray | None, ignore: int
) -> Mean:
    form, logits = classes.known_form(logits, labels), widen(logits)
    if form in ("binary", "tags"):  # each logit is a choice between two classes
        labels, logits = widen(labels).reshape(logits.shape), jnp.stack([jnp.zeros_like(logits), logits], axis=-1)
    count = logits.shape[-1]
    if class_weights is not None and len(class_weights) != count:
        raise ValueError(f"class_weights must have a weight for each of the {count} classes, got {len(class_weights)}.")
    if form == "one-hot":
        targets = widen(labels)
        counted = (targets.max(-1) > 0) & (targets.argmax(-1) != ignore)
    else:
        labels = widen(labels).reshape(logits.shape[:-1])
        counted = (labels != ignore) & (labels != PADDING)
        targets = (
            widen(labels[..., None] == jnp.arange(count)) if form == "index" else jnp.stack([1 - labels, labels], -1)
        )
    scale = 1.0 if class_weights is None else class_weights.astype(logits.dtype)
    pull = jnp.where(counted[..., None], (targets * (1 - smoothing) + smoothing / count) * scale, 0)
    losses = -(pull * jnp.where(pull != 0, jax.nn.log_softmax(logits), 0)).sum(-1)
    if form == "one-hot":
        return Mean(losses.sum(), counted.sum())
    # A label that is not a class gives an infinite loss, so that the mistake cannot go unnoticed.
    losses = jnp.where(~counted | ((labels >= 0) & (labels <= count - 1)), losses, jnp.inf)
    return Mean(losses.sum(), jnp.where(counted, (targets * scale).sum(-1), 0).sum())

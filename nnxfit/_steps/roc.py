"""The area under the ROC curve, from a summary of the scores that has a fixed size.

Scores are stored as they come. When the store is full, neighbours are merged into groups of equal weight. The groups
follow the scores, so their scale does not matter, as it would to bins.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.devices import unsplit
from nnxfit._steps import classes
from nnxfit._steps.readings import Tally, widen

# Scores for each curve: many for a few curves, and enough for an error below 1e-3 for any number of them.
_MOST_STORED, _LEAST_STORED, _STORED_IN_ALL = 2**15, 2**12, 2**19


def tally(outputs: jax.Array, labels: jax.Array) -> Tally:
    """The tally's inputs are shaped (*examples, classes, ways).

    One batch cannot show whether its labels are one-hot rows or tags, so such labels are counted in both ways.
    """
    form = classes.known_form(outputs, labels)
    outputs, labels = unsplit(outputs), unsplit(labels)
    ways = []
    if form in ("index", "one-hot"):
        _, true, counted = classes.compare(outputs, labels, form)
        positive = true[..., None] == jnp.arange(outputs.shape[-1])
        ways.append((_log_odds(outputs), positive, jnp.broadcast_to(counted[..., None], outputs.shape)))
    if form != "index":
        scores = widen(outputs if outputs.ndim > 1 else outputs[:, None])
        _, true, counted = classes.compare(scores, labels, "tags")
        ways.append((scores, true == 1, counted))
    scores, positive, counted = (jnp.stack(each, axis=-1) for each in zip(*ways, strict=True))
    several = (positive[..., -1].sum(-1) > 1).ravel()
    inputs = {"scores": scores, "positive": positive, "weights": widen(counted), "several": several}
    return Tally(inputs, Curves(scores.shape[-2], len(ways), scores.dtype), weights="weights")


class Curves(nnx.Metric):
    """For each class, scores with the weight of the negative and of the positive examples at each."""

    def __init__(self, count: int, ways: int, dtype: np.dtype) -> None:
        size = int(np.clip(_STORED_IN_ALL // (count * ways), _LEAST_STORED, _MOST_STORED))
        self.ways = ways
        self.stored = nnx.metrics.MetricState(np.zeros((3, size, count * ways), dtype))
        self.used = nnx.metrics.MetricState(np.zeros((), np.int32))
        self.are_tags = nnx.metrics.MetricState(np.zeros((), bool))
        self.has_nan = nnx.metrics.MetricState(np.zeros((), bool))

    def reset(self) -> None:
        for state in (self.stored, self.used, self.are_tags, self.has_nan):
            state.set_value(np.zeros(state.shape, state.dtype))

    def update(  # type: ignore[override]
        self, *, scores: jax.Array, positive: jax.Array, weights: jax.Array, several: jax.Array
    ) -> None:
        stored, used = self.stored.get_value(), self.used.get_value()
        size, is_nan = stored.shape[1], jnp.isnan(scores)
        new = jnp.stack([jnp.where(is_nan, 0, scores), weights * ~positive, weights * positive])
        new = new.reshape(3, -1, stored.shape[-1]).astype(stored.dtype)

        def appended() -> tuple[jax.Array, jax.Array]:
            return jax.lax.dynamic_update_slice_in_dim(stored, new, used, 1), used + new.shape[1]

        def merged() -> tuple[jax.Array, jax.Array]:
            return jax.vmap(partial(_merge, size // 2), -1, -1)(stored, new), jnp.int32(size // 2)

        stored, used = merged() if new.shape[1] > size else jax.lax.cond(used + new.shape[1] > size, merged, appended)
        self.stored.set_value(stored)
        self.used.set_value(used)
        self.are_tags.set_value(self.are_tags.get_value() | several.any())
        self.has_nan.set_value(self.has_nan.get_value() | (is_nan & (weights != 0)).any())

    def compute(self) -> float:
        curves = np.asarray(self.stored.get_value())[:, : int(self.used.get_value())].transpose(2, 0, 1)
        way = self.ways - 1 if self.are_tags.get_value() else 0
        areas = [_area(*curve) for curve in curves[way :: self.ways] if curve[1].any() and curve[2].any()]
        return float(np.mean(areas)) if areas and not self.has_nan.get_value() else np.nan


def _merge(groups: int, stored: jax.Array, new: jax.Array) -> jax.Array:
    """One curve in this many groups. Equal scores stay together, and a group takes the score of its heaviest."""
    both = jnp.concatenate([stored, new], axis=1)
    order = jnp.argsort(both[0], stable=False)
    scores, weights, is_new = both[0, order], both[1:, order].T, (order >= stored.shape[1])[:, None]
    rank = jnp.cumsum(scores != jnp.concatenate([scores[:1], scores[:-1]]))
    # Added apart, because a float32 that has reached 2**24 no longer grows by 1.
    old, added = (jax.ops.segment_sum(weights * part, rank, len(rank)) for part in (~is_new, is_new))
    scores, weights = jnp.zeros_like(scores).at[rank].set(scores), old + added
    mass = weights.sum(1)
    middle = (jnp.cumsum(mass) - mass / 2) / jnp.maximum(mass.sum(), jnp.finfo(mass.dtype).tiny)
    group = jnp.minimum(middle * groups, groups - 1).astype(jnp.int32)
    heaviest = mass == jax.ops.segment_max(mass, group, groups)[group]
    size = stored.shape[1]
    scores = jax.ops.segment_max(jnp.where(heaviest, scores, -jnp.inf), group, size)
    return jnp.concatenate([scores[None], jax.ops.segment_sum(weights, group, size).T])


def _area(scores: np.ndarray, negative: np.ndarray, positive: np.ndarray) -> float:
    rank = np.unique(scores, return_inverse=True)[1]
    negative, positive = np.bincount(rank, negative), np.bincount(rank, positive)
    return float(positive @ (np.cumsum(negative) - negative / 2) / (positive.sum() * negative.sum()))


def _log_odds(outputs: jax.Array) -> jax.Array:
    """Each class against the rest. It ranks as the softmax does, and does not round to 0 or 1 in the tails."""
    tolerance, outputs = 1e-2 if outputs.dtype.itemsize == 2 else 1e-4, widen(outputs)
    is_top = outputs.argmax(-1, keepdims=True) == jnp.arange(outputs.shape[-1])
    shifted = outputs - outputs.max(-1, keepdims=True)
    others = jnp.exp(shifted).sum(-1, keepdims=True) - jnp.where(is_top, 0, jnp.exp(shifted))
    of_top = -jax.nn.logsumexp(jnp.where(is_top, -jnp.inf, shifted), axis=-1, keepdims=True)
    as_probabilities = jnp.clip(outputs, 0, 1)
    sums_to_one = jnp.abs(outputs.sum(-1) - 1) < tolerance
    return jnp.where(
        ((outputs >= 0).all(-1) & sums_to_one)[..., None],
        jnp.log(as_probabilities) - jnp.log1p(-as_probabilities),
        jnp.where(is_top, of_top, shifted - jnp.log(others)),
    )

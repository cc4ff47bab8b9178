"""A batch's gradient, computed one part at a time."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from nnxfit._base.devices import unsplit
from nnxfit._base.graph import Arrays
from nnxfit._compiler import means
from nnxfit._steps.clock import Clock
from nnxfit._steps.readings import Reading, Tally, widen
from nnxfit._types import Leaf, PyTree
from nnxfit.data._fields import BatchSpec, count_examples, lengths, spec_of


class Pass(NamedTuple):
    """What a forward pass gives beside its loss."""

    as_mean: jax.Array  # the loss as `readings.as_mean` gives it
    weight: jax.Array | None  # what the loss is a mean over, if it says so
    report: dict[str, Reading]
    changes: dict[int, Leaf]


Forward = Callable[..., tuple[jax.Array, Pass]]  # of (params, all arrays, batch, clock)
Differentiate = Callable[..., tuple[jax.Array, Pass, Arrays]]  # which gives the gradient too


def refuse_batch_statistics(model: nnx.Module) -> None:
    for path, module in nnx.iter_modules(model):
        if isinstance(module, nnx.BatchNorm) and not module.use_running_average:
            raise ValueError(
                f"With microbatches, the BatchNorm at {'/'.join(map(str, path))} would normalise each part by "
                "itself, and the update would not be the whole batch's. Use GroupNorm or LayerNorm, freeze it, "
                "or leave microbatches at 1."
            )


def in_parts(forward: Forward, with_gradient: Callable[[Forward], Differentiate], most_parts: int) -> Differentiate:
    """The same outcome from several passes, whose sizes differ by at most one example.

    A `Mean` weights its part by its count. Any other loss weights it by its examples. If that loss holds means with
    counts of their own, such as one over tokens, each is divided by the part's share of the whole batch's count.
    """

    def terms_of(params: Arrays, arrays: Arrays, batch: PyTree, clock: Clock) -> means.Terms:
        return means.Terms(lambda model, batch: forward(*model, batch, clock), (params, arrays), batch)

    def with_divisors(params: Arrays, arrays: Arrays, batch: PyTree, clock: Clock, divisors: jax.Array) -> PyTree:
        return terms_of(params, arrays, batch, clock).compute(divisors)[0]

    def accumulate(params: Arrays, arrays: Arrays, batch: PyTree, clock: Clock) -> tuple[jax.Array, Pass, Arrays]:
        # The fields to cut are those of the most common length, even where the labels have another.
        spec = spec_of(batch)._replace(size=lengths(batch).most_common(1)[0][0])
        scan = partial(_scan_parts, batch, clock, spec, min(most_parts, spec.size))
        model, changed, divisors = (params, arrays), set[int](), None
        if why := means.obstacle(lambda m, b: forward(*m, b, clock)[1].as_mean, model, batch, spec.size):
            warnings.warn(
                f"With microbatches, the update is not the whole batch's, since the loss {why}. Return a loss for each "
                "example or a Mean, or leave microbatches at 1.",
                stacklevel=1,
            )
        terms = means.counted_means(lambda m, b: forward(*m, b, clock), model, batch)
        if terms and terms.outputs[1].weight is None:  # XLA drops all of this pass that the counts do not need
            _, found = scan(lambda _, part, clock, share: (None, terms_of(*model, part, clock).compute()[2]), None)
            divisors = terms.divisors(jnp.concatenate(found).sum(0))

        def add(carry: PyTree, part: PyTree, clock: Clock, share: float) -> tuple[PyTree, dict[str, Reading]]:
            sums, arrays = carry
            if divisors is None:
                loss, one, grads = with_gradient(forward)(params, arrays, part, clock)
            else:
                loss, one, grads = with_gradient(with_divisors)(params, arrays, part, clock, divisors * share)
            changed.update(one.changes)
            arrays = [jnp.asarray(one.changes.get(i, old), old.dtype) for i, old in enumerate(arrays)]
            weight = widen(count_examples(part)) if one.weight is None else one.weight
            weighted = (weight * loss, [weight * widen(grad) for grad in grads], weight)
            return (jax.tree.map(jnp.add, sums, weighted), arrays), one.report

        zero = widen(0.0)
        start = ((zero, [jnp.zeros_like(widen(p)) for p in params], zero), list(map(jnp.asarray, arrays)))
        ((total, grads, weight), arrays), reports = scan(add, start)
        divisor = jnp.where(weight > 0, weight, 1)
        whole = Pass(
            as_mean=total / spec.size,
            weight=weight,
            report={name: _join([each[name] for each in reports]) for name in reports[0]},
            changes={i: arrays[i] for i in sorted(changed)},
        )
        return total / divisor, whole, [(g / divisor).astype(p.dtype) for g, p in zip(grads, params, strict=True)]

    return accumulate


def _scan_parts(
    batch: PyTree, clock: Clock, spec: BatchSpec, parts: int, step: Callable[..., PyTree], carry: PyTree
) -> tuple[PyTree, list[PyTree]]:
    """Scans `step(carry, part, its clock, its share of the batch)`. The longer parts have a scan of their own."""
    leaves = list(zip(jax.tree.leaves(batch), spec.batched, strict=True))

    def one(carry: PyTree, part: tuple[jax.Array, Arrays]) -> PyTree:
        number, rows, share = part[0], iter(part[1]), len(part[1][0]) / spec.size
        batch = jax.tree.unflatten(spec.treedef, [next(rows) if batched else leaf for leaf, batched in leaves])
        return step(carry, batch, clock._replace(key=jax.random.fold_in(clock.key, number)), share)

    rows, longer = divmod(spec.size, parts)
    stacks, start, first = [], 0, 0
    for count, size in ((longer, rows + 1), (parts - longer, rows)):
        if count:
            # Strided, so that on a mesh every part has rows on every device.
            cut = [_strided(x[start : start + count * size], count) for x, batched in leaves if batched]
            carry, stack = jax.lax.scan(one, carry, (first + jnp.arange(count), cut))
            stacks.append(stack)
            start, first = start + count * size, first + count
    return carry, stacks


def _strided(rows: jax.Array, parts: int) -> jax.Array:
    return rows.reshape(-1, parts, *rows.shape[1:]).swapaxes(0, 1)


def _join(stacks: list[PyTree]) -> PyTree:
    """One reading from readings that each have a leading axis of parts."""
    if isinstance(stacks[0], Tally):

        def rows(*arrays: jax.Array) -> jax.Array:
            return jnp.concatenate([unsplit(x).reshape(-1, *x.shape[2:]) for x in arrays])

        return dataclasses.replace(stacks[0], inputs=jax.tree.map(rows, *(stack.inputs for stack in stacks)))
    values = jax.tree.map(lambda *arrays: sum(x.sum(0) for x in arrays), *(stack.values for stack in stacks))
    return dataclasses.replace(stacks[0], values=values)

"""A batch's gradient, computed one part at a time."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from nnxfit._base.devices import unsplit
from nnxfit._base.graph import Arrays
from nnxfit._steps.clock import Clock
from nnxfit._steps.readings import Reading, Tally, widen
from nnxfit._types import Leaf, PyTree
from nnxfit.data._fields import lengths, spec_of


class Outcome(NamedTuple):
    loss: jax.Array
    grads: Arrays
    weight: jax.Array  # what the loss is a mean over: examples, or a Mean's count
    report: dict[str, Reading]
    changes: dict[int, Leaf]


Differentiate = Callable[[Arrays, Arrays, PyTree, Clock], Outcome]


def refuse_batch_statistics(model: nnx.Module) -> None:
    for path, module in nnx.iter_modules(model):
        if isinstance(module, nnx.BatchNorm) and not module.use_running_average:
            raise ValueError(
                f"With microbatches, the BatchNorm at {'/'.join(map(str, path))} would normalise each part by "
                "itself, and the update would not be the whole batch's. Use GroupNorm or LayerNorm, freeze it, "
                "or leave microbatches at 1."
            )


def in_parts(differentiate: Differentiate, most_parts: int) -> Differentiate:
    """The same outcome from several passes, whose sizes differ by at most one example."""

    def accumulate(params: Arrays, arrays: Arrays, batch: PyTree, clock: Clock) -> Outcome:
        # The fields to cut are those of the most common length, even where the labels have another.
        spec = spec_of(batch)._replace(size=lengths(batch).most_common(1)[0][0])
        parts = min(most_parts, spec.size)
        leaves = list(zip(jax.tree.leaves(batch), spec.batched, strict=True))
        changed: set[int] = set()

        def add(carry: PyTree, part: tuple[jax.Array, Arrays]) -> tuple[PyTree, PyTree]:
            sums, arrays = carry
            number, rows = part[0], iter(part[1])
            batch = jax.tree.unflatten(spec.treedef, [next(rows) if batched else leaf for leaf, batched in leaves])
            one = differentiate(params, arrays, batch, clock._replace(key=jax.random.fold_in(clock.key, number)))
            changed.update(one.changes)
            arrays = [jnp.asarray(one.changes.get(i, old), old.dtype) for i, old in enumerate(arrays)]
            weighted = (one.weight * one.loss, [one.weight * widen(g) for g in one.grads], one.weight)
            return (jax.tree.map(jnp.add, sums, weighted), arrays), one.report

        zero = widen(0.0)
        carry = ((zero, [jnp.zeros_like(widen(p)) for p in params], zero), list(map(jnp.asarray, arrays)))
        rows, longer = divmod(spec.size, parts)
        reports, start, first = [], 0, 0
        for count, size in ((longer, rows + 1), (parts - longer, rows)):
            if count:
                # Strided, so that on a mesh every part has rows on every device.
                cut = [_strided(x[start : start + count * size], count) for x, batched in leaves if batched]
                carry, report = jax.lax.scan(add, carry, (first + jnp.arange(count), cut))
                reports.append(report)
                start, first = start + count * size, first + count

        (total, grads, weight), arrays = carry
        divisor = jnp.where(weight > 0, weight, 1)
        grads = [(grad / divisor).astype(param.dtype) for grad, param in zip(grads, params, strict=True)]
        report = {name: _join([each[name] for each in reports]) for name in reports[0]}
        return Outcome(total / divisor, grads, weight, report, {i: arrays[i] for i in sorted(changed)})

    return accumulate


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

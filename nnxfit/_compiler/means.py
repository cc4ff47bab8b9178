"""How a traced loss adds up over examples, which decides how the losses of several batches make that of all of them.

A loss is usually a sum of terms: means over examples, penalties on the weights, and means over counted things such
as tokens. The first two add up by the number of examples. The last add up by their own counts.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from nnxfit._compiler import jaxprs
from nnxfit._types import Leaf, PyTree

# `loss(model, batch)` returns a scalar, or a tuple that starts with one. `model` is its arrays, or its outputs.
LossOfBatch = Callable[[PyTree, PyTree], PyTree]

_ROWS = 1009  # a prime, so that an axis whose size it divides is the batch's
_SAME_VALUE = frozenset({"convert_element_type", "stop_gradient", "copy", "reshard", "sharding_constraint"})
_LINEAR = _SAME_VALUE | {"add", "add_any", "sub", "neg", "reduce_sum", "reshape", "squeeze", "broadcast_in_dim"}
_LINEAR |= {"concatenate", "stack", "transpose"}


class Guard(NamedTuple):
    """What a loss does to a count before it divides by it, as in `jnp.maximum(count, 1)`."""

    operations: tuple[tuple[str, float], ...] = ()

    def __call__(self, count: Leaf) -> Leaf:
        """The divisor, which is 1 where it would be 0. It takes NumPy's numbers and JAX's."""
        for name, value in self.operations:
            count = {"max": count + (value - count) * (count < value), "add": count + value, "mul": count * value}[name]
        return count + (count == 0)


class _CountedMean(NamedTuple):
    division: core.JaxprEqn
    counted: core.Var
    guard: Guard


class Terms:
    """A loss, traced, with the means in it whose count comes from the batch, as in `(loss * mask).sum() / mask.sum()`.

    Args:
        rows: the batch's size, if no other axis can be taken for it.
    """

    def __init__(self, loss: LossOfBatch, model: PyTree, batch: PyTree, rows: int | None = None) -> None:
        closed, self.outputs = jax.make_jaxpr(loss, return_shape=True)(model, batch)
        self._inputs = jax.tree.leaves((model, batch))
        self._closed, self._rows = jaxprs.inlined(closed), rows
        jaxpr, of_model = self._closed.jaxpr, len(jax.tree.leaves(model))
        self._makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self._of_model = self._following(jaxpr.invars[:of_model])
        self._of_batch = self._following([*jaxpr.invars[of_model:], *filter(self._row_axes, jaxpr.invars)])
        self.means: list[_CountedMean] = []
        self._terms: list[tuple[core.Var, bool]] = []  # each with whether it is divided by a count
        self._find_terms(jaxpr.outvars[0])

    @property
    def guards(self) -> tuple[Guard, ...]:
        return tuple(mean.guard for mean in self.means)

    def divisors(self, counts: jax.Array) -> jax.Array:
        return jnp.stack([guard(count) for guard, count in zip(self.guards, counts, strict=True)])

    def compute(
        self, divisors: jax.Array | None = None, added: jax.Array | None = None
    ) -> tuple[PyTree, PyTree, PyTree]:
        """The loss's outputs, and the total and the count of each mean.

        Each mean is divided by its entry in `divisors`, if given, and gets its entry in `added`.
        """
        jaxpr, size = self._closed.jaxpr, len(self.means)
        means = {mean.division.outvars[0]: mean for mean in self.means}
        extra = {result: [core.Var(result.aval), core.Var(result.aval)] for result in means}

        def divide(guard: Guard, total: jax.Array, count: jax.Array, given: jax.Array, more: jax.Array) -> jax.Array:
            return total / (guard(count.astype(total.dtype)) if divisors is None else given) + more

        eqns = []
        for eqn in jaxpr.eqns:
            if eqn.outvars and (mean := means.get(eqn.outvars[0])):
                operands = [eqn.invars[0], mean.counted, *extra[eqn.outvars[0]]]
                eqns += jaxprs.equations(partial(divide, mean.guard), eqn, operands, eqn.outvars)
            else:
                eqns.append(eqn)
        sums = [*(mean.division.invars[0] for mean in self.means), *(mean.counted for mean in self.means)]
        invars = [*jaxpr.invars, *(var for pair in extra.values() for var in pair)]
        program = jaxpr.replace(eqns=eqns, invars=invars, outvars=[*jaxpr.outvars, *sums])
        given = [jnp.zeros(size) if each is None else each for each in (divisors, added)]
        values = [each[i].astype(_dtype(result)) for i, result in enumerate(extra) for each in given]
        results = jaxprs.call(core.ClosedJaxpr(program, self._closed.consts), *self._inputs, *values)
        outputs, found = results[: len(jaxpr.outvars)], jnp.array(results[len(jaxpr.outvars) :], float)
        return jax.tree.unflatten(jax.tree.structure(self.outputs), outputs), found[:size], found[size:]

    def obstacle(self) -> str | None:
        """What the loss does that a mean over examples does not, if anything. This needs `rows`."""
        if not all(self._row_axes(term) for term, _ in self._terms):
            return "is a function of sums over the whole batch"
        waiting, seen = [term for term, _ in self._terms], set()
        while waiting:
            if (var := waiting.pop()) in seen or (eqn := self._makers.get(var)) is None:
                continue
            seen.add(var)
            if self._row_axes(var) > 1:
                return "compares the examples of a batch with each other"
            if self._row_axes(var):
                waiting += self._from_batch(eqn.invars)
            elif not jaxprs.bodies(eqn) and any(map(self._row_axes, self._from_batch(eqn.invars))):
                return "makes each example's value depend on the others"
            elif not jaxprs.bodies(eqn):
                waiting += self._from_batch(eqn.invars)
        return None if all(is_divided for _, is_divided in self._terms) else "is a sum over the batch, and not a mean"

    def _find_terms(self, loss: Any) -> None:
        """Goes back from the loss for as long as it is linear in what it is made of."""
        waiting, seen = [(var, False, False) for var in self._from_batch([loss])], set()
        while waiting:
            if (entry := waiting.pop()) in seen:
                continue
            seen.add(entry)
            var, is_divided, in_a_mean = entry
            eqn = self._makers.get(var)
            name, operands = (eqn.primitive.name, self._from_batch(eqn.invars)) if eqn else ("", [])
            if eqn is None or (self._row_axes(var) and (is_divided or name not in ("mul", "div"))):
                self._terms.append((var, is_divided))
            elif name == "div" and not in_a_mean and (count := self._count_in(eqn.invars[1])):
                self.means.append(_CountedMean(eqn, *count))
                waiting += [(each, True, True) for each in self._from_batch(eqn.invars[:1])]
            elif len(operands) == 1 and (name == "mul" or (name == "div" and operands[0] is eqn.invars[0])):
                waiting.append((operands[0], is_divided or self._divides_by_rows(eqn, operands[0]), in_a_mean))
            elif name in _LINEAR or (name == "select_n" and not self._is_of_model(eqn.invars[0])):
                cases = eqn.invars[1:] if name == "select_n" else eqn.invars
                waiting += [(each, is_divided, in_a_mean) for each in self._from_batch(cases)]
            elif name == "dot_general" and not self._row_axes(var) and all(map(self._row_axes, operands)):
                self._terms += [(each, is_divided) for each in operands]
            elif not (jaxprs.bodies(eqn) and any(map(self._row_axes, operands))):  # a loop may do anything
                self._terms.append((var, is_divided))
        self.means = list({mean.division.outvars[0]: mean for mean in self.means}.values())

    def _count_in(self, divisor: Any) -> tuple[core.Var, Guard] | None:
        """The sum over the batch that a divisor is made of, and how."""
        operations: list[tuple[str, float]] = []
        while self._from_batch([divisor]) and divisor not in self._of_model and not divisor.aval.shape:
            if (eqn := self._makers.get(divisor)) is None:
                return None
            if (name := eqn.primitive.name) == "reduce_sum":
                return divisor, Guard(tuple(reversed(operations)))
            if len(operands := self._from_batch(eqn.invars[name == "select_n" :])) != 1:
                return None
            if name in ("max", "add", "mul") and (value := self._constant_in(eqn, operands[0])) is not None:
                operations.append((name, value))
            elif name != "select_n" and name not in _SAME_VALUE:  # a select only keeps it from being zero
                return None
            divisor = operands[0]
        return None

    def _divides_by_rows(self, eqn: core.JaxprEqn, operand: core.Var) -> bool:
        if not (value := self._constant_in(eqn, operand)):
            return value is None and eqn.primitive.name == "div"
        multiple = abs(value if eqn.primitive.name == "div" else 1 / value) / _ROWS
        return math.isclose(multiple, max(round(multiple), 1), rel_tol=1e-6)

    def _constant_in(self, eqn: core.JaxprEqn, operand: core.Var) -> float | None:
        """The equation's other operand, if it is a finite number."""
        (other,) = (atom for atom in eqn.invars if atom is not operand)
        while isinstance(other, core.Var):
            if (maker := self._makers.get(other)) is None or maker.primitive.name not in _SAME_VALUE:
                return None
            other = maker.invars[0]
        return float(other.val) if np.ndim(other.val) == 0 and np.isfinite(other.val) else None

    def _is_of_model(self, atom: Any) -> bool:
        return isinstance(atom, core.Var) and atom in self._of_model

    def _row_axes(self, var: Any) -> int:
        rows, shape = self._rows, getattr(var.aval, "shape", ())
        return sum((size % rows == 0) + (size % rows**2 == 0) for size in shape if size) if rows else 0

    def _from_batch(self, atoms: Iterable[Any]) -> list[core.Var]:
        return [atom for atom in atoms if isinstance(atom, core.Var) and atom in self._of_batch]

    def _following(self, sources: Sequence[core.Var]) -> set[core.Var]:
        found = set(sources)
        for eqn in self._closed.jaxpr.eqns:
            if any(isinstance(atom, core.Var) and atom in found for atom in eqn.invars):
                found.update(eqn.outvars)
        return found


def _dtype(var: Any) -> np.dtype:
    return var.aval.dtype


def counted_means(loss: LossOfBatch, model: PyTree, batch: PyTree) -> Terms | None:
    """The loss's terms, if some are means with a count of their own."""
    if not jaxprs.are_known() or jax.config.jax_disable_jit:  # code that is being debugged may need real values
        return None
    terms = Terms(loss, model, batch)
    return terms if terms.means else None


def obstacle(loss: LossOfBatch, model: PyTree, batch: PyTree, size: int, *, are_outputs: bool = False) -> str | None:
    """Why the loss of a batch of `size` examples is not the mean of its parts' losses, as far as its trace shows.

    Nothing is computed. With `are_outputs`, `model` has a row for each example too.
    """

    def resized(array: jax.Array) -> jax.ShapeDtypeStruct:
        shape = jnp.shape(array)
        return jax.ShapeDtypeStruct((_ROWS, *shape[1:]) if shape[:1] == (size,) else shape, jnp.result_type(array))

    model, batch = jax.tree.map(resized, model) if are_outputs else model, jax.tree.map(resized, batch)
    if not jaxprs.are_known() or any(math.prod(x.shape[:1]) not in (1, _ROWS) for x in jax.tree.leaves(batch)):
        return None  # as in a batch of graphs, whose rows are not all examples
    try:
        with jax.disable_jit(False):
            return Terms(loss, model, batch, _ROWS).obstacle()
    except Exception:  # the code takes batches of one size only
        return None

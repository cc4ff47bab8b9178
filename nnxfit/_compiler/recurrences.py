"""Moving matrix products out of a scan, when the next turn does not need them.

A recurrent layer multiplies a few rows at each turn. Only the product with its state has to wait for the turn before.
The product with its inputs, and the gradients of its kernels and inputs, run much faster for all turns at once.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from nnxfit._compiler import jaxprs
from nnxfit._types import Leaf, PyTree

Atom: TypeAlias = core.Var | core.Literal
Values: TypeAlias = dict[core.Var, jax.Array]

_ADDS = frozenset({"add", "add_any"})
# The sum of one of these over the turns is the same operation on the sums of its operands.
_LINEAR = _ADDS | {"transpose", "reshape", "squeeze", "slice", "split", "concatenate", "broadcast_in_dim"}
_MOVABLE = _LINEAR | {"dot_general"}


def with_products_outside(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The program with each scan, at any depth, split where that is worth it."""

    def change(jaxpr: core.Jaxpr, inside: Callable[[core.Jaxpr], core.Jaxpr]) -> core.Jaxpr:
        eqns = []
        for eqn in (jaxprs.with_rewritten_bodies(each, inside) for each in jaxpr.eqns):
            if eqn.primitive.name == "scan" and not eqn.effects and (scan := _Scan(eqn)).is_worth_splitting():
                eqns += jaxprs.equations(jax.jit(scan.run), eqn, eqn.invars, eqn.outvars)
            else:
                eqns.append(eqn)
        return jaxpr.replace(eqns=eqns)

    return jaxprs.once_each(change)(program)


class _Scan:
    """A scan's body in three parts: what can run before the loop, in it, and after it.

    Attributes:
        varying: the variables that may differ between turns.
        totals: the carries that only add something up, each with what a turn adds.
        summed: the variables after the loop of which only the sum over all turns is needed.
        given: what the loop takes for each turn, from the scan's inputs and from the part before it.
        kept: what the loop keeps of each turn, for the scan's outputs and for the part after it.
    """

    def __init__(self, eqn: core.JaxprEqn) -> None:
        self.settings = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        self.closed = jaxprs.inlined(eqn.params["jaxpr"])
        self.body = body = self.closed.jaxpr
        # Releases of JAX describe these groups in different ways. The ranks tell them apart in all.
        self.sliced = [inner for inner, outer in zip(body.invars, eqn.invars, strict=True) if _is_slice(inner, outer)]
        carried = sum(not _is_slice(inner, outer) for inner, outer in zip(body.outvars, eqn.outvars, strict=True))
        self.carries = body.invars[: len(body.invars) - len(self.sliced)][::-1][:carried][::-1]
        self.next_carries, self.outputs = body.outvars[:carried], body.outvars[carried:]
        self.varying = _reached(body.eqns, [*self.carries, *self.sliced])

        self.before = self._independent_products()
        self.totals = self._totals()
        self.after = self._unneeded_products()
        made_after = _results(self.after)
        self.totals = {carry: added for carry, added in self.totals.items() if added in made_after}
        self.summed = self._only_summed()
        self.looped = [(a, b) for a, b in zip(self.carries, self.next_carries, strict=True) if a not in self.totals]
        known = {*self.sliced, *_results(self.before)}
        wanted = [*_variables(self.outputs), *(var for var in _operands(self.after) if var in self.varying)]
        self.kept = [var for var in dict.fromkeys(wanted) if var not in made_after and var not in known]
        ends = _variables([*(new for _, new in self.looped), *self.kept])
        self.inside = _needed([each for each in body.eqns if known.isdisjoint(each.outvars)], ends)
        self.given = [var for var in dict.fromkeys([*_operands(self.inside), *ends]) if var in known & self.varying]

    def is_worth_splitting(self) -> bool:
        """Splitting may at most double what the scan holds. So a loop that exists to save memory stays as it is."""
        held = _variables([*self.sliced, *self.outputs])
        added = {*self.kept, *_results(self.before), *_results(self.after)} & self.varying
        fits = _bytes(added - self.summed - set(held)) <= _bytes(held)
        has_outputs = len(_variables(self.outputs)) == len(self.outputs)
        return bool(self.before or self.after) and self.settings["length"] > 1 and fits and has_outputs

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        values: Values = dict(
            zip([*self.body.constvars, *self.body.invars], [*self.closed.consts, *operands], strict=True)
        )
        for eqn in self.before:
            self._for_all_turns(eqn, values)

        def turn(carries: list[jax.Array], given: list[jax.Array]) -> PyTree:
            own = values | dict(zip([*(old for old, _ in self.looped), *self.given], [*carries, *given], strict=True))
            results = jaxprs.call_part(self.body, self.inside, own, [*(new for _, new in self.looped), *self.kept])
            return results[: len(carries)], results[len(carries) :]

        first, given = [values[old] for old, _ in self.looped], [values[var] for var in self.given]
        last, kept = lax.scan(turn, first, given, **self.settings)
        finals = dict(zip((old for old, _ in self.looped), last, strict=True))
        finals |= {carry: values[carry] for carry in self.totals}
        values |= zip(self.kept, kept, strict=True)
        for eqn in self.after:
            (self._summed_over_turns if eqn.outvars[0] in self.summed else self._for_all_turns)(eqn, values)
        finals |= {carry: finals[carry] + self._sum(added, values) for carry, added in self.totals.items()}
        results = [finals[carry] for carry in self.carries] + [values[var] for var in _variables(self.outputs)]
        # A copy costs nothing, and keeps JAX from handing back an operand in place of a result.
        return list(map(jnp.copy, results))

    def _independent_products(self) -> list[core.JaxprEqn]:
        """The products of a turn's inputs with a kernel, and what they need."""
        known, able = {*self.body.constvars, *self.body.invars} - set(self.carries), []
        for eqn in self.body.eqns:
            if eqn.primitive.name in _MOVABLE and known.issuperset(_variables(eqn.invars)):
                able.append(eqn)
                known.update(eqn.outvars)
        return _needed(able, _results(eqn for eqn in able if self._varying_factors(eqn) == 1))

    def _totals(self) -> dict[core.Var, core.Var]:
        uses = _variables([*_operands(self.body.eqns), *self.body.outvars])
        adds = {eqn.outvars[0]: _variables(eqn.invars) for eqn in self.body.eqns if eqn.primitive.name in _ADDS}
        return {
            old: added
            for old, new in zip(self.carries, self.next_carries, strict=True)
            if isinstance(new, core.Var) and old in adds.get(new, ()) and uses.count(old) == uses.count(new) == 1
            for added in adds[new]
            if added is not old and added.aval == old.aval
        }

    def _unneeded_products(self) -> list[core.JaxprEqn]:
        """The products that lead only to outputs and totals, and what follows from them."""
        pairs = list(zip(self.carries, self.next_carries, strict=True))
        needed = set(_variables(new for old, new in pairs if old not in self.totals))
        at_hand = {*self.body.constvars, *self.body.invars, *self.varying, *_results(self.before)}
        early, able = _results(self.before), list[core.JaxprEqn]()
        for eqn in reversed(self.body.eqns):
            if eqn.outvars and (eqn.outvars[0] in early or any(var in self.totals for var in _variables(eqn.invars))):
                continue
            is_free = needed.isdisjoint(eqn.outvars) and at_hand.issuperset(_variables(eqn.invars))
            if eqn.primitive.name in _MOVABLE and is_free:
                able.insert(0, eqn)
            else:
                needed.update(_variables(eqn.invars))
        to_totals = _results(_needed(able, self.totals.values()))
        products = [eqn for eqn in able if self._varying_factors(eqn) == 1 + (eqn.outvars[0] in to_totals)]
        reached = _reached(able, _results(products))
        return [eqn for eqn in able if eqn.outvars[0] in reached]

    def _only_summed(self) -> set[core.Var]:
        needed_each_turn, summed = set(_variables(self.outputs)), set()
        for eqn in reversed(self.after):
            is_linear = eqn.primitive.name in _LINEAR and all(self._varies(atom) for atom in eqn.invars)
            if needed_each_turn.isdisjoint(eqn.outvars) and (is_linear or self._varying_factors(eqn) == 2):
                summed.update(eqn.outvars)
            if not (is_linear and eqn.outvars[0] in summed):
                needed_each_turn.update(_variables(eqn.invars))
        return summed

    def _varies(self, atom: Atom) -> bool:
        return isinstance(atom, core.Var) and atom in self.varying

    def _varying_factors(self, eqn: core.JaxprEqn) -> int:
        return sum(map(self._varies, eqn.invars)) if eqn.primitive.name == "dot_general" else 0

    def _for_all_turns(self, eqn: core.JaxprEqn, values: Values) -> None:
        axes = [0 if self._varies(atom) else None for atom in eqn.invars]
        operation = partial(eqn.primitive.bind, **eqn.params)
        operands = [values[atom] if isinstance(atom, core.Var) else atom.val for atom in eqn.invars]
        results = (jax.vmap(operation, axes) if 0 in axes else operation)(*operands)
        values |= zip(eqn.outvars, jax.tree.leaves(results), strict=True)

    def _summed_over_turns(self, eqn: core.JaxprEqn, values: Values) -> None:
        if eqn.primitive.name == "dot_general":  # the turns become one more axis that it sums over
            summed, batched = jax.tree.map(lambda axis: axis + 1, eqn.params["dimension_numbers"])
            axes = (tuple((0, *each) for each in summed), batched)
            factors = (values[var] for var in _variables(eqn.invars))
            results = eqn.primitive.bind(*factors, **eqn.params | {"dimension_numbers": axes})
        else:
            results = eqn.primitive.bind(*(self._sum(var, values) for var in _variables(eqn.invars)), **eqn.params)
        values |= zip(eqn.outvars, jax.tree.leaves(results), strict=True)

    def _sum(self, var: core.Var, values: Values) -> jax.Array:
        return values[var] if var in self.summed else values[var].sum(0, values[var].dtype)


def _is_slice(inner: Leaf, outer: Leaf) -> bool:
    return getattr(inner.aval, "ndim", 0) < getattr(outer.aval, "ndim", 0)


def _variables(atoms: Iterable[Atom]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _operands(eqns: Iterable[core.JaxprEqn]) -> list[core.Var]:
    return _variables(atom for eqn in eqns for atom in eqn.invars)


def _results(eqns: Iterable[core.JaxprEqn]) -> set[core.Var]:
    return {var for eqn in eqns for var in eqn.outvars}


def _bytes(variables: Iterable[Leaf]) -> int:
    return sum(var.aval.size * var.aval.dtype.itemsize for var in variables)


def _reached(eqns: Sequence[core.JaxprEqn], starts: Iterable[core.Var]) -> set[core.Var]:
    """These variables, and all that depend on them."""
    reached = set(starts)
    for eqn in eqns:
        if not reached.isdisjoint(_variables(eqn.invars)):
            reached.update(eqn.outvars)
    return reached


def _needed(eqns: Sequence[core.JaxprEqn], ends: Iterable[core.Var]) -> list[core.JaxprEqn]:
    """The operations that these variables depend on."""
    wanted, needed = set(ends), []
    for eqn in reversed(eqns):
        if not wanted.isdisjoint(eqn.outvars):
            needed.append(eqn)
            wanted.update(_variables(eqn.invars))
    return needed[::-1]

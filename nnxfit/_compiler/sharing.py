"""What lets runs share a compiled program: its constants become inputs, and a fingerprint says which are equal."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend import core

from nnxfit._compiler.jaxprs import CALLS, is_program, meshes, opened

# Before this, an operation under Explicit axes refuses an input that is whole on the same mesh with Auto axes.
_MIXES_MESHES_FROM = (0, 12, 1)

# On arrays, only these take a constant from outside as cheaply as a built-in one. `x ** 2.0` does not.
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "max", "min", "lt", "le", "gt", "ge"})


class Lifted(NamedTuple):
    """A program whose constants have become its first inputs: `call(program, *arrays, *scalars, *inputs)`."""

    program: Any
    arrays: list[Any]
    scalars: list[np.ndarray]


def lift_constants(closed: core.ClosedJaxpr) -> Lifted:
    """Makes inputs of the constants, so that programs that differ only in numbers become the same."""
    jaxpr = closed.jaxpr
    if jax.__version_info__ < _MIXES_MESHES_FROM and any(mesh.explicit_axes for mesh in meshes(jaxpr)):
        return _lift_sharded_constants(closed)
    inputs: dict[Hashable, tuple[Any, np.ndarray]] = {}

    def lift(eqn: core.JaxprEqn, position: int, atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or not _liftable(eqn, atom):
            return atom
        value = np.asarray(atom.val, cast(Any, atom.aval).dtype)
        # One input serves a line of source that runs many times, as optax's do for each parameter. Equal
        # values from different lines stay apart, since in the next run they may differ.
        source = (eqn.source_info.traceback, eqn.primitive, position, atom.aval, value.tobytes())
        if source not in inputs:
            inputs[source] = (core.Var(atom.aval), value)
        return inputs[source][0]

    eqns = []
    for eqn in jaxpr.eqns:
        if any(isinstance(atom, core.Literal) for atom in eqn.invars):
            eqn = _without_division(eqn)
            eqn = eqn.replace(invars=[lift(eqn, i, atom) for i, atom in enumerate(eqn.invars)])
        eqns.append(eqn)
    invars = [*jaxpr.constvars, *(var for var, _ in inputs.values()), *jaxpr.invars]
    program = core.ClosedJaxpr(jaxpr.replace(constvars=[], invars=invars, eqns=eqns), [])
    return Lifted(program, list(closed.consts), [value for _, value in inputs.values()])


def _lift_sharded_constants(closed: core.ClosedJaxpr) -> Lifted:
    pairs: list[Any] = list(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    kept = {var: value for var, value in pairs if var.aval.sharding.mesh.empty}
    lifted = {var: value for var, value in pairs if var not in kept}
    jaxpr = closed.jaxpr.replace(constvars=list(kept), invars=[*lifted, *closed.jaxpr.invars])
    return Lifted(core.ClosedJaxpr(jaxpr, list(kept.values())), list(lifted.values()), [])


def fingerprint(program: Any) -> Hashable:
    """A value that is equal for two programs only if they compute the same."""
    jaxpr = opened(program)
    numbers: dict[Any, int] = {}

    def define(variables: Sequence[Any]) -> Hashable:
        for var in variables:
            numbers.setdefault(var, len(numbers))
        return tuple(var.aval for var in variables)

    def use(atoms: Sequence[Any]) -> Hashable:
        return tuple((a.aval, _value_key(a.val)) if isinstance(a, core.Literal) else numbers[a] for a in atoms)

    parts = [define([*jaxpr.constvars, *jaxpr.invars]), _value_key(list(getattr(program, "consts", ())))]
    for eqn in jaxpr.eqns:
        params = eqn.params
        if eqn.primitive.name.startswith(("custom_jvp_call", "custom_vjp_call")):
            # The derivative rules are new closures in every trace, and a finished program never runs them.
            params = {name: value for name, value in params.items() if is_program(value)}
        parts.append((eqn.primitive, use(eqn.invars), _value_key(params), _context(eqn.ctx), define(eqn.outvars)))
    return (*parts, use(jaxpr.outvars))


@lru_cache(maxsize=64)
def _context(context: Hashable) -> Hashable:
    """The settings that an operation was traced under, such as how random numbers are made."""
    names = getattr(context, "__slots__", None) or vars(context)
    return tuple((name, _value_key(getattr(context, name, None))) for name in names if not name.startswith("_"))


def _without_division(eqn: Any) -> Any:
    """`array / 255` as `array * (1 / 255)`. XLA does the same, but only for a constant that it can see."""
    divisor, result = eqn.invars[-1], eqn.outvars[0].aval if eqn.outvars else None
    if eqn.primitive.name != "div" or not isinstance(divisor, core.Literal) or result is None or result.size == 1:
        return eqn
    kind: Any = divisor.aval
    if kind.dtype != np.float32 or kind.shape or not 1e-30 < abs(float(divisor.val)) < 1e30:
        return eqn
    (product,) = jax.make_jaxpr(jax.lax.mul)(np.float32(1), np.float32(1)).eqns
    factor = core.Literal(np.float32(1) / np.float32(divisor.val), divisor.aval)
    return eqn.replace(primitive=product.primitive, params=product.params, invars=[eqn.invars[0], factor])


def _liftable(eqn: core.JaxprEqn, literal: Any) -> bool:
    dtype, name = literal.aval.dtype, eqn.primitive.name
    is_float = jax.dtypes.issubdtype(dtype, np.floating)
    if literal.aval.shape or not (is_float or jax.dtypes.issubdtype(dtype, np.integer)):
        return False
    if all(getattr(v.aval, "size", None) == 1 for v in eqn.outvars):
        return name in _ARITHMETIC or name in CALLS or is_float
    # The compiler simplifies around 0 and infinity, as in relu. A factor of 0 is a setting like any other.
    special = is_float and name != "mul" and float(literal.val) in (0, math.inf, -math.inf)
    return is_float and not special and (name in _ARITHMETIC or name in CALLS)


def _value_key(value: Any) -> Hashable:
    if is_program(value):
        return fingerprint(value)
    if isinstance(value, dict):
        return tuple((name, _value_key(item)) for name, item in value.items())
    if type(value) in (tuple, list):
        return tuple(map(_value_key, value))
    if isinstance(value, float):
        return float, value.hex()  # tells 0.0 from -0.0, and lets NaN equal itself
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        try:
            array = np.asarray(value)
        except (TypeError, RuntimeError):  # a typed key, or an array on other hosts
            return object()
        return array.shape, array.dtype, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing, so the program is never shared
    return value

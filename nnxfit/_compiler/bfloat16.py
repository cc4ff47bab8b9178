"""Mixed precision, done on the traced program, where it reaches every layer and every bare `@`.

Products and convolutions take and give bfloat16. The arithmetic between them stays in float32, so softmax, statistics
and losses lose nothing more. None of it is kept for the backward pass, which redoes it from the products' results.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from nnxfit._compiler import jaxprs
from nnxfit._types import PyTree

F = TypeVar("F", bound=Callable[..., PyTree])

# Before this, the CPU backend redoes each stage as early as it can, and so holds all their results at once.
_CPU_KEEPS_ORDER_FROM = (0, 12, 1)
_PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
_STATISTICS = frozenset({"reduce_sum", "reduce_max", "reduce_min"})
# What costs less to redo than to store.
_CHEAP = _STATISTICS | frozenset(
    "add add_any sub mul div neg max min abs sign exp exp2 expm1 log log1p tanh logistic erf erfc sqrt rsqrt square "  # noqa: SIM905
    "pow integer_pow sin cos clamp select_n eq ne lt le gt ge and or not is_finite convert_element_type iota copy "
    "broadcast_in_dim reshape transpose squeeze slice split stack unstack concatenate pad rev stop_gradient "
    "reduce_window_sum reduce_window_max reshard sharding_constraint pvary".split()
)
_WRAPPERS = frozenset({"jit", "pjit", "custom_jvp_call"})
# Inside any other operation, such as the user's own remat, we do not change what is stored.
_DIFFERENTIATED = frozenset({"jit", "pjit", "scan", "cond", "shard_map"})


def mixed_precision(fn: F) -> F:
    """For a function that is yet to be differentiated."""
    if jaxprs.are_known():
        return jaxprs.transformed(fn, partial(_narrow, redo=True))  # type: ignore[return-value]
    warnings.warn("With this release of JAX, compute_dtype only sets JAX's default precision.", stacklevel=1)
    return jax.default_matmul_precision("bfloat16")(fn)


def with_bfloat16_products(fn: F) -> F:
    """For a gradient, where custom derivative rules have brought in products of their own."""
    return jaxprs.transformed(fn, partial(_narrow, redo=False)) if jaxprs.are_known() else fn  # type: ignore[return-value]


def _narrow(program: Any, redo: bool) -> Any:
    if not isinstance(program, core.Jaxpr):
        return program.replace(jaxpr=_narrow(program.jaxpr, redo))
    eqns = []
    for eqn in program.eqns:
        if _is_narrowed(eqn):
            result = core.Var(eqn.outvars[0].aval.update(dtype=jnp.dtype(jnp.bfloat16), weak_type=False))
            eqns += jaxprs.equations(partial(_product, eqn), eqn, eqn.invars, [result])
            eqns += jaxprs.equations(lambda x: x.astype(jnp.float32), eqn, [result], eqn.outvars)
        elif _is_cheap(eqn) or eqn.primitive.name == "pallas_call":
            eqns.append(eqn)
        else:
            eqns.append(jaxprs.with_bodies(eqn, partial(_narrow, redo=redo and eqn.primitive.name in _DIFFERENTIATED)))
    program = program.replace(eqns=eqns)
    if not redo and jax.__version_info__ < _CPU_KEEPS_ORDER_FROM and jax.default_backend() == "cpu":
        return program if jaxprs.meshes(program) else _redone_late(program)
    # Stages change the order of operations, which effects and changes of mesh do not allow.
    return _in_stages(program) if redo and not program.effects and len(jaxprs.meshes(program)) < 2 else program


def _is_narrowed(eqn: Any) -> bool:
    if eqn.primitive.name not in _PRODUCTS or any(v.aval.dtype != jnp.float32 for v in (*eqn.invars, *eqn.outvars)):
        return False
    is_highest_by_default = jax.config.jax_default_matmul_precision in ("highest", "float32")
    if eqn.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2 and not is_highest_by_default:
        return False  # the layer has asked for it
    if eqn.primitive.name != "dot_general":
        return True
    # An outer product, as of positions and frequencies, would lose its precision and gain no speed.
    return math.prod(eqn.invars[0].aval.shape[axis] for axis in eqn.params["dimension_numbers"][0][0]) > 1


def _product(eqn: Any, *operands: jax.Array) -> jax.Array:
    params = eqn.params | {"preferred_element_type": jnp.dtype(jnp.bfloat16), "precision": None}
    return eqn.primitive.bind(*(x.astype(jnp.bfloat16) for x in operands), **params)


def _is_cheap(eqn: Any) -> bool:
    if eqn.primitive.name in _WRAPPERS:
        return all(_is_cheap(each) for body in jaxprs.bodies(eqn) for each in body.eqns)
    return eqn.primitive.name in _CHEAP


def _in_stages(jaxpr: Any) -> Any:
    """Groups each set of products with the cheap operations that lead to it, under `jax.checkpoint`.

    A stage then stores only what comes into it: the products before it, and what skips over them.
    """
    if not any(eqn.primitive.name in _PRODUCTS for eqn in jaxpr.eqns):
        return jaxpr
    cheap, stages = list(map(_is_cheap, jaxpr.eqns)), []
    ready: dict[Any, int] = {}  # the first stage that can use a variable
    for eqn, is_cheap in zip(jaxpr.eqns, cheap, strict=True):
        stages.append(max((ready.get(var, 0) for var in _variables(eqn.invars)), default=0))
        ready |= dict.fromkeys(eqn.outvars, stages[-1] + (not is_cheap))
    # A cheap operation waits for the first stage that needs it, so that what is handed on is still in bfloat16.
    needed: dict[Any, int] = {}
    for i, eqn in reversed(list(enumerate(jaxpr.eqns))):
        if cheap[i]:
            stages[i] = min((needed[var] for var in eqn.outvars if var in needed), default=stages[i])
        for var in _variables(eqn.invars):
            needed[var] = min(needed.get(var, stages[i]), stages[i])

    groups = defaultdict(list)
    for eqn, is_cheap, stage in zip(jaxpr.eqns, cheap, stages, strict=True):
        groups[stage, not is_cheap and eqn.primitive.name not in _PRODUCTS].append(eqn)
    eqns: list[Any] = []
    used_later = set(_variables(jaxpr.outvars))
    for (_, stored), group in sorted(groups.items(), reverse=True):
        eqns[:0] = group if stored else _redone(jaxpr, group, used_later)
        used_later.update(var for eqn in group for var in _variables(eqn.invars))
    return jaxpr.replace(eqns=eqns)


def _redone(jaxpr: Any, eqns: list[Any], used_later: set[Any]) -> list[Any]:
    made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
    inputs = list(dict.fromkeys(var for eqn in eqns for var in _variables(eqn.invars) if var not in made))
    outputs = [var for var in made if var in used_later]
    if not inputs or not outputs:
        return eqns
    stage = core.ClosedJaxpr(jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=eqns), [])
    function = jax.checkpoint(partial(jaxprs.call, stage), policy=_is_stored)
    return jaxprs.equations(function, eqns[-1], inputs, outputs)


def _redone_late(jaxpr: Any) -> Any:
    """Makes what a stage of the backward pass has stored depend on its last input, which is a gradient."""

    def after(stored: jax.Array, gradient: jax.Array) -> jax.Array:
        return jnp.where(jnp.abs(gradient.ravel()[0]) < -1, 0, stored)  # never true, but XLA cannot tell

    made = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
    eqns = []
    for eqn in jaxpr.eqns:
        if eqn.params.get("policy") is _is_stored and eqn.params["differentiated"]:
            floats = [
                v for v in _variables(eqn.invars) if v.aval.size > 1 and jnp.issubdtype(v.aval.dtype, jnp.floating)
            ]
            floats.sort(key=lambda var: made.get(var, -1))
            late = {var: core.Var(var.aval) for var in floats[:-1]}
            for var, copy in late.items():
                eqns += jaxprs.equations(jax.jit(after), eqn, [var, floats[-1]], [copy])
            eqn = eqn.replace(invars=[late.get(v, v) if isinstance(v, core.Var) else v for v in eqn.invars])
        eqns.append(eqn)
    return jaxpr.replace(eqns=eqns)


def _is_stored(primitive: core.Primitive, *operands: object, **params: object) -> bool:
    return primitive.name in _STATISTICS


def _variables(atoms: list[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]

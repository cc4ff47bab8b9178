"""Reading and rewriting traced programs. Callers first ask `are_known`."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from nnxfit._types import Leaf, PyTree

Replacement = Callable[..., jax.Array] | None
Params = dict[str, Any]
Rule = Callable[[str, list[Any], Params, list[Params]], Replacement]

_NEWEST_KNOWN = (0, 12, 1)  # the cap in pyproject.toml

CALLS = frozenset({"jit", "pjit"})
# Their bodies have types of their own, which a replacement traced outside would not match.
_OPAQUE = frozenset({"shard_map", "pallas_call"})
_ROUNDINGS = frozenset({"round", "floor", "ceil", "sign"})
_KEEP_VALUES = frozenset({"reshape", "squeeze", "slice", "transpose", "broadcast_in_dim", "convert_element_type"})
_SHORT_ARRAY = 64
_ASSUMED_WHILE_TRIPS = 16
_FLOPS_PER_ELEMENT = 4


def are_known() -> bool:
    """Whether this release of JAX is one whose jaxprs this package has been tested on."""
    return jax.__version_info__[:3] <= _NEWEST_KNOWN or os.environ.get("NNXFIT_TRUST_JAX") == "1"


def call(closed: core.ClosedJaxpr, *arrays: Leaf) -> list[Leaf]:
    return core.jaxpr_as_fun(closed)(*arrays)


def call_part(
    jaxpr: core.Jaxpr, eqns: Sequence[core.JaxprEqn], values: dict[core.Var, Leaf], outputs: Sequence[Leaf]
) -> list[Leaf]:
    """Computes `outputs` with some of a program's operations, from the `values` of the variables that they read."""
    atoms = (*(atom for eqn in eqns for atom in eqn.invars), *outputs)
    inputs = [var for var in dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)) if var in values]
    part = jaxpr.replace(constvars=[], invars=inputs, eqns=list(eqns), outvars=list(outputs))
    return call(core.ClosedJaxpr(part, []), *map(values.get, inputs))


def rewrite(program: Any, rule: Rule) -> Any:
    """Replaces operations, at any depth.

    `rule(name, operand types, params, readers)` returns None, or a function of the operands with the same result type.
    `readers` are the params of all operations of that name which read its first operand.
    An operation of one operand is first offered together with the one that made the operand, as "first+second",
    with the first's operands and the params of both.
    """
    return once_each(partial(_rewritten, rule))(program)


def once_each(change: Callable[[Any, Callable[[Any], Any]], Any]) -> Callable[[Any], Any]:
    """Makes a function of a program from `change(jaxpr, that function)`, which changes each body only once.

    A body that many calls share, as a model's blocks do, then stays shared, and is lowered and optimised once.
    """
    done: dict[int, tuple[Any, Any]] = {}  # it holds each original too, so that no id is used again

    def changed(program: Any) -> Any:
        if id(program) not in done:
            is_open = isinstance(program, core.Jaxpr)
            new = change(program, changed) if is_open else program.replace(jaxpr=changed(program.jaxpr))
            done[id(program)] = program, new
        return done[id(program)][1]

    return changed


def _rewritten(rule: Rule, program: Any, inside: Callable[[Any], Any]) -> Any:
    makers = {eqn.outvars[0]: eqn for eqn in program.eqns if len(eqn.outvars) == 1}
    readers = defaultdict(list)
    for eqn in program.eqns:
        for atom in eqn.invars:
            readers[eqn.primitive, id(atom)].append(eqn.params)
    eqns = []
    for eqn in program.eqns:
        own = readers[eqn.primitive, id(eqn.invars[0])] if eqn.invars else []
        first = makers.get(eqn.invars[0]) if len(eqn.invars) == 1 and isinstance(eqn.invars[0], core.Var) else None
        if replacement := (first and _replacement([first, eqn], rule, own)) or _replacement([eqn], rule, own):
            eqn = replacement
        else:
            eqn = with_rewritten_bodies(eqn, inside)
        eqns.append(eqn)
    return program.replace(eqns=eqns)


def with_rewritten_bodies(eqn: core.JaxprEqn, change: Callable[[core.Jaxpr], core.Jaxpr]) -> core.JaxprEqn:
    return eqn if eqn.primitive.name in _OPAQUE else with_bodies(eqn, change)


def _replacement(chain: list[Any], rule: Rule, readers: list[Params]) -> Any:
    operands = [v.aval for v in chain[0].invars]
    params = chain[0].params | chain[-1].params
    params |= {"out_sharding": None} if "out_sharding" in params else {}
    function = rule("+".join(eqn.primitive.name for eqn in chain), operands, params, readers)
    if function is None:
        return None
    with chain[-1].ctx.manager:
        if axes := jax.sharding.get_abstract_mesh().explicit_axes:  # so that no rule need think of sharded types
            function = jax.sharding.auto_axes(function, axes=axes, out_sharding=chain[-1].outvars[0].aval.sharding.spec)
    return equations(jax.jit(function), chain[-1], chain[0].invars, chain[-1].outvars)[0]


def equations(function: Callable[..., PyTree], place: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """The operations that compute `outputs = function(*inputs)`, under the settings of the operation `place`."""
    with jax.disable_jit(False), place.ctx.manager:
        traced: Any = jax.make_jaxpr(function)(*(atom.aval for atom in inputs)).jaxpr
    names = dict(zip([*traced.invars, *traced.outvars], [*inputs, *outputs], strict=True))

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [names.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]

    return [eqn.replace(invars=renamed(eqn.invars), outvars=renamed(eqn.outvars)) for eqn in traced.eqns]


def with_bodies(eqn: Any, change: Callable[[Any], Any]) -> Any:
    """The operation with `change` applied to each program that it holds."""

    def inside(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(inside, value))
        return change(value) if is_program(value) else value

    return eqn.replace(params={k: inside(v) for k, v in eqn.params.items()}) if any(_programs_in(eqn)) else eqn


def bodies(eqn: Any) -> list[Any]:
    return list(map(opened, _programs_in(eqn)))


def inlined(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The program with the bodies of its jitted functions in their places."""
    eqns, consts = [], dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))

    def add(jaxpr: Any, names: dict[Any, Any]) -> list[Any]:
        def renamed(atoms: Sequence[Any]) -> list[Any]:
            return [names.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]

        for eqn in jaxpr.eqns:
            if eqn.primitive.name in CALLS:
                body = opened(eqn.params["jaxpr"])
                consts.update(zip(body.constvars, eqn.params["jaxpr"].consts, strict=True))
                results = add(body, dict(zip(body.invars, renamed(eqn.invars), strict=True)))
            else:
                results = [core.Var(var.aval) for var in eqn.outvars]
                eqns.append(eqn.replace(invars=renamed(eqn.invars), outvars=results))
            names |= zip(eqn.outvars, results, strict=True)
        return renamed(jaxpr.outvars)

    outvars = add(closed.jaxpr, {})
    return core.ClosedJaxpr(
        closed.jaxpr.replace(constvars=list(consts), eqns=eqns, outvars=outvars), list(consts.values())
    )


def sigmoids(closed: core.ClosedJaxpr) -> list[bool]:
    """Which of the program's outputs come from a sigmoid, with nothing but changes of shape and type after it."""
    if not are_known():
        return []
    jaxpr, found = inlined(closed).jaxpr, set()
    for eqn in jaxpr.eqns:
        keeps_one = eqn.primitive.name in _KEEP_VALUES and id(eqn.invars[0]) in found
        if keeps_one or eqn.primitive.name == "logistic":
            found.add(id(eqn.outvars[0]))
    return [id(var) in found for var in jaxpr.outvars]


def reads_last_input(closed: core.ClosedJaxpr) -> bool:
    jaxpr = inlined(closed).jaxpr
    return any(atom is jaxpr.invars[-1] for eqn in jaxpr.eqns for atom in eqn.invars)


def transformed(fn: Callable[..., PyTree], change: Callable[[Any], Any]) -> Callable[..., PyTree]:
    """`fn`, a function of pytrees, with `change` applied to its program."""

    def wrapper(*args: PyTree) -> PyTree:
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), call(change(closed), *jax.tree.leaves(args)))

    return wrapper


def work(program: Any) -> float:
    """A rough count of floating-point operations, from shapes alone."""
    total = 0.0
    for eqn in opened(program).eqns:
        name, params = eqn.primitive.name, eqn.params
        if inner := [work(each) for each in _programs_in(eqn)]:
            trips = params["length"] if name == "scan" else _ASSUMED_WHILE_TRIPS if name == "while" else 1
            total += trips * sum(inner)
            continue
        size = sum(math.prod(getattr(v.aval, "shape", ())) for v in eqn.outvars)
        if name == "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            total += 2 * size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
        elif name == "conv_general_dilated":
            kernel = eqn.invars[1].aval.shape
            total += 2 * size * math.prod(kernel) / max(kernel[params["dimension_numbers"].rhs_spec[0]], 1)
        else:
            total += _FLOPS_PER_ELEMENT * size
    return total


def integers(program: Any) -> set[int]:
    """The whole numbers that a program holds as constants, alone or in short arrays."""
    values = list(getattr(program, "consts", ()))
    found: set[int] = set()
    for eqn in opened(program).eqns:
        values += [atom.val for atom in eqn.invars if isinstance(atom, core.Literal)]
        found.update(*map(integers, _programs_in(eqn)))
    short = (value for value in values if np.size(value) <= _SHORT_ARRAY)
    return found.union(*(np.ravel(x).tolist() for x in short if jax.dtypes.issubdtype(jax.typeof(x).dtype, np.integer)))


def varies_smoothly(program: Any, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs follow the marked inputs through floats alone, with no comparison or rounding between."""
    jaxpr = opened(program)
    smooth = {var for var, marked in zip(jaxpr.invars, inputs, strict=True) if marked}

    def marks(atoms: Sequence[Any]) -> list[bool]:
        return [isinstance(atom, core.Var) and atom in smooth for atom in atoms]

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in CALLS:
            results = varies_smoothly(eqn.params["jaxpr"], marks(eqn.invars))
        else:
            results = [any(marks(eqn.invars)) and eqn.primitive.name not in _ROUNDINGS] * len(eqn.outvars)
        pairs = zip(eqn.outvars, results, strict=True)
        smooth.update(v for v, marked in pairs if marked and jax.dtypes.issubdtype(v.aval.dtype, np.inexact))
    return marks(jaxpr.outvars)


def meshes(jaxpr: Any) -> set[jax.sharding.AbstractMesh]:
    """Those in the types of the arrays that a program computes."""
    found = {var.aval.sharding.mesh for eqn in jaxpr.eqns for var in eqn.outvars if hasattr(var.aval, "sharding")}
    return {mesh for mesh in found if not mesh.empty}


def is_program(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def opened(program: Any) -> Any:
    return program if isinstance(program, core.Jaxpr) else program.jaxpr


def _programs_in(eqn: core.JaxprEqn) -> Iterator[Any]:
    for value in eqn.params.values():
        yield from filter(is_program, value if type(value) is tuple else (value,))

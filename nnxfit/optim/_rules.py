"""Whether an optimizer fits the model and the step, and the extra arguments that the step passes to it.

These checks find mistakes that would otherwise show late, or never.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import jax
import numpy as np
import optax
from flax import nnx

from nnxfit._base import cluster
from nnxfit._base.graph import by_path, name_of
from nnxfit._base.text import some
from nnxfit._compat.optax_parts import Part, anatomy
from nnxfit._types import PyTree

# These go on to change the updates that the optimizer inside them gives.
_REWORKING = ("schedule_free", "mechanize", "sam", "lookahead", "scale_by_galore")
_OWN_STEP = "a train_step of your own that calls optimizer.update(model, grads, name=...)"
_REFUSALS = {
    "differentially_private_aggregate": (
        "optax.contrib.dpsgd and differentially_private_aggregate need a gradient for each example, and this step "
        "has one for the whole batch, so the run would not be private. Pass a train_step of your own that takes "
        "per-example gradients with nnx.vmap and hands them to optimizer.update(model, grads)."
    ),
    "lookahead": (
        "optax.lookahead needs a fast and a slow copy of the parameters, as optax.LookaheadParams, and a model holds "
        "one. To average weights, write optax.chain(optimizer, nnxfit.optim.ema()). For lookahead itself, pass a "
        "train_step of your own that keeps both copies."
    ),
}


class _Unrelated(nnx.Variable[PyTree]):
    """A type that no filter names."""


def keep_to_parameters(optimizer: nnx.Optimizer, model: nnx.Module) -> None:
    """Narrows a `wrt` that goes by paths, and so takes in other variables that lie there. It may name other types."""
    matches = nnx.filterlib.to_predicate(optimizer.wrt)
    taken = nnx.to_flat_state(nnx.state(model, nnx.All(optimizer.wrt, nnx.Not(nnx.Param))))
    by_path_alone = {
        type(x) for path, x in taken if jax.tree.leaves(x) and matches(path, _Unrelated(jax.tree.leaves(x)[0]))
    }
    if not by_path_alone or not jax.tree.leaves(nnx.state(model, nnx.All(optimizer.wrt, nnx.Param))):
        return
    if own := sorted(kind.__name__ for kind in by_path_alone if not kind.__module__.startswith(("flax.", "jax"))):
        cluster.warn(
            f"wrt= also takes in variables of the type {some(own)}, which are left out. To train them, "
            "name their type in it."
        )
    narrow = nnx.All(optimizer.wrt, nnx.Any(nnx.Param, *{type(x) for _, x in taken} - by_path_alone))
    fresh, held = nnx.Optimizer(model, optimizer.tx, wrt=narrow), by_path(nnx.state(optimizer.opt_state))
    state = nnx.state(fresh.opt_state)
    kept = [held.get(path, leaf) for path, leaf in by_path(state).items()]
    nnx.update(fresh.opt_state, jax.tree.unflatten(jax.tree.structure(state), kept))
    optimizer.wrt, optimizer.opt_state = narrow, nnx.data(fresh.opt_state)


def misfit(optimizer: nnx.Optimizer, model: nnx.Module) -> str | None:
    """Why the optimizer cannot train the model, if it cannot."""
    params = nnx.state(model, optimizer.wrt)
    if not jax.tree.leaves(params):
        return f"The optimizer's filter wrt={optimizer.wrt!r} matches nothing in the model, so nothing would train."
    advice = "Build it for this one: nnx.Optimizer(model, tx, wrt=nnx.Param)."
    with explaining_injection(optimizer.tx):
        try:
            fresh = jax.eval_shape(optimizer.tx.init, params)
        except ValueError as error:
            return f"The optimizer was built for another model ({error}). {advice}"
    needed = {path: leaf.shape for path, leaf in by_path(fresh).items()}
    held = {path: leaf.shape for path, leaf in by_path(optimizer.opt_state).items()}
    differences = [
        f"{name_of(path)} is {held.get(path, 'absent')} in the optimizer, and this model needs {needed.get(path)}"
        for path in needed | held
        if held.get(path) != needed.get(path)
    ]
    return f"The optimizer was built for another model: {some(differences, 2, '; ')}. {advice}" if differences else None


def check_order(tx: optax.GradientTransformation) -> None:
    whole = anatomy(tx)
    for part, followers in whole.with_followers():
        later = [leaf.name for follower in followers for leaf, _ in follower.with_followers()]
        if part.name == "nnxfit.ema" and later:
            raise ValueError(
                f"ema must be last in its chain, to see the final updates, and {some(later)} comes after it. "
                "Write optax.chain(optimizer, ema())."
            )
        if part.name == "nnxfit.constrain" and (
            wrong := [n for n in later if n not in ("nnxfit.constrain", "nnxfit.ema")]
        ):
            raise ValueError(
                f"constrain must come after the optimizer in its chain, and {some(wrong)} comes after it. "
                "Write optax.chain(optimizer, constrain(...))."
            )
    for part in whole.walk():
        if part.name in _REWORKING and (ours := sorted(part.names() & {"nnxfit.ema", "nnxfit.constrain"})):
            name = ours[0].removeprefix("nnxfit.")
            raise ValueError(
                f"{name} must see the final updates, and {part.name}, which is around it, changes them afterwards. "
                f"Write optax.chain({part.name}(...), {name}(...))."
            )
    accumulated = [part for part in whole.walk() if part.name == "MultiSteps"]
    inside = {id(each) for part in accumulated for each in part.walk()}
    for part in whole.walk() if accumulated else ():
        if part.name == "nnxfit.ema" and id(part) not in inside:
            raise ValueError(
                "Outside optax.MultiSteps, ema would also average the steps that only accumulate. "
                "Write optax.MultiSteps(optax.chain(optimizer, ema()), k)."
            )
        if part.name == "nnxfit.precondition":
            raise ValueError(
                "precondition does not work with optax.MultiSteps: the Fisher would be sampled from a part "
                "of each batch. Use a larger batch."
            )


@contextmanager
def explaining_injection(tx: optax.GradientTransformation) -> Iterator[None]:
    """Names the cause where tracing fails because inject_hyperparams made an array of a size or a function."""
    injections = [part.settings for part in anatomy(tx).walk() if part.built]
    try:
        yield
    except TypeError as error:
        for injection in injections:
            given = injection["numeric_hps"]
            suspects = [k for k, v in given.items() if isinstance(v, int | np.integer)] + list(injection["sched_hps"])
            if isinstance(error, jax.errors.JAXTypeError):
                suspects = suspects or list(given)
            if static := tuple(name for name in suspects if name != "learning_rate"):
                factory = getattr(injection["inner_factory"], "__name__", "factory")
                raise ValueError(
                    f"inject_hyperparams turns the arguments of {factory} into arrays, and under jit it may need "
                    f"some of {static} as they were given. Write "
                    f"optax.inject_hyperparams({factory}, static_args={static})."
                ) from error
        raise


def update_arguments(
    tx: optax.GradientTransformation, params: nnx.State, offered: Mapping[str, object]
) -> dict[str, object]:
    """The keyword arguments that `tx.update` needs, out of those `offered` and what follows from them."""
    whole, params = anatomy(tx), nnx.as_pure(params)
    if refused := sorted(whole.names() & _REFUSALS.keys()):
        raise ValueError(_REFUSALS[refused[0]])

    available = dict(offered)
    if callable(value_fn := offered.get("value_fn")):
        loss = _of_any_group(value_fn, params)
        available |= {"value_fn": loss, "obj_fn": loss, "grad_fn": lambda at, _: ascent(jax.grad(loss)(at))}
    needed = whole.extra_arguments()
    if missing := sorted(needed - available.keys()):
        advice = "train_step=natural_gradient_step(loss_fn, hessian_sqrt)" if "fisher_sample" in missing else _OWN_STEP
        raise ValueError(
            f"The optimizer needs the arguments {missing}, for {_needing(whole, frozenset(missing))}, which this step "
            f"lacks. Pass {advice}."
        )
    _check_delivery(whole, needed, params)
    return {name: available[name] for name in needed}


def ascent(grads: optax.Updates) -> optax.Updates:
    """The direction of steepest ascent. For a complex weight, that is the conjugate of JAX's gradient."""
    return jax.tree.map(lambda grad: grad.conj() if jax.numpy.iscomplexobj(grad) else grad, grads)


def _of_any_group(value_fn: Callable[[optax.Params], jax.Array], params: optax.Params) -> Callable[..., jax.Array]:
    """The loss as a function of one group of a partition, with the other groups' parameters as they are."""

    def is_left_out(node: object) -> bool:
        return isinstance(node, optax.MaskedNode)

    return lambda group: value_fn(
        jax.tree.map(lambda new, old: old if is_left_out(new) else new, group, params, is_leaf=is_left_out)
    )


def _check_delivery(part: Part, passed: frozenset[str], params: optax.Params | None) -> None:
    """Follows the arguments through optax's wrappers. `params` is None where a wrapper has masked them."""
    if not part.known:
        return
    if part.shielded:
        if needs := part.extra_arguments():
            raise _undelivered(part, needs)
        return
    if part.accepted is not None:
        if needs := frozenset().union(*(child.extra_arguments() for child in part.children.values())):
            raise _undelivered(part, needs)
        if unwanted := sorted(passed - part.accepted):
            raise ValueError(
                f"{part.name} does not take the arguments {unwanted}, which another part of the optimizer needs and "
                f"optax hands to every part. Use {part.name} without that part."
            )
        return
    if part.name == "flatten" and (needs := part.extra_arguments() & {"grad", "value_fn", "obj_fn", "grad_fn"}):
        raise ValueError(
            f"{_needing(part, needs)} needs {sorted(needs)} over the model's parameters, and optax.flatten hands it "
            "one vector in their place. Leave flatten out."
        )
    for key, child in part.children.items():
        if "grad" in child.extra_arguments() and params is not None and _gets_unmasked_arguments(part, key, params):
            raise ValueError(
                f"{_needing(child, frozenset({'grad'}))} needs the gradient of its own parameters, and partition "
                "hands it that of all. Write optax.partition(..., mask_compatible_extra_args=True)."
            )
        _check_delivery(child, passed, None if part.name in ("partition", "masked") else params)


def _gets_unmasked_arguments(part: Part, key: object, params: optax.Params) -> bool:
    if part.name != "partition" or part.settings["mask_compatible_extra_args"]:
        return False
    labels = part.settings["param_labels"]
    return any(label != key for label in jax.tree.leaves(labels(params) if callable(labels) else labels))


def _undelivered(wrapper: Part, needs: frozenset[str]) -> ValueError:
    inner = _needing(wrapper, needs)
    advice = (
        "Make MultiSteps the outermost part, as in optax.MultiSteps(optax.chain(...), k)."
        if wrapper.name == "MultiSteps"
        else f"Move {inner} out of {wrapper.name}, or leave one of them out."
    )
    return ValueError(
        f"{inner} needs {sorted(needs)}, and optax passes no arguments on through {wrapper.name} here. {advice}"
    )


def _needing(whole: Part, arguments: frozenset[str]) -> str:
    return " and ".join(dict.fromkeys(part.name for part in whole.walk() if part.required & arguments))

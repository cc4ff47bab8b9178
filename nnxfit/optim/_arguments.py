"""The extra arguments that a step passes to an optimizer, and the optimizers that such a step cannot use."""

from collections.abc import Callable, Mapping

import jax
import optax
from flax import nnx

from nnxfit._compat.optax_parts import Part, anatomy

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

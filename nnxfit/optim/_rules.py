"""Mistakes in an optimizer that would otherwise show late, or never."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
import optax
from flax import nnx

from nnxfit._base.graph import by_path, name_of
from nnxfit._base.text import some
from nnxfit._compat.optax_parts import anatomy

# These go on to change the updates that the optimizer inside them gives.
_REWORKING = ("schedule_free", "mechanize", "sam", "lookahead", "scale_by_galore")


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

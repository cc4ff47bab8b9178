"""The warmup-cosine schedule, and the default optimizer that follows it."""

import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnxfit._base import checks
from nnxfit._compat.optax_parts import stored_as
from nnxfit._types import PyTree

_DEFAULT_RATE = 3e-3
_DEFAULT_WARMUP = 0.05
_WARMUP_STEPS_IF_LENGTH_UNKNOWN = 100


def lr_schedule(lr: float, steps_per_epoch: int, epochs: int = 100, warmup: float = 5) -> optax.Schedule:
    """A learning rate that rises linearly from `lr/10` to `lr`, and then falls on a cosine to `lr/100`.

    Args:
        lr: the peak rate.
        steps_per_epoch: the number of batches in an epoch.
        epochs: the length of the run, warmup included.
        warmup: the number of epochs in which the rate rises. Fractions and 0 are valid.

    Returns:
        An optax schedule: a function from the step to the rate.

    >>> from nnxfit import lr_schedule
    >>> schedule = jax.jit(lr_schedule(1.0, steps_per_epoch=10, epochs=4, warmup=1))
    >>> [round(float(schedule(step)), 2) for step in (0, 10, 40)]
    [0.1, 1.0, 0.01]
    """
    lr = checks.positive("lr", lr)
    steps_per_epoch = checks.whole("steps_per_epoch", steps_per_epoch)
    steps = max(round(checks.positive("epochs", epochs) * steps_per_epoch), 1)
    if not isinstance(warmup, numbers.Real) or not 0 <= float(warmup) < epochs:
        raise ValueError(
            f"warmup must be at least 0 and below epochs, got warmup={warmup} and epochs={epochs}. "
            f"Pass a shorter one, such as warmup={epochs / 10:g}."
        )
    return optax.warmup_cosine_decay_schedule(
        init_value=lr / 10,
        peak_value=lr,
        warmup_steps=min(round(warmup * steps_per_epoch), steps - 1),
        decay_steps=steps,  # optax counts the warmup in
        end_value=lr / 100,
    )


def default_optimizer(steps: int | None) -> optax.GradientTransformation:
    """NAdam on a warmup-cosine schedule over `steps`, or over the clock's progress if they are unknown."""
    if steps is not None:
        return optax.nadam(lr_schedule(_DEFAULT_RATE, steps, epochs=1, warmup=_DEFAULT_WARMUP))
    return optax.chain(optax.scale_by_adam(nesterov=True), _follow_clock())


class ClockedState(NamedTuple):
    """Checkpoints store these field names as paths, so they must not change."""

    hyperparams: dict[str, jax.Array]


def _follow_clock() -> optax.GradientTransformationExtraArgs:
    rise = optax.linear_schedule(0.1, 1, _WARMUP_STEPS_IF_LENGTH_UNKNOWN)
    fall = optax.cosine_decay_schedule(_DEFAULT_RATE, 1, alpha=0.01)

    @stored_as("nnxfit._follow_clock")
    def update(
        updates: optax.Updates, state: PyTree, params: optax.Params = None, *, clock: PyTree, **_: object
    ) -> tuple[PyTree, ClockedState]:
        rate = jnp.asarray(rise(clock.step) * fall(clock.progress), jnp.float32)
        return optax.tree.cast_like(optax.tree.scale(-rate, updates), updates), ClockedState({"learning_rate": rate})

    def init(params: optax.Params) -> ClockedState:
        return ClockedState({"learning_rate": jnp.zeros((), jnp.float32)})

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]

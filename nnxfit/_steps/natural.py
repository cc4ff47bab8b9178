"""The train step that also samples the Fisher matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from nnxfit._base import checks
from nnxfit._compat.optax_parts import anatomy
from nnxfit._steps.clock import Clock
from nnxfit._steps.fields import CallReader
from nnxfit._steps.gradient import Differentiable, TrainStep
from nnxfit._steps.losses import LossFn
from nnxfit._steps.readings import as_readings, scalar_loss, widen, with_loss
from nnxfit._steps.supervised import Supervised
from nnxfit._types import PyTree
from nnxfit.data._fields import count_examples

HessianSqrt = Callable[[PyTree, PyTree], PyTree]


def _cross_entropy_sqrt(logits: jax.Array, noise: jax.Array) -> jax.Array:
    logits = widen(logits)
    if logits.ndim == 1 or logits.shape[-1] == 1:
        return jnp.sqrt(jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits) / logits.size) * noise
    probs = jax.nn.softmax(logits)
    scaled = jnp.sqrt(probs) * noise
    return (scaled - probs * scaled.sum(-1, keepdims=True)) / (logits.size / logits.shape[-1]) ** 0.5


def _squared_error_sqrt(outputs: PyTree, noise: PyTree) -> PyTree:
    return jax.tree.map(lambda z: z * (2 / z.size) ** 0.5, noise)


_HESSIAN_SQRTS: dict[str, HessianSqrt] = {"cross_entropy": _cross_entropy_sqrt, "squared_error": _squared_error_sqrt}


@dataclass(frozen=True)
class NaturalStep:
    loss_fn: LossFn | None = None
    hessian_sqrt: HessianSqrt = _cross_entropy_sqrt
    supervised: Supervised | None = None  # None where the user's own step calls this one

    def __call__(self, model: nnx.Module, optimizer: nnx.Optimizer, batch: PyTree, clock: Clock) -> dict[str, PyTree]:
        pure = Differentiable(model, optimizer)
        if "fisher_sample" not in anatomy(optimizer.tx).extra_arguments():
            raise ValueError(
                "natural_gradient_step needs an optimizer that takes in its samples, such as "
                "optax.chain(nnxfit.optim.precondition(nnxfit.optim.kronecker_fisher()), optax.sgd(0.01))."
            )
        if any(map(jnp.iscomplexobj, pure.params)):
            raise TypeError("natural_gradient_step cannot train complex weights. Use an optax optimizer alone.")
        if (supervised := self.supervised) is None:
            reader = CallReader(model)
            supervised, batch = Supervised(reader.call, self.loss_fn), reader.on_device(batch)

        def forward(model: nnx.Module) -> PyTree:
            return supervised.call(model, batch.inputs, clock.key, training=True)

        outputs, pull_back, changes = jax.vjp(lambda p: pure.run(forward, p, pure.arrays), pure.params, has_aux=True)

        def loss_of(outputs: PyTree) -> tuple[jax.Array, dict[str, PyTree]]:
            loss, metrics = supervised.loss(outputs, batch, clock.epoch)
            return scalar_loss(loss), as_readings(with_loss(loss, metrics), count_examples(batch), "loss")

        def fisher_sample() -> PyTree:
            leaves, structure = jax.tree.flatten(outputs)
            keys = jax.tree.unflatten(structure, list(jax.random.split(clock.key, len(leaves))))
            noise = jax.tree.map(lambda k, x: jax.random.normal(k, x.shape), keys, outputs)
            scaled = jax.tree.map(lambda z, x: z.astype(x.dtype), self.hessian_sqrt(outputs, noise), outputs)
            return nnx.as_pure(pure.as_state(pull_back(scaled)[0]))

        (loss, report), cotangent = jax.value_and_grad(loss_of, has_aux=True)(outputs)
        pure.update(pull_back(cotangent)[0], changes, value=loss, fisher_sample=fisher_sample, clock=clock)
        return report


def natural_gradient_step(
    loss_fn: Callable[..., PyTree] | None = None, hessian_sqrt: str | HessianSqrt | None = None
) -> TrainStep:
    """Makes a `train_step` that gets both the gradient and a sample of the Fisher matrix from one forward pass.

    The optimizer must contain `nnxfit.optim.precondition`, which uses the sample. With such an optimizer and the
    default loss, `fit` picks this step by itself.

    Args:
        loss_fn: as for `fit`.
        hessian_sqrt: "cross_entropy" (the mean over examples), "squared_error" (the mean over elements,
            summed over a nested output's arrays), or a function `(outputs, noise)` that returns `S @ noise`,
            where `S @ S.T` is the loss's Hessian in the outputs. A custom `loss_fn` must come with one.

    Returns:
        A `train_step` for `fit`.

    >>> from nnxfit import fit, metrics, natural_gradient_step, optim
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.eye(2))
    >>> tx = optax.chain(optim.precondition(optim.diagonal_fisher()), optax.sgd(0.1))
    >>> step = natural_gradient_step(metrics.mse, "squared_error")
    >>> run = fit(model, data, optimizer=tx, num_epochs=20, train_step=step, progress=False)
    >>> run.history[-1]["train/loss"] < run.history[0]["train/loss"] / 2
    True
    """
    if hessian_sqrt is None and loss_fn is None:
        hessian_sqrt = "cross_entropy"
    sqrt = _HESSIAN_SQRTS.get(hessian_sqrt) if isinstance(hessian_sqrt, str) else hessian_sqrt
    if not callable(sqrt):
        raise ValueError(
            f"hessian_sqrt must be one of {list(_HESSIAN_SQRTS)} or a function (outputs, noise) that suits "
            f"loss_fn, got {checks.brief(hessian_sqrt)}."
        )
    return NaturalStep(None if loss_fn is None else LossFn(loss_fn), sqrt)

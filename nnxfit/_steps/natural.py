"""The train step that also samples the Fisher matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from nnxfit._compat.optax_parts import anatomy
from nnxfit._steps.classes import convention
from nnxfit._steps.clock import Clock
from nnxfit._steps.gradient import Differentiable
from nnxfit._steps.losses import LossFn
from nnxfit._steps.readings import as_readings, scalar_loss, widen, with_loss
from nnxfit._steps.supervised import Supervised
from nnxfit._types import PyTree
from nnxfit.data._fields import Batch, count_examples

HessianSqrt = Callable[[PyTree, PyTree], PyTree]


def _cross_entropy_sqrt(logits: jax.Array, noise: jax.Array) -> jax.Array:
    outputs, known = widen(logits), convention.value
    if known.are_probabilities or (known.declared and known.declared.kind == "regression"):
        raise ValueError(
            "This task's loss is not a cross-entropy of logits. Pass natural_gradient_step its hessian_sqrt."
        )
    if outputs.ndim == 1 or outputs.shape[-1] == 1 or known.are_tags:
        return jnp.sqrt(jax.nn.sigmoid(outputs) * jax.nn.sigmoid(-outputs) / outputs.size) * noise
    probs = jax.nn.softmax(outputs)
    scaled = jnp.sqrt(probs) * noise
    return (scaled - probs * scaled.sum(-1, keepdims=True)) / (logits.size / logits.shape[-1]) ** 0.5


def _squared_error_sqrt(outputs: PyTree, noise: PyTree) -> PyTree:
    return jax.tree.map(lambda z: z * (2 / z.size) ** 0.5, noise)


HESSIAN_SQRTS: dict[str, HessianSqrt] = {"cross_entropy": _cross_entropy_sqrt, "squared_error": _squared_error_sqrt}


def _noise_like(key: jax.Array, outputs: jax.Array) -> jax.Array:
    # A vector has the same values. XLA's CPU backend takes far longer to compile a matrix with short rows.
    return jax.random.normal(key, (outputs.size,)).reshape(outputs.shape)


@dataclass(frozen=True)
class NaturalStep:
    """`read(model, batch)` gives the steps of the job, and the batch as they take it."""

    read: Callable[[nnx.Module, PyTree], tuple[Supervised, Batch]]
    loss_fn: LossFn | None
    hessian_sqrt: HessianSqrt

    def __call__(self, model: nnx.Module, optimizer: nnx.Optimizer, batch: PyTree, clock: Clock) -> dict[str, PyTree]:
        pure = Differentiable(model, optimizer)
        if "fisher_sample" not in anatomy(optimizer.tx).extra_arguments():
            raise ValueError(
                "natural_gradient_step needs an optimizer that takes in its samples, such as "
                "optax.chain(nnxfit.optim.precondition(nnxfit.optim.kronecker_fisher()), optax.sgd(0.01))."
            )
        if any(map(jnp.iscomplexobj, pure.params)):
            raise TypeError("natural_gradient_step cannot train complex weights. Use an optax optimizer alone.")
        supervised, batch = self.read(model, batch)

        def forward(model: nnx.Module) -> PyTree:
            return supervised.call(model, batch.inputs, clock.key, training=True)

        outputs, pull_back, changes = jax.vjp(lambda p: pure.run(forward, p, pure.arrays), pure.params, has_aux=True)

        def loss_of(outputs: PyTree) -> tuple[jax.Array, dict[str, PyTree]]:
            loss, metrics = supervised.loss(outputs, batch, clock.epoch)
            return scalar_loss(loss), as_readings(with_loss(loss, metrics), count_examples(batch), "loss")

        def fisher_sample() -> PyTree:
            leaves, structure = jax.tree.flatten(outputs)
            keys = jax.tree.unflatten(structure, list(jax.random.split(clock.key, len(leaves))))
            noise = jax.tree.map(_noise_like, keys, outputs)
            scaled = jax.tree.map(lambda z, x: z.astype(x.dtype), self.hessian_sqrt(outputs, noise), outputs)
            return nnx.as_pure(pure.as_state(pull_back(scaled)[0]))

        (loss, report), cotangent = jax.value_and_grad(loss_of, has_aux=True)(outputs)
        pure.update(pull_back(cotangent)[0], changes, value=loss, fisher_sample=fisher_sample, clock=clock)
        return report

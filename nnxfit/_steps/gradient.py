"""The train step that follows an objective's gradient."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.custom_derivatives import SymbolicZero

from nnxfit._base import checks
from nnxfit._base.graph import Arrays, Graph, replaced
from nnxfit._compiler.bfloat16 import mixed_precision, with_bfloat16_products
from nnxfit._steps import microbatch
from nnxfit._steps.clock import Clock
from nnxfit._steps.objective import Objective
from nnxfit._steps.readings import (
    as_mean,
    as_readings,
    is_a_mean,
    loss_and_metrics,
    scalar_loss,
    total_and_count,
    with_loss,
)
from nnxfit._types import Leaf, Node, PyTree
from nnxfit.data._fields import count_examples
from nnxfit.optim._rules import ascent, explaining_injection, update_arguments

TrainStep = Callable[[Node, Node, PyTree, Clock], PyTree]


class Differentiable:
    """A model as a pure function of the parameters that an optimizer trains."""

    def __init__(self, model: nnx.Module, optimizer: object) -> None:
        if not isinstance(optimizer, nnx.Optimizer):
            raise TypeError(
                f"This step updates one nnx.Optimizer, got {checks.brief(optimizer)}. For several, pass a "
                "train_step of your own that calls a gradient_step with each."
            )
        self._model, self._optimizer, self._graph = model, optimizer, Graph(model)
        self._trained = self._graph.select(optimizer.wrt)
        self._structure = jax.tree.structure(nnx.state(model, optimizer.wrt))
        self.arrays = self._graph.arrays
        self.params = [self.arrays[i] for i in self._trained]

    def run(self, fn: Callable[[nnx.Module], PyTree], params: Arrays, arrays: Arrays) -> tuple[PyTree, dict[int, Leaf]]:
        """What `fn(model)` returns, and the arrays that it changed, by position."""
        arrays = replaced(arrays, dict(zip(self._trained, params, strict=True)))
        model = self._graph.merge(arrays)
        result = fn(model)
        return result, self._graph.changes(model, arrays)

    def as_state(self, params: Arrays) -> nnx.State:
        return jax.tree.unflatten(self._structure, params)

    def update(self, grads: Arrays, changes: dict[int, Leaf], **offered: object) -> None:
        """Applies the gradients. The optimizer gets those of the `offered` arguments that it needs."""
        offered["grad"] = self.as_state(grads)
        arguments = update_arguments(self._optimizer.tx, self.as_state(self.params), offered)
        if changes:
            self._graph.write(self._model, replaced(self.arrays, changes))
        with explaining_injection(self._optimizer.tx):
            if isinstance(self._optimizer, nnx.ModelAndOptimizer):
                self._optimizer.update(offered["grad"], **arguments)
            else:
                self._optimizer.update(self._model, offered["grad"], **arguments)


@dataclass(frozen=True)
class GradientStep:
    objective: Callable[[Node, PyTree, Clock], PyTree]
    microbatches: int = 1
    bfloat16: bool = False

    def __call__(self, model: nnx.Module, optimizer: nnx.Optimizer, batch: PyTree, clock: Clock) -> dict[str, PyTree]:
        pure = Differentiable(model, optimizer)

        def forward(params: Arrays, arrays: Arrays, batch: PyTree, clock: Clock) -> tuple[jax.Array, microbatch.Pass]:
            result, changes = pure.run(lambda m: self.objective(m, batch, clock), params, arrays)
            loss, metrics = loss_and_metrics(result)
            rows = count_examples(batch)
            return scalar_loss(loss), microbatch.Pass(
                as_mean=as_mean(loss, rows),
                weight=total_and_count(loss, rows)[1] if is_a_mean(loss) else None,
                report=as_readings(with_loss(loss, metrics), rows, "loss"),
                changes=changes,
            )

        def with_gradient(forward: microbatch.Forward) -> microbatch.Differentiate:
            computed = mixed_precision(forward) if self.bfloat16 else forward

            def differentiate(params: Arrays, *rest: PyTree) -> tuple[jax.Array, microbatch.Pass, Arrays]:
                (loss, found), grads = _value_and_grad(lambda p: computed(p, *rest), params)
                return loss, found, ascent(grads)

            return differentiate

        if self.microbatches > 1:
            microbatch.refuse_batch_statistics(model)
            differentiate = microbatch.in_parts(forward, with_gradient, self.microbatches)
        else:
            differentiate = with_gradient(forward)
        if self.bfloat16:
            differentiate = with_bfloat16_products(differentiate)

        def value_fn(params: nnx.State) -> jax.Array:
            return forward(jax.tree.leaves(params), pure.arrays, batch, clock)[0]

        loss, found, grads = differentiate(pure.params, pure.arrays, batch, clock)
        pure.update(grads, found.changes, value=loss, value_fn=value_fn, clock=clock)
        return found.report


def _value_and_grad(function: Callable[[Arrays], PyTree], params: Arrays) -> PyTree:
    """As JAX's with `has_aux`. It warns if the trace shows that no gradient reaches the parameters."""
    reached: list[bool] = []

    def backward(_: None, grads: Arrays) -> tuple[Arrays]:
        reached.extend(not isinstance(grad, SymbolicZero) for grad in grads)
        return (grads,)

    watched = jax.custom_vjp(lambda params: params)
    watched.defvjp(lambda params: ([each.value for each in params], None), backward, symbolic_zeros=True)
    result = jax.value_and_grad(lambda params: function(watched(params)), has_aux=True)(params)
    if not any(reached):
        warnings.warn(
            "No trained parameter gets a gradient, so the model cannot learn. The loss must come from the `model` that "
            "the objective is given, and not from an outer variable, with no argmax or stop_gradient on the way. Also "
            "check the optimizer's wrt=.",
            stacklevel=1,
        )
    return result


def is_bfloat16(compute_dtype: jax.typing.DTypeLike | None) -> bool:
    dtype = jnp.dtype(jnp.float32 if compute_dtype is None else compute_dtype)
    if dtype not in (jnp.float32, jnp.bfloat16):
        raise ValueError(
            f"compute_dtype must be bfloat16, float32 or None, got {dtype}. Gradients underflow in float16 "
            "without loss scaling, which nnxfit does not do; bfloat16 needs none."
        )
    return dtype == jnp.bfloat16


def gradient_step(
    objective: Callable[..., PyTree], *, microbatches: int = 1, compute_dtype: jax.typing.DTypeLike | None = None
) -> TrainStep:
    """Makes a `train_step` for `fit` that follows the gradient of `objective`.

    Args:
        objective: `objective(model, batch)` returns a loss, `(loss, metrics)` or `(loss, logits)`. The loss is a
            scalar, an array to average, or a `Mean`. A third argument gets the `Clock`, and one named `rngs` gets an
            `nnx.Rngs` with new keys each step.
        microbatches: splits each batch into this many parts, which gives the same update with less memory. A loss for
            which that does not hold, such as a contrastive one, gets a warning.
        compute_dtype: `jnp.bfloat16` runs matrix products and convolutions in bfloat16, forward and backward, and
            stores only their results in it. Weights, softmax, statistics, the loss and metrics stay in float32.

    Returns:
        A function `train_step(model, optimizer, batch, clock)`, which updates the model in place and returns metrics.

    >>> from nnxfit import fit, gradient_step
    >>> def objective(model, batch):  # an autoencoder needs no labels
    ...     return jnp.mean((model(batch["x"]) - batch["x"]) ** 2)
    >>> model, step = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), gradient_step(objective)
    >>> run = fit(model, {"x": np.eye(2)}, optimizer=optax.sgd(0.5), num_epochs=30, train_step=step, progress=False)
    >>> run.metrics["train/loss"] < 1e-4
    True
    """
    checks.function("objective", objective, "objective(model, batch)")
    return GradientStep(Objective(objective), checks.whole("microbatches", microbatches), is_bfloat16(compute_dtype))

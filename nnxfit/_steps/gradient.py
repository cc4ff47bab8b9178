"""The train step that follows an objective's gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from nnxfit._base import checks
from nnxfit._base.graph import Arrays, Graph, replaced
from nnxfit._compiler.bfloat16 import mixed_precision, with_bfloat16_products
from nnxfit._steps import microbatch
from nnxfit._steps.clock import Clock
from nnxfit._steps.readings import as_readings, loss_and_metrics, scalar_loss, total_and_count, with_loss
from nnxfit._types import Leaf, Node, PyTree
from nnxfit.data._fields import count_examples
from nnxfit.optim._rules import ascent, explaining_injection, update_arguments

Objective = Callable[[Node, PyTree, Clock], PyTree]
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
            self._optimizer.update(self._model, offered["grad"], **arguments)


@dataclass(frozen=True)
class GradientStep:
    objective: Objective
    microbatches: int = 1
    bfloat16: bool = False

    def __call__(self, model: nnx.Module, optimizer: nnx.Optimizer, batch: PyTree, clock: Clock) -> dict[str, PyTree]:
        pure = Differentiable(model, optimizer)

        def forward(params: Arrays, arrays: Arrays, batch: PyTree, clock: Clock) -> tuple[jax.Array, PyTree]:
            result, changes = pure.run(lambda m: self.objective(m, batch, clock), params, arrays)
            loss, metrics = loss_and_metrics(result)
            rows = count_examples(batch)
            report = as_readings(with_loss(loss, metrics), rows, "loss")
            return scalar_loss(loss), (total_and_count(loss, rows)[1], report, changes)

        computed = mixed_precision(forward) if self.bfloat16 else forward

        def whole(params: Arrays, arrays: Arrays, batch: PyTree, clock: Clock) -> microbatch.Outcome:
            (loss, rest), grads = jax.value_and_grad(computed, has_aux=True)(params, arrays, batch, clock)
            return microbatch.Outcome(loss, ascent(grads), *rest)

        differentiate: microbatch.Differentiate = whole
        if self.microbatches > 1:
            microbatch.refuse_batch_statistics(model)
            differentiate = microbatch.in_parts(whole, self.microbatches)
        if self.bfloat16:
            differentiate = with_bfloat16_products(differentiate)

        def value_fn(params: nnx.State) -> jax.Array:
            return forward(jax.tree.leaves(params), pure.arrays, batch, clock)[0]

        outcome = differentiate(pure.params, pure.arrays, batch, clock)
        pure.update(outcome.grads, outcome.changes, value=outcome.loss, value_fn=value_fn, clock=clock)
        return outcome.report


def gradient_step(
    objective: Objective, *, microbatches: int = 1, compute_dtype: jax.typing.DTypeLike | None = None
) -> TrainStep:
    """Makes a `train_step` for `fit` that follows the gradient of `objective`.

    Args:
        objective: `objective(model, batch, clock)` returns a loss, or `(loss, metrics)`. The loss is a
            scalar, an array to average, or a `Mean`.
        microbatches: splits each batch into this many parts, which gives the same update with less memory.
        compute_dtype: `jnp.bfloat16` runs matrix products and convolutions in bfloat16, forward and backward, and
            stores only their results in it. Weights, softmax, statistics, the loss and metrics stay in float32.

    Returns:
        A function `train_step(model, optimizer, batch, clock)`, which updates the model in place and returns metrics.

    >>> from nnxfit import fit, gradient_step
    >>> def objective(model, batch, clock):  # an autoencoder needs no labels
    ...     return jnp.mean((model(batch["x"]) - batch["x"]) ** 2)
    >>> model, step = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), gradient_step(objective)
    >>> run = fit(model, {"x": np.eye(2)}, optimizer=optax.sgd(0.5), num_epochs=30, train_step=step, progress=False)
    >>> run.metrics["train/loss"] < 1e-4
    True
    """
    checks.function("objective", objective, "objective(model, batch, clock)")
    dtype = jnp.dtype(jnp.float32 if compute_dtype is None else compute_dtype)
    if dtype not in (jnp.float32, jnp.bfloat16):
        raise ValueError(
            f"compute_dtype must be bfloat16, float32 or None, got {dtype}. Gradients underflow in float16 "
            "without loss scaling, which nnxfit does not do; bfloat16 needs none."
        )
    return GradientStep(objective, checks.whole("microbatches", microbatches), dtype == jnp.bfloat16)

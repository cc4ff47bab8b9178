"""Looking inside a step, by running it once more in a program of its own. The run's state is only read."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.graph import Arrays, Graph, KeyPath, by_path
from nnxfit._compat.classes import around_calls
from nnxfit._engine.program import StepRange, Work, clock_at
from nnxfit._engine.runner import Runner
from nnxfit._steps.clock import Clock
from nnxfit._steps.complete import named_optimizers
from nnxfit._steps.readings import watched_for_nan, widen
from nnxfit._types import Node, PyTree
from nnxfit.data._fields import BatchSpec, count_examples

FINITE, INFINITE, NAN = range(3)


class Health(NamedTuple):
    """The worst value in some arrays, and the rows of the batch that have one that is not finite."""

    level: PyTree
    rows: PyTree


class ModuleCall(NamedTuple):
    """Calls are numbered as they start. `end` is the first number after those within this one."""

    number: int
    end: int
    path: KeyPath
    kind: str
    inputs: Health
    outputs: Health


class Finiteness(NamedTuple):
    loss_is_finite: PyTree
    is_finite: dict[int, PyTree]  # for each array that the step changes


class Observer:
    """Values reach the host through `jax.debug.callback`, which passes through any transform in the user's step.

    On a mesh, only the process of its first device gets them.

    Args:
        on_gradient: gets the path and the gradient of each parameter, as it is given to `optimizer.update`.
        on_call: gets each call of a module.
    """

    def __init__(
        self,
        runner: Runner,
        graph: Graph,
        on_gradient: Callable[[KeyPath, np.ndarray], None],
        on_call: Callable[[ModuleCall], None] | None = None,
        *,
        gives_outcome: bool = False,
    ) -> None:
        self.graph, self._layout = graph, runner.layout
        step, layout = runner.step, runner.layout

        def observed(objects: Node, batch: PyTree, clock: Clock) -> jax.Array:
            with ExitStack() as stack:
                _follow_gradients(stack, objects[0], objects[1], on_gradient)
                if on_call:
                    _follow_modules(stack, objects[0], count_examples(batch), on_call)
                return jnp.isfinite(jnp.array(watched_for_nan(step(objects, batch, clock)))).all()

        def nnxfit_observe(
            spec: BatchSpec, shardings: PyTree, state: Arrays, block: Arrays, steps: StepRange
        ) -> PyTree:
            *fields, slot = (x[steps.bounds[0]] for x in (*block, steps.slots))
            batch, clock = layout.unpad(fields, spec), clock_at(steps.bounds, slot)
            changes, finite = layout.call(graph, observed, shardings, state, batch, clock)
            if not gives_outcome:  # the update is then left out of the program
                return steps.bounds
            on_device = {i: jax.device_put(x, jax.memory.Space.Device) for i, x in changes.items()}
            return Finiteness(finite, {i: jnp.isfinite(x).all() for i, x in on_device.items()})

        self._jitted = jax.jit(nnxfit_observe, static_argnums=(0, 1), out_shardings=layout.everywhere)

    def __call__(self, state: Arrays, work: Work) -> Finiteness:
        """Runs the first of the steps, and waits for it."""
        shardings, steps = tuple(array.sharding for array in state), self._layout.replicate(work.steps)
        with self._layout.active(), jax.debug_nans(False):
            outcome = jax.block_until_ready(self._jitted(work.spec, shardings, state, work.block, steps))
        jax.effects_barrier()
        return outcome


def _follow_gradients(stack: ExitStack, model: nnx.Module, optimizer: Node, report: Callable[..., None]) -> None:
    def update(name: str, own_update: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        grads = by_path(kwargs["grads"] if "grads" in kwargs else args[-1])
        prefix = _place_of(args[0] if args else None, set(grads), model, name)
        for path, grad in grads.items():
            jax.debug.callback(lambda grad, path=path: report(prefix + path, np.asarray(grad)), widen(grad))
        return own_update(*args, **kwargs)

    for name, each in named_optimizers(optimizer).items():
        stack.enter_context(around_calls(each, partial(update, name), "update"))


def _place_of(part: object, params: set[KeyPath], model: nnx.Module, optimizer: str) -> KeyPath:
    """The path of the part of the model that an optimizer updates. Inside a transform, the part is a copy."""
    modules = {tuple(map(str, path)): module for path, module in nnx.iter_modules(model)}
    same = [path for path, module in modules.items() if module is part]
    alike = same or [
        path
        for path, module in modules.items()
        if type(module) is type(part) and params <= by_path(nnx.state(module)).keys()
    ]
    return alike[0] if len(alike) == 1 else (optimizer,) if optimizer else ()


def _follow_modules(stack: ExitStack, model: nnx.Module, size: int, report: Callable[[ModuleCall], None]) -> None:
    numbers = itertools.count()

    def call(path: KeyPath, kind: str, own_call: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        number, inputs = next(numbers), _health((args, kwargs), size)
        outputs = own_call(*args, **kwargs)
        known = partial(ModuleCall, number, next(numbers), path, kind)
        jax.debug.callback(lambda *both: report(known(*jax.tree.map(np.array, both))), inputs, _health(outputs, size))
        return outputs

    for path, module in list(nnx.iter_modules(model)):
        stack.enter_context(around_calls(module, partial(call, tuple(map(str, path)), type(module).__name__)))


def _health(tree: PyTree, size: int) -> Health:
    level, rows = jnp.int32(FINITE), jnp.zeros(size, bool)
    for x in jax.tree.leaves(tree):
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact) and x.size:
            levels = jnp.where(jnp.isnan(x), NAN, jnp.where(jnp.isinf(x), INFINITE, FINITE))
            level = jnp.maximum(level, levels.max())
            if x.shape[:1] == (size,):
                rows |= levels.max(tuple(range(1, x.ndim))) > FINITE
    return Health(level, rows)

"""Noticing that a run has diverged, and saying why."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base import cluster
from nnxfit._base.devices import to_host
from nnxfit._base.graph import Graph, KeyPath, by_path, name_of
from nnxfit._base.text import some
from nnxfit._engine.engine import Engine, Failure
from nnxfit._engine.guard import Weights
from nnxfit._engine.observer import FINITE, NAN, ModuleCall, Observer
from nnxfit._steps.complete import limits_and_states, named_optimizers
from nnxfit._store.shards import Shards
from nnxfit._types import PyTree
from nnxfit.data._fields import Batch
from nnxfit.data._source import Source

_HUGE_WEIGHT, _HUGE_INPUT = 1e4, 1e10
_MOST_LISTED = 8
_LOWER_THE_RATE = "Lower the learning rate, clip gradients (optax.clip_by_global_norm), or raise the optimizer's eps."


class Diverged(FloatingPointError):
    def __init__(
        self, how: str, advice: str = "Lower the learning rate, clip gradients, or look for NaN in the data."
    ) -> None:
        super().__init__(f"{how}{advice}" if how.endswith("\n") else f"{how} {advice}")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return FloatingPointError, self.args


@dataclass
class _Rerun:
    """What the step shows when it is run again. Parameters go by their paths in the model."""

    loss_is_finite: bool = False
    calls: list[ModuleCall] = field(default_factory=list)
    gradients: dict[KeyPath, bool] = field(default_factory=dict)  # whether each is finite
    ruined: list[KeyPath] = field(default_factory=list)
    error: str = ""  # why it could not be run


def refuse_nan(graph: Graph, arrays: Sequence[Shards | None], step: int) -> None:
    """Raises if a parameter holds NaN, so that no checkpoint gets it. The reported loss may not show this.

    Each process looks at its own shards, so all must call this.
    """
    changed = {i: shards for i in graph.select(nnx.Param) if (shards := arrays[i]) and shards.frozen is None}
    ruined = (i for i, shards in changed.items() if any(np.isnan(chunk).any() for chunk in shards.chunks.values()))
    for i in cluster.gather(next(ruined, None)):
        if i is not None:
            error = Diverged(f"A parameter ({name_of(graph.paths[i])}) holds NaN after step {step}.")
            cluster.mark_as_known(error)
            raise error


def explain(failure: Failure, engine: Engine, source: Source) -> Diverged:
    """The error for a failure. All processes must call this."""
    spec, block, steps = failure.work
    step, cursor, indices = steps.first_step + 1, failure.cursor, source.indices(failure.cursor)
    fields = [array[steps.bounds[0]] for array in to_host(block)]
    with jax.set_mesh(None):
        batch = jax.tree.map(np.asarray, engine.runner.layout.unpad(fields, spec))
    graph, arrays = engine.state.graph, engine.state.arrays
    largest = {graph.paths[i][1:]: _largest(to_host([arrays[i]])[0]) for i in sorted(Weights.of(graph).params)}
    seen = _run_again(failure, engine, largest)
    cause, rows, advice = _cause(seen, batch, spec.size, largest, is_exact=failure.is_exact)

    what = f"A parameter would be infinite or NaN after step {step}"
    lines = [(what if seen.loss_is_finite else f"The loss became NaN or infinite at step {step}") + ".", cause]
    if rows:
        examples = "" if indices is None else f", which are the examples {_listed(indices[rows])} of {source.name}"
        lines.append(f"The rows at fault are {_listed(rows)} of the batch's {spec.size}{examples}.")
    examples = "" if indices is None else f", with the examples {_listed(indices)}"
    lines.append(f"It is batch {cursor.batches} of epoch {cursor.epoch}{examples}. Rows and batches count from 0.")
    for limit, _ in limits_and_states(named_optimizers(engine.state.optimizer).values())[:1]:
        lines.append(f"optax.apply_if_finite skips only batches whose gradient is not finite, and {limit} in a row.")
    if not any(map(np.isnan, largest.values())):
        kept = "The model and the optimizer are as they were before this step."
        lines.append(kept if failure.is_exact else "The model's weights are finite. The optimizer's state may not be.")
    # Only one process has seen inside the step.
    heard = cluster.gather((bool(seen.calls or seen.gradients), "\n".join([*lines, ""]), advice))
    error = Diverged(*max(heard, key=lambda each: each[0])[1:])
    vars(error).update(step=step, batch=batch, examples=indices)
    cluster.mark_as_known(error)
    return error


def _run_again(failure: Failure, engine: Engine, params: Iterable[KeyPath]) -> _Rerun:
    graph, state, seen = engine.state.graph, engine.runner.typed(engine.state.arrays), _Rerun()

    def on_gradient(path: KeyPath, gradient: np.ndarray) -> None:
        seen.gradients[path] = seen.gradients.get(path, True) and bool(np.isfinite(gradient).all())

    for on_call in (seen.calls.append, None):  # some code cannot take modules that are being followed
        try:
            outcome = Observer(engine.runner, graph, on_gradient, on_call, gives_outcome=True)(state, failure.work)
        except Exception as error:  # the failure must still be reported
            seen.error = f"{type(error).__name__}: {error}".partition("\n")[0]
            continue
        loss_is_finite, *are_finite = to_host([outcome.loss_is_finite, *outcome.is_finite.values()])
        ruined = {graph.paths[i] for i, is_finite in zip(outcome.is_finite, are_finite, strict=True) if not is_finite}
        return replace(
            seen, loss_is_finite=bool(loss_is_finite), ruined=[p for p in params if ("0", *p) in ruined], error=""
        )
    return seen


def _cause(
    seen: _Rerun, batch: PyTree, size: int, largest: dict[KeyPath, float], *, is_exact: bool
) -> tuple[str, list[int], str]:
    """The cause, the rows at fault if some are, and advice."""
    if already := [path for path, value in largest.items() if np.isnan(value)]:
        cause = f"The weights are at fault: {_names(already)} held NaN before this step."
        return cause, [], "Check how the model was made or loaded, and any callback that changes it."

    bad_gradients = [path for path, is_finite in seen.gradients.items() if not is_finite]
    data, bad_rows = _bad_data(batch, size)
    origin = _origin(seen.calls, of_finite_inputs=bool(data))
    if origin and seen.loss_is_finite and origin.outputs.level != NAN:
        origin = None  # as for logits that are masked with -inf
    path, weight = max(((p, x) for p, x in largest.items() if x < np.inf), key=lambda each: each[1], default=((), 0))
    if data and not origin and weight <= _HUGE_WEIGHT and (bad_gradients or not seen.loss_is_finite):
        advice = "Remove or repair those examples, or skip such batches with optax.apply_if_finite."
        return f"The data is at fault: the batch has {data}.", bad_rows, advice

    rows: list[int] = []
    if seen.error:
        return f"The step could not be run again to find the cause ({seen.error}).", rows, _LOWER_THE_RATE
    if origin:
        part, (found, rows) = "The forward pass", _in_module(origin, seen.calls)
        advice = "Look there for a log, a root or a division at zero, or for an overflow."
        advice = "Look for token ids beyond the vocabulary." if origin.kind == "Embed" else advice
    elif not seen.loss_is_finite:
        part = "The loss function" if seen.calls else "The forward pass or the loss function"
        found = "the batch and the model's outputs are finite" if seen.calls else "the batch is finite"
        if any(call.outputs.level for call in _outermost(seen.calls)):
            found = "the batch is finite, and the step's own code gives the model values that are not"
            part = "The code around the model"
        advice = "Look there for a log, a root or a division at zero, an overflow, or a label that is not a class."
    elif bad_gradients:
        # NaN flows backward, so the parameter that is used last is nearest to its source.
        ends = {call.path: call.end for call in seen.calls}
        last, *others = sorted(bad_gradients, key=lambda path: -_last_use(path, ends))
        part, found = "A gradient", f"the loss is finite, and the gradient of {name_of(last)} is not"
        found += f" (nor, further from the loss, that of {_names(others)})" if others else ""
        advice = "Look there and just after it for a root, a norm or a power at zero, or a jnp.where that hides a NaN."
    elif seen.ruined and is_exact and seen.gradients:
        part, advice = "The update", _LOWER_THE_RATE
        found = f"the loss and the gradients are finite, and the optimizer ruins {_names(seen.ruined)}"
    elif seen.ruined:
        part, advice = "A gradient or the update", _LOWER_THE_RATE
        found = f"the loss is finite, and the step ruins {_names(seen.ruined)}"
    else:
        return "The step was finite when it was run again, so the cause is unknown.", rows, _LOWER_THE_RATE

    if weight > _HUGE_WEIGHT:
        overflow = f"{part.lower()} overflows" + (f" in {_module(origin)}" if origin else "")
        cause = f"The weights have exploded: {name_of(path)} has reached {weight:.1e}, and {overflow}."
        if data:  # which the loss may mask, as with missing targets
            return f"{cause} The batch also has {data}, which may be the cause instead.", bad_rows, _LOWER_THE_RATE
        return cause, [], _LOWER_THE_RATE
    if (value := max(map(_largest, _floats(batch).values()), default=0)) > _HUGE_INPUT and not data:
        advice = f"The batch holds a value as large as {value:.1e}, so check the scale of the data."
    return f"{part} is at fault: {found}.", rows, advice


def _bad_data(batch: PyTree, size: int) -> tuple[str, list[int]]:
    found, rows = [], np.zeros(size, bool)
    for name, values in _floats(batch).items():
        if (is_bad := ~np.isfinite(values)).any():
            found.append(f"{'NaN' if np.isnan(values).any() else 'infinity'} in {name}")
            rows |= is_bad.reshape(size, -1).any(1) if values.shape[:1] == (size,) else False
    return some(found, separator=" and "), np.flatnonzero(rows).tolist()


def _floats(batch: PyTree) -> dict[str, np.ndarray]:
    def name(path: KeyPath) -> str:
        if not isinstance(batch, Batch):
            return f"its field {name_of(path)}" if path else "its values"
        return "its " + name_of(path[:1] if len(jax.tree.leaves(getattr(batch, path[0]))) == 1 else path)

    return {name(path): x for path, x in by_path(batch).items() if jnp.issubdtype(x.dtype, jnp.inexact)}


def _origin(calls: list[ModuleCall], *, of_finite_inputs: bool) -> ModuleCall | None:
    """The first call whose outputs are less finite than its inputs, unless an enclosing call has finite outputs."""
    spoilt = {call.number for call in calls if call.outputs.level}
    sound = [call for call in calls if call.number not in spoilt]
    for call in sorted(calls, key=lambda call: call.end):
        worsens = call.outputs.level > call.inputs.level and (call.inputs.level == FINITE or not of_finite_inputs)
        if worsens and not any(_is_within(call, each) for each in sound):
            # Infinity turns into NaN in any layer, so it may stem from the code that calls this one.
            callers = [each for each in calls if _is_within(call, each) and each.inputs.level == FINITE]
            is_passed_on = call.inputs.level != FINITE and not _others_bear_it(call, sound)
            return min(callers, key=lambda each: each.end, default=None) if is_passed_on else call
    return None


def _others_bear_it(call: ModuleCall, sound: list[ModuleCall]) -> bool:
    """Whether another module of this kind gives finite outputs for infinite inputs, as attention does with a mask."""
    return any(each.kind == call.kind and each.inputs.level for each in sound)


def _in_module(origin: ModuleCall, calls: list[ModuleCall]) -> tuple[str, list[int]]:
    given = [call for call in calls if _is_within(call, origin) and call.inputs.level and call.outputs.level]
    first = min(given, key=lambda call: call.number, default=None)
    health = first.inputs if first else origin.outputs
    where = f", in its own code before it calls {name_of(first.path)}" if first else ""
    value = "NaN" if health.level == NAN else "infinity"
    return f"{_module(origin)} is the first to give {value}{where}", np.flatnonzero(health.rows).tolist()


def _is_within(call: ModuleCall, other: ModuleCall) -> bool:
    return other.number < call.number < other.end


def _outermost(calls: list[ModuleCall]) -> list[ModuleCall]:
    return [call for call in calls if not any(_is_within(call, other) for other in calls)]


def _last_use(path: KeyPath, ends: dict[KeyPath, int]) -> int:
    return next((ends[path[:n]] for n in range(len(path), -1, -1) if path[:n] in ends), -1)


def _module(call: ModuleCall) -> str:
    return f"{name_of(call.path)} ({call.kind})" if call.path else f"the model ({call.kind})"


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).astype(np.float64).max(initial=0))


def _names(paths: Sequence[KeyPath]) -> str:
    return some(map(name_of, paths))


def _listed(numbers: Iterable[int]) -> str:
    return some(map(str, numbers), _MOST_LISTED)

"""The learning rate of the latest update, which optax's state does not hold, and whether its schedule has ended.

The rate is the product of the factors that scale the updates after the last part that, like Adam's, sets their
size anew. Where a part may change it in a way that is not listed here, there is no rate rather than a wrong one.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from nnxfit._base import cluster
from nnxfit._compat.optax_parts import CHAINS, Part, anatomy
from nnxfit._types import Leaf, PyTree

# Parts that leave the rate as it is.
_NEUTRAL = frozenset(
    {
        "adaptive_grad_clip",
        "add_decayed_weights",
        "add_noise",
        "apply_every",
        "centralize",
        "clip",
        "clip_by_block_rms",
        "clip_by_global_norm",
        "differentially_private_aggregate",
        "ema",
        "identity",
        "keep_params_nonnegative",
        "monitor",
        "nnxfit.constrain",
        "nnxfit.ema",
        "nnxfit.precondition",
        "scale_by_param_block_norm",
        "scale_by_param_block_rms",
        "scale_by_shape",
        "snapshot",
        "trace",
        "zero_nans",
    }
)
# Wrappers whose rate is that of the optimizer inside.
_TRANSPARENT = frozenset(
    {
        "MultiSteps",
        "apply_if_finite",
        "conditionally_mask",
        "flatten",
        "inject_hyperparams",
        "schedule_free",
        "split_real_and_imaginary",
    }
)
# These are named like Adam's part, and choose the length of the step themselves.
_SELF_TUNING = frozenset(
    {
        "scale_by_backtracking_linesearch",
        "scale_by_cocob",
        "scale_by_distance_over_gradients",
        "scale_by_dog",
        "scale_by_dowg",
        "scale_by_madgrad",
        "scale_by_polyak",
        "scale_by_rprop",
        "scale_by_zoom_linesearch",
    }
)
# A schedule does not say when it ends. It counts as ended if it is constant at these offsets, from 0 to 16 million.
_AHEAD = np.concatenate([np.arange(64), np.geomspace(64, 2**24, 448)]).astype(np.int32)


class _No(Enum):
    FACTOR_YET = auto()
    KNOWN_RATE = auto()
    UPDATES = auto()


@dataclass(frozen=True)
class _Masked:
    """The rate of only some of the parameters, so that no later factor can be multiplied into it."""

    rate: jax.typing.ArrayLike


_Rate = jax.typing.ArrayLike | _No | _Masked
_Rates = dict[str, _Rate]  # under "", or under the label of each group of a partition


def learning_rates(part: Part, state: PyTree) -> dict[str, jax.typing.ArrayLike]:
    """The rate of the latest update, under "" or, in a partition, under each group's label."""
    rates = _after(part, state, {"": _No.FACTOR_YET})
    return {k: v.rate if isinstance(v, _Masked) else v for k, v in rates.items() if not isinstance(v, _No)}


def _after(part: Part, state: PyTree, rates: _Rates) -> _Rates:
    """The rates after the updates have gone through this part. It returns `rates` itself if nothing changes."""
    unknown: _Rates = {"": _No.KNOWN_RATE}
    if not part.known or part.name in _SELF_TUNING:
        return unknown
    if part.name in _NEUTRAL:
        return rates
    if part.name == "set_to_zero":
        return {"": _No.UPDATES}
    if (factor := _factor(part, state)) is not None:
        return {label: _times(rate, factor) for label, rate in rates.items()} if jnp.ndim(factor) == 0 else unknown
    if part.name.startswith(("scale_by_", "normalize")):
        return {"": _No.FACTOR_YET}
    if part.name == "partition":
        return _after_partition(part, state, rates)

    result, inner = rates, list(part.with_states(state))
    for _, child, child_state in inner:
        result = _after(child, child_state, result)
    if inner and (part.name in CHAINS or part.name in _TRANSPARENT):
        return _as_injected(part, result)
    if part.name in ("masked", "conditionally_transform"):
        # The other parameters, or the other steps, keep the rates that came in.
        if (
            result is rates
            or _all(result, _No.UPDATES)
            or (_all(rates, _No.FACTOR_YET) and _all(result, _No.FACTOR_YET))
        ):
            return rates
        if part.name == "masked" and _all(rates, _No.FACTOR_YET):
            return {label: rate if isinstance(rate, _No | _Masked) else _Masked(rate) for label, rate in result.items()}
    return unknown


def _factor(part: Part, state: PyTree) -> jax.typing.ArrayLike | None:
    """What the part multiplied the latest updates by, if that is all it does."""
    match part.name:
        case "scale":
            return part.settings["step_size"]
        case "scale_by_schedule":
            return part.settings["step_size_fn"](jnp.maximum(state.count - 1, 0))
        case "scale_by_optimistic_gradient":  # optimistic_adam keeps its rate here
            return part.settings["alpha"]
        case "reduce_on_plateau":
            return state.scale
        case "nnxfit._follow_clock":
            return state.hyperparams["learning_rate"]
    return None


def _times(rate: _Rate, factor: Leaf) -> _Rate:
    if rate is _No.FACTOR_YET:
        return abs(factor)
    if isinstance(rate, _Masked):
        return _No.KNOWN_RATE
    return rate if isinstance(rate, _No) else rate * abs(factor)


def _after_partition(part: Part, state: PyTree, rates: _Rates) -> _Rates:
    groups: _Rates = {}
    for key, child, child_state in part.with_states(state):
        incoming = rates.get(str(key), rates.get("", _No.KNOWN_RATE))
        for inner, rate in _after(child, child_state, {"": incoming}).items():
            if rate is not _No.UPDATES:
                groups[f"{key}/{inner}" if inner else str(key)] = rate
    first = next(iter(groups.values()), _No.UPDATES)
    return {"": first} if _all(groups, first) else groups


def _as_injected(part: Part, rates: _Rates) -> _Rates:
    """muon makes a partition whose groups share one rate. Where that rate is injected, it is logged once."""
    shared = part.built and part.settings["other_hps"].get("adam_learning_rate", ...) is None
    return {"": rates["muon"]} if shared and rates.keys() == {"muon", "adam"} else rates


def _all(rates: _Rates, rate: _Rate) -> bool:
    return all(each is rate for each in rates.values())


class _Schedule(NamedTuple):
    group: tuple[str, ...]  # its labels in the partitions around it
    function: optax.Schedule
    updates: jax.Array  # those made so far


def warn_if_spent(optimizers: Mapping[str, nnx.Optimizer]) -> None:
    """Warns of each optimizer, or group of a partition, whose rate has fallen and will not change again."""
    for name, optimizer in optimizers.items():
        if not (steps := int(np.asarray(optimizer.step.get_value()))):
            continue
        schedules = _schedules(anatomy(optimizer.tx), nnx.as_pure(optimizer.opt_state), ())
        courses = [(each.group, *_course(each)) for each in schedules]
        moving = [group for group, _, ended in courses if not ended]
        spent = [
            group
            for group, fallen, ended in courses
            if fallen and ended and not any(group[: len(other)] == other[: len(group)] for other in moving)
        ]
        if spent and cluster.leads():
            which = f"The optimizer {name!r}" if name else "The optimizer"
            labels = ", ".join(dict.fromkeys(repr("/".join(group)) for group in spent if group))
            warnings.warn(
                f"{which} has already taken {steps:,} steps and its learning-rate schedule"
                f"{f' for {labels}' if labels else ''} has ended, so this whole run trains at the schedule's final "
                "rate. To start the schedule over, build a new nnx.Optimizer. To start afresh, build a new model too.",
                stacklevel=6,
            )


def warn_if_zero(optimizers: Mapping[str, nnx.Optimizer], steps: int | None) -> None:
    """Warns of each new optimizer whose schedules are all at zero for the run's `steps`."""
    for name, optimizer in optimizers.items():
        part = anatomy(optimizer.tx)
        if int(np.asarray(optimizer.step.get_value())) or (steps or 2) < 2:
            continue
        schedules = list(_schedules(part, nnx.as_pure(optimizer.opt_state), ()))
        # In a partition, another group may have a constant rate.
        if (
            schedules
            and "partition" not in part.names()
            and any(_stays_zero(each.function, steps) for each in schedules)
        ):
            cluster.warn(
                f"The learning-rate schedule{f' of {name!r}' * bool(name)} is 0 for the whole run, so the model cannot "
                "learn. Check the order of the schedule's arguments, and that its peak is above 0."
            )


def _stays_zero(schedule: optax.Schedule, steps: int | None) -> bool:
    counts = np.unique(np.linspace(0, steps - 1, 64).astype(np.int32)) if steps else _AHEAD

    @jax.jit  # or each operation of the schedule would be compiled by itself
    def nnxfit_rate(count: jax.Array) -> jax.typing.ArrayLike:
        return schedule(count)

    with jax.set_mesh(None):  # from the middle, where a usual schedule shows at once that it is not zero
        return not any(np.asarray(nnxfit_rate(count)).any() for count in np.roll(counts, len(counts) // 2))


def _schedules(part: Part, state: PyTree, group: tuple[str, ...]) -> Iterator[_Schedule]:
    """The schedules that set a learning rate."""
    if not part.known:
        return
    if part.name == "scale_by_schedule":
        yield _Schedule(group, part.settings["step_size_fn"], state.count)
    elif callable(part.settings.get("learning_rate")) and "count" in state._fields:  # prodigy, momo and the like
        yield _Schedule(group, part.settings["learning_rate"], state.count)
    elif part.built:
        for name, schedule in part.settings["sched_hps"].items():
            if isinstance(schedule, optax.schedules.WrappedSchedule) and _sets_rate(name, part, state):
                yield _Schedule(group, schedule.schedule_fn, state.hyperparams_states[name].count)
    for key, child, child_state in part.with_states(state):
        yield from _schedules(child, child_state, (*group, str(key)) if part.name == "partition" else group)


def _sets_rate(name: str, injection: Part, state: PyTree) -> bool:
    """Whether an injected value is a rate, and not a momentum or the like. A user's factory may call it anything."""

    def rates_at(value: float) -> dict[str, float]:
        changed = state._replace(hyperparams=state.hyperparams | {name: jnp.asarray(value)})
        return {label: np.asarray(rate).item() for label, rate in learning_rates(injection, changed).items()}

    return name == "learning_rate" or rates_at(0.25) != rates_at(0.5)


def _course(schedule: _Schedule) -> tuple[bool, bool]:
    """Whether the schedule has been higher than it is now, and whether it has ended."""
    count = int(np.asarray(schedule.updates))
    before = np.linspace(0, count, 256).astype(np.int32)
    values = np.abs(np.asarray(jax.lax.map(schedule.function, np.concatenate([before, count + _AHEAD]))))
    past, future = values[: len(before)], values[len(before) :]
    return bool((past > future[0]).any()), bool((future == future[0]).all())

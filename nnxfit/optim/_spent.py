"""The warning for an optimizer whose schedule ended in an earlier run."""

import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from nnxfit._base import cluster
from nnxfit._compat.optax_parts import Part, anatomy
from nnxfit._types import PyTree
from nnxfit.optim._rates import learning_rates

# A schedule does not say when it ends. It counts as ended if it is constant at these offsets, from 0 to 16 million.
_AHEAD = np.concatenate([np.arange(64), np.geomspace(64, 2**24, 448)]).astype(np.int32)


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
                stacklevel=4,
            )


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
        changed = state._replace(hyperparams=state.hyperparams | {name: jax.numpy.asarray(value)})
        return {label: np.asarray(rate).item() for label, rate in learning_rates(injection, changed).items()}

    return name == "learning_rate" or rates_at(0.25) != rates_at(0.5)


def _course(schedule: _Schedule) -> tuple[bool, bool]:
    """Whether the schedule has been higher than it is now, and whether it has ended."""
    count = int(np.asarray(schedule.updates))
    before = np.linspace(0, count, 256).astype(np.int32)
    values = np.abs(np.asarray(jax.lax.map(schedule.function, np.concatenate([before, count + _AHEAD]))))
    past, future = values[: len(before)], values[len(before) :]
    return bool((past > future[0]).any()), bool((future == future[0]).all())

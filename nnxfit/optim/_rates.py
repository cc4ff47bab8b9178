"""The learning rate of the latest update, which optax's state does not hold.

The rate is the product of the factors that scale the updates after the last part that, like Adam's, sets their
size anew. Where a part may change it in a way that is not listed here, there is no rate rather than a wrong one.
"""

from dataclasses import dataclass
from enum import Enum, auto

import jax
import jax.numpy as jnp

from nnxfit._compat.optax_parts import CHAINS, Part
from nnxfit._types import Leaf, PyTree

# Parts that leave the rate as it is.
_NEUTRAL = frozenset({
    "adaptive_grad_clip", "add_decayed_weights", "add_noise", "apply_every", "centralize", "clip", "clip_by_block_rms",
    "clip_by_global_norm", "differentially_private_aggregate", "ema", "identity", "keep_params_nonnegative", "monitor",
    "nnxfit.constrain", "nnxfit.ema", "nnxfit.precondition", "scale_by_param_block_norm", "scale_by_param_block_rms",
    "scale_by_shape", "snapshot", "trace", "zero_nans",
})  # fmt: skip
# Wrappers whose rate is that of the optimizer inside.
_TRANSPARENT = frozenset({
    "MultiSteps", "apply_if_finite", "conditionally_mask", "flatten", "inject_hyperparams", "schedule_free",
    "split_real_and_imaginary",
})  # fmt: skip
# These are named like Adam's part, and choose the length of the step themselves.
_SELF_TUNING = frozenset({
    "scale_by_backtracking_linesearch", "scale_by_cocob", "scale_by_distance_over_gradients", "scale_by_dog",
    "scale_by_dowg", "scale_by_madgrad", "scale_by_polyak", "scale_by_rprop", "scale_by_zoom_linesearch",
})  # fmt: skip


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

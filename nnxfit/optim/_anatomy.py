"""What an optax transformation is made of.

optax offers no way to ask, and its state holds no learning rate, so this module reads the closures of
its update functions. Nothing else depends on them. What it does not recognise it treats as unknown, and
it reports no rate rather than a wrong one.
"""

import inspect
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

_INNER_STATE_FIELDS = ("inner_state", "inner_opt_state", "base_optimizer_state")
_KEEP_EARLIER_SCALE = ("scale_by_param_block_rms", "scale_by_param_block_norm")
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Part:
    name: str  # the function that made it, such as "scale_by_adam"
    known: bool  # whether it is optax's or ours
    settings: dict[str, Any]
    required: frozenset[str]  # keyword arguments that its update cannot do without
    children: dict[Any, "Part"]

    def walk(self) -> Iterator["Part"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def names(self) -> set[str]:
        return {part.name for part in self.walk()}

    def extra_arguments(self) -> frozenset[str]:
        return frozenset().union(*(part.required for part in self.walk()))

    def with_followers(self, after: tuple["Part", ...] = ()) -> Iterator[tuple["Part", tuple["Part", ...]]]:
        """Each innermost part, with the parts that the updates go through after it."""
        if not self.children:
            yield self, after
        children = list(self.children.values())
        for i, child in enumerate(children):
            later = children[i + 1 :] if self.name in ("chain", "named_chain") else []
            yield from child.with_followers((*later, *after))

    def describe(self) -> list[str]:
        """The innermost parts and their plain settings, to tell one optimizer from another."""
        return [
            f"{part.name}({', '.join(f'{k}={v}' for k, v in part.settings.items() if _is_setting(v))})"
            for part, _ in self.with_followers()
            if part.known
        ]


def anatomy(tx: Any) -> Part:
    return _parse(tx.update, 0)


def learning_rates(part: Part, state: Any) -> dict[str, Any]:
    """The rate of the latest update, under "" or, in a partition, under each group's label."""
    return _rates(part, state) or {}


def _parse(update: Any, depth: int) -> Part:
    name = getattr(update, "__qualname__", type(update).__name__).split(".")[0]
    package = str(getattr(update, "__module__", "")).partition(".")[0]
    known = package in ("optax", "nnxfit")
    if package == "nnxfit":
        name = f"nnxfit.{name}"  # optax has an ema of its own
    if inspect.ismethod(update):
        held = dict(getattr(update.__self__, "__dict__", {}))
    else:
        held = inspect.getclosurevars(update).nonlocals if inspect.isfunction(update) else {}  # type: ignore[assignment]

    inner: dict[Any, Any]
    if name == "with_extra_args_support":
        return _parse(held["tx"].update, depth)
    if name == "chain" and "update_fns" in held:
        inner = dict(enumerate(held["update_fns"]))
    elif name in ("named_chain", "partition") and "transforms" in held:
        inner = {label: tx.update for label, tx in dict(held["transforms"]).items()}
    else:
        inner = {key: tx.update for key, tx in held.items() if hasattr(tx, "init") and hasattr(tx, "update")}
    children = {key: _parse(fn, depth + 1) for key, fn in inner.items()} if depth < _MAX_DEPTH else {}

    parameters = inspect.signature(update).parameters.values()
    required = frozenset(p.name for p in parameters if p.kind == p.KEYWORD_ONLY and p.default is p.empty)
    return Part(name, known, dict(sorted(held.items())), required, children)


def _rates(part: Part, state: Any) -> dict[str, Any] | None:
    """Rates by label; empty if the part sets none; None if it may change the rate in an unknown way."""
    if not part.known:
        return None
    if part.name == "scale":
        size = part.settings.get("step_size")
        return {"": abs(size)} if size is not None and jnp.ndim(size) == 0 else None
    if part.name == "scale_by_schedule" and "step_size_fn" in part.settings:
        return {"": abs(part.settings["step_size_fn"](jnp.maximum(state.count - 1, 0)))}
    if part.name == "reduce_on_plateau":
        return {"": state.scale}
    if hasattr(state, "hyperparams"):
        return {"": state.hyperparams["learning_rate"]} if "learning_rate" in state.hyperparams else None
    if part.name in ("chain", "named_chain"):
        return _chained_rates(part, state)
    if part.name == "partition":
        groups = {k: _rates(child, state.inner_states[k].inner_state) for k, child in part.children.items()}
        found = {str(label): rates[""] for label, rates in groups.items() if rates and "" in rates}
        return {"": next(iter(found.values()))} if len(found) == 1 and None not in groups.values() else found
    if not part.children:
        return {}
    fields = [field for field in _INNER_STATE_FIELDS if hasattr(state, field)]
    if len(part.children) == len(fields) == 1:
        return _rates(next(iter(part.children.values())), getattr(state, fields[0]))
    return None


def _chained_rates(chain: Part, state: Any) -> dict[str, Any] | None:
    product: dict[str, Any] | None = {}
    for key, child in chain.children.items():
        rates = _rates(child, state[key])
        if rates == {} and any(_normalises(name) for name in child.names()):
            product = {}
        elif rates and len(rates) == 1 and any(_normalises(name) for name in child.names()):
            product = rates
        elif rates is None or product is None:
            product = None
        elif rates and product:
            product = {a or b: x * y for a, x in product.items() for b, y in rates.items() if a == b or not a or not b}
        else:
            product = rates or product
    return product


def _normalises(name: str) -> bool:
    """Whether a part, like Adam's, gives updates whose size does not follow that of its input."""
    return name.startswith("scale_by_") and name not in ("scale_by_schedule", *_KEEP_EARLIER_SCALE)


def _is_setting(value: Any) -> bool:
    return isinstance(value, numbers.Number | str)

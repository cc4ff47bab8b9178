"""What an optax transformation is made of.

optax offers no way to ask, so this module reads the closures of its update functions. The other modules of
this package reason about the parts that it finds. Our own transformations say what they are, with `stored_as`.
"""

import inspect
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

Function = Callable[..., object]
F = TypeVar("F", bound=Function)

CHAINS = ("chain", "named_chain")
_INNER_STATE_FIELDS = ("inner_state", "inner_opt_state", "base_optimizer_state", "opt_state", "fast_state")
_MAX_DEPTH = 32
_DECLARED = "_nnxfit_stored_as"


@dataclass(frozen=True)
class Part:
    name: str  # the function that made it, such as "scale_by_adam", or the name given to `stored_as`
    known: bool  # whether it is optax's or ours
    settings: dict[str, Any]  # what its update function closes over, or the settings given to `stored_as`
    required: frozenset[str]  # keyword arguments that its own update cannot do without
    accepted: frozenset[str] | None  # the keyword arguments that its update takes, or None for any
    shielded: bool  # whether optax drops every keyword argument on the way to it
    held: dict[Hashable, "Part"]  # the transformations in its closure
    built: dict[Hashable, "Part"] = field(default_factory=dict)  # the one that inject_hyperparams makes at each update

    @property
    def children(self) -> dict[Hashable, "Part"]:
        return self.built or self.held

    def walk(self) -> Iterator["Part"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def names(self) -> set[str]:
        return {part.name for part in self.walk()}

    def extra_arguments(self) -> frozenset[str]:
        """The keyword arguments that the caller must pass to `update`."""
        inner = frozenset().union(*(child.extra_arguments() for child in self.children.values()))
        return self.required | (inner if self.known or self.accepted is None else inner & self.accepted)

    def with_followers(self, after: tuple["Part", ...] = ()) -> Iterator[tuple["Part", tuple["Part", ...]]]:
        """Each innermost part, with the parts that the updates go through after it."""
        if not self.children:
            yield self, after
        children = list(self.children.values())
        for i, child in enumerate(children):
            later = children[i + 1 :] if self.name in CHAINS else []
            yield from child.with_followers((*later, *after))

    def with_states(self, state: Any) -> Iterator[tuple[Hashable, "Part", Any]]:
        """Each child whose state can be found within this part's, with its key and that state."""
        if not self.known:
            return
        if self.name in CHAINS:
            yield from ((key, child, state[key]) for key, child in self.held.items())
        elif self.name == "partition":
            yield from ((key, child, state.inner_states[key].inner_state) for key, child in self.held.items())
        elif self.built:
            yield "inner", _build(self.settings, state.hyperparams, 0), state.inner_state
        elif self.name == "flatten":
            yield "inner", self.held["inner"], state
        elif fields := [name for name in _INNER_STATE_FIELDS if hasattr(state, name)]:
            wrapped = [(key, child) for key, child in self.held.items() if key != "adv_optimizer"]  # sam has two
            if len(wrapped) == len(fields) == 1:
                yield *wrapped[0], getattr(state, fields[0])

    def describe(self) -> list[str]:
        """The innermost parts and their plain settings, to tell one optimizer from another.

        Resume points store this. It leaves out what inject_hyperparams builds, whose settings are state.
        """
        if self.held:
            return [line for child in self.held.values() for line in child.describe()]
        plain = ", ".join(f"{k}={v}" for k, v in self.settings.items() if isinstance(v, numbers.Number | str))
        return [f"{self.name}({plain})"] if self.known else []


def stored_as(name: str, **settings: object) -> Callable[[F], F]:
    """Decorates the update function of a transformation of ours with its name and settings.

    Resume points store the name, and the settings that are numbers or text. Changing one of them, or a setting's
    keyword, makes every stored run refuse to resume. The names of the function and its variables are free to change.
    """

    def declare(update: F) -> F:
        vars(update)[_DECLARED] = (name, settings)
        return update

    return declare


def anatomy(tx: optax.GradientTransformation) -> Part:
    return _parse(tx.init, tx.update, 0)


def _parse(init: Function | None, update: Function, depth: int, shielded: bool = False) -> Part:
    if declared := getattr(update, _DECLARED, None):
        name, closure = declared
        known = True
    else:
        name = getattr(update, "__qualname__", type(update).__name__).split(".")[0]
        closure = _closure(update)
        known = str(getattr(update, "__module__", "")).partition(".")[0] == "optax"

    inner: dict[Hashable, tuple[Function | None, Function]]
    if name == "with_extra_args_support":
        return _parse(closure["tx"].init, closure["tx"].update, depth, shielded=True)
    if name == "chain" and "update_fns" in closure:
        inits = dict(enumerate(_closure(init).get("init_fns", ())))
        inner = {i: (inits.get(i), fn) for i, fn in enumerate(closure["update_fns"])}
    elif name in ("named_chain", "partition") and "transforms" in closure:
        inner = {label: (tx.init, tx.update) for label, tx in dict(closure["transforms"]).items()}
    else:
        inner = {k: (tx.init, tx.update) for k, tx in closure.items() if hasattr(tx, "init") and hasattr(tx, "update")}
    held = {key: _parse(*pair, depth + 1) for key, pair in inner.items()} if depth < _MAX_DEPTH else {}

    required = _required(update)
    built: dict[Hashable, Part] = {}
    if known and name == "inject_hyperparams" and "numeric_hps" in _closure(init):
        # The values that it starts from, as the arrays that optax hands to the factory.
        closure["numeric_hps"], schedules = _closure(init)["numeric_hps"], closure["sched_hps"]
        first = closure["numeric_hps"] | {key: schedule(schedule.init()) for key, schedule in schedules.items()}
        built["inner"] = _build(closure, {key: jnp.asarray(value) for key, value in first.items()}, depth + 1)
        required = required.union(*(_required(schedule.update) for schedule in schedules.values()))
    elif known and closure.get("forward_extra_args"):
        required |= _required(closure["should_transform_fn"])
    # These two give the argument a default of None, and raise an error if it is still None.
    elif name == "hutchinson_estimator_diag_hessian":
        required |= {"obj_fn"}
    elif name == "sam" and getattr(update, "__name__", "") == "opaque_update_fn":
        required |= {"grad_fn"}

    parameters = inspect.signature(update).parameters
    accepted = None if any(p.kind == p.VAR_KEYWORD for p in parameters.values()) else frozenset(parameters)
    return Part(
        name=name,
        known=known,
        settings=dict(sorted(closure.items())),
        required=required,
        accepted=accepted,
        shielded=shielded,
        held=held,
        built=built,
    )


def _build(injection: Mapping[str, Any], hyperparams: Mapping[str, jax.Array], depth: int) -> Part:
    """What inject_hyperparams makes from these values."""
    tx = optax.with_extra_args_support(injection["inner_factory"](**injection["other_hps"], **hyperparams))
    return _parse(tx.init, tx.update, depth)


def _closure(function: Function | None) -> dict[str, Any]:
    if inspect.ismethod(function):
        return dict(getattr(function.__self__, "__dict__", {}))
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def _required(function: Function) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(p.name for p in parameters if p.kind == p.KEYWORD_ONLY and p.default is p.empty)

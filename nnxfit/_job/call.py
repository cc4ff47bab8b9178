"""How a model is called, read from the signature of its `__call__`."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import jax
from flax import nnx

from nnxfit._base.graph import FLAGS
from nnxfit._steps.clock import rngs_from
from nnxfit._types import Node, PyTree

_MOST_VARIADIC_INPUTS = 16

Parameter = inspect.Parameter


@dataclass(frozen=True)
class Call:
    """The arguments of `__call__`. Those that are neither `rngs` nor a mode flag are inputs."""

    model_name: str
    positional: tuple[str, ...]  # all that can be passed by position, in order
    inputs: tuple[str, ...]
    required: tuple[str, ...]  # the inputs that have no default
    none_by_default: tuple[str, ...]
    takes_any_name: bool
    flags: tuple[str, ...]
    needs_flags: bool  # whether one of them has no default
    rngs: Literal["absent", "own", "optional", "required"]  # "own": the model holds all the streams that it needs

    @staticmethod
    def of(model: nnx.Module) -> "Call":
        if not callable(model):
            raise TypeError(
                f"{type(model).__name__} has no __call__, so nnxfit cannot run it. Define one, or pass a step that "
                "calls its parts, such as train_step=gradient_step(objective)."
            )
        parameters = _parameters(model)
        positional: list[str] = []
        for p in parameters.values():
            if p.kind == p.VAR_POSITIONAL:
                positional += [f"{p.name}[{i}]" for i in range(_MOST_VARIADIC_INPUTS)]
            elif p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
                positional.append(p.name)
        keywords = [p.name for p in parameters.values() if p.kind == p.KEYWORD_ONLY]
        inputs = tuple(name for name in (*positional, *keywords) if name not in (*FLAGS, "rngs"))
        defaults = {name: p.default for name, p in parameters.items()}
        if any(p.kind == p.VAR_KEYWORD for p in parameters.values()) and not FLAGS.keys() & parameters.keys():
            _warn_of_hidden_flags(model)
        return Call(
            model_name=type(model).__name__,
            positional=tuple(positional),
            inputs=inputs,
            required=tuple(name for name in inputs if defaults.get(name) is Parameter.empty),
            none_by_default=tuple(name for name, default in defaults.items() if default is None),
            takes_any_name=any(p.kind == p.VAR_KEYWORD for p in parameters.values()),
            flags=tuple(name for name in parameters if name in FLAGS),
            needs_flags=any(defaults.get(name) is Parameter.empty for name in FLAGS),
            rngs=_need_of_rngs(model, parameters.get("rngs")),
        )

    def __call__(self, model: nnx.Module, inputs: dict[str, PyTree], key: jax.Array, *, training: bool) -> PyTree:
        flags = {name: FLAGS[name] == training for name in self.flags}
        frozen = _frozen_statistics(model) if training and flags else {}
        if training and ("use_running_average" in self.none_by_default or (frozen and not self.needs_flags)):
            flags.pop("use_running_average", None)  # left to each layer, so that frozen ones keep their statistics
        try:
            outputs = self._with_keys(model, inputs, flags, key, training)
        except jax.errors.ConcretizationTypeError:
            if not flags or self.needs_flags or self._takes_flags(model, inputs, flags, key):
                raise
            outputs = self._with_keys(model, inputs, {}, key, training)
            _warn(f"{self.model_name}.__call__ is jitted and cannot take {list(flags)}. Make it a static argument.")
        if frozen and (
            changed := [path for path, mean in _frozen_statistics(model).items() if mean is not frozen[path]]
        ):
            _warn(
                f"{changed[0]} has nothing to train, but {self.model_name}.__call__ updates its statistics. To keep "
                "them fixed, do not pass use_running_average to that layer."
            )
        return outputs

    def _takes_flags(
        self, model: nnx.Module, inputs: dict[str, PyTree], flags: dict[str, bool], key: jax.Array
    ) -> bool:
        """Whether the other mode can be traced. If so, the mistake is in this mode's branch, and not in a `jit`."""
        with suppress(jax.errors.ConcretizationTypeError):
            self._with_keys(model, inputs, {name: not value for name, value in flags.items()}, key, training=True)
            return True
        return False

    def _with_keys(
        self, model: nnx.Module, inputs: dict[str, PyTree], flags: dict[str, bool], key: jax.Array, training: bool
    ) -> PyTree:
        if self.rngs in ("absent", "own"):
            return self._apply(model, inputs, flags)
        if self.rngs == "optional" and not training:
            # Many models take rngs=None to mean "no noise". One that always samples fails, and then gets keys.
            with suppress(AttributeError, TypeError, ValueError, AssertionError):
                return self._apply(model, inputs, flags)
        return self._apply(model, inputs, {**flags, "rngs": rngs_from(key)})

    def describe(self, sources: dict[str, str]) -> str:
        """The call in training, given where each input comes from."""
        inputs = [name if name == source else f"{name}={source}" for name, source in sources.items()]
        flags = [f"{name}={FLAGS[name]}" for name in self.flags]
        rngs = ["rngs=<new keys each step>"] if self.rngs in ("optional", "required") else []
        own = ", with the model's own random streams" if self.rngs == "own" else ""
        return f"model({', '.join([*inputs, *flags, *rngs])}){own}"

    def _apply(self, model: nnx.Module, inputs: dict[str, PyTree], supplied: Mapping[str, object]) -> PyTree:
        function: Callable[..., PyTree] = model  # type: ignore[assignment]
        if _is_sequence(model):
            function, supplied = _supplying(model, supplied), {}
        named, leading = {**inputs, **supplied}, []
        for name in self.positional:
            if name not in named:
                break
            leading.append(named.pop(name))
        return function(*leading, **named)


def _is_sequence(function: object) -> bool:
    return type(function).__call__ is nnx.Sequential.__call__ and bool(function.layers)  # type: ignore[attr-defined]


def _supplying(layer: Node, supplied: Mapping[str, object]) -> Callable[..., PyTree]:
    """A Sequential in which each layer gets the flags and the keys that it takes."""
    if _is_sequence(layer):
        return nnx.Sequential(*(_supplying(each, supplied) for each in layer.layers)) if supplied else layer
    own = {name: supplied[name] for name in _supplied_to(layer) if name in supplied}
    return lambda *args, **kwargs: layer(*args, **own, **kwargs)


def _supplied_to(layer: object) -> dict[str, Parameter]:
    """Flax's own layers get no flags, since `train()` and `eval()` have set theirs."""
    names = ("rngs",) if _is_flax(layer) and not _is_sequence(layer) else ("rngs", *FLAGS)
    return {name: p for name, p in _parameters(layer).items() if name in names}


def _is_flax(layer: object) -> bool:
    return type(layer).__call__.__module__.startswith("flax.") if isinstance(layer, nnx.Module) else False


def _parameters(function: Node) -> dict[str, Parameter]:
    if _is_sequence(function):  # its inputs go to its first layer
        parameters = {name: p for name, p in _parameters(function.layers[0]).items() if name not in ("rngs", *FLAGS)}
        for layer in function.layers:
            for name, p in _supplied_to(layer).items():
                if name not in parameters or p.default is p.empty:
                    parameters[name] = p.replace(kind=p.KEYWORD_ONLY)
        return parameters
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # it has no signature to read
        return {"inputs": Parameter("inputs", Parameter.POSITIONAL_ONLY)}


def _frozen_statistics(model: nnx.Module) -> dict[str, jax.Array]:
    norms = ((path, m) for path, m in nnx.iter_modules(model) if isinstance(m, nnx.BatchNorm) and m.use_running_average)
    return {"/".join(map(str, path)): norm.mean.get_raw_value() for path, norm in norms}


def _warn_of_hidden_flags(model: nnx.Module) -> None:
    for _, part in nnx.iter_children(model):
        if callable(part) and (flags := [name for name in _supplied_to(part) if name in FLAGS]):
            _warn(
                f"{type(part).__name__} takes {flags[0]}=, and {type(model).__name__}.__call__ does not name it, so "
                "nnxfit cannot set it. If it goes through **kwargs, make it an argument."
            )
            return


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _need_of_rngs(model: nnx.Module, parameter: Parameter | None) -> Literal["absent", "own", "optional", "required"]:
    if parameter is None:
        return "absent"
    if parameter.default is parameter.empty:
        return "required"
    nodes = [node for _, node in nnx.iter_graph(model)]
    dropouts = [node.rate for node in nodes if isinstance(node, nnx.Dropout) and node.rngs is None]
    dropouts += [node.dropout_rate for node in nodes if isinstance(node, nnx.MultiHeadAttention) and node.rngs is None]
    return "own" if any(isinstance(node, nnx.RngState) for node in nodes) and not any(dropouts) else "optional"

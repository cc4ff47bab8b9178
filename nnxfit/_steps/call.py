"""How a model is called, read from the signature of its `__call__`."""

import inspect
from dataclasses import dataclass
from typing import Literal

import jax
from flax import nnx

from nnxfit._base.modes import FLAGS
from nnxfit._base.types import PyTree

_MOST_VARIADIC_INPUTS = 16
# Folded into the clock's key, so that the model's keys differ from all that a step splits off it.
_RNGS_STREAM = int.from_bytes(b"rngs")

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
        return Call(
            model_name=type(model).__name__,
            positional=tuple(positional),
            inputs=inputs,
            required=tuple(name for name in inputs if defaults.get(name) is Parameter.empty),
            none_by_default=tuple(name for name, default in defaults.items() if default is None),
            takes_any_name=any(p.kind == p.VAR_KEYWORD for p in parameters.values()),
            flags=tuple(name for name in parameters if name in FLAGS),
            rngs=_need_of_rngs(model, parameters.get("rngs")),
        )

    def __call__(self, model: nnx.Module, inputs: dict[str, PyTree], key: jax.Array, *, training: bool) -> PyTree:
        arguments = inputs | {name: FLAGS[name] == training for name in self.flags}
        if training and "use_running_average" in self.none_by_default:
            del arguments["use_running_average"]  # None leaves it to each layer, so frozen ones keep their statistics
        if self.rngs in ("absent", "own"):
            return self._apply(model, arguments)
        if self.rngs == "optional" and not training:
            # Many models take rngs=None to mean "no noise". One that always samples fails, and then gets keys.
            try:
                return self._apply(model, arguments)
            except (AttributeError, TypeError, ValueError, AssertionError):
                pass
        return self._apply(model, arguments | {"rngs": nnx.Rngs(jax.random.fold_in(key, _RNGS_STREAM))})

    def describe(self, sources: dict[str, str]) -> str:
        """The call in training, given where each input comes from."""
        inputs = [name if name == source else f"{name}={source}" for name, source in sources.items()]
        flags = [f"{name}={FLAGS[name]}" for name in self.flags]
        rngs = ["rngs=<new keys each step>"] if self.rngs in ("optional", "required") else []
        own = ", with the model's own random streams" if self.rngs == "own" else ""
        return f"model({', '.join([*inputs, *flags, *rngs])}){own}"

    def _apply(self, model: nnx.Module, arguments: dict[str, PyTree]) -> PyTree:
        named, leading = dict(arguments), []
        for name in self.positional:
            if name not in named:
                break
            leading.append(named.pop(name))
        return model(*leading, **named)  # type: ignore[operator]


def _parameters(function: object) -> dict[str, Parameter]:
    if isinstance(function, nnx.Sequential) and type(function).__call__ is nnx.Sequential.__call__ and function.layers:
        # It hands its arguments to its first layer, and `rngs` to every layer that takes them.
        layers = [_parameters(layer) for layer in function.layers]
        parameters = {name: p for name, p in layers[0].items() if name != "rngs"}
        if defaults := [layer["rngs"].default for layer in layers if "rngs" in layer]:
            default = Parameter.empty if any(each is Parameter.empty for each in defaults) else None
            parameters["rngs"] = Parameter("rngs", Parameter.KEYWORD_ONLY, default=default)
        return parameters
    try:
        return dict(inspect.signature(function).parameters)  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it has no signature to read
        return {"inputs": Parameter("inputs", Parameter.POSITIONAL_ONLY)}


def _need_of_rngs(model: nnx.Module, parameter: Parameter | None) -> Literal["absent", "own", "optional", "required"]:
    if parameter is None:
        return "absent"
    if parameter.default is parameter.empty:
        return "required"
    nodes = [node for _, node in nnx.iter_graph(model)]
    dropouts = [node.rate for node in nodes if isinstance(node, nnx.Dropout) and node.rngs is None]
    dropouts += [node.dropout_rate for node in nodes if isinstance(node, nnx.MultiHeadAttention) and node.rngs is None]
    return "own" if any(isinstance(node, nnx.RngState) for node in nodes) and not any(dropouts) else "optional"

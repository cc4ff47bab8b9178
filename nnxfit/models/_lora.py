"""Low-rank adaptation (Hu et al., 2022), which leaves each weight of the model at its path."""

import functools
import math
import numbers
import warnings
from collections import Counter
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base import checks, devices, text
from nnxfit._compat.classes import convolve, set_class
from nnxfit._types import Leaf, Node, Shape
from nnxfit._weights.origin import pretrained_parts

M = TypeVar("M", bound=nnx.Module)
_KINDS: Node = (nnx.Linear, nnx.LinearGeneral, nnx.Conv)


def _adapted_call(layer: Node, inputs: jax.Array, out_sharding: Node = None) -> jax.Array:
    """Adds `alpha / rank * x @ lora_a @ lora_b` to a layer's outputs."""
    plain = next(kind for kind in _KINDS if isinstance(layer, kind))
    outputs = plain.__call__(layer, inputs, out_sharding=out_sharding)
    x, a, b = layer.promote_dtype((inputs, layer.lora_a[...], layer.lora_b[...]), dtype=layer.dtype)
    if hasattr(layer, "lora_dropout"):
        x = layer.lora_dropout(x)
    if plain is nnx.Conv:
        low = convolve(layer, x, a)
    else:
        axes = sorted(axis % x.ndim for axis in getattr(layer, "axis", (-1,)))
        low = jnp.tensordot(x, a, (axes, list(range(len(axes)))), precision=layer.precision)
    # Under a scan, alpha may be one value or the whole stack's. All its values are equal.
    scale = layer.lora_alpha[...].ravel()[0] / len(b)
    update = jnp.tensordot(low * scale.astype(low.dtype), b, 1, precision=layer.precision)
    return outputs + update.astype(outputs.dtype)


@functools.cache
def _adapted(kind: type) -> type:
    return type(kind)(f"Adapted{kind.__name__}", (kind,), {"__call__": _adapted_call, "__module__": __name__})


AdaptedLinear, AdaptedLinearGeneral, AdaptedConv = map(_adapted, _KINDS)  # pickle finds them here


def add_lora(
    model: M,
    *,
    rank: int,
    alpha: float | None = None,
    only: nnx.filterlib.Filter = None,
    dropout: float = 0.0,
    rngs: nnx.Rngs,
) -> M:
    """Adds LoRA adapters to linear and convolution layers, in place. The outputs do not change until you train.

    Args:
        model: any NNX module.
        rank: the rank of each layer's update.
        alpha: the update is scaled by `alpha / rank`. The default is `rank`.
        only: an NNX filter that picks the layers by their kernels, such as `nnx.PathContains("query")`, or `...` for
            all layers. The default is the projections of each `nnx.MultiHeadAttention`, or all layers if the model has
            no attention.
        dropout: the share of each adapter's inputs that is dropped in training. The layer's own inputs stay whole.
        rngs: the random streams that initialise the adapters, and those of their dropout.

    Returns:
        The same model. To train only the adapters, build the optimizer with `wrt=nnx.LoRAParam`.

    >>> from nnxfit.models import add_lora
    >>> model = add_lora(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), rank=1, rngs=nnx.Rngs(1))
    >>> [array.shape for array in jax.tree.leaves(nnx.state(model, nnx.LoRAParam))]
    [(2, 1), (1, 2)]
    """
    checks.model(model, "add_lora(model, rank=..., rngs=...)")
    rank = checks.whole("rank", rank)
    alpha = float(rank) if alpha is None else checks.positive("alpha", alpha)
    if isinstance(dropout, bool) or not isinstance(dropout, numbers.Real) or not 0 <= float(dropout) < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, such as 0.05, got {checks.brief(dropout)}.")
    checks.rngs(rngs)
    chosen = _chosen(model, only)
    if again := [name for name, layer in chosen.items() if is_adapted(layer)]:
        raise ValueError(
            f"There is an adapter in {text.some(again)} already. To start again, build or load the model anew. "
            "To keep what it has learnt, call merge_lora first. To adapt other layers, pass only=."
        )
    refused = {name: f"{name} ({why})" for name, layer in chosen.items() if (why := _obstacle(layer))}
    if refused:
        message = f"add_lora cannot adapt {text.some(refused.values(), 8)}."
        if len(refused) == len(chosen):
            raise ValueError(message)
        warnings.warn(
            f"{message} It adapts the other {text.counted(len(chosen) - len(refused), 'layer')}.", stacklevel=2
        )
    flags = ("deterministic", "use_running_average")
    is_training = not any(getattr(module, flag, False) for _, module in nnx.iter_modules(model) for flag in flags)
    layers = [layer for name, layer in chosen.items() if name not in refused]
    for layer, key in zip(layers, [rngs.params() for _ in layers], strict=True):  # whatever dropout draws meanwhile
        stack, inputs, outputs = _shapes(layer)
        bound = math.prod(inputs) ** -0.5  # as in PEFT, so that its learning rates carry over
        a = jax.random.uniform(key, (*stack, *inputs, rank), minval=-bound, maxval=bound)
        adapt(layer, a, np.zeros((*stack, rank, *outputs)), alpha, float(dropout), rngs, is_training=is_training)
    return model


def adapt(layer: Node, a: Leaf, b: Leaf, alpha: float, dropout: float, rngs: nnx.Rngs, *, is_training: bool) -> None:
    """Gives the layer an adapter. In `a` and `b`, the axes of the layer's inputs or outputs may be merged."""
    stack, inputs, outputs = _shapes(layer)
    dtype = jnp.promote_types(layer.kernel.dtype, jnp.float32)  # bfloat16 would round small steps away
    layer.lora_a = nnx.LoRAParam(jnp.asarray(a.reshape(*stack, *inputs, -1), dtype))
    layer.lora_b = nnx.LoRAParam(jnp.asarray(b.reshape(*stack, -1, *outputs), dtype))
    layer.lora_alpha = nnx.Variable(jnp.full(stack, alpha, jnp.float32))  # in the state, so checkpoints hold it
    if dropout:
        stream = nnx.Rngs(dropout=jax.random.split(rngs.dropout(), stack) if stack else rngs.dropout()).dropout
        layer.lora_dropout = nnx.Dropout(dropout, deterministic=not is_training)
        layer.lora_dropout.rngs = nnx.data(stream)
    set_class(layer, _adapted(layer.__class__))


def dropout_rate(layer: Node) -> float:
    return layer.lora_dropout.rate if hasattr(layer, "lora_dropout") else 0.0


def merge_lora(model: M) -> M:
    """Adds each adapter's update to its layer's kernel and removes the adapter, in place.

    Args:
        model: a model with adapters from `add_lora`.

    Returns:
        The same model, with the same outputs up to rounding.

    >>> from nnxfit.models import add_lora, merge_lora
    >>> model = add_lora(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), rank=1, rngs=nnx.Rngs(1))
    >>> model.lora_b[...] += 1  # in place of training
    >>> before = model(np.eye(2))
    >>> np.allclose(merge_lora(model)(np.eye(2)), before), hasattr(model, "lora_b")
    (True, False)
    """
    checks.model(model, "merge_lora(model)")
    modules: list[Node] = [module for _, module in nnx.iter_modules(model)]
    if not (layers := [module for module in modules if is_adapted(module)]):
        raise ValueError(f"This {type(model).__name__} has no adapters from add_lora to merge.")
    if any(pretrained_parts(model)) and any(layer.kernel.dtype == jnp.bfloat16 for layer in layers):
        warnings.warn(
            "The weights are bfloat16, so merging rounds small updates away. To keep them, save the adapter with "
            "save_pretrained, load it with pretrained(folder) in float32, and merge that.",
            stacklevel=2,
        )
    uses = Counter(id(value) for module in modules for value in vars(module).values())
    for layer in layers:
        merged = merged_kernel(layer)
        if uses[id(layer.kernel)] > 1:  # the other layers that share this kernel must not get its update
            layer.kernel = layer.kernel.copy()
        layer.kernel.set_value(merged)
        del layer.lora_a, layer.lora_b, layer.lora_alpha
        if hasattr(layer, "lora_dropout"):
            del layer.lora_dropout
        set_class(layer, type(layer).__bases__[0])
    return model


def is_adapted(layer: nnx.Module) -> bool:
    return type(layer).__call__ is _adapted_call


def merged_kernel(layer: Node) -> jax.Array:
    kernel, a, b, alpha = (v.get_value() for v in (layer.kernel, layer.lora_a, layer.lora_b, layer.lora_alpha))
    stack = _shapes(layer)[0]
    a, b = a.reshape(*stack, -1, a.shape[-1]), b.reshape(*stack, a.shape[-1], -1)
    update = jnp.matmul(a, b, precision="highest") * alpha[..., None, None] / a.shape[-1]
    merged = (kernel + update.reshape(kernel.shape)).astype(kernel.dtype)
    return merged if devices.mesh_of(kernel) is None else jax.device_put(merged, kernel.sharding)


def _chosen(model: nnx.Module, only: nnx.filterlib.Filter) -> dict[str, Node]:
    modules: dict[tuple[Node, ...], Node] = dict(nnx.iter_modules(model))
    layers = {path: m for path, m in modules.items() if isinstance(getattr(m, "kernel", None), nnx.Variable)}
    names = {path: "/".join(map(str, path)) or type(model).__name__ for path in layers}
    if only is None:
        parts = (vars(m).values() for m in modules.values() if isinstance(m, nnx.MultiHeadAttention))
        projections = {id(part) for each in parts for part in each}
        picked = [path for path, layer in layers.items() if not projections or id(layer) in projections]
    elif isinstance(only, str) or (isinstance(only, list | tuple) and any(isinstance(each, str) for each in only)):
        raise TypeError(
            f"only must be an NNX filter. For the layers of a name, pass nnx.PathContains(name), not {only!r}."
        )
    else:
        predicate = nnx.filterlib.to_predicate(only)
        picked = [path for path, layer in layers.items() if predicate((*path, "kernel"), layer.kernel)]
    if not picked:
        found = f"only={only!r} picks none of {text.some(names.values(), 12)}" if layers else "the model has none"
        raise ValueError(f"add_lora adapts nnx.Linear, LinearGeneral and Conv layers, and {found}.")
    return {names[path]: layers[path] for path in picked}


def _obstacle(layer: Node) -> str | None:
    if not isinstance(layer, _KINDS):
        return f"{type(layer).__name__} is not Linear, LinearGeneral or Conv"
    if type(layer).__call__ not in [kind.__call__ for kind in _KINDS]:
        return f"{type(layer).__name__} has its own __call__"
    if getattr(layer, "batch_axis", None):
        return "it has a batch_axis"
    if isinstance(layer, nnx.Conv) and (layer.feature_group_count != 1 or layer.mask is not None):
        return "it has groups or a mask"
    if sum(_shapes(layer), ()) != layer.kernel.shape:
        return "its kernel is stacked along an axis that is not the first"
    return None


def _shapes(layer: Node) -> tuple[Shape, Shape, Shape]:
    """The kernel's axes: those that `nnx.vmap` or `nnx.scan` has put in front, the inputs' and the outputs'."""
    inputs, outputs = (size if isinstance(size, tuple) else (size,) for size in (layer.in_features, layer.out_features))
    if isinstance(layer, nnx.Linear) and layer.kernel.ndim == 2:  # a head may have grown since it was made
        inputs, outputs = layer.kernel.shape[:1], layer.kernel.shape[1:]
    inputs = (*layer.kernel_size, *inputs) if isinstance(layer, nnx.Conv) else inputs
    return layer.kernel.shape[: -len(inputs + outputs)], inputs, outputs

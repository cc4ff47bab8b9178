"""Models with their published weights."""

import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base import checks, cluster, text
from nnxfit._base.files import PathLike
from nnxfit._base.task import USUAL, Task
from nnxfit._types import Node, Shape
from nnxfit.models._families import Recipe, Saved, family_of
from nnxfit.models._hub import Repository

_SAVED_AS = {"kernel": "weight", "scale": "weight", "embedding": "weight", "mean": "running_mean", "var": "running_var"}

_PROBLEM_TYPES = {
    "regression": Task("regression"),
    "multi_label_classification": Task("tags"),
    "single_label_classification": USUAL["classes"],
}


class _Weight(NamedTuple):
    """One of the model's arrays, and how it is saved."""

    variable: nnx.Variable
    name: str
    shape: Shape
    order: tuple[int, ...]  # the saved axes in our order
    third: int | None  # which part of the last axis, where query, key and value are saved as one


def pretrained(name: PathLike, *, classes: int | None = None, rngs: nnx.Rngs | None = None) -> Node:
    """Loads a GPT-2, BERT or ResNet with its weights, in float32 and in eval mode. Needs the extra `pretrained`.

    Args:
        name: a model on the Hugging Face Hub, or a folder with its `config.json` and safetensors files.
        classes: the number of outputs of a new, random `head`, which replaces the model's own. None adds no new head.
        rngs: the random streams for the new head and for dropout. The default is `nnx.Rngs(0)`.

    Returns:
        An `nnx.Module`. A text model takes `input_ids` and `attention_mask`. GPT-2 returns logits. BERT returns its
        last hidden state, or logits if it has a classifier. A ResNet takes NHWC images, prepared as its `preprocessing`
        says, and returns logits. `model.features(...)` gives the input of the head. `model.task` is its `Task`,
        which follows a saved `problem_type`.

    >>> from nnxfit.models import pretrained
    >>> model = pretrained("distilbert/distilgpt2")
    >>> nnx.jit(lambda model, ids: model(ids))(model, np.array([[15496, 995]])).shape  # "Hello world"
    (1, 2, 50257)
    """
    classes = None if classes is None else checks.whole("classes", classes)
    if rngs is not None and not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {checks.brief(rngs)}.")
    repository = Repository(name)
    config = repository.config()
    family = family_of(config)  # before the weights are downloaded
    saved = Saved(repository.weights())
    recipe = family(repository, config, saved, classes)
    model: Node = nnx.eval_shape(lambda: recipe.build(rngs=nnx.Rngs(0)))
    weights = _weights(model, recipe, new_head=classes is not None)
    left_out = _check(repository.name, weights, saved, recipe)
    for weight in sorted(weights, key=lambda weight: -math.prod(weight.shape)):  # to limit peak memory
        weight.variable.set_value(jax.block_until_ready(jax.device_put(_read(saved, weight))))
    _initialise(model, nnx.Rngs(0) if rngs is None else rngs, new_head=classes is not None)
    model.eval()
    if classes is None and model.task is USUAL["classes"] and config.options.get("problem_type") is not None:
        model.task = _PROBLEM_TYPES[config.choice("problem_type", "", _PROBLEM_TYPES)]
    if left_out and cluster.leads():
        new = f"; model.head is new, for {text.counted(classes, 'class')}" if classes else ""
        new += " at each token" if classes and getattr(model, "head_reads", "") == "every token" else ""
        print(f"Left out the head of {text.printable(repository.name)} ({text.some(left_out)}){new}")
    return model


def _weights(model: nnx.Module, recipe: Recipe, *, new_head: bool) -> list[_Weight]:
    weights = []
    for keys, layer in nnx.iter_modules(model):
        path = ".".join(map(str, keys))
        arrays = {name: v for name, v in vars(layer).items() if isinstance(v, nnx.Param | nnx.BatchStat)}
        if not arrays or (new_head and path == "head"):
            continue
        saved = next(found.expand(name) for key, name in recipe.layers.items() if (found := re.fullmatch(key, path)))
        third = recipe.fused.get(str(keys[-1]))
        for name, variable in arrays.items():
            shape, order = variable.shape, tuple(range(variable.ndim))
            if isinstance(layer, nnx.Conv):
                order = (2, 3, 1, 0)
            elif isinstance(layer, nnx.Linear | nnx.LinearGeneral):
                inputs, outputs = (int(np.prod(size)) for size in (layer.in_features, layer.out_features))
                outputs *= 1 if third is None else 3
                shape, order = ((outputs,), (0,)) if name == "bias" else ((inputs, outputs), (0, 1))
                order = order[::-1] if re.fullmatch(recipe.transposed, path) else order
            shape = tuple(shape[axis] for axis in np.argsort(order))
            saved_name = f"{saved}.{_SAVED_AS.get(name, name)}"
            weights.append(_Weight(variable=variable, name=saved_name, shape=shape, order=order, third=third))
    return weights


def _check(model_name: str, weights: list[_Weight], saved: Saved, recipe: Recipe) -> list[str]:
    """Raises unless the files and the model match. Returns the saved heads that the model has no place for."""
    problems, needed = [], {weight.name: weight.shape for weight in weights}
    for name, expected in needed.items():
        if name not in saved.names:
            problems.append(f"{name} is missing")
            continue
        shape, dtype = saved.file.types[saved.names[name]]
        if shape != expected:
            problems.append(f"{name} has the shape {shape}, where the config gives {expected}")
        elif not jnp.issubdtype(dtype, jnp.floating):
            problems.append(f"{name} is {dtype}, and quantised weights cannot be read")
    rest = [name for name in saved.names if name not in needed and not re.fullmatch(recipe.unused, name)]
    problems += [f"{name} is left over" for name in rest if not re.fullmatch(recipe.heads, name)]
    if problems:
        raise ValueError(f"The weights of {model_name} do not fit its config.json: {text.some(problems, 30, '; ')}.")
    return sorted({name.partition(".")[0] for name in rest})


def _read(saved: Saved, weight: _Weight) -> np.ndarray:
    array = saved.read(weight.name).transpose(weight.order)
    array = array if weight.third is None else np.split(array, 3, -1)[weight.third]
    return array.astype(np.float32, copy=False).reshape(weight.variable.shape)


def _initialise(model: Node, rngs: nnx.Rngs, *, new_head: bool) -> None:
    """Gives values to all that no file holds."""
    if new_head:
        # Small weights give logits near 0 at first, so that the first gradients do not wreck the backbone.
        old, init = model.head, nnx.initializers.normal(0.01)
        model.head = nnx.Linear(old.in_features, old.out_features, use_bias=old.use_bias, kernel_init=init, rngs=rngs)
        model.head.is_new_head = True  # save_ckpt warns if an adapter is saved without it
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.RngKey):
            node.set_value(rngs.dropout())
        elif isinstance(node, nnx.RngCount):
            node.set_value(jnp.zeros(node.shape, node.dtype))

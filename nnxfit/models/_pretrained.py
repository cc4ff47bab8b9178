"""Loading a model with its published weights."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from nnxfit._base import checks, cluster, devices, text
from nnxfit._base.files import PathLike
from nnxfit._base.graph import KeyPath
from nnxfit._base.names import outputs_of
from nnxfit._base.task import USUAL, Task
from nnxfit._engine.fsdp import fsdp
from nnxfit._types import Node, Shape
from nnxfit._weights.origin import Origin, base_sum, fingerprint
from nnxfit.models._encoder import TwoLayerHead
from nnxfit.models._families import family_of
from nnxfit.models._hub import Config, Repository
from nnxfit.models._peft import SavedAdapter
from nnxfit.models._recipe import Recipe, Source, Weight, arrays_of, by_short_name

PROBLEM_TYPES = {
    "regression": Task("regression"),
    "multi_label_classification": Task("tags"),
    "single_label_classification": USUAL["classes"],
}


def pretrained(
    name: PathLike,
    *,
    classes: int | Sequence[str] | None = None,
    rngs: nnx.Rngs | None = None,
    head: Literal["text", "tokens", "embedding"] | None = None,
    dtype: jax.typing.DTypeLike | None = None,
    revision: str | None = None,
    remat: bool = False,
    mesh: Mesh | None = None,
) -> Node:
    """Loads a model of Transformers or timm, or a PEFT adapter on its base, in eval mode. Needs the extra `pretrained`.

    Args:
        name: a model on the Hugging Face Hub, or a folder with its `config.json` and safetensors files. It may hold a
            LoRA adapter, alone or beside the model. The families are in docs/finetuning.md.
        classes: the number of outputs of a new, random `head`, which replaces the model's own, or their names.
            None adds no new head.
        rngs: the random streams for the new head and for dropout. The default is `nnx.Rngs(0)`.
        head: for a text model, "text" gives a class for each text, and "tokens" one for each token. For an encoder,
            "embedding" gives a vector for each text, pooled as sentence-transformers does. None follows the saved head.
        dtype: `jnp.bfloat16` keeps the weights and their products in bfloat16, for a model that is to stay frozen.
            Norms, a classifier, adapters and the outputs are float32. None makes everything float32.
        revision: a commit, a tag or a branch on the Hub. None means the latest commit of the main branch.
        remat: whether the backward pass computes each block again, so that it keeps only the blocks' inputs.
        mesh: shards the weights as `fsdp` does. Each device gets only its own shards.

    Returns:
        An `nnx.Module`. A text model takes `input_ids` and `attention_mask`. A language model returns logits, and an
        encoder its last hidden state, or logits if it has a classifier. An image model takes NHWC images, prepared as
        its `preprocessing` says, and returns logits. `model.features(...)` gives the input of the head. `model.task`
        is its `Task`, which follows a saved `problem_type`, and `model.class_names` has the names of its classes.

    >>> from nnxfit.models import pretrained
    >>> model = pretrained("distilbert/distilgpt2")
    >>> nnx.jit(lambda model, ids: model(ids))(model, np.array([[15496, 995]])).shape  # "Hello world"
    (1, 2, 50257)
    """
    classes, names = _classes(classes)
    rngs, is_bfloat16 = nnx.Rngs(0) if rngs is None else checks.rngs(rngs), _is_bfloat16(dtype)
    if not isinstance(remat, bool):
        raise TypeError(f"remat must be True or False, got {checks.brief(remat)}.")
    source, adapter = _open(Repository(name, revision), classes, head)
    recipe = source.family.read(source)
    weights = _expected(source, recipe)
    left_out = _check(source, weights)
    if adapter:
        adapter.check(source, weights)

    model = _abstract(recipe, None, remat)
    if is_bfloat16:
        _narrow(model)
    if mesh is not None:
        fsdp(model, mesh)
    fingerprints = _fill(model, source, weights)
    _initialise(model, rngs, new_head=classes is not None)
    model.eval()
    if adapter:
        adapter.attach(model, source, weights, rngs)
        fingerprints = {path: value for path, value in fingerprints.items() if not adapter.replaces(weights[path].name)}
        adapter.warn_of_another_base(base_sum(fingerprints, model))
    repository, config = source.repository, source.config
    Origin(
        name=repository.address,
        revision=repository.commit,
        files=repository.settings(config),
        fingerprints=tuple(fingerprints.items()),
        spare=_spare(source, weights),
    ).attach(model)
    model.class_names = names if classes else _saved_names(config, model)
    if classes is None and model.task is USUAL["classes"] and config.options.get("problem_type") is not None:
        model.task = PROBLEM_TYPES[config.choice("problem_type", "", PROBLEM_TYPES)]
    if left_out and cluster.leads():
        new = f"; model.head is new, for {text.counted(classes, 'class')}" if classes else ""
        new += " at each token" if classes and model.head_kind == "tokens" else ""
        print(f"Left out the head of {text.printable(repository.name)} ({text.some(left_out)}){new}")
    return model


def _classes(classes: int | Sequence[str] | None) -> tuple[int | None, tuple[str, ...] | None]:
    if classes is None or isinstance(classes, str) or not np.ndim(classes):
        return None if classes is None else checks.whole("classes", classes), None  # type: ignore[arg-type]
    names = tuple(classes)  # type: ignore[arg-type]
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"classes must be a number, or a list of different names as text, got {classes!r:.120}.")
    return len(names), tuple(map(str, names))


def _saved_names(config: Config, model: Node) -> tuple[str, ...] | None:
    count = 0 if model.head_kind == "language" else outputs_of(model) or 0
    names = config.options.get("id2label") or config.options.get("label_names")
    names = [names.get(str(i)) for i in range(count)] if isinstance(names, dict) else names
    are_names = isinstance(names, list) and len(names) == count and all(isinstance(name, str) for name in names)
    return tuple(names) if are_names and names != [f"LABEL_{i}" for i in range(count)] else None  # type: ignore[arg-type]


def _spare(source: Source, weights: dict[KeyPath, Weight]) -> tuple[tuple[str, Shape, bytes], ...]:
    """The saved arrays that we have no use for and that Transformers needs back, in float32."""
    family = source.family
    wants_pooler = family.has_pooler and ("pooler", "kernel") not in weights
    return tuple(
        (name, array.shape, array.read().astype(np.float32).tobytes())
        for name, array in source.arrays.items()
        if re.fullmatch(family.kept, name) or (wants_pooler and name.startswith("pooler.dense."))
    )


def _is_bfloat16(dtype: jax.typing.DTypeLike | None) -> bool:
    for known in (jnp.float32, jnp.bfloat16):
        if dtype is None or jnp.dtype(known) == dtype:
            return known is jnp.bfloat16
    raise ValueError(f"dtype must be jnp.bfloat16, jnp.float32 or None, got {dtype!r:.80}.")


def _open(
    repository: Repository, classes: int | None, head: Literal["text", "tokens", "embedding"] | None
) -> tuple[Source, SavedAdapter | None]:
    adapter = SavedAdapter.find(repository)
    if adapter and repository.file("config.json", optional=True) is None:
        repository = adapter.base()
    config = repository.config()
    family = family_of(config)  # before the weights are downloaded
    possible = [kind for kind in ("text", "tokens") if kind in family.heads]
    possible += ["embedding"] * bool(possible and "none" in family.heads)
    if head is not None and head not in possible:
        raise ValueError(
            f"For {repository.name}, head must be {' or '.join(map(repr, [*possible, None]))}, got {head!r:.80}."
        )
    if head == "embedding" and classes:
        raise ValueError("An embedding has no classes. Leave classes out, or pass head='text'.")
    arrays = by_short_name(family, repository.weights())
    source = Source(family=family, repository=repository, config=config, arrays=arrays, classes=classes, head=head)
    if adapter:
        adapter.lay_over(source)
    return source, adapter


class _OneKey(nnx.Rngs):
    """For a model that gets no values. On some releases of Flax, each new key costs more than the one before."""

    def params(self) -> jax.Array:
        return self.default.key[...]


def _abstract(recipe: Recipe, most: int | None, remat: bool = False) -> Node:
    return nnx.eval_shape(lambda: recipe.build(most, remat=remat, rngs=_OneKey(0)))


def _expected(source: Source, recipe: Recipe) -> dict[KeyPath, Weight]:
    """The weights that the files must hold. They are worked out from two blocks, however many the config has."""
    sample = _abstract(recipe, 2)

    def copies(path: KeyPath) -> Iterator[KeyPath]:
        yield path
        for start, length in recipe.lists.items():
            if path[: len(start) + 1] == (*start, "1"):
                yield from ((*start, str(i), *path[len(start) + 1 :]) for i in range(2, length))

    found = [
        source.family.weight(each, layer, variable.shape, sample.head_kind)
        for path, layer, variable in arrays_of(sample)
        for each in copies(path)
        if not (source.classes and path[0] == "head")
    ]
    found.sort(key=lambda weight: [int(key) for key in weight.path if key.isdecimal()])  # so errors go block by block
    return {weight.path: weight for weight in found}


def _check(source: Source, weights: dict[KeyPath, Weight]) -> list[str]:
    """Raises unless the files and the config match. Returns the saved heads that the model has no place for."""
    family, arrays, problems = source.family, source.arrays, []
    needed = {family.short(weight.name): weight.saved_shape for weight in weights.values()}
    for name, expected in needed.items():
        if name not in arrays:
            problems.append(f"{name} is missing")
        elif arrays[name].shape != expected:
            problems.append(f"{name} has the shape {arrays[name].shape}, where the config gives {expected}")
        elif not jnp.issubdtype(arrays[name].dtype, jnp.floating):
            problems.append(f"{name} is {arrays[name].dtype}, and quantised weights cannot be read")
    backbone = {name.partition(".")[0] for name in family.layers.values()}
    heads = {head.layer.partition(".")[0] for head in family.heads.values()}

    def is_head(name: str) -> bool:
        start = name.partition(".")[0]
        if f"{name.rpartition('.')[0]}.weight" in needed:
            return False
        if start in heads or re.fullmatch(family.other_heads, name):
            return True
        is_outside = start not in backbone and arrays[name].name == name
        return bool(source.classes) and is_outside and not name.startswith("a second ")

    rest = [name for name in arrays if name not in needed and not re.fullmatch(family.unused, name)]
    if problems := problems + [f"{name} is left over" for name in rest if not is_head(name)]:
        raise ValueError(
            f"The weights of {source.repository.name} do not fit its config.json: {text.some(problems, 30, '; ')}."
        )
    return sorted({name.partition(".")[0] for name in rest})


def _narrow(model: Node) -> None:
    """Makes the abstract weights bfloat16, but for those of norms and of a classifier."""
    for path, layer, variable in arrays_of(model):
        if isinstance(layer, nnx.Embed):
            layer.dtype = jnp.dtype(jnp.bfloat16)
        elif hasattr(layer, "kernel") and (path[0] != "head" or model.head_kind == "language"):
            layer.promote_dtype = _in_the_weights_type  # type: ignore[attr-defined]
            if not isinstance(layer, nnx.Conv):  # on a CPU, a product that is rounded to bfloat16 is far slower
                layer.preferred_element_type = jnp.float32  # type: ignore[attr-defined]
        else:
            continue
        variable.set_raw_value(jax.ShapeDtypeStruct(variable.shape, jnp.bfloat16))


def _in_the_weights_type(arrays: tuple[jax.Array | None, ...], **_: object) -> list[jax.Array | None]:
    """A layer's `promote_dtype`. Flax's own would make a float32 copy of the kernel. An adapter stays float32."""
    assert arrays[1] is not None
    return [None if each is None else each.astype(arrays[1].dtype) for each in arrays]


def _fill(model: Node, source: Source, weights: dict[KeyPath, Weight]) -> dict[KeyPath, int]:
    """Reads one array at a time, the largest first, to limit the peak of memory. Returns their fingerprints."""
    variables, fingerprints = {path: variable for path, _, variable in arrays_of(model)}, {}
    for path in sorted(weights, key=lambda path: -math.prod(weights[path].saved_shape)):
        wanted = variables[path].get_raw_value()
        array = weights[path].from_saved(source.arrays[source.family.short(weights[path].name)].read())
        array = np.asarray(array, wanted.dtype, order="C")
        fingerprints[path] = fingerprint(array)
        if devices.mesh_of(wanted):
            placed = jax.make_array_from_callback(array.shape, wanted.sharding, array.__getitem__)
        else:
            placed = jax.device_put(array)
        variables[path].set_raw_value(jax.block_until_ready(placed))
    return fingerprints


def _initialise(model: Node, rngs: nnx.Rngs, *, new_head: bool) -> None:
    """Gives values to all that no file holds."""
    if new_head:
        # Small weights give logits near 0 at first, so that the first gradients do not wreck the backbone.
        holder, name = (model.head, "out") if isinstance(model.head, TwoLayerHead) else (model, "head")
        setattr(holder, name, _new_like(getattr(holder, name), 0.01, rngs))
        if holder is model.head:
            holder.hidden = _new_like(holder.hidden, 0.02, rngs)
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.RngKey):
            node.set_value(rngs.dropout())
        elif isinstance(node, nnx.RngCount):
            node.set_value(jnp.zeros(node.shape, node.dtype))


def _new_like(old: nnx.Linear, deviation: float, rngs: nnx.Rngs) -> nnx.Linear:
    init = nnx.initializers.normal(deviation)
    return nnx.Linear(old.in_features, old.out_features, use_bias=old.use_bias, kernel_init=init, rngs=rngs)

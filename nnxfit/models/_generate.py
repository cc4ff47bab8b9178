"""Generating text, as one compiled loop over a key-value cache."""

import json
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from nnxfit._base import checks, devices, text
from nnxfit._base.graph import Graph, require_concrete, set_mode
from nnxfit._compiler import jaxprs, rewrites
from nnxfit._types import Json, Leaf, PyTree
from nnxfit._weights.origin import origin_of
from nnxfit.models._attention import Cache
from nnxfit.models._decoder import Decoder, read_prompts, read_token
from nnxfit.models._layers import require_ids

_MOST_ROWS = 32  # prompts that are continued together
_LEAST_LENGTH = 16
# Settings of Transformers that change even greedy text, each with the value that changes nothing.
_LACKING: dict[str, Json] = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_new_tokens": 0,
    "min_length": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "sequence_bias": [],
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "suppress_tokens": [],
}


class _Shape(NamedTuple):
    """What the loop is compiled for."""

    new_tokens: int  # the room for them
    samples: bool
    top_k: int | None
    has_top_p: bool


class _Numbers(NamedTuple):
    """What may change from call to call."""

    new_tokens: Leaf
    temperature: Leaf
    top_p: Leaf
    seed: Leaf
    stops: Leaf  # for each token of the vocabulary, whether it ends a text


class _Progress(NamedTuple):
    made: jax.Array  # tokens in each row
    tokens: jax.Array  # (rows, room), with -1 after each text's end
    has_ended: jax.Array
    is_finite: jax.Array
    caches: list[Cache]


def generate(
    model: nnx.Module,
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: int | Iterable[int] | None = None,
    seed: int = 0,
) -> list[list[int]]:
    """Continues each prompt, with the model in eval mode. The model is not changed, so a callback may call this.

    Args:
        model: a language model from `pretrained`, with or without adapters. It runs on the devices that hold it.
        prompts: a list of token ids for each prompt. They may differ in length, and must not be padded.
        max_new_tokens: the most tokens to add to each.
        temperature: 0 takes the likeliest token. Above 0, tokens are drawn from the softmax of `logits / temperature`.
        top_k: draws only among this many of the likeliest tokens.
        top_p: draws only among the fewest likeliest tokens whose probability reaches this, after `top_k`.
        stop: the id of each token that ends a text. None means the model's own end tokens, and `[]` means none.
        seed: with a prompt's place in the list, it decides the draws.

    Returns:
        The new tokens of each prompt, with the end token if one came.

    >>> from nnxfit.models import generate, pretrained
    >>> generate(pretrained("distilbert/distilgpt2"), [[464, 1578, 1829, 286]], max_new_tokens=1)
    [[2253]]
    """
    checks.model(model, "generate(model, prompts, max_new_tokens=...)")
    if not isinstance(model, Decoder) or model.head_kind != "language":
        found = "one with a classifier" if isinstance(model, Decoder) else f"a {type(model).__name__}"
        raise TypeError(f"generate takes a language model from pretrained, such as GPT-2 or Llama, got {found}.")
    vocabulary, limit = len(model.tokens.embedding), checks.whole("max_new_tokens", max_new_tokens)
    texts = _checked_prompts(prompts, vocabulary)
    longest = max(map(len, texts), default=0)
    if model.positions is not None and longest + limit - 1 > (most := model.positions.num_embeddings):
        raise ValueError(
            f"The model takes at most {most} tokens. The longest prompt has {longest}, and max_new_tokens is {limit}. "
            "Lower one of them."
        )
    outputs = vocabulary if model.head is None else model.head.kernel.shape[-1]
    shape = _shape(limit, temperature, top_k, top_p, outputs)
    given = _Numbers(
        new_tokens=np.int32(limit),
        temperature=np.float32(temperature),
        top_p=np.float32(top_p or 1),
        seed=np.uint32(checks.seed(seed)),
        stops=_stops(model, stop, outputs),
    )
    structure, state = nnx.split(model)
    arrays, tree = jax.tree.flatten(state)
    if any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays):
        require_concrete(Graph(model))
    if mesh := next(filter(None, map(devices.mesh_of, arrays)), None):
        mesh = devices.with_auto_axes(mesh)
        shardings = [NamedSharding(mesh, devices.spec_of(array) or PartitionSpec()) for array in arrays]
        state = jax.tree.unflatten(tree, devices.place(arrays, shardings))

    # Prompts of like lengths go together, and a short last group is filled up, so that few shapes are compiled.
    order, results = np.argsort([-len(each) for each in texts], kind="stable"), dict[int, list[int]]()
    for start in range(0, len(texts), _MOST_ROWS):
        group = order[start : start + _MOST_ROWS]
        places = np.resize(group, _MOST_ROWS if start else _rounded_up(len(group), 1))
        ids, real = _on_the_right([texts[i] for i in places])
        with jax.set_mesh(mesh):
            tokens, is_finite = devices.to_host(
                _generated(structure, shape, state, ids, real, places.astype(np.uint32), given)
            )
        if not is_finite:
            raise FloatingPointError("The model's logits are NaN or infinite, so no token can be chosen.")
        results |= {i: row[row >= 0].tolist() for i, row in zip(group, tokens, strict=False)}
    return [results[i] for i in range(len(texts))]


def _checked_prompts(prompts: Iterable[Sequence[int]], vocabulary: int) -> list[np.ndarray]:
    form = "prompts must be a list with a list of token ids for each prompt"
    if isinstance(prompts, Mapping):
        raise TypeError(f"{form}, got a dict. Pass its ['input_ids'], without padding.")
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise TypeError(f"{form}, got {checks.brief(prompts)}. Tokenise text first.")
    texts = []
    for i, prompt in enumerate(prompts):
        if isinstance(prompt, Mapping):
            raise TypeError(f"{form}, and prompt {i} is a dict. Pass its ['input_ids'].")
        if (ids := np.asarray(prompt)).ndim == 1 and not ids.size:
            raise ValueError(f"Prompt {i} is empty. Give it at least one token, such as the one that starts a text.")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            advice = "Tokenise text first." if ids.dtype.kind in "UO" else "For one prompt, pass [ids]."
            raise TypeError(f"{form}, and prompt {i} is {checks.brief(prompt)}. {advice}")
        require_ids(ids, vocabulary, f"The ids of prompt {i}")
        texts.append(ids)
    return texts


def _shape(limit: int, temperature: float, top_k: int | None, top_p: float | None, vocabulary: int) -> _Shape:
    if temperature != 0:
        checks.positive("temperature, if it is not 0,", temperature)
    top_k = None if top_k is None else min(checks.whole("top_k", top_k), vocabulary)
    if top_p is not None and checks.positive("top_p", top_p) > 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}.")
    if not temperature and (top_k or top_p):
        warnings.warn(
            "top_k and top_p are ignored, since temperature=0 takes the likeliest token. To sample, pass a temperature "
            "such as 1.",
            stacklevel=3,
        )
        top_k = top_p = None
    return _Shape(_rounded_up(limit, _LEAST_LENGTH), bool(temperature), top_k, has_top_p=(top_p or 1) < 1)


def _stops(model: Decoder, stop: int | Iterable[int] | None, vocabulary: int) -> np.ndarray:
    settings: dict[str, Json] = {}
    for name, content in origin.files if (origin := origin_of(model)) else ():
        if name in ("config.json", "generation_config.json"):
            settings |= {key: value for key, value in json.loads(content).items() if value is not None}
    if lacking := [name for name, neutral in _LACKING.items() if settings.get(name, neutral) != neutral]:
        warnings.warn(
            f"The model comes with {text.some(lacking)}, which generate does not apply, so Transformers' text differs.",
            stacklevel=3,
        )
    if stop is None:
        return np.isin(np.arange(vocabulary), settings.get("eos_token_id", []))
    ids = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
    if not all(isinstance(each, numbers.Integral) and 0 <= each < vocabulary for each in ids):  # type: ignore[operator]
        raise ValueError(f"stop must be the ids of single tokens, from 0 to {vocabulary - 1}, got {stop!r:.80}.")
    return np.isin(np.arange(vocabulary), ids)


def _rounded_up(size: int, least: int) -> int:
    """To a power of two, or one and a half times that."""
    power = max(1 << (size - 1).bit_length(), least)
    return 3 * power // 4 if max(size, least) <= 3 * power // 4 else power


def _on_the_right(texts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and their mask. All prompts end in one column, so all rows write to one slot of the cache."""
    lengths = np.array(list(map(len, texts)))
    real = np.arange(_rounded_up(int(lengths.max()), _LEAST_LENGTH))[::-1] < lengths[:, None]
    ids = np.zeros(real.shape, np.int32)
    ids[real] = np.concatenate(texts)
    return ids, real


@partial(jax.jit, static_argnums=(0, 1))
def _generated(structure: nnx.GraphDef[Decoder], shape: _Shape, *arrays: PyTree) -> tuple[jax.Array, jax.Array]:
    """Each row's new tokens, and whether all logits were finite."""
    loop = partial(_loop, structure, shape)
    if jax.default_backend() == "cpu" and jaxprs.are_known() and jax.sharding.get_abstract_mesh().empty:
        return jaxprs.transformed(loop, partial(jaxprs.rewrite, rule=rewrites.one_row_form))(*arrays)
    return loop(*arrays)


def _loop(
    structure: nnx.GraphDef[Decoder],
    shape: _Shape,
    state: nnx.State,
    ids: jax.Array,
    real: jax.Array,
    places: jax.Array,
    given: _Numbers,
) -> tuple[jax.Array, jax.Array]:
    (rows, length), starts = ids.shape, real.argmax(-1)
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.key(given.seed)))(places)

    def model() -> Decoder:
        set_mode(copy := nnx.merge(structure, state, copy=True), training=False)
        return copy

    def choose(progress: _Progress, logits: jax.Array, caches: list[Cache]) -> _Progress:
        if shape.samples:
            draw = partial(_drawn, shape, given)
            chosen = jax.vmap(lambda key, row: draw(jax.random.fold_in(key, progress.made), row))(keys, logits)
        else:
            chosen = logits.argmax(-1).astype(jnp.int32)
        return _Progress(
            made=progress.made + 1,
            tokens=progress.tokens.at[:, progress.made].set(jnp.where(progress.has_ended, -1, chosen)),
            has_ended=progress.has_ended | given.stops[chosen],
            is_finite=progress.is_finite & (jnp.isfinite(logits).all(-1) | progress.has_ended).all(),
            caches=caches,
        )

    def step(progress: _Progress) -> _Progress:
        last = jnp.maximum(progress.tokens[:, progress.made - 1], 0)
        return choose(progress, *read_token(model(), last, starts, length + progress.made - 1, progress.caches))

    def goes_on(progress: _Progress) -> PyTree:
        return (progress.made < given.new_tokens) & ~progress.has_ended.all() & progress.is_finite

    start = _Progress(
        made=jnp.int32(0),
        tokens=jnp.full((rows, shape.new_tokens), -1, jnp.int32),
        has_ended=jnp.zeros(rows, bool),
        is_finite=jnp.bool(True),
        caches=[],
    )
    end = jax.lax.while_loop(goes_on, step, choose(start, *read_prompts(model(), ids, real, shape.new_tokens)))
    return end.tokens, end.is_finite


def _drawn(shape: _Shape, given: _Numbers, key: jax.Array, logits: jax.Array) -> jax.Array:
    logits, tokens = (logits - logits.max()) / given.temperature, jnp.arange(len(logits), dtype=jnp.int32)
    if shape.top_k or shape.has_top_p:
        logits, tokens = jax.lax.top_k(logits, shape.top_k or len(logits))
    if shape.has_top_p:
        probabilities = jax.nn.softmax(logits)
        logits = jnp.where(probabilities.cumsum() - probabilities < given.top_p, logits, -jnp.inf)
    return tokens[jax.random.categorical(key, logits)]

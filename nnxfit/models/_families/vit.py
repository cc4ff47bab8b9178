"""The Vision Transformer (Dosovitskiy et al., 2021). DINOv2 is built on this file."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.names import HeadNames
from nnxfit._base.task import USUAL, CarriedTask
from nnxfit.models._common import run_block
from nnxfit.models._layers import ACTIVATIONS, Block, BlockConfig, Context, widened
from nnxfit.models._preprocessing import Preprocessing, as_inputs, from_processor
from nnxfit.models._recipe import Family, HeadKind, Recipe, SavedHead, Source


@dataclass(frozen=True, kw_only=True)
class ViTConfig:
    block: BlockConfig
    depth: int
    channels: int
    patch: int
    grid: int  # the patches along a side of the images that it was trained on
    classes: int | None
    preprocessing: Preprocessing | None


class Embeddings(nnx.Module):
    """From an image to a class token and a token for each patch."""

    def __init__(self, config: ViTConfig, rngs: nnx.Rngs) -> None:
        width, window = config.block.width, (config.patch, config.patch)
        self.patches = nnx.Conv(config.channels, width, window, window, padding="VALID", rngs=rngs)
        self.cls_token = nnx.Param(jnp.zeros((1, 1, width)))
        self.position_embeddings = nnx.Param(jnp.zeros((1, 1 + config.grid**2, width)))

    def __call__(self, images: jax.Array) -> jax.Array:
        if any(isinstance(side, int) and side < self.patches.kernel.shape[0] for side in images.shape[1:3]):
            raise ValueError(
                f"images must be at least {self.patches.kernel.shape[0]} pixels a side, got {images.shape}."
            )
        x, positions = widened(self.patches(images)), self.position_embeddings[0]
        (batch, rows, columns, width), side = x.shape, math.isqrt(len(positions) - 1)
        grid = positions[1:].reshape(side, side, width)
        if (rows, columns) != (side, side):
            grid = jnp.einsum(
                "ri,ijd,cj->rcd", _bicubic(side, rows), grid, _bicubic(side, columns), precision="highest"
            )
        first = jnp.broadcast_to(self.cls_token[...] + positions[None, :1], (batch, 1, width))
        return jnp.concatenate([first, (x + grid[None]).reshape(batch, rows * columns, width)], 1)


def _bicubic(size: int, new_size: int) -> np.ndarray:
    """The matrix of PyTorch's bicubic resizing, with Keys' kernel at a = -0.75. JAX's own has a = -0.5."""
    centres = (np.arange(new_size) + 0.5) * size / new_size - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    far, a = np.abs(taps - centres[:, None]), -0.75
    weights = np.where(far <= 1, ((a + 2) * far - (a + 3)) * far**2 + 1, a * (((far - 5) * far + 8) * far - 4))
    return np.einsum("nt,nts->ns", weights, taps.clip(0, size - 1)[..., None] == np.arange(size)).astype(np.float32)


class ViT(nnx.Module):
    """Takes NHWC images of any size, and returns logits, or without a head, the last hidden state.

    Integer images are normalised as `preprocessing` says. Float images must be normalised already, as in PyTorch.
    """

    head: nnx.Linear | None
    class_names = HeadNames()
    task = CarriedTask["ViT"](lambda model: USUAL["other" if model.head is None else "classes"])
    _reads_patches = False  # whether the head reads the mean of the patches, beside the class token

    def __init__(self, config: ViTConfig, *, remat: bool = False, rngs: nnx.Rngs) -> None:
        self.preprocessing, self.remat = config.preprocessing, remat
        self.embeddings, self.dropout = Embeddings(config, rngs), nnx.Dropout(config.block.dropout or 0.0, rngs=rngs)
        self.blocks = nnx.List([Block(config.block, rngs) for _ in range(config.depth)])
        self.norm = config.block.new_norm(rngs)
        width = config.block.width * (1 + self._reads_patches)
        self.head = nnx.Linear(width, config.classes, rngs=rngs) if config.classes else None

    @property
    def head_kind(self) -> HeadKind:
        return "none" if self.head is None else "image"

    def __call__(self, images: jax.Array) -> jax.Array:
        return self._tokens(images) if self.head is None else self.head(self.features(images))

    def features(self, images: jax.Array) -> jax.Array:
        """What a head reads: the class token, which DINOv2 follows with the mean of the patches."""
        x = self._tokens(images)
        return jnp.concatenate([x[..., 0, :], x[..., 1:, :].mean(-2)], -1) if self._reads_patches else x[..., 0, :]

    def _tokens(self, images: jax.Array) -> jax.Array:
        x = as_inputs(images, self.embeddings.patches.in_features, self.preprocessing)
        tokens = self.dropout(self.embeddings(x if x.ndim == 4 else x[None]))
        for block in self.blocks:
            tokens = run_block(block, tokens, Context(), remat=self.remat)
        return self.norm(tokens if x.ndim == 4 else tokens[0])


def _read(source: Source) -> Recipe:
    config = source.config
    block = replace(read_block(source, epsilon=1e-12), mlp_width=config.get("intermediate_size", 3072))
    config.ignore("encoder_stride pooler_act pooler_output_size")
    return recipe(ViT, source, block, patch=16, processor="ViT")


def read_block(source: Source, *, epsilon: float) -> BlockConfig:
    config = source.config
    return BlockConfig(
        width=config.get("hidden_size", 768),
        mlp_width=0,
        heads=config.get("num_attention_heads", 12),
        activation=config.choice("hidden_act", "gelu", ACTIVATIONS),
        epsilon=config.get("layer_norm_eps", epsilon),
        biases=("inputs",) * config.get("qkv_bias", True) + ("out", "mlp"),
        attention_dropout=config.get("attention_probs_dropout_prob", 0.0),
        dropout=config.get("hidden_dropout_prob", 0.0),
    )


def recipe(kind: type[ViT], source: Source, block: BlockConfig, *, patch: int, processor: str) -> Recipe:
    """The keywords are for a model whose files leave them out."""
    config = source.config
    channels, patch = config.get("num_channels", 3), config.get("patch_size", patch)
    whole = ViTConfig(
        block=block,
        depth=source.depth(config.get("num_hidden_layers", 12)),
        channels=channels,
        patch=patch,
        grid=config.get("image_size", 224) // patch,
        classes=source.outputs(source.head_kind(otherwise="none")),
        preprocessing=from_processor(source.repository, processor, channels),
    )
    config.finish("")

    def build(most: int | None, *, remat: bool, rngs: nnx.Rngs) -> ViT:
        return kind(replace(whole, depth=min(whole.depth, most or whole.depth)), remat=remat, rngs=rngs)

    return Recipe(build, {("blocks",): whole.depth})


SHARED_LAYERS = {
    "embeddings": "embeddings",
    "embeddings.patches": "embeddings.patch_embeddings.projection",
    "blocks.{}.attention.query": "encoder.layer.{}.attention.attention.query",
    "blocks.{}.attention.key": "encoder.layer.{}.attention.attention.key",
    "blocks.{}.attention.value": "encoder.layer.{}.attention.attention.value",
    "blocks.{}.attention.out": "encoder.layer.{}.attention.output.dense",
    "norm": "layernorm",
}
FAMILY = Family(
    read=_read,
    prefix="vit.",
    layers=SHARED_LAYERS
    | {
        "blocks.{}.attention_norm": "encoder.layer.{}.layernorm_before",
        "blocks.{}.mlp_norm": "encoder.layer.{}.layernorm_after",
        "blocks.{}.up": "encoder.layer.{}.intermediate.dense",
        "blocks.{}.down": "encoder.layer.{}.output.dense",
    },
    modules={
        "blocks.{}.attention_norm": "layers.{}.layernorm_before",
        "blocks.{}.attention.query": "layers.{}.attention.q_proj",
        "blocks.{}.attention.key": "layers.{}.attention.k_proj",
        "blocks.{}.attention.value": "layers.{}.attention.v_proj",
        "blocks.{}.attention.out": "layers.{}.attention.o_proj",
        "blocks.{}.mlp_norm": "layers.{}.layernorm_after",
        "blocks.{}.up": "layers.{}.mlp.fc1",
        "blocks.{}.down": "layers.{}.mlp.fc2",
    },
    heads={"none": SavedHead("ViTModel"), "image": SavedHead("ViTForImageClassification", "classifier")},
    other_heads=r"decoder\..*",
    unused=r"embeddings\.mask_token|pooler\.dense\.(weight|bias)",
    has_pooler=True,
)

"""DINOv2 (Oquab et al., 2023)."""

from dataclasses import replace

from nnxfit.models._families import vit
from nnxfit.models._recipe import Family, Recipe, SavedHead, Source


class DINOv2(vit.ViT):
    """A ViT that scales what each block adds, and whose head also reads the mean of the patches."""

    _reads_patches = True


def _read(source: Source) -> Recipe:
    config, block = source.config, vit.read_block(source, epsilon=1e-6)
    mlp_width = int(block.width * config.positive("mlp_ratio", 4))
    config.require("use_swiglu_ffn", False)
    config.require("drop_path_rate", 0)
    config.ignore("layerscale_value use_mask_token")
    config.ignore(
        "apply_layernorm reshape_hidden_states out_features out_indices stage_names"
    )  # for its backbone class
    block = replace(block, mlp_width=mlp_width, is_scaled=True, drops_mlp=False)
    return vit.recipe(DINOv2, source, block, patch=14, processor="Bit")


FAMILY = Family(
    read=_read,
    prefix="dinov2.",
    layers=vit.SHARED_LAYERS
    | {
        "blocks.{}.attention_norm": "encoder.layer.{}.norm1",
        "blocks.{}.attention_scale": "encoder.layer.{}.layer_scale1",
        "blocks.{}.mlp_norm": "encoder.layer.{}.norm2",
        "blocks.{}.up": "encoder.layer.{}.mlp.fc1",
        "blocks.{}.down": "encoder.layer.{}.mlp.fc2",
        "blocks.{}.mlp_scale": "encoder.layer.{}.layer_scale2",
    },
    modules={
        "blocks.{}.attention.query": "encoder.layer.{}.attention.q_proj",
        "blocks.{}.attention.key": "encoder.layer.{}.attention.k_proj",
        "blocks.{}.attention.value": "encoder.layer.{}.attention.v_proj",
        "blocks.{}.attention.out": "encoder.layer.{}.attention.o_proj",
    },
    heads={"none": SavedHead("Dinov2Model"), "image": SavedHead("Dinov2ForImageClassification", "classifier")},
    unused=r"embeddings\.mask_token",
    kept=r"embeddings\.mask_token",
)

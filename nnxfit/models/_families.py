"""For each family of pretrained models: from its config to a module, and where each of its weights is saved."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from flax import nnx

from nnxfit._base import files
from nnxfit._types import Json
from nnxfit._weights.tensor_files import TensorFiles
from nnxfit.models._hub import Config, Repository
from nnxfit.models._resnet import Layer, Preprocessing, ResNet
from nnxfit.models._transformers import ACTIVATIONS, BERT, GPT2, HeadReads, Sizes

# The blocks of each stage, and for bottlenecks the groups and the width of each in the first stage.
_TIMM_RESNETS = {
    "resnet18": ((2, 2, 2, 2), None),
    "resnet34": ((3, 4, 6, 3), None),
    "resnet26": ((2, 2, 2, 2), (1, 64)),
    "resnet50": ((3, 4, 6, 3), (1, 64)),
    "resnet101": ((3, 4, 23, 3), (1, 64)),
    "resnet152": ((3, 8, 36, 3), (1, 64)),
    "wide_resnet50_2": ((3, 4, 6, 3), (1, 128)),
    "wide_resnet101_2": ((3, 4, 23, 3), (1, 128)),
    "resnext50_32x4d": ((3, 4, 6, 3), (32, 4)),
    "resnext101_32x4d": ((3, 4, 23, 3), (32, 4)),
    "resnext101_32x8d": ((3, 4, 23, 3), (32, 8)),
    "resnext101_64x4d": ((3, 4, 23, 3), (64, 4)),
}
_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}  # Pillow's codes


@dataclass(frozen=True)
class Recipe:
    """Saved names are given without the family's prefix, such as `bert.`, which only some files have."""

    build: Callable[..., nnx.Module]  # takes rngs
    layers: dict[str, str]  # from a pattern of our layers' paths to the saved layer's name
    unused: str  # a pattern of saved names that are not weights, or that the model has no use for
    heads: str  # a pattern of the saved heads, which may be left out
    fused: dict[str, int] = field(default_factory=dict)  # which third of a saved layer each of these layers is
    transposed: str = ".*"  # a pattern of the linear layers that are saved as (outputs, inputs)


class Saved:
    """A model's arrays by their names without the prefix, and with today's names for LayerNorm's."""

    def __init__(self, file: TensorFiles) -> None:
        self.file = file
        self.names: dict[str, str] = {}
        for name in file.types:
            short = re.sub(r"^(transformer|bert|resnet)\.", "", name)
            short = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", short))
            self.names[f"a second {short}" if short in self.names else short] = name

    def rows(self, name: str) -> int | None:
        return next(iter(self.file.types[self.names[name]][0]), None) if name in self.names else None

    def read(self, name: str) -> np.ndarray:
        return self.file.read(self.names[name])


def family_of(config: Config) -> Callable[[Repository, Config, Saved, int | None], Recipe]:
    if "model_type" not in config.options and "architecture" in config.options:
        config.choice("architecture", "", _TIMM_RESNETS)
        return _timm_resnet
    families = {"gpt2": _gpt2, "bert": _bert, "resnet": _transformers_resnet}
    return families[config.choice("model_type", "", families)]


def _gpt2(repository: Repository, config: Config, saved: Saved, classes: int | None) -> Recipe:
    width = config.get("n_embd", 768)
    sizes = Sizes(
        vocabulary=config.get("vocab_size", 50257),
        positions=config.get("n_positions", 1024),
        width=width,
        mlp_width=config.get("n_inner", 4 * width),
        heads=config.get("n_head", 12),
        layers=_within(config, saved, config.get("n_layer", 12)),
        activation=config.choice("activation_function", "gelu_new", ACTIVATIONS),
        epsilon=config.get("layer_norm_epsilon", 1e-5),
        embedding_dropout=config.get("embd_pdrop", 0.1),
        attention_dropout=config.get("attn_pdrop", 0.1),
        dropout=config.get("resid_pdrop", 0.1),
    )
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.finish(
        "n_ctx n_special predict_special_tokens reorder_and_upcast_attn is_decoder summary_activation summary_type "
        "summary_first_dropout summary_proj_to_labels summary_use_proj"
    )
    tied = config.get("tie_word_embeddings", True)
    if tied and "lm_head.weight" in saved.names:
        if "wte.weight" not in saved.names:  # safetensors keeps only one name of a shared array
            saved.names["wte.weight"] = saved.names["lm_head.weight"]
        elif not np.array_equal(saved.read("wte.weight"), saved.read("lm_head.weight")):
            raise config.error("tie_word_embeddings is true, but the saved lm_head differs from wte. Set it to false")
        del saved.names["lm_head.weight"]
    classes = classes or saved.rows("score.weight")
    pad_id = config.options.get("pad_token_id")
    layers = {
        "tokens": "wte",
        "positions": "wpe",
        r"blocks.(\d+).attention.(query|key|value)": r"h.\1.attn.c_attn",
        r"blocks.(\d+).attention.out": r"h.\1.attn.c_proj",
        r"blocks.(\d+).attention_norm": r"h.\1.ln_1",
        r"blocks.(\d+).up": r"h.\1.mlp.c_fc",
        r"blocks.(\d+).down": r"h.\1.mlp.c_proj",
        r"blocks.(\d+).mlp_norm": r"h.\1.ln_2",
        "norm": "ln_f",
        "head": "score" if classes else "lm_head",
    }
    return Recipe(
        partial(GPT2, sizes, classes=classes, tied=tied, pad_id=pad_id if isinstance(pad_id, int) else None),
        layers,
        unused=r"h\.\d+\.attn\.(masked_)?bias",  # the causal mask
        heads=r"(score|lm_head)\..*",
        fused={"query": 0, "key": 1, "value": 2},
        transposed="head",
    )


def _bert(repository: Repository, config: Config, saved: Saved, classes: int | None) -> Recipe:
    dropout = float(config.get("hidden_dropout_prob", 0.1))
    sizes = Sizes(
        vocabulary=config.get("vocab_size", 30522),
        positions=config.get("max_position_embeddings", 512),
        width=config.get("hidden_size", 768),
        mlp_width=config.get("intermediate_size", 3072),
        heads=config.get("num_attention_heads", 12),
        layers=_within(config, saved, config.get("num_hidden_layers", 12)),
        activation=config.choice("hidden_act", "gelu", ACTIVATIONS),
        epsilon=config.get("layer_norm_eps", 1e-12),
        embedding_dropout=dropout,
        attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
        dropout=dropout,
    )
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    config.require("embedding_size", sizes.width)
    head_reads: HeadReads = "pooler" if "pooler.dense.weight" in saved.names else "first token"
    if "classifier.weight" in saved.names:  # the two kinds of classifier have the same names and shapes
        if config.options.get("architectures") == ["BertForTokenClassification"]:
            head_reads = "every token"
        elif classes is None:
            config.choice("architectures", [""], [["BertForSequenceClassification"], ["BertForTokenClassification"]])
            head_reads = "pooler"
    build = partial(
        BERT,
        sizes,
        token_types=config.get("type_vocab_size", 2),
        classes=classes or saved.rows("classifier.weight"),
        head_reads=head_reads,
        head_dropout=config.get("classifier_dropout", dropout),
    )
    config.finish(
        "directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type"
    )
    layers = {
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
        r"blocks.(\d+).attention.(query|key|value)": r"encoder.layer.\1.attention.self.\2",
        r"blocks.(\d+).attention.out": r"encoder.layer.\1.attention.output.dense",
        r"blocks.(\d+).attention_norm": r"encoder.layer.\1.attention.output.LayerNorm",
        r"blocks.(\d+).up": r"encoder.layer.\1.intermediate.dense",
        r"blocks.(\d+).down": r"encoder.layer.\1.output.dense",
        r"blocks.(\d+).mlp_norm": r"encoder.layer.\1.output.LayerNorm",
        "pooler": "pooler.dense",
        "head": "classifier",
    }
    unused = r"embeddings\.(position|token_type)_ids|pooler\.dense\.(weight|bias)"
    return Recipe(build, layers, unused, heads=r"(cls|classifier|qa_outputs)\..*")


def _transformers_resnet(repository: Repository, config: Config, saved: Saved, classes: int | None) -> Recipe:
    depths, widths = config.get("depths", [3, 4, 6, 3]), config.get("hidden_sizes", [256, 512, 1024, 2048])
    if len(depths) != len(widths):
        raise config.error("depths and hidden_sizes have different lengths")
    _within(config, saved, sum(depths))
    is_basic = config.choice("layer_type", "bottleneck", ("basic", "bottleneck")) == "basic"
    first_stride = 2 if config.get("downsample_in_first_stage", False) else 1
    strides_early = config.get("downsample_in_bottleneck", False)
    channels, stem = config.get("num_channels", 3), config.get("embedding_size", 64)
    config.require("hidden_act", "relu")
    config.finish("out_features out_indices stage_names")

    def block(width: int, stride: int) -> list[Layer]:
        if is_basic:
            return [Layer(width, 3, stride), Layer(width, 3)]
        strides = (stride, 1) if strides_early else (1, stride)
        return [Layer(width // 4, 1, strides[0]), Layer(width // 4, 3, strides[1]), Layer(width, 1)]

    stages = [
        [block(width, 1 if j else 2 if i else first_stride) for j in range(depth)]
        for i, (depth, width) in enumerate(zip(depths, widths, strict=True))
    ]
    preprocessing = None
    if path := repository.file("preprocessor_config.json"):
        preprocessing = _preprocessing(config, _from_processor, files.read_json(path))
    layers = {"head": "classifier.1"}
    for ours, theirs in {"conv": "convolution", "norm": "normalization"}.items():
        layers[f"stem.{ours}"] = f"embedder.embedder.{theirs}"
        layers[rf"stages.(\d+).(\d+).layers.(\d).{ours}"] = rf"encoder.stages.\1.layers.\2.layer.\3.{theirs}"
        layers[rf"stages.(\d+).(\d+).shortcut.{ours}"] = rf"encoder.stages.\1.layers.\2.shortcut.{theirs}"
    classes = classes or saved.rows("classifier.1.weight")
    build = partial(ResNet, channels, stem, stages, classes=classes, preprocessing=preprocessing)
    return Recipe(build, layers, unused=r".*\.num_batches_tracked", heads=r"classifier\..*")


def _timm_resnet(repository: Repository, config: Config, saved: Saved, classes: int | None) -> Recipe:
    depths, bottleneck = _TIMM_RESNETS[config.options["architecture"]]
    config.require("global_pool", "avg")
    arguments = Config(config.name, config.get("model_args", {}))
    for option, value in {"global_pool": "avg", "drop_rate": 0, "drop_path_rate": 0, "drop_block_rate": 0}.items():
        arguments.require(option, value)
    channels = arguments.get("in_chans", 3)
    arguments.finish("num_classes zero_init_last")
    config.finish("num_classes num_features pretrained_cfg label_names label_descriptions")

    def block(stage: int, stride: int) -> list[Layer]:
        if bottleneck is None:
            return [Layer(64 << stage, 3, stride), Layer(64 << stage, 3)]
        groups, width = bottleneck[0], bottleneck[0] * bottleneck[1] << stage
        return [Layer(width, 1), Layer(width, 3, stride, groups), Layer(256 << stage, 1)]

    stages = [[block(i, 2 if i and not j else 1) for j in range(depth)] for i, depth in enumerate(depths)]
    settings = config.options.get("pretrained_cfg")
    preprocessing = _preprocessing(config, _from_timm, settings) if settings else None
    layers = {"stem.conv": "conv1", "stem.norm": "bn1", "head": "fc"}
    for i in range(4):
        for k, (ours, theirs) in enumerate({"conv": "conv", "norm": "bn"}.items()):
            layers |= {rf"stages.{i}.(\d+).layers.{j}.{ours}": rf"layer{i + 1}.\1.{theirs}{j + 1}" for j in range(3)}
            layers[rf"stages.{i}.(\d+).shortcut.{ours}"] = rf"layer{i + 1}.\1.downsample.{k}"
    build = partial(
        ResNet, channels, 64, stages, classes=classes or saved.rows("fc.weight"), preprocessing=preprocessing
    )
    return Recipe(build, layers, unused=r".*\.num_batches_tracked", heads=r"fc\..*")


def _within(config: Config, saved: Saved, blocks: int) -> int:
    if blocks > len(saved.names):
        raise config.error(f"it has {blocks:,} blocks, and the weights are only {len(saved.names):,} arrays")
    return blocks


def _preprocessing(config: Config, read: Callable[[Json], tuple[Json, ...]], settings: Json) -> Preprocessing:
    try:
        size, crop_fraction, interpolation, mean, std = read(settings)
        return Preprocessing(
            size=int(size),
            crop_fraction=float(crop_fraction),
            interpolation=str(interpolation),
            mean=tuple(map(float, mean)),
            std=tuple(map(float, std)),
        )
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"Cannot read how {config.name} preprocesses its images ({error!r}).") from None


def _from_timm(settings: Json) -> tuple[Json, ...]:
    return settings["input_size"][-1], *(settings[key] for key in ("crop_pct", "interpolation", "mean", "std"))


def _from_processor(settings: Json) -> tuple[Json, ...]:
    size = settings["size"]
    size = size.get("shortest_edge") or size["height"] if isinstance(size, dict) else size
    mean, std = np.array(settings["image_mean"]), np.array(settings["image_std"])
    if not settings.get("do_normalize", True):
        mean, std = np.zeros_like(mean), np.ones_like(std)
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    return size, settings.get("crop_pct") or 1, _INTERPOLATIONS[settings.get("resample", 3)], mean / scale, std / scale

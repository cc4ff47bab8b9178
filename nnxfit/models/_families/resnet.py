"""ResNet (He et al., 2016), with its wide and grouped (ResNeXt) variants."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
from flax import nnx

from nnxfit._base.names import HeadNames
from nnxfit._base.task import USUAL, CarriedTask
from nnxfit.models._common import batch_norm, run_block
from nnxfit.models._preprocessing import Preprocessing, as_inputs, from_processor, from_timm
from nnxfit.models._recipe import Family, HeadKind, Recipe, SavedHead, Source

# The blocks of each stage, and for bottlenecks the groups and the width of each in the first stage.
TIMM_SIZES = {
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


@dataclass(frozen=True)
class Layer:
    """One convolution."""

    outputs: int
    size: int
    stride: int = 1
    groups: int = 1


class ResNet(nnx.Module):
    """Takes NHWC images and returns logits, or without a head, pooled features.

    Integer images are normalised as `preprocessing` says. Float images must be normalised already, as in PyTorch.
    """

    head: nnx.Linear | None
    class_names = HeadNames()
    remat = False
    task = CarriedTask["ResNet"](lambda model: USUAL["other" if model.head is None else "classes"])

    def __init__(
        self,
        channels: int,
        stem: int,
        stages: Sequence[Sequence[Sequence[Layer]]],
        *,
        classes: int | None,
        preprocessing: Preprocessing | None,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.remat = remat
        self.preprocessing = preprocessing
        self.stem = ConvNorm(channels, Layer(stem, 7, 2), rngs)
        self.stages, width = nnx.List[nnx.List[ResidualBlock]](), stem
        for stage in stages:
            self.stages.append(nnx.List())
            for layers in stage:
                self.stages[-1].append(ResidualBlock(width, layers, rngs))
                width = layers[-1].outputs
        self.head = nnx.Linear(width, classes, rngs=rngs) if classes else None

    @property
    def head_kind(self) -> HeadKind:
        return "none" if self.head is None else "image"

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.features(images)
        return x if self.head is None else self.head(x)

    def features(self, images: jax.Array) -> jax.Array:
        """The last feature map, averaged over its height and width."""
        x = nnx.relu(self.stem(as_inputs(images, self.stem.conv.in_features, self.preprocessing)))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in self.stages:
            for block in stage:
                x = run_block(block, x, remat=True) if self.remat else block(x)
        return x.mean((-3, -2))


class ResidualBlock(nnx.Module):
    def __init__(self, inputs: int, layers: Sequence[Layer], rngs: nnx.Rngs) -> None:
        widths, stride = [inputs, *(layer.outputs for layer in layers)], max(layer.stride for layer in layers)
        self.layers = nnx.List([ConvNorm(widths[i], layer, rngs) for i, layer in enumerate(layers)])
        changes_shape = stride > 1 or inputs != widths[-1]
        self.shortcut = ConvNorm(inputs, Layer(widths[-1], 1, stride), rngs) if changes_shape else None

    def __call__(self, x: jax.Array) -> jax.Array:
        skipped = x if self.shortcut is None else self.shortcut(x)
        *first, last = self.layers
        for layer in first:
            x = nnx.relu(layer(x))
        return nnx.relu(last(x) + skipped)


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, layer: Layer, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            inputs,
            layer.outputs,
            (layer.size, layer.size),
            layer.stride,
            padding=layer.size // 2,  # with a stride, "SAME" pads other sides than PyTorch does
            feature_group_count=layer.groups,
            use_bias=False,
            rngs=rngs,
        )
        self.norm = batch_norm(layer.outputs, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


def _read(source: Source) -> Recipe:
    config = source.config
    depths, widths = config.get("depths", [3, 4, 6, 3]), config.get("hidden_sizes", [256, 512, 1024, 2048])
    if len(depths) != len(widths):
        raise config.error("depths and hidden_sizes have different lengths")
    source.depth(sum(depths))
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
    return _recipe(source, channels, stem, stages, from_processor(source.repository, "ConvNext", channels))


def _read_timm(source: Source) -> Recipe:
    config = source.config
    depths, bottleneck = TIMM_SIZES[config.options["architecture"]]
    config.require("global_pool", "avg")
    arguments = config.section("model_args")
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
    return _recipe(source, channels, 64, stages, from_timm(config, channels))


def _recipe(
    source: Source, channels: int, stem: int, stages: list[list[list[Layer]]], preprocessing: Preprocessing | None
) -> Recipe:
    def build(most: int | None, *, remat: bool, rngs: nnx.Rngs) -> ResNet:
        some, classes = [stage[:most] for stage in stages], source.outputs(source.head_kind(otherwise="none"))
        return ResNet(channels, stem, some, classes=classes, preprocessing=preprocessing, remat=remat, rngs=rngs)

    return Recipe(build, {("stages", str(i)): len(stage) for i, stage in enumerate(stages)})


FAMILY = Family(
    read=_read,
    prefix="resnet.",
    layers={
        "stem.conv": "embedder.embedder.convolution",
        "stem.norm": "embedder.embedder.normalization",
        "stages.{}.{}.layers.{}.conv": "encoder.stages.{}.layers.{}.layer.{}.convolution",
        "stages.{}.{}.layers.{}.norm": "encoder.stages.{}.layers.{}.layer.{}.normalization",
        "stages.{}.{}.shortcut.conv": "encoder.stages.{}.layers.{}.shortcut.convolution",
        "stages.{}.{}.shortcut.norm": "encoder.stages.{}.layers.{}.shortcut.normalization",
    },
    heads={"none": SavedHead("ResNetModel"), "image": SavedHead("ResNetForImageClassification", "classifier.1")},
    unused=r".*\.num_batches_tracked",
)
TIMM = Family(
    read=_read_timm,
    prefix="",
    layers={
        "stem.conv": "conv1",
        "stem.norm": "bn1",
        "stages.{}.{}.layers.{}.conv": "layer{+1}.{}.conv{+1}",
        "stages.{}.{}.layers.{}.norm": "layer{+1}.{}.bn{+1}",
        "stages.{}.{}.shortcut.conv": "layer{+1}.{}.downsample.0",
        "stages.{}.{}.shortcut.norm": "layer{+1}.{}.downsample.1",
    },
    heads={"none": SavedHead(""), "image": SavedHead("", "fc")},
    unused=r".*\.num_batches_tracked",
)

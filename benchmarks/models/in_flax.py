"""The models in Flax NNX."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jobs import Kind

import nnxfit.models
from models import bottlenecks, residual_blocks


def build(job, seed=0, dtype=jnp.bfloat16):
    """`dtype` is for the layers of a job on an accelerator."""
    options = {"dtype": dtype} if job.kind is Kind.ACCELERATOR else {}
    return globals()[job.model](job.data, **job.sizes, **options, rngs=nnx.Rngs(seed))


def MLP(data, widths, rngs):
    return nnxfit.models.MLP(widths, rngs=rngs)


class CNN(nnx.Module):
    def __init__(self, data, rngs, pool=nnx.avg_pool):
        self.pool = pool
        self.conv1 = nnx.Conv(1, 32, (3, 3), rngs=rngs)
        self.conv2 = nnx.Conv(32, 64, (3, 3), rngs=rngs)
        self.hidden = nnx.Linear(7 * 7 * 64, 256, rngs=rngs)
        self.head = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, images):
        x = images / 255
        for conv in (self.conv1, self.conv2):
            x = self.pool(nnx.relu(conv(x)), (2, 2), (2, 2))
        return self.head(nnx.relu(self.hidden(x.reshape(len(x), -1))))


class EncoderBlock(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.norm1 = nnx.LayerNorm(width, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm1(x))
        return x + self.down(nnx.relu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    """An image's rows are its tokens."""

    def __init__(self, data, width, heads, depth, rngs):
        self.embed = nnx.Linear(28, width, rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((28, width)))
        self.blocks = nnx.Sequential(*(EncoderBlock(width, heads, rngs) for _ in range(depth)))
        self.head = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, images):
        return self.head(self.blocks(self.embed(images[..., 0] / 255) + self.positions[...]).mean(1))


class Deep(nnx.Module):
    def __init__(self, data, width, depth, rngs):
        self.embed = nnx.Linear(784, width, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in range(2 * depth)])
        self.head = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, images):
        x = self.embed(images.reshape(len(images), -1) / 255)
        depth = len(self.layers) // 2
        for first, second in zip(self.layers[::2], self.layers[1::2], strict=True):
            x += second(nnx.relu(first(x))) / depth
        return self.head(x)


class Residual(nnx.Module):
    def __init__(self, inputs, outputs, stride, depthwise, rngs):
        def conv(inputs, outputs, window, stride=1, groups=1):
            window = (window, window)
            return nnx.Conv(inputs, outputs, window, stride, feature_group_count=groups, use_bias=False, rngs=rngs)

        def layer(inputs, stride):
            if depthwise:
                convs = [conv(inputs, inputs, 3, stride, inputs), conv(inputs, outputs, 1)]
            else:
                convs = [conv(inputs, outputs, 3, stride)]
            return nnx.Sequential(*convs, nnx.BatchNorm(outputs, rngs=rngs))

        self.first = layer(inputs, stride)
        self.second = layer(outputs, 1)
        self.shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else None

    def __call__(self, x):
        return nnx.relu(self.second(nnx.relu(self.first(x))) + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    def __init__(self, data, widths, rngs, depthwise=False):
        self.stem = nnx.Conv(3, widths[0], (3, 3), rngs=rngs)
        self.blocks = nnx.Sequential(*(Residual(*block, depthwise, rngs) for block in residual_blocks(widths)))
        self.head = nnx.Linear(widths[-1], data.classes, rngs=rngs)

    def __call__(self, images):
        return self.head(self.blocks(self.stem(images)).mean((1, 2)))


class GPTBlock(nnx.Module):
    def __init__(self, width, heads, rngs, causal=True):
        self.causal = causal
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(width, 4 * width, rngs=rngs), nnx.gelu, nnx.Linear(4 * width, width, rngs=rngs)
        )

    def __call__(self, x):
        x += self.attention(self.norms[0](x), mask=jnp.tri(x.shape[1], dtype=bool) if self.causal else None)
        return x + self.mlp(self.norms[1](x))


class GPT(nnx.Module):
    def __init__(self, data, width, depth, rngs, heads=4):
        self.words = nnx.Embed(data.vocabulary, width, rngs=rngs)
        self.positions = nnx.Param(jnp.zeros((data.length, width)))
        self.blocks = nnx.Sequential(*(GPTBlock(width, heads, rngs) for _ in range(depth)))
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, data.vocabulary, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.norm(self.blocks(self.words(tokens) + self.positions[...])))


class DecoderBlock(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.heads = heads
        self.norm1 = nnx.RMSNorm(width, rngs=rngs)
        self.norm2 = nnx.RMSNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.gate = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(3 * width, width, use_bias=False, rngs=rngs)

    def __call__(self, x):
        qkv = jnp.unstack(self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
        x += self.out(nnxfit.models.attention(*qkv, causal=True).reshape(x.shape))
        normed = self.norm2(x)
        return x + self.down(nnx.silu(self.gate(normed)) * self.up(normed))


class Decoder(nnx.Module):
    def __init__(self, data, width, depth, heads, rngs):
        self.words = nnx.Embed(data.vocabulary, width, rngs=rngs)
        self.positions = nnx.Param(jnp.zeros((data.length, width)))
        self.blocks = nnx.Sequential(*(DecoderBlock(width, heads, rngs) for _ in range(depth)))
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, data.vocabulary, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.norm(self.blocks(self.words(tokens) + self.positions[...])))


class LSTM(nnx.Module):
    def __init__(self, data, width, depth, rngs):
        self.words = nnx.Embed(data.vocabulary, width, rngs=rngs)
        self.layers = nnx.List([nnx.RNN(nnx.OptimizedLSTMCell(width, width, rngs=rngs)) for _ in range(depth)])
        self.head = nnx.Linear(width, data.vocabulary, rngs=rngs)

    def __call__(self, tokens):
        x = self.words(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def double_conv(inputs, outputs, rngs):
    layers = []
    for width in (inputs, outputs):
        layers += [nnx.Conv(width, outputs, (3, 3), rngs=rngs), nnx.GroupNorm(outputs, 8, rngs=rngs), nnx.silu]
    return nnx.Sequential(*layers)


class UNet(nnx.Module):
    def __init__(self, data, widths, rngs):
        steps = list(itertools.pairwise(widths[::-1]))
        self.down = nnx.List([double_conv(*sides, rngs) for sides in itertools.pairwise((3, *widths))])
        self.enlarge = nnx.List([nnx.ConvTranspose(wide, narrow, (2, 2), (2, 2), rngs=rngs) for wide, narrow in steps])
        self.up = nnx.List([double_conv(2 * narrow, narrow, rngs) for _, narrow in steps])
        self.head = nnx.Conv(widths[0], data.classes, (1, 1), rngs=rngs)

    def __call__(self, images):
        x, skips = self.down[0](images), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(nnx.max_pool(x, (2, 2), (2, 2)))
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(jnp.concatenate([enlarge(x), skips.pop()], -1))
        return self.head(x)


class ViT(nnx.Module):
    def __init__(self, data, patch, width, depth, heads, rngs):
        self.patches = nnx.Conv(3, width, (patch, patch), patch, rngs=rngs)
        self.token = nnx.Param(jnp.zeros((1, 1, width)))
        self.positions = nnx.Param(0.02 * rngs.normal(((data.side // patch) ** 2 + 1, width)))
        self.blocks = nnx.Sequential(*(GPTBlock(width, heads, rngs, causal=False) for _ in range(depth)))
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, data.classes, rngs=rngs)

    def __call__(self, images):
        x = self.patches(images)
        x = jnp.concatenate([jnp.tile(self.token[...], (len(x), 1, 1)), x.reshape(len(x), -1, x.shape[-1])], 1)
        return self.head(self.norm(self.blocks(x + self.positions[...]))[:, 0])


def LoRA(data, name, rank, rngs):
    model = nnxfit.models.add_lora(nnxfit.models.pretrained(name), rank=rank, rngs=rngs)
    model.train()
    return model


def conv_and_norm(inputs, outputs, window, stride, **options):
    conv = nnx.Conv(inputs, outputs, (window, window), stride, padding=window // 2, use_bias=False, **options)
    return nnx.Sequential(conv, nnx.BatchNorm(outputs, momentum=0.9, **options))


class Bottleneck(nnx.Module):
    def __init__(self, inputs, inner, stride, **options):
        self.down = conv_and_norm(inputs, inner, 1, 1, **options)
        self.mix = conv_and_norm(inner, inner, 3, stride, **options)
        self.up = conv_and_norm(inner, 4 * inner, 1, 1, **options)
        self.skip = conv_and_norm(inputs, 4 * inner, 1, stride, **options) if inputs != 4 * inner else None

    def __call__(self, x):
        return nnx.relu(self.up(nnx.relu(self.mix(nnx.relu(self.down(x))))) + (self.skip(x) if self.skip else x))


class ResNet50(nnx.Module):
    def __init__(self, data, width, depths, **options):
        self.stem = conv_and_norm(3, width, 7, 2, **options)
        self.blocks = nnx.Sequential(*(Bottleneck(*block, **options) for block in bottlenecks(width, depths)))
        self.head = nnx.Linear(2 * width << len(depths), data.classes, **options)

    def __call__(self, images):
        x = nnx.max_pool(nnx.relu(self.stem(images / 255)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        return self.head(self.blocks(x).mean((1, 2)))


class GPT2Block(nnx.Module):
    def __init__(self, width, heads, **options):
        self.heads = heads
        self.norm1 = nnx.LayerNorm(width, **options)
        self.norm2 = nnx.LayerNorm(width, **options)
        self.qkv = nnx.Linear(width, 3 * width, **options)
        self.out = nnx.Linear(width, width, **options)
        self.up = nnx.Linear(width, 4 * width, **options)
        self.down = nnx.Linear(4 * width, width, **options)

    def __call__(self, x):
        qkv = jnp.unstack(self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
        x += self.out(jax.nn.dot_product_attention(*qkv, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class GPT2(nnx.Module):
    def __init__(self, data, width, heads, depth, **options):
        init = nnx.initializers.normal(0.02)
        self.words = nnx.Embed(data.vocabulary, width, embedding_init=init, **options)
        self.places = nnx.Embed(data.length, width, embedding_init=init, **options)
        self.blocks = nnx.Sequential(*(GPT2Block(width, heads, **options) for _ in range(depth)))
        self.norm = nnx.LayerNorm(width, **options)

    def __call__(self, tokens):
        return self.words.attend(self.norm(self.blocks(self.words(tokens) + self.places(jnp.arange(tokens.shape[1])))))

"""The models in PyTorch. Permuted images keep their channels last in memory, which is the faster layout."""

import itertools

import torch
from torch import nn
from torch.nn import functional

from models import bottlenecks, residual_blocks


def build(job):
    torch.manual_seed(0)
    return globals()[job.model](job.data, **job.sizes)


class Scale(nn.Module):
    def forward(self, images):
        return images.permute(0, 3, 1, 2) / 255


class MLP(nn.Sequential):
    def __init__(self, data, widths):
        layers = []
        for inputs, outputs in itertools.pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        super().__init__(Scale(), nn.Flatten(), *layers[:-1])


class CNN(nn.Sequential):
    def __init__(self, data):
        convs = []
        for inputs, outputs in ((1, 32), (32, 64)):
            convs += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)]
        super().__init__(Scale(), *convs, nn.Flatten(), nn.Linear(7 * 7 * 64, 256), nn.ReLU(), nn.Linear(256, 10))


def encoder_layer(width, heads, hidden, activation):
    return nn.TransformerEncoderLayer(
        width, heads, hidden, dropout=0.0, activation=activation, batch_first=True, norm_first=True
    )


class Transformer(nn.Module):
    def __init__(self, data, width, heads, depth):
        super().__init__()
        self.scale = Scale()
        self.embed = nn.Linear(28, width)
        self.positions = nn.Parameter(0.02 * torch.randn(28, width))
        self.blocks = nn.Sequential(*(encoder_layer(width, heads, 2 * width, "relu") for _ in range(depth)))
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        return self.head(self.blocks(self.embed(self.scale(images)[:, 0]) + self.positions).mean(1))


class DeepBlock(nn.Sequential):
    def __init__(self, width, depth):
        super().__init__(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.depth = depth

    def forward(self, x):
        return x + super().forward(x) / self.depth


class Deep(nn.Sequential):
    def __init__(self, data, width, depth):
        blocks = [DeepBlock(width, depth) for _ in range(depth)]
        super().__init__(Scale(), nn.Flatten(), nn.Linear(784, width), *blocks, nn.Linear(width, 10))


def conv(inputs, outputs, window, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride, depthwise):
        super().__init__()

        def layer(inputs, stride):
            if depthwise:
                convs = [conv(inputs, inputs, 3, stride, inputs), conv(inputs, outputs, 1)]
            else:
                convs = [conv(inputs, outputs, 3, stride)]
            return nn.Sequential(*convs, nn.BatchNorm2d(outputs))

        self.first = layer(inputs, stride)
        self.second = layer(outputs, 1)
        self.shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self, data, widths, depthwise=False):
        super().__init__()
        self.stem = nn.Conv2d(3, widths[0], 3, padding=1)
        self.blocks = nn.Sequential(*(Residual(*block, depthwise) for block in residual_blocks(widths)))
        self.head = nn.Linear(widths[-1], data.classes)

    def forward(self, images):
        return self.head(self.blocks(self.stem(images.permute(0, 3, 1, 2))).mean((2, 3)))


class GPT(nn.Module):
    def __init__(self, data, width, depth, heads=4):
        super().__init__()
        self.words = nn.Embedding(data.vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(data.length, width))
        self.blocks = nn.ModuleList(encoder_layer(width, heads, 4 * width, "gelu") for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, data.vocabulary)
        self.causal = nn.Transformer.generate_square_subsequent_mask(data.length)

    def forward(self, tokens):
        x = self.words(tokens) + self.positions
        for block in self.blocks:
            x = block(x, self.causal, is_causal=True)
        return self.head(self.norm(x))


class DecoderBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1 = nn.RMSNorm(width)
        self.norm2 = nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(width, 3 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x):
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    def __init__(self, data, width, depth, heads):
        super().__init__()
        self.words = nn.Embedding(data.vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(data.length, width))
        self.blocks = nn.Sequential(*(DecoderBlock(width, heads) for _ in range(depth)))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, data.vocabulary, bias=False)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.words(tokens) + self.positions)))


class LSTM(nn.Module):
    def __init__(self, data, width, depth):
        super().__init__()
        self.words = nn.Embedding(data.vocabulary, width)
        self.layers = nn.LSTM(width, width, depth, batch_first=True)
        self.head = nn.Linear(width, data.vocabulary)

    def forward(self, tokens):
        return self.head(self.layers(self.words(tokens))[0])


def double_conv(inputs, outputs):
    layers = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, data, widths):
        super().__init__()
        steps = list(itertools.pairwise(widths[::-1]))
        self.down = nn.ModuleList(double_conv(*sides) for sides in itertools.pairwise((3, *widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for wide, narrow in steps)
        self.up = nn.ModuleList(double_conv(2 * narrow, narrow) for _, narrow in steps)
        self.head = nn.Conv2d(widths[0], data.classes, 1)

    def forward(self, images):
        x, skips = self.down[0](images.permute(0, 3, 1, 2)), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(functional.max_pool2d(x, 2))
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([enlarge(x), skips.pop()], 1))
        return self.head(x).permute(0, 2, 3, 1)


class ViT(nn.Module):
    def __init__(self, data, patch, width, depth, heads):
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn((data.side // patch) ** 2 + 1, width))
        self.blocks = nn.Sequential(*(encoder_layer(width, heads, 4 * width, "gelu") for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, data.classes)

    def forward(self, images):
        x = self.patches(images.permute(0, 3, 1, 2)).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1)
        return self.head(self.norm(self.blocks(x + self.positions))[:, 0])


class LoRA(nn.Module):
    def __init__(self, data, name, rank):
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2LMHeadModel

        super().__init__()
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=["c_attn", "attn.c_proj"], fan_in_fan_out=True)
        self.model = get_peft_model(GPT2LMHeadModel.from_pretrained(name), config).train()

    def forward(self, tokens):
        return self.model(input_ids=tokens, use_cache=False).logits


def conv_and_norm(inputs, outputs, window, stride):
    return nn.Sequential(conv(inputs, outputs, window, stride), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, inner, stride):
        super().__init__()
        self.down = conv_and_norm(inputs, inner, 1, 1)
        self.mix = conv_and_norm(inner, inner, 3, stride)
        self.up = conv_and_norm(inner, 4 * inner, 1, 1)
        self.skip = conv_and_norm(inputs, 4 * inner, 1, stride) if inputs != 4 * inner else nn.Identity()

    def forward(self, x):
        return (self.up(self.mix(self.down(x).relu()).relu()) + self.skip(x)).relu()


class ResNet50(nn.Module):
    def __init__(self, data, width, depths):
        super().__init__()
        self.stem = conv_and_norm(3, width, 7, 2)
        self.blocks = nn.Sequential(*(Bottleneck(*block) for block in bottlenecks(width, depths)))
        self.head = nn.Linear(2 * width << len(depths), data.classes)

    def forward(self, images):
        x = functional.max_pool2d(self.stem(images.permute(0, 3, 1, 2) / 255).relu(), 3, 2, 1)
        return self.head(self.blocks(x).mean((2, 3)))


class GPT2Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, data, width, heads, depth):
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(data.vocabulary, width))
        self.places = nn.Parameter(0.02 * torch.randn(data.length, width))
        self.blocks = nn.Sequential(*(GPT2Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        x = self.blocks(functional.embedding(tokens, self.words) + self.places)
        return functional.linear(self.norm(x), self.words)

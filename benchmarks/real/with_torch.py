"""The same models in PyTorch, trained by a plain eager loop."""

import torch
from torch import nn
from torch.nn import functional

from real.jobs import EPOCHS, HUB_MODEL, LEARNING_RATE, RANK, blocks


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride, depthwise):
        super().__init__()

        def conv(inputs, outputs, window, stride=1, groups=1):
            return nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)

        def layer(inputs, stride):
            if depthwise:
                convs = [conv(inputs, inputs, 3, stride, inputs), conv(inputs, outputs, 1)]
            else:
                convs = [conv(inputs, outputs, 3, stride)]
            return nn.Sequential(*convs, nn.BatchNorm2d(outputs))

        self.first, self.second = layer(inputs, stride), layer(outputs, 1)
        self.shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.stem = nn.Conv2d(3, job.widths[0], 3, padding=1)
        self.blocks = nn.Sequential(*(Residual(*block, job.depthwise) for block in blocks(job)))
        self.head = nn.Linear(job.widths[-1], job.classes)

    def forward(self, images):  # the permuted images keep their channels last in memory, which is the faster layout
        return self.head(self.blocks(self.stem(images.permute(0, 3, 1, 2))).mean((2, 3)))


class GPT(nn.Module):
    def __init__(self, job):
        super().__init__()
        width, options = job.widths[0], {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.words, self.positions = nn.Embedding(job.classes, width), nn.Parameter(torch.zeros(job.length, width))
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(w, job.heads, 4 * w, **options) for w in job.widths)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, job.classes)
        self.causal = nn.Transformer.generate_square_subsequent_mask(job.length)

    def forward(self, tokens):
        x = self.words(tokens) + self.positions
        for block in self.blocks:
            x = block(x, self.causal, is_causal=True)
        return self.head(self.norm(x))


class Adapted(nn.Module):
    def __init__(self, job):
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2LMHeadModel

        super().__init__()
        config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=["c_attn", "attn.c_proj"], fan_in_fan_out=True)
        self.model = get_peft_model(GPT2LMHeadModel.from_pretrained(HUB_MODEL), config).train()

    def forward(self, tokens):
        return self.model(input_ids=tokens, use_cache=False).logits


def with_loop(job, data, tick):
    model = {"resnet": ResNet, "gpt": GPT, "lora": Adapted}[job.family](job)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)
    inputs, labels = torch.from_numpy(data[0]), torch.from_numpy(data[1]).long()
    tick()
    for _ in range(EPOCHS):
        for x, y in zip(inputs.split(job.batch), labels.split(job.batch), strict=True):
            optimizer.zero_grad()
            functional.cross_entropy(model(x).flatten(0, -2), y.flatten()).backward()
            optimizer.step()
        tick()

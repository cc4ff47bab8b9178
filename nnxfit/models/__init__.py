"""Standard networks, pretrained ones, LoRA and generation. Images are channels-last, and uint8 ones get scaled."""

from nnxfit.models import _old_pickles
from nnxfit.models._attention import attention
from nnxfit.models._classifiers import MLP, ConvNet
from nnxfit.models._dncnn import DnCNN
from nnxfit.models._generate import generate
from nnxfit.models._lora import add_lora, merge_lora
from nnxfit.models._pretrained import pretrained
from nnxfit.models._save import save_pretrained
from nnxfit.models._wide_resnet import WideResNet

__all__ = [
    "MLP",
    "ConvNet",
    "DnCNN",
    "WideResNet",
    "add_lora",
    "attention",
    "generate",
    "merge_lora",
    "pretrained",
    "save_pretrained",
]

_old_pickles.register()

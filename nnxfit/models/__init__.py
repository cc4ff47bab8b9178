"""Standard networks, pretrained ones and LoRA. All take channels-last images, and scale uint8 ones themselves."""

from nnxfit.models._classifiers import MLP, ConvNet
from nnxfit.models._dncnn import DnCNN
from nnxfit.models._lora import add_lora, merge_lora
from nnxfit.models._pretrained import pretrained
from nnxfit.models._wide_resnet import WideResNet

__all__ = ["MLP", "ConvNet", "DnCNN", "WideResNet", "add_lora", "merge_lora", "pretrained"]

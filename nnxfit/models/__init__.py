"""Standard networks. All take channels-last images, and scale uint8 ones to [0, 1] themselves."""

from nnxfit.models._classifiers import MLP, ConvNet
from nnxfit.models._dncnn import DnCNN
from nnxfit.models._wide_resnet import WideResNet

__all__ = ["MLP", "ConvNet", "DnCNN", "WideResNet"]

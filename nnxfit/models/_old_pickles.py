"""Users' pickles of whole models name modules and attributes that have since changed. This lets them load."""

import sys
from types import ModuleType

from nnxfit._compat.classes import set_class
from nnxfit._types import Node
from nnxfit.models import _layers
from nnxfit.models._families import bert, gpt2, resnet
from nnxfit.models._preprocessing import Preprocessing


class _Block(_layers.Block):
    def __setstate__(self, state: dict[str, Node]) -> None:
        set_class(state["attention"], _layers.Attention)
        none = dict.fromkeys(("gate", "attention_scale", "mlp_scale"))
        _become(self, _layers.Block, state | none | {"drops_attention": True, "drops_mlp": True})


class _GPT2(gpt2.GPT2):
    def __setstate__(self, state: dict[str, Node]) -> None:
        added = {"remat": False, "skips_pad_id": False, "frequencies": (), "head_dropout": None}
        _become(self, gpt2.GPT2, state | added)


class _BERT(bert.BERT):
    def __setstate__(self, state: dict[str, Node]) -> None:
        _become(
            self,
            bert.BERT,
            state
            | {"remat": False, "pad_id": None, "pooling": None, "is_tagger": state["head_reads"] == "every token"},
        )


def _become(module: Node, kind: type, state: dict[str, Node]) -> None:
    module.__dict__.update(state)
    set_class(module, kind)


def register() -> None:
    old_modules: dict[str, dict[str, type]] = {
        "_transformers": {"Block": _Block, "GPT2": _GPT2, "BERT": _BERT},
        "_resnet": {name: getattr(resnet, name) for name in ("ResNet", "ConvNorm")}
        | {"Block": resnet.ResidualBlock, "Preprocessing": Preprocessing},
    }
    for name, classes in old_modules.items():
        module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}")
        module.__dict__.update(classes)

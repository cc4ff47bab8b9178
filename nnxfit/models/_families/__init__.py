"""The families of pretrained models. Each file says how to read a config, build the model and name its weights."""

from nnxfit.models._families import bert, dinov2, distilbert, gpt2, llama, mistral, qwen, resnet, roberta, vit
from nnxfit.models._hub import Config
from nnxfit.models._recipe import Family

_BY_MODEL_TYPE = {
    "gpt2": gpt2.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "bert": bert.FAMILY,
    "distilbert": distilbert.FAMILY,
    "roberta": roberta.FAMILY,
    "xlm-roberta": roberta.XLM,
    "resnet": resnet.FAMILY,
    "vit": vit.FAMILY,
    "dinov2": dinov2.FAMILY,
}


def family_of(config: Config) -> Family:
    if "model_type" not in config.options and "architecture" in config.options:
        config.choice("architecture", "", resnet.TIMM_SIZES)
        return resnet.TIMM
    return _BY_MODEL_TYPE[config.choice("model_type", "", _BY_MODEL_TYPE)]

"""RoBERTa (Liu et al., 2019), and XLM-RoBERTa (Conneau et al., 2020), which is the same network."""

from dataclasses import replace

from nnxfit.models import _encoder
from nnxfit.models._encoder import Encoder
from nnxfit.models._families import bert
from nnxfit.models._recipe import Family, Recipe, SavedHead, Source


class RoBERTa(Encoder):
    """A BERT whose positions start after its pad token's id, and whose head for whole texts has two layers."""


def _read(source: Source) -> Recipe:
    pad_id = source.config.get("pad_token_id", 1, least=0)
    return _encoder.recipe(RoBERTa, source, replace(bert.read_config(source), pad_id=pad_id, head_activation="tanh"))


def _family(name: str) -> Family:
    return replace(
        bert.FAMILY,
        read=_read,
        prefix="roberta.",
        heads={
            "none": SavedHead(f"{name}Model"),
            "text": SavedHead(f"{name}ForSequenceClassification", "classifier.out_proj", hidden="classifier.dense"),
            "tokens": SavedHead(f"{name}ForTokenClassification", "classifier"),
        },
        other_heads=r"(lm_head|qa_outputs)\..*",
    )


FAMILY, XLM = _family("Roberta"), _family("XLMRoberta")

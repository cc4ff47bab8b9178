"""What we save loads in Transformers and PEFT with the same outputs, and what PEFT saves loads here."""

import json
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, bare_fit, weights
from models.theirs import (
    BERT,
    DINO,
    DISTILBERT,
    GPT2,
    IMAGES,
    LLAMA,
    RESNET,
    ROBERTA,
    TEXT,
    VIT,
    assert_equal,
    call,
    loaded_whole,
    saved,
    torch,
)
from tiny_llama import with_trained_adapters

from nnxfit._weights import model_folder
from nnxfit.models import merge_lora, pretrained, save_pretrained

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

TIED = LLAMA | {"tie_word_embeddings": True}
PICTURES = {"images": IMAGES}


def in_peft(base, folder="out"):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(base, folder).eval()


def ids_of(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("kind", "config", "classes", "inputs"),
    [
        ("GPT2LMHeadModel", GPT2, None, TEXT),
        pytest.param("Qwen2ForCausalLM", LLAMA, None, TEXT, marks=pytest.mark.release),
        ("LlamaForCausalLM", TIED | {"pad_token_id": 0}, 3, TEXT),
        pytest.param("BertModel", BERT, None, TEXT, marks=pytest.mark.release),
        pytest.param("BertForPreTraining", BERT, 3, TEXT, marks=pytest.mark.release),
        ("BertForMaskedLM", BERT, 3, TEXT),
        pytest.param("DistilBertForMaskedLM", DISTILBERT, 3, TEXT, marks=pytest.mark.release),
        ("RobertaForMaskedLM", ROBERTA, 3, TEXT),
        pytest.param("XLMRobertaForMaskedLM", ROBERTA, None, TEXT, marks=pytest.mark.release),
        pytest.param("ViTModel", VIT, None, PICTURES, marks=pytest.mark.release),
        ("Dinov2Model", DINO, 3, PICTURES),
        pytest.param("ResNetForImageClassification", RESNET, 2, PICTURES, marks=pytest.mark.release),
    ],
    ids=ids_of,
)
def test_an_adapter_and_the_merged_model_give_our_outputs(kind, config, classes, inputs, monkeypatch):
    saved(kind, **config)
    model = with_trained_adapters(pretrained("tiny", classes=classes), alpha=3, only=..., dropout=0.1)
    if "images" in inputs:  # as if they had been trained
        (model.stem.norm.mean if "ResNet" in kind else model.embeddings.cls_token)[...] += 0.5
    save_pretrained(model, "out")
    back = pretrained("out")
    np.testing.assert_allclose(call(back, inputs), call(model, inputs), atol=1e-5)
    if not classes:  # a classifier's adapter is merged into it
        assert_same(weights(back, nnx.Not(nnx.RngState)), weights(model, nnx.Not(nnx.RngState)))

    monkeypatch.setattr(model_folder, "SHARD_BYTES", 2000)
    save_pretrained(merged := merge_lora(nnx.clone(model)), "whole")
    assert len(list(Path("whole").glob("*.safetensors"))) > 1
    assert_equal(model, whole := loaded_whole("whole"), inputs)
    if kind != "BertForMaskedLM":  # it gains a pooler
        assert_same(weights(pretrained("whole"), nnx.Param), weights(merged, nnx.Param))
    options = {"num_labels": classes, "ignore_mismatched_sizes": True} if classes else {}
    assert_equal(model, in_peft(type(whole).from_pretrained("tiny", **options)), inputs)


def test_some_of_gpt2s_fused_layers_with_unlike_ranks_and_scales():
    base = saved("GPT2LMHeadModel", **GPT2)
    model = with_trained_adapters(pretrained("tiny"), rank=2, alpha=8, only=nnx.PathContains("query"))
    with_trained_adapters(model, rank=3, only=nnx.All(nnx.PathContains("value"), nnx.PathContains(1)))
    save_pretrained(model, "out")
    assert_equal(model, theirs := in_peft(base), TEXT)
    assert_equal(back := pretrained("out"), theirs, TEXT)
    assert back.blocks[1].attention.value.lora_a.shape == (8, 3) and not hasattr(back.blocks[1].attention.key, "lora_a")


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.release)])
def test_a_grown_table_trains_and_all_that_was_trained_is_saved(tied):
    base = saved("LlamaForCausalLM", **LLAMA, tie_word_embeddings=tied)
    model = pretrained("tiny")
    model.tokens.embedding = nnx.Param(jnp.pad(model.tokens.embedding[...], [(0, 2), (0, 0)], "mean"))
    if not tied:
        with pytest.raises(ValueError, match="table has 32 tokens and the head 30"):
            save_pretrained(model, "out")
        model.head.kernel = nnx.Param(jnp.pad(model.head.kernel[...], [(0, 0), (0, 2)], "mean"))
    with_trained_adapters(model)
    inputs = {"input_ids": np.array([[3, 30, 31, 5], [31, 30, 4, 31]])}
    trained = (nnx.LoRAParam, *map(nnx.PathContains, ("tokens", "head", "mlp_norm", "query")))
    run = bare_fit(model, inputs, None, nnx.Optimizer(model, optax.adam(0.03), wrt=trained), num_epochs=20)
    assert run.history[-1]["train/loss"] < run.history[0]["train/loss"] / 3

    save_pretrained(model, "out")
    base.resize_token_embeddings(32)
    assert_equal(model, theirs := in_peft(base), inputs)
    save_pretrained(pretrained("out"), "again")
    assert_equal(pretrained("again"), theirs, inputs)
    save_pretrained(merge_lora(model), "whole")
    assert_equal(model, loaded_whole("whole"), inputs)


@pytest.mark.parametrize(
    ("kind", "config", "options", "folder"),
    [
        ("GPT2LMHeadModel", GPT2, {"fan_in_fan_out": True, "bias": "all"}, "tiny"),
        ("LlamaForCausalLM", TIED, {"use_rslora": True, "modules_to_save": ["embed_tokens"]}, "out"),
        (
            "LlamaForCausalLM",
            TIED,
            {"modules_to_save": ["lm_head"], "alpha_pattern": {r"layers\.[01].*v_proj": 3}},
            "out",
        ),
        ("MistralForCausalLM", LLAMA, {"target_modules": "all-linear", "rank_pattern": {"up_proj": 3}}, "out"),
        ("BertForTokenClassification", BERT, {"task_type": "TOKEN_CLS"}, "out"),
        ("RobertaForSequenceClassification", ROBERTA, {"task_type": "SEQ_CLS"}, "out"),
    ],
    ids=ids_of,
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_pefts_own_adapters_load(kind, config, options, folder):
    saved("BertModel" if "Bert" in kind else kind, **config)
    base = getattr(transformers, kind).from_pretrained("tiny")
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=5, init_lora_weights=False, **options)).eval()
    with torch.no_grad():
        for array in (each for each in theirs.parameters() if each.requires_grad):
            array += torch.randn(array.shape) / 5
    theirs.save_pretrained(folder)
    assert_equal(model := pretrained(folder), theirs, TEXT)
    save_pretrained(model, "again")
    assert_equal(model, in_peft(getattr(transformers, kind).from_pretrained("tiny"), "again"), TEXT)


def test_what_we_lack_of_peft_is_refused_by_name():
    saved("LlamaForCausalLM", **TIED)
    for options, message in [
        ({"use_dora": True}, "use_dora"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
    ]:
        with warnings.catch_warnings(action="ignore"):
            peft.get_peft_model(loaded_whole("tiny"), peft.LoraConfig(r=2, **options)).save_pretrained("out")
        with pytest.raises(ValueError, match=message):
            pretrained("out")
    Path("out/adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(ValueError, match="peft_type is 'IA3'"):
        pretrained("out")

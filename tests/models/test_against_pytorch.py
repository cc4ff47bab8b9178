"""Each family gives the outputs of Transformers, on tiny random models and on published ones."""

import json
import re
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, bare_fit, weights
from PIL import Image
from safetensors.numpy import load_file, save_file

from nnxfit import evaluate
from nnxfit.models import pretrained

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.standard_normal((2, 37, 48, 3), np.float32)
TEXT = {"input_ids": RANDOM.integers(1, 30, (2, 7)), "attention_mask": np.int64(np.arange(7) < [[7], [4]])}
TEXT["input_ids"] *= TEXT["attention_mask"]
PAIRS = TEXT | {"token_type_ids": RANDOM.integers(2, size=(2, 7))}
GPT2 = {"vocab_size": 30, "n_embd": 8, "n_head": 2, "n_layer": 2, "bos_token_id": 1, "eos_token_id": 1}
BERT = {"vocab_size": 30, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 12}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2], "num_labels": 3}
call = nnx.jit(lambda model, inputs: model(**inputs))


def saved(kind, **config):
    """With all weights random: Transformers starts biases and statistics at values that hide mistakes."""
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**config)).eval().requires_grad_(False)
    for name, array in model.state_dict().items():
        if array.is_floating_point():
            array.copy_(torch.rand(array.shape) + 0.5 if "running_var" in name else torch.randn(array.shape) * 0.4)
    model.save_pretrained("tiny", max_shard_size="8KB")
    return model


def assert_equal(ours, theirs, inputs, tolerance=1e-4):
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    with torch.no_grad():
        expected = theirs(tensors["images"].permute(0, 3, 1, 2)) if "images" in inputs else theirs(**tensors)
    np.testing.assert_allclose(call(ours, inputs), expected[0], atol=tolerance, rtol=0)


@pytest.mark.lower_bounds
@pytest.mark.parametrize(
    ("kind", "config", "inputs"),
    [
        ("GPT2LMHeadModel", GPT2 | {"tie_word_embeddings": False, "n_inner": 12, "activation_function": "relu"}, TEXT),
        ("GPT2ForSequenceClassification", GPT2 | {"pad_token_id": 0}, {"input_ids": TEXT["input_ids"]}),
        ("BertModel", BERT, PAIRS),
        ("BertForSequenceClassification", BERT | {"num_labels": 3}, TEXT),
        ("BertForTokenClassification", BERT | {"hidden_act": "gelu_new"}, PAIRS),
        ("ResNetForImageClassification", RESNET | {"layer_type": "basic"}, {"images": IMAGES}),
        ("ResNetForImageClassification", RESNET | {"downsample_in_first_stage": True}, {"images": IMAGES}),
        ("ResNetForImageClassification", RESNET | {"downsample_in_bottleneck": True}, {"images": IMAGES}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tiny_model(kind, config, inputs):
    theirs = saved(kind, **config)
    assert_equal(pretrained("tiny"), theirs, inputs)


@pytest.mark.parametrize(
    ("problem_type", "labels"),
    [
        ("regression", np.float32([0, 1])),
        ("multi_label_classification", np.float32([[0, 1, 0], [1, 0, 0]])),
        ("single_label_classification", np.array([0, 2])),
    ],
)
def test_a_saved_classifier_gets_the_loss_of_its_problem_type(problem_type, labels):
    outputs = 1 if problem_type == "regression" else 3
    theirs = saved("BertForSequenceClassification", **BERT, num_labels=outputs, problem_type=problem_type)
    expected = theirs(**{name: torch.tensor(x) for name, x in (TEXT | {"labels": labels}).items()}).loss.item()
    assert evaluate(pretrained("tiny"), TEXT | {"labels": labels})["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_new_head_replaces_a_saved_one_and_says_so(capsys):
    theirs = saved("BertForMaskedLM", **BERT)
    model = pretrained("tiny", classes=5)
    assert "Left out the head of tiny (cls); model.head is new, for 5 classes" in capsys.readouterr().out
    first_token = theirs.bert(**{name: torch.tensor(array) for name, array in TEXT.items()})[0][:, 0].numpy()
    on_the_left = {name: np.stack([array[0], np.roll(array[1], 3)]) for name, array in TEXT.items()}
    np.testing.assert_allclose(call(model, on_the_left), first_token @ np.asarray(model.head.kernel), atol=1e-5)


def test_preprocessing_is_that_of_the_models_processor():
    theirs = saved("ResNetForImageClassification", **RESNET | {"layer_type": "basic"})
    pixels = RANDOM.integers(256, size=(50, 71, 3), dtype=np.uint8)
    with pytest.raises(ValueError, match="only normalised floats"):
        pretrained("tiny")(pixels)
    settings = {"size": {"shortest_edge": 32}, "crop_pct": 0.8, "image_mean": [0.2, 0.4, 0.6], "image_std": [1, 2, 3]}
    processor = transformers.ConvNextImageProcessorPil(**settings, resample=3)
    processor.save_pretrained("tiny")
    model, expected = pretrained("tiny"), processor(Image.fromarray(pixels), return_tensors="pt").pixel_values
    images = model.preprocessing(Image.fromarray(pixels))[None]
    np.testing.assert_allclose(model.preprocessing.normalize(images), expected.permute(0, 2, 3, 1), atol=1e-5)
    np.testing.assert_allclose(call(model, {"images": images}), theirs(expected)[0], atol=1e-4)
    with pytest.raises(ValueError, match=r"\(batch, height, width, 3\), got \(1, 3, 32, 32\)"):
        model(expected.numpy())


def test_statistics_move_as_in_pytorch_unless_the_backbone_is_frozen():
    theirs = saved("ResNetForImageClassification", **RESNET | {"depths": [1], "hidden_sizes": [8]})
    model, head = pretrained("tiny", classes=2), nnx.PathContains("head")
    before, data = weights(model, nnx.Not(head)), (IMAGES, np.array([0, 1]))
    bare_fit(model, data, data, nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.All(nnx.Param, head)), num_epochs=3)
    assert_same(weights(model, nnx.Not(head)), before)
    model.train()
    call(model, {"images": IMAGES})
    theirs.train()(torch.tensor(IMAGES).permute(0, 3, 1, 2))
    expected = theirs.resnet.embedder.embedder.normalization
    np.testing.assert_allclose(model.stem.norm.mean[...], expected.running_mean, atol=1e-5)
    np.testing.assert_allclose(model.stem.norm.var[...], expected.running_var, rtol=2e-3)  # its variance is unbiased


def in_timms_layout(name):
    name = re.sub(r"resnet.encoder.stages.(\d).layers", lambda found: f"layer{int(found[1]) + 1}", name)
    name = name.replace("resnet.embedder.embedder", "layer.0").replace("classifier.1", "fc")
    name = name.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")
    kinds = {"convolution": "conv", "normalization": "bn"}
    return re.sub(r"layer\.(\d)\.(\w+)", lambda found: f"{kinds[found[2]]}{int(found[1]) + 1}", name)


def resnet18(classes):
    config = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": classes}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**config)).eval()


def test_timms_layout():
    theirs = resnet18(3)
    save_file({in_timms_layout(name): x.numpy() for name, x in theirs.state_dict().items()}, "model.safetensors")
    Path("config.json").write_text(json.dumps({"architecture": "resnet18", "model_args": {"num_classes": 3}}))
    assert_equal(pretrained("."), theirs, {"images": IMAGES})
    Path("config.json").write_text(json.dumps({"architecture": "resnet18", "model_args": {"act_layer": "gelu"}}))
    with pytest.raises(ValueError, match="does not know act_layer"):
        pretrained(".")


@pytest.mark.parametrize(
    ("name", "kind", "inputs"),
    [
        pytest.param("distilbert/distilgpt2", "GPT2LMHeadModel", TEXT, marks=pytest.mark.release),
        ("sentence-transformers/all-MiniLM-L6-v2", "BertModel", PAIRS),
        pytest.param(
            "microsoft/resnet-50", "ResNetForImageClassification", {"images": IMAGES}, marks=pytest.mark.release
        ),
    ],
    ids=["gpt2", "bert", "resnet"],
)
def test_a_published_model(name, kind, inputs):
    assert_equal(pretrained(name), getattr(transformers, kind).from_pretrained(name), inputs, 1e-3)


def test_timms_published_weights():
    """timm needs torchvision, so its weights run in Transformers' ResNet, which is the same network."""
    from huggingface_hub import hf_hub_download

    theirs, arrays = resnet18(1000), load_file(hf_hub_download(name := "timm/resnet18.a1_in1k", "model.safetensors"))
    theirs.load_state_dict({key: torch.tensor(arrays[in_timms_layout(key)]) for key in theirs.state_dict()})
    assert_equal(model := pretrained(name), theirs, {"images": IMAGES}, 1e-3)
    assert (model.preprocessing.size, model.preprocessing.mean) == (224, (0.485, 0.456, 0.406))

"""Each family gives the outputs of Transformers, on tiny random models and on published ones."""

import json
import re
from pathlib import Path

import jax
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
    PAIRS,
    RANDOM,
    RESNET,
    ROBERTA,
    TEXT,
    VIT,
    assert_equal,
    call,
    saved,
    torch,
    transformers,
)
from PIL import Image
from safetensors.numpy import load_file, save_file

from nnxfit import evaluate
from nnxfit.models import generate, pretrained

pytestmark = pytest.mark.slow

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
# The first text ends in the token that pads the second.
ENDS_IN_PAD = TEXT | {"input_ids": TEXT["input_ids"] * (np.arange(7) < 6)}


@pytest.mark.lower_bounds
@pytest.mark.parametrize(
    ("kind", "config", "inputs"),
    [
        ("GPT2LMHeadModel", GPT2 | {"tie_word_embeddings": False, "n_inner": 12, "activation_function": "relu"}, TEXT),
        ("GPT2ForSequenceClassification", GPT2 | {"pad_token_id": 0}, {"input_ids": TEXT["input_ids"]}),
        ("GPT2ForSequenceClassification", GPT2 | {"pad_token_id": 0}, ENDS_IN_PAD),
        ("GPT2ForTokenClassification", GPT2, TEXT),
        ("Qwen2ForSequenceClassification", LLAMA | {"pad_token_id": 0}, ENDS_IN_PAD),
        ("LlamaForTokenClassification", LLAMA, TEXT),
        ("DistilBertForSequenceClassification", DISTILBERT, TEXT),
        ("RobertaForSequenceClassification", ROBERTA, {"input_ids": TEXT["input_ids"]}),
        ("XLMRobertaForTokenClassification", ROBERTA, TEXT),
        ("ViTForImageClassification", VIT | {"qkv_bias": False}, {"images": IMAGES}),
        ("Dinov2Model", DINO, {"images": IMAGES[:, :13, :9]}),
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
    ("kind", "config"),
    [
        ("LlamaForCausalLM", {"rope_parameters": LLAMA3, "head_dim": 8, "attention_bias": True, "mlp_bias": True}),
        ("MistralForCausalLM", {"sliding_window": 3, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("Qwen2ForCausalLM", WINDOWS),
        ("Qwen3ForCausalLM", {"head_dim": 6, "tie_word_embeddings": True, "attention_bias": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tiny_language_model_has_the_same_logits_and_greedy_text(kind, config):
    theirs = saved(kind, **LLAMA | config)
    model, prompts = pretrained("tiny"), [[3, 4, 5, 6, 7], [9, 8]]
    assert_equal(model, theirs, {"input_ids": RANDOM.integers(30, size=(1, 140))})
    assert generate(model, prompts, max_new_tokens=8) == [greedy(theirs, each, 8) for each in prompts]

    options = json.loads(Path("tiny/config.json").read_text())  # as Transformers 4 wrote it
    rope = options.pop("rope_parameters")
    Path("tiny/config.json").write_text(
        json.dumps(options | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope})
    )
    assert pretrained("tiny").frequencies == model.frequencies


def greedy(theirs, prompt, count):
    return theirs.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("speaks", [False, pytest.param(True, marks=pytest.mark.release)])
def test_smollm2(speaks):
    name, questions = "HuggingFaceTB/SmolLM2-135M-Instruct", ["What is the capital of France?", "Name a colour."]
    ours, theirs = pretrained(name), transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(chats, add_generation_prompt=True)
    prompts = prompts["input_ids"]
    assert_equal(ours, theirs, {"input_ids": np.array(prompts[:1])}, 1e-3)
    if speaks:
        expected = [greedy(theirs, each, 24) for each in prompts]
        assert generate(ours, prompts, max_new_tokens=24) == expected
        assert generate(ours, prompts[:1], max_new_tokens=24) == expected[:1]


@pytest.mark.parametrize(
    "kind", ["GPT2DoubleHeadsModel", "GPT2ForQuestionAnswering", "LlamaForQuestionAnswering", "BertForMultipleChoice"]
)
def test_any_saved_head_can_be_replaced(kind, capsys):
    saved(kind, **{"G": GPT2, "L": LLAMA, "B": BERT}[kind[0]])
    assert jax.eval_shape(pretrained("tiny", classes=4), TEXT["input_ids"]).shape == (2, 4)
    assert "Left out the head" in capsys.readouterr().out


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
        *(
            pytest.param(*case, marks=pytest.mark.release)
            for case in [
                (
                    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
                    "DistilBertForSequenceClassification",
                    TEXT,
                ),
                ("FacebookAI/roberta-base", "RobertaModel", TEXT),
                ("FacebookAI/xlm-roberta-base", "XLMRobertaModel", TEXT),
                ("google/vit-base-patch16-224", "ViTForImageClassification", {"images": IMAGES}),
                ("facebook/dinov2-small", "Dinov2Model", {"images": IMAGES}),
            ]
        ),
    ],
    ids=["gpt2", "bert", "resnet", "distilbert", "roberta", "xlm-roberta", "vit", "dinov2"],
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

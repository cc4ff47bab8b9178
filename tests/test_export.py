import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny_gpt2
import tiny_llama
from flax import nnx
from helpers import ConvNet, bare_fit, blobs, python
from tokens import Causal

import nnxfit
from nnxfit.models import pretrained
from nnxfit.models._encoder import EncoderConfig
from nnxfit.models._families.bert import BERT
from nnxfit.models._families.resnet import Layer, ResNet
from nnxfit.models._families.vit import ViT, ViTConfig
from nnxfit.models._layers import BlockConfig
from nnxfit.models._preprocessing import Preprocessing


@pytest.mark.slow
def test_a_process_without_flax_runs_the_file_at_any_batch_size():
    x, y = blobs()
    model = bare_fit(ConvNet(), (x, y), num_epochs=2).model
    nnxfit.export(model, "out/model.jax", x[:4].astype(np.float64))
    np.save("x.npy", x)
    script = """
import json, pathlib, sys
sys.modules["flax"] = sys.modules["nnxfit"] = None
import jax, numpy as np
model = jax.export.deserialize(pathlib.Path("out/model.jax").read_bytes())
print(json.dumps([model.call(np.load("x.npy")[:n]).tolist() for n in (1, 50)]))
"""
    assert not model.rest.dropout.deterministic
    model.eval()
    for outputs in json.loads(python("-c", script)):
        np.testing.assert_allclose(outputs, model(x[: len(outputs)]), atol=1e-6)


def tiny(family):
    block, rngs = BlockConfig(width=8, mlp_width=16, heads=2, activation="gelu", norm_first=False), nnx.Rngs(0)
    if family in ("gpt2", "llama"):
        return pretrained((tiny_gpt2 if family == "gpt2" else tiny_llama).write())
    if family == "bert":
        config = EncoderConfig(
            block=block, depth=1, vocabulary=9, positions=12, head="text", classes=3, has_pooler=True
        )
        return BERT(config, rngs=rngs)
    preprocessing = Preprocessing(16, 1, "bicubic", (0.5,) * 3, (0.2,) * 3)
    if family == "vit":
        return ViT(
            ViTConfig(block=block, depth=1, channels=3, patch=4, grid=2, classes=3, preprocessing=preprocessing),
            rngs=rngs,
        )
    return ResNet(3, 4, [[[Layer(4, 3)]]], classes=3, preprocessing=preprocessing, rngs=rngs)


def tokens(rows, length):
    ids = np.random.default_rng(length).integers(9, size=(rows, length))
    return {"input_ids": ids, "attention_mask": (np.arange(length) < length - np.arange(rows)[:, None]).astype(int)}


def load(path):
    return jax.export.deserialize(Path(path).read_bytes()).call


def in_onnx_runtime(path, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


class TwoTexts(Causal):
    def __call__(self, source, target):
        return {"logits": super().__call__(target) + super().__call__(source).mean(1, keepdims=True)}


def test_named_inputs_of_any_length():
    model, other = Causal(), tokens(3, 7)
    nnxfit.export(model, "model.jax", tokens(2, 4), shapes="batch, length", constraints=["length <= 7"])
    np.testing.assert_allclose(load("model.jax")(other), model(**other), atol=1e-5)
    with pytest.raises(ValueError, match="shapes"):
        load("model.jax")(tokens(2, 8))


def test_several_inputs_with_lengths_of_their_own():
    model, (short, long) = TwoTexts(), (tokens(2, n)["input_ids"] for n in (3, 5))
    nnxfit.export(model, "model.jax", (short, short), shapes=("batch, n", "batch, m"))
    np.testing.assert_allclose(load("model.jax")((long, short))["logits"], model(long, short)["logits"], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"ids": "batch, n"}}, "the inputs 'source', 'target', and has something else at 'ids'"),
        ({"shapes": "batch, n"}, r"do not fit the example, with 'batch, n' for \(2, 3\), 'batch, n' for \(2, 5\)"),
        ({"shapes": "batch, n, m"}, "do not fit the example"),
        ({"shapes": {"target": "batch, n"}, "constraints": ["n <= 4"]}, "do not fit the example"),
    ],
)
def test_shapes_that_do_not_fit_the_example(options, message):
    example = {"source": tokens(2, 3)["input_ids"], "target": tokens(2, 5)["input_ids"]}
    with pytest.raises(ValueError, match=message):
        nnxfit.export(TwoTexts(), "model.jax", example, **options)


def test_onnx_without_its_extra_writes_no_other_format(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(ImportError, match="extra `onnx`"):
        nnxfit.export(Causal(), "model.ONNX", tokens(2, 4))
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "resnet", "vit"])
def test_the_pretrained_families_in_both_formats(family):
    model = tiny(family)
    if family in ("resnet", "vit"):
        other = {"images": np.random.default_rng(0).integers(256, size=(3, 16, 15, 3), dtype=np.uint8)}
        example, options = other["images"][:1], {}
    else:
        example, other = tokens(2, 4), tokens(3, 12)
        options = {"shapes": "batch, length", "constraints": ["length <= 12"]}
    for path in ("model.jax", "model.Onnx"):
        nnxfit.export(model, path, example, **options)
    expected = nnxfit.predict(model, other)
    np.testing.assert_allclose(load("model.jax")(other.get("images", other)), expected, atol=1e-5)
    np.testing.assert_allclose(in_onnx_runtime("model.Onnx", other)["output"], expected, atol=1e-5)


def test_a_length_that_must_fit_a_table_needs_its_limit():
    model = nnx.Sequential(lambda x: x + jnp.arange(12.0)[: x.shape[1]])
    with pytest.raises(ValueError, match="State its limits"):
        nnxfit.export(model, "model.jax", np.ones((2, 4)), shapes="batch, length")
    nnxfit.export(model, "model.jax", np.ones((2, 4)), shapes="batch, length", constraints=["length <= 12"])
    np.testing.assert_array_equal(load("model.jax")(np.zeros((1, 7), np.float32)), [np.arange(7)])


@pytest.mark.slow
def test_onnx_has_the_names_of_arguments_and_outputs():
    model, (short, long) = TwoTexts(), (tokens(2, n)["input_ids"] for n in (3, 5))
    nnxfit.export(model, "model.onnx", (short, short), shapes=("batch, n", "batch, m"))
    found = in_onnx_runtime("model.onnx", {"source": long, "target": short})
    np.testing.assert_allclose(found["logits"], model(long, short)["logits"], atol=1e-5)


@pytest.mark.slow
def test_a_model_that_onnx_cannot_hold_is_refused_and_the_old_file_stays():
    Path("model.onnx").write_text("old")
    model = nnx.Sequential(lambda x: jax.pure_callback(np.sin, jax.typeof(x), x))
    with pytest.raises(ValueError, match=r"cannot convert this model.*pure_callback"):
        nnxfit.export(model, "model.onnx", blobs()[0])
    assert Path("model.onnx").read_text() == "old"


@pytest.mark.slow
def test_an_onnx_file_agrees_on_values_that_the_example_does_not_show():
    def edges(x):
        start = x.astype(jnp.int32)[0, 0]
        return jax.lax.round(x) + (60 * x).astype(jnp.uint8) + jax.lax.dynamic_slice(jnp.arange(9.0), [start], [4])

    nnxfit.export(nnx.Sequential(edges), "model.onnx", {"x": np.float32([[0.1, 1.2, 2.3, 1.4]] * 2)})
    x = np.float32([[-12, 0.5, 2.5, -0.5], [9, 0.49999997, -1.5, 0]])
    np.testing.assert_array_equal(in_onnx_runtime("model.onnx", {"x": x})["output"], edges(jnp.asarray(x)))

"""`head=`, sentence embeddings, and the names of classes."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import quiet_fit, weights
from models.theirs import BERT, DISTILBERT, TEXT, VIT, call, loaded_whole, outputs_of, saved
from PIL import Image

from nnxfit import evaluate, load_ckpt, load_run, save_ckpt
from nnxfit.data import image_folder
from nnxfit.models import add_lora, pretrained, save_pretrained

pytestmark = pytest.mark.slow


def test_head_chooses_between_texts_and_tokens():
    saved("DistilBertForTokenClassification", **DISTILBERT)
    for options, shape in (({}, (2, 7, 2)), ({"classes": 3}, (2, 7, 3)), ({"head": "text", "classes": 3}, (2, 3))):
        model = pretrained("tiny", **options)
        assert jax.eval_shape(model, TEXT["input_ids"]).shape == shape
    assert len(weights(model, nnx.All(nnx.Param, nnx.PathContains("head")))) == 4  # both new layers
    for options, message in (
        ({"head": "text"}, "has no saved head='text'"),
        ({"head": "token"}, "head must be 'text' or 'tokens' or 'embedding'"),
        ({"head": "embedding", "classes": 2}, "has no classes"),
    ):
        with pytest.raises(ValueError, match=message):
            pretrained("tiny", **options)


def test_an_embedding_follows_the_saved_pooling_and_is_saved_with_it():
    hidden = outputs_of(saved("BertModel", **BERT), TEXT)
    texts = [hidden[0], hidden[1, :4]]
    np.testing.assert_allclose(call(pretrained("tiny", head="embedding"), TEXT), [x.mean(0) for x in texts], atol=1e-5)

    kinds = {"Transformer": "", "Pooling": "pool", "Normalize": "2"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()]
    Path("tiny/modules.json").write_text(json.dumps(modules))
    Path("tiny/pool").mkdir()
    flags = ("cls_token", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
    Path("tiny/pool/config.json").write_text(json.dumps({f"pooling_mode_{flag}": True for flag in flags}))
    parts = [[x[0], x.max(0), x.sum(0) / len(x) ** 0.5, np.average(x, 0, 1 + np.arange(len(x))), x[-1]] for x in texts]
    expected = np.reshape(parts, (2, -1))
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    save_pretrained(pretrained("tiny", head="embedding"), "out")
    for folder in ("tiny", "out"):
        np.testing.assert_allclose(call(pretrained(folder, head="embedding"), TEXT), expected, atol=1e-5)

    Path("tiny/modules.json").write_text(json.dumps([*modules[:2], {"type": "sentence_transformers.models.Dense"}]))
    with pytest.raises(ValueError, match="Dense"):
        pretrained("tiny", head="embedding")


def test_the_names_of_the_classes_go_from_the_folders_to_checkpoints_and_to_transformers():
    saved("ViTForImageClassification", **VIT, id2label={0: "old", 1: "older"})
    Path("tiny/preprocessor_config.json").write_text("{}")
    for name in ("dog", "cat"):
        Path("pets", name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(f"pets/{name}/1.png")
    model, names = pretrained("tiny", classes=2), ("cat", "dog")
    assert pretrained("tiny").class_names == ("old", "older") and model.class_names is None
    run = quiet_fit(model, image_folder("pets"), None, optax.sgd(0.1), num_epochs=1)
    assert run.classes == load_run(run.best.path).classes == list(names)

    save_ckpt(model, "model.safetensors")
    save_pretrained(model, "whole")
    save_pretrained(add_lora(nnx.clone(model), rank=1, rngs=nnx.Rngs(0)), "adapter")
    loaded = [load_ckpt(pretrained("tiny"), path) for path in (run.best.path, "model.safetensors")]
    assert {each.class_names for each in (*loaded, pretrained("whole"), pretrained("adapter"))} == {names}
    assert loaded_whole("whole").config.id2label == dict(enumerate(names))
    with pytest.raises(ValueError, match="numbers its own as cat, dog"):
        evaluate(pretrained("tiny", classes=["dog", "cat"]), image_folder("pets"))
    loaded[0].head = nnx.Linear(8, 2, rngs=nnx.Rngs(0))
    assert loaded[0].class_names is None

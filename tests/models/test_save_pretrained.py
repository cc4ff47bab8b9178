"""The folders that `save_pretrained` writes, and what it refuses."""

import itertools
import json
import os
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import tiny_gpt2
import tiny_llama
from flax import nnx
from helpers import Net, assert_same, weights
from safetensors.numpy import load_file
from tiny_llama import with_trained_adapters

from nnxfit import Task, load_ckpt, save_ckpt
from nnxfit._weights import model_folder
from nnxfit.models import merge_lora, pretrained, save_pretrained

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_an_unchanged_model_is_saved_as_it_came():
    Path(tiny_llama.write(), "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    save_pretrained(pretrained("llama"), "out")
    np.testing.assert_equal(load_file("out/model.safetensors"), tiny_llama.arrays())
    assert json.loads(Path("out/generation_config.json").read_text()) == {"eos_token_id": [2, 3]}
    save_pretrained(half := pretrained("llama", dtype="bfloat16"), "out")
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "bfloat16"
    assert_same(pretrained("out", dtype=jnp.bfloat16), half)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(10**6, 9000), (9000, 9000), (9000, 10**6), "adapter"])
def test_a_kill_at_any_moment_leaves_the_earlier_save_or_the_new_one(sizes, monkeypatch):
    """Each change to the disk is a moment. The folder is copied just before it, which is what a kill would leave."""
    old, new = pretrained(tiny_gpt2.write()), pretrained(tiny_llama.write())
    if sizes == "adapter":
        old, new, sizes = with_trained_adapters(nnx.clone(new)), with_trained_adapters(new, alpha=9), (1, 1)
    monkeypatch.setattr(model_folder, "SHARD_BYTES", sizes[0] // 5)
    save_pretrained(old, "out")
    Path("out/notes.txt").write_text("mine")
    moments = (f"killed{i}" for i in itertools.count())

    def copying(function):
        return lambda *arguments, **options: (shutil.copytree("out", next(moments)), function(*arguments, **options))[1]

    with monkeypatch.context() as patch:
        patch.setattr(model_folder, "SHARD_BYTES", sizes[1])
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        save_pretrained(new, "out")
    save_pretrained(new, "clean")
    outcomes = []
    for folder in [*Path().glob("killed*"), Path("out")]:
        found = weights(pretrained(folder), nnx.Not(nnx.RngState))
        expected = [weights(model, nnx.Not(nnx.RngState)) for model in (old, new)]
        outcomes.append([str(found) == str(each) for each in expected].index(True))
        save_pretrained(new, folder)
        assert set(os.listdir(folder)) == {*os.listdir("clean"), "notes.txt"}
    assert set(outcomes) == {0, 1}


def test_a_model_and_an_adapter_of_another_never_share_a_folder():
    save_pretrained(model := with_trained_adapters(pretrained(tiny_llama.write())), "adapter")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        save_pretrained(merge_lora(nnx.clone(model)), "adapter")
    with pytest.raises(FileExistsError, match="holds a whole model"):
        save_pretrained(model, tiny_gpt2.write())
    save_pretrained(model, "llama")
    assert_same(pretrained("llama"), model)
    assert_same(pretrained("adapter"), model)
    save_pretrained(model := with_trained_adapters(pretrained(tiny_gpt2.write())), "other")
    save_pretrained(merge_lora(model), "tiny")
    with pytest.raises(UserWarning, match="applied twice"):
        pretrained("other")
    Path("llama").rename("moved")
    with pytest.raises(ValueError, match="Correct base_model_name_or_path"):
        pretrained("adapter")


def test_a_model_that_no_config_describes_is_refused():
    with pytest.raises(TypeError, match="Use save_ckpt"):
        save_pretrained(Net(), "out")
    with pytest.raises(TypeError, match="Its part body is one"):
        save_pretrained(nnx.Dict(body=(model := pretrained(tiny_llama.write()))), "out")
    model.value_head = nnx.Linear(16, 1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="layer value_head, which Transformers has no place for"):
        save_pretrained(model, "out")
    del model.value_head, model.blocks[1]
    with pytest.raises(ValueError, match="has lost blocks/1"):
        save_pretrained(model, "out")
    model = with_trained_adapters(pretrained(tiny_llama.write(tie_word_embeddings=False)))
    for model.head, message in ((nnx.Linear(16, 32, rngs=nnx.Rngs(0)), "use_bias=False"), (None, "cannot remove it")):
        with pytest.raises(ValueError, match=message):
            save_pretrained(model, "out")
    assert not Path("out").exists()
    with pytest.raises(UserWarning, match="merging rounds small updates away"):
        merge_lora(with_trained_adapters(pretrained("llama", dtype=jnp.bfloat16)))


def test_a_new_head_keeps_its_task_and_can_be_replaced(capsys):
    model = with_trained_adapters(pretrained(tiny_llama.write(), classes=3))
    model.task = Task("tags")
    save_pretrained(model, "adapter")
    save_pretrained(merge_lora(model), "whole")
    for folder in ("adapter", "whole"):
        assert pretrained(folder).task == Task("tags")
        assert pretrained(folder, classes=5).head.kernel.shape == (16, 5)
        assert "(score); model.head is new" in capsys.readouterr().out
    with pytest.raises(UserWarning, match="not the pad token 3"):
        save_pretrained(pretrained(tiny_gpt2.write(pad_token_id=3), classes=2), "out")


def test_an_adapter_saved_without_what_else_was_trained_gets_a_warning_twice():
    def adapted():
        return with_trained_adapters(pretrained(tiny_llama.write()))

    model = adapted()
    model.tokens.embedding[...] = model.tokens.embedding[...].at[-1].add(1e-4)
    with pytest.warns(UserWarning, match=r"without the model's changed weights \(tokens/embedding\)"):
        save_ckpt(model, "adapter.safetensors", only=nnx.LoRAParam)
    with pytest.warns(UserWarning, match="other values in tokens/embedding"):
        load_ckpt(adapted(), "adapter.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 3}, "where the model and the rank give"),
        ({"lora_alpha": "8"}, "lora_alpha is '8'"),
        ({"alpha_pattern": {"(.*)*x": 2}}, "not a regular expression with at most"),
        ({"a_later_option": True}, "lacks the LoRA option a_later_option"),
    ],
)
def test_an_adapter_that_does_not_fit_its_config_is_refused(changes, message):
    save_pretrained(with_trained_adapters(pretrained(tiny_llama.write())), "out")
    (path := Path("out/adapter_config.json")).write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        pretrained("out")

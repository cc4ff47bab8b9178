"""Loading, with a tiny GPT-2 that NumPy can run."""

import json
import socket
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny_gpt2
import tiny_llama
from flax import nnx
from helpers import assert_same, numpy_scores, python
from safetensors.numpy import save_file

from nnxfit import Task, evaluate, load_ckpt, save_ckpt
from nnxfit.models import _layers, add_lora, pretrained, save_pretrained

IDS = np.random.default_rng(0).integers(20, size=(4, 6))
MASK = np.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0]])
call = nnx.jit(lambda model, ids=IDS, mask=MASK: model(ids, mask))


def assert_right(model, weights=None):
    outputs = np.asarray(call(model))
    assert np.isfinite(outputs).all()
    for ids, real, logits in zip(IDS[:3], MASK == 1, outputs, strict=False):
        np.testing.assert_allclose(logits[real], tiny_gpt2.logits(ids[real], weights), atol=1e-4)


def split_up(folder, **changes):
    places = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tiny_gpt2.arrays())}
    for part in set(places.values()):
        save_file({n: array for n, array in tiny_gpt2.arrays().items() if places[n] == part}, Path(folder, part))
    Path(folder, "model.safetensors").unlink()
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": places | changes}))
    return folder


def test_padding_on_either_side_changes_nothing():
    assert_right(pretrained(tiny_gpt2.write()))


def test_files_as_they_are_really_saved():
    assert_right(pretrained(Path(split_up(tiny_gpt2.write(folder="split")))))
    arrays = tiny_gpt2.arrays()
    prefixed = {f"transformer.{name}": array for name, array in arrays.items()}
    extras = {"lm_head.weight": arrays["wte.weight"].copy(), "transformer.h.0.attn.bias": np.tri(12, dtype=bool)}
    assert_right(pretrained(tiny_gpt2.write(prefixed | extras)))
    del prefixed["transformer.wte.weight"]
    assert_right(pretrained(tiny_gpt2.write(prefixed | extras)))
    for dtype in (jnp.float16, jnp.bfloat16):
        halves = {name: array.astype(dtype) for name, array in arrays.items()}
        assert_right(pretrained(tiny_gpt2.write(halves)), halves)


@pytest.mark.slow
def test_dropout_is_on_in_training_and_follows_the_seed():
    first, again, other = (pretrained(tiny_gpt2.write(), rngs=nnx.Rngs(seed)) for seed in (0, 0, 1))
    for model in (first, again, other):
        model.train()
    np.testing.assert_array_equal(outputs := call(first), call(again))
    assert not np.allclose(call(first), outputs) and not np.allclose(call(other), outputs)


def test_a_new_head_reads_the_last_real_token_and_can_be_reloaded():
    model = pretrained(tiny_gpt2.write(), classes=20)
    model.head.kernel[...] = model.tokens.embedding[...].T
    expected = [tiny_gpt2.logits(ids[real])[-1] for ids, real in zip(IDS[:3], MASK == 1, strict=False)]
    np.testing.assert_allclose(call(model)[:3], expected, atol=1e-4)
    save_ckpt(model, "tuned.safetensors")
    assert_same(load_ckpt(nnx.eval_shape(lambda: pretrained("tiny", classes=20)), "tuned.safetensors"), model)


def test_nothing_is_clamped():
    model = pretrained(tiny_gpt2.write())
    for bad in (20, -1):
        (ids := IDS.copy())[0, 0] = bad
        with pytest.raises(ValueError, match=f"input_ids must be from 0 to 19, got {bad}"):
            model(ids)
        assert np.isnan(call(model, ids)[0]).all() and np.isfinite(call(model, ids)[1:]).all()
    with pytest.raises(ValueError, match="at most 12 tokens, and input_ids has 13"):
        jax.eval_shape(model, np.zeros((1, 13), int))
    with pytest.raises(ValueError, match="attention_mask must have the shape"):
        model(IDS, MASK[0])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "model_type is 't5', and nnxfit supports only 'gpt2', 'llama', 'mistral'"),
        ({"activation_function": "mish"}, "activation_function is 'mish'"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is True"),
        ({"rope_theta": 1e4, "auto_map": {"AutoModel": "own.Model"}}, "does not know rope_theta, auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is {'bits': 4}"),
        ({"n_embd": "8"}, "n_embd is '8'"),
        ({"n_head": 3}, "must be divisible"),
        ({"n_layer": 10**9}, "1,000,000,000 blocks"),
        ({"n_layer": 2}, "h.1.attn.c_attn.weight is missing"),
        ({"vocab_size": 21}, r"wte.weight has the shape \(20, 8\), where the config gives \(21, 8\)"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        pretrained(tiny_gpt2.write(**config))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "type is 'yarn'"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2, "mscale": 1.0}}, "does not know mscale"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor is None"),
        ({"rope_interleaved": True}, "rope_interleaved is True"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"sliding_window": 8}, "does not know sliding_window"),
        ({"num_key_value_heads": 4}, r"k_proj.weight has the shape \(8, 16\), where the config gives \(16, 16\)"),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "linear_attention"]}, "layer_types must be"),
        ({"model_type": "qwen2"}, "q_proj.bias is missing"),
    ],
)
def test_a_llama_that_cannot_be_honoured_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        pretrained(tiny_llama.write(**config))


def test_weights_that_do_not_fit_are_refused_before_the_blocks_are_built(monkeypatch):
    built, build = [], _layers.Block.__init__
    monkeypatch.setattr(_layers.Block, "__init__", lambda *arguments: built.append(build(*arguments)))
    with pytest.raises(ValueError, match=r"h\.1\.attn\.c_attn\.weight is missing"):
        pretrained(tiny_gpt2.write(tiny_gpt2.arrays() | {f"t{i}": np.zeros(0) for i in range(200)}, n_layer=200))
    assert len(built) == 2


@pytest.mark.slow
def test_a_revision_pins_the_files_and_goes_into_an_adapter():
    name, commit = "sentence-transformers/all-MiniLM-L6-v2", None
    for _ in range(2):
        save_pretrained(add_lora(pretrained(name, revision=commit), rank=1, rngs=nnx.Rngs(0)), "adapter")
        config = json.loads(Path("adapter/adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == name and config["revision"] == (commit or config["revision"])
        commit = config["revision"]
        assert len(commit) == 40
    with pytest.raises(ValueError, match="only a model on the Hub has revisions"):
        pretrained("adapter", revision=commit)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"h.1.ln_1.bias": np.ones(8)}, "h.1.ln_1.bias is left over"),
        ({"transformer.ln_f.bias": np.ones(8)}, "ln_f.bias is left over"),
        ({"ln_f.bias": np.ones(8, np.int8)}, "ln_f.bias is int8"),
        ({"lm_head.weight": np.ones((20, 8))}, "lm_head differs from wte"),
    ],
)
def test_weights_that_do_not_belong_are_refused(extra, message):
    with pytest.raises(ValueError, match=message):
        pretrained(tiny_gpt2.write(tiny_gpt2.arrays() | extra))


@pytest.mark.parametrize("name", ["../model.safetensors", "/tiny/model.safetensors", "..\\a.safetensors", "a.bin", 3])
def test_an_index_may_name_only_its_own_folder(name):
    with pytest.raises(ValueError, match="files in its own folder"):
        pretrained(split_up(tiny_gpt2.write(), extra=name))


def test_missing_and_damaged_files_are_named(monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"lost\.safetensors is missing"):
        pretrained(split_up(tiny_gpt2.write(folder="split"), extra="lost.safetensors"))
    file = Path(tiny_gpt2.write(), "model.safetensors")
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=r"nnxfit\[pretrained\]"):
        patch.setitem(sys.modules, "safetensors", None)
        pretrained("tiny")
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        pretrained("tiny")
    file.rename("tiny/pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="never reads pickles"):
        pretrained("tiny")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        pretrained(".")
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        pretrained("./typo")


@pytest.mark.slow
def test_without_a_network_the_cache_serves_and_anything_else_is_explained(tmp_path):
    cached = tmp_path / "models--some--tiny"
    (cached / "snapshots").mkdir(parents=True)
    split_up(tiny_gpt2.write(folder=cached / "snapshots" / ("a" * 40)))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    script = """if True:
        from nnxfit.models import pretrained
        print(type(pretrained("some/tiny")).__name__)
        try:
            pretrained("some/other")
        except ConnectionError as error:
            print(error)
    """
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        output = python("-c", script, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1", HF_ENDPOINT=endpoint)
    assert "GPT2" in output and "config.json of some/other: it is not in the cache" in output


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_gpt2_carries_its_task_and_leaves_shifted_labels_as_they_are():
    model, texts = pretrained(tiny_gpt2.write()), [ids[real] for ids, real in zip(IDS[:3], MASK == 1, strict=False)]
    expected = numpy_scores(np.vstack([tiny_gpt2.logits(ids)[:-1] for ids in texts]), np.hstack([t[1:] for t in texts]))
    data = {"input_ids": IDS, "attention_mask": MASK}
    labels = np.where(MASK, IDS, -100)
    assert model.task == Task("next_token") and pretrained("tiny", classes=2).task == Task("classes")
    for each in (data, data | {"labels": labels}, data | {"labels": np.roll(labels, -1, 1)[:, :5]}):
        each = {name: array[:, : each.get("labels", IDS).shape[1]] for name, array in each.items()}
        assert evaluate(model, each) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_block_may_be_changed_and_called_as_with_flaxs_attention():
    model, seen = pretrained(tiny_gpt2.write()), []
    (block,) = model.blocks
    block.attention.attention_fn = lambda *x, **named: seen.append(1) or nnx.dot_product_attention(*x, **named)
    assert_right(model)
    assert seen and jax.eval_shape(block, np.zeros((1, 3, 8), np.float32), np.tri(3, dtype=bool)).shape == (1, 3, 8)
    model.head, model.classes = nnx.data(nnx.Linear(8, 3, rngs=nnx.Rngs(0))), 3
    assert jax.eval_shape(model, IDS).shape == (4, 3)


@pytest.mark.slow
def test_positions_that_start_again_mark_a_new_example():
    model = pretrained(tiny_llama.write())
    packed = nnx.jit(lambda model: model(IDS[:2].reshape(1, 12), position_ids=np.arange(12)[None] % 6))(model)
    np.testing.assert_allclose(packed.reshape(2, 6, -1), call(model, IDS[:2], None), atol=1e-5)


def test_padding_on_the_left_sees_no_later_token():
    model, changed = pretrained(tiny_gpt2.write()), np.where(np.arange(6) == 5, (IDS + 1) % 20, IDS)
    np.testing.assert_array_equal(call(model)[:, :5], call(model, changed)[:, :5])

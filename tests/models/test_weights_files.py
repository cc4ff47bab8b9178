"""Safetensors in and out, parts of models, and ports from PyTorch."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import Net, assert_same, initializer, linear, weights
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from nnxfit import load_ckpt, save_ckpt
from nnxfit._base import files

FILE = "model.safetensors"


def randoms(shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def test_a_file_is_real_safetensors_and_holds_the_whole_state():
    save_ckpt(model := Net(stateful=True, param_dtype=jnp.bfloat16), FILE)
    np.testing.assert_array_equal(load_file(FILE)["head.kernel"], model.head.kernel[...], strict=True)
    assert_same(load_ckpt(nnx.eval_shape(lambda: Net(seed=1, stateful=True, param_dtype=jnp.bfloat16)), FILE), model)
    Path("other").touch()
    assert Path(FILE).stat().st_mode == Path("other").stat().st_mode and len(list(Path().iterdir())) == 2
    with pytest.raises(ValueError, match="head/kernel is bfloat16 in the checkpoint and float32 in the model"):
        load_ckpt(Net(stateful=True), FILE)


def test_odd_names_and_arrays_come_back():
    def build(scale):
        arrays = {"a.b": np.arange(6.0).reshape(2, 3).T, "a%2Eb": np.float32(3), "a/b": np.zeros((0, 2)), "c": 2.5}
        return nnx.Dict({name: nnx.Param(np.float32(array) * scale) for name, array in arrays.items()})

    save_ckpt(build(1), FILE)
    assert_same(load_ckpt(build(0), FILE), build(1))


@pytest.mark.parametrize("path", [FILE, "folder"])
def test_only_saves_a_part_and_the_rest_stays(path):
    save_ckpt(saved := Net(seed=5), path, only=nnx.PathContains("head"))
    model = load_ckpt(Net(), path)
    assert_same(model.head, saved.head)
    assert_same(model.hidden, Net().hidden)
    with pytest.raises(ValueError, match="hidden/kernel is only in the model"):
        load_ckpt(Net(), path, only=nnx.PathContains("hidden"))
    with pytest.raises(ValueError, match="would stay without values"):
        load_ckpt(nnx.eval_shape(Net), path)
    with pytest.raises(ValueError, match="matches nothing"):
        save_ckpt(saved, path, only=nnx.LoRAParam)


def test_a_damaged_file_is_refused_and_changes_nothing():
    save_ckpt(Net(seed=5), FILE, only=nnx.PathContains("head"))
    whole, model = Path(FILE).read_bytes(), Net()
    save_file({"head.bias": load_file(FILE)["head.bias"]}, "less.safetensors", safe_open(FILE, "np").metadata())
    with pytest.raises(ValueError, match="head/kernel is only in the model"):
        load_ckpt(model, "less.safetensors")
    for length in (0, 5, 60, len(whole) - 1):
        Path(FILE).write_bytes(whole[:length])
        with pytest.raises(ValueError, match="is truncated"):
            load_ckpt(model, FILE, missing_ok=True)
    Path(FILE).write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(ValueError, match="has changed since nnxfit saved it"):
        load_ckpt(model, FILE)
    assert_same(model, Net())


@pytest.mark.parametrize("path", [FILE, "folder"])
def test_a_save_deletes_what_a_killed_save_to_that_path_has_left(path):
    own, other = files.draft_beside(Path(path)), files.draft_beside(Path("other"))
    own.touch() if path == FILE else (own / path).mkdir(parents=True)
    other.touch()
    save_ckpt(Net(), path)
    assert set(Path().iterdir()) == {Path(path), other}


def test_an_index_joins_files():
    save_ckpt(saved := Net(seed=5), FILE)
    places = {name: f"{name}.safetensors" for name in load_file(FILE)}
    for name, array in load_file(FILE).items():
        save_file({name: array}, places[name])
    Path(index := f"{FILE}.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(load_ckpt(Net(), index), saved)


@pytest.mark.parametrize("path", [FILE, "folder"])
def test_rename_moves_our_own_layers_and_transposes_nothing(path):
    save_ckpt(nnx.Dict(old=(saved := linear(3, 3, seed=5)), extra=linear()), path)
    assert_same(load_ckpt(nnx.Dict(new=linear(3, 3)), path, rename={"old": "new", "extra": None}).new, saved)


def test_a_square_kernel_from_pytorch_is_transposed(capsys):
    save_file(saved := randoms({"fc.weight": (3, 3), "fc.bias": 3}), FILE)
    for rename in ({"fc": "0"}, {"fc.weight": "0/kernel", "fc.bias": "0.bias"}, lambda name: name.replace("fc", "0")):
        model = load_ckpt(nnx.List([linear(3, 3)]), FILE, rename=rename)
        np.testing.assert_array_equal(model[0].kernel[...], saved["fc.weight"].T)
        assert "Transposed 1 kernel" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("square", "other", "metadata"),
    [("weight", "weight", None), ("w", "w", None), ("kernel", "kernel", {"format": "pt"})],
)
def test_a_square_kernel_of_unknown_layout_needs_a_decision(square, other, metadata):
    """The first is GPT-2's case: its `weight` is stored as (inputs, outputs)."""
    save_file(saved := randoms({f"a.{square}": (3, 3), f"b.{other}": (3, 5)}), FILE, metadata)
    model = nnx.Dict(a=linear(3, 3, use_bias=False), b=linear(3, 5, use_bias=False))
    with pytest.raises(ValueError, match=f"whether to transpose a.{square}:"):
        load_ckpt(model, FILE, rename={f"a.{square}": "a.kernel", f"b.{other}": "b.kernel"})
    load_ckpt(model, FILE, rename={f"a.{square}": ("a.kernel", np.asarray), f"b.{other}": "b.kernel"})
    assert_same(weights(model), weights(nnx.Dict({n[0]: nnx.Dict(kernel=nnx.Param(x)) for n, x in saved.items()})))


def test_a_square_kernel_that_attention_splits_into_heads_needs_a_decision_too():
    save_file(saved := randoms({"a.weight": (4, 4), "b.weight": (4, 5)}), FILE)
    heads = nnx.LinearGeneral((2, 2), 4, axis=(-2, -1), use_bias=False, rngs=nnx.Rngs(0))
    model = nnx.Dict(a=heads, b=linear(4, 5, use_bias=False))
    with pytest.raises(ValueError, match=r"whether to transpose a\.weight:"):
        load_ckpt(model, FILE)
    load_ckpt(model, FILE, rename={"a.weight": ("a.kernel", np.asarray)})
    np.testing.assert_array_equal(model.a.kernel[...], saved["a.weight"].reshape(2, 2, 4))


def test_all_mismatches_are_listed_at_once():
    save_file(randoms({f"{i}.weight": (4, 9) for i in range(6)} | {"fc.weight": (2, 2)}), FILE)
    with pytest.raises(ValueError) as caught:
        load_ckpt(nnx.List([linear(3, 4) for _ in range(6)]), FILE, rename={"fc": "head"})
    for part in ("5/kernel is (4, 9) in the checkpoint", "5/bias is only in the model", "(renamed from fc.weight)"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"typo": "a"}, "'typo' match none of"),
        ({"b": "a"}, "Both .* would be loaded into a.bias"),
        ({"b": ("a", np.transpose)}, "use a whole name"),
        (lambda name: 3, "rename must give a name"),
        (["a"], "rename must be a dict or a function"),
    ],
)
def test_a_bad_rename_is_explained(rename, message):
    save_file(randoms({"a.bias": 3, "b.bias": 3}), FILE)
    with pytest.raises((ValueError, TypeError), match=message):
        load_ckpt(nnx.Dict(a=linear()), FILE, rename=rename)


def test_a_flattened_feature_map_gets_a_warning():
    save_file(randoms({"conv.weight": (4, 1, 3, 3), "fc.weight": (2, 36)}), FILE)
    conv = nnx.Conv(1, 4, (3, 3), use_bias=False, kernel_init=initializer(0), rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match="fc.kernel seems to take a flattened feature map"):
        load_ckpt(nnx.Dict(conv=conv, fc=linear(36, 2, use_bias=False)), FILE)


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_each_kind_of_layer_gives_pytorchs_outputs():
    torch = pytest.importorskip("torch")
    nn, rngs = torch.nn, nnx.Rngs(0)
    torch.manual_seed(0)
    pairs = {  # every axis has 3 entries, so that no shape gives a layout away
        "linear": (nn.Linear(3, 3), nnx.Linear(3, 3, rngs=rngs)),
        "conv": (nn.Conv2d(3, 3, 3, padding=1), nnx.Conv(3, 3, (3, 3), rngs=rngs)),
        "up": (nn.ConvTranspose2d(3, 3, 3, 2), nnx.ConvTranspose(3, 3, (3, 3), 2, padding="VALID", rngs=rngs)),
        "up2": (
            nn.ConvTranspose2d(3, 3, 3, 2),
            nnx.ConvTranspose(3, 3, (3, 3), 2, padding="VALID", transpose_kernel=True, rngs=rngs),
        ),
        "batch": (nn.BatchNorm2d(3), nnx.BatchNorm(3, rngs=rngs)),
        "layer": (nn.LayerNorm(3), nnx.LayerNorm(3, epsilon=1e-5, rngs=rngs)),
        "embed": (nn.Embedding(3, 3), nnx.Embed(3, 3, rngs=rngs)),
        "attention": (nn.MultiheadAttention(4, 2), nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)),
    }
    theirs = nn.ModuleDict({name: pair[0] for name, pair in pairs.items()}).eval().requires_grad_(False)
    for array in theirs.state_dict().values():
        array.copy_(torch.rand(array.shape) + 0.2)
    pytest.importorskip("safetensors.torch").save_file(theirs.state_dict(), FILE)

    def thirds(leaf, shape):
        parts = enumerate(("query", "key", "value"))
        return [(f"attention.{n}.{leaf}", lambda x, i=i: np.split(x, 3)[i].T.reshape(shape)) for i, n in parts]

    rename = {"attention.in_proj_weight": thirds("kernel", (4, 2, 2)), "attention.in_proj_bias": thirds("bias", (2, 2))}
    ours = nnx.Dict({name: pair[1] for name, pair in pairs.items()})
    load_ckpt(ours, FILE, rename=rename | {"attention.out_proj": "attention.out"})
    x, ids, tokens = torch.randn(2, 3, 3, 3), torch.tensor([2, 0]), torch.randn(5, 4)
    for name in pairs:
        inputs = {"embed": ids, "attention": tokens}.get(name, x)
        if name in ("conv", "up", "up2", "batch"):
            expected = theirs[name](x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        else:
            expected = theirs[name](tokens, tokens, tokens)[0] if name == "attention" else theirs[name](inputs)
        np.testing.assert_allclose(ours[name](inputs.numpy()), expected, atol=1e-4, err_msg=name)

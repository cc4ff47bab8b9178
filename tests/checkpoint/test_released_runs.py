"""What earlier releases stored still resumes and loads. It holds private names, so a rename can fail these tests."""

import importlib
import json
import pickle
import pickletools
import pkgutil
import zipfile
from pathlib import Path

import pytest
from flax import nnx
from helpers import ROOT, assert_same, weights
from safetensors.numpy import load_file

from nnxfit import load_ckpt, load_run, save_ckpt
from nnxfit.models import add_lora, pretrained

FORMATS = ROOT / "tests/checkpoint/formats"
ARCHIVES = sorted(FORMATS.glob("release_*.zip"))

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:.*within rounding error and not bit for bit",
    "ignore:train_ds cannot seek",
)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def released(request, in_empty_folder, monkeypatch):
    """Unpacks what a release stored, and gives the module with the jobs that made it."""
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall()
    monkeypatch.syspath_prepend(FORMATS)
    return importlib.import_module("released")


def our_optimizer_parts(folder):
    """A resume compares these only under the same release of optax, so the test compares them itself."""
    (record,) = Path(folder).glob("*/run.json")
    return [part for part in json.loads(record.read_text())["identity"]["optimizer"] if part.startswith("nnxfit.")]


def assert_ends_the_same(resumed, unbroken):
    assert (resumed.status, resumed.step, resumed.epoch) == (unbroken.status, unbroken.step, unbroken.epoch)
    assert resumed.history == [pytest.approx(row, rel=1e-3, abs=1e-5) for row in unbroken.history]
    assert (resumed.best.metric, resumed.best.step) == (unbroken.best.metric, unbroken.best.step)
    assert_same((resumed.model, resumed.optimizer), (unbroken.model, unbroken.optimizer), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["actions", "killed", "unknown_length", "ema_and_constrain", "diagonal_fisher", "kronecker_fisher", "lora"]
)
def test_a_run_cut_short_resumes_and_ends_as_an_unbroken_one(released, name):
    stored, parts = load_run(name), our_optimizer_parts(name)
    resumed, unbroken = released.JOBS[name](name), released.JOBS[name]("unbroken")
    assert stored.step == released.CUT_AT and resumed.ckpt_dir == stored.ckpt_dir
    assert our_optimizer_parts("unbroken") == parts
    assert_ends_the_same(resumed, unbroken)


def test_a_run_that_stopped_early_trains_no_further(released):
    stored = load_run("ended")
    resumed = released.JOBS["ended"]("ended")
    assert (stored.status, stored.epoch) == ("stopped", 3)
    assert resumed.ckpt_dir == stored.ckpt_dir and resumed.history == stored.history
    assert_ends_the_same(resumed, released.JOBS["ended"]("unbroken"))


def test_an_adapter_file_loads_onto_its_base(released):
    loaded = weights(load_ckpt(released.adapted_gpt2(), "adapter.safetensors"), nnx.LoRAParam)
    stored = [array for name, array in load_file("adapter.safetensors").items() if not name.endswith("alpha")]
    assert len(loaded) == 8 and all(array.any() for array in loaded.values())
    assert {array.tobytes() for array in loaded.values()} == {array.tobytes() for array in stored}


@pytest.mark.parametrize("family", ["gpt2", "bert", "resnet"])
def test_a_pretrained_family_keeps_the_paths_of_its_weights(released, family):
    model = pretrained(family, classes=3)
    save_ckpt(model, "now.safetensors")
    assert load_file("now.safetensors").keys() == load_file(f"{family}.safetensors").keys()
    before = weights(model)
    assert_same(load_ckpt(model, f"{family}.safetensors"), before, 1e-6)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [(nnx.Linear, (2, 2)), (nnx.LinearGeneral, (2, 2)), (nnx.Conv, (2, 2, 1))],
    ids=["Linear", "LinearGeneral", "Conv"],
)
def test_pickles_name_adapted_layers_as_they_did(kind, sizes):
    layer = add_lora(kind(*sizes, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)), rank=1, rngs=nnx.Rngs(0))
    # Pickling looks the class up under this name, so it also shows that an old pickle would find it.
    strings = [argument for _, argument, _ in pickletools.genops(pickle.dumps(layer)) if isinstance(argument, str)]
    assert strings[:2] == ["nnxfit.models._lora", f"Adapted{kind.__name__}"]


@pytest.mark.parametrize("name", ["_transformers:Block", "_transformers:GPT2", "_resnet:Block", "_wide_resnet:_Block"])
def test_the_blocks_that_old_pickles_name_can_be_found(name):
    assert issubclass(pkgutil.resolve_name(f"nnxfit.models.{name}"), nnx.Module)


def test_the_archives_hold_no_path_of_a_machine():
    assert ARCHIVES
    for path in ARCHIVES:
        with zipfile.ZipFile(path) as archive:
            contents = b"".join(map(archive.read, archive.namelist()))
        assert not [root for root in (b"/tmp/", b"/home/", b"/root/", b"/Users/", b"/work/") if root in contents]

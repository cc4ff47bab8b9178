"""What is saved comes back as it was, and a save that fails says so."""

import contextlib
import errno
import resource
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import assert_same, linear
from safetensors.numpy import save_file

from nnxfit import export, load_ckpt, save_ckpt, sweep
from nnxfit._store import writer
from nnxfit._store.shards import Copier
from nnxfit.privacy import _shadows

NAMES = ["model", "model.safetensors"]
WIDE = {
    "int64": np.array([-(2**62) - 1, 3]),
    "uint64": np.array([2**64 - 1], np.uint64),
    "float64": np.full((40, 40), 0.1),
    "scalar": np.float64(1e300),
    "empty": np.zeros((0, 2), np.int64),
    "swapped": np.array([2**40], ">i8"),
}


def holding(arrays, kind=nnx.Variable):
    return nnx.Dict({name: kind(array) for name, array in arrays.items()})


def assert_holds(model, arrays):
    for name, array in arrays.items():
        found = model[name].get_value()
        assert (found.dtype.name, found.tolist()) == (array.dtype.name, array.tolist()), name


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", [nnx.Variable, nnx.Param])
@pytest.mark.parametrize("blank", [np.zeros_like, lambda x: jax.eval_shape(lambda: jnp.zeros(x.shape, x.dtype.name))])
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_every_dtype_comes_back_as_it_was_saved(name, kind, blank):
    narrow = ["bool", "int8", "uint16", "int32", "float16", "bfloat16", "float32", "complex64"]
    arrays = WIDE | {dtype: np.arange(3).astype(jnp.dtype(dtype)) for dtype in narrow}
    arrays |= {"complex128": np.array([0.1 + 0.2j])} if name == "model" else {}
    save_ckpt(holding(arrays, kind), name)
    assert_holds(load_ckpt(holding(jax.tree.map(blank, arrays), kind), name), arrays)


@pytest.mark.parametrize("name", NAMES)
def test_a_large_python_integer_comes_back(name):
    save_ckpt(holding({"tokens": 3 * 10**9}), name)
    assert load_ckpt(holding({"tokens": 0}), name).tokens.get_value() == 3 * 10**9


@pytest.mark.parametrize("name", NAMES)
def test_a_narrow_save_still_loads_into_a_wide_model(name):
    save_ckpt(holding(saved := {"w": np.ones(2, np.float32)}, nnx.Param), name)
    assert_holds(load_ckpt(holding({"w": np.zeros(2)}, nnx.Param), name), saved)


@pytest.mark.parametrize("source", ["orbax", "other.safetensors", "ours"])
def test_an_integer_is_never_wrapped_to_fit_the_model(source):
    def on_a_device():
        return holding({"n": jax.device_put(np.zeros(1, np.int32), jax.devices()[0])})

    for value in (7, 2**40):
        arrays, path = {"n": np.array([value])}, Path(f"{value}-{source}").absolute()
        if source == "orbax":
            ocp.PyTreeCheckpointer().save(path, arrays)
        else:
            save_ckpt(holding(arrays), path) if source == "ours" else save_file(arrays, path)
        assert_holds(load_ckpt(holding({"n": np.zeros(1, np.int64)}), path), arrays)
        with pytest.raises(ValueError, match="n is int64") if value > 7 else contextlib.nullcontext():
            assert_holds(load_ckpt(on_a_device(), path), {"n": np.array([7], np.int32)})


@contextlib.contextmanager
def no_room_past(size):
    """As on a full disk, the system refuses the write."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG


@pytest.mark.parametrize("name", NAMES)
def test_a_failed_save_is_an_os_error_and_leaves_the_earlier_one(name):
    earlier, later = linear(512, 512), linear(512, 512, seed=1)
    save_ckpt(earlier, name)
    with no_room_past(2**19):
        save_ckpt(later, name)
    assert_same(load_ckpt(later, name), earlier)
    assert [path.name for path in Path().iterdir()] == [name]


def test_the_other_functions_that_save_fail_with_an_os_error():
    model = linear(512, 512)
    with no_room_past(2**19):
        export(model, "model.jax", np.ones((2, 512), np.float32))
    with no_room_past(2**19):
        _shadows._save(Path("mask.npy"), np.ones(2**20, bool))
    with no_room_past(8):
        sweep(print, {"lr": [1]})
    assert not [path for path in Path().rglob("*") if path.is_file()]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_save_leaves_no_copy_on_the_host_in_the_models_arrays(is_frozen):
    array = jax.device_put(np.ones(8192, jnp.int4))  # on the CPU, only a packed type is copied to be read
    tree = Copier([array] * is_frozen).copy({("w",): array}, step=1)
    writer.write(Path("model").absolute(), tree, {"kind": "model", "step": 1}, earlier=[])
    assert array._npy_value is None
    assert np.asarray(array) is array._npy_value

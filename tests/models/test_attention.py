"""`attention` against NumPy and JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnxfit._compiler import jaxprs
from nnxfit.models import _attention, attention


def in_numpy(query, key, value, seen):
    key, value = (np.repeat(x, query.shape[2] // x.shape[2], 2).astype(np.float64) for x in (key, value))
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(query.shape[-1])) * seen
    return np.einsum("bhqk,bkhd->bqhd", weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300), value)


def drawn(seed, length, keys=None, heads=4, key_heads=2):
    random = np.random.default_rng(seed)
    shapes = [(2, length, heads, 4), *[(2, keys or length, key_heads, 4)] * 2]
    return [random.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("length", "keys", "key_heads", "causal", "has_segments", "mask_shape"),
    [
        (300, 300, 2, True, True, (2, 1, 1, 300)),
        (130, 7, 1, True, False, (2, 4, 130, 7)),
        (5, 9, 4, False, False, (5, 1)),
        (9, 9, 2, False, True, None),
    ],
)
def test_the_outputs_are_numpys_and_a_query_that_sees_nothing_gives_zeros(
    length, keys, key_heads, causal, has_segments, mask_shape
):
    inputs, random = drawn(0, length, keys, key_heads=key_heads), np.random.default_rng(1)
    segments = np.sort(random.integers(4, size=(2, length))) if has_segments else None
    mask = mask_shape and random.random(mask_shape) < 0.5
    seen = np.tri(length, keys, dtype=bool) if causal else np.ones((length, keys), bool)
    seen = seen & (True if segments is None else segments[:, None, :, None] == segments[:, None, None])
    expected = in_numpy(*inputs, seen & (True if mask is None else mask))
    found = jax.jit(lambda *x: attention(*x, causal=causal, segments=segments, mask=mask))(*inputs)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert mask is None or (expected == 0).any()


@pytest.mark.slow
def test_derivatives_in_both_directions_are_those_of_jaxs_attention():
    inputs, tangents = drawn(0, 140), drawn(1, 140)

    def derivatives(function):
        return jax.vjp(function, *inputs)[1](tangents[0]), jax.jvp(function, inputs, tangents)[1]

    found = jax.jit(lambda: derivatives(lambda *x: attention(*x, causal=True)))()
    expected = jax.jit(lambda: derivatives(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True)))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), found, expected)


def test_a_causal_mask_or_a_window_skips_the_blocks_that_it_rules_out():
    def work(**options):
        x = jax.ShapeDtypeStruct((1, 2, 1024, 32), np.float32)
        return jaxprs.work(jax.make_jaxpr(lambda x: _attention.attend(x, x, x, _attention.Visible(**options)))(x))

    assert work(causal=True) < 0.65 * work() and work(causal=True, window=100) < 0.3 * work()


def test_the_path_to_the_fused_kernel_gives_the_same():
    """Only the call to cuDNN itself is left out, which needs a GPU."""
    inputs, places = [x.swapaxes(1, 2) for x in drawn(0, 300)], np.arange(600).reshape(2, 300)
    visible = _attention.Visible(True, 140, places // 200, (places % 300 > 2)[:, None, None])
    found, expected = jax.jit(lambda *x: (_attention.fused(*x, visible, "xla"), _attention.attend(*x, visible)))(
        *inputs
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_bfloat16_stays_bfloat16():
    inputs = [x.astype(jnp.bfloat16) for x in drawn(0, 9)]
    found = jax.jit(attention)(*inputs)
    assert found.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(found), in_numpy(*map(np.float32, inputs), True), atol=0.03)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (((2, 5, 4, 8), (2, 5, 3, 8)), {}, "4 heads must be a multiple of the key's 3"),
        (((5, 8), (5, 8)), {}, r"\(batch, length, heads, width\)"),
        (((2, 5, 4, 8),) * 2, {"mask": np.ones((2, 5), bool)}, r"mask\[:, None, None, :\]"),
        (((2, 5, 4, 8),) * 2, {"mask": np.zeros((5, 5))}, "must be boolean"),
        (((2, 5, 4, 8), (2, 6, 4, 8)), {"segments": np.ones((2, 5), int)}, "a number for each position"),
    ],
)
def test_mistakes_are_named(shapes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention(np.zeros(shapes[0]), np.zeros(shapes[1]), np.zeros(shapes[1]), **options)

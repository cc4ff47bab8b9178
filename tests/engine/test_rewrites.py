"""What the engine does to a traced program changes none of its results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Net, assert_same, bare_fit, blobs, compilations, in_batches, plain_loop

import nnxfit
from nnxfit._compiler import convolutions, jaxprs, rewrites

CONVOLUTIONS = [
    "_transposed_kernel_gradient",
    "_in_pairs",
    "_as_product",
    "_pointwise_kernel_gradient",
    "_depthwise",
    "_depthwise_kernel_gradient",
]


def rewritten(fn, one_device=True):
    return jaxprs.transformed(fn, functools.partial(rewrites.for_cpu, one_device=one_device))


def both_gradients(fn, *arrays, one_device=True, changed=True):
    """XLA's own, and the rewritten ones from inside a loop."""
    gradient = jax.grad(lambda *xs: jnp.sin(fn(*xs)).sum(), range(len(arrays)))

    def looped(*xs):
        return jax.lax.map(lambda x: gradient(*x), [x[None] for x in xs])

    faster = rewritten(looped, one_device)
    assert not changed or str(jax.make_jaxpr(faster)(*arrays)) != str(jax.make_jaxpr(looped)(*arrays))
    return jax.jit(gradient)(*arrays), [g[0] for g in jax.jit(faster)(*arrays)]


def watch(monkeypatch, form):
    """A list that is not empty once this rewrite has been used."""
    module, used = convolutions if hasattr(convolutions, form) else rewrites, []
    own = getattr(module, form)
    monkeypatch.setattr(module, form, lambda *arguments: used.append(form) or own(*arguments))
    return used


def seeds(count, quick=(), slow=()):
    """The other seeds below `count` run before a release."""
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(slow, pytest.mark.slow)
    return [pytest.param(seed, marks=marks.get(seed, pytest.mark.release)) for seed in range(count)]


# The slow seeds have each rank, several devices, groups and a dilated input.
@pytest.mark.parametrize("seed", seeds(16, slow=(0, 3, 4, 6, 15)))
def test_convolution_gradients(seed):
    random, rank, groups = np.random.default_rng(seed), 1 + seed % 2 + (seed == 15), 1 + (seed % 5 == 4)

    def draw(low, high):
        return tuple(random.integers(low, high, rank).tolist())

    settings = {
        "window_strides": draw(1, 3),
        "padding": list(zip(draw(-1, 3), draw(0, 3), strict=True)),
        "rhs_dilation": draw(1, 3),
    }
    settings |= {"lhs_dilation": draw(2, 3) if seed % 7 == 6 else None, "feature_group_count": groups}
    image = random.standard_normal((7, 2 * groups, *draw(9, 13))).astype(np.float32)
    kernel = random.standard_normal((4, 2, *draw(1, 4))).astype(np.float32) / 4
    convolve = functools.partial(jax.lax.conv_general_dilated, **settings)
    for expected, found in zip(*both_gradients(convolve, image, kernel, one_device=seed != 3), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.lower_bounds
@pytest.mark.parametrize("seed", seeds(8, quick=(0, 1), slow=(5,)))
@pytest.mark.parametrize("form", CONVOLUTIONS)
def test_each_form_of_a_convolution_is_used_and_equals_xlas(form, seed, monkeypatch):
    random, rank, used = np.random.default_rng(seed), 1 + seed % 3, watch(monkeypatch, form)

    def draw(low, high):
        return tuple(random.integers(low, high, rank).tolist())

    settings = {"window_strides": (1,) * rank, "padding": list(zip(draw(-1, 4), draw(-1, 4), strict=True))}
    size, window, channels = draw(7, 10), draw(1, 4), (4, 3)
    if form == "_transposed_kernel_gradient":
        settings["lhs_dilation"], size = (*draw(1, 4)[1:], 2 + seed // 4), (*size[1:], 30)
        window = (*window[1:], 2 + seed % 3)
    elif form == "_pointwise_kernel_gradient":
        settings["window_strides"], size, window = draw(1, 3), (*size[1:], 104), (1,) * rank
    elif form == "_in_pairs":
        settings["padding"][-1], size, window = (seed % 3, 2 - seed % 3), (*size[1:], 8), (*window[1:], 3)
    elif form == "_as_product":
        settings = {
            "window_strides": draw(1, 3),
            "rhs_dilation": draw(1, 3),
            "padding": [(seed % 4, 6 - seed % 4)] * rank,
        }
        size, window = draw(1, 3), (3 + seed % 2, 3, 3)[:rank]
    else:
        settings |= {"window_strides": draw(1, 3), "rhs_dilation": draw(1, 3), "feature_group_count": 3}
        channels = (3, 1)
    image, kernel = (random.standard_normal(shape, np.float32) / 2 for shape in ((2, 3, *size), (*channels, *window)))
    convolve = functools.partial(jax.lax.conv_general_dilated, **settings)
    for expected, found in zip(*both_gradients(convolve, image, kernel), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4, rtol=1e-4)
    assert used


@pytest.mark.lower_bounds
@pytest.mark.parametrize(("inputs", "kernel"), [((3, 4, 5), (5, 6)), ((2, 3, 4, 5), (5, 2, 3)), ((3, 0, 5), (5, 6))])
def test_gradients_of_a_dense_layer_over_tokens(inputs, kernel):
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in (inputs, kernel)]
    for expected, found in zip(*both_gradients(lambda x, w: jnp.tensordot(x, w, 1), *arrays), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.lower_bounds
@pytest.mark.parametrize(
    ("shape", "window"), [((2, 6, 6, 3), (2, 2)), ((2, 7, 5, 1), (2, 2)), ((2, 9, 4, 2), (3, 1)), ((3, 9, 2), (4,))]
)
def test_max_pool_gradients_with_ties(shape, window):
    image = np.random.default_rng(0).integers(3, size=shape).astype(np.float32)
    np.testing.assert_array_equal(*both_gradients(lambda x: nnx.max_pool(x, window, window), image))


@pytest.mark.lower_bounds
@pytest.mark.parametrize("seed", seeds(16, quick=range(6)))
def test_mean_pools_and_their_gradients(seed):
    random = np.random.default_rng(seed)
    window = tuple(random.integers(1, 4, size=1 + seed % 2).tolist())
    strides = window if seed % 4 else tuple(random.integers(1, 4, size=len(window)).tolist())
    image = random.standard_normal((2, *random.integers(3, 9, size=len(window)), 3), np.float32)
    padding = "VALID" if seed % 5 else "SAME"
    tiles = strides == window and padding == "VALID"
    gradients = both_gradients(lambda x: nnx.avg_pool(x, window, strides, padding), image, changed=tiles)
    np.testing.assert_allclose(*gradients, atol=1e-5)


@pytest.mark.lower_bounds
@pytest.mark.parametrize("value", [1.0, np.nan, np.inf])
def test_one_row_times_a_large_kernel(value):
    row, kernel = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((1, 1, 64), (64, 1024)))
    kernel[40, 7] = value
    faster = jaxprs.transformed(jnp.dot, functools.partial(jaxprs.rewrite, rule=rewrites.one_row_form))
    assert "_in_halves" in str(jax.make_jaxpr(faster)(row, kernel))
    np.testing.assert_allclose(faster(row, kernel), row @ kernel, atol=1e-4)


def test_a_window_over_padding_that_is_not_zero():
    def slide(x):
        return jax.lax.reduce_window(jax.lax.pad(x, 10.0, [(1, 2, 1)]), 0.0, jax.lax.add, (2,), (1,), "VALID")

    faster = rewritten(slide)
    assert "_sum_pool_gradient" in str(jax.make_jaxpr(faster)(jnp.ones(2)))
    assert faster(jnp.array([1.0, 2.0])).tolist() == [11, 11, 12, 12, 20]


@pytest.mark.lower_bounds
@pytest.mark.parametrize(("shape", "groups"), [((2, 5, 4, 12), 3), ((3, 9, 8), 2)])
def test_group_norm_and_its_gradient(shape, groups, monkeypatch):
    used, norm = watch(monkeypatch, "_sum_in_two_stages"), nnx.GroupNorm(shape[-1], groups, rngs=nnx.Rngs(0))
    image = np.random.default_rng(0).standard_normal(shape, np.float32)
    np.testing.assert_allclose(*both_gradients(norm, image), atol=1e-5)
    assert used


def convolution(**settings):
    settings = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": ("NHWC", "HWIO", "NHWC")} | settings
    return functools.partial(jax.lax.conv_general_dilated, **settings)


IMAGE, KERNEL = (2, 8, 8, 4), (3, 3, 4, 2)
DEPTHWISE = convolution(feature_group_count=4), IMAGE, (3, 3, 1, 4)
MEAN_POOL = functools.partial(nnx.avg_pool, window_shape=(2, 2), strides=(2, 2)), IMAGE
OPERATIONS = {
    "_in_order": (convolution(), IMAGE, (3, 3, 4, 17)),
    "_transposed_kernel_gradient": (convolution(lhs_dilation=(2, 2), padding=[(2, 1)] * 2), IMAGE, KERNEL),
    "_in_pairs": (convolution(), IMAGE, KERNEL),
    "_as_product": (convolution(), (2, 2, 2, 4), KERNEL),
    "_pointwise_kernel_gradient": (convolution(), IMAGE, (1, 1, 4, 2)),
    "_depthwise": DEPTHWISE,
    "_depthwise_kernel_gradient": DEPTHWISE,
    "_dense_kernel_gradient": (jnp.dot, IMAGE, (4, 3)),
    "_sum_in_two_stages": (lambda x: x.sum((1, 3)), IMAGE),
    "_max_pool_gradient": (functools.partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2)), IMAGE),
    "_sum_pool": MEAN_POOL,
    "_sum_pool_gradient": MEAN_POOL,
}


@pytest.mark.lower_bounds
@pytest.mark.parametrize("form", OPERATIONS)
def test_nan_and_infinity_reach_what_they_reach_in_the_plain_operation(form, monkeypatch):
    (operation, *shapes), random, used = OPERATIONS[form], np.random.default_rng(0), watch(monkeypatch, form)
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]

    def gradients(*xs):
        return jax.grad(lambda *xs: jnp.square(operation(*xs)).sum(), range(len(xs)))(*xs)

    plain, faster = (
        [jax.jit(change(each)) for each in (operation, gradients)] for change in (lambda fn: fn, rewritten)
    )
    for value in (np.nan, np.inf, -np.inf):
        for place in random.integers(arrays[0].size, size=4):
            image = arrays[0].copy()
            image.flat[place] = value
            np.testing.assert_allclose(faster[0](image, *arrays[1:]), plain[0](image, *arrays[1:]), atol=1e-5)
            # A padded kernel's zeros may carry a NaN further in a gradient that has one anyway.
            for expected, found in zip(*(each[1](image, *arrays[1:]) for each in (plain, faster)), strict=True):
                assert np.isfinite(found).all() == np.isfinite(expected).all()
                both = np.isfinite(found) & np.isfinite(expected)
                np.testing.assert_allclose(found[both], expected[both], atol=1e-3, rtol=1e-4)
    assert used


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_runs_that_differ_in_numbers_share_a_program_and_get_their_own_results():
    batches = in_batches(blobs(48))

    def build(rate, decay, dropout, epochs):
        model = Net(stateful=True, width=13)
        model.dropout.rate = dropout
        return model, optax.adamw(nnxfit.lr_schedule(rate, 3, epochs, epochs / 3), b1=1 - rate, weight_decay=decay)

    for i, settings in enumerate([(0.1, 0.1, 0.1, 3), (0.02, 0.9, 0.5, 7), (0.3, 1e-3, 0.25, 5)]):
        (model, tx), (plain, _) = build(*settings), build(*settings)
        with compilations() as compiled:
            bare_fit(model, batches, None, tx, num_epochs=2)
        assert compiled.count("jit(nnxfit_steps)") == (i == 0)
        plain_loop(plain, tx, batches * 2)
        assert_same(model, plain, 2e-4)


@pytest.mark.slow
@pytest.mark.lower_bounds
def test_programs_that_differ_deep_inside_are_not_shared():
    x = np.ones((2, 3), np.float32)
    variants = [
        lambda k: lambda x: jax.lax.scan(lambda c, _: (c * k, None), x, length=1)[0],
        lambda k: jax.jit(lambda x: x * np.full(3, k, np.float32)),
        lambda k: lambda x: x * jnp.full(3, k),
        lambda k: lambda x: jax.pure_callback(lambda v: v * np.float32(k), jax.ShapeDtypeStruct(x.shape, x.dtype), x),
    ]
    for variant in variants:
        for k in (2.0, 3.0):
            model = nnx.Sequential(variant(k))
            assert nnxfit.evaluate(model, x, lambda m, batch: m(batch).mean()) == {"accuracy": k}
            np.testing.assert_array_equal(nnxfit.predict(model, x), k * x)

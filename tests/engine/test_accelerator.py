"""The form that the engine takes on a GPU or a TPU. It runs on the CPU too, and is lowered for the others."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ConvNet, Net, assert_same, bare_fit, blobs, compilations, in_batches, objective, plain_loop

from nnxfit import Callback, Period, gradient_step
from nnxfit._engine import cache
from nnxfit._engine.layout import Layout
from nnxfit._steps import token_loss
from nnxfit.data import _reader

DATA = in_batches(blobs(50), 8)


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(Layout, "on_cpu", property(lambda self: False, lambda self, value: None), raising=False)


@pytest.fixture
def lowered(monkeypatch):
    """The text of each of the engine's programs, for a GPU and for a TPU."""
    texts, lower = [], jax.stages.Traced.lower

    def for_all(traced, **options):
        if "nnxfit" in traced.fun_name:
            texts.extend(lower(traced, lowering_platforms=(name,)).as_text() for name in ("cuda", "tpu"))
        return lower(traced, **options)

    monkeypatch.setattr(jax.stages.Traced, "lower", for_all)
    monkeypatch.setattr(cache, "_programs", type(cache._programs)())
    return texts


@pytest.mark.lower_bounds
def test_training_and_scoring_have_no_loop(accelerator, lowered):
    bare_fit(ConvNet(), DATA[:3], DATA[:3], optax.sgd(0.1), num_epochs=1, steps_per_call=4)
    assert len(lowered) == 4 and not any("stablehlo.while" in text for text in lowered)


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_the_loop_over_microbatches_has_a_constant_bound(accelerator, lowered):
    step = gradient_step(objective, microbatches=4, compute_dtype=jnp.bfloat16)
    bare_fit(Net(), DATA[:3], None, optax.sgd(0.1), num_epochs=1, train_step=step)
    steps = [text for text in lowered if "nnxfit_steps" in text]
    assert len(steps) == 2
    for text in steps:
        (condition,) = re.findall(r"stablehlo\.while.*?cond \{(.*?)\} do", text, re.DOTALL)
        assert re.search(r"(%\w+) = stablehlo.constant dense<4>.*compare +LT, %\w+, \1\b", condition, re.DOTALL)


@pytest.mark.lower_bounds
def test_the_loss_in_parts_has_no_branch_and_is_the_loss_of_the_whole_logits(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    random = np.random.default_rng(0)
    arrays = random.standard_normal((2, 67, 4), np.float32), random.standard_normal((4, 5), np.float32)
    labels = np.where(np.arange(67) < 40, -100, random.integers(5, size=(2, 67)))  # so some parts have no label

    def in_parts(features, kernel):
        logits = token_loss.DeferredLogits(features, jax.tree_util.Partial(lambda kernel, x, part: x @ kernel, kernel))
        return token_loss.loss(logits, labels, None, 5).total, token_loss.scores(logits, labels, None, 5)[0].total

    def whole(features, kernel):
        total = optax.softmax_cross_entropy_with_integer_labels((features @ kernel)[:, 40:], labels[:, 40:]).sum()
        return total, total

    ours, plain = (jax.jit(jax.value_and_grad(each, (0, 1), has_aux=True)) for each in (in_parts, whole))
    assert not re.search(r"stablehlo\.(case|if|sort)", ours.lower(*arrays).as_text())
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5), ours(*arrays), plain(*arrays))


@pytest.mark.slow
def test_any_grouping_gives_the_same_bits_from_one_program_for_each_shape(accelerator):
    def train(**changes):
        return bare_fit(Net(stateful=True, width=7), DATA, DATA[:2], optax.adam(0.01), num_epochs=2, **changes)

    with compilations() as compiled:
        usual = train()
        others = [train(steps_per_call=1), train(steps_per_call=4, callbacks=Callback(id, every=Period(steps=3)))]
    assert compiled.count("jit(nnxfit_steps)") == 3  # two shapes to train on, and one to score
    for other in others:
        assert_same((other.model, other.optimizer), (usual.model, usual.optimizer))
        assert other.history == usual.history
    plain_loop(expected := Net(stateful=True, width=7), optax.adam(0.01), DATA * 2)
    assert_same(usual.model, expected, 1e-5)


@pytest.mark.slow
def test_batches_on_the_device_are_stacked_there(accelerator, monkeypatch):
    monkeypatch.setattr(_reader, "is_on_device", lambda value: isinstance(value, jax.Array))
    with compilations() as compiled:
        run = bare_fit(Net(), lambda: map(jax.device_put, DATA), None, optax.sgd(0.1), num_epochs=1)
    plain_loop(expected := Net(), optax.sgd(0.1), DATA)
    assert_same(run.model, expected, 1e-6)
    assert "jit(nnxfit_stack)" in compiled

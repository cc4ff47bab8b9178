"""The plain engine, `nnx.jit` with one step a call, and the fast one give the same runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    ConvNet,
    Crash,
    Net,
    assert_same,
    bare_fit,
    blobs,
    checkpoints,
    compilations,
    crash_at,
    cross_entropy,
    numpy_scores,
    objective,
    quiet_fit,
    scalars,
)

import nnxfit
from nnxfit import Best, Callback, Period, gradient_step, metrics, optim
from nnxfit._compiler import jaxprs, sharing

DATA, TEST = blobs(50), blobs(37, seed=1)


def with_metrics(model, batch, clock):
    noisy = model(batch[0] + 0.1 * jax.random.normal(clock.key, batch[0].shape))
    spread = metrics.tally(nnx.metrics.Welford(), values=noisy)
    return cross_entropy(noisy, batch[1]) * (1 + clock.progress), {"f1": metrics.macro_f1(noisy, batch[1]), "z": spread}


def halve(run):
    run.model.head.kernel[...] *= 0.5


JOBS = {
    "batch norm and dropout": lambda: {"model": Net(stateful=True)},
    "convolution": lambda: {"model": ConvNet()},
    "an objective in parts": lambda: {"model": Net(), "train_step": gradient_step(with_metrics, microbatches=2)},
    "an average and a callback": lambda: {
        "model": Net(),
        "optimizer": optax.chain(optax.sgd(0.1), optim.ema(0.5)),
        "callbacks": [Callback(halve, every=Period(steps=3))],
    },
}


def train(job, *callbacks, **changes):
    arguments = {"optimizer": optax.sgd(0.1, 0.9), "num_epochs": 2, "batch_size": 16, "best": Best("loss")} | JOBS[
        job
    ]()
    arguments["callbacks"] = [*arguments.get("callbacks", ()), *callbacks]
    return quiet_fit(train_ds=DATA, test_ds=TEST, resume=True, **arguments | changes)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_the_engines_agree_and_the_plain_one_resumes_bit_for_bit(job):
    fast = train(job, log_name="fast")
    with compilations() as compiled:
        plain = train(job, log_name="plain", engine="nnx.jit")
    assert "jit(nnxfit_steps)" not in compiled
    assert_same((plain.model, plain.optimizer), (fast.model, fast.optimizer), 1e-4)
    assert plain.history == [pytest.approx(row, rel=1e-4, abs=1e-6) for row in fast.history]
    assert checkpoints(plain.ckpt_dir) == checkpoints(fast.ckpt_dir)
    assert [step for step, _ in scalars(plain.log_dir)["test/loss"]] == [4, 8]

    with pytest.raises(Crash):
        train(job, crash_at(5), engine="nnx.jit")
    resumed = train(job, engine="nnx.jit")
    assert_same((resumed.model, resumed.optimizer), (plain.model, plain.optimizer))
    assert resumed.history == plain.history


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_a_run_resumes_on_the_other_engine_with_a_warning():
    job = "batch norm and dropout"
    with pytest.raises(Crash):
        train(job, crash_at(5))
    with pytest.warns(UserWarning, match="within rounding error"):
        resumed = train(job, engine="nnx.jit")
    assert resumed.history == [pytest.approx(row, rel=1e-4) for row in train(job, log_name="unbroken").history]


def test_a_mistake_shows_before_the_first_step():
    with pytest.raises(ValueError, match="No metric is named"):
        train("convolution", engine="nnx.jit", best=Best("acuracy"))
    with pytest.raises(ValueError, match="engine must be 'auto' or"):
        train("convolution", engine="fast")


@pytest.mark.slow
def test_debug_nans_lets_a_healthy_run_pass_and_names_the_operation_of_another():
    def ruined(model, batch, clock):
        return objective(model, batch, clock) + jnp.log(3.0 - clock.step)

    with jax.debug_nans():
        assert bare_fit(Net(), DATA, TEST, num_epochs=1).status == "finished"
        with pytest.raises(FloatingPointError, match="encountered in"):
            bare_fit(Net(), DATA, None, optax.sgd(0.1), batch_size=10, train_step=gradient_step(ruined))


@pytest.mark.slow
def test_a_jax_that_is_too_new_gets_the_plain_engine_and_no_look_inside(monkeypatch, capsys):
    expected = bare_fit(Net(), DATA, TEST, optax.sgd(0.1), cross_entropy, 2)
    monkeypatch.setattr(jaxprs, "_NEWEST_KNOWN", (0, 0, 0))
    monkeypatch.delenv("NNXFIT_TRUST_JAX", raising=False)
    for name in ("call", "rewrite", "work", "integers", "varies_smoothly"):
        monkeypatch.delattr(jaxprs, name)
    for name in ("lift_constants", "fingerprint"):
        monkeypatch.delattr(sharing, name)
    with pytest.warns(UserWarning, match="takes the slower engine='nnx.jit', since nnxfit does not know"):
        run = nnxfit.fit(Net(), DATA, TEST, optax.sgd(0.1), cross_entropy, 2)
    assert "engine      nnx.jit" in capsys.readouterr().out
    assert run.history == [pytest.approx(row, rel=1e-5) for row in expected.history]
    logits = nnxfit.predict(run.model, TEST)
    assert nnxfit.evaluate(run.model, TEST) == pytest.approx(numpy_scores(logits, TEST[1]))
    with pytest.warns(UserWarning, match="only sets JAX's default precision|slower engine"):
        half = bare_fit(
            Net(),
            DATA,
            None,
            optax.sgd(0.1),
            num_epochs=2,
            train_step=gradient_step(objective, compute_dtype=jnp.bfloat16),
        )
    assert_same(half.model, run.model, 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("partitionable", [True, False])
def test_a_program_is_not_shared_across_jaxs_settings(partitionable):
    def draw(model, batch):
        return {"draw": jax.random.uniform(jax.random.fold_in(jax.random.key(0), batch[1][0]), (8,)).mean()}

    for flag in (partitionable, not partitionable):
        with jax.threefry_partitionable(flag):
            np.testing.assert_allclose(nnxfit.evaluate(Net(), DATA, draw)["draw"], draw(None, DATA)["draw"], rtol=1e-6)

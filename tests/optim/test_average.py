import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Crash, Net, assert_same, bare_fit, blobs, crash_at, in_batches, numpy_scores, quiet_fit, weights

from nnxfit import Best, Callback, Period, evaluate, load_ckpt
from nnxfit.optim import averaged, ema

DATA = blobs(48)
BATCHES = in_batches(DATA)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("debias", "accumulate", "dtype"),
    [(True, 1, jnp.float32), (False, 1, jnp.float32), (True, 2, jnp.float32), (True, 1, jnp.bfloat16)],
)
def test_the_average_follows_the_recurrence_and_is_what_is_scored_and_kept(debias, accumulate, dtype):
    def wrap(tx):
        return optax.MultiSteps(tx, accumulate) if accumulate > 1 else tx

    model, path, decay = Net(param_dtype=dtype), [], 0.99
    start = np.asarray(model.head.kernel[...], np.float64)
    note = Callback(
        lambda run: path.append(np.asarray(run.model.head.kernel[...], np.float64)), every=Period(steps=accumulate)
    )
    run = quiet_fit(
        model,
        BATCHES,
        DATA,
        wrap(optax.chain(optax.sgd(0.3), ema(decay, debias))),
        num_epochs=4,
        best=Best("loss"),
        callbacks=[note],
    )
    expected = 0 * start if debias else start
    for kernel in path:
        expected = decay * expected + (1 - decay) * kernel
    expected /= 1 - decay ** len(path) if debias else 1

    average = averaged(model, run.optimizer)
    rounding = 2**-8 if dtype == jnp.bfloat16 else 1e-5
    np.testing.assert_allclose(np.asarray(average.head.kernel[...], np.float64), expected, rtol=rounding, atol=1e-6)
    assert run.best.step == 12 and run.best.value == pytest.approx(
        numpy_scores(average(DATA[0]), DATA[1])["loss"], rel=1e-5
    )
    assert_same(load_ckpt(Net(param_dtype=dtype)), average)
    assert_same(model, bare_fit(Net(param_dtype=dtype), BATCHES, None, wrap(optax.sgd(0.3)), num_epochs=4).model)


def test_schedule_free_is_scored_and_kept_at_its_evaluation_weights():
    model = Net()
    run = quiet_fit(model, BATCHES, DATA, optax.contrib.schedule_free_adamw(0.05), num_epochs=3, best=Best("loss"))
    expected = Net()
    nnx.update(
        expected,
        optax.contrib.schedule_free_eval_params(nnx.as_pure(run.optimizer.opt_state), nnx.as_pure(nnx.state(model))),
    )
    assert_same(load_ckpt(Net()), expected, 1e-6)
    assert run.best.value == evaluate(load_ckpt(Net()), DATA)["loss"] != evaluate(model, DATA)["loss"]


@pytest.mark.slow
def test_the_average_resumes_and_is_kept_without_a_test_set():
    def train(name, *callbacks):
        return quiet_fit(
            Net(stateful=True),
            BATCHES,
            None,
            optax.chain(optax.adam(0.1), ema(0.9)),
            num_epochs=3,
            log_name=name,
            resume=True,
            callbacks=callbacks,
        )

    with pytest.raises(Crash):
        train("a", crash_at(4))
    resumed, unbroken = train("a"), train("b")
    assert_same(load_ckpt(Net(stateful=True), resumed.ckpt_dir), weights(averaged(unbroken.model, unbroken.optimizer)))


@pytest.mark.parametrize("decay", [-0.1, 1, 999, np.nan])
def test_a_decay_outside_0_to_1(decay):
    with pytest.raises(ValueError, match="decay must be"):
        ema(decay)

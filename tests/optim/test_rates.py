"""The schedule, and the rate that is logged against the size of the update that was made."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import bare_fit

from nnxfit import Callback, gradient_step, lr_schedule
from nnxfit._compat.optax_parts import anatomy
from nnxfit.optim._rates import learning_rates

SCHEDULE = lr_schedule(0.1, steps_per_epoch=1, epochs=6, warmup=2)


@pytest.mark.parametrize("warmup", [0, 0.5, 3])
def test_the_schedule_is_linear_then_cosine(warmup):
    steps, rise = np.arange(81), warmup * 10
    cosine = 0.02 + 1.98 * (1 + np.cos(np.pi * (steps - rise) / (80 - rise))) / 2
    expected = np.where(steps < rise, 0.2 + 1.8 * steps / max(rise, 1), cosine)
    np.testing.assert_allclose(lr_schedule(2.0, 10, epochs=8, warmup=warmup)(steps), expected, rtol=1e-5)


def test_a_warmup_as_long_as_the_run_names_both():
    with pytest.raises(ValueError, match="warmup=5 and epochs=3"):
        lr_schedule(0.1, 10, epochs=3)


def observe(tx):
    """The gradient is always 1, so that SGD and Adam move a weight by exactly the rate."""
    model, values = nnx.Dict(a=nnx.Param(jnp.zeros(1)), b=nnx.Param(jnp.zeros(1))), [0.0]
    note = Callback(lambda run: values.append(float(run.model.a[0])), every=1)
    step = gradient_step(lambda model, batch, clock: model.a[0] + model.b[0])
    return bare_fit(model, np.zeros(1), None, tx, num_epochs=6, train_step=step, callbacks=[note]).history, -np.diff(
        values
    )


def by_name(**transforms):
    return optax.partition(transforms, lambda params: nnx.map_state(lambda path, _: path[0], nnx.as_pure(params)))


def only(name):
    return lambda params: nnx.map_state(lambda path, _: path[0] == name, nnx.as_pure(params))


@pytest.mark.lower_bounds
@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(0.3),
        optax.adam(SCHEDULE),
        optax.adam(optax.exponential_decay(0.1, 2, 0.5)),
        optax.sgd(lambda step: 3 * SCHEDULE(step + 1)),
        optax.chain(optax.clip_by_global_norm(9), optax.adam(SCHEDULE), optax.scale(0.5)),
        optax.chain(optax.scale(7), optax.scale_by_adam(), optax.scale_by_schedule(SCHEDULE), optax.scale(-1)),
        optax.chain(optax.scale(7), optax.adam(SCHEDULE)),
        optax.named_chain(("clip", optax.clip(9)), ("sgd", optax.sgd(SCHEDULE))),
        optax.MultiSteps(optax.sgd(SCHEDULE), 2),
        optax.apply_if_finite(optax.sgd(SCHEDULE), 1),
        optax.inject_hyperparams(optax.sgd)(SCHEDULE),
        by_name(a=optax.sgd(SCHEDULE), b=optax.set_to_zero()),
        by_name(a=optax.sgd(SCHEDULE), b=optax.sgd(5.0)),
        optax.inject_hyperparams(lambda eta: optax.chain(optax.sgd(eta), optax.scale(0.1)))(SCHEDULE),
        optax.chain(optax.scale(7), by_name(a=optax.adam(SCHEDULE), b=optax.sgd(5.0))),
        optax.chain(optax.sgd(SCHEDULE), optax.masked(optax.set_to_zero(), only("b"))),
    ],
)
def test_the_logged_rate_is_the_one_that_was_applied(tx):
    history, moves = observe(tx)
    rates = np.array([row.get("train/learning_rate", row.get("train/learning_rate/a")) for row in history], float)
    assert np.count_nonzero(moves) >= 3
    np.testing.assert_allclose(rates[moves != 0], moves[moves != 0], rtol=1e-3)


def test_no_rate_is_logged_where_a_part_is_unknown():
    own = optax.GradientTransformation(
        lambda params: (), lambda updates, state, params: (optax.tree.scale(0.1, updates), state)
    )
    assert "train/learning_rate" not in observe(optax.chain(own, optax.scale(-1)))[0][0]


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (optax.rprop(0.1), {}),
        (optax.chain(optax.contrib.prodigy(), optax.scale(0.5)), {}),
        (optax.inject_hyperparams(optax.contrib.dog)(1.0), {}),
        (optax.chain(optax.sgd(0.1), optax.stateless(lambda updates, _: optax.tree.scale(2, updates))), {}),
        (optax.chain(optax.sgd(0.1), optax.masked(optax.scale(0.5), only("a"))), {}),
        (optax.chain(optax.masked(optax.sgd(0.1), only("a")), optax.masked(optax.sgd(0.2), only("b"))), {}),
        (optax.chain(by_name(a=optax.scale(0.5), b=optax.identity()), optax.sgd(0.1)), {"a": 0.05, "b": 0.1}),
        (by_name(a=optax.rprop(0.1), b=optax.sgd(0.2)), {"b": 0.2}),
        (optax.inject_hyperparams(optax.contrib.muon)(0.1), {"": 0.1}),
    ],
)
def test_a_rate_is_given_only_for_the_parameters_that_it_holds_for(tx, expected):
    state = tx.init(nnx.State({"a": np.ones(1, "f4"), "b": np.ones(1, "f4")}))
    assert learning_rates(anatomy(tx), state) == pytest.approx(expected)

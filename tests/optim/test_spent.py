"""A second fit with the same optimizer, as when a notebook's cell is run twice."""

import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import bare_fit, blobs, compilations, linear, quiet_fit

from nnxfit import lr_schedule
from nnxfit.optim._rates import warn_if_spent

BATCHES = [blobs(8)]
ENDED, LONG = optax.cosine_decay_schedule(0.1, 4), optax.cosine_decay_schedule(0.1, 5)


def in_groups(kernel, bias):
    return optax.partition({2: kernel, 1: bias}, lambda params: jax.tree.map(jnp.ndim, nnx.as_pure(params)))


def after_four_steps(tx):
    """An optimizer whose every count is 4."""
    optimizer = nnx.Optimizer(linear(), tx, wrt=nnx.Param)
    state = nnx.state(optimizer)
    nnx.update(optimizer, jax.tree.map(lambda x: x + 4 if jnp.issubdtype(x.dtype, jnp.integer) else x, state))
    return optimizer


def spent_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [each for each in caught if "schedule" in str(each.message)]


@pytest.mark.lower_bounds
@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.inject_hyperparams(optax.sgd)(ENDED), "4 steps"),
        (optax.inject_hyperparams(lambda eta: optax.sgd(eta))(ENDED), "4 steps"),
        (optax.MultiSteps(optax.sgd(ENDED), 2), "4 steps"),
        (optax.contrib.prodigy(ENDED), "4 steps"),
        (in_groups(optax.sgd(ENDED), optax.sgd(LONG)), "schedule for '2' has ended"),
    ],
)
def test_an_ended_schedule_is_found_inside_wrappers(tx, message):
    with pytest.warns(UserWarning, match=message):
        warn_if_spent({"": after_four_steps(tx)})


@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(0.1),
        optax.sgd(optax.constant_schedule(0.1)),
        optax.sgd(optax.warmup_constant_schedule(0, 0.1, 2)),
        optax.sgd(LONG),
        optax.sgd(optax.piecewise_constant_schedule(0.1, {2: 0.1, 100_000: 0.1})),
        optax.chain(optax.sgd(LONG), optax.scale_by_schedule(optax.linear_schedule(1, 0.5, 2))),
        optax.inject_hyperparams(optax.sgd)(0.1, momentum=ENDED),
    ],
)
def test_no_warning_for_a_rate_that_is_constant_or_still_has_room(tx):
    assert not spent_warnings(lambda: warn_if_spent({"": after_four_steps(tx)}))


def test_only_the_fit_after_the_schedules_end_warns():
    model = linear()
    optimizer = nnx.Optimizer(model, optax.MultiSteps(optax.sgd(lr_schedule(0.1, 1, 2, 0)), 2), wrt=nnx.Param)
    calls = [spent_warnings(lambda: bare_fit(model, BATCHES, None, optimizer, num_epochs=2)) for _ in range(3)]
    assert list(map(len, calls)) == [0, 0, 1]
    assert calls[2][0].filename == __file__


@pytest.mark.slow
def test_no_warning_where_a_run_is_resumed():
    model = linear()
    optimizer = nnx.Optimizer(model, optax.sgd(ENDED), wrt=nnx.Param)
    for epochs in (4, 4, 5):
        options = {"num_epochs": epochs, "resume": True, "log_dir": None}
        assert not spent_warnings(lambda options=options: quiet_fit(model, BATCHES, None, optimizer, **options))
    assert optimizer.step[...] == 5


def test_a_fresh_optimizer_costs_no_compilation_and_no_call_of_its_schedule():
    calls = []
    optimizer = nnx.Optimizer(linear(), optax.sgd(calls.append), wrt=nnx.Param)
    with compilations() as compiled:
        warn_if_spent({"": optimizer})
    assert compiled == calls == []

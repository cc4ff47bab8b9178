"""Every optimizer that optax exports trains as in a plain loop and logs its true rate or none, or is refused."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, bare_fit, blobs, cross_entropy, linear, quiet_fit
from optax import contrib

RATE, STEPS = 0.02, 4
X, Y = blobs(16)
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:DeprecationWarning")


class Case(NamedTuple):
    make: Callable  # of the learning rate
    rate: float | None = RATE
    needs: tuple[str, ...] = ()  # what a plain loop passes to `update`


def exported(name):
    return getattr(optax, name, None) or getattr(contrib, name)


def around(wrapper, *arguments, **options):
    return lambda rate: wrapper(optax.sgd(rate), *arguments, **options)


def always(step):
    return step >= 0


ORDINARY = """
    acprop adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan ademamix adopt amsgrad lamb lars
    lion muon nadam nadamw novograd optimistic_adam optimistic_adam_v2 optimistic_gradient_descent radam rmsprop
    schedule_free_adamw schedule_free_sgd sgd sign_sgd signum simplified_ademamix sm3 yogi
"""
SELF_TUNING = "cocob dadapt_adamw dog dowg madgrad prodigy rprop"
SEARCH = ("value", "grad", "value_fn")
CASES = {
    **{name: Case(exported(name)) for name in ORDINARY.split()},
    **{name: Case(exported(name), None) for name in SELF_TUNING.split()},
    **{name: Case(exported(name), None, ("value",)) for name in ("momo", "momo_adam", "polyak_sgd")},
    "apply_if_finite": Case(around(optax.apply_if_finite, 1)),
    "conditionally_mask": Case(around(optax.conditionally_mask, always)),
    "conditionally_transform": Case(around(optax.conditionally_transform, always), None),
    "flatten": Case(around(optax.flatten)),
    "fromage": Case(optax.fromage, RATE / np.hypot(1, RATE)),
    "galore": Case(lambda rate: contrib.galore(rate, rank=1)),  # past the gradient's rank, it would follow noise
    "lbfgs": Case(optax.lbfgs, None, SEARCH),
    "masked": Case(around(optax.masked, True)),
    "mechanize": Case(around(contrib.mechanize), None),
    "noisy_sgd": Case(lambda rate: optax.noisy_sgd(rate, key=0)),
    "reduce_on_plateau": Case(lambda rate: optax.chain(optax.sgd(rate), contrib.reduce_on_plateau()), RATE, ("value",)),
    "sam": Case(around(contrib.sam, optax.chain(contrib.normalize(), optax.sgd(0.1))), None),
    "sam_opaque": Case(around(contrib.sam, optax.sgd(0.1), opaque_mode=True), None, ("grad_fn",)),
    "scale_by_backtracking_linesearch": Case(
        lambda rate: optax.chain(optax.sgd(rate), optax.scale_by_backtracking_linesearch(3)), None, SEARCH
    ),
    "scale_by_distance_over_gradients": Case(
        lambda rate: optax.chain(optax.scale_by_distance_over_gradients(), optax.sgd(rate)), None
    ),
    "schedule_free": Case(lambda rate: contrib.schedule_free(optax.sgd(rate), rate)),
    "selective_transform": Case(around(optax.selective_transform, freeze_mask=False)),
    "sophia": Case(contrib.sophia, RATE, ("obj_fn",)),
    "split_real_and_imaginary": Case(around(contrib.split_real_and_imaginary)),
}
# CI runs these: one for each extra argument, each unusual state and each way to find the rate.
ONE_OF_EACH_KIND = (
    "adam",
    "apply_if_finite",
    "flatten",
    "fromage",
    "lbfgs",
    "momo",
    "muon",
    "prodigy",
    "sam",
    "sam_opaque",
    "schedule_free",
    "sm3",
    "sophia",
)
REFUSED = {
    "dpsgd": lambda rate: contrib.dpsgd(rate, 1.0, 1.0, 0),
    "differentially_private_aggregate": lambda rate: optax.chain(
        contrib.differentially_private_aggregate(1.0, 1.0, 0), optax.adam(rate)
    ),
    "lookahead": around(optax.lookahead, 2, 0.5),
}
# The pieces that the optimizers above are made of, the forms below, and what is no optimizer by itself.
PIECES = """
    MultiSteps adaptive_grad_clip add_decayed_weights add_noise apply_every centralize chain clip clip_by_block_rms
    clip_by_global_norm ema freeze hutchinson_estimator_diag_hessian identity inject_hyperparams
    inject_stateful_hyperparams keep_params_nonnegative measure_with_ema monitor multi_transform named_chain normalize
    normalize_by_update_norm partition scale scale_by_acprop scale_by_adadelta scale_by_adam scale_by_adamax
    scale_by_adan scale_by_ademamix scale_by_adopt scale_by_amsgrad scale_by_belief scale_by_cocob scale_by_factored_rms
    scale_by_galore scale_by_lbfgs scale_by_learning_rate scale_by_lion scale_by_madgrad scale_by_muon scale_by_novograd
    scale_by_optimistic_gradient scale_by_param_block_norm scale_by_param_block_rms scale_by_polyak scale_by_radam
    scale_by_rms scale_by_rprop scale_by_rss scale_by_schedule scale_by_sign scale_by_simplified_ademamix scale_by_sm3
    scale_by_stddev scale_by_trust_ratio scale_by_yogi scale_by_zoom_linesearch set_to_zero snapshot stateless
    stateless_with_tree_map trace with_extra_args_support zero_nans apply_updates init_empty_state
"""


def kernel_and_bias(params):
    return jax.tree.map(lambda array: "kernel" if array.ndim == 2 else "bias", nnx.as_pure(params))


def partitioned(make):
    groups = {"kernel": make(RATE), "bias": optax.set_to_zero()}
    return optax.partition(groups, kernel_and_bias, mask_compatible_extra_args=True)


def injected(make):
    return optax.inject_hyperparams(lambda learning_rate: make(learning_rate))(RATE)


FORMS = {
    "bare": lambda make: make(RATE),
    "injected": injected,
    "chained": lambda make: optax.chain(optax.clip(1.0), make(RATE)),
    "accumulated": lambda make: optax.MultiSteps(make(RATE), 2),
    "partitioned": partitioned,
}


def nested(make):
    """All the forms at once."""
    return optax.MultiSteps(FORMS["chained"](lambda _: partitioned(lambda _: injected(make))), 2)


def plain_loop(tx, needs):
    """It keeps optax's state itself, since nnx.Optimizer turns the lists in sm3's into mappings."""
    model = linear()
    state = tx.init(nnx.as_pure(nnx.state(model)))

    @nnx.jit
    def step(model, state):
        graph, params = nnx.split(model)
        params = nnx.as_pure(params)

        def loss(group):
            whole = {name: params[name] if isinstance(p, optax.MaskedNode) else p for name, p in group.items()}
            return cross_entropy(nnx.merge(graph, nnx.State(whole))(X), Y)

        value, grads = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": grads, "value_fn": loss, "obj_fn": loss}
        extra["grad_fn"] = lambda group, _: jax.grad(loss)(group)
        updates, state = tx.update(grads, state, params, **{name: extra[name] for name in needs})
        nnx.update(model, optax.apply_updates(params, updates))
        return state

    for _ in range(STEPS):
        state = step(model, state)
    return model


def assert_like_a_plain_loop(tx, case):
    run = bare_fit(linear(), [(X, Y)], None, tx, num_epochs=STEPS)
    assert_same(run.model, plain_loop(tx, case.needs), 1e-4)
    rates = [value for name, value in run.metrics.items() if "learning_rate" in name]
    assert bool(rates) == (case.rate is not None)
    assert rates == pytest.approx([case.rate] * len(rates))


@pytest.mark.lower_bounds
def test_every_export_of_optax_is_listed():
    def makes_a_transformation(thing):
        function = thing.func if isinstance(thing, functools.partial) else thing
        if inspect.isclass(function):
            return all(inspect.isfunction(getattr(function, name, None)) for name in ("init", "update")) and (
                "params" in inspect.signature(function.update).parameters
            )
        return inspect.isfunction(function) and "GradientTransformation" in inspect.getsource(function)

    public = {name: thing for module in (optax, contrib) for name, thing in vars(module).items() if name[0] != "_"}
    found = {name for name, thing in public.items() if makes_a_transformation(thing)}
    assert found == {*CASES, *REFUSED, *PIECES.split()} - {"sam_opaque"}


@pytest.mark.slow
@pytest.mark.parametrize("form", [FORMS["bare"], nested], ids=["bare", "nested"])
@pytest.mark.parametrize(
    "name", [name if name in ONE_OF_EACH_KIND else pytest.param(name, marks=pytest.mark.release) for name in CASES]
)
def test_each_optimizer_equals_a_plain_loop(name, form):
    assert_like_a_plain_loop(form(CASES[name].make), CASES[name])


@pytest.mark.lower_bounds
@pytest.mark.parametrize(
    ("name", "form"),
    [("sophia", "partitioned"), ("sam_opaque", "chained"), ("reduce_on_plateau", "injected")],
)
def test_an_optimizer_gets_the_arguments_that_it_needs(name, form):
    assert_like_a_plain_loop(FORMS[form](CASES[name].make), CASES[name])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", REFUSED)
def test_what_the_step_cannot_drive_is_refused_by_name_before_any_folder_is_made(name, form):
    with pytest.raises(ValueError, match=f"{name}.* need.* train_step of your own"):
        quiet_fit(linear(), (X, Y), None, FORMS[form](REFUSED[name]))
    assert not list(Path().iterdir())


PLATEAU = CASES["reduce_on_plateau"].make(RATE)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optax.chain(optax.clip(1), optax.MultiSteps(PLATEAU, 2)), "reduce_on_plateau.*MultiSteps the outer"),
        (lambda: contrib.sam(PLATEAU, optax.sgd(0.1)), "Move reduce_on_plateau out of sam"),
        (lambda: optax.chain(CASES["sam"].make(RATE), contrib.reduce_on_plateau()), r"sam does not take .*'value'"),
        (lambda: optax.flatten(contrib.sophia(RATE)), "Leave flatten out"),
        (lambda: optax.partition({"kernel": optax.lbfgs(), "bias": optax.sgd(1)}, kernel_and_bias), "mask_compatible"),
        (lambda: optax.inject_hyperparams(optax.adafactor)(RATE), "adafactor, static_args=.*min_dim_size_to_factor"),
        (lambda: optax.inject_hyperparams(optax.lbfgs)(RATE), "lbfgs, static_args=.*memory_size"),
        (lambda: optax.inject_hyperparams(contrib.adopt)(RATE), "adopt, static_args=.*clip_value_fn"),
    ],
)
def test_a_combination_that_optax_cannot_run_is_refused_with_the_fix(make, message):
    with pytest.raises(ValueError, match=message):
        quiet_fit(linear(), (X, Y), None, make())
    assert not list(Path().iterdir())


def test_a_step_with_per_example_gradients_drives_dpsgd():
    def train_step(model, optimizer, batch, clock):
        gradient = nnx.grad(lambda model, x, y: cross_entropy(model(x), y))
        optimizer.update(model, nnx.vmap(gradient, in_axes=(None, 0, 0))(model, *batch))

    model, before = linear(use_bias=False), np.asarray(linear().kernel[...])
    run = bare_fit(model, [(X, Y)], None, contrib.dpsgd(RATE, 0.5, 0.0, 0), num_epochs=1, train_step=train_step)
    each = X[:, :, None] * np.asarray(jax.nn.softmax(X @ before) - jnp.eye(3)[Y])[:, None]
    clipped = each / np.maximum(np.linalg.norm(each, axis=(1, 2), keepdims=True) / 0.5, 1)
    np.testing.assert_allclose(model.kernel[...], before - RATE * clipped.mean(0), atol=1e-6)
    assert run.metrics["train/learning_rate"] == pytest.approx(RATE)

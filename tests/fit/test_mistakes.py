"""A run that would not train as a plain loop does, or could not learn, says so in the user's terms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Net, assert_same, bare_fit, blobs, cross_entropy, linear, quiet_fit, weights

import nnxfit
from nnxfit import Best, EarlyStop, Period, gradient_step

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = DATA = blobs(48)
OUTER = linear()
OUR_LOSS = gradient_step(lambda model, batch: nnxfit.loss_fn(model(batch[0]), batch[1]))


def never_updates(model, optimizer, batch, clock):
    return {"loss": cross_entropy(model(batch[0]), batch[1])}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_ds": (X, Y * 0 - 100)}, "No label in train_ds counts"),
        ({"train_ds": {"x": X, "y": Y, "sample_weight": np.zeros(48)}}, "No label in train_ds counts"),
        ({"train_step": gradient_step(lambda m, b: cross_entropy(OUTER(b[0]), b[1]))}, "No trained parameter gets a"),
        ({"train_ds": (X, Y * 0 - 100), "train_step": OUR_LOSS}, "No label in train_ds counts"),
        ({"train_step": never_updates}, "changes neither the model's parameters nor the optimizer"),
        ({"optimizer": optax.sgd(optax.linear_schedule(0, 1, 10, transition_begin=50))}, "is 0 for the whole run"),
        ({"eval_freq": 100}, "longer than the run.*Period"),
        ({"eval_freq": Period(steps=100)}, "100 steps, which is longer than the run"),
        ({"callbacks": [EarlyStop(patience=1, metric="loss")], "restore_best": True}, r"Best\('test/loss'\)"),
        ({"train_ds": {"x": X, "y": Y} | {f"extra {i}": Y for i in range(30)}}, "The fields extra 0, .* are ignored"),
    ],
)
def test_one_warning(options, message):
    with pytest.warns(UserWarning, match=message) as said:
        bare_fit(
            linear(), **{"train_ds": DATA, "test_ds": DATA, "optimizer": optax.sgd(0.1), "num_epochs": 2} | options
        )
    assert len({str(each.message) for each in said}) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bare_fit(linear(), X, Y), r"fit\(model, \(x, y\)\)"),
        (lambda: bare_fit(linear(), DATA, epochs=3), "no argument epochs=: pass num_epochs="),
        (lambda: bare_fit(linear(), DATA, val_ds=DATA), "no argument val_ds=: pass test_ds="),
        (lambda: gradient_step(cross_entropy), "goes in loss_fn="),
        (lambda: gradient_step(nnxfit.metrics.mse), "goes in loss_fn="),
        (lambda: bare_fit(linear(), DATA, DATA, eval_step=cross_entropy), "goes in loss_fn="),
        (lambda: bare_fit(linear(), DATA, DATA, loss_fn=lambda z, y: np.log(z)), "hands an array to NumPy"),
        (lambda: bare_fit(linear(), DATA, DATA, loss_fn=lambda z, y: z.sum().item()), r"as \.item\(\)"),
        (lambda: bare_fit(linear(), X, train_step=gradient_step(lambda m, x: float(m(x).sum()))), r"as \.item\(\)"),
    ],
)
def test_an_error_in_the_users_terms(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, None) for name in ("neg_elbo", "neg_mse", "negative_loss", "accuracy_drop", "loss_std", "1-dice")),
        *((name, "max") for name in ("top_1_accuracy", "top1", "f1", "recall_of_1", "acc@1")),
        *((name, "min") for name in ("top_1_error", "l1", "loss_1")),
    ],
)
def test_a_name_that_leaves_the_direction_in_doubt_asks_for_it(name, mode):
    def train():
        return bare_fit(linear(), DATA, DATA, num_epochs=1, best=Best(name), eval_step=lambda m, b: {name: b[0].mean()})

    if mode:
        assert train().best.mode == mode
    else:
        with pytest.raises(ValueError, match="Pass mode="):
            train()


def test_an_error_in_the_training_branch_is_raised():
    def layer(x, *, train=False):
        return 2 * x if train and x.sum() > 0 else x

    with pytest.raises(TypeError, match=r"boolean conversion|needs an array's value"):
        bare_fit(nnx.Sequential(linear(), layer), DATA, num_epochs=1)


def test_a_variable_that_starts_as_none_is_named():
    class Carrying(Net):
        def __call__(self, x):
            self.carry.set_value(x.mean())
            return super().__call__(x)

    model = Carrying()
    model.carry = nnx.Variable(None)
    with pytest.warns(UserWarning, match=r"sets Carrying\.carry, and that does not last"):
        bare_fit(model, DATA, num_epochs=1)


@pytest.mark.slow
def test_a_healthy_run_passes_debug_nans_without_jit():
    with jax.debug_nans(True), jax.disable_jit():
        run = bare_fit(linear(), DATA, DATA, optax.sgd(0.1), num_epochs=1)
    assert run.metrics["test/loss"] == pytest.approx(cross_entropy(run.model(X), Y))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["causal", "transposed"])
def test_nan_stays_inside_a_convolutions_window(kind):
    x = np.where(np.arange(8)[:, None] < 5, X.reshape(-1, 8, 1), np.nan)
    options = {"padding": "CAUSAL"} if kind == "causal" else {"strides": 2}
    model = (nnx.Conv if kind == "causal" else nnx.ConvTranspose)(1, 1, 3, rngs=nnx.Rngs(0), **options)

    def power(model, x):
        return {"power": nnxfit.Mean(jnp.nan_to_num(model(x)) ** 2, ~jnp.isnan(model(x)))}

    assert nnxfit.evaluate(model, x, power)["power"] == pytest.approx(np.nanmean(model(x) ** 2), rel=1e-4)


@pytest.mark.slow
def test_highest_precision_stays_under_bfloat16_whatever_the_default():
    with jax.default_matmul_precision("tensorfloat32"):
        run = bare_fit(
            linear(precision="highest"), DATA, None, optax.sgd(0.0), num_epochs=1, compute_dtype=jnp.bfloat16
        )
    assert run.metrics["train/loss"] == pytest.approx(float(cross_entropy(linear()(X), Y)), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("in_eval_mode", [True, False])
def test_a_frozen_teacher_keeps_its_mode(in_eval_mode):
    def objective(model, x):
        targets = model.teacher(x)
        noise = {"teacher": abs(targets - model.teacher(x)), "student": abs(model.student(x) - model.student(x))}
        return (model.student(x) - targets) ** 2, noise

    both = nnx.Dict(student=Net(stateful=True), teacher=Net(seed=3, stateful=True))
    if in_eval_mode:
        both.eval()
    optimizer = nnx.Optimizer(both, optax.sgd(0.1), wrt=nnx.All(nnx.Param, nnx.PathContains("student")))
    run = bare_fit(both, X, None, optimizer, num_epochs=1, train_step=gradient_step(objective))
    assert (run.metrics["train/teacher"] == 0) == in_eval_mode and run.metrics["train/student"] > 0


@pytest.mark.slow
def test_a_filter_by_path_trains_only_parameters():
    def train(wrt):
        model = nnx.Sequential(linear(6, 6), Net(stateful=True))
        bare_fit(model, DATA, None, nnx.Optimizer(model, optax.adamw(0.1, weight_decay=0.5), wrt=wrt), num_epochs=2)
        return weights(model)

    assert_same(train(nnx.PathContains(1)), train(nnx.All(nnx.Param, nnx.PathContains(1))))


@pytest.mark.slow
def test_a_run_whose_optimizer_had_state_for_statistics_resumes(monkeypatch):
    def train(**options):
        model = nnx.Sequential(linear(6, 6), nnx.BatchNorm(6, rngs=nnx.Rngs(0)))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.PathContains(1))
        return quiet_fit(model, DATA, None, optimizer, resume=True, **options)

    with monkeypatch.context() as earlier:
        earlier.setattr("nnxfit.optim._rules.keep_to_parameters", lambda *_: None)
        train(num_epochs=1)
    assert_same(train(num_epochs=3).model, train(num_epochs=3, log_name="whole").model, 1e-6)


@pytest.mark.slow
def test_a_variable_of_the_users_own_type_trains_only_if_the_filter_names_it():
    class Offset(nnx.Variable):
        pass

    class Shifted(Net):
        def __call__(self, x):
            return super().__call__(x) + self.head.offset[...]

    def moves(wrt):
        model = Shifted()
        model.head.offset = Offset(jnp.zeros(3))
        bare_fit(model, DATA, None, nnx.Optimizer(model, optax.sgd(0.1), wrt=wrt), num_epochs=1)
        return bool(model.head.offset[...].any())

    assert moves(nnx.Any(nnx.Param, Offset))
    with pytest.warns(UserWarning, match="type Offset, which are left out"):
        assert not moves(nnx.PathContains("head"))

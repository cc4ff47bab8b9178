import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    Net,
    assert_same,
    bare_fit,
    blobs,
    cross_entropy,
    in_batches,
    initializer,
    linear,
    numpy_scores,
    objective,
    plain_loop,
    weights,
)

from nnxfit import Clock, Mean, gradient_step, metrics

X, Y = DATA = blobs(46)
BATCHES = in_batches(DATA, 23)
MASK = np.random.default_rng(0).random((46, 3)) < np.linspace(0, 1, 46)[:, None] ** 3


def masked(model, batch, clock):
    errors = (model(batch["x"]) - batch["x"][:, :3]) ** 2
    extras = {"psnr": metrics.psnr(errors, 0 * errors), "x": metrics.tally(nnx.metrics.Average(), values=batch["x"])}
    return Mean(errors * batch["mask"], batch["mask"]), extras


def lowered(step, model, batch):
    graphdef, state = nnx.split((model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)))

    def pure(state, batch):
        objects = nnx.merge(graphdef, state)
        return step(*objects, batch, Clock(0, 1, 0.0, jax.random.key(0))), nnx.state(objects)

    return jax.jit(pure).lower(state, batch)


@pytest.mark.slow
def test_a_penalty_on_the_weights_equals_weight_decay_and_is_scored_with_accuracy():
    def penalised(model, batch, clock):
        return objective(model, batch, clock) + 0.05 * optax.tree.norm(nnx.state(model), squared=True)

    run, plain = (
        bare_fit(Net(), BATCHES, DATA, optax.sgd(0.1), num_epochs=2, train_step=gradient_step(penalised)),
        Net(),
    )
    plain_loop(plain, optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)), BATCHES * 2)
    assert_same(run.model, plain, 1e-6)
    assert run.metrics["test/loss"] == pytest.approx(float(penalised(plain, DATA, None)), rel=1e-5)
    assert run.metrics["test/accuracy"] == numpy_scores(plain(X), Y)["accuracy"]


@pytest.mark.slow
def test_an_objective_that_scales_its_inputs_is_scored_with_that_scaling():
    step = gradient_step(lambda model, batch, clock: cross_entropy(model(batch[0] / 255), batch[1]))
    run = bare_fit(Net(), (255 * X, Y), (255 * X, Y), optax.sgd(0.1), num_epochs=2, train_step=step)
    assert run.best.metric == "test/loss" and "test/accuracy" not in run.metrics
    assert run.metrics["test/loss"] == pytest.approx(numpy_scores(run.model(X), Y)["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("last", "loss", "threshold"),
    [
        (lambda z: z, optax.sigmoid_binary_cross_entropy, 0),
        (nnx.sigmoid, lambda p, y: -(y * jnp.log(p) + (1 - y) * jnp.log(1 - p)), 0.5),
        (lambda z: z, metrics.mse, 0.5),
    ],
    ids=["logit", "probability", "least squares"],
)
def test_one_output_is_cut_where_its_loss_cuts_it(last, loss, threshold):
    data = (X, (Y[:, None] == 1).astype(np.float32))
    run = bare_fit(nnx.Sequential(linear(6, 1), last), data, data, optax.sgd(0.1), loss, 5)
    assert run.metrics["test/accuracy"] == np.mean((np.asarray(run.model(X)) > threshold) == data[1])


@pytest.mark.slow
def test_nan_in_a_side_metric_is_no_divergence_and_nan_under_any_name_is():
    step = gradient_step(lambda *arguments: (objective(*arguments), {"loss_on_rare_class": jnp.nan}))
    assert bare_fit(Net(), DATA, num_epochs=1, train_step=step).status == "finished"
    with pytest.raises(FloatingPointError, match="step 1"):
        bare_fit(Net(), DATA, num_epochs=1, train_step=lambda *_: {"nll": jnp.nan})


def test_a_token_weighted_loss_is_a_mean_over_tokens_even_where_a_batch_has_none():
    data, model = {"x": X, "mask": MASK}, Net()
    expected = ((np.asarray(model(X)) - X[:, :3]) ** 2)[MASK].mean()
    run = bare_fit(model, data, data, optax.sgd(0.0), num_epochs=1, batch_size=2, train_step=gradient_step(masked))
    assert run.metrics["train/loss"] == pytest.approx(expected) == run.metrics["test/loss"]


@pytest.mark.slow
@pytest.mark.parametrize("parts", [pytest.param(2, marks=pytest.mark.release), 5, 100])
@pytest.mark.parametrize(
    ("loss", "data"), [(objective, DATA), (masked, {"x": X, "mask": MASK})], ids=["mean", "tokens"]
)
def test_microbatches_equal_the_whole_batch(loss, data, parts):
    whole, split = (
        bare_fit(
            Net(),
            data,
            None,
            optax.sgd(0.1, 0.9),
            num_epochs=2,
            batch_size=23,
            train_step=gradient_step(loss, microbatches=k),
        )
        for k in (1, parts)
    )
    assert_same(split.model, whole.model, 1e-5)
    assert split.history == [pytest.approx(row, rel=1e-5) for row in whole.history]


def test_microbatches_need_less_memory():
    batch = blobs(4096)
    whole, split = (
        lowered(gradient_step(objective, microbatches=k), Net(width=256), batch)
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
        for k in (1, 8)
    )
    assert split < whole / 4


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_microbatches_advance_random_streams_and_refuse_batch_statistics():
    step, model = gradient_step(objective, microbatches=3), Net(stateful=True)
    with pytest.raises(ValueError, match="BatchNorm at norm"):
        bare_fit(model, DATA, train_step=step)
    bare_fit(
        model,
        DATA,
        None,
        nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.All(nnx.Param, nnx.PathContains("head"))),
        num_epochs=2,
        train_step=step,
    )
    assert model.dropout.rngs.count[...] == 6


def test_several_optimizers_each_train_their_part_and_log_their_rate():
    def build():
        return nnx.Dict(a=linear(seed=1), b=linear(seed=2))

    def train_step(model, optimizers, batch, clock):
        for name, optimizer in optimizers.items():
            optimizer.update(model[name], nnx.grad(objective)(model[name], batch, clock))

    model, plain, rates = build(), build(), {"a": 0.5, "b": 0.25}
    optimizers = {name: nnx.Optimizer(model[name], optax.adam(rate), wrt=nnx.Param) for name, rate in rates.items()}
    run = bare_fit(model, BATCHES, None, optimizers, num_epochs=1, train_step=train_step)
    for name, rate in rates.items():
        plain_loop(plain[name], optax.adam(rate), BATCHES)
    assert_same(model, plain, 1e-5)
    assert run.metrics == {"train/learning_rate/a": 0.5, "train/learning_rate/b": 0.25}


@pytest.mark.slow
def test_lbfgs_reaches_the_least_squares_solution():
    model, targets = linear(6, 1, use_bias=False), Y[:, None].astype(np.float32)
    run = bare_fit(model, (X, targets), None, optax.lbfgs(), metrics.mse, 20)
    np.testing.assert_allclose(model.kernel[...], np.linalg.lstsq(X, targets)[0], atol=1e-3)
    assert "train/learning_rate" not in run.metrics


def test_reduce_on_plateau_gets_the_loss():
    tx = optax.chain(optax.sgd(1e-9), optax.contrib.reduce_on_plateau(factor=0.5, patience=2))
    rates = [row["train/learning_rate"] / 1e-9 for row in bare_fit(Net(), [DATA], None, tx, num_epochs=5).history]
    assert rates == pytest.approx([1, 1, 0.5, 0.5, 0.25])


@pytest.mark.slow
def test_frozen_weights_and_their_statistics_stay_bit_identical_and_have_no_optimizer_state():
    model, head = Net(stateful=True), nnx.PathContains("head")
    frozen = nnx.Not(nnx.Any(head, nnx.RngState))
    before, optimizer = (
        weights(model, frozen),
        nnx.Optimizer(model, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.All(nnx.Param, head)),
    )
    bare_fit(model, BATCHES, DATA, optimizer, num_epochs=2)
    assert_same(weights(model, frozen), before)
    assert not any("hidden" in name or "norm" in name for name in weights(optimizer))
    plain = Net(stateful=True)
    plain.norm.use_running_average = True
    plain_loop(plain, optax.adamw(0.1, weight_decay=0.5), BATCHES * 2, wrt=nnx.All(nnx.Param, head))
    assert_same(model, plain, 1e-5)


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_lora_trains_the_adapters_alone():
    def build():
        return nnx.LoRALinear(
            6, 3, lora_rank=2, kernel_init=initializer(0), a_initializer=initializer(1), rngs=nnx.Rngs(0)
        )

    model, plain = build(), build()
    bare_fit(model, BATCHES, DATA, nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.LoRAParam), num_epochs=3)
    plain_loop(plain, optax.adamw(0.1), BATCHES * 3, wrt=nnx.LoRAParam)
    assert_same(model, plain, 1e-5)
    assert_same(weights(model, nnx.Not(nnx.LoRAParam)), weights(build(), nnx.Not(nnx.LoRAParam)))
    assert cross_entropy(model(X), Y) < cross_entropy(build()(X), Y)

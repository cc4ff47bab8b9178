import itertools
import time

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
    checkpoints,
    in_batches,
    linear,
    numpy_scores,
    plain_loop,
    quiet_fit,
    weights,
)

import nnxfit
from nnxfit import Best, Callback, Checkpoint, EarlyStop, Evaluate, Period, load_ckpt

DATA, TEST = blobs(50), blobs(40, seed=1)
BATCHES = in_batches(DATA)


@pytest.mark.parametrize("seed", range(6))
def test_each_period_fires_at_the_first_step_that_reaches_it(seed):
    random = np.random.default_rng(seed)
    amounts = {"steps": random.integers(1, 9), "samples": random.integers(5, 70), "epochs": random.integers(1, 3)}
    after, budget, seen = random.integers(1, 8), random.integers(150, 260), {unit: [] for unit in amounts}

    def note(unit):
        def callback(run):
            assert run.optimizer.step[...] == run.step
            seen[unit].append(run.step)

        return Callback(callback, every=Period(**{unit: amounts[unit]}), after=Period(steps=after))

    run = bare_fit(
        Net(),
        BATCHES,
        None,
        optax.sgd(0.1),
        until=Period(samples=budget),
        callbacks=map(note, amounts),
        steps_per_call=[1, 3, None][seed % 3],
    )
    samples = np.cumsum([0, *[16, 16, 16, 2] * 6])
    assert run.step == np.argmax(samples >= budget)
    steps = np.arange(run.step + 1)
    for unit, counter in {"steps": steps, "samples": samples[steps], "epochs": steps // 4}.items():
        assert seen[unit] == [s for s in steps[np.diff(counter // amounts[unit], prepend=0) > 0] if s >= after]


@pytest.mark.slow
def test_an_endless_stream_ends_by_steps_or_by_seconds_and_the_last_step_is_scored():
    run = bare_fit(Net(), itertools.cycle(BATCHES[:3]), TEST, until=Period(steps=11), eval_freq=Period(steps=4))
    assert [row["step"] for row in run.history if "test/loss" in row] == [4, 8, 11]
    start = time.monotonic()
    run = bare_fit(Net(), itertools.cycle(BATCHES[:3]), TEST, until=Period(seconds=0.3))
    assert time.monotonic() - start >= 0.3 and run.history[-1]["step"] == run.best.step == run.step


@pytest.mark.parametrize(
    "arguments", [{}, {"steps": 1, "epochs": 1}, {"steps": 0}, {"epochs": 0.5}, {"seconds": np.inf}, {"steps": True}]
)
def test_bad_periods(arguments):
    with pytest.raises(ValueError, match=r"exactly one|must be a"):
        Period(**arguments)


def scripted(scores):
    """A model whose weight counts the steps, and whose score at step n is scores[n - 1]."""

    def train_step(model, optimizer, batch, clock):
        model.bias[...] += 1
        return {"loss": 0.0}

    def eval_step(model, batch):
        return {"score": jnp.asarray(scores)[model.bias[0].astype(int) - 1]}

    return {
        "model": linear(),
        "train_ds": DATA,
        "test_ds": DATA,
        "num_epochs": len(scores),
        "train_step": train_step,
        "eval_step": eval_step,
    }


@pytest.mark.parametrize("seed", range(4))
def test_the_true_top_k_are_kept(seed):
    scores, mode = (np.random.default_rng(seed).integers(8, size=14).astype(np.float32), ["min", "max"][seed % 2])
    scores[seed] = np.nan
    run = quiet_fit(**scripted(scores), best=Best("score", mode=mode, keep=3))
    top = 1 + np.argsort(scores if mode == "min" else -scores, kind="stable")[:3]
    assert checkpoints(run.ckpt_dir) == [f"best-{step:08d}" for step in sorted(top)]
    assert run.best.step == top[0] == load_ckpt(linear()).bias[0]
    assert [load_ckpt(linear(), which=step).bias[0] for step in top] == list(top)


@pytest.mark.parametrize(
    ("settings", "last"),
    [
        ({"patience": 2}, 6),
        ({"patience": Period(samples=150)}, 10),
        ({"patience": 2, "min_delta": 0.6}, 4),
        ({"patience": 1, "mode": "min"}, 2),
    ],
)
def test_early_stopping(settings, last):
    run = bare_fit(
        **scripted([1, 2, 2, 2.5, 0, 0, 3, 0, 0, 0, 0, 0]), best=Best(mode="max"), callbacks=[EarlyStop(**settings)]
    )
    assert (run.status, run.step) == ("stopped", last)


def test_patience_in_epochs_counts_from_the_middle_of_one():
    job = scripted([1, 2, 3, *[0] * 20]) | {"train_ds": BATCHES, "eval_freq": Period(steps=1)}
    assert bare_fit(**job, best=Best(mode="max"), callbacks=[EarlyStop(patience=1)]).step == 3 + len(BATCHES)


@pytest.mark.slow
def test_a_quick_look_takes_only_its_batches_from_an_iterator():
    stream = iter(BATCHES[:1] * 10)
    bare_fit(Net(), DATA, num_epochs=3, callbacks=[Evaluate(stream, every=1, name="quick", max_batches=2)])
    assert len(list(stream)) == 4


def test_callbacks_follow_evaluation_and_precede_early_stopping_and_saving():
    def callback(run):
        assert run.metrics["test/score"] == [1, 5, 2][run.step - 1]
        assert not list(run.ckpt_dir.glob(f"*-{run.step:08d}"))
        assert run.best is None or run.best.path.is_dir()
        run.log({"my/error": -run.metrics["test/score"]})

    callbacks = [Checkpoint(every=1, keep=2), EarlyStop(patience=1), Callback(callback, every=1)]
    run = quiet_fit(**scripted([1, 5, 2, 9]), best=Best("my/error"), callbacks=callbacks)
    assert checkpoints(run.ckpt_dir) == ["best-00000002", "step-00000002", "step-00000003"]


@pytest.mark.slow
def test_a_stop_from_a_callback_is_scored_and_kept():
    run = quiet_fit(Net(), BATCHES, TEST, callbacks=[Callback(lambda run: run.stop(), every=Period(steps=3))])
    assert (run.status, run.step, run.best.step) == ("stopped", 3, 3)
    assert len(run.history) == 1 and {"train/loss", "test/loss"} <= set(run.history[0])


@pytest.mark.slow
def test_what_a_callback_changes_is_trained_on():
    def change(model):
        model.head.kernel[...] *= 0.5
        model.dropout.rate = 0.5

    model, plain = Net(stateful=True), Net(stateful=True)
    bare_fit(
        model,
        BATCHES,
        None,
        optax.sgd(0.1),
        num_epochs=1,
        callbacks=[Callback(lambda run: change(run.model), every=Period(steps=3))],
    )
    plain_loop(plain, optax.sgd(0.1), BATCHES[:3])
    change(plain)
    plain_loop(plain, optax.sgd(0.1), BATCHES[3:])
    assert_same(model, plain, 1e-5)


@pytest.mark.slow
def test_calling_the_model_in_a_callback_disturbs_nothing_and_what_it_keeps_stays_valid():
    kept = []
    look = Callback(lambda run: kept.append((run.model(TEST[0]), run.model.head.kernel[...])), every=1)
    watched, alone = (bare_fit(Net(stateful=True), BATCHES, num_epochs=2, callbacks=c).model for c in ([look], []))
    assert_same(watched, alone)
    assert not np.array_equal(kept[0][1], kept[1][1]) and not watched.dropout.deterministic


@pytest.mark.slow
def test_the_best_is_what_was_scored_even_if_a_callback_then_changes_it():
    def ruin(run):
        run.model.head.kernel[...] *= 0

    run = quiet_fit(Net(), DATA, TEST, num_epochs=1, best=Best("loss"), callbacks=[Callback(ruin, every=1)])
    assert nnxfit.evaluate(load_ckpt(Net()), TEST)["loss"] == run.best.value and not run.model.head.kernel[...].any()


def test_a_callback_can_set_an_injected_learning_rate():
    def lower(run):
        run.optimizer.opt_state.hyperparams["learning_rate"][...] *= 0.5

    run = bare_fit(
        Net(), DATA, None, optax.inject_hyperparams(optax.sgd)(1.0), num_epochs=3, callbacks=[Callback(lower, every=1)]
    )
    assert [row["train/learning_rate"] for row in run.history] == [1, 0.5, 0.25]


@pytest.mark.slow
def test_further_sets_have_their_own_names_periods_and_limits():
    quick = Evaluate(lambda: itertools.cycle(in_batches(TEST, 8)), every=Period(steps=3), name="quick", max_batches=2)
    run = bare_fit(Net(), BATCHES, TEST, num_epochs=2, callbacks=[quick], best=Best("quick/loss"))
    assert [row["step"] for row in run.history if "quick/loss" in row] == [3, 6, 8]
    assert run.metrics["quick/loss"] == pytest.approx(numpy_scores(run.model(TEST[0][:16]), TEST[1][:16])["loss"])
    assert run.best.metric == "quick/loss"


@pytest.mark.slow
def test_the_clock():
    def train_step(model, optimizer, batch, clock):
        return {
            "step": clock.step,
            "epoch": clock.epoch,
            "progress": clock.progress,
            "draw": jax.random.uniform(clock.key),
        }

    for steps_per_call in (1, None):
        run = bare_fit(
            Net(),
            BATCHES,
            num_epochs=2,
            train_step=train_step,
            eval_freq=Period(steps=1),
            seed=2**32 - 5,
            steps_per_call=steps_per_call,
        )
        for step, row in enumerate(run.history):
            draw = jax.random.uniform(jax.random.fold_in(jax.random.key(np.uint32(2**32 - 5)), step))
            assert [row[f"train/{k}"] for k in ("step", "epoch", "progress", "draw")] == [
                step,
                1 + step // 4,
                step / 8,
                draw,
            ]
        assert run.step == 8


def test_state_that_cannot_be_saved_is_refused_at_the_start():
    class Stateful:
        __call__ = load_state_dict = print

        def state_dict(self):
            return {"filter": nnx.Param}

    model = Net()
    with pytest.raises(TypeError, match="state_dict"):
        quiet_fit(model, DATA, callbacks=[Callback(Stateful(), every=1)])
    assert_same(model, weights(Net()))

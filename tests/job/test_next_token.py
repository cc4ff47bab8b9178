"""Labels that equal the input tokens."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, bare_fit, cross_entropy, numpy_scores, plain_loop
from tokens import Causal, texts

import nnxfit
from nnxfit.data import Batches

pytestmark = pytest.mark.filterwarnings("error")

IDS = np.random.default_rng(0).integers(9, size=(12, 10)).astype(np.uint16)
SAME = {"input_ids": IDS, "labels": IDS}


def truth(inputs, labels, shift, model=None):
    logits = np.concatenate([(model or Causal()).in_numpy(ids)[: len(ids) - shift] for ids in inputs if len(ids)])
    labels = np.concatenate([np.array(row[shift:], int) for row in labels])
    return pytest.approx(numpy_scores(logits[labels != -100], labels[labels != -100]), rel=1e-5)


class Bidirectional(Causal):
    def __call__(self, input_ids):
        return super().__call__(input_ids) + 0.01 * self.table[input_ids].mean(1, keepdims=True)


class Plain(Causal):
    def __call__(self, x):
        return super().__call__(x)


def test_training_equals_a_plain_loop_that_shifts_and_the_banner_says_so(capsys):
    model, expected = Causal(), Causal()
    bare_fit(model, [SAME] * 3, None, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param), num_epochs=1, progress=True)
    plain_loop(expected, optax.sgd(1.0), [(IDS, IDS)] * 3, lambda x, y: cross_entropy(x[:, :-1], y[:, 1:].astype(int)))
    assert_same(model, expected, 1e-5)
    assert "labels in labels, shifted by one to predict the next token" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [None, cross_entropy])
def test_padded_texts_with_prompts_are_shifted_although_the_first_batch_has_no_label(loss_fn):
    inputs = texts(15, 8)
    labels = [[-100 if i < 5 or at < 2 else token for at, token in enumerate(ids)] for i, ids in enumerate(inputs)]
    data = {"input_ids": inputs, "attention_mask": [[1] * len(ids) for ids in inputs], "labels": labels}
    assert nnxfit.evaluate(Causal(), Batches(data, 5, pad=True), loss_fn=loss_fn) == truth(inputs, labels, 1)


def test_weights_are_shifted_with_their_labels():
    weights = np.random.default_rng(1).integers(2, size=IDS.shape)
    scores = nnxfit.evaluate(Causal(), SAME | {"sample_weight": weights})
    assert scores == truth(IDS, np.where(weights, IDS.astype(int), -100), 1)


def test_each_data_set_is_read_for_itself():
    labels = np.concatenate([IDS[:, 1:].astype(int), np.full((12, 1), -100)], axis=1)
    run = bare_fit(Causal(), SAME, {"input_ids": IDS, "labels": labels}, num_epochs=1)
    scores = {name: run.history[-1][f"test/{name}"] for name in ("accuracy", "loss")}
    assert scores == truth(IDS, IDS, 1, run.model) and run.best.value == scores["loss"]


def test_masked_labels_are_not_shifted_although_those_of_the_first_batch_equal_their_inputs():
    chosen = np.random.default_rng(1).random(IDS.shape) < 0.2
    inputs, labels = np.where(chosen & (np.arange(12) > 3)[:, None], 0, IDS), np.where(chosen, IDS.astype(int), -100)
    assert nnxfit.evaluate(Causal(), {"input_ids": inputs, "labels": labels}, batch_size=4) == truth(inputs, labels, 0)


@pytest.mark.slow
def test_a_loss_or_a_model_that_shifts_is_left_to_it():
    def shifting(logits, labels):
        return cross_entropy(logits[:, :-1], labels[:, 1:].astype(int))

    class Delayed(Causal):
        def __call__(self, input_ids):
            return super().__call__(jnp.pad(input_ids, [(0, 0), (1, 0)])[:, :-1])

    with pytest.warns(UserWarning, match="No accuracy is reported"):
        scores = nnxfit.evaluate(Causal(), [SAME], loss_fn=shifting)
    assert scores["loss"] == pytest.approx(truth(IDS, IDS, 1).expected["loss"], rel=1e-5)
    assert nnxfit.evaluate(Delayed(), SAME) == truth(np.pad(IDS, [(0, 0), (1, 0)])[:, :-1], IDS, 0)


def test_an_autoencoder_is_scored_as_it_is():
    model = Bidirectional()
    expected = pytest.approx(numpy_scores(np.reshape(model(IDS), (-1, 9)), IDS.ravel()), rel=1e-5)
    with pytest.warns(UserWarning, match="are not shifted, since the model sees later tokens"):
        assert nnxfit.evaluate(model, SAME) == expected

    class Autoencoder(Bidirectional):
        def __call__(self, x):
            return super().__call__(x)

    assert nnxfit.evaluate(Autoencoder(), (IDS, IDS)) == expected


def test_other_names_and_labels_that_only_mostly_equal_the_inputs_give_a_warning():
    with pytest.warns(UserWarning, match="copying its input.*name the inputs 'input_ids'"):
        assert nnxfit.evaluate(Plain(), (IDS, IDS)) == truth(IDS, IDS, 0)
    labels = np.where(np.arange(10) == 9, (IDS + 1) % 9, IDS)
    with pytest.warns(UserWarning, match="% of the labels of data equal the input tokens"):
        assert nnxfit.evaluate(Causal(), SAME | {"labels": labels}) == truth(IDS, labels, 0)


def test_a_stream_that_changes_its_convention_is_noticed():
    other = SAME | {"labels": np.roll(IDS, -1, 1)}
    with pytest.raises(ValueError, match="some later ones differ"):
        nnxfit.evaluate(Causal(), iter([SAME, other]))
    with pytest.warns(UserWarning, match="In some examples of data the labels equal input_ids"):
        nnxfit.evaluate(Causal(), iter([other, SAME]))


@pytest.mark.slow
def test_an_objective_that_does_not_shift_gets_a_warning():
    def objective(shift):
        def loss(model, batch, clock):
            logits = model(input_ids=batch["input_ids"])
            return cross_entropy(logits[:, : 10 - shift], batch["labels"][:, shift:].astype(int))

        return loss

    with pytest.warns(UserWarning, match="the objective does not shift them"):
        nnxfit.evaluate(Causal(), SAME, objective(0))
    nnxfit.evaluate(Causal(), SAME, objective(1))
    with pytest.warns(UserWarning, match="nnxfit does not shift them for an eval_step"):
        nnxfit.evaluate(Causal(), SAME, nnxfit.eval_step)


def test_labels_that_cannot_be_shifted_give_a_warning():
    class Named(Causal):
        def __call__(self, input_ids):
            return {"logits": super().__call__(input_ids)}

    class Nested(Causal):
        def __call__(self, inputs):
            return super().__call__(inputs["input_ids"])

    class ClassesFirst(Causal):
        def __call__(self, input_ids):
            return super().__call__(input_ids).swapaxes(1, 2)

    def objective(model, batch, clock):
        return cross_entropy(model(batch["input_ids"])["logits"], batch["labels"].astype(int))

    def loss_fn(logits, labels):
        return cross_entropy(logits.swapaxes(1, 2), labels.astype(int))

    for arguments, options in [
        ((Named(), SAME, objective), {}),
        ((Nested(), ({"input_ids": IDS}, IDS)), {}),
        ((ClassesFirst(), SAME), {"loss_fn": loss_fn}),
    ]:
        with pytest.warns(UserWarning, match="copying its input"):
            assert nnxfit.evaluate(*arguments, **options)["loss"] == pytest.approx(
                truth(IDS, IDS, 0).expected["loss"], rel=1e-5
            )

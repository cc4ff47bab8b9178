"""Training our language models: the loss in parts, packed rows, remat and bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny_gpt2
import tiny_llama
from flax import nnx
from helpers import assert_same, bare_fit, numpy_scores, quiet_fit, weights

from nnxfit import Callback, Checkpoint, Period, Task, evaluate, gradient_step, metrics, predict
from nnxfit._compiler import jaxprs
from nnxfit._steps import token_loss
from nnxfit.data import Batches
from nnxfit.models import add_lora, pretrained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]
EXAMPLES = tiny_llama.examples()
PADDED = next(iter(Batches(EXAMPLES, 24, shuffle=False, pad=True)))


def test_packed_rows_get_numpys_scores_for_the_examples_alone():
    logits = np.vstack([tiny_gpt2.logits(np.array(each["input_ids"]))[:-1] for each in EXAMPLES])
    labels, tokens = (np.hstack([each[name][1:] for each in EXAMPLES]) for name in ("labels", "input_ids"))
    model, expected = pretrained(tiny_gpt2.write()), numpy_scores(logits[labels >= 0], labels[labels >= 0])
    marked = [{"input_ids": each["input_ids"], "completion_mask": np.array(each["labels"]) >= 0} for each in EXAMPLES]
    rows = 30  # more than the model has positions
    for data in (
        Batches(EXAMPLES, 4, pack=rows),
        Batches(marked, 4, pack=rows),
        Batches(marked, 24, pad={"input_ids": 0}),
    ):
        assert evaluate(model, data) == pytest.approx(expected, rel=1e-4)
    found = evaluate(model, Batches(EXAMPLES, 4, pack=rows), loss_fn=metrics.cross_entropy())
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    unlabelled = Batches([{"input_ids": each["input_ids"]} for each in EXAMPLES], 4, pack=rows)
    assert evaluate(model, unlabelled) == pytest.approx(numpy_scores(logits, tokens), rel=1e-4)
    # These labels differ from the tokens, so only the segments keep each first one out of the loss.
    others = [each | {"labels": [7] * len(each["labels"])} for each in EXAMPLES]
    found = evaluate(model, Batches(others, 4, pack=rows), task="next_token")
    assert found == pytest.approx(numpy_scores(logits, np.full(len(logits), 7)), rel=1e-4)


@pytest.mark.lower_bounds
@pytest.mark.parametrize(
    ("tied", "remat", "microbatches"), [(True, True, 2), pytest.param(False, False, 1, marks=pytest.mark.release)]
)
def test_a_step_on_packed_rows_is_the_plain_step_on_padded_ones(tied, remat, microbatches):
    folder, each_weight = tiny_llama.write(tie_word_embeddings=tied), np.arange(24, dtype=np.float32) % 3
    plain, ours = (tiny_llama.with_trained_adapters(pretrained(folder, remat=r), only=...) for r in (False, remat))

    def loss(model):
        labels = PADDED["labels"][:, 1:]
        losses = optax.softmax_cross_entropy_with_integer_labels(model(PADDED["input_ids"])[:, :-1], labels.clip(0))
        return jnp.average(losses, weights=(labels >= 0) * each_weight[:, None])

    value, grads = nnx.jit(nnx.value_and_grad(loss))(plain)
    nnx.update(plain, jax.tree.map(lambda x, g: np.asarray(x) - np.asarray(g), nnx.state(plain, nnx.Param), grads))
    data = [example | {"sample_weight": weight} for example, weight in zip(EXAMPLES, each_weight, strict=True)]
    optimizer = nnx.Optimizer(ours, optax.sgd(1.0), wrt=nnx.Param)
    run = bare_fit(ours, Batches(data, 4, pack=56), None, optimizer, num_epochs=1, microbatches=microbatches)
    assert run.step == 1 and run.metrics["train/loss"] == pytest.approx(float(value), rel=1e-5)
    assert_same(ours, plain, 1e-4)


def test_the_loss_never_holds_all_logits_and_remat_keeps_less():
    def scratch(remat):
        graphdef, adapters, rest = nnx.split(
            add_lora(pretrained(folder, remat=remat), rank=2, rngs=nnx.Rngs(0)), nnx.LoRAParam, ...
        )

        def loss(adapters, rest, ids):
            logits = token_loss.deferred_logits(nnx.merge(graphdef, adapters, rest), {"input_ids": ids})
            return token_loss.loss(logits, ids, None, 4096).total

        program = jax.jit(jax.grad(loss)).lower(adapters, rest, np.zeros((8, 128), np.int32))
        kept = jax.eval_shape(lambda a: jax.vjp(lambda a: loss(a, rest, np.zeros((8, 128), np.int32)), a)[1], adapters)
        return program.compile().memory_analysis().temp_size_in_bytes, sum(x.size for x in jax.tree.leaves(kept))

    table = {"model.embed_tokens.weight": np.zeros((4096, 16), np.float32)}
    folder = tiny_llama.write(tiny_llama.arrays() | table, vocab_size=4096)
    (_, kept), (with_remat, kept_with_remat) = scratch(False), scratch(True)
    assert with_remat < 0.6 * 8 * 128 * 4096 * 4 and kept_with_remat < kept / 5


def test_parts_without_a_label_are_skipped():
    calls = []

    def head(features, part):
        jax.debug.callback(lambda part: calls.append(int(part)), part)
        return features

    labels = np.where(np.arange(512).reshape(2, 256) % 5 == 0, 1, -100)
    logits = token_loss.DeferredLogits(jnp.zeros((2, 256, 4)), jax.tree_util.Partial(head))
    mean = token_loss.loss(logits, labels, None, 4)
    assert float(mean.total / mean.count) == pytest.approx(np.log(4)) and calls == [0]  # of 4


def test_blocks_share_one_program_and_frozen_weights_are_not_outputs_of_the_step():
    model = tiny_llama.with_trained_adapters(pretrained(tiny_llama.write(), remat=True), dropout=0.1)
    program = jaxprs.rewrite(jax.make_jaxpr(lambda m: m(PADDED["input_ids"]))(model), lambda *_: None)
    blocks = [eqn.params["jaxpr"] for eqn in program.eqns if eqn.params.get("name") == "_traced_once"]
    assert len(blocks) == 2 and blocks[0] is blocks[1]
    kernel, counts = model.blocks[1].up.kernel[...].unsafe_buffer_pointer(), weights(model, nnx.RngCount)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.LoRAParam)
    run = bare_fit(model, Batches(EXAMPLES, 2, pack=16), None, optimizer, num_epochs=1)
    assert model.blocks[1].up.kernel[...].unsafe_buffer_pointer() == kernel
    assert weights(model, nnx.RngCount) == {name: count + run.step for name, count in counts.items()}


@pytest.mark.release
def test_a_packed_run_with_dropout_resumes_bit_for_bit():
    def train(folder, *callbacks):
        model = pretrained(tiny_llama.write(tie_word_embeddings=False), remat=True)
        add_lora(model, rank=2, only=..., dropout=0.1, rngs=nnx.Rngs(0))
        optimizer, data = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.LoRAParam), Batches(EXAMPLES, 2, pack=16)
        callbacks = [Checkpoint(every=Period(steps=4)), *callbacks]
        options = {"num_epochs": 3, "resume": True, "ckpt_dir": folder, "log_dir": None, "callbacks": callbacks}
        return quiet_fit(model, data, None, optimizer, **options)

    with pytest.raises(ZeroDivisionError):
        train("cut", Callback(lambda run: 1 / 0, every=Period(steps=7)))
    resumed, unbroken = train("cut"), train("whole")
    assert (
        resumed.history == unbroken.history and unbroken.history[-1]["train/loss"] < unbroken.history[0]["train/loss"]
    )
    assert_same(resumed.model, unbroken.model)


def test_bfloat16_is_for_frozen_weights_only():
    full, half = (
        tiny_llama.with_trained_adapters(pretrained(tiny_llama.write(), dtype=dtype)) for dtype in (None, jnp.bfloat16)
    )
    for name, array in weights(half, nnx.Param).items():
        assert array.dtype == (jnp.bfloat16 if "kernel" in name or "embedding" in name else np.float32), name
    assert jax.eval_shape(half, PADDED["input_ids"]).dtype == np.float32
    data, losses = Batches(EXAMPLES, 2, pack=16), []
    for model, compute_dtype in ((full, None), (half, jnp.bfloat16)):
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.LoRAParam)
        run = bare_fit(model, data, None, optimizer, num_epochs=2, compute_dtype=compute_dtype)
        losses.append([row["train/loss"] for row in run.history])
    np.testing.assert_allclose(*losses, rtol=0.02)
    with pytest.raises(UserWarning, match="bfloat16, which rounds small updates away"):
        bare_fit(half, data, None, nnx.Optimizer(half, optax.sgd(0.1), wrt=nnx.Param))
    with pytest.raises(ValueError, match="dtype must be"):
        pretrained("llama", dtype=jnp.float16)


def test_code_that_would_let_packed_examples_see_each_other_is_told():
    class Bigram(nnx.Embed):
        def __call__(self, input_ids):
            return super().__call__(input_ids)

    data, model = Batches(EXAMPLES, 2, pack=16), pretrained(tiny_llama.write())
    for each in (data, list(data)):
        with pytest.raises(TypeError, match="has no argument 'segments'"):
            bare_fit(Bigram(32, 32, rngs=nnx.Rngs(0)), each, task="next_token")
    step = gradient_step(lambda model, batch: model(batch["input_ids"]).mean())
    with pytest.raises(UserWarning, match="does not use their 'segments'"):
        bare_fit(model, data, train_step=step, task=Task("next_token", shift=False))
    with pytest.raises(ValueError, match="order of the examples"):
        predict(model, data)

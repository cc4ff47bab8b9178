"""`generate` against a loop that runs the whole text again for each token."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import tiny_gpt2
import tiny_llama
from flax import nnx
from helpers import Net, assert_same, bare_fit

from nnxfit import Callback
from nnxfit.data import Batches
from nnxfit.models import _generate, add_lora, generate, pretrained

PROMPTS = [[3, 4, 5, 6, 7], [9], [1, 1, 8]]
call = nnx.jit(lambda model, ids: model(ids))


def without_a_cache(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(np.asarray(call(model, np.array([ids + [0] * (12 - len(ids))])))[0, len(ids) - 1].argmax()))
    return ids[len(prompt) :]


@pytest.fixture
def llama():
    return pretrained(tiny_llama.write(tie_word_embeddings=False))


@pytest.mark.slow
@pytest.mark.lower_bounds
@pytest.mark.parametrize("family", [pytest.param("gpt2", marks=pytest.mark.release), "mistral"])
def test_each_prompt_gets_the_text_that_it_would_get_alone(family):
    windowed = {"model_type": "mistral", "sliding_window": 3, "tie_word_embeddings": False}
    untied = tiny_gpt2.arrays() | {"lm_head.weight": np.random.default_rng(1).standard_normal((20, 8), np.float32)}
    folder = tiny_gpt2.write(untied, tie_word_embeddings=False) if family == "gpt2" else tiny_llama.write(**windowed)
    model = pretrained(folder)
    expected = [
        without_a_cache(tiny_llama.with_trained_adapters(nnx.clone(model), alpha=20), each, 7) for each in PROMPTS
    ]
    assert expected != [without_a_cache(model, each, 7) for each in PROMPTS]
    tiny_llama.with_trained_adapters(model, alpha=20, dropout=0.5).train()
    assert generate(model, PROMPTS, max_new_tokens=7, stop=[]) == expected
    assert not model.blocks[0].attention.deterministic


@pytest.mark.slow
def test_texts_end_at_their_end_tokens_and_later_calls_compile_nothing(llama, caplog):
    whole = generate(llama, PROMPTS, max_new_tokens=9, stop=[])
    ends = [whole[0][3], whole[1][1]]
    expected = [text[: next((i + 1 for i, token in enumerate(text) if token in ends), 9)] for text in whole]
    with jax.log_compiles():
        assert generate(llama, PROMPTS, max_new_tokens=9, stop=ends) == expected
        assert generate(llama, [PROMPTS[1], [5] * 11, PROMPTS[0]], max_new_tokens=2, stop=31)[::2] == [
            whole[1][:2],
            whole[0][:2],
        ]
    assert "Compiling" not in caplog.text
    Path("llama/generation_config.json").write_text(json.dumps({"eos_token_id": ends, "repetition_penalty": 1.1}))
    with pytest.warns(UserWarning, match="comes with repetition_penalty"):
        assert generate(pretrained("llama"), PROMPTS, max_new_tokens=9) == expected


@pytest.mark.slow
def test_many_prompts_come_back_in_their_order_with_draws_that_follow_the_seed(llama, monkeypatch):
    prompts, options = PROMPTS * 2, {"max_new_tokens": 5, "temperature": 2, "stop": []}
    together = generate(llama, prompts, **options)
    assert together[:3] != together[3:] and together != generate(llama, prompts, **options, seed=1)
    monkeypatch.setattr(_generate, "_MOST_ROWS", 4)
    assert generate(llama, prompts, **options) == together


@pytest.mark.slow
@pytest.mark.parametrize(("top_k", "top_p"), [pytest.param(None, None, marks=pytest.mark.release), (6, 0.8)])
def test_tokens_are_drawn_with_the_right_probabilities(llama, top_k, top_p):
    logits = np.float64(call(llama, np.array([PROMPTS[0]]))[0, -1]) / 1.5
    order = np.argsort(-logits)[:top_k]
    expected = np.exp(logits[order]) / np.exp(logits[order]).sum()
    expected *= np.cumsum(expected) - expected < (top_p or 2)
    tokens = generate(llama, PROMPTS[:1] * 3200, max_new_tokens=1, temperature=1.5, top_k=top_k, top_p=top_p)
    found = np.bincount(np.ravel(tokens), minlength=32) / 3200
    np.testing.assert_allclose(found[order], expected / expected.sum(), atol=0.03)
    assert found[order][expected > 0].sum() == pytest.approx(1)


@pytest.mark.slow
def test_a_callback_generates_without_changing_the_run():
    def train(*callbacks):
        model = add_lora(pretrained(tiny_llama.write()), rank=2, dropout=0.2, rngs=nnx.Rngs(0))
        optimizer, data = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.LoRAParam), tiny_llama.examples()
        return bare_fit(model, Batches(data, 2, pack=16), None, optimizer, num_epochs=3, callbacks=callbacks)

    texts = []
    speaking = train(Callback(lambda run: texts.append(generate(run.model, PROMPTS, max_new_tokens=4)), every=1))
    assert_same(speaking.model, train().model)
    assert texts[-1] == generate(speaking.model, PROMPTS, max_new_tokens=4) != texts[0]


def test_mistakes_are_named(llama):
    for prompts, options, message in [
        (["Hello"], {}, "Tokenise text first"),
        ([3, 4], {}, r"For one prompt, pass \[ids\]"),
        ({"input_ids": [[3]]}, {}, r"Pass its \['input_ids'\]"),
        ([[3], []], {}, "Prompt 1 is empty"),
        ([[3], [32]], {}, "prompt 1 must be from 0 to 31, got 32"),
        ([[3]], {"temperature": -1}, "temperature"),
        ([[3]], {"temperature": 1, "top_p": 90}, "top_p must be above 0 and at most 1"),
        ([[3]], {"stop": "\n"}, "ids of single tokens"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            generate(llama, prompts, max_new_tokens=2, **options)
    with pytest.raises(ValueError, match="at most 12 tokens"):
        generate(pretrained(tiny_gpt2.write()), PROMPTS, max_new_tokens=9)
    for model in (Net(), pretrained("llama", classes=2)):
        with pytest.raises(TypeError, match="takes a language model"):
            generate(model, PROMPTS, max_new_tokens=2)
    with pytest.warns(UserWarning, match="top_k and top_p are ignored"):
        assert generate(llama, [], max_new_tokens=2, top_k=5) == []


@pytest.mark.slow
def test_logits_that_are_not_finite_are_an_error(llama):
    llama.norm.scale[...] *= np.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        generate(llama, PROMPTS, max_new_tokens=9)

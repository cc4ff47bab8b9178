"""Each example, run with a user's flags, learns."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tiny_llama
from flax import nnx
from helpers import FASHION_MNIST, ROOT, checkpoints, python
from PIL import Image

import nnxfit

pytestmark = pytest.mark.slow
release = pytest.mark.release
EXAMPLES = ROOT / "examples"


def example(name, flags="", subset=None):
    """Runs it in this process, which has JAX imported. Returns its variables, and what it printed as `output`."""
    script = str(EXAMPLES / f"{name}.py")
    data = ["--data", str(FASHION_MNIST), "--subset", str(subset)] if subset else []
    with (
        mock.patch.object(sys, "argv", [script, *flags.split(), *data]),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        names = runpy.run_path(script, run_name="__main__")
    return SimpleNamespace(**names, output=output.getvalue())


def numbers(pattern, output):
    return [float(each) for found in re.finditer(pattern, output) for each in found.groups()]


def reported_accuracy(script):
    (accuracy,) = numbers(r"test accuracy ([\d.]+)", script.output)
    return accuracy


def last_run():
    return nnxfit.load_run("logs")


@pytest.mark.parametrize(("images", "accuracy"), [(3200, 0.8), pytest.param(60_000, 0.89, marks=release)])
def test_the_mlp_recipe_learns_and_another_process_loads_the_same_model(images, accuracy):
    python(EXAMPLES / "mnist.py", "--data", FASHION_MNIST, "--subset", images)
    run = last_run()
    assert run.best.value >= accuracy and checkpoints(run.ckpt_dir) == [run.best.path.name]
    model = nnxfit.load_ckpt(nnxfit.models.MLP((784, 256, 128, 10), rngs=nnx.Rngs(1)), "./checkpoints")
    test = nnxfit.data.read_idx(FASHION_MNIST)[1]
    assert nnxfit.evaluate(model, (test["image"][:images], test["label"][:images]))["accuracy"] == run.best.value


@release
def test_conv_recipe():
    example("mnist", "--model conv --epochs 3 --batch-size 32", 3200)
    assert last_run().best.value > 0.8


@pytest.mark.parametrize(
    ("flags", "images", "accuracy"),
    [("--samples 6400 --eval-steps 10", 2560, 0.75), pytest.param("", 60_000, 0.9, marks=release)],
)
def test_a_cnn_is_chosen_on_the_validation_set_and_reported_on_the_test_set(flags, images, accuracy):
    script, run = example("flax_cnn", flags, images), last_run()
    model = nnxfit.load_ckpt(script.model, run.best.path)

    def share_right(part):
        return np.mean(nnxfit.predict(model, part["image"]).argmax(-1) == part["label"])

    assert run.best.value == pytest.approx(share_right(script.validation)) and len(checkpoints(run.ckpt_dir)) == 3
    assert accuracy <= reported_accuracy(script) == pytest.approx(share_right(script.test), abs=1e-4)


@release
def test_a_transformer_on_padded_text_beats_the_most_common_label():
    script = example("text_transformer", "--epochs 1")
    assert reported_accuracy(script) > max(script.baseline + 0.05, 0.9)


@release
def test_char_lm():
    assert float(re.search(r"bits per character (\S+)", example("char_lm", "--steps 150").output)[1]) < 3.6


@release
def test_vae():
    (reported,) = numbers(r"test ELBO (\S+)", example("vae", "--epochs 8", 2048).output)
    elbo = [row["test/elbo"] for row in last_run().history]
    assert min(elbo[-1], reported) > max(elbo[0] + 30, -330)


@release
def test_gan():
    example("gan", "--steps 3000")
    assert last_run().metrics["distance"] < 0.25 and last_run().metrics["coverage"] > 0.8


@release
def test_denoise():
    assert example("denoise", "--epochs 2 --patches 512").after > 23 and Path("denoised.png").exists()


@release
def test_finetune():
    script = example("finetune", subset=6000)
    assert "Left out of the load: head/bias, head/kernel" in script.output and reported_accuracy(script) > 0.75


@release
def test_augmented_convnet():
    example("augmented_convnet", "--epochs 3 --filters 8 --shift 1", 2560)
    assert last_run().best.value > 0.55


def test_the_sweep_ranks_rates_by_their_runs_and_names_a_checkpoint_that_has_learnt():
    script = example("sweep_rates", subset=2560)
    runs = [nnxfit.load_run(path.parent) for path in Path("checkpoints").rglob("run.json")]
    scores = {(run.hparams["lr"], run.hparams["seed"]): run.best.value for run in runs}
    assert len(runs) == len(scores) == 12
    means = {rate: np.mean([scores[rate, seed] for seed in range(3)]) for rate in script.rates}
    ranked = sorted(means, key=means.get, reverse=True)
    printed = re.findall(r"^ *\d +(\S+) +(\S+) +\S+ +3 *$", script.output, re.MULTILINE)
    np.testing.assert_allclose(np.float64(printed), [(rate, means[rate]) for rate in ranked], atol=1e-4)
    # The range test has put the best rate inside the swept range.
    assert min(means) < ranked[0] < max(means)

    path = re.search(r"best checkpoint: (.*)", script.output)[1]
    model = nnxfit.load_ckpt(nnxfit.models.MLP((784, 128, 10), rngs=nnx.Rngs(9)), path)
    chosen_on, tested_on = (
        np.mean(np.argmax(model(part["image"]), -1) == part["label"]) for part in (script.validation, script.test)
    )
    assert chosen_on == pytest.approx(max(scores[ranked[0], seed] for seed in range(3)), abs=5e-4)
    assert 0.7 < tested_on == pytest.approx(reported_accuracy(script), abs=5e-4)
    for picture in ("range_test.png", "sweep.png"):
        assert np.asarray(Image.open(picture).convert("L")).std() > 0


@release
def test_shadow_models():
    flags = "--num-experiments 6 --epochs 20 --batch 50 --lr 0.03 --eval-epochs 10 --save-epochs 10 --patience 20"
    example("shadow_models", f"{flags} --expid 2", 1000)
    assert "6 shadow models on 1,000 examples" in example("shadow_models", flags, 1000).output
    runs = [nnxfit.load_run(path.parent) for path in Path().glob("checkpoints/*/*/scores.npy")]
    assert len(runs) == 6 and all(run.best.value > 0.45 and run.metrics["train/penalty"] > 0 for run in runs)


def test_an_optuna_study_prunes_trials_and_mlflow_has_each_with_its_status():
    import mlflow

    store = f"sqlite:///{Path('mlflow.db').resolve()}"  # MLflow keeps a store open by its URI, from test to test
    script = example("optuna_mlflow", f"--trials 8 --epochs 4 --tracking-uri {store}", 1280)
    rows = nnxfit.list_runs().rows
    client = mlflow.MlflowClient(store)
    tracked = client.search_runs([client.get_experiment_by_name("optuna").experiment_id])
    assert {run.info.run_name: run.data.tags["nnxfit.status"] for run in tracked} == {
        row["name"]: row["status"] for row in rows
    }
    assert len(rows) == 8 and {row["status"] for row in rows} == {"finished", "pruned"}
    assert reported_accuracy(script) > 0.7


@release
def test_minilm_beats_the_most_common_subject():
    output = example("finetune_minilm", "--subset 40 --length 16 --epochs 2").output
    accuracy, baseline = map(float, re.search(r"accuracy (\S+); always the most common subject (\S+)", output).groups())
    assert accuracy > baseline + 0.15 and "attention_mask with 0" in output


@release
def test_smollm2_learns_dates_and_its_adapter_gives_the_same_answers_in_peft():
    peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))
    script = example("tune_smollm")
    before, after = map(int, re.findall(r"right \w+: (\d+)%", script.output))
    assert before < 20 and after > 80
    base = transformers.AutoModelForCausalLM.from_pretrained(script.name, dtype=torch.float32)
    theirs, prompts = peft.PeftModel.from_pretrained(base, "adapter"), script.prompts
    expected = [theirs.generate(torch.tensor([each]), max_new_tokens=12)[0, len(each) :].tolist() for each in prompts]
    assert nnxfit.models.generate(script.model, prompts, max_new_tokens=12) == expected


def test_dpo_learns_and_its_loss_is_trls():
    peft, trl, transformers, datasets = map(pytest.importorskip, ("peft", "trl", "transformers", "datasets"))
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    table = np.random.default_rng(0).standard_normal((len(tokenizer), 16), np.float32)
    tiny_llama.write(tiny_llama.arrays() | {"model.embed_tokens.weight": table}, vocab_size=len(table))
    tokenizer.save_pretrained("llama")
    script = example("dpo", "--model llama --pairs 32")
    assert last_run().metrics["test/loss"] < 0.68

    preferences, load = script.preferences[:4], transformers.AutoModelForCausalLM.from_pretrained
    trainer = trl.DPOTrainer(
        peft.PeftModel.from_pretrained(load("llama"), "dpo-adapter").merge_and_unload(),
        load("llama"),
        trl.DPOConfig("trl", use_cpu=True, bf16=False, report_to="none", beta=0.1),
        train_dataset=(data := datasets.Dataset.from_list(preferences)),
        eval_dataset=data,
        processing_class=tokenizer,
    )
    batch = next(iter(nnxfit.data.Batches(list(map(script.as_pair, preferences)), pad=True)))
    ours = nnx.jit(lambda model: script.objective(model, batch)[0].mean())(script.model)
    assert float(ours) == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-4) and ours < 0.68


@release
def test_dinov2_beats_itself_from_scratch_by_a_wide_margin_and_names_new_images():
    script = example("finetune_dinov2")
    scratch, tuned = numbers(r"test accuracy (\S+)", script.output)
    assert tuned > max(0.7, scratch + 0.15) and script.found["confusion"].sum() == 400
    assert len(re.findall(rf"^\d+\.png ({'|'.join(script.NAMES)})$", script.output, re.MULTILINE)) == 5


@release
def test_the_tagger_finds_code_and_arguments():
    assert numbers(r"three tags: ([\d.]+)", example("tag_tokens").output)[0] > 0.45


@release
def test_tuned_embeddings_find_more_names():
    before, after = numbers(r"([\d.]+) before, ([\d.]+) after", example("embed_sentences").output)
    assert after > before + 0.04


@release
def test_a_student_learns_more_from_the_teacher_than_from_the_labels():
    _, alone, student = numbers(r"test accuracy (\S+)", example("distill").output)
    assert student > max(alone, 0.82)


@release
def test_folds_of_a_table_do_as_well_as_logistic_regression():
    ours, theirs = numbers(r"MLP ([\d.]+), logistic regression ([\d.]+)", example("table_folds").output)
    assert ours > max(theirs - 0.03, 0.9) and len(nnxfit.list_runs().rows) == 10

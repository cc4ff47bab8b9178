"""Each example, run as a user runs it, learns."""

import re
from pathlib import Path

import pytest
from flax import nnx
from helpers import FASHION_MNIST, ROOT, checkpoints, python

import nnxfit

pytestmark = pytest.mark.slow


def example(name, flags="", subset=None):
    data = ["--data", FASHION_MNIST, "--subset", subset] if subset else []
    return python(ROOT / "examples" / f"{name}.py", *flags.split(), *data)


def last_run():
    return nnxfit.load_run("logs")


def test_the_mlp_recipe_reaches_89_percent_and_a_new_process_gets_the_same():
    example("mnist", subset=60_000)
    run = last_run()
    assert run.best.value >= 0.89 and checkpoints(run.ckpt_dir) == [run.best.path.name]
    model = nnxfit.load_ckpt(nnxfit.models.MLP((784, 256, 128, 10), rngs=nnx.Rngs(1)), "./checkpoints")
    assert nnxfit.evaluate(model, nnxfit.data.read_idx(FASHION_MNIST)[1])["accuracy"] == run.best.value


def test_conv_recipe():
    example("mnist", "--model conv --epochs 3 --batch-size 32", 3200)
    assert last_run().best.value > 0.8


def test_a_cnn_that_takes_rngs_at_the_call_reaches_90_percent():
    reloaded = float(re.search(r"reloaded accuracy (\S+)", example("flax_cnn", "--epochs 2", 60_000))[1])
    assert reloaded == pytest.approx(last_run().best.value, abs=1e-4) and reloaded >= 0.9


def test_a_transformer_on_padded_text_beats_the_most_common_label():
    baseline = float(re.search(r"no spaces at all (\S+)", example("text_transformer", "--epochs 1"))[1])
    assert last_run().best.value > max(baseline + 0.05, 0.9)


def test_steps():
    example("mnist_steps", "--eval-steps 20", 1024)
    run = last_run()
    assert run.status == "stopped" and run.best.value > 0.75 and len(checkpoints(run.ckpt_dir)) == 3


def test_char_lm():
    assert float(re.search(r"bits per character (\S+)", example("char_lm", "--steps 150"))[1]) < 3.6


def test_vae():
    example("vae", "--epochs 8", 2048)
    elbo = [row["test/elbo"] for row in last_run().history]
    assert elbo[-1] > max(elbo[0] + 30, -330)


def test_gan():
    example("gan", "--steps 3000")
    assert last_run().metrics["distance"] < 0.25 and last_run().metrics["coverage"] > 0.8


def test_denoise():
    example("denoise", "--epochs 2 --patches 512")
    assert last_run().best.value > 23 and Path("denoised.png").exists()


def test_finetune():
    assert "Left out of the load: head/bias, head/kernel" in example("finetune", subset=6000)
    assert last_run().best.value > 0.75


def test_natural_gradient():
    example("natural_gradient", "--steps 100", 6400)
    assert last_run().best.value > 0.81


def test_augmented_convnet():
    example("augmented_convnet", "--epochs 3 --filters 8 --shift 1", 2560)
    assert last_run().best.value > 0.55


def test_sweep():
    assert "best checkpoint:" in example("sweep_rates", subset=2560) and Path("sweep.png").exists()


def test_shadow_models():
    flags = "--num-experiments 6 --epochs 20 --batch 50 --lr 0.03 --eval-epochs 10 --save-epochs 10 --patience 20"
    example("shadow_models", f"{flags} --expid 2", 1000)
    assert "6 shadow models on 1,000 examples" in example("shadow_models", flags, 1000)
    runs = [nnxfit.load_run(path.parent) for path in Path().glob("checkpoints/*/*/scores.npy")]
    assert len(runs) == 6 and all(run.best.value > 0.45 and run.metrics["train/penalty"] > 0 for run in runs)


def test_an_optuna_study_prunes_trials_and_mlflow_has_each_with_its_status():
    import mlflow

    example("optuna_mlflow", "--trials 8 --epochs 4", 1280)
    rows = nnxfit.list_runs().rows
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    tracked = client.search_runs([client.get_experiment_by_name("optuna").experiment_id])
    assert {run.info.run_name: run.data.tags["nnxfit.status"] for run in tracked} == {
        row["name"]: row["status"] for row in rows
    }
    assert len(rows) == 8 and {row["status"] for row in rows} == {"finished", "pruned"}

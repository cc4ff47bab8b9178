import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from helpers import Net, assert_same, blobs, compilations, environment, python, quiet_fit

import nnxfit
from nnxfit import Best, Callback, Checkpoint, Period, load_ckpt, sweep
from nnxfit._sweep.settings import expand

DATA, TEST = blobs(48), blobs(32, seed=1)
ARGUMENTS = {"num_epochs": 4, "batch_size": 16, "best": Best("loss")}


def build(hparams):
    with open("built", "a") as file:
        file.write(f"{hparams}\n")
    return Net(seed=hparams["seed"], stateful=True, width=14), optax.adam(hparams["lr"])


def run_sweep(rates=(1e-3, 0.03, 0.01), **changes):
    return sweep(build, {"lr": list(rates)}, DATA, TEST, seeds=[0, 1], progress=False, **ARGUMENTS | changes)


def built():
    return Path("built").read_text().splitlines()


@pytest.mark.slow
def test_runs_equal_those_done_alone_and_are_ranked():
    table = run_sweep()
    assert [row["hparams"] for row in table.rows] == [{"lr": 0.03}, {"lr": 0.01}, {"lr": 1e-3}]
    for hparams, run in table.runs:
        model, tx = build(hparams)
        alone = quiet_fit(model, DATA, TEST, tx, seed=hparams["seed"], **ARGUMENTS)
        assert run.history == alone.history and (run.log_dir / "hparams.json").exists()
        assert_same(*(load_ckpt(build(hparams)[0], each.ckpt_dir) for each in (run, alone)))
    scores = [run.best.value for hparams, run in table.runs if hparams["lr"] == 0.03]
    assert (table.rows[0]["mean"], table.rows[0]["std"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
    assert nnxfit.evaluate(load_ckpt(Net(stateful=True, width=14), table.best.path), TEST, batch_size=16)[
        "loss"
    ] == min(scores)
    assert str(table).splitlines()[2].split()[:3] == ["1", "0.03", f"{np.mean(scores):.4f}"]
    assert table.plot("sweep.png").axes[0].get_yticklabels()[0].get_text() == "lr=0.03"


@pytest.mark.slow
def test_seeds_subsets_and_numbers_compile_once():
    def build(hparams):
        subset = blobs(hparams["examples"], seed=hparams["seed"])
        return {
            "model": Net(seed=hparams["seed"], width=15),
            "optimizer": optax.sgd(hparams["lr"], 0.9),
            "train_ds": subset,
        }

    with compilations() as compiled:
        table = sweep(
            build, {"lr": [0.1, 0.9], "examples": [32, 64], "seed": [3, 4]}, None, TEST, progress=False, **ARGUMENTS
        )
    assert len(table.runs) == 8 and compiled.count("jit(nnxfit_steps)") == 2  # training, and evaluation


@pytest.mark.slow
def test_a_second_call_does_only_what_is_new_and_a_diverged_run_is_recorded():
    first = run_sweep([np.inf, 0.01])
    files = set(Path().rglob("*"))
    second = run_sweep([0.01, 0.02, np.inf])
    assert len(built()) == 6 and files < set(Path().rglob("*"))
    assert [(row["hparams"]["lr"], row["diverged"]) for row in second.rows] == [(0.02, 0), (0.01, 0), (np.inf, 2)]
    assert first.rows[0] == second.rows[1] and "diverged" in str(second)
    with pytest.raises(ValueError, match="another name"):
        run_sweep(num_epochs=5)
    with pytest.raises(ValueError, match="another name"):
        sweep(lambda hparams: build(hparams), {"lr": [0.01]}, DATA, TEST, **ARGUMENTS)


@pytest.mark.slow
def test_a_run_with_a_damaged_record_is_done_again_once():
    first = run_sweep([0.01])
    (first.runs[0][1].ckpt_dir / "run.json").write_text('{"format": 1, "log_na')
    with pytest.warns(UserWarning, match=r"run\.json is truncated.*does this run again"):
        assert run_sweep([0.01]).rows == first.rows
    assert run_sweep([0.01]).rows == first.rows and len(built()) == 3


@pytest.mark.slow
def test_a_finished_sweep_takes_file_operations_in_proportion_to_its_runs():
    def call(count):
        return sweep(build, {"lr": 0.01}, DATA, TEST, seeds=range(count), log_dir=None, progress=False, **ARGUMENTS)

    def count_operation(frame, event, function):
        operations[-1] += event == "c_call" and function.__module__ in ("posix", "io", "_io")

    run, operations = call(1).runs[0][1].ckpt_dir, []
    for count in (10, 40):
        for name in expand({"lr": 0.01}, range(count)):
            if not list(run.parent.glob(f"{name}_*")):
                shutil.copytree(run, run.with_name(f"{name}_20260101-120000"))
        operations.append(0)
        sys.setprofile(count_operation)
        try:
            table = call(count)
        finally:
            sys.setprofile(None)
        assert len(table.runs) == count and len(built()) == 1
    assert 2 * operations[0] < operations[1] <= 4 * operations[0]


@pytest.mark.slow
def test_a_random_key_may_be_a_setting():
    key = jax.random.key(7)
    ((_, run),) = sweep(build, {"lr": 0.01, "key": key}, DATA, TEST, progress=False, **ARGUMENTS).runs
    assert json.loads((run.log_dir / "hparams.json").read_text())["key"] == jax.random.key_data(key).tolist()


@pytest.mark.slow
def test_a_sweep_killed_midway_gives_the_table_of_an_unbroken_one():
    python(__file__, "die", returncode=-signal.SIGKILL)
    assert len(built()) == 3
    resumed = run_sweep()
    assert len(built()) == 7 and len(list(Path().glob("checkpoints/sweep/*/run.json"))) == 6
    unbroken = run_sweep(name="unbroken")
    assert resumed.rows == unbroken.rows and str(resumed) == str(unbroken)


@pytest.mark.slow
def test_processes_share_a_sweep_and_do_each_run_once():
    workers = [
        subprocess.Popen([sys.executable, __file__], env=environment(), stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    tables = [worker.communicate(timeout=300)[0] for worker in workers]
    assert tables == [f"{run_sweep()}\n"] * 2
    assert len(built()) == len(set(built())) == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": []}, "no runs"),
        ({"lr": [0.1, 0.1]}, "Remove the repeat"),
        ([0.1], "list of dicts"),
        ({"lr": object()}, "memory address"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(build, settings, DATA)


@pytest.mark.slow
def test_progress_names_only_what_differs(capsys):
    sweep(build, {"lr": [0.1, 0.2], "note": "shared"}, DATA, TEST, **ARGUMENTS)
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == ["[1/2] lr=0.1", "[2/2] lr=0.2"]


if __name__ == "__main__":

    def die(run):
        if len(built()) == 3 and run.step == 8 and run.best and sys.argv[1:]:
            os.kill(os.getpid(), signal.SIGKILL)

    print(run_sweep(callbacks=[Checkpoint(every=Period(steps=5)), Callback(die, every=Period(steps=1))]))

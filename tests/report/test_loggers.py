"""The user's loggers, and what the real clients of MLflow and W&B have recorded."""

import json
import logging
import signal
import threading
import warnings
from collections import defaultdict
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Crash, Net, bare_fit, blobs, crash_at, python, quiet_fit, scalars

import nnxfit
from nnxfit import Callback, Checkpoint, Period
from nnxfit._compat.trackers import records
from nnxfit._report import tracker, user
from nnxfit._report.series import Names
from nnxfit.loggers import MLflow, WandB

pytestmark = pytest.mark.xdist_group("loggers")
DATA = blobs(48)
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


@pytest.fixture(autouse=True)
def stay_on_this_machine(monkeypatch):
    for name, value in (OFFLINE | {"MLFLOW_ALLOW_FILE_STORE": "true"}).items():
        monkeypatch.setenv(name, value)


def train(loggers, epochs=4, tx=None, **more):
    arguments = {"batch_size": 16, "num_epochs": epochs, "resume": True, "loggers": loggers}
    return quiet_fit(Net(), DATA, DATA, tx or optax.sgd(0.1), **arguments | more)


class Rows:
    def __init__(self, fails_at=()):
        self.rows, self.hooks, self.fails_at = [], [], fails_at

    def on_start(self, info):
        self.hooks.append(info)

    def log(self, row):
        if row["step"] in self.fails_at:
            raise ConnectionError("down")
        self.rows.append(dict(row))
        row.clear()

    def on_end(self, status):
        self.hooks.append(status)


def test_a_logger_gets_each_row_and_its_hooks():
    logger = Rows()
    run = bare_fit(
        Net(), DATA, DATA, optax.sgd(0.1), num_epochs=4, batch_size=16, hparams={"a": {"b": 1}}, loggers=[logger]
    )
    assert logger.rows == run.history and [row["step"] for row in logger.rows] == [3, 6, 9, 12]
    assert logger.hooks[0]["hparams"] == run.hparams == {"a": {"b": 1}} and logger.hooks[1:] == ["finished"]


def test_rows_come_once_over_a_resume_and_missed_ones_come_later():
    first, second, third = Rows(fails_at=(3, 6)), Rows(), Rows()
    with pytest.warns(UserWarning, match="Rows failed in log .ConnectionError: down") as caught, pytest.raises(Crash):
        train([first], 5, callbacks=[crash_at(12)])
    assert sum("logger" in str(each.message) for each in caught) == 1
    assert [row["step"] for row in first.rows] == [9] and first.hooks[1] == "failed"
    run = train([second], 5)
    assert sorted(first.rows + second.rows, key=lambda row: row["step"]) == run.history
    assert [first.hooks[0][key] for key in ("id", "name")] == [second.hooks[0]["id"], run.ckpt_dir.name]
    train([third, late := Rows()], 5)
    assert third.rows == [] and late.rows == run.history


def test_steps_that_come_out_otherwise_the_second_time_give_a_warning():
    def ruin(run):
        run.model.head.bias[...] += jnp.nan

    logger, saving = Rows(), Checkpoint(every=Period(steps=4))
    with pytest.raises(FloatingPointError):
        train([logger], callbacks=[saving, Callback(ruin, every=Period(steps=7))])
    with pytest.warns(UserWarning) as caught:
        train([logger], tx=optax.sgd(0.01))
    assert sum("Steps 6 to 6 were logged before" in str(each.message) for each in caught) == 1
    assert [row["step"] for row in logger.rows] == [3, 6, 9, 12] and logger.hooks[1] == "diverged"


def test_a_slow_logger_warns_once(monkeypatch):
    monkeypatch.setattr(user, "_SECONDS_THAT_ARE_SLOW", 0)
    monkeypatch.setattr(user, "_SHARE_THAT_IS_SLOW", 0)
    with pytest.warns(UserWarning, match="of the run's time") as caught:
        train([Rows()])
    assert sum("logger" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("wrong", ["wandb", [print], [MLflow], [logging.getLogger("a")]])
def test_what_is_no_logger_is_refused_before_any_folder_is_made(wrong):
    with pytest.raises(TypeError, match=r"log\(row\)"):
        train(wrong)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("seed", range(5))
def test_any_names_become_ones_that_mlflow_takes(seed):
    validation = pytest.importorskip("mlflow.utils.validation")
    from nnxfit._report.mlflow import _accepted

    random = np.random.default_rng(seed)
    given = {
        "".join(random.choice([*"ab/._ @é\n", "..", "x" * 300, "é" * 130], random.integers(6))): i for i in range(150)
    }
    named = Names(lambda name, taken: _accepted(name, taken, as_files=True)).rename(given)
    assert list(named.values()) == list(given.values())
    for name in named:
        validation._validate_metric(name, 1.0, 0, 0)
        assert not any(other.startswith(f"{name}/") for other in named)


def in_mlflow(uri):
    """The one run in the store, and each metric's (step, value) pairs."""
    client = pytest.importorskip("mlflow").MlflowClient(uri)
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return run, {name: sorted((m.step, m.value) for m in points) for name, points in history.items()}


def in_wandb():
    """The records of all offline attempts by kind, and each name's (step, value) pairs."""
    from wandb.proto.wandb_internal_pb2 import Record

    kinds, curves = defaultdict(list), defaultdict(list)
    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        for record in map(Record.FromString, records(file)):
            kinds[kind].append(getattr(record, kind)) if (kind := record.WhichOneof("record_type")) else None
    for row in kinds["history"]:
        values = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for name, value in values.items():
            curves[name].append((values["_step"], value))
    return kinds, curves


def log_everything(run):
    run.log({"acc@5": 0.25, "acc_5": 0.5, "_step": -1.0, "norm": 1.0, "norm/a": 2.0})
    run.log(picture=np.eye(4), spread=np.arange(10), story="<b>hi</b>")


def per_class(model, batch):
    return {"loss": 1.0, "recall": nnxfit.metrics.summed(lambda total: total, jnp.arange(2.0))}


@pytest.mark.slow
def test_the_trackers_have_tensorboards_curves_the_hparams_the_media_and_the_status(tmp_path):
    pytest.importorskip("wandb"), pytest.importorskip("mlflow")
    uri, hparams = str(tmp_path / "mlruns"), {"lr": 0.1, "a?": {"b": "x" * 7000}, "_wandb": 1}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="MLflow (failed|has not)|W&B")
        run = train(
            [MLflow("study", tracking_uri=uri, tags={"by": "me"}), WandB("study", dir=tmp_path)],
            hparams=hparams,
            eval_step=per_class,
            callbacks=[Callback(log_everything, every=Period(steps=4))],
        )
    (recorded, mlflow), (kinds, wandb) = in_mlflow(uri), in_wandb()
    expected = {name: points for name, points in scalars(run.log_dir).items() if not name.startswith("live/")}
    assert {"test/recall/1", "train/examples_per_second", "metric/loss"} < expected.keys()
    for name, points in expected.items():
        np.testing.assert_allclose(mlflow[{"acc@5": "acc_5_2", "norm/a": "norm.a"}.get(name, name)], points, rtol=1e-6)
        np.testing.assert_allclose(wandb[{"_step": "'_step"}.get(name, name)], points, rtol=1e-6)

    assert (recorded.info.status, recorded.info.run_name, recorded.data.tags["by"]) == (
        "FINISHED",
        run.ckpt_dir.name,
        "me",
    )
    assert recorded.data.params == {"lr": "0.1", "a_.b": "x" * 5997 + "...", "_wandb": "1"}
    (artifacts,) = Path(uri).glob("*/*/artifacts")
    assert (artifacts / "text/story/step-00000008.txt").read_text() == "<b>hi</b>"
    assert sum(json.loads((artifacts / "histograms/step-00000004.json").read_text())["spread"]["counts"]) == 10
    assert len(list(artifacts.glob("images/picture/*.png"))) == 3

    config = {item.key: json.loads(item.value_json) for item in kinds["run"][0].config.update}
    assert (config["lr"], config["a?"], config["'_wandb"]) == (0.1, hparams["a?"], 1)
    assert [step for step, _ in wandb["picture._type"]] == [4, 8, 12] and sum(wandb["spread.values"][0][1]) == 10
    assert [each.exit_code for each in kinds["exit"]] == [0] and "finished" in str(kinds["summary"])


KILLED = """
import json, os, signal, sys, time, optax, nnxfit
from helpers import *
from nnxfit.loggers import MLflow, WandB

class Lines:
    def log(self, row):
        with open("rows.jsonl", "a") as file:
            print(json.dumps(row), file=file)

def kill(run):
    if run.step == int(sys.argv[1]):
        while not list(Path().glob("checkpoints/*/step-*")) or "\\x209" not in "".join(
            path.read_text() for path in Path().glob("mlruns/*/*/metrics/epoch")
        ):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

quiet_fit(
    Net(), blobs(48), blobs(48), optax.sgd(0.1), batch_size=16, num_epochs=5, resume=True,
    loggers=[Lines(), MLflow(tracking_uri=os.path.abspath("mlruns")), WandB()],
    callbacks=[nnxfit.Checkpoint(every=nnxfit.Period(steps=7)), nnxfit.Callback(kill, every=1)],
)
"""


@pytest.mark.slow
def test_a_run_that_is_killed_and_resumed_has_each_step_once_everywhere(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # or the service of an earlier test would outlive the kill
    pytest.importorskip("wandb"), pytest.importorskip("mlflow")
    python("-c", KILLED, 12, returncode=-signal.SIGKILL)  # the row of step 9 is out, and the resume point is at 7
    assert [row["status"] for row in nnxfit.list_runs().rows] == ["killed"]
    python("-c", KILLED, 0)
    run = nnxfit.load_run("checkpoints")
    expected = [(row["step"], row["test/loss"]) for row in run.history]
    assert [step for step, _ in expected] == [3, 6, 9, 12, 15]
    (recorded, mlflow), (kinds, wandb) = in_mlflow(str(tmp_path / "mlruns")), in_wandb()
    assert mlflow["test/loss"] == wandb["test/loss"] == expected and recorded.info.status == "FINISHED"
    assert len({each.run_id for each in kinds["run"]}) == 1
    assert list(map(json.loads, Path("rows.jsonl").read_text().splitlines())) == run.history
    np.testing.assert_allclose(scalars(run.log_dir)["test/loss"], expected, rtol=1e-6)


@pytest.mark.slow
def test_wandb_offline_gets_no_step_twice(tmp_path):
    pytest.importorskip("wandb")
    for epochs in (2, 4):
        train([WandB(dir=tmp_path)], epochs, hparams={"spans": "blocks" * 15_000})
    assert [step for step, _ in in_wandb()[1]["test/loss"]] == [3, 6, 9, 12]


def test_a_broken_store_warns_once_and_a_resume_sends_what_it_missed(tmp_path):
    pytest.importorskip("mlflow")
    (store := tmp_path / "mlruns").write_text("not a folder")
    with pytest.warns(UserWarning, match="MLflow failed") as caught:
        run = train([MLflow(tracking_uri=store)])
    assert run.status == "finished" and sum("MLflow" in str(each.message) for each in caught) == 1
    store.unlink()
    train([MLflow(tracking_uri=store)])
    assert in_mlflow(str(store))[1]["train/loss"] == [(row["step"], row["train/loss"]) for row in run.history]


def test_a_tracker_that_hangs_warns_once_and_is_left_behind(tmp_path, monkeypatch):
    mlflow, released = pytest.importorskip("mlflow"), threading.Event()
    monkeypatch.setattr(tracker, "SECONDS_OF_PATIENCE", 0.1)
    monkeypatch.setattr(mlflow.MlflowClient, "search_runs", lambda *_, **__: released.wait() / 0)
    with pytest.warns(UserWarning, match="MLflow has not answered") as caught:
        assert train([MLflow(tracking_uri=tmp_path / "mlruns")]).status == "finished"
    released.set()
    assert sum("MLflow" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("last", [2, 4])
def test_optuna_prunes_a_run_with_its_history(last, tmp_path):
    optuna, _ = pytest.importorskip("optuna"), pytest.importorskip("mlflow")
    logger, store = Rows(), tmp_path / "mlruns"

    def objective(trial):
        def report(run):
            trial.report(run.metrics["test/loss"], run.epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        return train([logger, MLflow(tracking_uri=store)], callbacks=[Callback(report, every=1)]).best.value

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=last))
    study.optimize(objective, n_trials=1)
    (trial,), run, recorded = study.trials, nnxfit.load_run("logs"), in_mlflow(str(store))[0]
    assert trial.state == optuna.trial.TrialState.PRUNED and run.status == logger.hooks[1] == "pruned"
    assert {row["epoch"]: row["test/loss"] for row in run.history} == trial.intermediate_values
    assert run.epoch == last and logger.rows == run.history and run.best.path.is_dir()
    assert (recorded.info.status, recorded.data.tags["nnxfit.status"]) == ("KILLED", "pruned")
    with pytest.raises(optuna.TrialPruned):  # a trial that is tried again
        train([], callbacks=[Callback(lambda run: None, every=1)])


def test_a_run_name_among_mlflows_tags_names_the_run(tmp_path):
    train([MLflow(tracking_uri=tmp_path / "mlruns", tags={"mlflow.runName": "mine"})], epochs=1)
    assert in_mlflow(str(tmp_path / "mlruns"))[0].info.run_name == "mine"


def test_an_image_that_would_be_clipped_and_a_watch_that_is_never_due_give_warnings():
    callbacks = [Callback(lambda run: run.log(counts=100 * np.eye(3)), every=1), nnxfit.Watch(every=100)]
    with pytest.warns(UserWarning, match="'counts' has values far outside"), pytest.warns(match="counts epochs"):
        train([], epochs=1, callbacks=callbacks)


@pytest.mark.slow
def test_a_file_store_that_mlflow_refuses_gives_a_warning_with_the_way_out(monkeypatch, tmp_path):
    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE")
    with pytest.warns(UserWarning, match="MLFLOW_ALLOW_FILE_STORE"):
        run = train([MLflow("digits", tracking_uri=(tmp_path / "mlruns").as_uri())], 1)
    assert run.status == "finished"
